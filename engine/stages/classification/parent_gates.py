"""Parent gates: their bounds, and the ungated cells that lie in one that the reference only names."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.hierarchy import build_membership, list_parent_gates, trace_path
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.core.samples import Reference
from dgcytof.stages.classification.gates import (
    EDGE_QUANTILE,
    MARGIN,
    MIN_EXCLUDED_CLASSES,
    find_union_bounds,
)
from dgcytof.stages.classification.novelty import NEGATIVE_LEVEL
from dgcytof.stages.sampling import rank_within_groups

logger = logging.getLogger(__name__)

MAX_FOREIGN_FRACTION = 0.05
"""Bounds that admit more of any population outside a gate do not describe that gate."""
_MAX_CELLS_PER_CLASS = 2000


def get_output_classes(
    label: np.ndarray, enclosing_gate: np.ndarray | None, population_count: int
) -> np.ndarray:
    """Return the index of each cell's output in `Network`."""
    ungated_output = population_count if enclosing_gate is None else population_count + 1 + enclosing_gate
    return np.where(label == NONE, ungated_output, label).astype(np.intp)


def find_parent_bounds(
    values: np.ndarray,
    outputs: np.ndarray,
    populations: Sequence[str],
    enclosing_gates: Sequence[str],
    parents: Mapping[str, str],
) -> np.ndarray | None:
    """Return `Model.parent_bounds` for cells in random order. `outputs` are from `get_output_classes`."""
    if not parents:
        return None
    membership = build_membership(parents, [*populations, *enclosing_gates], list_parent_gates(parents))
    return find_union_bounds(values, outputs, np.insert(membership, len(populations), False, axis=0).T)


def infer_enclosing_gates(reference: Reference) -> Reference:
    """Give each parent gate without cells of its own the ungated cells that are certainly inside it.

    A hierarchy sheet names parents without gating them. A cell is inside one if it has every marker that
    all its descendants have, and no marker that distinguishes a population outside it. It stays ungated.
    """
    parents, populations = reference.parents, reference.populations
    # A gate above one that was drawn was drawn too, and is empty if it has no cells of its own.
    drawn = {gate for name in reference.enclosing_gates for gate in trace_path(parents, name)}
    gates = [gate for gate in list_parent_gates(parents) if gate not in {*drawn, *populations}]
    enclosing_gate = np.full(len(reference.label), NONE, np.int16)
    if reference.enclosing_gate is not None:
        enclosing_gate[:] = reference.enclosing_gate
    names = list(reference.enclosing_gates)
    keys = np.random.default_rng(0).random(len(reference.label))
    rows = rank_within_groups(reference.label, keys) < _MAX_CELLS_PER_CLASS
    values, label = reference.values[rows], reference.label[rows]

    for gate in sorted(gates, key=lambda gate: -len(trace_path(parents, gate))):
        bounds = _find_shared_bounds(values, label, build_membership(parents, populations, [gate])[:, 0])
        if bounds is None:
            continue
        ancestors = [NONE, *(names.index(name) for name in trace_path(parents, gate) if name in names)]
        is_inside = (reference.label == NONE) & np.isin(enclosing_gate, ancestors)
        for marker in np.flatnonzero(np.isfinite(bounds).any(axis=0)):
            column = reference.values[:, marker]
            is_inside &= (column >= bounds[0, marker]) & (column <= bounds[1, marker])
        if is_inside.any():
            enclosing_gate[is_inside] = len(names)
            names.append(gate)
            positive_markers = (
                reference.markers[index].marker for index in np.flatnonzero(bounds[0] > -np.inf)
            )
            logger.info(
                "%s also holds %s, positive like all its populations for %s.",
                *(gate, format_count(int(is_inside.sum()), "ungated cell"), format_list(positive_markers)),
            )
    return replace(reference, enclosing_gates=tuple(names), enclosing_gate=enclosing_gate if names else None)


def _find_shared_bounds(values: np.ndarray, label: np.ndarray, is_member: np.ndarray) -> np.ndarray | None:
    """Return the bounds (2 x markers) that the populations `is_member` share, or None if they are no gate."""
    cells = {int(code): values[label == code] for code in np.unique(label)}
    members = [rows for code, rows in cells.items() if code != NONE and is_member[code]]
    foreign = [rows for code, rows in cells.items() if code != NONE and not is_member[code]]
    if len(members) < 2:
        return None
    edges = np.array([np.quantile(rows, [EDGE_QUANTILE, 1 - EDGE_QUANTILE], axis=0) for rows in members])
    lower, upper = edges[:, 0].min(axis=0) - MARGIN, edges[:, 1].max(axis=0) + MARGIN
    lower[lower <= NEGATIVE_LEVEL] = -np.inf
    medians = np.array([np.median(rows, axis=0) for rows in foreign]).reshape(-1, len(upper))
    upper[~(medians > upper).any(axis=0)] = np.inf
    # Without a positive marker of its own, the gate would take every cell that no marker stains.
    others = foreign or [values[label == NONE]]
    has_own_marker = any(
        len(rows) and (rows < lower).any(axis=1).mean() > MIN_EXCLUDED_CLASSES for rows in others
    )
    admitted_fractions = [((rows >= lower) & (rows <= upper)).all(axis=1).mean() for rows in foreign]
    is_gate = has_own_marker and max(admitted_fractions, default=0) <= MAX_FOREIGN_FRACTION
    return np.array([lower, upper]) if is_gate else None
