"""Detects an input whose scale differs from a model's, by comparing it with the reference's populations."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dgcytof.core.model import SyntheticReference
from dgcytof.io.metadata import scale
from dgcytof.io.metadata.scale import MIN_MARKERS, ScaleEstimate

MIN_CELLS = 100
MIN_BRIGHT_SHARE = 0.03
# `benchmarks/scales.py` measures the limits below. Staining and instruments alone give gains up to about 3.
GAIN_RANGE = {"arcsinh": (1 / 8, 13.0), "counts": (1 / 8, 8.0)}
MAX_SHARED_GAIN = {"arcsinh": 3.0, "counts": 6.0}
CONTRAST_RANGE = (0.6, 1.2)
MAX_SORTED_DISTANCE = 0.35
MAX_RESCALED_DISTANCE_RATIO = 0.7
MIN_DECISIVE_DISTANCE_RATIO = 3.0


@dataclass(frozen=True)
class ScaleDifference:
    """How the bright markers of a probe differ from those of each cell's most correlated population.

    `gain` is the ratio of linear intensities, and `contrast` that of the distance from bright to negative
    markers; both are medians over the markers. A `shared_` value is the one that 75% of the markers reach.
    """

    gain: float = 1.0
    shared_gain: float = 1.0
    contrast: float = 1.0
    shared_contrast: float = 1.0

    def is_mismatch(self, stored_scale: str) -> bool:
        """Return whether the difference exceeds a batch effect, for an input that was on `stored_scale`.

        A batch effect differs between markers or keeps their contrast. A transform changes all alike.
        """
        low, high = CONTRAST_RANGE
        has_shared_gain = max(self.shared_gain, 1 / self.shared_gain) > MAX_SHARED_GAIN[stored_scale]
        return (
            not GAIN_RANGE[stored_scale][0] < self.gain < GAIN_RANGE[stored_scale][1]
            or self.shared_contrast < low
            or (has_shared_gain and not low < self.contrast < high)
        )


class ReferenceLevels:
    """The mean marker values of a reference's populations, of which ungated cells are one."""

    def __init__(self, reference: SyntheticReference, cofactor: float) -> None:
        step = len(reference.label) // 10_000 + 1
        values, label = reference.values[::step], reference.label[::step]
        self.levels = np.array([values[label == code].mean(axis=0) for code in np.unique(label)])
        self.cofactor, self.has_channel_values = cofactor, scale.fills_range(values)
        # Such counts, as in imaging, are as low as arcsinh values, and their transform is nearly linear.
        self.is_dim = bool(self.levels.max() < np.arcsinh(2 * scale.ARCSINH_MAX / cofactor))

    def revise_estimate(self, estimate: ScaleEstimate, values: np.ndarray) -> ScaleEstimate:
        """Confirm, correct or reject an `estimate` that was made from the finite stored `values` alone."""
        if estimate.problem:
            is_dim = values.max() <= scale.ARCSINH_MAX and _matches_one_population(values, self.levels)
            return scale.ARCSINH if is_dim else estimate
        if estimate == scale.ARCSINH:
            if (maximum := np.median(values.max(axis=1))) <= max(scale.ARCSINH_MAX, 4 * self.levels.max()):
                return estimate
            problem = (
                f"with scale=arcsinh a typical cell reaches {maximum:.4g}, but the reference's populations "
                f"{self.levels.max():.3g}. Set scale=counts or scale=auto."
            )
            return ScaleEstimate("arcsinh", problem=problem)
        # One cell type that is bright in most markers looks like channel values, so the reference decides.
        if estimate.divisor and self.has_channel_values and self._compare_fit(values, estimate.divisor) < 1:
            return estimate
        if not self.is_rescaled_transform(values):
            return scale.COUNTS
        problem = (
            "its values look transformed and then rescaled (channel values), unlike the reference's. "
            "Export it as the reference was, or set scale=counts if the values are raw."
        )
        return ScaleEstimate("counts", problem=problem)

    def fits_as_dim_counts(self, values: np.ndarray) -> bool:
        """Return whether `values` match a dim reference far better as counts than as they are."""
        is_comparable = self.is_dim and len(values) >= MIN_CELLS
        return is_comparable and self._compare_fit(values, 1) > MIN_DECISIVE_DISTANCE_RATIO

    def is_rescaled_transform(self, values: np.ndarray) -> bool:
        """Return whether `values` match the populations far better rescaled than transformed."""
        if self.is_dim or len(values) < MIN_CELLS or values.shape[1] < MIN_MARKERS:
            return False
        divisor = max(np.quantile(values.max(axis=1), 0.9), 1e-6) / self.levels.max()
        is_compressed = scale.compute_range_fill(values) > scale.MAX_COUNTS_FILL
        return is_compressed and self._compare_fit(values, divisor) < MAX_RESCALED_DISTANCE_RATIO

    def _compare_fit(self, values: np.ndarray, divisor: float) -> float:
        """Return the median distance to the nearest population after division, over that after arcsinh."""
        divided, transformed = (
            np.median(np.linalg.norm(scaled[:, None] - self.levels, axis=2).min(axis=1))
            for scaled in (values / divisor, np.arcsinh(values / self.cofactor))
        )
        return float(divided / max(transformed, 1e-6))

    def measure_difference(self, values: np.ndarray) -> ScaleDifference:
        """Compare finite arcsinh-scale `values` (cells x markers) with the populations.

        Cells are matched to populations by correlation, so neither the scale nor the sample's composition
        affects the matching. Constant (dead) markers are ignored. Too little evidence gives no difference.
        """
        is_variable = (values != values[:1]).any(axis=0)
        values, levels = values[:, is_variable], self.levels[:, is_variable]
        if len(values) < MIN_CELLS or values.shape[1] < MIN_MARKERS:
            return ScaleDifference()
        # The cells of a dim population correlate with other populations by chance, so test for one directly.
        if _matches_one_population(values, levels):
            return ScaleDifference()
        centred = levels - levels.mean(axis=1, keepdims=True)
        nearest = ((values @ centred.T) / (np.linalg.norm(centred, axis=1) + 1e-6)).argmax(axis=1)
        lowest, spans = levels.min(axis=1, keepdims=True), np.ptp(levels, axis=1, keepdims=True)
        expected = levels[nearest]
        bright = _compute_masked_means(values, expected, (levels > lowest + spans / 2)[nearest])
        negative = _compute_masked_means(values, expected, (levels < lowest + spans / 4)[nearest])
        if not bright.size or not negative.size:
            return ScaleDifference()
        gains = np.divide(*np.sinh(bright.clip(0.01, 50)))
        contrasts = np.divide(*(bright - np.median(negative, axis=1, keepdims=True)).clip(0.01))
        (low_gain, low_contrast), (gain, contrast), (high_gain, high_contrast) = np.quantile(
            [gains, contrasts], [0.25, 0.5, 0.75], axis=1
        ).tolist()
        if len(gains) < MIN_MARKERS:
            return ScaleDifference(gain)
        return ScaleDifference(
            gain, min(max(1, low_gain), high_gain), contrast, min(max(1, low_contrast), high_contrast)
        )

    def estimate_gain(self, values: np.ndarray) -> float:
        """Return the factor by which the linear intensities behind `values` exceed the reference's."""
        gain, linear = 1.0, np.sinh(values.clip(-50, 50))
        # The matching of cells to populations improves as the scales converge.
        for _ in range(3):
            gain *= self.measure_difference(np.arcsinh(linear / gain)).gain
        return gain


def _matches_one_population(values: np.ndarray, levels: np.ndarray) -> bool:
    """Return whether the mean of `values` is close to one row of `levels`, as that of sorted cells is."""
    distances = np.linalg.norm(levels - values.mean(axis=0), axis=1)
    return bool((distances < MAX_SORTED_DISTANCE * np.linalg.norm(levels, axis=1)).any())


def _compute_masked_means(values: np.ndarray, expected: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the means of `values` and `expected` under `mask` (2 x markers with enough masked cells)."""
    counts = mask.sum(axis=0)
    sums = np.array([(values * mask).sum(axis=0), (expected * mask).sum(axis=0)], np.float64)
    return (sums / np.maximum(counts, 1))[:, counts >= MIN_BRIGHT_SHARE * len(values)]
