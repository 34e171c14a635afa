"""The CPU kernels of `preprocess`. preprocessing_gpu.py has kernels of the same names and parameters."""

import numpy as np
from numpy import float32 as f32

from dgcytof.kernels.elementary import arcsinh
from dgcytof.kernels.jit import kernel
from dgcytof.kernels.preprocessing import (
    BarcodeCalls,
    BarcodeModel,
    BeadChannels,
    BeadGate,
    SolverScratch,
    SparseSpillover,
    call_event_barcodes,
    compute_bead_share,
    scale_event,
    screen_event,
    solve_non_negative,
)

LANE_COUNT = 128
_BARCODE_BLOCK = 512


@kernel
def compute_bead_shares(events: np.ndarray, channels: BeadChannels, shares: np.ndarray) -> None:
    for event in range(len(events)):
        shares[event] = compute_bead_share(events[event], channels)


@kernel
def screen_events(
    events: np.ndarray, factors: np.ndarray, checked_columns: np.ndarray, gate: BeadGate, outcomes: np.ndarray
) -> None:
    for event in range(len(events)):
        outcomes[event] = screen_event(events[event], factors[event], checked_columns, gate)


@kernel
def compute_signals(
    events: np.ndarray, factors: np.ndarray, columns: np.ndarray, signals: np.ndarray
) -> None:
    """Fill `signals` (columns x events) with arcsinh(normalised counts / 5)."""
    for event in range(len(events)):
        for index in range(len(columns)):
            signals[index, event] = events[event, columns[index]]
    for index in range(len(columns)):
        values = signals[index]
        for event in range(len(events)):
            values[event] = arcsinh(values[event] * factors[event] * f32(0.2))


@kernel
def call_barcodes(
    signals: np.ndarray, model: BarcodeModel, calls: BarcodeCalls, outcomes: np.ndarray, scratch: np.ndarray
) -> None:
    for start in range(0, len(outcomes), _BARCODE_BLOCK):
        first, stop = np.uintp(start), np.uintp(min(start + _BARCODE_BLOCK, len(outcomes)))
        call_event_barcodes(signals, model, calls, outcomes, scratch, first, stop)


@kernel
def scatter_events(
    events: np.ndarray,
    factors: np.ndarray,
    unscaled_columns: np.ndarray,
    destinations: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each event, normalised, to its row of `out`, unless that is negative."""
    for event in range(len(events)):
        if destinations[event] >= 0:
            scale_event(events[event], factors[event], unscaled_columns, out[destinations[event]])


@kernel
def compensate_events(events: np.ndarray, matrix: SparseSpillover, scratch: SolverScratch) -> None:
    """Compensate `events` in place. Lanes past the last event repeat it."""
    for first in range(0, len(events), LANE_COUNT):
        count = min(LANE_COUNT, len(events) - first)
        for index in range(len(matrix.columns)):
            residuals, column = scratch.residuals[index], np.uintp(matrix.columns[index])
            for lane in range(LANE_COUNT):
                residuals[lane] = events[np.uintp(first + min(lane, count - 1)), column]
        solve_non_negative(matrix, scratch, 0, LANE_COUNT)
        for index in range(len(matrix.columns)):
            estimates, column = scratch.estimates[index], np.uintp(matrix.columns[index])
            for lane in range(count):
                events[np.uintp(first + lane), column] = estimates[lane]
