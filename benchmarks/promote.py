"""The whole loop on gated data: hide a population, discover it, promote it, and label fresh cells.

The gated cells are split in three: reference, cohort and fresh cells. Of the populations with 300 cells or
more, the largest, the middle one and the smallest are hidden in turn. A cluster is given the hidden
population's name if most of its cells are from it.

hidden   the population is left out of the reference
ungated  the population stays in the reference, as ungated cells
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from sklearn.metrics import f1_score

import dgcytof
from benchmarks.common.datasets import DISCOVERY_SETS, load_single_sample
from benchmarks.common.tables import Row
from benchmarks.common.trials import (
    NO_DISCOVERY,
    Tables,
    TrialContext,
    TrialRunner,
    average_rows,
    run_benchmark,
)

_MIN_POPULATION_CELLS = 300


def promote_population(context: TrialContext, name: str, seed: int, population: str, mode: str) -> list[Row]:
    cells = load_single_sample(context.data, name).dropna().sample(frac=1, random_state=seed)
    reference, cohort, fresh = (cells.iloc[start::3] for start in range(3))
    reference = reference.assign(label=reference["label"].mask(reference["label"] == population))
    old_model = context.train(reference if mode == "ungated" else reference.dropna(), seed)
    results, labels = context.annotate(cohort, old_model, seed)
    is_member = labels["label"] == population
    purity = is_member.groupby(labels["cluster"]).mean()
    names = dict.fromkeys(purity.index[purity > 0.5], population)
    row = {"Its cells in the cohort": is_member.sum(), "Clusters named": len(names)}
    if names:
        models = old_model, dgcytof.promote(results, names, device="cpu", workers=1)
        before, after = (context.annotate(fresh, model, seed, NO_DISCOVERY)[1] for model in models)
        row["Its F1"] = f1_score(after["expected"] == population, after["predicted"] == population)
        for heading, table in (("Others' F1 before", before), ("Others' F1 after", after)):
            others = table[table["expected"] != population]
            row[heading] = f1_score(others["expected"], others["predicted"], average="weighted")
    return [row]


def measure_promotion(mode: str, runner: TrialRunner) -> Tables:
    trials = []
    for name in runner.select(DISCOVERY_SETS):
        sizes = load_single_sample(runner.context.data, name)["label"].value_counts()
        large = sizes.index[sizes >= _MIN_POPULATION_CELLS]
        trials += [
            partial(promote_population, name=name, seed=seed, population=population, mode=mode)
            for population in large[[0, len(large) // 2, -1]].unique()
            for seed in runner.seeds
        ]
    return {mode: average_rows(runner.run(trials), {"name": "Set", "population": "Hidden"})}


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {mode: partial(measure_promotion, mode) for mode in ("hidden", "ungated")}
    run_benchmark("promote", __doc__, parts, arguments, seed_count=1)


if __name__ == "__main__":
    main()
