"""Measure how well a sample's cells match the reference, under a given correction."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.stages.alignment.correction import Correction
from dgcytof.stages.alignment.landmarks import (
    LOWER_QUARTILE,
    MEDIAN,
    MIN_CELLS,
    LandmarkRegression,
    Landmarks,
    compute_landmarks,
)
from dgcytof.stages.alignment.marker_profiles import choose_bins
from dgcytof.stages.classification.boundaries import compute_uncertainty
from dgcytof.stages.classification.classifier import Classifier, Scores
from dgcytof.stages.classification.reference_summary import get_classes
from dgcytof.stages.sampling import rank_within_groups

BEST_FITTING_FRACTION = 0.4
"""`dispersion` is that of the best-fitting populations that make up this much of the sample or reference."""
MIN_COVERAGE = 0.5
"""With less `coverage`, a change in a marker cannot be told from a change in the populations."""
MIN_PATTERN_MARKERS = 5
MIN_PATTERN_DEVIATION = 0.08
"""Correlations that differ by less than this, or than sampling makes them differ, are no pattern."""
USUAL_MISFIT = math.log1p(1)
"""The value of `marker_misfits` that is usual between donors."""

_CELLS_PER_CLASS = 2000
_VARIANCE_FLOOR = 0.05


class ReferenceStatistics:
    """The reference, measured just as samples are, so that its own cells need no correction.

    `values` are up to 2,000 cells of each class, `classes` their predicted classes, `weights` the fraction of
    the reference that each represents, and `fractions` those fractions by class.
    """

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, reference = classifier, classifier.model.reference
        self.population_count = len(classifier.model.populations)
        class_count = self.population_count + 1
        gates = get_classes(reference.label, self.population_count)
        rows = rank_within_groups(gates, np.arange(len(gates))) < _CELLS_PER_CLASS
        self.values = reference.values[rows]
        self.weights = (np.bincount(gates, reference.weight) / np.bincount(gates[rows]).clip(1))[gates[rows]]
        self.weights /= self.weights.sum()
        scores = classifier.score_values(self.values)
        self.classes = scores.logits.argmax(axis=1)
        self.fractions = np.bincount(self.classes, self.weights, class_count) + 1e-9

        distances = compute_landmarks(scores.distance[:, None], self.classes, class_count)
        medians = np.where(
            distances.sizes >= MIN_CELLS, distances.levels[0, :, MEDIAN], np.median(scores.distance)
        )
        self.median_distances = medians.clip(1e-3)
        relative = scores.distance / self.median_distances[self.classes]
        self.lower_quartile, self.outlier_distance = np.quantile(relative, [0.25, 0.99]).clip(1e-3)
        self.uncertainty = float(self.weights @ compute_uncertainty(scores.logits))
        self.floor = np.quantile(self.values, 0.005, axis=0)
        self.lowest, self.highest = reference.values.min(axis=0), reference.values.max(axis=0)
        self.bins = choose_bins(self.lowest, self.highest)
        self.regression = LandmarkRegression(SampleFit(self, self.values, None, scores).landmarks, self.floor)

        marker_count = self.values.shape[1]
        self._means = np.zeros((class_count, marker_count))
        self._products = np.zeros((class_count, marker_count, marker_count))
        for index in np.unique(self.classes):
            members = self.values[self.classes == index].astype(np.float64)
            self._means[index], self._products[index] = members.mean(0), members.T @ members / len(members)

    def measure_fit(self, values: np.ndarray, correction: Correction | None) -> SampleFit:
        corrected = values if correction is None else correction.apply(self.classifier.backend, values)
        return SampleFit(self, values, correction, self.classifier.score_values(corrected))

    def compute_covariance(self, class_weights: np.ndarray) -> np.ndarray:
        """Return the markers' covariance in a mixture of the reference's classes."""
        fractions = class_weights / class_weights.sum()
        mean = fractions @ self._means
        return np.tensordot(fractions, self._products, 1) - np.outer(mean, mean)


@dataclass(frozen=True)
class SampleFit:
    """A sample's uncorrected `values`, and their `scores` under `correction`. Measurements are lazy."""

    reference: ReferenceStatistics
    values: np.ndarray
    correction: Correction | None
    scores: Scores

    @cached_property
    def corrected_values(self) -> np.ndarray:
        backend = self.reference.classifier.backend
        return self.values if self.correction is None else self.correction.apply(backend, self.values)

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of the corrected values. Subtracting the first cell makes a constant marker's exactly 0."""
        centred = self.corrected_values - self.corrected_values[0]
        mean = np.ones(len(centred), np.float32) @ centred / len(centred)
        return (centred.T @ centred / len(centred) - np.outer(mean, mean)).astype(np.float64)

    @cached_property
    def classes(self) -> np.ndarray:
        return self.scores.logits.argmax(axis=1)

    @cached_property
    def uncertainty(self) -> float:
        """About the fraction of the cells that lie on a boundary between gates."""
        return float(compute_uncertainty(self.scores.logits).mean())

    @cached_property
    def mean_distance(self) -> float:
        """The geometric mean of all cells' Mahalanobis distances. It is about 1 for the reference."""
        return math.exp(np.log(self._relative_distances.clip(0.1)).mean())

    @cached_property
    def inlier_fraction(self) -> float:
        """The fraction of the cells that are as near to their class as 99% of the reference's."""
        return float(np.mean(self._relative_distances < self.reference.outlier_distance))

    @cached_property
    def dispersion(self) -> float:
        """The lower quartile of those distances in the best-fitting populations, over the reference's.

        So both a sorted sample and one of mostly unknown cells can do well. It is infinite if there are none.
        """
        sizes, fractions = self._distance_landmarks.sizes[:-1], self.reference.fractions[:-1]
        ratios = np.where(sizes >= MIN_CELLS, self._dispersions[:-1], np.inf)
        order = np.argsort(ratios)
        covered = np.maximum(
            sizes[order].cumsum() / len(self.values), fractions[order].cumsum() / fractions.sum()
        )
        return float(ratios[order][(covered >= BEST_FITTING_FRACTION).argmax()])

    @cached_property
    def coverage(self) -> float:
        """The fraction of the reference's gated cells whose populations are well represented here."""
        return float(np.average(np.minimum(4 * self._abundances, 1), weights=self.reference.fractions[:-1]))

    @cached_property
    def pattern_similarity(self) -> float:
        """How the correlations between markers follow those of the same mixture of the reference's classes.

        Curves can give noise or another panel the reference's levels, but not its correlations: for those it
        is near 0. It is 1 where the mixture has no pattern to follow, as a sorted population may not.
        """
        if not self.covariance.any():
            return 0.0
        if self.values.shape[1] < MIN_PATTERN_MARKERS:
            return 1.0
        sizes = np.bincount(self.classes, minlength=len(self.reference.fractions))
        expected = _compute_contrasts(self.reference.compute_covariance(sizes))
        if expected.std() < max(MIN_PATTERN_DEVIATION, 1 / math.sqrt(len(self.values))):
            return 1.0
        observed = _compute_contrasts(self.covariance)
        return float(observed @ expected / max(np.linalg.norm(observed) * np.linalg.norm(expected), 1e-12))

    @cached_property
    def landmarks(self) -> Landmarks:
        """Those of the cells that are no outliers, before correction."""
        # A shifted population is distant as a whole, so its outliers are judged against its own nearer cells.
        limits = self.reference.outlier_distance * np.maximum(self._dispersions, 1)
        population_count = self.reference.population_count
        is_core = (self.classes < population_count) & (self._relative_distances <= limits[self.classes])
        return compute_landmarks(self.values, np.where(is_core, self.classes, NONE), population_count)

    @cached_property
    def corrected_landmarks(self) -> Landmarks:
        if self.correction is None:
            return self.landmarks
        levels = self.landmarks.levels
        moved = self.correction.apply(self.reference.classifier.backend, levels.reshape(len(levels), -1).T)
        return Landmarks(moved.T.reshape(levels.shape), self.landmarks.sizes)

    @cached_property
    def landmark_rmse(self) -> float:
        """The gap between the corrected landmarks and the reference's, in arcsinh units; NaN if none."""
        regression = self.reference.regression
        sizes = self.landmarks.sizes * regression.find_shared_populations(self.landmarks)
        squares = np.square(self.corrected_landmarks.levels - regression.target.levels).mean(axis=(0, 2))
        return math.sqrt(squares @ sizes / sizes.sum()) if sizes.any() else math.nan

    @cached_property
    def marker_misfits(self) -> np.ndarray:
        """Per marker, a robust mean of the gaps between the populations' landmarks and the reference's."""
        regression, landmarks = self.reference.regression, self.corrected_landmarks
        is_shared = regression.find_shared_populations(landmarks)
        return np.log1p(regression.compute_misfit(landmarks)) @ is_shared / max(is_shared.sum(), 1)

    @cached_property
    def single_population_match(self) -> float:
        """The largest fraction of markers on which all cells together match one population; 0 if blank."""
        regression, target = self.reference.regression, self.reference.regression.target
        whole = compute_landmarks(self.corrected_values, np.zeros(len(self.values), np.intp), 1)
        is_stained = whole.levels[..., MEDIAN].max() > 0.3 * target.levels[..., MEDIAN].max()
        matches = (regression.compute_misfit(whole) < 4).mean(axis=0) * (target.sizes >= MIN_CELLS)
        return float(is_stained * matches.max())

    @cached_property
    def refitted(self) -> SampleFit:
        """The same cells under `refit_correction`."""
        return self.reference.measure_fit(self.values, self.refit_correction())

    def refit_correction(self) -> Correction:
        """Return the correction that these cells call for, if they are labelled rightly.

        A population that is far scarcer than in the reference may be only its neighbours' outliers, and one
        that is far commoner may be full of cells that the reference lacks, so both get less weight.
        """
        sizes, abundances = self.landmarks.sizes, self._abundances + 1e-9
        weights = 1 / (1 + (0.1 / abundances) ** 3) / (1 + (abundances / 8) ** 2)
        weights = np.minimum(weights / weights[sizes >= min(20, sizes.max())].max(), 1)
        return self.reference.regression.fit_correction(self.landmarks, weights)

    @cached_property
    def _relative_distances(self) -> np.ndarray:
        return self.scores.distance / self.reference.median_distances[self.classes]

    @cached_property
    def _distance_landmarks(self) -> Landmarks:
        return compute_landmarks(
            self._relative_distances[:, None], self.classes, len(self.reference.fractions)
        )

    @cached_property
    def _dispersions(self) -> np.ndarray:
        return self._distance_landmarks.levels[0, :, LOWER_QUARTILE] / self.reference.lower_quartile

    @cached_property
    def _abundances(self) -> np.ndarray:
        return self.landmarks.sizes / len(self.values) / self.reference.fractions[:-1]


def _compute_contrasts(covariance: np.ndarray) -> np.ndarray:
    """Return each pair's correlation less the mean correlation, which cell size alone would raise."""
    deviations = np.sqrt(np.diag(covariance) + _VARIANCE_FLOOR)
    correlations = (covariance / np.outer(deviations, deviations))[~np.tri(len(deviations), dtype=bool)]
    return correlations - correlations.mean()
