"""Differential state: a linear model of each sample's median, with limma's moderated t-test."""

from __future__ import annotations

import numpy as np

from dgcytof.stages.comparison.design import Design
from dgcytof.stages.comparison.inference import (
    Estimates,
    compute_estimates,
    compute_residual_variances,
    find_testable,
)
from dgcytof.stages.comparison.linear_model import fit_linear_models
from dgcytof.stages.comparison.moderation import MIN_VARIANCE, limit_shrinkage, moderate_variances

_HALF_WEIGHT_COUNTS = (0, 10, 30, 100, 300, 1000, 3000, 30_000)
_MAX_PROBED_TESTS = 200
_TREND_KNOTS = np.array([0.2, 0.4, 0.6, 0.8])


def estimate_state_changes(
    design: Design, medians: np.ndarray, cell_counts: np.ndarray, min_cells: int
) -> Estimates:
    """Return differences of `medians` (tests x samples; NaN if missing), each of `cell_counts` cells."""
    is_measured = np.isfinite(medians) & (cell_counts >= min_cells)
    cell_counts = np.where(is_measured, cell_counts, 0)
    sums = design.sum_units(np.where(is_measured, medians, 0) * cell_counts)
    cell_counts = design.sum_units(cell_counts)
    is_observed = design.drop_unmatched(cell_counts > 0)
    is_testable = find_testable(design, is_observed)
    sample_counts = (is_measured & is_observed[:, design.units]).sum(axis=1)

    rows = is_testable.any(axis=1)
    is_observed, cell_counts = is_observed[rows], np.maximum(cell_counts[rows], 1)
    medians = sums[rows] / cell_counts
    half_weight_count = _estimate_half_weight_count(design, medians, cell_counts, is_observed)
    weights = _compute_weights(cell_counts, is_observed, half_weight_count)
    fit = fit_linear_models(design.matrix, design.blocks, medians, weights)
    trend_terms = _build_trend_terms(medians, cell_counts, is_observed)
    own_variances = compute_residual_variances(fit, weights)
    variances, degrees_of_freedom = moderate_variances(own_variances, fit.degrees_of_freedom, trend_terms)
    # Medians' variances are more spread than limma's prior allows, so a large one is shrunk half as far.
    variances = limit_shrinkage(variances, own_variances, 0.5)
    scale = design.effect_scale
    return compute_estimates(fit, variances, degrees_of_freedom, is_testable, sample_counts, scale)


def _compute_weights(
    cell_counts: np.ndarray, is_observed: np.ndarray, half_weight_count: float
) -> np.ndarray:
    """A median's variance is that between samples plus a term in 1 / cells. Each test's mean weight is 1."""
    weights = is_observed / (1 + half_weight_count / cell_counts)
    return weights / weights.mean(axis=1, keepdims=True, where=is_observed)


def _estimate_half_weight_count(
    design: Design, medians: np.ndarray, cell_counts: np.ndarray, is_observed: np.ndarray
) -> int:
    """Return the cell count at which both parts of the variance are equal, by restricted likelihood."""
    rows = np.unique(np.linspace(0, len(medians) - 1, min(len(medians), _MAX_PROBED_TESTS)).astype(int))

    def compute_deviance(half_weight_count: int) -> float:
        weights = _compute_weights(cell_counts[rows], is_observed[rows], half_weight_count)
        fit = fit_linear_models(design.matrix, design.blocks, medians[rows], weights)
        variances = compute_residual_variances(fit, weights)
        deviances = fit.degrees_of_freedom * np.log(np.maximum(variances, MIN_VARIANCE)) + fit.log_determinant
        deviances -= np.log(np.where(weights > 0, weights, 1)).sum(axis=1)
        return float(deviances[variances > MIN_VARIANCE].sum())

    return min(_HALF_WEIGHT_COUNTS, key=compute_deviance)


def _build_trend_terms(medians: np.ndarray, cell_counts: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """The prior variance follows the population's size, and a linear spline in the marker's brightness."""
    levels = medians.mean(axis=1, where=is_observed)
    quantiles = (np.searchsorted(np.sort(levels), levels) / max(len(levels), 1))[:, None]
    log_sizes = np.log(cell_counts).mean(axis=1, keepdims=True, where=is_observed)
    return np.hstack([quantiles, log_sizes, np.maximum(quantiles - _TREND_KNOTS, 0)])
