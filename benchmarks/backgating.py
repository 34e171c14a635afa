"""What back-gating adds to `annotate`: seconds in the write stage and in the report, and bytes in the page.

    python -m benchmarks.backgating [--shapes 16x10000 2000x5000] [--model MODEL]

A shape is simulated samples x cells. The model must have the simulator's 32 markers.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import dgcytof
from benchmarks.common.tables import Row, format_table
from dgcytof.report import run as report
from dgcytof.simulate import write_study
from dgcytof.stages.backgating import RowSelector
from dgcytof.workflows.annotate import writing


def measure_cohort(cohort: Path, model: dgcytof.Model) -> Row:
    seconds, outputs = dict.fromkeys(("Selecting (s)", "Reading (s)", "Report (s)"), 0.0), {}

    def time_calls(owner: Any, name: str, heading: str) -> Any:
        function = getattr(owner, name)

        def call_timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            outputs[heading] = function(*arguments)
            seconds[heading] += time.perf_counter() - start
            return outputs[heading]

        return mock.patch.object(owner, name, call_timed)

    with (
        time_calls(RowSelector, "add_partition", "Selecting (s)"),
        time_calls(writing, "_read_selected_cells", "Reading (s)"),
        time_calls(report, "serialize_backgating", "Report (s)"),
    ):
        results = dgcytof.annotate(cohort, model, device="cpu", workers=1)
    return seconds | {
        "Whole run (s)": results.run["seconds"]["total"],
        "Added to the page (MB)": len(json.dumps(outputs["Report (s)"], separators=(",", ":"))) / 1e6,
        "Whole page (MB)": (results.directory / "report.html").stat().st_size / 1e6,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["16x10000", "2000x5000"])
    parser.add_argument("--model", type=dgcytof.load_model)
    options, rows = parser.parse_args(arguments), []
    for shape in options.shapes:
        sample_count, cell_count = map(int, shape.split("x"))
        with TemporaryDirectory() as directory:
            study = write_study(Path(directory), samples=sample_count, cells=cell_count)
            options.model = options.model or dgcytof.train(study.reference)
            rows.append({"Cohort": shape} | measure_cohort(study.cohort, options.model))
    print(format_table(rows))


if __name__ == "__main__":
    main()
