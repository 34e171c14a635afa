"""Dense groups in a sample of cells: UMAP, then HDBSCAN."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from dgcytof.backends import Backend
from dgcytof.backends.protocol import ClusterSelection
from dgcytof.core.cells import NONE

MIN_SEPARATION = 4.0
"""In standard deviations. The halves of a Gaussian are 2.7 apart, and those of a uniform smear 3.5."""
_VARIANCE_FLOOR = 0.04
_VOTE_COUNT = 15


def find_dense_groups(
    backend: Backend,
    values: np.ndarray,
    method: dict[str, Any],
    seed: int,
    min_size: int,
    selections: tuple[ClusterSelection, ...] = ("eom",),
) -> list[np.ndarray]:
    """Return each cell's group, from 0, or NONE, for each of HDBSCAN's `selections` on one embedding."""
    if len(values) < max(min_size, method["min_samples"] + 1, 4):
        return [np.full(len(values), NONE) for _ in selections]
    neighbour_count = min(method["neighbours"], len(values) - 1)
    embedding = backend.embed_umap(values, 2, neighbour_count, method["min_dist"], seed)
    return [
        backend.cluster_hdbscan(embedding, min_size, method["min_samples"], selection).astype(np.int64)
        for selection in selections
    ]


def split_wide_groups(
    values: np.ndarray, groups: np.ndarray, leaves: np.ndarray, max_width: float
) -> np.ndarray:
    """Merge touching `groups`, then split off the `leaves` that lie `max_width` from its group's median."""
    merged, parts = merge_touching_groups(values, groups), np.full(len(values), NONE)
    medians = {index: np.median(values[merged == index], axis=0) for index in np.unique(merged)}
    for leaf in range(leaves.max() + 1):
        is_member = leaves == leaf
        if np.abs(np.median(values[is_member], axis=0) - medians[merged[is_member][0]]).max() > max_width:
            parts[is_member] = merged.max() + 1 + leaf
    return np.where(parts == NONE, merged, merge_touching_groups(values, parts))


def assign_noise_points(
    backend: Backend, values: np.ndarray, groups: np.ndarray, min_vote: float
) -> np.ndarray:
    """Give each cell with no group the one that holds at least `min_vote` of its nearest cells.

    HDBSCAN never returns a single cluster, so if it found none, all the cells are taken as one.
    """
    noise = np.flatnonzero(groups == NONE)
    if len(noise) == len(groups):
        return np.zeros_like(groups)
    groups = groups.copy()
    if len(noise):
        nearest = groups[backend.find_neighbours(values, values[noise], min(_VOTE_COUNT, len(values)))[0]]
        votes = ((nearest[:, :, None] == nearest[:, None, :]) & (nearest[:, :, None] != NONE)).mean(axis=2)
        winners = nearest[np.arange(len(nearest)), votes.argmax(axis=1)]
        groups[noise] = np.where(votes.max(axis=1) >= min_vote, winners, NONE)
    return groups


def merge_touching_groups(
    values: np.ndarray, groups: np.ndarray, are_separate: Callable[[int, int], bool] = lambda *_: False
) -> np.ndarray:
    """Merge the groups that have no gap between them, closest first, since UMAP tears a smear into pieces.

    Two unions must be close as wholes and also touch, by a piece of each, or a broad one would absorb all.
    Two pieces that `are_separate` do not count as touching.
    """
    groups = groups.copy()
    moments = {
        index: _compute_moments(values[groups == index]) for index in np.unique(groups[groups != NONE])
    }
    contacts = {
        frozenset((a, b)): np.inf if are_separate(a, b) else _compute_separation(moments[a], moments[b])
        for a, b in combinations(moments, 2)
    }
    gaps = dict(contacts)
    while gaps and min(gaps.values()) < MIN_SEPARATION:
        kept, removed = sorted(min(gaps, key=gaps.__getitem__))
        groups[groups == removed] = kept
        moments[kept] = _compute_moments(values[groups == kept])
        del moments[removed], gaps[frozenset((kept, removed))]
        for other in moments.keys() - {kept}:
            pair, removed_pair = frozenset((kept, other)), frozenset((removed, other))
            contacts[pair] = min(contacts[pair], contacts[removed_pair])
            gaps[pair] = max(contacts[pair], _compute_separation(moments[kept], moments[other]))
            del gaps[removed_pair]
    return groups


def order_by_size(groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the groups that have cells, by descending total weight."""
    sizes = np.bincount(groups[groups != NONE], weights[groups != NONE])
    return np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]


def _compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = values.mean(axis=0, dtype=np.float64)
    return mean, (values - mean).T @ (values - mean) / len(values)


def _compute_separation(first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]) -> float:
    """Return the distance between two groups' means, over their mean deviation along that line."""
    line = first[0] - second[0]
    square = line @ line + 1e-12
    deviations = [
        np.sqrt(line @ covariance @ line / square + _VARIANCE_FLOOR) for _, covariance in (first, second)
    ]
    return float(2 * np.sqrt(square) / sum(deviations))
