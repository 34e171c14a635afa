"""The debarcoder of Zunder et al. (2015) with CATALYST's cut-offs, for events in memory.

Spillover is estimated from the beads that this rule keeps, so that the matrix equals CATALYST's.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np

_GRID = np.linspace(0, 1, 101)
_MIN_RELATIVE_SLOPE = 0.01
_MAX_SQUARED_DISTANCE = 30


class PreliminaryCalls(NamedTuple):
    """Per event, the index of its code or -1, and its separation."""

    codes: np.ndarray
    separations: np.ndarray


def call_preliminary_codes(signals: np.ndarray, codes: np.ndarray) -> PreliminaryCalls:
    """`signals` is events x channels, in arcsinh units. Each of the boolean `codes` has as many positives."""
    positive_count = int(codes[0].sum())
    ordered = np.sort(signals, axis=1)
    lowest_positive, highest_negative = ordered[:, -positive_count], ordered[:, -positive_count - 1]
    is_valid = (lowest_positive > highest_negative) & (lowest_positive >= 0)
    patterns = np.packbits(signals >= lowest_positive[:, None], axis=1)
    labels, separations = np.full(len(signals), -1), np.full(len(signals), np.nan)
    for index, code in enumerate(codes):
        rows = np.flatnonzero(is_valid & (patterns == np.packbits(code)).all(axis=1))
        if len(rows):
            labels[rows] = index
            scale = np.percentile(signals[rows][:, code], 95)
            separations[rows] = (lowest_positive[rows] - highest_negative[rows]) / scale
    return PreliminaryCalls(labels, separations)


def estimate_cutoffs(calls: PreliminaryCalls, code_count: int) -> np.ndarray:
    return np.array([_estimate_cutoff(calls.separations[calls.codes == code]) for code in range(code_count)])


def apply_cutoffs(signals: np.ndarray, calls: PreliminaryCalls, cutoffs: np.ndarray) -> np.ndarray:
    """Return each event's code, or -1 if it is below its cut-off or far from its code's other events."""
    labels = np.full(len(signals), -1)
    for code, cutoff in enumerate(cutoffs):
        rows = np.flatnonzero((calls.codes == code) & (calls.separations >= cutoff))
        if len(rows) > signals.shape[1]:
            centred = signals[rows] - signals[rows].mean(axis=0)
            covariance = centred.T @ centred / (len(rows) - 1)
            if np.linalg.matrix_rank(covariance, hermitian=True) == len(covariance):
                distances = (centred * np.linalg.solve(covariance, centred.T).T).sum(axis=1)
                rows = rows[distances <= _MAX_SQUARED_DISTANCE]
        labels[rows] = code
    return labels


def _compute_log_logistic(x: np.ndarray, height: float, midpoint: float, steepness: float) -> np.ndarray:
    return height / (1 + (x / midpoint) ** steepness)


def _estimate_cutoff(separations: np.ndarray) -> float:
    """Average what a line and a log-logistic curve through the yields propose. A failed fit gives 1."""
    from scipy.optimize import OptimizeWarning, curve_fit

    if not len(separations):
        return 1.0
    yields = 1 - np.sort(separations).searchsorted(_GRID) / len(separations)
    slope, intercept = np.polyfit(_GRID, yields, 1)
    start = 1.0, max(float(np.median(separations)), 0.01), 4.0
    with warnings.catch_warnings(action="ignore", category=OptimizeWarning), np.errstate(all="ignore"):
        try:
            parameters = curve_fit(_compute_log_logistic, _GRID, yields, start, maxfev=2000)[0]
        except RuntimeError:
            return 1.0
        _, midpoint, steepness = parameters
        x = _GRID[1:]
        is_steep = np.abs(steepness / x / (1 + (midpoint / x) ** steepness)) > _MIN_RELATIVE_SLOPE
        line_error = np.sum((intercept + slope * _GRID - yields) ** 2)
        curve_error = np.sum((_compute_log_logistic(_GRID, *parameters) - yields) ** 2)
        weight = curve_error / (curve_error + line_error)
        cutoff = weight * -intercept / (2 * slope) + (1 - weight) * x[is_steep.argmax()]
    return float(cutoff) if is_steep.any() and np.isfinite(cutoff) else 1.0
