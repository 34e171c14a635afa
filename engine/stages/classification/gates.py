"""Recover each population's gate: the few bounds on single markers that set it apart from all other cells."""

from __future__ import annotations

import numpy as np

from dgcytof.stages.sampling import rank_within_groups

EDGE_QUANTILE = 0.005
MARGIN = 0.3
"""In arcsinh units: how far beyond the reference's cells a gate may lie in another sample."""
MIN_EXCLUDED_CLASSES = 0.25
"""A bound defines a population only if it excludes this fraction of a class that no other bound excludes."""
_MAX_CELLS_PER_CLASS = 500


def find_gate_bounds(values: np.ndarray, classes: np.ndarray, population_count: int) -> np.ndarray:
    """Return `Model.gate_bounds` for cells in random order, by greedy set cover of the other classes."""
    return find_union_bounds(
        values, classes, np.eye(population_count, max(population_count, classes.max() + 1), dtype=bool)
    )


def find_union_bounds(values: np.ndarray, classes: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Like `find_gate_bounds`, for gates that each hold the classes in a row of the mask `membership`."""
    rows = rank_within_groups(classes, np.arange(len(classes))) < _MAX_CELLS_PER_CLASS
    # With the values' negatives beside them, an upper bound is a lower bound too.
    signed, other_classes = np.hstack([values[rows], -values[rows]]), classes[rows]
    class_weights = (1 / np.bincount(other_classes).clip(1))[other_classes].astype(np.float32)
    bounds = np.full((len(membership), signed.shape[1]), -np.inf, np.float32)
    class_edges = {
        index: _find_edges(values[classes == index])
        for index in np.unique(classes)
        if membership[:, index].any()
    }
    for gate, is_member in enumerate(membership):
        if not (member_edges := [edges for index, edges in class_edges.items() if is_member[index]]):
            continue
        edges, widened = np.min(member_edges, axis=0)
        is_excluded, weights = signed < edges, class_weights * ~is_member[other_classes]
        scores = is_excluded + np.float32(0.1) * (signed < widened)  # Of equal bounds, the safer one wins.
        while True:
            best = (weights @ scores).argmax()
            if weights @ is_excluded[:, best] < MIN_EXCLUDED_CLASSES:
                break
            bounds[gate, best] = widened[best]
            weights = weights * ~is_excluded[:, best]
    return bounds.reshape(len(membership), 2, -1) * np.array([[1], [-1]], np.float32)


def _find_edges(members: np.ndarray) -> np.ndarray:
    """Return a class's lower edges on the markers and then on their negatives: exact, and with a margin."""
    members = np.hstack([members, -members])
    edges = np.quantile(members, EDGE_QUANTILE, axis=0)
    return np.array([edges, edges - MARGIN - 2 * members.std(axis=0) / np.sqrt(len(members))])
