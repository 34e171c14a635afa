"""`cluster` beside FlowSOM: on gated sets, on two batches, and from 2 million cells in files to labels."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import dgcytof
from benchmarks.common.datasets import get_markers
from benchmarks.common.tables import Row
from benchmarks.ungated.peers import run_flowsom
from benchmarks.ungated.runs import Run, load_cells, load_or_run, read_labels, time_commands, time_peer
from dgcytof.simulate import POPULATIONS, write_study

SETS = ("levine13", "levine32", "poised", "hipc", "covid", "flowcyt")
SINGLE_BATCH_SHARE = 0.9
SPEED_FILES, SPEED_CELLS, RARE_FRACTION = 10, 200_000, 1e-4


def compute_matched_f1(truth: pd.Series, clusters: np.ndarray) -> pd.Series:
    """Return each population's F1 with its own cluster, by Hungarian matching. Ungated cells do not count."""
    counts = pd.crosstab(truth.to_numpy(), clusters)
    f1 = 2 * counts.to_numpy() / np.add.outer(counts.sum(axis=1).to_numpy(), counts.sum().to_numpy())
    rows, columns = linear_sum_assignment(f1, maximize=True)
    return pd.Series(f1[rows, columns], counts.index[rows]).reindex(counts.index, fill_value=0)


def cluster_with_dgcytof(cells: pd.DataFrame, count: int | None, seed: int) -> np.ndarray:
    settings = {"cluster": {"count": count}, "report": {"enabled": False}, "scale": "arcsinh", "seed": seed}
    return read_labels(dgcytof.cluster(cells.drop(columns="label"), **settings))


def cluster_with_flowsom(
    options: Namespace, name: str, cells: pd.DataFrame, count: int, seed: int
) -> np.ndarray:
    values = cells[get_markers(cells)].to_numpy()
    key = f"flowsom-{name}-{count}-{seed}"
    return load_or_run(options.cache, key, lambda: Run(run_flowsom(values, count, seed))).labels


def compare_accuracy(options: Namespace, directory: Path) -> list[Row]:
    """Both sides get the number of gated populations. The last two columns leave it to dgcytof."""
    rows = []
    for name in SETS:
        cells = load_cells(options.data, name)
        truth, count = cells["label"], cells["label"].nunique()
        ours, theirs = (
            [compute_matched_f1(truth, cluster(cells, count, seed)).mean() for seed in options.seeds]
            for cluster in (cluster_with_dgcytof, partial(cluster_with_flowsom, options, name))
        )
        automatic = cluster_with_dgcytof(cells, None, options.seeds[0])
        rows.append(
            {
                "Set": name,
                "Clusters": count,
                "dgcytof F1": np.mean(ours),
                "FlowSOM F1": np.mean(theirs),
                "Shortfall removed": 1 - (1 - np.mean(ours)) / (1 - np.mean(theirs)),
                "Clusters chosen": len(set(automatic)),
                "F1 with those": compute_matched_f1(truth, automatic).mean(),
                "seeds": {"dgcytof": ours, "FlowSOM": theirs},
            }
        )
    return rows


def compare_batches(options: Namespace, directory: Path) -> list[Row]:
    """The multicenter samples are replicates, so a cluster of one batch is an artifact."""
    cells, seed = load_cells(options.data, "multicenter"), options.seeds[0]
    labels = {
        "dgcytof, batches stated": cluster_with_dgcytof(cells, None, seed),
        "dgcytof, not stated": cluster_with_dgcytof(cells.drop(columns="batch"), None, seed),
    }
    count = len(set(labels["dgcytof, batches stated"]))
    labels["FlowSOM"] = cluster_with_flowsom(options, "multicenter", cells, count, seed)
    rows = []
    for method, clusters in labels.items():
        counts = pd.crosstab(clusters, cells["batch"])
        shares = counts / counts.sum()
        is_split = shares.max(axis=1) > SINGLE_BATCH_SHARE * shares.sum(axis=1)
        rows.append(
            {
                "Method": method,
                "Clusters": len(counts),
                "Clusters of one batch": int(is_split.sum()),
                "Cells in those": counts[is_split].sum(axis=None) / len(cells),
            }
        )
    return rows


def compare_speed(options: Namespace, directory: Path) -> list[Row]:
    """Simulated FCS files of 32 markers. The rarest population is 0.01% or 0.02% of each."""
    study = write_study(
        directory / "study", samples=SPEED_FILES, cells=SPEED_CELLS, planted=RARE_FRACTION, instrument=False
    )
    truth = pd.Series(np.array(POPULATIONS)[np.concatenate(list(study.truth.values()))])
    out, count, rows = directory / "clusters", len(POPULATIONS), []
    for seed in options.seeds:
        settings = f"cluster.count={count}", f"seed={seed}", "report.enabled=false", "overwrite=true"
        command = ["dgcytof", "cluster", study.cohort, "--out", out, *settings]
        run_peer = partial(time_peer, directory, "flowsom", study.cohort, count, seed)
        runs = {
            "dgcytof": time_commands([command], lambda: read_labels(dgcytof.Results(out))),
            "FlowSOM": load_or_run(options.cache, f"flowsom-speed-{seed}", run_peer),
        }
        for method, run in runs.items():
            f1 = compute_matched_f1(truth, run.labels)
            times = {"Seconds": run.seconds, "CPU seconds": run.cpu_seconds}
            rows.append(
                {
                    "Method": method,
                    "Seed": seed,
                    **times,
                    "Mean F1": f1.mean(),
                    "F1 of the rarest": f1[study.planted],
                }
            )
    return rows
