"""Error rates, power and speed of `dgcytof compare`."""
