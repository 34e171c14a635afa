"""The `annotate` command with each of `devices`, side by side on one machine."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.common.tables import Row
from benchmarks.throughput.installation import Installation
from benchmarks.throughput.scaling import add_rate
from benchmarks.throughput.workspace import Workspace


def prepare_inputs(installation: Installation) -> Iterator[Row]:
    """Write the cohorts and models that this module's studies need. It uses no GPU, and measures nothing."""
    config, workspace = installation.config, installation.workspace
    workspace.get_reference(config.markers)
    with ThreadPoolExecutor() as threads:
        models = [
            threads.submit(installation.get_model, device="cpu"),
            threads.submit(_get_paper_model, installation),
        ]
        _get_agreement_study(workspace)
        _get_small_files(workspace)
        for model in models:
            model.result()
    yield from ()


def measure_agreement(installation: Installation) -> Iterator[Row]:
    """Compare the first device's final labels with the second's. Unless a run preceded it, it compiles."""
    study, devices = _get_agreement_study(installation.workspace), installation.config.devices[:2]
    models = {"default": installation.get_model(device="cpu"), "paper": _get_paper_model(installation)}
    for method, model in models.items():
        runs, tables = [], []
        for device in devices:
            with TemporaryDirectory(dir=installation.workspace.directory) as directory:
                arguments = "--samples", study / "samples.csv", "report.enabled=false", f"device={device}"
                runs.append(installation.annotate(study / "cohort", model, Path(directory), *arguments))
                tables.append(pd.concat(map(pd.read_parquet, sorted(Path(directory, "cells").iterdir()))))
        first, second = tables
        row = {"Devices": " and ".join(devices), "Method": method, "Cells": len(first), "runs": runs}
        for column in ("population", "status", "best_match", "cluster", "reason"):
            row[f"Other {column}"] = int((first[column].fillna("") != second[column].fillna("")).sum())
        for column in ("confidence", "novelty"):
            row[f"Largest {column} difference"] = float(np.nanmax(abs(first[column] - second[column])))
        yield row


def measure_devices(installation: Installation) -> Iterator[Row]:
    """The whole default job, start-up included, on each cohort of `files.devices`."""
    for _ in range(installation.config.device_repeats):
        for file_count in installation.config.files.devices:
            yield from _time_each_device(installation, installation.workspace.get_cohort(file_count))


def measure_small_files(installation: Installation) -> Iterator[Row]:
    for _ in range(installation.config.device_repeats):
        yield from _time_each_device(installation, _get_small_files(installation.workspace))


def _time_each_device(installation: Installation, cohort: Path) -> Iterator[Row]:
    """Yield each run as it ends, so a ratio is in the row of the later of its runs."""
    seconds = {}
    for device in installation.config.devices:
        model = installation.get_model(device=installation.config.devices[0] if device == "auto" else device)
        run = installation.time_annotate(cohort, model, f"device={device}")
        row = {"Files": len(list(cohort.iterdir())), "device=": device, "Ran on": run["devices"]["backend"]}
        row |= add_rate(run) | {"Labelling, s": run["stages"]["label"]}
        if device == "cpu" and "cuda" in seconds:
            row["Time over cuda's"] = run["Seconds"] / seconds["cuda"]
        elif device == "auto" and seconds:
            row["Time over the better device's"] = run["Seconds"] / min(seconds.values())
        seconds[device] = run["Seconds"]
        yield row


def _get_agreement_study(workspace: Workspace) -> Path:
    """Return a cohort with artifacts to remove and a second batch to correct."""
    cell_count = max(2000, workspace.file_size // 10)
    return workspace.get_study(
        samples=6, cells=cell_count, markers=workspace.config.markers, artifact_fraction=0.08, shifted=2
    )


def _get_paper_model(installation: Installation) -> Path:
    marker_count = installation.config.markers
    reference = installation.workspace.get_reference(marker_count)
    return installation.train(f"paper{marker_count}", reference, "method=paper")


def _get_small_files(workspace: Workspace) -> Path:
    config = workspace.config
    return workspace.get_split_cohort(workspace.get_cohort(config.files.file_count), config.small_files)
