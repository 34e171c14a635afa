"""python -m benchmarks.ungated [PART...]: the figures of docs/ungated.md. It needs flowsom and scyan."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common.datasets import add_data_option
from benchmarks.common.tables import publish_tables
from benchmarks.ungated import clustering, tables, tutorial

PARTS = {
    "accuracy": clustering.compare_accuracy,
    "batches": clustering.compare_batches,
    "speed": clustering.compare_speed,
    "table": tables.compare_with_scyan,
    "tutorial": tutorial.compare_with_published,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, help="keep the peers' labels and times here, and reuse them")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks/ungated"), help="for .md and .json"
    )
    add_data_option(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for part in options.parts or PARTS:
        with TemporaryDirectory() as directory:
            publish_tables(options.out, {part: PARTS[part](options, Path(directory))})


if __name__ == "__main__":
    main()
