"""Fit a correction to landmarks: the quantiles of each marker within each population.

A batch is taken to move every population alike, by a smooth function of a marker's level in the reference.
A population that differs from the others at its level is down-weighted, and so keeps its difference.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dgcytof.core.model import Curves
from dgcytof.stages.alignment.correction import Correction

QUANTILES = np.array([0.07, 0.25, 0.5, 0.75, 0.93])
LOWER_QUARTILE, MEDIAN = 1, 2
"""Indices into QUANTILES."""
MIN_CELLS = 5
"""A population with fewer cells has no landmarks."""

_DONOR_DEVIATION = 0.14
"""How far a population's level differs between donors anyway, in arcsinh units."""
_MAX_SLOPE = 3.0
_KNOT_COUNT = 64
_MAX_LEVEL = 30


@dataclass(frozen=True)
class Landmarks:
    """`levels` is markers x populations x QUANTILES, and `sizes` the cell count of each population."""

    levels: np.ndarray
    sizes: np.ndarray


def compute_landmarks(values: np.ndarray, population: np.ndarray, population_count: int) -> Landmarks:
    """`values` is cells x markers. Cells of a negative `population` are left out."""
    is_included = population >= 0
    population = population[is_included]
    sizes = np.bincount(population, minlength=population_count)
    if not len(population):
        return Landmarks(np.zeros((values.shape[1], population_count, len(QUANTILES))), sizes)
    # One sort serves all populations, once each is offset clear of the one before.
    offsets = 2 * _MAX_LEVEL * np.arange(population_count, dtype=np.float32)
    ordered = np.add(values[is_included].clip(-_MAX_LEVEL, _MAX_LEVEL).T, offsets[population], order="C")
    ordered.sort(axis=1)
    indices = (np.cumsum(sizes) - sizes)[:, None] + (QUANTILES * sizes[:, None]).astype(np.intp)
    levels = ordered.take(indices, axis=1, mode="clip") - offsets[:, None]
    return Landmarks(levels.astype(np.float64) * (sizes > 0)[:, None], sizes)


class LandmarkRegression:
    """Robust ridge regression of a batch's landmarks on `target`. No value is corrected to below `floor`."""

    def __init__(self, target: Landmarks, floor: np.ndarray) -> None:
        self.target = target
        levels = target.levels
        self._variances = ((levels[..., -1] - levels[..., 0]) / 2.5) ** 2
        self._basis = _evaluate_basis(levels)
        self._gram = self._basis.mT @ self._basis / len(QUANTILES)
        self._grid = np.linspace(floor, np.maximum(levels.max(axis=(1, 2)), floor + 0.5), 32, axis=1)
        self._grid_basis = _evaluate_basis(self._grid)
        # A lower gain flattens the curve near zero, but only shifts it where a marker is bright.
        step = np.diff(self._grid, axis=1)[:, :1]
        self._min_rise = np.cumsum(np.interp(self._grid, [1, 3], [0.2, 0.6]) * step, axis=1)

    def find_shared_populations(self, observed: Landmarks) -> np.ndarray:
        return (observed.sizes >= MIN_CELLS) & (self.target.sizes >= MIN_CELLS)

    def compute_median_shifts(self, observed: Landmarks) -> np.ndarray:
        """Return each marker's signed RMS gap to the target's medians; NaN if no population is shared."""
        sizes = observed.sizes * self.find_shared_populations(observed)
        gaps = observed.levels[..., MEDIAN] - self.target.levels[..., MEDIAN]
        return np.copysign(np.sqrt(np.square(gaps) @ sizes / (sizes.sum() or np.nan)), gaps @ sizes)

    def compute_misfit(self, observed: Landmarks) -> np.ndarray:
        """Return the squared gaps to the target (markers x populations), where 1 is usual between donors."""
        return _compute_mean_square(observed.levels - self.target.levels) / self._compute_noise(observed)

    def fit_correction(self, observed: Landmarks, population_weights: np.ndarray) -> Correction:
        """Return the correction that brings `observed` to the target. Each weight is from 0 to 1."""
        marker_count, population_count, _, basis_count = self._basis.shape
        shifts, noise = observed.levels - self.target.levels, self._compute_noise(observed)
        is_shared = self.find_shared_populations(observed)
        moments = (shifts[:, :, None, :] @ self._basis)[:, :, 0] / len(QUANTILES)
        weights = prior_weights = population_weights * is_shared / noise
        for power in (1, 2, 2, 0):
            system = weights[:, None, :] @ self._gram.reshape(marker_count, population_count, -1)
            system = system.reshape(marker_count, basis_count, basis_count) + np.eye(basis_count)
            coefficients = np.linalg.solve(system, (weights[:, None, :] @ moments).mT)
            if power and is_shared.any():
                fitted = self._basis.reshape(marker_count, -1, basis_count) @ coefficients
                misfit = _compute_mean_square(shifts - fitted.reshape(shifts.shape)) / noise
                overall = misfit.mean(axis=0)
                scale = max(np.sort(overall[is_shared])[int(0.3 * is_shared.sum())], 0.3)
                # A population loses weight on one marker, or on all if it is not what it was taken for.
                weights = (
                    prior_weights / (1 + misfit / (12 * scale)) ** power / (1 + (overall / (5 * scale)) ** 2)
                )
        return self._invert_shifts((self._grid_basis @ coefficients)[..., 0])

    def _compute_noise(self, observed: Landmarks) -> np.ndarray:
        sizes = np.maximum(observed.sizes, 1)
        sampling = 0.006 + 2 / sizes + 2 / np.maximum(self.target.sizes, 1)
        return (_DONOR_DEVIATION**2 + self._variances * sampling) * (1 + 20 / sizes)

    def _invert_shifts(self, shifts: np.ndarray) -> Correction:
        """Undo a batch that moves each level of the grid by `shifts`."""
        grid = self._grid
        # Bounded slopes keep the order of values, and stop a correction from making or erasing a population.
        observed = np.maximum.accumulate(grid + shifts - self._min_rise, axis=1) + self._min_rise
        observed = np.minimum.accumulate(observed - _MAX_SLOPE * grid, axis=1) + _MAX_SLOPE * grid
        start = np.minimum(observed[:, 0], grid[:, 0])
        knots = np.linspace(start, observed[:, -1], _KNOT_COUNT, axis=1)
        offsets = 10 * _MAX_LEVEL * np.arange(len(observed))[:, None]
        levels = np.interp(
            np.maximum(knots, observed[:, :1]) + offsets, (observed + offsets).ravel(), grid.ravel()
        )
        curves = (start, knots[:, 1] - start, levels - knots)
        return Correction(Curves(*(part.astype(np.float32) for part in curves)))


def _evaluate_basis(levels: np.ndarray) -> np.ndarray:
    """Return the ways in which a batch can move a level, each scaled to its prior deviation.

    They are an offset, more background, another gain, a stretch, and broad bumps for anything else.
    """
    levels = np.maximum(levels, 0)[..., None]
    bumps = 0.8 * np.exp(-0.5 * ((levels - np.arange(0, 8, 1.5)) / 1.2) ** 2)
    terms = np.full_like(levels, 0.3), 1 / np.cosh(levels), np.tanh(levels), 0.1 * levels, bumps
    return np.concatenate(terms, axis=-1)


def _compute_mean_square(gaps: np.ndarray) -> np.ndarray:
    return np.einsum("mkq,mkq->mk", gaps, gaps) / len(QUANTILES)
