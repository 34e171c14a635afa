"""Decide how each sample is labelled: its correction, gate offsets and marker faults, or not at all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.stages.alignment.cca import find_anchors
from dgcytof.stages.alignment.correction import Correction
from dgcytof.stages.alignment.diagnostics import ReferenceStatistics, SampleFit
from dgcytof.stages.alignment.landmarks import MEDIAN, LandmarkRegression, compute_landmarks
from dgcytof.stages.alignment.marker_faults import FaultDetector, MarkerFaults
from dgcytof.stages.alignment.marker_profiles import encode_marker_profile
from dgcytof.stages.alignment.policy import AlignmentPolicy
from dgcytof.stages.classification.boundaries import MIN_UNCERTAINTY, fit_gate_offsets
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.sampling import spread_rows

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings

MIN_SAMPLE_CELLS = 100
"""A smaller sample is too little evidence: it is neither corrected by itself nor withheld."""
SURVEY_CELLS = 1500
"""Cells on which every sample is measured. More are read only to fit a correction or gate offsets."""
GATE_OFFSET_CELLS = 10_000
POLICY = AlignmentPolicy()
MIN_REPORTED_SHIFT = 0.5

_CCA_CELLS = 5000
_MAX_ITERATIONS = 7

ReadValues = Callable[[int], np.ndarray]
"""Returns up to that many of a sample's cells, as uncorrected arcsinh values on the host."""


@dataclass(frozen=True)
class Alignment:
    """How one sample is labelled. Sizes are in arcsinh units.

    `shifts` is, per marker, the largest move that `correction` gives a population's median. `distance` is
    `SampleFit.landmark_rmse`, and `beyond` the fraction of corrected cells outside the reference's range.
    `outlier_fraction` is that of the surveyed cells that lie far from their class. `residual_shifts` are
    the gate markers' shifts after `correction`, if they are large enough to bias the counts.
    """

    correction: Correction | None = None
    gate_offsets: tuple[float, ...] | None = None
    faults: MarkerFaults = field(default_factory=MarkerFaults)
    is_withheld: bool = False
    shifts: tuple[float, ...] | None = None
    distance: float = math.nan
    beyond: float = 0.0
    outlier_fraction: float = 0.0
    residual_shifts: tuple[float, ...] | None = None
    marker_profile: str | None = field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "correction": self.correction and self.correction.to_json(),
            "faults": vars(self.faults),
            "distance": None if math.isnan(self.distance) else self.distance,
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Alignment:
        fields = {name: _to_tuples(value) for name, value in data.items() if value is not None}
        fields["faults"] = MarkerFaults(**{name: _to_tuples(value) for name, value in data["faults"].items()})
        fields["correction"] = data["correction"] and Correction.from_json(data["correction"])
        return Alignment(**fields)


