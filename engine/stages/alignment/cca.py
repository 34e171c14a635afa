"""The paper's batch step: canonical correlation, then mutual nearest neighbours as anchors.

It follows Seurat (Stuart et al. 2019) as far as the anchors. They then give one curve per marker, not a
vector per cell, so that a cell is corrected as it is read.
"""

from __future__ import annotations

import numpy as np

from dgcytof.backends import Backend

DIMENSIONS = 20
NEIGHBOURS = 5


def compute_canonical_vectors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each set's cells on the leading singular vectors of `z(first) @ z(second).T`, at length 1.

    That matrix is cells x cells, but its rank is at most the number of markers, so it is never formed.
    """
    (left, left_factor), (right, right_factor) = (
        np.linalg.qr(_standardise(cells)) for cells in (first, second)
    )
    left_rotation, singular_values, right_rotation = np.linalg.svd(
        left_factor @ right_factor.T, full_matrices=False
    )
    kept = np.flatnonzero(singular_values >= 1e-9 * singular_values[0])[:DIMENSIONS]
    return _normalise_rows(left @ left_rotation[:, kept]), _normalise_rows(right @ right_rotation.T[:, kept])


def find_anchors(backend: Backend, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of `first` and of `second`, pair by pair, that are among each other's nearest."""
    left, right = compute_canonical_vectors(first, second)
    forward, backward = (
        backend.find_neighbours(right, left, NEIGHBOURS)[0],
        backend.find_neighbours(left, right, NEIGHBOURS)[0],
    )
    rows, rank = np.nonzero((backward[forward] == np.arange(len(first))[:, None, None]).any(axis=2))
    return rows, forward[rows, rank]


def _standardise(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=0, dtype=np.float64)
    return centred / np.maximum(centred.std(axis=0), 1e-6)


def _normalise_rows(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)).astype(np.float32)
