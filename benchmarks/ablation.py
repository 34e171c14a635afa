"""Disable each rule in turn, and report what gets worse. A rule that makes nothing worse can be deleted.

alignment  the fields of AlignmentPolicy, on other donors and on shifted, unusual and meaningless samples
faults     the thresholds of marker_faults.py, on the broken and sound samples of benchmarks.broken_samples
discovery  the fields of DiscoveryPolicy, with nothing hidden, and with populations hidden, rare or ungated
training   training settings, on other donors and on halves of one sample

In every column a lower value is better. A change counts if it exceeds 1% of the larger value.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks import batches, broken_samples
from benchmarks.accuracy import discovery, donors, single_sample
from benchmarks.common.datasets import DISCOVERY_SETS, FURTHER_SPLITS, MAIN_SPLITS, SIMULATED_SET
from benchmarks.common.tables import Row
from benchmarks.common.trials import NO_DISCOVERY, Tables, Trial, TrialContext, TrialRunner, run_benchmark
from dgcytof.backends.cpu import CpuBackend
from dgcytof.stages.alignment import aligner, marker_faults
from dgcytof.stages.discovery import discover

BASELINE = "none"
_MIN_RELATIVE_CHANGE = 0.01

# Each rule's value when disabled. A limit on a decision is made to pass always, and a threshold that opens
# a further way to a decision is made to pass never.
ALIGNMENT_RULES = {
    "min_pattern_similarity": -inf,
    "max_distance": inf,
    "min_single_population_match": inf,
    "min_coverage": 0,
    "large_gain": inf,
    "min_uncertainty_excess": inf,
    "harmless_gain": 1,
    "max_harmless_change": 0,
}
FAULT_RULES = {
    "MIN_POSITIVE_LEVEL": 0,
    "MAX_DEAD_SIGNAL": inf,
    "MIN_EVIDENCE_CELLS": 1,
    "MAX_SWAP_CORRELATION": inf,
    "MIN_SWAP_GAIN": 0,
    "MIN_SHIFTED_DISTANCE": inf,
    "MAX_COUNT_ERROR": 0,
}
DISCOVERY_RULES = {
    "significance": inf,
    "min_cells": 1,
    "min_range_excess": inf,
    "max_valley_ratio": inf,
    "min_separate_excess": inf,
    "novel_gate_excess": inf,
    "novel_marker_loss": inf,
    "novel_ungated_novelty": 0,
    "min_ungated_fraction": 0,
    "max_ungated_width": inf,
}
TRAINING_RULES = {
    "method.network.synthetic": 0,
    "method.network.jitter": 0,
    "method.network.steps": 0,
    "method.network.marker_penalty": 0,
    "method.adapt_gates": "false",
}

CASES: dict[str, Callable[..., list[Row]]] = {
    "donors": partial(donors.label_other_samples, with_summary=False),
    "halves": single_sample.classify_half,
    "hidden": discovery.hide_population,
    "ungated": discovery.ungate_population,
    "unusual": partial(batches.label_unusual_samples, with_baseline=False),
    "broken": broken_samples.label_cases,
}


class Stage(NamedTuple):
    """`rules` are fields of `module.POLICY`, or constants of `module`, or with no module settings."""

    module: ModuleType | None
    rules: Mapping[str, Any]
    plan_cases: Callable[[TrialRunner], list[Row]]
    summarise: Callable[[pd.DataFrame], Row]


@contextmanager
def disable_rule(stage: Stage, rule: str, context: TrialContext) -> Iterator[TrialContext]:
    """Yield the context in which to run a case without `rule`."""
    with ExitStack() as stack:
        if rule == BASELINE:
            pass
        elif stage.module is None:
            context = replace(context, overrides=(*context.overrides, f"{rule}={stage.rules[rule]}"))
        elif hasattr(stage.module, "POLICY"):
            policy = replace(stage.module.POLICY, **{rule: stage.rules[rule]})
            stack.enter_context(mock.patch.object(stage.module, "POLICY", policy))
        else:
            stack.enter_context(mock.patch.object(stage.module, rule, stage.rules[rule]))
        yield context


def memoize_method(method: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Cache a deterministic back end method, since most rules leave its input unchanged."""
    outputs: dict[Any, np.ndarray] = {}

    def call_method(backend: CpuBackend, points: np.ndarray, *options: Any) -> np.ndarray:
        if (key := (hashlib.sha256(points.tobytes()).digest(), options)) not in outputs:
            outputs[key] = method(backend, points, *options)
        return outputs[key].copy()

    return call_method


