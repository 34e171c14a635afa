"""Detects the scale of marker values (counts, arcsinh or channel values), and fits a cofactor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel, Scale
from dgcytof.io.metadata.channel_names import parse_channel_names
from dgcytof.io.metadata.vocabulary import FLUOROCHROME
from dgcytof.io.validation_report import ValidationReport

MASS_COFACTOR = 5.0
PROBE_CELLS = 4096
ARCSINH_MAX = 14.0
"""arcsinh(x / cofactor) reaches this value only when x is 600,000 times the cofactor."""
MIN_MARKERS = 4
"""With fewer markers, a single cell type can look like another scale."""

MAX_COUNTS_FILL = 0.25
"""The share of values above a tenth of the maximum that linear intensities rarely exceed."""

_MIN_COUNTS_MAX = 30.0
# With cofactor 5 this is 55,000 counts, beyond a mass cytometer's range.
_MAX_USUAL_ARCSINH = 10.0
_MIN_CELLS = 20
_MIN_CHANNEL_VALUE_FILL = 0.75
_CHANNEL_RANGE_ON_ARCSINH_SCALE = 4096 / 600
_SET_SCALE = "Set scale=counts if they are raw, or scale=arcsinh if they are transformed already."


class ScaleEstimate(NamedTuple):
    """An input's scale.

    With `divisor`, the stored values are channel values, and `max(x, 0) / divisor` is on `scale`.
    `problem` says why the scale is ambiguous. `is_tentative` is set if there were too few cells to tell.
    """

    scale: Scale
    divisor: float | None = None
    problem: str = ""
    is_tentative: bool = False

    def describe(self, cofactor: float) -> str:
        if self.divisor:
            return f"channel values, transformed already, so divided by {self.divisor:g} and not transformed"
        if self.scale == "counts":
            return f"counts, transformed by arcsinh(x / {cofactor:g})"
        return f"on the arcsinh scale already (taken as cofactor {cofactor:g}), so not transformed"


COUNTS, ARCSINH = ScaleEstimate("counts"), ScaleEstimate("arcsinh")
STATED_SCALES = {"counts": COUNTS, "arcsinh": ARCSINH}


def select_finite_rows(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values).all(axis=1)]


def compute_range_fill(values: np.ndarray) -> float:
    """Return the share of `values` above a tenth of their maximum."""
    return float(np.count_nonzero(values > values.max() / 10) / values.size)


def fills_range(values: np.ndarray) -> bool:
    """Return whether even negative cells lie well above zero, as in channel values."""
    return compute_range_fill(values) >= _MIN_CHANNEL_VALUE_FILL


def is_mostly_bright(values: np.ndarray) -> bool:
    """Return whether most markers exceed the arcsinh range in over 2% of the cells."""
    if len(values) < _MIN_CELLS or not _MIN_COUNTS_MAX < values.max() < np.inf:
        return False
    bright_counts = np.ones(len(values), np.float32) @ (values > ARCSINH_MAX)
    return bool(np.count_nonzero(bright_counts > len(values) / 50) * 2 > len(bright_counts))


def is_clearly_arcsinh(values: np.ndarray) -> bool:
    """Return whether no marker is high and some have the transform's shape, as opposed to merely dim."""
    values = select_finite_rows(values)
    return _count_bimodal_markers(values) >= 2 and bool(values.max() <= ARCSINH_MAX)


def estimate_scale(values: np.ndarray, marker_names: Sequence[str]) -> ScaleEstimate:
    """Estimate the scale of a subsample (cells x markers)."""
    values = select_finite_rows(values).astype(np.float64)
    if not values.any():
        return ScaleEstimate("counts", is_tentative=True)
    maximum, is_integer = values.max(), bool((values == np.round(values)).all())
    if len(values) < _MIN_CELLS:
        scale: Scale = "counts" if maximum > ARCSINH_MAX or is_integer else "arcsinh"
        return ScaleEstimate(scale, is_tentative=maximum <= _MIN_COUNTS_MAX)
    if problem := _find_ambiguity(values, marker_names, is_integer):
        return ScaleEstimate("counts", problem=problem)
    if maximum <= ARCSINH_MAX:
        return ARCSINH
    if len(marker_names) >= MIN_MARKERS and fills_range(values):
        # Software exports logicle or logarithmic values on a range of 256, 1,024, 4,096 or 262,144 channels.
        channel_count = 4 ** np.ceil(np.log(np.quantile(values, 0.999) / 1.25) / np.log(4))
        return ScaleEstimate("arcsinh", divisor=float(channel_count / _CHANNEL_RANGE_ON_ARCSINH_SCALE))
    return COUNTS


def estimate_integer_scale(values: np.ndarray, marker_names: Sequence[str]) -> ScaleEstimate:
    """Estimate the scale of an FCS file of integers, which are counts unless they are channel values."""
    estimate = estimate_scale(values, marker_names)
    return estimate if estimate.divisor else COUNTS


