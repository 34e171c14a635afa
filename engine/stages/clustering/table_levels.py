"""A marker table as intervals, and how well cells fit its rows.

`levels` is rows x markers, from -1 (negative) to 1 (positive), with NaN where a row says nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

MIN_LEVEL_GAP = 2.0
"""In arcsinh units: the least distance from a marker's negative level to its positive level."""
MAX_NEGATIVE_LEVEL = 1.0
"""In arcsinh units: that of a marker which is bright on all cells, or which no row calls negative."""
EDGE_POSITION = 0.42
"""Of the way from one level to the next. Positive cells spread more widely than negative ones."""
EDGE_WIDTH = 0.2
"""How gradually a fit falls off at the end of an interval, on the scale of `levels`."""
MIN_MARKER_FIT = 0.002
"""One stray marker makes a row unlikely, but not impossible."""

_SIZE_EXPONENT = 0.25
_VALLEY_BANDWIDTH, _MAX_VALLEY_OFFSET, _VALLEY_PENALTY = 0.05, 0.35, 2.0
"""Offsets are fractions of the gap between the two levels."""


class MarkerScale(NamedTuple):
    """The arcsinh values that each marker's levels -1 and 1 stand for."""

    negative: np.ndarray
    positive: np.ndarray

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        return (2 * (values - self.negative) / (self.positive - self.negative) - 1).astype(np.float32)

    def refine_levels(self, means: np.ndarray, levels: np.ndarray) -> MarkerScale:
        """Move each marker's levels to the `means` of the rows that have them, where both occur."""
        masks = np.array([levels == -1, levels == 1])
        negative, positive = (means * masks).sum(axis=1) / masks.sum(axis=1).clip(1)
        is_valid = masks.any(axis=1).all(axis=0) & (positive - negative > MIN_LEVEL_GAP / 2)
        return MarkerScale(*np.where(is_valid, (negative, positive), self))


def estimate_scale(means: np.ndarray, sizes: np.ndarray, levels: np.ndarray) -> MarkerScale:
    """Split each marker's cluster `means` in two. Unlike cells, they let a rare population set a level."""
    negative, positive, weights = means.min(axis=0), means.max(axis=0), sizes[:, None] ** _SIZE_EXPONENT
    for _ in range(10):
        middle = (negative + positive) / 2
        negative, positive = (
            np.average(means, axis=0, weights=weights * mask + 1e-9)
            for mask in (means <= middle, means >= middle)
        )
    has_no_negative = ~(levels < 0).any(axis=0) | (positive - negative < MIN_LEVEL_GAP / 2)
    negative = np.where(has_no_negative, np.minimum(negative, MAX_NEGATIVE_LEVEL), negative)
    return MarkerScale(negative, np.maximum(positive, negative + MIN_LEVEL_GAP))


def find_compatible_rows(levels: np.ndarray) -> np.ndarray:
    """Return a mask of rows x rows: whether no marker has another level in one than in the other."""
    return ~(np.abs(levels[:, None] - levels) > 0).any(axis=2)


def find_nested_rows(levels: np.ndarray) -> np.ndarray:
    """Return a mask of rows x rows: whether the second states all that the first does, and more."""
    is_stated = ~np.isnan(levels)
    is_covered = (is_stated[:, None] <= is_stated).all(axis=2)
    return find_compatible_rows(levels) & is_covered & ~is_covered.T


class TableIntervals(NamedTuple):
    """An interval from `lower` to `upper` for each row and marker, on the scale of `levels`."""

    levels: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def measure_misfits(self, scaled: np.ndarray) -> np.ndarray:
        """Return points x rows: the worst marker's distance outside its interval, in gaps between levels."""
        gaps = (self.levels - self.lower) / (1 - EDGE_POSITION), (self.upper - self.levels) / EDGE_POSITION
        lower_gap, upper_gap = np.where(np.isfinite(gaps), gaps, 1)
        below, above = (self.lower - scaled[:, None]) / lower_gap, (scaled[:, None] - self.upper) / upper_gap
        return np.maximum(below, above).max(axis=2)

    def compute_log_fits(self, scaled: np.ndarray) -> np.ndarray:
        """Return rows x cells. A general row fits only the cells that its nested rows do not."""
        log_fits = np.empty((len(self.levels), len(scaled)), np.float32)
        values, lower, upper = (
            np.ascontiguousarray(array / (2 * EDGE_WIDTH), np.float32)
            for array in (scaled.T, self.lower, self.upper)
        )
        for row, is_stated in enumerate(~np.isnan(self.levels)):
            stated = values[is_stated]
            fits = np.tanh(upper[row, is_stated, None] - stated) + np.tanh(
                stated - lower[row, is_stated, None]
            )
            log_fits[row] = np.log((fits / 2).clip(MIN_MARKER_FIT)).sum(axis=0)
        remainders = np.zeros_like(log_fits)
        for general, specific in np.argwhere(find_nested_rows(self.levels)):
            ratios = np.exp(log_fits[specific] - log_fits[general])
            remainders[general] += np.log((1 - ratios).clip(MIN_MARKER_FIT))
        return log_fits + remainders

    def move_into_valleys(self, scaled: np.ndarray, weights: np.ndarray, label: np.ndarray) -> TableIntervals:
        """Where one marker alone separates two rows, put their edge in the valley of their cells' density."""
        gaps = self.levels - self.levels[:, None]
        is_adjacent = (self.upper[:, None] == self.lower) & (
            (np.abs(gaps) > 0).sum(axis=2, keepdims=True) == 1
        )
        shifts, counts = np.zeros((2, 2, *self.levels.shape))
        for low, high, marker in np.argwhere(is_adjacent):
            rows, gap = np.flatnonzero((label == low) | (label == high)), gaps[low, high, marker]
            offsets = (scaled[rows, marker] - self.upper[low, marker]) / gap
            shifts[[0, 1], [high, low], marker] += gap * _find_valley(offsets, weights[rows])
            counts[[0, 1], [high, low], marker] += 1
        shifts /= counts.clip(1)
        return self._replace(lower=self.lower + shifts[0], upper=self.upper + shifts[1])


def build_intervals(levels: np.ndarray) -> TableIntervals:
    """An interval ends between its level and the next that its marker has, counting -1 and 1."""
    lower, upper = np.full(levels.shape, -np.inf), np.full(levels.shape, np.inf)
    for marker, column in enumerate(levels.T):
        is_stated = ~np.isnan(column)
        distinct = np.unique(np.r_[-1, 1, column[is_stated]])
        edges = np.r_[-np.inf, distinct[:-1] + EDGE_POSITION * np.diff(distinct), np.inf]
        ranks = np.searchsorted(distinct, column[is_stated])
        lower[is_stated, marker], upper[is_stated, marker] = edges[ranks], edges[ranks + 1]
    return TableIntervals(levels, lower, upper)


def _find_valley(offsets: np.ndarray, weights: np.ndarray) -> float:
    """Return the offset of the deepest local minimum of the density, or 0 if it has none."""
    grid = np.linspace(-1, 1, 101)
    masses = np.histogram(offsets, len(grid), (-1.01, 1.01), weights=weights)[0]
    density = (
        np.exp(-0.5 * np.square((grid[:, None] - grid) / _VALLEY_BANDWIDTH)) @ masses
        + 1e-4 * masses.sum()
        + 1e-9
    )
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    scores = np.log(peaks / density) - _VALLEY_PENALTY * grid**2
    return float(grid[np.where(abs(grid) <= _MAX_VALLEY_OFFSET, scores, -np.inf).argmax()])
