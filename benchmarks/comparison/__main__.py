"""Measure `dgcytof compare`: `python -m benchmarks.comparison [simulated] [bcrxl] [speed]`.

`simulated` needs R with edgeR, limma and jsonlite, and `bcrxl` the public data.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common.datasets import add_data_option
from benchmarks.common.tables import format_tables
from benchmarks.comparison.bcrxl import compare_files, compare_published_counts
from benchmarks.comparison.error_rates import measure_error_rates
from benchmarks.comparison.speed import measure_speed

PARTS = ("simulated", "bcrxl", "speed")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    add_data_option(parser)
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[3, 5, 10, 20])
    parser.add_argument("--studies", type=int, default=40, help="simulated studies for each row")
    parser.add_argument("--samples", type=int, default=200, help="samples of the timed study")
    parser.add_argument("--events", type=int, default=10_000, help="events in each of those")
    parser.add_argument("--directory", type=Path, help="keeps the studies' results between runs")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}; choose from {', '.join(PARTS)}")
    tables = {}
    with TemporaryDirectory() as scratch:
        directory = options.directory or Path(scratch)
        if "simulated" in options.parts:
            tables |= measure_error_rates(options.group_sizes, options.studies)
        if "bcrxl" in options.parts:
            tables["BCR-XL: published counts"] = compare_published_counts(options.data)
            tables |= compare_files(options.data, directory)
        if "speed" in options.parts:
            size = options.samples, options.events
            tables["Speed"] = measure_speed(directory / "speed_{}_{}".format(*size), *size)
    print(format_tables(tables))


if __name__ == "__main__":
    main()