def _find_ambiguity(values: np.ndarray, marker_names: Sequence[str], is_integer: bool) -> str:
    """Return why `values` are neither counts nor arcsinh values, or "" if they are one of the two."""
    maximum = values.max()
    if _is_z_scored(values):
        return (
            "its markers look z-scored (means near 0, deviations near 1): neither counts nor arcsinh. "
            "Use the values from before scaling. If all inputs are scaled alike, scale=arcsinh takes them "
            "as they are."
        )
    if maximum <= ARCSINH_MAX:
        if is_integer:
            return f"its markers are whole numbers, but none is above {maximum:g}. {_SET_SCALE}"
        # Fluorescence can reach this far with a small cofactor, but then also lies well below zero.
        if (values.max(axis=0) > _MAX_USUAL_ARCSINH).mean() > 0.5 and values.min() >= 0:
            return (
                f"most of its markers reach {_MAX_USUAL_ARCSINH:g} to {maximum:.3g}: high for arcsinh, and "
                f"low for counts, like the mean counts per pixel of an image. {_SET_SCALE}"
            )
        return f"no marker is above 1, as if scaled to a range. {_SET_SCALE}" if maximum <= 1 else ""
    is_bright = values > ARCSINH_MAX
    if maximum <= _MIN_COUNTS_MAX or is_bright.any(axis=1).mean() < 0.02:
        return f"its markers reach {maximum:.4g}: too high for arcsinh, and too low for counts. {_SET_SCALE}"
    raw_names = [marker_names[index] for index in np.flatnonzero(is_bright.any(axis=0)).tolist()]
    if len(raw_names) * 2 < len(marker_names) and _count_bimodal_markers(values) >= len(raw_names):
        return (
            f"most markers look transformed, but not {format_list(raw_names)}. Exclude such a column "
            "with a panel sheet, or set scale=counts or scale=arcsinh for all."
        )
    return ""


def _count_bimodal_markers(values: np.ndarray) -> int:
    """Count the markers with a second mode just below a low maximum. Counts have a long tail."""
    if len(values) < 5 * _MIN_CELLS:
        return 0
    upper = np.quantile(values, 0.99, axis=0)
    bands = ((-1.0, 0.3), (0.4, 0.65), (0.75, 1.0))
    low, middle, high = (((values >= a * upper) & (values < b * upper)).mean(axis=0) for a, b in bands)
    is_bimodal = np.minimum(low, high) > np.maximum(1.5 * middle, 0.05)
    is_in_range = (upper > 3) & (values.max(axis=0) <= ARCSINH_MAX)
    return int((is_bimodal & is_in_range & (values % 1 != 0).any(axis=0)).sum())


def _is_z_scored(values: np.ndarray) -> bool:
    """Transformed intensities are mostly positive, so no variable marker has a mean of zero."""
    deviations = values.std(axis=0)
    means, deviations = values.mean(axis=0)[deviations > 0], deviations[deviations > 0]
    if not len(means) or means.mean() > 0.15:
        return False
    return bool(np.median(np.abs(means)) < 0.3 and 0.5 < np.median(deviations) < 1.5)


def resolve_scales(
    estimates: Sequence[ScaleEstimate],
    origins: Sequence[str],
    formats: Sequence[object],
    report: ValidationReport,
) -> list[ScaleEstimate]:
    """Report ambiguous estimates. A tentative one takes that of the others of its format, if they agree."""
    certain: dict[object, set[ScaleEstimate]] = defaultdict(set)
    for estimate, origin, input_format in zip(estimates, origins, formats, strict=True):
        if estimate.problem:
            report.add_problem(origin, estimate.problem)
        elif not estimate.is_tentative:
            certain[input_format].add(estimate)
    return [
        next(iter(certain[input_format]))
        if estimate.is_tentative and len(certain[input_format]) == 1
        else estimate
        for estimate, input_format in zip(estimates, formats, strict=True)
    ]


def has_fluorescence_names(channels: Sequence[Channel]) -> bool:
    return not any(channel.mass for channel in channels) and any(
        channel.role == "scatter"
        or FLUOROCHROME.search(f"{channel.name} {channel.label}")
        or (channel.name and not parse_channel_names(channel.name, "").antigen)
        for channel in channels
    )


def has_fluorescence_values(values: np.ndarray) -> bool:
    """Return whether the unstained cells form a wide peak. In mass cytometry they lie within a count of 0."""
    shares_near_zero = (np.abs(values) <= 1.5).mean(axis=0)
    return bool(np.median(shares_near_zero) < 0.1 and fit_cofactor(values) > 4 * MASS_COFACTOR)


def fit_cofactor(values: np.ndarray) -> float:
    """Return a cofactor for linear fluorescence: the width of the unstained cells, to two digits.

    The transform is then linear across them and logarithmic above. Compensation and baseline subtraction
    spread them below zero; for a marker without negative values, the lower quartile is used.
    """
    widths = []
    for column in select_finite_rows(values).T:
        negative, positive = column[column < 0], column[column > 0]
        if len(negative) * 100 > len(column):
            widths.append(np.quantile(-negative, 0.95))
        elif len(positive):
            widths.append(np.quantile(positive, 0.25))
    # Markers that nearly all cells express overestimate the width, so a low quantile is taken.
    return float(f"{np.quantile(widths, 0.4, method='lower'):.2g}") if widths else MASS_COFACTOR
