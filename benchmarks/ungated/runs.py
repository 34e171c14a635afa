"""Running either side as a user would, and keeping a peer's labels and times."""

from __future__ import annotations

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import dgcytof
from benchmarks.common.datasets import STUDIES, load_single_sample, load_study
from benchmarks.common.timing import build_environment


class Run(NamedTuple):
    labels: np.ndarray
    seconds: float = np.nan
    cpu_seconds: float = np.nan


def load_cells(data: Path, name: str) -> pd.DataFrame:
    """Return a set with each sample's cells adjacent and shuffled, since some files are sorted by gate."""
    cells = load_study(data, name) if name in STUDIES else load_single_sample(data, name).assign(sample=name)
    cells = cells.drop(columns="donor", errors="ignore").sample(frac=1, random_state=0)
    return cells.sort_values("sample", kind="stable", ignore_index=True)


def read_labels(results: dgcytof.Results) -> np.ndarray:
    """Return the `population` of each cell, or "" for none, with the samples in order of name."""
    populations = pd.concat(results.cells(name)["population"] for name in sorted(results.samples["sample"]))
    return populations.astype(object).fillna("").to_numpy(str)


def time_commands(commands: Sequence[Sequence[object]], read_result: Callable[[], np.ndarray]) -> Run:
    """Run each of `commands` as `python -m`, so that start-up counts on both sides."""

    def read_clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])

    start = read_clocks()
    for command in commands:
        arguments = [sys.executable, "-m", *map(str, command)]
        process = subprocess.run(arguments, env=build_environment(), capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"{arguments} failed:\n{process.stderr[-3000:]}")
    seconds, cpu_seconds = read_clocks() - start
    return Run(read_result(), seconds, cpu_seconds)


def time_peer(directory: Path, *arguments: object) -> Run:
    path = directory / "peer.npy"
    return time_commands([["benchmarks.ungated.peers", *arguments, path]], lambda: np.load(path))


def load_or_run(cache: Path | None, key: str, run: Callable[[], Run]) -> Run:
    if cache is None:
        return run()
    if not (path := cache / f"{key}.npz").exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, **run()._asdict())
    with np.load(path) as stored:
        return Run(stored["labels"], float(stored["seconds"]), float(stored["cpu_seconds"]))