def run_case(context: TrialContext, stage: str, case: str, **arguments: Any) -> list[Row]:
    """Return the case's rows with every rule, and without each one."""
    if stage != "discovery":
        context = replace(context, overrides=(*context.overrides, NO_DISCOVERY))
    rows, cached = (
        [],
        {name: memoize_method(vars(CpuBackend)[name]) for name in ("embed_umap", "cluster_hdbscan")},
    )
    with mock.patch.multiple(CpuBackend, **cached):
        for rule in (BASELINE, *STAGES[stage].rules):
            with disable_rule(STAGES[stage], rule, context) as rule_context:
                rows += [{"rule": rule, **row} for row in CASES[case](rule_context, **arguments)]
    return rows


def list_cases(case: str, runner: TrialRunner, names: Sequence[str]) -> list[Row]:
    return [
        {"case": case, "name": name, "seed": seed} for seed in runner.seeds for name in runner.select(names)
    ]


def plan_alignment_cases(runner: TrialRunner) -> list[Row]:
    unusual = list_cases(
        "unusual", runner, (*DISCOVERY_SETS, SIMULATED_SET, *MAIN_SPLITS, FURTHER_SPLITS[-1])
    )
    small_panels = [case | {"marker_count": 4} for case in list_cases("unusual", runner, FURTHER_SPLITS[-1:])]
    return list_cases("donors", runner, MAIN_SPLITS + FURTHER_SPLITS) + unusual + small_panels


def plan_fault_cases(runner: TrialRunner) -> list[Row]:
    return list_cases("broken", runner, MAIN_SPLITS + FURTHER_SPLITS[-1:])


def plan_discovery_cases(runner: TrialRunner) -> list[Row]:
    """Take a part of the accuracy benchmark's trials, so that the models are shared."""
    hidden = [trial.keywords for trial in discovery.plan_hidden_trials(runner, MAIN_SPLITS + DISCOVERY_SETS)]
    rotated = discovery.list_rotated_cases(runner)
    return [
        *list_cases("donors", runner, MAIN_SPLITS),
        *({"case": "hidden", **item} for item in hidden[::3]),
        *({"case": "hidden", "cohort": "0.1% of a million cells", **item} for item in rotated[::5]),
        *({"case": "ungated", **item} for item in rotated[::2]),
    ]


def plan_training_cases(runner: TrialRunner) -> list[Row]:
    return list_cases("donors", runner, MAIN_SPLITS + FURTHER_SPLITS) + list_cases(
        "halves", runner, DISCOVERY_SETS
    )


def get_values(trials: pd.DataFrame, heading: str, **allowed: Sequence[str]) -> pd.Series:
    """Return the values under `heading`, in the rows whose other columns have `allowed` values."""
    trials = trials.reindex(columns=[heading, *allowed])
    for column, values in allowed.items():
        trials = trials[trials[column].isin(values)]
    return trials[heading].dropna().astype(float)


def compute_error_ratio(trials: pd.DataFrame, splits: Sequence[str]) -> float:
    errors, baseline = (get_values(trials, key, name=splits) for key in (donors.ERROR, donors.LIGHTGBM_ERROR))
    return gmean(errors / baseline) if len(errors) else np.nan


def summarise_alignment(trials: pd.DataFrame) -> Row:
    shifted, meaningless = batches.SHIFTED_SAMPLES, batches.MEANINGLESS_SAMPLES
    unshifted = list(set(trials["variant"].dropna()) - {*shifted, *meaningless})
    refused = [get_values(trials, key, variant=meaningless).mean() for key in ("Withheld, %", "Stopped, %")]
    return {
        "Donors: errors over LightGBM's": compute_error_ratio(trials, MAIN_SPLITS + FURTHER_SPLITS),
        "Donors: samples flagged": get_values(trials, "Flagged").sum(),
        "Shifted: wrong, %": 100 - get_values(trials, "Right, %", variant=shifted).mean(),
        "Shifted: outliers, %": get_values(trials, "Outliers, %", variant=shifted).mean(),
        "Not shifted: wrong, %": 100 - get_values(trials, "Right, %", variant=unshifted).mean(),
        "Not shifted: corrected, %": get_values(trials, "Corrected, %", variant=unshifted).mean(),
        "Not shifted: withheld, %": get_values(trials, "Withheld, %", variant=unshifted).mean(),
        "Meaningless: labelled, %": 100 - sum(refused),
    }


