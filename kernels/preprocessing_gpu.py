"""The CUDA kernels of `preprocess`: see preprocessing_cpu.py. A thread has one event at a time."""

import math

from numpy import float32 as f32

from dgcytof.core.cells import Array
from dgcytof.kernels.gpu_runtime import cuda, gpu_kernel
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


@gpu_kernel
def compute_bead_shares(events: Array, channels: BeadChannels, shares: Array) -> None:
    for event in range(cuda.grid(1), events.shape[0], cuda.gridsize(1)):
        shares[event] = compute_bead_share(events[event], channels)


@gpu_kernel
def screen_events(
    events: Array, factors: Array, checked_columns: Array, gate: BeadGate, outcomes: Array
) -> None:
    for event in range(cuda.grid(1), events.shape[0], cuda.gridsize(1)):
        outcomes[event] = screen_event(events[event], factors[event], checked_columns, gate)


@gpu_kernel
def compute_signals(events: Array, factors: Array, columns: Array, signals: Array) -> None:
    for event in range(cuda.grid(1), events.shape[0], cuda.gridsize(1)):
        for index in range(columns.shape[0]):
            signals[index, event] = math.asinh(events[event, columns[index]] * factors[event] * f32(0.2))


@gpu_kernel
def call_barcodes(
    signals: Array, model: BarcodeModel, calls: BarcodeCalls, outcomes: Array, scratch: Array
) -> None:
    for event in range(cuda.grid(1), outcomes.shape[0], cuda.gridsize(1)):
        call_event_barcodes(signals, model, calls, outcomes, scratch, event, event + 1)


@gpu_kernel
def scatter_events(
    events: Array, factors: Array, unscaled_columns: Array, destinations: Array, out: Array
) -> None:
    for event in range(cuda.grid(1), events.shape[0], cuda.gridsize(1)):
        if destinations[event] >= 0:
            scale_event(events[event], factors[event], unscaled_columns, out[destinations[event]])


@gpu_kernel
def compensate_events(events: Array, matrix: SparseSpillover, scratch: SolverScratch) -> None:
    lane = cuda.grid(1)
    for event in range(lane, events.shape[0], cuda.gridsize(1)):
        for index in range(matrix.columns.shape[0]):
            scratch.residuals[index, lane] = events[event, matrix.columns[index]]
        solve_non_negative(matrix, scratch, lane, lane + 1)
        for index in range(matrix.columns.shape[0]):
            events[event, matrix.columns[index]] = scratch.estimates[index, lane]
