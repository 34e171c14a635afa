"""Detect dead and swapped markers from what the others predict, and find the counts that they affect."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dgcytof.core.cells import NONE, Status
from dgcytof.stages.alignment.diagnostics import MIN_COVERAGE, ReferenceStatistics, SampleFit
from dgcytof.stages.alignment.landmarks import MEDIAN, MIN_CELLS

MIN_POSITIVE_LEVEL = 1.0
"""A marker can be found dead only if some population is this far above its negative level."""
MAX_DEAD_SIGNAL = 0.2
"""A dead marker has less than this fraction of its expected signal, in cells that should be positive."""
MIN_EVIDENCE_CELLS = 10
MAX_SWAP_CORRELATION = -0.15
"""A pair is a candidate if its difference correlates this negatively with what the other markers predict."""
MIN_SWAP_GAIN = 2.0
"""Undoing a swap must lower `_compute_fit_cost` by this much."""
MIN_SHIFTED_DISTANCE = 1.5
"""Above this `mean_distance` a batch shift can hide that gain, so it is also measured after a correction."""
MAX_COUNT_ERROR = 0.03
"""A class is withheld if the same fault moves this fraction of its count, here or in the reference."""

_NEIGHBOUR_COUNT = 8
_MAX_POINTS = 3000
_MAX_CANDIDATE_PAIRS = 3


@dataclass(frozen=True)
class MarkerFaults:
    """Marker indices, and the classes whose counts they make unreliable. The last class is the ungated."""

    dead: tuple[int, ...] = ()
    swapped: tuple[tuple[int, int], ...] = ()
    unreliable_classes: tuple[int, ...] = ()

    @property
    def markers(self) -> list[int]:
        return sorted({*self.dead, *(marker for pair in self.swapped for marker in pair)})


class FaultDetector:
    """Threads may share it."""

    def __init__(self, reference: ReferenceStatistics) -> None:
        self._reference, target = reference, reference.regression.target
        medians = target.levels[:, target.sizes >= min(MIN_CELLS, target.sizes.max()), MEDIAN]
        top = medians.max(axis=1)
        # A marker that every population carries shows no negative level, which is then taken as 0.
        self._negative = np.where(np.ptp(medians, axis=1) > MIN_POSITIVE_LEVEL, medians.min(axis=1), 0)
        self._cut = np.where(top > self._negative + MIN_POSITIVE_LEVEL, (top + self._negative) / 2, np.inf)
        self._positive_fractions = reference.weights @ (reference.values > self._cut)
        covariance = reference.compute_covariance(reference.fractions)
        self._precision = np.linalg.inv(covariance + 0.05 * np.eye(len(covariance)))

    def find_faults(self, fit: SampleFit) -> tuple[MarkerFaults, np.ndarray]:
        """Return a sample's faults, and its uncorrected values with the faults repaired as well as may be."""
        original, swapped = fit, []
        while (swap := self._find_swap(fit)) and swap[0] not in swapped:
            swapped.append(swap[0])
            fit = swap[1]
        dead = self._find_dead_markers(fit)
        if not dead and not swapped:
            return MarkerFaults(), fit.values
        repaired = fit.values.copy()
        for marker in dead:
            repaired[:, marker] = self._predict_marker(fit.corrected_values, marker)[0]
        repaired_fit = self._reference.measure_fit(repaired, fit.correction)
        is_unreliable = self._simulate_faults(fit, dead, swapped)
        is_unreliable |= _find_changed_classes(repaired_fit, original, None)
        return MarkerFaults(
            tuple(dead), tuple(swapped), tuple(np.flatnonzero(is_unreliable).tolist())
        ), repaired

    def _find_swap(self, fit: SampleFit) -> tuple[tuple[int, int], SampleFit] | None:
        """Return a swapped pair, and the fit with it undone."""
        correlations = self._correlate_differences(fit.covariance)
        candidates = []
        for index in np.argsort(correlations, axis=None)[:_MAX_CANDIDATE_PAIRS]:
            pair = divmod(int(index), len(correlations))
            if correlations[pair] < MAX_SWAP_CORRELATION:
                undone = self._reference.measure_fit(_swap_markers(fit.values, pair), fit.correction)
                gain = _compute_swap_gain(fit, undone)
                if gain <= MIN_SWAP_GAIN and undone.mean_distance > MIN_SHIFTED_DISTANCE:
                    gain = _compute_swap_gain(fit.refitted.refitted, undone.refitted.refitted)
                candidates.append((gain, pair, undone))
        for gain, pair, undone in sorted(candidates, key=lambda candidate: -candidate[0]):
            # A dead marker gains from almost any other's values, but one of the pair then has no signal.
            if gain > MIN_SWAP_GAIN and not set(pair) & set(self._find_silent_markers(undone)):
                return pair, undone
        return None

    def _find_dead_markers(self, fit: SampleFit) -> list[int]:
        """A marker that no count depends on, such as a phosphoprotein, may really be silent in a sample."""
        constant = self._find_constant_markers(fit)
        return [
            marker
            for marker in self._find_silent_markers(fit)
            if marker in constant or self._simulate_faults(fit, [marker], []).any()
        ]

    def _correlate_differences(self, covariance: np.ndarray) -> np.ndarray:
        """For markers a < b, correlate `x[a] - x[b]` with its regression on the rest. A swap negates it.

        With the reference's precision P and `z = P x`, the residual is `u z[a] + v z[b]`, where
        `(u, v)` solves the pair's 2 x 2 block of P for `(1, -1)`.
        """
        precision, diagonal = self._precision, np.diag(self._precision)
        u = (diagonal + precision) / (np.outer(diagonal, diagonal) - precision**2 + np.eye(len(diagonal)))
        v = -u.T
        xx, xz = covariance, covariance @ precision
        zz = precision @ xz
        difference = np.diag(xx)[:, None] + np.diag(xx) - 2 * xx
        cross = u * (np.diag(xz)[:, None] - xz.T) + v * (xz - np.diag(xz))
        residual = u**2 * np.diag(zz)[:, None] + v**2 * np.diag(zz) + 2 * u * v * zz
        prediction = difference - 2 * cross + residual
        return np.triu((difference - cross) / np.sqrt((difference + 0.05) * (prediction + 0.05)), 1)

    def _find_constant_markers(self, fit: SampleFit) -> list[int]:
        """Even negative cells show noise, so a constant marker is dead unless the reference's is too."""
        reference, constant = self._reference, []
        for marker in np.flatnonzero(np.diag(fit.covariance) < 1e-8).tolist():
            class_weights = np.bincount(fit.classes, minlength=len(reference.fractions)) / reference.fractions
            differs = reference.values[:, marker] != fit.values[0, marker]
            if (reference.weights * class_weights[reference.classes]) @ differs >= MIN_EVIDENCE_CELLS:
                constant.append(marker)
        return constant

    def _find_silent_markers(self, fit: SampleFit) -> list[int]:
        expected = self._positive_fractions * len(fit.values)
        observed = np.count_nonzero(fit.corrected_values > self._cut.astype(np.float32), axis=0)
        dim = np.flatnonzero((expected >= MIN_EVIDENCE_CELLS) & (observed < 0.1 * expected)).tolist()
        return sorted(
            {*self._find_constant_markers(fit), *(item for item in dim if self._is_silent(fit, item))}
        )

    def _is_silent(self, fit: SampleFit, marker: int) -> bool:
        """A patient who lacks a population has no cells that resemble it on the other markers either."""
        values, cut, negative = fit.corrected_values[:, marker], self._cut[marker], self._negative[marker]
        own_expected, spacing = self._predict_marker(self._points, marker, skip_nearest=True)
        false_positive_rate = np.mean((own_expected > cut) & (self._points[:, marker] <= cut))
        expected, distances = self._predict_marker(fit.corrected_values, marker)
        is_positive = (expected > cut) & (distances < 1.5 * np.quantile(spacing, 0.95))
        min_fraction = 5 * false_positive_rate + 0.15 * np.mean(own_expected > cut)
        if is_positive.sum() < MIN_EVIDENCE_CELLS + min_fraction * len(values):
            return False
        background = (
            min(negative, np.median(values)) if is_positive.mean() > 0.5 else np.median(values[~is_positive])
        )
        signal = np.median(values[is_positive]) - background
        return bool(signal < MAX_DEAD_SIGNAL * (np.median(expected[is_positive]) - negative))

    def _predict_marker(
        self, values: np.ndarray, marker: int, skip_nearest: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a low quantile of `marker` among each cell's nearest reference cells on the other markers.

        Also return the distance to the nearest. `skip_nearest` is for the reference cells themselves.
        """
        points, queries = (np.delete(array, marker, axis=1) for array in (self._points, values))
        neighbours = self._reference.classifier.backend.find_neighbours(points, queries, _NEIGHBOUR_COUNT)
        indices, distances = (array[:, skip_nearest:] for array in neighbours)
        return np.quantile(self._points[indices, marker], 0.2, axis=1), distances[:, 0]

    @cached_property
    def _points(self) -> np.ndarray:
        """Reference cells in proportion to their classes' sizes."""
        keys = np.random.default_rng(0).standard_exponential(len(self._reference.weights))
        return self._reference.values[np.argsort(keys / self._reference.weights)[:_MAX_POINTS]]

    def _simulate_faults(self, fit: SampleFit, dead: list[int], swapped: list[tuple[int, int]]) -> np.ndarray:
        """Return a mask of the classes that gain or lose cells if the reference has the same faults."""
        reference = self._reference
        values = reference.values.copy()
        values[:, dead] = np.resize(fit.corrected_values[:, dead], (len(values), len(dead)))
        for pair in reversed(swapped):
            values = _swap_markers(values, pair)
        before, after = (reference.measure_fit(cells, None) for cells in (reference.values, values))
        return _find_changed_classes(before, after, reference.weights)


def _compute_swap_gain(fit: SampleFit, undone: SampleFit) -> float:
    # In a sample of few or unknown populations, a swap can mimic a known one at the others' expense.
    is_plausible = undone.coverage > MIN_COVERAGE and undone.inlier_fraction > 0.97 * fit.inlier_fraction
    return _compute_fit_cost(fit) - _compute_fit_cost(undone) if is_plausible else 0.0


def _compute_fit_cost(fit: SampleFit) -> float:
    """Combine the misfits of the populations' levels, the single cells, and the markers' correlations."""
    marker_count = fit.values.shape[1]
    return float(
        fit.marker_misfits.sum() + marker_count * np.log(fit.mean_distance) / 2 - 3 * fit.pattern_similarity
    )


def _find_changed_classes(before: SampleFit, after: SampleFit, weights: np.ndarray | None) -> np.ndarray:
    """Return a mask of the classes that gain or lose cells. A cell that ends unassigned is lost too."""
    class_count = len(before.reference.fractions)
    old, new = (
        np.where(labels.status == Status.UNGATED, class_count - 1, labels.population) - NONE
        for labels in (before.scores.labels, after.scores.labels)
    )
    moved = (old != new) * (1 if weights is None else weights)
    lost, gained = (np.bincount(codes, moved, class_count + 1) for codes in (old, new))
    return (np.maximum(lost, gained) > MAX_COUNT_ERROR * np.bincount(old, weights, class_count + 1))[1:]


def _swap_markers(values: np.ndarray, pair: tuple[int, int]) -> np.ndarray:
    swapped = values.copy()
    swapped[:, pair] = values[:, pair[::-1]]
    return swapped
