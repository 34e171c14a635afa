"""Finds clogs and jumps in a file's event rate."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

_MAX_BIN_COUNT = 200
_MIN_EVENTS_PER_BIN = 50
_MAX_RATE_RATIO = 2
_MIN_STANDARD_SCORE = 5


class RateAnomaly(NamedTuple):
    """Bins `start` to `stop` are a `clog` or a `jump`, with `relative_rate` times the typical rate."""

    kind: str
    start: int
    stop: int
    event_count: int
    relative_rate: float


def count_rate_bins(event_count: int) -> int:
    return min(_MAX_BIN_COUNT, max(1, event_count // _MIN_EVENTS_PER_BIN))


def compute_typical_count(counts: np.ndarray) -> float:
    """Return the median over the bins that have events, so that a long pause does not set the level."""
    return float(np.median(counts[counts > 0])) if counts.any() else 1.0


def find_rate_anomalies(counts: np.ndarray) -> list[RateAnomaly]:
    """Return the runs of bins under half or over twice the typical count, beyond Poisson noise."""
    typical = compute_typical_count(counts)
    states = (counts > typical * _MAX_RATE_RATIO).astype(int) - (counts < typical / _MAX_RATE_RATIO)
    edges = np.flatnonzero(np.diff(states, prepend=2, append=2)).tolist()
    anomalies = []
    for start, stop in pairwise(edges):
        total, expected = int(counts[start:stop].sum()), typical * (stop - start)
        if states[start] and abs(total - expected) > _MIN_STANDARD_SCORE * expected**0.5:
            anomalies.append(
                RateAnomaly("jump" if states[start] > 0 else "clog", start, stop, total, total / expected)
            )
    return anomalies
