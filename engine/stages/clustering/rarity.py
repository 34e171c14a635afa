"""Sampling rates that favour rare cells, so that a bounded pool holds the small populations of any cohort."""

from __future__ import annotations

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.stages.clustering.kmeans import find_nearest_centroids, run_kmeans

CENTROID_COUNT = 48
OUTLIER_FRACTION = 0.3
"""Of the pool: drawn by distance from the centroids. The rest is divided equally among the centroids."""

_FITTED_CELLS = 12_000
_TAIL_PROBABILITIES = np.geomspace(1, 1e-3, 64)


class RarityScorer:
    """Scores cells against `values`, a uniform sample of the cohort whose own mean score is 1."""

    def __init__(self, values: np.ndarray, rng: np.random.Generator) -> None:
        fitted = values[rng.permutation(len(values))[:_FITTED_CELLS]]
        self._centroids, _ = run_kmeans(CpuBackend(), fitted, CENTROID_COUNT, rng, iteration_count=3)
        groups, distances = find_nearest_centroids(CpuBackend(), self._centroids, values)
        sizes = np.bincount(groups, minlength=len(self._centroids))
        self._group_scores = (1 - OUTLIER_FRACTION) * len(values) / np.count_nonzero(sizes) / sizes.clip(1)
        self._distances = np.quantile(distances, 1 - _TAIL_PROBABILITIES)
        mean_odds = np.interp(distances, self._distances, 1 / _TAIL_PROBABILITIES).mean()
        self._distance_scores = OUTLIER_FRACTION / mean_odds / _TAIL_PROBABILITIES

    def score_cells(self, values: np.ndarray) -> np.ndarray:
        """Return each cell's relative sampling rate. It depends on that cell alone."""
        groups, distances = find_nearest_centroids(CpuBackend(), self._centroids, values)
        return self._group_scores[groups] + np.interp(distances, self._distances, self._distance_scores)
