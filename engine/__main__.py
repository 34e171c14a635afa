"""`python -m dgcytof` is the `dgcytof` command."""

from dgcytof.cli import run

if __name__ == "__main__":
    run()
