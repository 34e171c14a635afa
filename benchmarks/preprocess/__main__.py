"""Accuracy, speed and memory of `dgcytof preprocess`."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common.datasets import add_data_option
from benchmarks.common.tables import format_table
from benchmarks.preprocess import accuracy, speed


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.preprocess", description=__doc__)
    parser.add_argument("part", choices=("references", "pools", "speed", "memory"))
    parser.add_argument(
        "--events", type=int, help="events in the largest input; memory needs 400 bytes of disk each"
    )
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each pool, or timings of each job")
    add_data_option(parser)
    options = parser.parse_args(arguments)
    logging.getLogger("dgcytof").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        directory = Path(name)
        if options.part == "references":
            comparisons = (
                accuracy.compare_bead_factors,
                accuracy.compare_barcode_calls,
                accuracy.compare_spillover,
            )
            tables = [list(compare(options.data)) for compare in comparisons]
            tables[1].append(accuracy.split_repooled_samples(options.data, directory))
        elif options.part == "pools":
            seeds = range(100, 100 + options.repeats)
            tables = [list(accuracy.compare_simulated_pools(directory, options.events or 40_000, seeds))]
        else:
            event_count = options.events or (10_000_000 if options.part == "speed" else 100_000_000)
            workspace = speed.Workspace(directory, min(speed.BLOCK_EVENTS, event_count // 20))
            if options.part == "speed":
                tables = [
                    speed.measure_speed(workspace, event_count, workspace.block_events, options.repeats)
                ]
            else:
                tables = [
                    list(speed.measure_memory(workspace, [event_count // 10**power for power in range(3)]))
                ]
    print("\n".join(map(format_table, tables)))


if __name__ == "__main__":
    main()
