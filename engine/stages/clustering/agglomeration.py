"""Cluster a weighted pool of cells: split it into many microclusters, then merge the cheapest pair in turn.

The cost of a merge is a product of powers, in `_Microclusters.compute_costs`. It rises with the distance
between the two groups and with the lack of nearest-neighbour edges between them, but far less than linearly
with their size. So a rare, separate population outlasts the halves of a large one.
"""

from __future__ import annotations

import numpy as np

from dgcytof.backends import Backend
from dgcytof.stages.clustering.kmeans import compute_group_means, run_kmeans

MIN_MICROCLUSTER_COUNT = 200
MIN_MICROCLUSTER_CELLS = 10
NEIGHBOUR_COUNT = 15
SMOOTHING_NEIGHBOURS = 8
"""k-means sees each cell as the mean of this many neighbours, which removes most of the counting noise."""
STOP_COST, STOP_MARKER_COUNT = 30.0, 10
"""Without a stated count, merging stops at this cost, which grows as the root of any further markers."""
MAX_AUTOMATIC_COUNT = 60

SEPARATION_EXPONENT, SPREAD_EXPONENT = 0.3, 0.75
SIZE_EXPONENT, LARGER_SIZE_EXPONENT = 0.3, -0.2
SMALL_FRACTION, SMALL_EXPONENT = 0.0035, 0.8
"""Below this fraction of the cohort, a merge gets cheaper faster, since stray events form such groups."""
MAX_MARKER_SQUARE, MAX_SEPARATION = 80.0, 12.0
"""Soft limits: a marker that is very bright, as on an antibody aggregate, counts as merely positive."""
MIN_CONNECTIVITY = 0.03

_WHITENING_GROUPS = 40
_WHITENING_SHRINKAGE = 0.3
_PRIOR_CELLS = 20
_MIN_VARIANCE = 0.05
_MIN_EDGE_LENGTH = 0.02


