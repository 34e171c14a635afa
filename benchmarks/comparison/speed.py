"""The wall-clock time of `dgcytof compare` on a simulated study of 40 populations and 40 markers."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.common.timing import build_environment, measure_min_seconds
from dgcytof.export.fcs import write_fcs

_POPULATION_COUNT = _MARKER_COUNT = 40
_MARKERS = [f"CD{number}" for number in range(101, 101 + _MARKER_COUNT)]


def prepare_results(directory: Path, sample_count: int, event_count: int) -> None:
    """Annotate a paired study into `directory`, as `stored` with its medians and as `plain` without."""
    rng = np.random.default_rng(0)
    levels = 3.5 * rng.integers(2, size=(_POPULATION_COUNT, _MARKER_COUNT)) + 0.4

    def draw_counts(labels: np.ndarray) -> np.ndarray:
        offsets = rng.normal(0, 0.05, levels.shape)
        return 5 * np.sinh(rng.normal((levels + offsets)[labels], 0.4).clip(0), dtype=np.float32)

    labels = np.arange(200 * _POPULATION_COUNT) % _POPULATION_COUNT
    reference = pd.DataFrame(draw_counts(labels), columns=_MARKERS).assign(label=[f"P{x}" for x in labels])
    model = dgcytof.train(reference, device="cpu", overrides=["method.network.batches=500"])
    donors, groups = np.divmod(np.arange(sample_count), 2)
    sheet = pd.DataFrame({"donor": donors, "condition": np.array(["control", "treated"])[groups]})
    sheet["file_name"] = [f"sample_{index}.fcs" for index in range(sample_count)]
    for name in sheet["file_name"]:
        labels = rng.choice(_POPULATION_COUNT, event_count, p=rng.dirichlet([8] * _POPULATION_COUNT))
        write_fcs(directory / "cohort" / name, draw_counts(labels), _MARKERS)
    overrides = ["device=cpu", "discovery.enabled=false", "report.enabled=false", "batch=none"]
    for name, export in (("stored", "export=medians"), ("plain", "export=[]")):
        dgcytof.annotate(
            directory / "cohort", model, directory / name, samples=sheet, overrides=[*overrides, export]
        )


def measure_speed(directory: Path, sample_count: int, event_count: int, repeat_count: int = 2) -> list[Row]:
    """Results that `directory` already holds are reused."""
    if not (directory / "plain" / "run.json").exists():
        prepare_results(directory, sample_count, event_count)
    rows = []
    for label, name in (("stored", "stored"), ("read from the inputs", "plain")):
        results, out = directory / name, directory / f"compare_{name}"
        command = [sys.executable, "-m", "dgcytof", "compare", results, "--out", out, "--by", "condition"]
        command += ["--pair", "donor", "overwrite=true"]
        calls = {
            "Command, s": lambda command=command: subprocess.run(
                command, check=True, capture_output=True, env=build_environment()
            ),
            "Python, s": lambda results=results: dgcytof.compare(results, "condition", pair="donor"),
        }
        seconds = measure_min_seconds(calls, repeat_count, time.perf_counter)
        test_count = len(pd.read_csv(out / "state.csv"))
        rows.append({"Medians": label, "Samples": sample_count, "Tests of state": test_count, **seconds})
    return rows
