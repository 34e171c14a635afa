"""Whether a population that the reference lacks comes back as a cluster, with an F1 score above 0.5."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common.datasets import (
    DISCOVERY_SETS,
    MAIN_SPLITS,
    get_markers,
    list_large_populations,
    split_in_half,
)
from benchmarks.common.tables import Row
from benchmarks.common.trials import Tables, Trial, TrialContext, TrialRunner, average_rows

FOUND, CLUSTER_F1 = "Found, %", "Cluster F1"
RARE_COHORTS = {"0.1% of a million cells": (1000, 1, 1_000_000), "2% of 1 sample in 300": (100, 300, 5000)}
"""The population's cells, which are all in the first sample, then the number and the size of the samples."""
_CLUSTER_KINDS = ("novel", "subset", "ungated")
_JITTER = 0.05
_ROTATION = 3
"""The slow variants take each population at only one of this many seeds."""


def score_best_cluster(labels: pd.DataFrame, population: str) -> Row:
    """Score the cluster, of any kind, that has the highest F1 for `population`."""
    is_member, clusters = labels["label"] == population, labels["cluster"]
    scores = (2 * clusters[is_member].value_counts() / (clusters.value_counts() + is_member.sum())).dropna()
    best_score = max(scores, default=0.0)
    kind = scores.idxmax().partition("_")[0] if best_score > 0.5 else None
    shares = {f"As {name}, %": 100 * (kind == name) for name in _CLUSTER_KINDS}
    return {FOUND: 100 * (kind is not None), **shares, CLUSTER_F1: best_score}


def draw_cohort(
    cells: pd.DataFrame, population: str, member_count: int, size: int, seed: int
) -> pd.DataFrame:
    """Draw `size` cells with replacement, and add noise. Only the first `member_count` are members."""
    rng, is_member = np.random.default_rng(seed), (cells["label"] == population).to_numpy()
    members = rng.choice(np.flatnonzero(is_member), member_count)
    rows = np.r_[members, rng.choice(np.flatnonzero(~is_member), size - member_count)]
    values = cells[get_markers(cells)].to_numpy()[rows]
    values += np.float32(_JITTER) * rng.standard_normal(values.shape, dtype=np.float32)
    return pd.DataFrame(values, columns=get_markers(cells)).assign(
        label=pd.Categorical(cells["label"]).take(rows)
    )


def hide_population(
    context: TrialContext,
    name: str,
    seed: int,
    population: str,
    method: str = "default",
    cohort: str = "as gated",
) -> list[Row]:
    """Leave `population` out of the reference. `cohort` may name one of RARE_COHORTS."""
    reference, cells, cofactor = context.load_split(name, seed)
    model = context.train(reference[reference["label"] != population], seed, method, cofactor=cofactor)
    if cohort in RARE_COHORTS:
        member_count, sample_count, sample_size = RARE_COHORTS[cohort]
        cells = draw_cohort(cells, population, member_count, sample_count * sample_size, seed)
        if sample_count > 1:
            cells["sample"] = np.arange(sample_count).astype(str).repeat(sample_size)
    labels = context.annotate(cells, model, seed)[1]
    others = labels[labels["label"] != population]
    right_percentage = 100 * (others["predicted"] == others["expected"]).mean()
    return [score_best_cluster(labels, population) | {"Other cells right, %": right_percentage}]


def ungate_population(context: TrialContext, name: str, seed: int, population: str) -> list[Row]:
    """Keep `population` in the reference as ungated cells, among any that the set already has."""
    reference, cohort, _ = split_in_half(context.data, name, seed, with_ungated=True)
    model = context.train(
        reference.assign(label=reference["label"].mask(reference["label"] == population)), seed
    )
    labels = context.annotate(cohort, model, seed)[1]
    novel_percentage = 100 * (labels["status"][labels["label"] == population] == "novel").mean()
    return [score_best_cluster(labels, population) | {"Its cells called novel, %": novel_percentage}]


def plan_hidden_trials(runner: TrialRunner, names: tuple[str, ...]) -> list[Trial]:
    """Return a trial for every large population at every seed."""
    return [
        partial(hide_population, name=name, seed=seed, population=population)
        for seed in runner.seeds
        for name in runner.select(names)
        for population in list_large_populations(runner.context.load_split(name, seed).cohort)
    ]


def list_rotated_cases(runner: TrialRunner) -> list[Row]:
    return [
        {"name": name, "seed": seed, "population": population}
        for seed in runner.seeds
        for name in runner.select(DISCOVERY_SETS)
        for population in list_large_populations(runner.context.load_split(name, 0).cohort)[seed::_ROTATION]
    ]


def measure_hidden_in_donors(runner: TrialRunner) -> Tables:
    trials = runner.run(plan_hidden_trials(runner, MAIN_SPLITS))
    if trials.empty:
        return {}
    rows = average_rows(
        pd.concat([trials, trials.assign(name="all")], ignore_index=True), {"name": "Reference"}, "Trials"
    )
    misses = trials[trials[FOUND] == 0][["name", "population", CLUSTER_F1]]
    groups = {"name": "Reference", "population": "Population"}
    return {"hidden_donors": rows, "hidden_donors: misses": average_rows(misses, groups, "Seeds")}


def measure_hidden_in_one_sample(runner: TrialRunner) -> Tables:
    cases = list_rotated_cases(runner)
    slow_trials = [partial(hide_population, **case, method="paper") for case in cases if case["seed"] == 0]
    slow_trials += [partial(hide_population, **case, cohort=item) for item in RARE_COHORTS for case in cases]
    trials = runner.run(plan_hidden_trials(runner, DISCOVERY_SETS) + slow_trials)
    trials = trials.fillna({"method": "default", "cohort": "as gated"})
    return {"hide": average_rows(trials, {"method": "Method", "cohort": "Cohort", "name": "Set"}, "Trials")}


def measure_ungated(runner: TrialRunner) -> Tables:
    trials = runner.run([partial(ungate_population, **case) for case in list_rotated_cases(runner)])
    return {"blank": average_rows(trials, {"name": "Set"}, "Trials")}
