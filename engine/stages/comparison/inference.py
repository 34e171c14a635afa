"""From fitted models to effects with intervals and p-values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from dgcytof.stages.comparison.design import Design
from dgcytof.stages.comparison.linear_model import LinearFit, fit_linear_models

CONFIDENCE_LEVEL = 0.95


class Estimates(NamedTuple):
    """Arrays of tests x contrasts, which are NaN where a contrast was not tested."""

    effect: np.ndarray
    ci_low: np.ndarray
    ci_high: np.ndarray
    p_value: np.ndarray
    adjusted_p_value: np.ndarray
    sample_count: np.ndarray


def find_testable(design: Design, is_observed: np.ndarray) -> np.ndarray:
    """Return tests x contrasts: whether the units in `is_observed` give a contrast and its variance."""
    packed = [row.tobytes() for row in np.packbits(is_observed, axis=1)]
    _, first_rows, inverse = np.unique(packed, return_index=True, return_inverse=True)
    patterns = is_observed[first_rows]
    fit = fit_linear_models(design.matrix, design.blocks, np.zeros(patterns.shape), patterns.astype(float))
    is_estimable = np.isfinite(fit.unscaled_variances[:, : len(design.contrasts)])
    return (is_estimable & (fit.degrees_of_freedom[:, None] > 0) & design.find_replicated(patterns))[inverse]


def compute_residual_variances(fit: LinearFit, weights: np.ndarray) -> np.ndarray:
    return (weights * fit.residuals**2).sum(axis=1) / fit.degrees_of_freedom


def compute_estimates(
    fit: LinearFit,
    variances: np.ndarray,
    degrees_of_freedom: np.ndarray,
    is_testable: np.ndarray,
    sample_counts: np.ndarray,
    scale: float,
) -> Estimates:
    """Apply t-tests. `fit` and `variances` hold only the tests that have a contrast in `is_testable`."""
    rows, contrast_count = is_testable.any(axis=1), is_testable.shape[1]
    effects = scale * fit.coefficients[:, :contrast_count]
    errors = scale * np.sqrt(variances[:, None] * fit.unscaled_variances[:, :contrast_count])
    margins = errors * special.stdtrit(degrees_of_freedom[:, None], (1 + CONFIDENCE_LEVEL) / 2)
    p_values = 2 * special.stdtr(degrees_of_freedom[:, None], -np.abs(effects) / errors)
    columns = np.full((4, *is_testable.shape), np.nan)
    columns[:, rows] = effects, effects - margins, effects + margins, p_values
    columns[:, ~is_testable] = np.nan
    effect, ci_low, ci_high, p_value = columns
    adjusted = np.column_stack([adjust_p_values(column) for column in p_value.T])
    return Estimates(effect, ci_low, ci_high, p_value, adjusted, is_testable * sample_counts[:, None])


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's adjustment, over the values that are not NaN.

    `scipy.stats` has it too, but takes longer to import than all of a comparison's tests take to run.
    """
    order = np.argsort(p_values)[: np.count_nonzero(np.isfinite(p_values))][::-1]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return adjusted
