"""A sample's markers as measured: each one's histogram, and its shift from the reference."""

from __future__ import annotations

import base64
import math
from typing import NamedTuple

import numpy as np

BIN_COUNT = 40
_MAX_HISTOGRAM_CELLS = 1000
_MIN_RANGE = 3.0


class Bins(NamedTuple):
    """Marker `m` has BIN_COUNT bins of `width[m]` from `start[m]`. The outer two take all values beyond."""

    start: np.ndarray
    width: np.ndarray


def choose_bins(lowest: np.ndarray, highest: np.ndarray) -> Bins:
    """Cover the reference's range and a margin above it, with 0 (a spike in ion counts) at a bin's centre."""
    width = 1.15 * np.maximum(highest - lowest, _MIN_RANGE) / (BIN_COUNT - 2)
    start = (np.floor(lowest / width) - 0.5) * width
    return Bins(start.astype(np.float32), width.astype(np.float32))


def compute_histograms(values: np.ndarray, bins: Bins, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the counts (markers x BIN_COUNT) of finite `values` (cells x markers)."""
    marker_count = values.shape[1]
    positions = np.subtract(values.T, bins.start[:, None], order="C")
    positions /= bins.width[:, None]
    np.clip(positions, 0, BIN_COUNT - 0.5, out=positions)
    positions += BIN_COUNT * np.arange(marker_count, dtype=np.float32)[:, None]
    repeated_weights = None if weights is None else np.tile(weights, marker_count)
    counts = np.bincount(positions.astype(np.intp).ravel(), repeated_weights, marker_count * BIN_COUNT)
    return counts.reshape(marker_count, BIN_COUNT)


def encode_marker_profile(values: np.ndarray, bins: Bins, shifts: np.ndarray) -> str:
    """Return each marker's shift and the histogram of its `values` as base64 text, for a JSON checkpoint."""
    histograms = compute_histograms(values[:: math.ceil(len(values) / _MAX_HISTOGRAM_CELLS)], bins)
    return base64.b64encode(shifts.astype("<f4").tobytes() + histograms.astype("<u2").tobytes()).decode()


def decode_marker_profile(profile: str, marker_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the shifts and the histograms (markers x BIN_COUNT) that `encode_marker_profile` encoded."""
    data = base64.b64decode(profile)
    histograms = np.frombuffer(data, "<u2", offset=4 * marker_count).reshape(marker_count, BIN_COUNT)
    return np.frombuffer(data, "<f4", marker_count), histograms
