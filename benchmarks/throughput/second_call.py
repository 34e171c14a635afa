"""Time one program's labelling without its start-up: a first call on one file loads everything.

Arguments: PROGRAM COHORT MODEL DIRECTORY [key=value ...]. The result is DIRECTORY/timing.json.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq


def load_program(program: str, model_path: str, overrides: list[str]) -> Callable[[list[Path], Path], Any]:
    if program == "dgcytof":
        import dgcytof

        return lambda files, out: dgcytof.annotate(files, model_path, out, overrides=overrides)
    import torch

    from benchmarks import plain_script, tuned_script

    annotate = {
        "plain_script": partial(
            plain_script.annotate, device="cuda" if "device=cuda" in overrides else "cpu"
        ),
        "tuned_script": tuned_script.annotate,
        "tuned_script_with_log": partial(tuned_script.annotate, use_log=True),
    }[program]
    model = torch.load(model_path, weights_only=False)
    return lambda files, out: annotate(files, model, out / "cells")


def main() -> None:
    program, cohort, model_path, directory, *overrides = sys.argv[1:]
    annotate, files = load_program(program, model_path, overrides), sorted(Path(cohort).iterdir())
    annotate(files[:1], Path(directory, "first"))
    start, cpu_start = time.perf_counter(), time.process_time()
    annotate(files, Path(directory, "second"))
    timing = {"Seconds": time.perf_counter() - start, "CPU seconds": time.process_time() - cpu_start}
    outputs = list(Path(directory, "second", "cells").iterdir())
    if len(outputs) != len(files):
        raise SystemExit(f"{program} wrote {len(outputs)} files for {len(files)} inputs.")
    cell_count = sum(pq.read_metadata(path).num_rows for path in outputs)
    Path(directory, "timing.json").write_text(json.dumps({"Cells": cell_count, **timing}))


if __name__ == "__main__":
    main()
