"""Labels that a model derives without gated cells for them, scored on held-out cells of public data.

without  `train MODEL --without MARKER`, beside a model trained on the real reference without that marker
parents  a parent that `--hierarchy` only names, when the reference leaves some of its populations ungated
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import pandas as pd
from sklearn.metrics import f1_score

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.common.trials import (
    NO_DISCOVERY,
    Tables,
    TrialContext,
    TrialRunner,
    average_rows,
    run_benchmark,
)

POISED = "poised: P015_Pea, P015_Un"
REMOVED_MARKERS = {"levine13": "CD45RA", "levine32: H1": "CD16", POISED: "TCRgd"}
T_CELL_PATTERNS = {
    "levine13": ("_T_cells", "Mature_CD8"),
    POISED: ("Teff|Treg|CD8|CD4pos|gdTCR", "gdTCR"),
}
"""For each split, the names of its T cells' populations, and of those that are left ungated."""


def remove_marker(context: TrialContext, name: str, seed: int, marker: str) -> list[Row]:
    reference, cohort, cofactor = context.load_split(name, seed)
    full_model = context.train(reference, seed, cofactor=cofactor)
    models = {
        "full panel": full_model,
        "retrained on real cells": context.train(reference.drop(columns=marker), seed, cofactor=cofactor),
        "--without": dgcytof.train(full_model, without=marker, device="cpu", workers=1),
    }
    row: Row = {"Pairs named": len(models["--without"].summary["inseparable"])}
    row["pairs"] = models["--without"].summary["inseparable"]
    for title, model in models.items():
        labels = context.annotate(cohort, model, seed, NO_DISCOVERY)[1]
        row[f"Wrong, {title} (%)"] = 100 * (labels["predicted"] != labels["expected"]).mean()
    return [row]


def infer_parent(context: TrialContext, name: str, seed: int) -> list[Row]:
    (reference, cohort, cofactor), (members, ungated) = context.load_split(name, seed), T_CELL_PATTERNS[name]
    label = reference["label"].mask(reference["label"].str.contains(ungated, na=False))
    children = label[label.str.contains(members, na=False)].unique()
    settings = [item for item in context.overrides if item.startswith("method")]
    settings += [f"seed={seed}", f"cofactor={cofactor}", "scale=arcsinh", "device=cpu", "workers=1"]
    hierarchy = pd.DataFrame({"population": children, "parent": "T cells"})
    model = dgcytof.train(reference.assign(label=label), hierarchy=hierarchy, overrides=settings)
    labels = context.annotate(cohort, model, seed, NO_DISCOVERY)[1]
    is_member, is_counted = labels["expected"].str.contains(members), labels["parent"].notna()
    return [
        {
            "Gated T cells": is_member.sum(),
            "Sum of the children": labels["population"].isin(children).sum(),
            "Parent's total": is_counted.sum(),
            "Its F1": f1_score(is_member, is_counted),
        }
    ]


def measure_marker_removal(runner: TrialRunner) -> Tables:
    trials = [
        partial(remove_marker, name=name, seed=seed, marker=REMOVED_MARKERS[name])
        for name in runner.select(REMOVED_MARKERS)
        for seed in runner.seeds
    ]
    return {"without": average_rows(runner.run(trials), {"name": "Reference", "marker": "Without"})}


def measure_parent_inference(runner: TrialRunner) -> Tables:
    names = runner.select(T_CELL_PATTERNS)
    trials = [partial(infer_parent, name=name, seed=seed) for name in names for seed in runner.seeds]
    return {"parents": average_rows(runner.run(trials), {"name": "Reference"})}


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {"without": measure_marker_removal, "parents": measure_parent_inference}
    run_benchmark("derived_labels", __doc__, parts, arguments, seed_count=1)


if __name__ == "__main__":
    main()
