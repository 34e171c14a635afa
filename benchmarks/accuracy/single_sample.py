"""Train on a random half of a set's gated cells, and label the other half."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import f1_score

from benchmarks.accuracy.discovery import draw_cohort
from benchmarks.common.datasets import (
    DISCOVERY_SETS,
    SINGLE_SAMPLE_SETS,
    Split,
    get_markers,
    list_large_populations,
)
from benchmarks.common.tables import Row
from benchmarks.common.trials import Tables, TrialContext, TrialRunner, average_rows, compute_table_digest

METHODS = ("default", "paper")
BASELINES = ("LightGBM", "random forest", "LDA")
_INFLATED_COHORT_SIZE = 30_000


def create_baseline(name: str, seed: int, cell_count: int) -> Any:
    from lightgbm import LGBMClassifier
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.ensemble import RandomForestClassifier

    # LightGBM's own defaults diverge on rare classes. These were the best of the settings tried.
    boosting = {"learning_rate": 0.05, "num_leaves": 15, "min_child_samples": 10, "reg_lambda": 1}
    sampling = {"colsample_bytree": 0.8, "subsample": 0.8, "subsample_freq": 1, "random_state": seed}
    return {
        "LightGBM": LGBMClassifier(n_estimators=300, n_jobs=1, verbose=-1, **boosting, **sampling),
        "random forest": RandomForestClassifier(100, max_samples=min(50_000, cell_count), random_state=seed),
        "LDA": LinearDiscriminantAnalysis(),
    }[name]


def predict_with_baseline(context: TrialContext, split: Split, name: str, seed: int) -> np.ndarray:
    reference, cohort, _ = split
    classifier, markers = create_baseline(name, seed, len(reference)), get_markers(reference)
    names, classes = np.unique(reference["label"].to_numpy(str), return_inverse=True)

    def write_predictions(path: Path) -> None:
        classifier.fit(reference[markers].to_numpy(), classes)
        classifier.predict(cohort[markers].to_numpy()).astype("i2").tofile(path)

    key = compute_table_digest(reference), compute_table_digest(cohort), name, classifier.get_params()
    return names[np.fromfile(context.get_cached_file("baselines", key, write_predictions), "i2")]


def classify_half(context: TrialContext, name: str, seed: int, method: str = "default") -> list[Row]:
    """Errors and F1 scores are those of `best_match`."""
    split, row = context.load_split(name, seed), {}
    if method in METHODS:
        model = context.train(split.reference, seed, method)
        results, labels = context.annotate(split.cohort, model, seed)
        predicted, kinds = labels["best_match"].to_numpy(str), results.clusters["status"]
        row["Right population, %"] = 100 * (labels["predicted"] == labels["expected"]).mean()
        row |= {"Novel clusters": (kinds == "novel").sum(), "Subsets": (kinds == "subset").sum()}
    else:
        predicted = predict_with_baseline(context, split, method, seed)
    expected = split.cohort["label"].to_numpy(str)
    scores = {
        f"{average.title()} F1": f1_score(expected, predicted, labels=np.unique(expected), average=average)
        for average in ("weighted", "macro")
    }
    return [{"Errors": np.sum(expected != predicted), **scores, **row}]


def inflate_populations(context: TrialContext, name: str, seed: int) -> list[Row]:
    """Make each large population in turn 10 times as common, or 90% of the cohort if that is less."""
    reference, cohort, _ = context.load_split(name, seed)
    model, errors, novel_shares = context.train(reference, seed), [], []
    for population in list_large_populations(cohort):
        member_count = int(min(10 * np.mean(reference["label"] == population), 0.9) * _INFLATED_COHORT_SIZE)
        cells = draw_cohort(cohort, population, member_count, _INFLATED_COHORT_SIZE, seed)
        labels = context.annotate(cells, model, seed)[1]
        errors.append(100 * abs((labels["predicted"] == population).sum() / member_count - 1))
        novel_shares.append(100 * (labels["status"][:member_count] == "novel").mean())
    row = {
        "Its cells called novel, %": np.mean(novel_shares),
        "Mean error of its fraction, %": np.mean(errors),
        "Worst error, %": np.max(errors),
        "Populations within 5%, %": 100 * np.mean(np.array(errors) <= 5),
    }
    return [row]


def measure_classification(runner: TrialRunner) -> Tables:
    trials = [
        partial(classify_half, name=name, seed=seed, method=method)
        for seed in runner.seeds
        for name in runner.select(SINGLE_SAMPLE_SETS)
        for method in (*METHODS, *BASELINES)
    ]
    return {"classify": average_rows(runner.run(trials), {"name": "Set", "method": "Method"})}


def measure_inflation(runner: TrialRunner) -> Tables:
    names = runner.select(DISCOVERY_SETS)
    trials = [partial(inflate_populations, name=name, seed=seed) for seed in runner.seeds for name in names]
    return {"inflate": average_rows(runner.run(trials), {"name": "Set"})}
