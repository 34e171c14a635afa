"""`python -m benchmarks.kernel_speed [STUDY...]`: our kernels beside the library calls that they replace."""

import argparse
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.common.tables import publish_tables
from benchmarks.kernel_speed.discovery import measure_discovery
from benchmarks.kernel_speed.labelling import measure_labelling
from benchmarks.kernel_speed.ranks import measure_ranks
from dgcytof.backends import select_backend

STUDIES = {"labelling": measure_labelling, "ranks": measure_ranks, "discovery": measure_discovery}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"of {', '.join(STUDIES)}; the default is the first two")
    parser.add_argument("--device", default="cpu", help="of ranks and discovery")
    parser.add_argument("--cells", type=int, help="instead of each study's own size")
    parser.add_argument("--model", type=Path, help="a model of 32 simulated markers, instead of training one")
    parser.add_argument("--table", type=Path, help="labelled cells for discovery, instead of simulated ones")
    parser.add_argument("--out", type=Path, default=Path("build/kernel_speed"), help="without .json or .md")
    options = parser.parse_args(arguments)
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"no such study: {', '.join(sorted(unknown))}")
    backend = select_backend(options.device, thread_count=1)
    print(backend.description)
    with threadpool_limits(1):
        for name in options.studies or ["labelling", "ranks"]:
            publish_tables(options.out, {name: list(STUDIES[name](backend, options))})


if __name__ == "__main__":
    main()
