"""A small panel with a gate tree, whose cells lie far enough apart that every count is known."""

import numpy as np
import pandas as pd

MARKERS = ["CD3", "CD4", "CD8", "CD19", "IgM", "CD14", "CD56"]
POSITIVE_MARKERS = {
    "CD4 T": ["CD3", "CD4"],
    "CD8 T": ["CD3", "CD8"],
    "IgM+ B": ["CD19", "IgM"],
    "Switched B": ["CD19"],
    "Monocytes": ["CD14"],
    "double-negative T": ["CD3"],
    "unstained": [],
    "double-positive T": ["CD3", "CD4", "CD8"],
}
POPULATIONS = list(POSITIVE_MARKERS)[:5]
REFERENCE_SIZES = dict(zip(POSITIVE_MARKERS, [700, 500, 400, 100, 400, 200, 200], strict=False))
PARENTS = {
    "CD4 T": "T cells",
    "CD8 T": "T cells",
    "IgM+ B": "B cells",
    "Switched B": "B cells",
    "T cells": "Lymphocytes",
    "B cells": "Lymphocytes",
}
HIERARCHY = pd.DataFrame({"population": list(PARENTS), "parent": list(PARENTS.values())})
FAST_SETTINGS = {"scale": "arcsinh", "device": "cpu", "method": {"network": {"batches": 300}}}


def simulate_table(sizes, seed):
    """Return shuffled cells with their `kind`, and a `label` that is empty outside `POPULATIONS`."""
    rng = np.random.default_rng(seed)
    kinds = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    is_positive = np.array([[marker in POSITIVE_MARKERS[kind] for marker in MARKERS] for kind in kinds])
    values = np.abs(4 * is_positive + rng.normal(0, 0.35, is_positive.shape))
    labels = np.where(np.isin(kinds, POPULATIONS), kinds, "")
    return pd.DataFrame(values, columns=MARKERS).assign(label=labels, kind=kinds)
