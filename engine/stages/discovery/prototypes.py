"""Extend groups from the cells that they were fitted on to any cell, by its nearest prototype."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import NONE, Array

CELLS_PER_PROTOTYPE = 16
MAX_PROTOTYPES_PER_GROUP = 48
RADIUS_FACTOR = 1.3
"""A group reaches this many times as far from its prototypes as 99% of its fitted cells lie."""
_ITERATION_COUNT = 3


@dataclass(frozen=True)
class Prototypes:
    values: np.ndarray
    groups: np.ndarray
    radii: np.ndarray

    def find_groups(self, backend: Backend, values: Array) -> Array:
        """Return the group of each row's nearest prototype, or NONE beyond its radius, on the device."""
        indices, distances = backend.find_nearest(self.values, values)
        is_within = distances <= backend.upload(self.radii)[indices]
        return backend.xp.where(is_within, backend.upload(self.groups)[indices], NONE)


def use_every_cell(values: np.ndarray, groups: np.ndarray) -> Prototypes:
    """Return the fitted cells themselves, which so keep exactly their groups."""
    return Prototypes(values, groups, np.full(len(values), np.inf))


def fit_prototypes(values: np.ndarray, groups: np.ndarray) -> Prototypes:
    """Return the k-means centres of each group and of the cells with none, which are quick to search."""
    parts = []
    for index in np.unique(groups):
        members = values[groups == index]
        centres = members[:: max(CELLS_PER_PROTOTYPE, len(members) // MAX_PROTOTYPES_PER_GROUP)]
        for _ in range(_ITERATION_COUNT):
            is_nearest = _find_nearest_centres(centres, members) == np.arange(len(centres))[:, None]
            is_nearest = is_nearest[is_nearest.any(axis=1)].astype(np.float32)
            centres = is_nearest @ members / is_nearest.sum(axis=1, keepdims=True)
        distances = np.linalg.norm(members - centres[_find_nearest_centres(centres, members)], axis=1)
        radius = RADIUS_FACTOR * np.quantile(distances, 0.99) + 0.1
        parts.append((centres, np.full(len(centres), index), np.full(len(centres), radius)))
    return Prototypes(*map(np.concatenate, zip(*parts, strict=True)))


def _find_nearest_centres(centres: np.ndarray, values: np.ndarray) -> np.ndarray:
    """With so few centres, one matrix product is faster than building the back end's search tree."""
    return (np.square(centres).sum(axis=1) - 2 * values @ centres.T).argmin(axis=1)
