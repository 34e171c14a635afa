"""Label cells from a marker table, with a mixture of Student's t distributions that the table anchors.

Each row is a component, and so is each cluster that fits no row. A cell's odds for a component are its
density there times the cell's fit to the row's levels. So the table decides which population is which, and
the cells decide, on all markers, where one ends.
"""

from __future__ import annotations

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import NONE
from dgcytof.stages.clustering.agglomeration import cluster_cells
from dgcytof.stages.clustering.kmeans import compute_group_means
from dgcytof.stages.clustering.table_levels import MarkerScale, build_intervals, estimate_scale

MAX_MISFIT = 0.325
"""A group fits a row if its mean is outside no interval by more than this fraction of a level's gap."""
UNGATED_LOG_FIT = -6.0
"""Of the components that belong to no row: about that of a row with one marker wrong."""
FIT_EXPONENT = 0.25
"""A cell shapes its row's component by this power of its fit, so that no row drifts from its levels."""
DEGREES_OF_FREEDOM = 15.0
ITERATION_COUNT = 5
MIN_COMPONENT_CELLS = 5

_PRIOR_CELLS = 120
_MIN_VARIANCE = 0.03


def label_by_table(
    backend: Backend, values: np.ndarray, weights: np.ndarray, levels: np.ndarray, seed: int
) -> np.ndarray:
    """Return each cell's row of `levels`, or NONE if it fits none. A row may get no cell.

    `weights` are the numbers of cells that the rows of `values` represent.
    """
    intervals, clusters = build_intervals(levels), cluster_cells(backend, values, weights, None, seed)
    centroids = compute_group_means(values, clusters, weights)
    scale = estimate_scale(centroids, np.bincount(clusters, weights), levels)
    for _ in range(2):
        fits_a_row = intervals.measure_misfits(scale.scale_values(centroids)).min(axis=1) <= MAX_MISFIT
        best_rows = intervals.compute_log_fits(scale.scale_values(values)).argmax(axis=0)
        label = np.where(fits_a_row[clusters], best_rows, NONE)
        scale = _refine_scale(scale, values, weights, label, levels)

    component_rows = np.r_[np.arange(len(levels)), np.full(len(centroids), NONE)]
    components = np.where(label == NONE, len(levels) + clusters, label)
    cell_fits = np.ones(len(values))
    for _ in range(ITERATION_COUNT):
        present, log_densities = _fit_components(values, weights * cell_fits**FIT_EXPONENT, components)
        rows = component_rows[present]
        scaled = scale.scale_values(values)
        log_fits = intervals.move_into_valleys(scaled, weights, label).compute_log_fits(scaled)
        log_odds = log_densities + np.where(rows[:, None] == NONE, UNGATED_LOG_FIT, log_fits[rows])
        components = present[log_odds.argmax(axis=0)]
        label = component_rows[components]
        cell_fits = np.where(label == NONE, 1, np.exp(log_fits[label, np.arange(len(label))], dtype=float))
        scale = _refine_scale(scale, values, weights, label, levels)
    rows, means = _compute_row_means(values, weights, label)
    misfits = intervals.measure_misfits(scale.scale_values(means))[np.arange(len(rows)), rows]
    return np.where(np.isin(label, rows[misfits <= MAX_MISFIT]), label, NONE)


def _compute_row_means(
    values: np.ndarray, weights: np.ndarray, label: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that have enough cells, and their means."""
    rows, groups, sizes = np.unique(label, return_inverse=True, return_counts=True)
    is_kept = (rows != NONE) & (sizes >= MIN_COMPONENT_CELLS)
    return rows[is_kept], compute_group_means(values, groups, weights)[is_kept]


def _refine_scale(
    scale: MarkerScale, values: np.ndarray, weights: np.ndarray, label: np.ndarray, levels: np.ndarray
) -> MarkerScale:
    rows, means = _compute_row_means(values, weights, label)
    return scale.refine_levels(means, levels[rows])


def _fit_components(
    values: np.ndarray, weights: np.ndarray, components: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components that have enough cells, and their log densities (components x cells)."""
    sizes, marker_count = np.bincount(components), values.shape[1]
    present = np.flatnonzero(sizes >= min(MIN_COMPONENT_CELLS, sizes.max()))
    masses = np.bincount(components, weights)[present]
    means, covariances = (
        np.empty((len(present), marker_count)),
        np.empty((len(present), marker_count, marker_count)),
    )
    for index, component in enumerate(present):
        rows = np.flatnonzero(components == component)
        means[index] = weights[rows] @ values[rows] / masses[index]
        residuals = values[rows] - means[index]
        covariances[index] = (residuals.T * weights[rows]) @ residuals / masses[index]
    shrinkage = (_PRIOR_CELLS / (sizes[present] + _PRIOR_CELLS))[:, None, None]
    covariances += shrinkage * (np.average(covariances, axis=0, weights=masses) - covariances)
    whitenings = np.linalg.inv(np.linalg.cholesky(covariances + _MIN_VARIANCE * np.eye(marker_count))).mT
    squares = np.empty((len(present), len(values)), np.float32)
    for row, mean, whitening in zip(squares, means, whitenings, strict=True):
        residuals = values @ whitening.astype(np.float32)
        residuals -= (mean @ whitening).astype(np.float32)
        np.einsum("ij,ij->i", residuals, residuals, out=row)
    peaks = np.log(masses) + np.log(whitenings.diagonal(axis1=1, axis2=2)).sum(axis=1)
    tails = (DEGREES_OF_FREEDOM + marker_count) / 2 * np.log1p(squares / DEGREES_OF_FREEDOM)
    return present, peaks[:, None].astype(np.float32) - tails
