"""Compare a GPU's per-event steps of `preprocess` with the CPU's, on simulated events."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from dgcytof.backends import Backend, check_inputs
from dgcytof.backends.checks import require_mostly_close
from dgcytof.backends.cpu import CpuBackend
from dgcytof.kernels.preprocessing import BeadChannels, BeadGate
from dgcytof.stages.preprocess import event_operations as operations
from dgcytof.stages.preprocess.barcodes import fit_barcode_model
from dgcytof.stages.preprocess.drift import Normalisation
from dgcytof.stages.preprocess.spillover import compress_matrix

_TIME, _DNA = 0, 1
_BEADS, _BARCODES, _MARKERS = (np.arange(*span, dtype=np.int32) for span in ((2, 5), (5, 9), (9, 12)))
_CODES = np.array([np.isin(range(len(_BARCODES)), pair) for pair in combinations(range(len(_BARCODES)), 2)])
_FITTED_EVENTS = 3000
_COMPENSATION_SCALE = 1000
"""In counts. The solver stops within a fraction of a count, so smaller values are compared absolutely."""


def check_preprocessing(backend: Backend) -> str:
    actual, expected = map(_run_steps, (backend, CpuBackend()))
    for name, values in expected.items():
        require_mostly_close(name, actual[name].ravel(), values.ravel())
    return "beads, barcodes and compensated counts agree"


def _simulate_events() -> np.ndarray:
    """Return barcoded cells, with beads in every 7th row, doublets in every 5th, and one missing value."""
    rng = np.random.default_rng(0)
    events = rng.exponential(2, (_FITTED_EVENTS, _MARKERS[-1] + 1))
    positives = _CODES[rng.integers(len(_CODES), size=len(events))]
    events[:, _BARCODES] += positives * rng.lognormal(6, 0.4, positives.shape)
    events[:, [_DNA, *_MARKERS]] *= 100
    events[::5] += np.roll(events, 1, axis=0)[::5]
    events[::7] = rng.exponential(0.5, events[::7].shape)
    events[::7, _BEADS] += 2000
    events[:, _TIME], events[3, _MARKERS[0]] = np.arange(len(events)), np.nan
    return events.astype(np.float32)


def _run_steps(backend: Backend) -> dict[str, np.ndarray]:
    """Return each step's output on the host, by name."""
    simulated, count = _simulate_events(), check_inputs.CELL_COUNT
    is_mass, bounds = np.arange(simulated.shape[1]) != _TIME, np.full(len(_BEADS), 500, np.float32)
    gate = BeadGate(_BEADS, bounds, bounds, _DNA, np.float32(20))
    fitted_signals = np.ascontiguousarray(np.arcsinh(simulated[:, _BARCODES] / 5).T)
    spillover = np.eye(len(_MARKERS)) + 0.04 * np.eye(len(_MARKERS), k=1)
    channels = operations.upload_fields(backend, BeadChannels(_BEADS, _MARKERS, _DNA))
    drift = Normalisation(False, np.array([0.0, count]), np.array([0.9, 1.2]), gate)
    normalisation = operations.upload_fields(backend, drift)
    model = operations.upload_fields(
        backend, fit_barcode_model(fitted_signals, _CODES, np.full(len(_CODES), np.nan))
    )
    matrix = operations.upload_fields(backend, compress_matrix(spillover, _MARKERS.tolist()))
    events, rows = backend.upload(simulated[:count]), backend.xp.arange(count)
    factors = operations.compute_factors(backend, normalisation, events, _TIME, rows)
    outcomes = operations.screen_events(backend, events, factors, is_mass, normalisation.gate)
    signals = operations.compute_signals(backend, events, factors, backend.upload(_BARCODES))
    operations.call_barcodes(backend, signals, model, outcomes)
    is_finite = np.isfinite(simulated[:count]).all(axis=1)
    destinations = backend.upload(
        np.where(is_finite, is_finite.sum() - is_finite.cumsum(), -1).astype(np.int32)
    )
    written = operations.scatter_events(backend, events, factors, is_mass, destinations, int(is_finite.sum()))
    operations.compensate_events(backend, written, matrix)
    outputs = {
        "bead shares": operations.compute_bead_shares(backend, events, channels),
        "barcode signals": signals,
        "outcomes": outcomes,
        "compensated counts": written / _COMPENSATION_SCALE,
    }
    return {name: backend.download(values) for name, values in outputs.items()}
