"""`train --table` and then `annotate`, beside Scyan with the same table, from a Parquet file to labels."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.ungated.runs import Run, load_cells, load_or_run, read_labels, time_commands, time_peer

SETS = ("levine13", "levine32")


def run_dgcytof(directory: Path, path: Path, table: Path, seed: int) -> Run:
    model, results, common = directory / "model", directory / "results", [f"seed={seed}", "overwrite=true"]
    labels_only = "discovery.enabled=false", "report.enabled=false"
    commands = [
        ["dgcytof", "train", path, "--table", table, "--out", model, *common],
        ["dgcytof", "annotate", path, "--model", model, "--out", results, *common, *labels_only],
    ]
    return time_commands(commands, lambda: read_labels(dgcytof.Results(results)))


def score_run(truth: np.ndarray, populations: list[str], run: Run) -> Row:
    """A cell with no population counts as wrong. `others` are the gated cells that have no row."""
    has_row = np.isin(truth, populations)
    is_other = ~has_row & (truth != "")
    compute_f1 = partial(f1_score, labels=populations, average="macro", zero_division=0)
    return {
        "Accuracy": np.mean(run.labels[has_row] == truth[has_row]),
        "Macro F1": compute_f1(truth[has_row], run.labels[has_row]),
        "Macro F1, with others": compute_f1(truth[truth != ""], run.labels[truth != ""]),
        "Others left out": np.mean(run.labels[is_other] == "") if is_other.any() else np.nan,
        "Seconds": run.seconds,
        "CPU seconds": run.cpu_seconds,
    }


def compare_with_scyan(options: Namespace, directory: Path) -> list[Row]:
    rows = []
    for name in SETS:
        cells, path = load_cells(options.data, name), directory / f"{name}.parquet"
        table, truth = options.data / "marker_tables" / f"{name}.csv", cells["label"].fillna("").to_numpy(str)
        cells.drop(columns="label").to_parquet(path)
        runs: dict[str, list[Run]] = {"dgcytof": [], "Scyan": []}
        for seed in options.seeds:
            run_scyan = partial(time_peer, directory, "scyan", path, table, seed)
            runs["Scyan"].append(load_or_run(options.cache, f"scyan-{name}-{seed}", run_scyan))
            runs["dgcytof"].append(run_dgcytof(directory, path, table, seed))
        populations = list(pd.read_csv(table, index_col=0).index)
        for method, method_runs in runs.items():
            scores = pd.DataFrame([score_run(truth, populations, run) for run in method_runs])
            rows.append({"Set": name, "Method": method, **scores.mean(), "seeds": scores.to_dict("list")})
    return rows
