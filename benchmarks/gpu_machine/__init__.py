"""Checks, tests and benchmarks on a GPU machine that has no network."""
