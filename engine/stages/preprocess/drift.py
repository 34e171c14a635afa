"""Bead signal over an acquisition, and the factors that bring it to a baseline (Finck et al. 2013)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.kernels.preprocessing import BeadChannels, BeadGate
from dgcytof.stages.preprocess.beads import (
    MAX_BEAD_RATIO,
    BeadEvents,
    compute_quantiles,
    compute_robust_deviations,
)

_MAX_KNOT_COUNT = 2048
_MAX_QUANTILE_COUNT = 1001
_MIN_WINDOW = 51
_MIN_WINDOWS_PER_FILE = 4
_GATE_DEVIATIONS = 6


class BeadSignal(NamedTuple):
    """One file's beads. `medians` (knots x masses) are their running medians at `positions`.

    A position is a value of the time channel or, if `uses_rows`, a row. `quantiles` are evenly spaced order
    statistics of the raw counts, and `deviations` those of the logarithm about the running median.
    """

    bead_count: int
    uses_rows: bool
    positions: np.ndarray
    medians: np.ndarray
    quantiles: np.ndarray
    deviations: np.ndarray
    max_dna: float


class Normalisation(NamedTuple):
    """An event's factor is interpolated between `factors` at `positions`, holding the end values."""

    uses_rows: bool
    positions: np.ndarray
    factors: np.ndarray
    gate: BeadGate


_NO_BOUNDS = np.empty(0, np.float32)
NO_NORMALISATION = Normalisation(
    True, np.zeros(1), np.ones(1), BeadGate(np.empty(0, np.int32), _NO_BOUNDS, _NO_BOUNDS, -1, np.float32(0))
)


def smooth_bead_signal(beads: BeadEvents, max_dna: float, uses_rows: bool, max_window: int) -> BeadSignal:
    """Use full windows only, each at its central bead. A file with few beads gets a shorter window."""
    positions = beads.rows if uses_rows else beads.times
    order = np.argsort(positions, kind="stable")
    positions, counts, bead_count = positions[order], beads.counts[order], len(order)
    window = min(max_window, max(_MIN_WINDOW, bead_count // _MIN_WINDOWS_PER_FILE), bead_count)
    window -= 1 - window % 2
    window_count, half = bead_count - window + 1, window // 2
    starts = np.linspace(0, window_count - 1, min(window_count, _MAX_KNOT_COUNT)).round().astype(np.intp)
    medians = np.empty((len(starts), counts.shape[1]), np.float32)
    for index, channel in enumerate(np.ascontiguousarray(counts.T)):
        windows = np.lib.stride_tricks.sliding_window_view(channel, window)[starts]
        windows.partition(half, axis=1)
        medians[:, index] = windows[:, half]
    quantile_count = min(bead_count, _MAX_QUANTILE_COUNT)
    return BeadSignal(
        bead_count,
        uses_rows,
        positions[starts + half].astype(np.float64),
        medians,
        compute_quantiles(counts, (np.arange(quantile_count) + 0.5) / quantile_count),
        compute_robust_deviations(
            np.log(counts[starts + half] / medians) if len(starts) > 50 else np.log(counts)
        ),
        max_dna,
    )


def compute_baseline(signals: Sequence[BeadSignal]) -> np.ndarray:
    """Return each mass's median over the beads of all files."""
    values = np.concatenate([signal.quantiles for signal in signals])
    sizes = np.array([len(signal.quantiles) for signal in signals])
    weights = np.repeat(np.array([signal.bead_count for signal in signals]) / sizes, sizes)
    baseline = []
    for column in values.T:
        order = np.argsort(column, kind="stable")
        midpoints = np.cumsum(weights[order]) - weights[order] / 2
        baseline.append(np.interp(weights.sum() / 2, midpoints, column[order]))
    return np.array(baseline)


def fit_normalisation(signal: BeadSignal, baseline: np.ndarray, channels: BeadChannels) -> Normalisation:
    """The factor is the slope, through the origin, of the baseline against the running medians.

    A cell adds counts to a bead and takes none away, so doublets are bounded only from below.
    """
    medians = signal.medians.astype(np.float64)
    factors = (medians * baseline).sum(axis=1) / (medians * medians).sum(axis=1)
    levels = compute_quantiles(medians * factors[:, None], 0.5)
    ratios = np.exp(_GATE_DEVIATIONS * signal.deviations).clip(2, 2 * MAX_BEAD_RATIO)
    # Without DNA there is no cell to protect, so fragments of beads are removed too.
    bead_ratios = ratios if channels.dna_column < 0 else 2 * MAX_BEAD_RATIO
    bounds = (np.asarray(levels / item, np.float32) for item in (bead_ratios, ratios))
    gate = BeadGate(
        channels.columns, next(bounds), next(bounds), channels.dna_column, np.float32(signal.max_dna)
    )
    return Normalisation(signal.uses_rows, signal.positions, factors, gate)
