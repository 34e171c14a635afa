"""The subsample of a file's events on which cleaning rules are fitted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.samples import Role, Scale, Source
from dgcytof.stages.sampling import spread_runs

_MAX_ARCSINH_VALUE = 16


class Threshold(NamedTuple):
    """Selects the events whose `channel` is above `value`, or else those where it is below."""

    channel: int
    value: float
    above: bool = True

    def select(self, values: Array) -> Array:
        return values > self.value if self.above else values < self.value


class EventSample:
    """Events from throughout one file. `is_cell` marks those that no rule has removed yet.

    A signal is arcsinh(counts / 5), whatever the model's cofactor. Thresholds are signals, but are compared
    as counts, since arcsinh of whole channels would be most of the cost of a clean file.
    """

    def __init__(self, source: Source, columns: Sequence[int], scale: Scale, cofactor: float) -> None:
        row_count = min(source.events, max(5000, min(source.events // 50, 50_000)))
        self.source, self.channels, self._scale, self._cofactor = source, source.channels, scale, cofactor
        self.rows = spread_runs(source.events, row_count)
        self.is_cell = np.ones(len(self.rows), bool)
        self._stored = dict(zip(columns, source.take(self.rows, columns).T, strict=True))
        self._counts: dict[int, np.ndarray] = {}

    def find_channels(self, role: Role) -> list[int]:
        return [index for index, channel in enumerate(self.channels) if channel.role == role]

    def compute_signal(self, channel: int, selection: np.ndarray | slice) -> np.ndarray:
        return np.arcsinh(self.get_counts(channel)[selection] * np.float32(1 / 5))

    def compute_mean_counts(self, mask: np.ndarray, channels: list[int]) -> np.ndarray:
        """Return each channel's mean over up to 1,000 of the events in `mask`."""
        rows = self.rows[mask]
        values = np.nan_to_num(self.source.take(rows[:: len(rows) // 1000 + 1], channels), posinf=0).clip(0)
        return (np.sinh(values.clip(0, _MAX_ARCSINH_VALUE)) if self._scale == "arcsinh" else values).mean(
            axis=0
        )

    def select(self, thresholds: Sequence[Threshold]) -> np.ndarray:
        """Return the mask of the cells that all `thresholds` select."""
        mask = self.is_cell.copy()
        for channel, signal, above in thresholds:
            mask &= Threshold(channel, 5 * math.sinh(signal), above).select(self.get_counts(channel))
            if not np.count_nonzero(mask):
                break
        return mask

    def remove(self, thresholds: Sequence[Threshold]) -> bool:
        """Clear `is_cell` for the events that `thresholds` select, and return whether there were any."""
        mask = self.select(thresholds)
        self.is_cell &= ~mask
        return bool(np.count_nonzero(mask))

    def convert_to_stored_units(self, threshold: Threshold) -> Threshold:
        counts, is_transformed = 5 * math.sinh(threshold.value), self._is_transformed(threshold.channel)
        return threshold._replace(value=math.asinh(counts / self._cofactor) if is_transformed else counts)

    def get_counts(self, channel: int) -> np.ndarray:
        """A non-finite value becomes 0, and clears `is_cell` when its channel is first used."""
        if channel not in self._counts:
            values = np.ascontiguousarray(self._stored[channel])
            is_finite = np.isfinite(values)
            if np.count_nonzero(is_finite) < len(values):
                self.is_cell &= is_finite
                values = np.where(is_finite, values, np.float32(0))
            if self._is_transformed(channel):
                values = np.sinh(values) * np.float32(self._cofactor)
            self._counts[channel] = values
        return self._counts[channel]

    def _is_transformed(self, channel: int) -> bool:
        """Tables with transformed markers often leave the instrument's channels untransformed."""
        values = self._stored[channel]
        return self._scale == "arcsinh" and not (values[np.isfinite(values)] > _MAX_ARCSINH_VALUE).any()