def summarise_faults(trials: pd.DataFrame) -> Row:
    broken, sound = trials[trials["markers"] != ""], trials[trials["markers"] == ""]
    return {
        "Broken: a wrong count, %": broken[broken_samples.WRONG_COUNT].mean(),
        "Broken: not named, %": 100 - broken["Its markers named, %"].mean(),
        "Broken: another marker named, %": broken["Another marker named, %"].mean(),
        "Broken: counts left empty, %": broken["Counts left empty, %"].mean(),
        "Sound: flagged, %": sound[broken_samples.FLAGGED].mean(),
    }


def summarise_discovery(trials: pd.DataFrame) -> Row:
    trials = trials.reindex(columns=list({*trials, "cohort"})).fillna({"cohort": "as gated"})
    hidden = {"case": ["hidden"], "cohort": ["as gated"]}
    return {
        "Nothing hidden: novel clusters": get_values(trials, "Novel clusters").sum(),
        "Nothing hidden: subsets": get_values(trials, "Subsets").sum(),
        "Nothing hidden: novel or unassigned, %": get_values(trials, donors.NOT_LABELLED).mean(),
        "Hidden: missed, %": 100 - get_values(trials, discovery.FOUND, **hidden).mean(),
        "Hidden: not novel, %": 100 - get_values(trials, "As novel, %", **hidden).mean(),
        "Hidden: 1 - F1": 1 - get_values(trials, discovery.CLUSTER_F1, **hidden).mean(),
        "Hidden: others wrong, %": 100 - get_values(trials, "Other cells right, %", **hidden).mean(),
        "Rare: 1 - F1": 1
        - get_values(trials, discovery.CLUSTER_F1, cohort=list(discovery.RARE_COHORTS)).mean(),
        "Ungated: 1 - F1": 1 - get_values(trials, discovery.CLUSTER_F1, case=["ungated"]).mean(),
    }


def summarise_training(trials: pd.DataFrame) -> Row:
    count_errors = pd.Series([x for item in trials["frequency_errors"].dropna() for x in item["relative"]])
    return {
        "Main splits: errors over LightGBM's": compute_error_ratio(trials, MAIN_SPLITS),
        "Further splits: errors over LightGBM's": compute_error_ratio(trials, FURTHER_SPLITS),
        "Count error: median, %": count_errors.median(),
        "Count error: 90th percentile, %": count_errors.quantile(0.9),
        "Halves of one sample: errors": get_values(trials, "Errors").mean(),
    }


STAGES = {
    "alignment": Stage(aligner, ALIGNMENT_RULES, plan_alignment_cases, summarise_alignment),
    "faults": Stage(marker_faults, FAULT_RULES, plan_fault_cases, summarise_faults),
    "discovery": Stage(discover, DISCOVERY_RULES, plan_discovery_cases, summarise_discovery),
    "training": Stage(None, TRAINING_RULES, plan_training_cases, summarise_training),
}


def list_increases(before: Row, after: Row) -> str:
    return "; ".join(
        key for key in before if after[key] - before[key] > _MIN_RELATIVE_CHANGE * after[key] + 1e-9
    )


def measure_stage(name: str, runner: TrialRunner) -> Tables:
    stage = STAGES[name]
    trials: list[Trial] = [partial(run_case, stage=name, **case) for case in stage.plan_cases(runner)]
    summaries = {rule: stage.summarise(rows) for rule, rows in runner.run(trials).groupby("rule", sort=False)}
    baseline = summaries[BASELINE]
    verdicts = [
        {
            "Disabled": f"{rule}={value}",
            "Worse": list_increases(baseline, summaries[rule]) or "NOTHING",
            "Better": list_increases(summaries[rule], baseline),
        }
        for rule, value in stage.rules.items()
    ]
    return {
        name: [{"Disabled": rule, **row} for rule, row in summaries.items()],
        f"{name}: changes": verdicts,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {name: partial(measure_stage, name) for name in STAGES}
    run_benchmark("ablation", __doc__, parts, arguments, seed_count=1)


if __name__ == "__main__":
    main()
