"""Tells from their values which columns of a table or an FCS file are no stain's intensity.

A trait counts against a column only where most of the file's markers lack it, so that no rule depends on
the instrument or the scale.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.io.metadata.scale import ARCSINH_MAX

MIN_CELLS = 50

Predicate = Callable[[np.ndarray], object]


class Trait(NamedTuple):
    """A column is no marker if it `applies`, and most markers `contrast` with it."""

    description: str
    applies: Predicate
    contrast: Predicate


def _is_piecewise_constant(values: np.ndarray) -> bool:
    """A sparse marker also repeats itself, but only as zeros."""
    return bool(4 * np.count_nonzero(np.diff(values)) < np.count_nonzero(values))


def _is_whole(values: np.ndarray) -> bool:
    return not (values % 1).any()


def _is_integer_code(values: np.ndarray) -> bool:
    """Counts of ions or spots are whole too, but are often zero and have a long tail."""
    return _is_whole(values) and not (np.mean(values == 0) > 0.3 and values.max() > 20)


def _has_few_levels(values: np.ndarray) -> bool:
    return len(np.unique(values)) * 10 <= len(values)


def _is_uniform(values: np.ndarray) -> bool:
    """Return whether the Kolmogorov-Smirnov distance is small. Its sampling error is `1 / sqrt(n)` or so."""
    distance = np.abs(np.sort(values - values.min()) - np.linspace(0, np.ptp(values), len(values))).max()
    return bool(distance < (0.04 + len(values) ** -0.5) * np.ptp(values))


def _compute_background_share(values: np.ndarray, fraction: float) -> float:
    """Return the share of `values` below `fraction` of their 99th percentile."""
    return float(np.mean(values < fraction * np.quantile(values, 0.99)))


def _is_narrow_bell(values: np.ndarray) -> bool:
    """On a linear scale, a stain has unstained cells, or else varies severalfold, as CD45 does."""
    low, high = np.quantile(values, [0.01, 0.99])
    central_share = np.mean(np.abs(values - (low + high) / 2) < (high - low) / 6)
    return bool(high < 3.5 * low and central_share > 0.42 and _compute_background_share(values, 0.02) < 0.003)


def _is_high_throughout(values: np.ndarray) -> bool:
    return bool(np.median(values) > ARCSINH_MAX and _compute_background_share(values, 0.05) < 0.1)


def _is_fraction(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 and np.median(values) > 0.3)


_TRAITS = (
    Trait("constant within a sample", _is_piecewise_constant, lambda v: not _is_piecewise_constant(v)),
    Trait("whole numbers, unlike the markers", _is_integer_code, lambda v: not _is_whole(v)),
    Trait(
        "few distinct values", lambda v: v.min() > 0 and _has_few_levels(v), lambda v: not _has_few_levels(v)
    ),
    Trait("evenly spread, like a position or a row number", _is_uniform, lambda v: not _is_uniform(v)),
    Trait("negative, unlike the markers", lambda v: np.mean(v < 0) > 0.1, lambda v: v.min() >= 0),
    Trait("beyond the markers' scale", _is_high_throughout, lambda v: v.max() <= ARCSINH_MAX),
    Trait("a fraction", _is_fraction, lambda v: v.max() > 3),
    Trait(
        "narrow, with no unstained cells",
        _is_narrow_bell,
        lambda v: v.max() > 2 * ARCSINH_MAX and _compute_background_share(v, 0.02) > 0.05,
    ),
)


def find_non_markers(values: np.ndarray, is_certain: Sequence[bool]) -> dict[int, str]:
    """Return the columns of `values` (cells x columns) that are no markers, each with the reason.

    The rows are grouped by sample. Columns that are `is_certain` are markers, and the standard for the rest;
    with fewer than two, all columns are. A column of zeros may be a rare or dead marker, and is kept.
    """
    columns = {index: column[np.isfinite(column)] for index, column in enumerate(values.T.astype(np.float64))}
    empty_indices = [i for i, column in columns.items() if not (len(column) or is_certain[i])]
    reasons = dict.fromkeys(empty_indices if len(values) >= MIN_CELLS else (), "no values")
    columns = {
        index: column for index, column in columns.items() if len(column) >= MIN_CELLS and column.any()
    }
    certain = [column for index, column in columns.items() if is_certain[index]]
    candidates = {index: column for index, column in columns.items() if not is_certain[index]}
    for trait in _TRAITS:
        standard = certain if len(certain) >= 2 else [*certain, *candidates.values()]
        suspects = [index for index, column in candidates.items() if trait.applies(column)]
        if suspects and 2 * sum(bool(trait.contrast(column)) for column in standard) > len(standard):
            for index in suspects:
                reasons[index] = trait.description
                del candidates[index]
    return reasons
