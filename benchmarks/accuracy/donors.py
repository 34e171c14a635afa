"""Train on some samples of a study and label the others, beside LightGBM.

Ungated is a class, and a cell that ends novel, unassigned or withheld is an error. A split's error rate is
the mean over its test samples.
"""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks.common.datasets import MAIN_SPLITS, Split, get_markers
from benchmarks.common.tables import Row
from benchmarks.common.timing import build_environment
from benchmarks.common.trials import Tables, TrialContext, TrialRunner, average_rows, compute_table_digest

_LIGHTGBM_ROUNDS = 200
_LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.07,
    "min_child_samples": 5,
    "reg_lambda": 1,
    "min_child_weight": 0.01,
}
ERROR, LIGHTGBM_ERROR = "Wrong, %", "LightGBM wrong, %"
NOT_LABELLED = "Gated cells novel or unassigned, %"


def predict_with_lightgbm(context: TrialContext, split: Split) -> np.ndarray:
    """Return each cohort cell's class name. With these parameters LightGBM uses no random numbers."""
    markers = get_markers(split.reference)
    names, classes = np.unique(split.reference["label"].fillna("ungated").to_numpy(str), return_inverse=True)

    def write_predictions(path: Path) -> None:
        import lightgbm

        parameters = {"objective": "multiclass", "num_class": len(names), "num_threads": 1, "verbose": -1}
        dataset = lightgbm.Dataset(split.reference[markers].to_numpy(), classes)
        booster = lightgbm.train(parameters | _LIGHTGBM_PARAMETERS, dataset, _LIGHTGBM_ROUNDS)
        booster.predict(split.cohort[markers].to_numpy(), num_threads=1).argmax(axis=1).astype("i2").tofile(
            path
        )

    tables = split.reference[[*markers, "label"]], split.cohort[markers]
    key = *map(compute_table_digest, tables), _LIGHTGBM_ROUNDS, _LIGHTGBM_PARAMETERS
    return names[np.fromfile(context.get_cached_file("lightgbm", key, write_predictions), "i2")]


def compute_error_rate(labels: pd.DataFrame) -> float:
    """Return the mean over samples of the percentage of cells whose `predicted` is not `expected`."""
    return 100 * (labels["predicted"] != labels["expected"]).groupby(labels["sample"]).mean().mean()


def compute_frequency_errors(labels: pd.DataFrame) -> dict[str, list[float]]:
    """Return each gated count's error, as a percentage of its sample and of itself."""
    gated = labels[labels["expected"] != "ungated"].groupby(["sample", "expected"]).size()
    errors = 100 * abs(
        labels.groupby(["sample", "predicted"]).size().reindex(gated.index, fill_value=0) - gated
    )
    sample_sizes = labels["sample"].value_counts()[gated.index.get_level_values(0)].to_numpy()
    return {"absolute": (errors / sample_sizes).tolist(), "relative": (errors / gated).tolist()}


def count_flagged_samples(samples: pd.DataFrame) -> int:
    """Count those with withheld cells or a suspect marker."""
    has_suspects = samples["suspect_markers"].notna() if "suspect_markers" in samples else False
    return int(((samples["withheld"] > 0) | has_suspects).sum())


def label_other_samples(context: TrialContext, name: str, seed: int, with_summary: bool = True) -> list[Row]:
    split = context.load_split(name, seed)
    model = context.train(split.reference, seed, cofactor=split.cofactor, with_summary=with_summary)
    results, labels = context.annotate(split.cohort, model, seed)
    baseline = labels.assign(predicted=predict_with_lightgbm(context, split))
    gated_status, kinds = labels["status"][labels["label"].notna()], results.clusters["status"]
    row = {
        ERROR: compute_error_rate(labels),
        LIGHTGBM_ERROR: compute_error_rate(baseline),
        NOT_LABELLED: 100 * gated_status.isin(["novel", "unassigned"]).mean(),
        "Novel clusters": (kinds == "novel").sum(),
        "Subsets": (kinds == "subset").sum(),
        "Columns that only LightGBM uses": len(get_markers(split.reference)) - len(model.markers),
        "Samples": len(results.samples),
        "Corrected": results.samples["corrected"].sum(),
        "Flagged": count_flagged_samples(results.samples),
        "frequency_errors": compute_frequency_errors(labels),
        "lightgbm_frequency_errors": compute_frequency_errors(baseline),
    }
    return [row]


def measure_splits(title: str, splits: Sequence[str], runner: TrialRunner) -> Tables:
    names = runner.select(splits)
    trials = runner.run(
        [partial(label_other_samples, name=name, seed=s) for s in runner.seeds for name in names]
    )
    if trials.empty:
        return {}
    trials.insert(trials.columns.get_loc(LIGHTGBM_ERROR) + 1, "Ratio", trials[ERROR] / trials[LIGHTGBM_ERROR])
    rows = average_rows(trials, {"name": "Reference"})
    for row in rows:
        row["ratio by seed"] = trials["Ratio"][trials["name"] == row["Reference"]].tolist()
    rows.append({"Reference": "geometric mean", "Ratio": gmean([row["Ratio"] for row in rows])})
    groups = [*trials.groupby("name", sort=False), ("all, pooled", trials)]
    return {title: rows, f"{title}: frequency errors": [_summarise_frequencies(*group) for group in groups]}


def _summarise_frequencies(name: str, trials: pd.DataFrame) -> Row:
    row = {"Reference": name}
    for kind, unit in (("absolute", "% of the sample"), ("relative", "% of the count")):
        for statistic, quantile in (("median", 0.5), ("90th percentile", 0.9)):
            for prefix, column in (("", "frequency_errors"), ("LightGBM ", "lightgbm_frequency_errors")):
                errors = np.concatenate([item[kind] for item in trials[column]])
                row[f"{prefix}{statistic}, {unit}"] = np.quantile(errors, quantile)
    return row


def measure_training_time(runner: TrialRunner) -> Tables:
    """The command, start-up included. The first split is trained twice, so that every kernel is cached."""
    rows, names = {}, runner.select(MAIN_SPLITS)
    for name in names[:1] + names:
        split = runner.context.load_split(name, 0)
        with TemporaryDirectory() as directory:
            split.reference.to_parquet(f"{directory}/reference.parquet")
            command = [sys.executable, "-m", "dgcytof", "train", f"{directory}/reference.parquet", "--quiet"]
            command += [
                "--out",
                f"{directory}/model",
                "scale=arcsinh",
                f"cofactor={split.cofactor}",
                "device=cpu",
            ]
            start = time.perf_counter()
            subprocess.run([*command, *runner.context.overrides], check=True, env=build_environment())
            rows[name] = {
                "Reference": name,
                "Cells": len(split.reference),
                "Seconds": time.perf_counter() - start,
            }
    return {"training": list(rows.values())}
