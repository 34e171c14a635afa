"""The counts of parent gates, from those of the populations and of the cells without one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.core.cells import NONE, Cells, Status
from dgcytof.core.hierarchy import build_membership, trace_path
from dgcytof.core.model import Model


class ParentTotals(NamedTuple):
    """Both arrays are samples x `Model.parent_gates`."""

    counts: np.ndarray
    is_unreliable: np.ndarray


def find_cluster_parents(model: Model, names: Sequence[str], members: Sequence[Cells]) -> dict[str, str]:
    """Return the innermost gate around most of each cluster's `members`, for the clusters that have one."""
    gates, parents = model.parent_gates, {}
    membership = build_membership(model.parents, gates, gates)
    population_membership = build_membership(model.parents, model.populations, gates)
    for name, cells in zip(names, members, strict=True):
        labels = cells.labels
        counts = membership[labels.parent[labels.parent != NONE]].sum(axis=0)
        counts += population_membership[labels.population[labels.status == Status.KNOWN]].sum(axis=0)
        if len(indices := np.flatnonzero(counts > len(cells) / 2)):
            parents[name] = max(
                (gates[index] for index in indices), key=lambda gate: len(trace_path(model.parents, gate))
            )
    return parents


def compute_parent_totals(
    model: Model,
    parents: dict[str, str],
    populations: Sequence[str],
    counts: np.ndarray,
    enclosed_counts: np.ndarray,
    is_unreliable: np.ndarray,
) -> ParentTotals:
    """Add up samples x `populations` `counts` and samples x gates `enclosed_counts`, of cells in no child.

    `is_unreliable` has a column for each population, then one for the ungated cells.
    """
    gates = model.parent_gates
    membership = build_membership(parents, populations, gates)
    has_ungated = build_membership(parents, model.enclosing_gates, gates).any(axis=0)
    return ParentTotals(
        counts @ membership + enclosed_counts @ build_membership(parents, gates, gates),
        is_unreliable @ np.vstack([membership, has_ungated]),
    )
