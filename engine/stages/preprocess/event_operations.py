"""The per-event steps of `preprocess`, on either device. Arrays are on the device, except `is_mass`."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import Array
from dgcytof.kernels.preprocessing import (
    BARCODE_SCRATCH_ROWS,
    BarcodeCalls,
    BarcodeModel,
    BeadChannels,
    BeadGate,
    SolverScratch,
    SparseSpillover,
)
from dgcytof.stages.preprocess.drift import Normalisation

Fields = TypeVar("Fields", bound=tuple[Any, ...])


def upload_fields(backend: Backend, fields: Fields) -> Fields:
    """Return a named tuple with its host arrays on the device."""

    def upload_field(item: Any) -> Any:
        if isinstance(item, tuple):
            return upload_fields(backend, item)
        return backend.upload(item) if isinstance(item, np.ndarray) else item

    return type(fields)(*map(upload_field, fields))


def compute_bead_shares(backend: Backend, events: Array, channels: BeadChannels) -> Array:
    shares = backend.xp.empty(len(events), np.float32)
    backend.run_preprocessing_kernel("compute_bead_shares", len(events), events, channels, shares)
    return shares


def compute_factors(
    backend: Backend, normalisation: Normalisation, events: Array, time_column: int | None, rows: Array
) -> Array:
    """Return the float32 factors of `events`, which are at `rows` of their file."""
    if len(normalisation.factors) == 1:
        return backend.xp.broadcast_to(normalisation.factors.astype(np.float32), (len(events),)).copy()
    positions = (rows if normalisation.uses_rows else events[:, time_column]).astype(np.float64)
    return backend.xp.interp(positions, normalisation.positions, normalisation.factors).astype(np.float32)


def screen_events(
    backend: Backend, events: Array, factors: Array, is_mass: np.ndarray, gate: BeadGate
) -> Array:
    """Return int16 outcomes: 0 for a cell, and negative for a bead or an event that is not finite."""
    outcomes = backend.xp.empty(len(events), np.int16)
    # A finite sum of squares clears the whole chunk, far sooner than a test of each event's mass channels.
    with np.errstate(all="ignore"):
        is_finite = bool(backend.xp.isfinite(backend.xp.vdot(events, events)))
    columns = _upload_columns(backend, is_mass & (not is_finite))
    backend.run_preprocessing_kernel("screen_events", len(events), events, factors, columns, gate, outcomes)
    return outcomes


def compute_signals(backend: Backend, events: Array, factors: Array, columns: Array) -> Array:
    """Return arcsinh(normalised counts / 5), as columns x events."""
    signals = backend.xp.empty((len(columns), len(events)), np.float32)
    backend.run_preprocessing_kernel("compute_signals", len(events), events, factors, columns, signals)
    return signals


def call_barcodes(backend: Backend, signals: Array, model: BarcodeModel, outcomes: Array) -> BarcodeCalls:
    """Replace each 0 in `outcomes` with the event's code, or with the reason that it has none."""
    dtypes = np.int64, np.int32, np.float32, np.float32, np.float32
    calls = BarcodeCalls(*(backend.xp.empty(len(outcomes), dtype) for dtype in dtypes))
    scratch = backend.xp.empty((BARCODE_SCRATCH_ROWS, len(outcomes)), np.float32)
    backend.run_preprocessing_kernel("call_barcodes", len(outcomes), signals, model, calls, outcomes, scratch)
    return calls


def scatter_events(
    backend: Backend, events: Array, factors: Array, is_mass: np.ndarray, destinations: Array, row_count: int
) -> Array:
    """Return `row_count` normalised events, at their rows in `destinations`. A negative row is omitted."""
    out, columns = (
        backend.xp.empty((row_count, events.shape[1]), np.float32),
        _upload_columns(backend, ~is_mass),
    )
    backend.run_preprocessing_kernel(
        "scatter_events", len(events), events, factors, columns, destinations, out
    )
    return out


def compensate_events(backend: Backend, events: Array, matrix: SparseSpillover) -> None:
    """Compensate `events` in place, by non-negative least squares."""
    lane_count, channel_count = backend.count_lanes(len(events)), len(matrix.columns)
    buffer = backend.xp.empty((2 * channel_count + 3, lane_count), np.float32)
    scratch = SolverScratch(
        buffer[:channel_count], buffer[channel_count:-3], buffer[-3], buffer[-2], buffer[-1]
    )
    backend.run_preprocessing_kernel("compensate_events", len(events), events, matrix, scratch)


def _upload_columns(backend: Backend, is_selected: np.ndarray) -> Array:
    return backend.upload(np.flatnonzero(is_selected).astype(np.uint32))
