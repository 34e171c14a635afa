"""Reads barcodes without a key: to check a key against a pool, and to notice a pool that was not split."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dgcytof.core.samples import Channel

_PALLADIUM_MASSES = (102, 104, 105, 106, 108, 110)
_LIVE_BARCODE_MARKER = re.compile(r"(CD45|B2M|CD298)([-_ .]\w*)?", re.IGNORECASE)
_MIN_CHANNEL_COUNT = 3
_MAX_CHANNEL_COUNT = 62
_MAX_EVENT_COUNT = 500
_MIN_EVENT_COUNT = 100
_MIN_GAP = math.log(3)
_MIN_GAP_RATIO = 1.5
_MIN_POSITIVE_SIGNAL = math.asinh(15 / 5)
_MIN_OTHER_BARCODE_SHARE = 0.2


def find_clear_patterns(signals: np.ndarray) -> np.ndarray:
    """Return a bit mask of positive channels for each event whose channels form two distinct groups.

    `signals` is events x channels, in arcsinh(counts / 5).
    """
    ordered = np.sort(signals, axis=1)
    gaps, rows = np.diff(ordered, axis=1), np.arange(len(signals))
    splits = gaps.argmax(axis=1)
    largest, lowest_positive = gaps[rows, splits], ordered[rows, splits + 1]
    gaps[rows, splits] = 0
    is_clear = (largest > np.maximum(_MIN_GAP, _MIN_GAP_RATIO * gaps.max(axis=1))) & (
        lowest_positive > _MIN_POSITIVE_SIGNAL
    )
    return (signals >= lowest_positive[:, None])[is_clear] @ (1 << np.arange(signals.shape[1]))


@lru_cache(maxsize=16)
def select_barcode_columns(channels: tuple[Channel, ...]) -> tuple[int, ...]:
    """Return the channels named as barcodes, unlabelled palladium, and any set of live-cell barcodes."""
    live = [
        column
        for column, channel in enumerate(channels)
        if channel.mass and _LIVE_BARCODE_MARKER.fullmatch(channel.marker)
    ]
    columns = tuple(
        column
        for column, channel in enumerate(channels)
        if channel.role == "barcode"
        or (channel.role == "empty" and channel.mass in _PALLADIUM_MASSES)
        or (column in live and len(live) >= _MIN_CHANNEL_COUNT)
    )
    return columns if _MIN_CHANNEL_COUNT <= len(columns) <= _MAX_CHANNEL_COUNT else ()


def is_still_barcoded(counts: Sequence[np.ndarray]) -> bool:
    """Return whether events carry several barcodes. `counts` has an array for each barcode channel.

    A debarcoded sample has one pattern. Its doublets and dim cells only add or lose channels, whereas
    another sample's barcode does both.
    """
    if not counts or len(counts[0]) < _MIN_EVENT_COUNT:
        return False
    step = -(-len(counts[0]) // _MAX_EVENT_COUNT)
    signals = np.arcsinh(np.stack([channel[::step] for channel in counts], axis=1) / 5)
    patterns, sizes = np.unique(find_clear_patterns(signals), return_counts=True)
    if not len(patterns):
        return False
    commonest = patterns[sizes.argmax()]
    is_other = ((patterns & ~commonest) != 0) & ((commonest & ~patterns) != 0)
    return bool(sizes[is_other].sum() > _MIN_OTHER_BARCODE_SHARE * len(signals))