def cluster_cells(
    backend: Backend, values: np.ndarray, weights: np.ndarray, count: int | None, seed: int
) -> np.ndarray:
    """Return each cell's cluster, numbered from 0 by descending weight.

    `weights` are the numbers of cells that the rows of `values` represent. There are fewer than `count`
    clusters only if there are too few distinct cells.
    """
    rng = np.random.default_rng(seed)
    points = _whiten_noise(backend, values, weights, rng)
    neighbours = backend.download(backend.find_neighbours(points, points, NEIGHBOUR_COUNT + 1)[0])
    smoothed = points[neighbours[:, :SMOOTHING_NEIGHBOURS]].mean(axis=1)
    microcluster_count = max(
        min(MIN_MICROCLUSTER_COUNT, len(points) // MIN_MICROCLUSTER_CELLS), 3 * (count or 2)
    )
    _, groups = run_kmeans(backend, smoothed, microcluster_count, rng)
    roots = _merge_microclusters(_Microclusters(points, weights, groups, neighbours[:, 1:]), count)
    clusters = np.unique(roots, return_inverse=True)[1][groups]
    return np.argsort(np.argsort(-np.bincount(clusters, weights), kind="stable"))[clusters]


def _whiten_noise(
    backend: Backend, values: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Shrink the directions in which cells vary within a population, such as cell size, by half in log scale.

    The transform is symmetric, so each axis still stands for one marker. The mean variance within a
    population becomes 1.
    """
    _, groups = run_kmeans(backend, values, _WHITENING_GROUPS, rng, iteration_count=3)
    residuals = values - compute_group_means(values, groups, weights)[groups]
    variances, axes = np.linalg.eigh((residuals.T * weights) @ residuals / weights.sum())
    variances = variances.clip(1e-6)
    gains = (variances + _WHITENING_SHRINKAGE * variances.mean()) ** -0.25
    gains /= np.sqrt(np.mean(gains**2 * variances))
    return (values - values.mean(axis=0)) @ ((axes * gains) @ axes.T).astype(np.float32)


class _Microclusters:
    """Each group's fraction of the cohort, means and variances, and the neighbour edges between groups."""

    def __init__(
        self, points: np.ndarray, weights: np.ndarray, groups: np.ndarray, neighbours: np.ndarray
    ) -> None:
        row_counts = np.bincount(groups)[:, None]
        count = len(row_counts)
        self.fractions = np.bincount(groups, weights) / weights.sum()
        self.means = compute_group_means(points, groups, weights)
        variances = compute_group_means(np.square(points - self.means[groups]), groups, weights)
        prior = _PRIOR_CELLS * self.fractions @ variances
        self.variances = (row_counts * variances + prior) / (row_counts + _PRIOR_CELLS) + _MIN_VARIANCE
        pairs = (groups[:, None] * count + groups[neighbours]).ravel()
        edges = np.bincount(pairs, minlength=count**2).reshape(count, count)
        self.degrees = edges.sum(axis=0) + edges.sum(axis=1)
        # With few markers, neighbours are close, and so few edges cross even a boundary in a dense region.
        edge_length = np.sqrt(np.median(np.square(points - points[neighbours[:, -1]]).mean(axis=1)))
        self.edges = (edges + edges.T) / max(edge_length, _MIN_EDGE_LENGTH)

    def compute_costs(self, index: int) -> np.ndarray:
        """Return the log cost of merging group `index` with each group."""
        fractions, spreads = self.fractions, self.variances.mean(axis=1)
        squares = np.square(self.means - self.means[index]) + 1e-12
        # A gate needs only one marker, so the best one counts beside the whole distance.
        separation = (squares / (self.variances + self.variances[index])).max(axis=1)
        connectivity = self.edges[index] * (1 / self.degrees + 1 / self.degrees[index])
        size = _combine_harmonically(fractions, fractions[index])
        # The larger group's spread keeps a broad cluster from absorbing its neighbours one by one.
        spread = np.where(fractions > fractions[index], spreads, spreads[index])
        return (
            np.log(_combine_harmonically(squares, MAX_MARKER_SQUARE).sum(axis=1))
            + SEPARATION_EXPONENT * np.log(_combine_harmonically(separation, MAX_SEPARATION))
            - np.log(connectivity + MIN_CONNECTIVITY)
            + SIZE_EXPONENT * np.log(size)
            + LARGER_SIZE_EXPONENT * np.log(np.maximum(fractions, fractions[index]))
            + SMALL_EXPONENT * np.log(size / (size + SMALL_FRACTION))
            + SPREAD_EXPONENT * np.log(spread)
        )

    def merge_groups(self, target: int, source: int) -> None:
        share = self.fractions[source] / (self.fractions[target] + self.fractions[source])
        difference = self.means[source] - self.means[target]
        self.variances[target] += share * (
            self.variances[source] - self.variances[target] + (1 - share) * difference**2
        )
        self.means[target] += share * difference
        for totals in (self.fractions, self.degrees, self.edges, self.edges.T):
            totals[target] += totals[source]


def _combine_harmonically(values: np.ndarray, limit: float) -> np.ndarray:
    """Return about `values` where they are far below `limit`, and about `limit` where far above."""
    return values * limit / (values + limit)


def _merge_microclusters(groups: _Microclusters, count: int | None) -> np.ndarray:
    """Return, for each microcluster, the index of the one that it was merged into."""
    roots = indices = np.arange(len(groups.fractions))
    costs = np.array([groups.compute_costs(index) for index in range(len(roots))])
    np.fill_diagonal(costs, np.inf)
    max_log_cost = np.log(STOP_COST * np.sqrt(max(groups.means.shape[1] / STOP_MARKER_COUNT, 1)))
    for remaining in range(len(roots), count or 2, -1):
        target, source = divmod(int(costs.argmin()), len(roots))
        if count is None and remaining <= MAX_AUTOMATIC_COUNT and costs[target, source] > max_log_cost:
            break
        groups.merge_groups(target, source)
        roots = np.where(roots == source, target, roots)
        costs[target] = costs[:, target] = np.where(roots == indices, groups.compute_costs(target), np.inf)
        costs[source] = costs[:, source] = costs[target, target] = np.inf
    return roots
