"""False positives and power on simulated studies, beside edgeR and limma."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.common.tables import Row
from benchmarks.comparison.oracles import run_oracles
from benchmarks.comparison.simulation import Trial, simulate_counts, simulate_medians

ALPHA = 0.05
_NULLS_PER_PLANTED_STUDY = 2
_EDGER_METHODS = {"edgeR QL": "quasi_p", "edgeR LRT": "p"}
_SCENARIOS: dict[str, tuple[Callable[..., Trial], dict[str, str]]] = {
    "Abundance, log-normal": (simulate_counts, _EDGER_METHODS),
    "Abundance, gamma": (partial(simulate_counts, variation="gamma"), _EDGER_METHODS),
    "State": (simulate_medians, {"limma": "p", "limma, weighted": "weighted_p"}),
}


def compute_rejection_rate(p_values: np.ndarray) -> float:
    """Return the percentage of the tests that were made (are not NaN) with p below ALPHA."""
    return 100 * float(np.mean(p_values[np.isfinite(p_values)] < ALPHA))


def measure_error_rates(group_sizes: Sequence[int], study_count: int) -> dict[str, list[Row]]:
    """Half of the `study_count` studies of each scenario and size are paired."""
    rng = np.random.default_rng(0)
    studies = {
        (name, size): [simulate(rng, size, bool(index % 2), True) for index in range(study_count)]
        for name, (simulate, _) in _SCENARIOS.items()
        for size in group_sizes
    }
    outputs = iter(run_oracles([trial.to_oracle_case() for trials in studies.values() for trial in trials]))
    tables: dict[str, list[Row]] = {}
    for (name, size), trials in studies.items():
        simulate, methods = _SCENARIOS[name]
        nulls = (
            simulate(rng, size, bool(index % 2), False)
            for index in range(_NULLS_PER_PLANTED_STUDY * study_count)
        )
        null_p_values = np.concatenate([trial.estimate_changes().p_value for trial in nulls])
        is_planted = np.concatenate([trial.effects != 0 for trial in trials])
        ours = np.concatenate([trial.estimate_changes().p_value[:, 0] for trial in trials])
        own_outputs = list(islice(outputs, len(trials)))
        theirs = {
            label: np.concatenate([item[key] for item in own_outputs]) for label, key in methods.items()
        }
        # A planted change that was left out for too few cells counts as missed.
        p_values = {"dgcytof": np.where(is_planted, np.nan_to_num(ours, nan=1), ours), **theirs}
        row = {"Samples a group": size, "No change planted, %": compute_rejection_rate(null_p_values)}
        for label, values in p_values.items():
            row[f"False, {label}, %"] = compute_rejection_rate(values[~is_planted])
        for label, values in p_values.items():
            row[f"Power, {label}, %"] = compute_rejection_rate(values[is_planted])
        tables.setdefault(name, []).append(row)
    return tables
