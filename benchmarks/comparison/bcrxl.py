"""The BCR-XL study (Bodenmiller et al., 2012): 8 donors, each unstimulated and stimulated."""

from __future__ import annotations

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import ttest_rel

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.comparison.error_rates import ALPHA, compute_rejection_rate
from benchmarks.comparison.simulation import Trial
from dgcytof.export.groups import list_groups, read_cell_totals, read_group_counts
from dgcytof.export.median_table import read_median_table

_LISTED_CHANGES = 8


def load_published_counts(data: Path) -> tuple[list[str], Trial]:
    """Return the populations of Nowicka et al.'s workflow, and their counts as a paired study."""
    table = pd.read_csv(data / "cohort/bcrxl_published/counts.csv")
    counts = table.drop(columns=["file", "donor", "condition"])
    group, pair = (table["condition"] == "BCR-XL").to_numpy(int), pd.factorize(table["donor"])[0]
    values = counts.to_numpy(float).T
    return list(counts), Trial(values, group, pair, np.zeros(len(values)), values.sum(axis=0))


def compare_published_counts(data: Path) -> list[Row]:
    """Set our paired test beside the three of tests.csv, whose estimates are natural logarithms."""
    populations, trial = load_published_counts(data)
    estimates = trial.estimate_changes()
    expected = pd.read_csv(data / "cohort/bcrxl_published/tests.csv").query("design == 'paired'")
    rows = []
    for index, name in enumerate(populations):
        tests = expected[expected["population"] == name].set_index("test")
        effect, p_value = estimates.effect[index, 0], estimates.adjusted_p_value[index, 0]
        is_same = (np.sign(tests["estimate"]) == np.sign(effect)) & (
            (tests["p_adjusted"] < ALPHA) == (p_value < ALPHA)
        )
        rows.append(
            {
                "Population": name,
                "log2 fold change": effect,
                "edgeR's": tests["estimate"]["edger"] / np.log(2),
                "Adjusted p": p_value,
                "edgeR's adjusted p": tests["p_adjusted"]["edger"],
                "Tests that agree": int(is_same.sum()),
            }
        )
    return rows


def compare_files(data: Path, directory: Path) -> dict[str, list[Row]]:
    """Cluster the files, rank the changes of state, and repeat the tests with the conditions shuffled."""
    cohort = data / "cohort/bcrxl"
    sheets = {
        "samples": cohort / "sample_table_bodenmiller_2012.csv",
        "panel": data / "cohort/bcrxl_panel.csv",
    }
    overrides = ["export=medians", "report.enabled=false"]
    results = dgcytof.cluster(cohort, directory / "bcrxl", **sheets, overrides=overrides)
    comparison = dgcytof.compare(results, "condition", pair="patient", overrides=overrides[1:])
    names, samples = list(list_groups(results).names), comparison.measurements.samples
    table = read_median_table(results, samples)
    assert table is not None
    cd20 = results.medians.groupby("population")["CD20"].median()
    changes = [
        {"Rank": rank, "Marker": row.marker, "Population": comparison.describe_population(row.population)}
        | {"Difference": row.difference, "Adjusted p": row.adjusted_p_value}
        for rank, row in enumerate(comparison.state_changes.itertuples(), 1)
        if rank <= _LISTED_CHANGES or (row.marker == "pS6" and cd20[row.population] > cd20.max() / 2)
    ]

    design = comparison.design
    assert design.pair is not None
    group, pair, no_effects = design.by.values, design.pair.values, np.zeros(0)
    counts, totals = read_group_counts(results).loc[samples, names], read_cell_totals(results)[samples]
    cells = table.cells.T.repeat(len(table.markers), axis=0)
    trials = {
        "Abundance, published counts": load_published_counts(data)[1],
        "Abundance, clusters": Trial(counts.to_numpy().T, group, pair, no_effects, totals.to_numpy()),
        "State, clusters": Trial(
            table.values.reshape(len(samples), -1).T, group, pair, no_effects, None, cells
        ),
    }
    shuffled = [{"Test": name, **measure_shuffled_rates(trial)} for name, trial in trials.items()]
    return {"BCR-XL: changes of state": changes, "BCR-XL: conditions shuffled": shuffled}


def measure_shuffled_rates(trial: Trial, shuffle_count: int = 128) -> Row:
    """Return the percentage of p < ALPHA over every swap within pairs, and over random permutations."""
    assert trial.pair is not None
    rng, pairs = np.random.default_rng(0), np.unique(trial.pair)
    # Swapping all pairs only changes the sign, so the first pair stays as it is.
    swaps = (swap for size in range(len(pairs)) for swap in combinations(pairs[1:], size))
    swapped = [trial._replace(group=trial.group ^ np.isin(trial.pair, swap)) for swap in swaps]
    shuffles = {
        "Within pairs, %": swapped,
        "Unpaired, %": (
            trial._replace(group=rng.permutation(trial.group), pair=None) for _ in range(shuffle_count)
        ),
    }
    row = {
        name: compute_rejection_rate(np.concatenate([item.estimate_changes().p_value for item in trials]))
        for name, trials in shuffles.items()
    }
    if trial.totals is not None:
        log_shares = np.log((trial.values + 0.5) / trial.totals)
        by_group = (
            np.split(log_shares[:, np.lexsort((item.pair, item.group))], 2, axis=1) for item in swapped
        )
        p_values = np.array([ttest_rel(*halves, axis=1).pvalue for halves in by_group])
        row["Within pairs, Student's t, %"] = compute_rejection_rate(p_values)
    return row