class Aligner:
    """Compares samples with a model's reference, on the CPU. Threads may share it."""

    def __init__(self, classifier: Classifier, settings: Settings) -> None:
        self.classifier, self._settings = classifier, settings
        self._reference = ReferenceStatistics(classifier)
        self._fault_detector = FaultDetector(self._reference)

    def fit_batch(self, values: np.ndarray) -> Correction | None:
        """Return the correction that `batch=` gives to pooled cells of a stated batch, or of its anchor."""
        values = _drop_non_finite(values)
        if len(values) < MIN_SAMPLE_CELLS:
            return None
        survey = self._reference.measure_fit(values[spread_rows(len(values), SURVEY_CELLS)], None)
        return self._correct(survey, lambda _: values).correction

    def align_sample(
        self, read_values: ReadValues, batch_correction: Correction | None = None, has_batch: bool = False
    ) -> Alignment:
        """A sample that `has_batch` takes its `batch_correction`. Any other gets a correction of its own."""
        values = _drop_non_finite(read_values(SURVEY_CELLS))
        if not len(values):
            return Alignment(batch_correction)
        fit = self._reference.measure_fit(values, batch_correction)
        if len(values) < MIN_SAMPLE_CELLS:
            return replace(self._describe_fit(fit), marker_profile=self._encode_profile(values, fit))
        faults, repaired = self._fault_detector.find_faults(fit)
        if faults.markers:
            fit, read_values = self._reference.measure_fit(repaired, batch_correction), lambda _: repaired
        if not has_batch:
            fit = self._correct(fit, read_values)
        if not self._settings.alignment.withhold:
            faults = replace(faults, unreliable_classes=())
        profile = self._encode_profile(values, fit)
        alignment = replace(self._describe_fit(fit), faults=faults, marker_profile=profile)
        is_blank = len(faults.dead) == values.shape[1]
        if self._settings.alignment.withhold and (is_blank or not POLICY.can_label(fit)):
            return replace(alignment, is_withheld=True)
        gate_offsets = self._adapt_gates(fit, read_values)
        return replace(alignment, gate_offsets=gate_offsets, residual_shifts=self._find_harmful_shifts(fit))

    def _correct(self, survey: SampleFit, read_values: ReadValues) -> SampleFit:
        """Return `survey` under a correction, if the policy accepts one."""
        method = self._settings.batch
        if method == "none" or (method == "auto" and not POLICY.may_need_correction(survey)):
            return survey
        values = _drop_non_finite(read_values(self._settings.alignment.cells))
        correction = self._fit_by_cca(values) if method == "cca" else self._fit_by_populations(survey, values)
        values = values[spread_rows(len(values), GATE_OFFSET_CELLS)]
        before, after = (self._reference.measure_fit(values, applied) for applied in (None, correction))
        is_accepted = POLICY.is_valid(before, after) and (
            method != "auto" or POLICY.is_worthwhile(before, after)
        )
        return after if is_accepted else before

    def _fit_by_populations(self, fit: SampleFit, values: np.ndarray) -> Correction:
        """Label, fit and label again until the labels converge. Only the last fit needs all `values`."""
        for _ in range(_MAX_ITERATIONS):
            previous, fit = fit, fit.refitted
            if np.mean(fit.classes == previous.classes) > 0.985:
                break
        return self._reference.measure_fit(values, fit.refit_correction()).refit_correction()

    def _fit_by_cca(self, values: np.ndarray) -> Correction | None:
        reference, class_count = self.classifier.model.reference, self._reference.population_count + 1
        keys = np.random.default_rng(self._settings.seed).standard_exponential(len(reference.label))
        drawn = np.argsort(keys / reference.weight)[:_CCA_CELLS]
        values = values[spread_rows(len(values), _CCA_CELLS)]
        rows, partners = find_anchors(self.classifier.backend, values, reference.values[drawn])
        # Anchors are grouped by their reference cell's population; the ungated ones are a group too.
        groups = reference.label[drawn[partners]] - NONE
        target = compute_landmarks(reference.values[drawn[partners]], groups, class_count)
        regression = LandmarkRegression(target, self._reference.floor)
        observed = compute_landmarks(values[rows], groups, class_count)
        has_anchors = regression.find_shared_populations(observed).any()
        return regression.fit_correction(observed, np.ones(class_count)) if has_anchors else None

    def _adapt_gates(self, fit: SampleFit, read_values: ReadValues) -> tuple[float, ...] | None:
        boundaries = self.classifier.model.boundaries
        if boundaries is None or self._settings.batch == "none" or fit.uncertainty < MIN_UNCERTAINTY:
            return None
        fit = self._reference.measure_fit(_drop_non_finite(read_values(GATE_OFFSET_CELLS)), fit.correction)
        offsets = fit_gate_offsets(boundaries, fit.corrected_values, fit.scores.logits)
        return None if offsets is None else tuple(offsets.tolist())

    def _find_harmful_shifts(self, fit: SampleFit) -> tuple[float, ...] | None:
        if not POLICY.has_cells_on_edges(fit, self._reference.uncertainty):
            return None
        is_gate_marker = np.isfinite(self.classifier.model.gate_bounds).any(axis=(0, 1))
        shifts = self._reference.regression.compute_median_shifts(fit.corrected_landmarks)
        shifts = np.where(is_gate_marker & (abs(shifts) > MIN_REPORTED_SHIFT), shifts, 0)
        return tuple(shifts.tolist()) if shifts.any() else None

    def _encode_profile(self, values: np.ndarray, fit: SampleFit) -> str:
        shifts = self._reference.regression.compute_median_shifts(fit.landmarks)
        return encode_marker_profile(values, self._reference.bins, shifts)

    def _describe_fit(self, fit: SampleFit) -> Alignment:
        alignment = Alignment(distance=fit.landmark_rmse, outlier_fraction=1 - fit.inlier_fraction)
        if fit.correction is None:
            return alignment
        moves = (fit.corrected_landmarks.levels - fit.landmarks.levels)[..., MEDIAN]
        moves *= self._reference.regression.find_shared_populations(fit.landmarks)
        shifts = moves[np.arange(len(moves)), np.abs(moves).argmax(axis=1)]
        values, reference = fit.corrected_values, self._reference
        beyond = ((values < reference.lowest - 0.01) | (values > reference.highest + 0.01)).any(axis=1).mean()
        return replace(
            alignment, correction=fit.correction, shifts=tuple(shifts.tolist()), beyond=float(beyond)
        )


def _drop_non_finite(values: np.ndarray) -> np.ndarray:
    return values if np.isfinite(values).all() else values[np.isfinite(values).all(axis=1)]


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
