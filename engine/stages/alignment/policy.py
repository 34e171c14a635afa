"""Whether to correct a sample, and whether to label it at all: pure functions of its measurements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dgcytof.stages.alignment.diagnostics import MIN_COVERAGE, USUAL_MISFIT, SampleFit


@dataclass(frozen=True)
class AlignmentPolicy:
    """Thresholds on the measurements of `SampleFit`. `benchmarks/ablation.py` disables each in turn.

    A correction's gain is the ratio of `mean_distance` before it to that after it.
    """

    min_pattern_similarity: float = 0.5
    max_distance: float = 2.5
    min_single_population_match: float = 0.55
    min_coverage: float = MIN_COVERAGE
    large_gain: float = 1.6
    min_uncertainty_excess: float = 0.015
    """Sound samples shift too, and up to this fraction more of their cells then lies on the gates' edges."""
    harmless_gain: float = 1.35
    max_harmless_change: float = 0.005

    def is_recognisable(self, fit: SampleFit) -> bool:
        """Return whether the markers correlate as in the reference, and some classes lie near it."""
        return (
            fit.pattern_similarity >= self.min_pattern_similarity
            and min(fit.mean_distance, fit.dispersion) < self.max_distance
        )

    def can_label(self, fit: SampleFit) -> bool:
        """A single population has no pattern to recognise."""
        return self.is_recognisable(fit) or fit.single_population_match >= self.min_single_population_match

    def may_need_correction(self, fit: SampleFit) -> bool:
        """Quick tests that spare most samples the fit of a correction that `is_worthwhile` would reject."""
        if fit.mean_distance > self.harmless_gain:
            return True
        return (
            self.has_cells_on_edges(fit, fit.reference.uncertainty)
            and fit.marker_misfits.max() > USUAL_MISFIT
        )

    def has_cells_on_edges(self, fit: SampleFit, baseline_uncertainty: float) -> bool:
        return fit.uncertainty - baseline_uncertainty > self.min_uncertainty_excess

    def is_valid(self, before: SampleFit, after: SampleFit) -> bool:
        """Return whether a correction that `batch=` forces may be applied."""
        return after.mean_distance < 1.05 * before.mean_distance and self.is_recognisable(after)

    def is_worthwhile(self, before: SampleFit, after: SampleFit) -> bool:
        """Donors differ too, and a lab that gates by a template would not follow them.

        So `batch=auto` corrects only a large shift, or one that has moved cells onto the gates' edges, or one
        whose correction changes next to no label and only keeps the cells from looking unusual.
        """
        gain, label_change = (
            before.mean_distance / after.mean_distance,
            np.mean(before.classes != after.classes),
        )
        return after.coverage >= self.min_coverage and bool(
            gain > self.large_gain
            or self.has_cells_on_edges(before, after.uncertainty)
            or (gain > self.harmless_gain and label_change < self.max_harmless_change)
        )
