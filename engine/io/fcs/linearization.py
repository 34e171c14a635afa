"""Converts an FCS file's stored values to linear, compensated ones: log amplifiers, gain and spillover."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.samples import Channel
from dgcytof.io.fcs.header import Header
from dgcytof.io.fcs.layout import Layout, parse_positive

_COMPENSATED = re.compile(r"(FJ)?Comp[-_ ]|<.*>$", re.IGNORECASE)
_MAX_SPILLOVER_CHANNELS = 1000
_MIN_VOTING_EVENTS = 10
_BASELINE_QUANTILE = 0.4
# Beyond this condition number, compensated float32 values would be mostly rounding error.
_MAX_CONDITION = 1e6


@dataclass(frozen=True)
class Amplifiers:
    """Per channel, a stored `x` is `factor * 10 ** (slope * x)`, or `factor * x` where the slope is 0."""

    slope: np.ndarray
    factor: np.ndarray

    def undo(self, values: Array, xp: Any) -> None:
        log_columns = xp.asarray(np.flatnonzero(self.slope))
        values[:, log_columns] = 10.0 ** (values[:, log_columns] * xp.asarray(self.slope)[log_columns])
        values *= xp.asarray(self.factor)


@dataclass(frozen=True)
class Spillover:
    """The inverse of a spillover matrix, and the channels that it mixes."""

    columns: np.ndarray
    inverse: np.ndarray

    def undo(self, values: Array, xp: Any) -> None:
        # Unlike BLAS, einsum rounds an event the same way whatever the size of its chunk.
        columns = xp.asarray(self.columns)
        mixed = xp.ascontiguousarray(values[:, columns], np.float64)
        values[:, columns] = xp.einsum("ec,cm->em", mixed, xp.asarray(self.inverse))

    def is_applied(self, values: np.ndarray) -> bool | None:
        """Return whether linear `values` (events x channels) are compensated already, or None if unclear."""
        stored = values[:, self.columns].astype(np.float64)
        stored = stored[np.isfinite(stored).all(axis=1)]
        if len(stored) < _MIN_VOTING_EVENTS:
            return None
        # Autofluorescence raises unstained events above zero, and would pass for spill.
        rank = int(_BASELINE_QUANTILE * len(stored))
        verdict = self._count_votes(stored - np.partition(stored, rank, axis=0)[rank])
        # Within one population, the baseline is most of the signal.
        return self._count_votes(stored) if verdict is None else verdict

    def _count_votes(self, stored: np.ndarray) -> bool | None:
        """An event that is unstained in a channel reads the predicted spill if raw, and zero if compensated.

        Each channel votes with its events, weighted by that spill.
        """
        compensated = stored @ self.inverse
        spill = np.abs(stored - compensated)
        totals = spill.sum(axis=0)
        near_zero, near_spill = ((spill * (2 * np.abs(x) < spill)).sum(axis=0) for x in (stored, compensated))
        applied_votes = totals[near_zero > np.maximum(totals / 6, 3 * near_spill)].sum()
        raw_votes = totals[near_spill > np.maximum(totals / 6, 3 * near_zero)].sum()
        margin = max(min(applied_votes, raw_votes), totals.sum() / 10)
        return bool(applied_votes > raw_votes) if abs(applied_votes - raw_votes) > margin else None


def read_amplifiers(header: Header, layout: Layout, channels: tuple[Channel, ...]) -> Amplifiers | None:
    """Return None if the stored values are linear already. Raise ValueError for an invalid keyword."""
    count = len(channels)
    gains = header.get_channel_values("G", count)
    is_float = set(layout.datatypes) <= {"F", "D"}
    if is_float and set(gains) <= {"", "1", "1.0"}:
        return None
    slope, factor = np.zeros(count), np.ones(count)
    decades, ranges = header.get_channel_values("E", count), header.get_channel_values("R", count)
    for index, channel in enumerate(channels):
        # The standard allows log amplification only for integers. On floats, $PnE is stale.
        is_integer = layout.datatypes[index] in "IA"
        decades_text, _, offset_text = decades[index].partition(",")
        if channel.role == "time":
            continue
        if is_integer and (decade_count := parse_positive(decades_text)):
            if not (value_range := parse_positive(ranges[index])):
                raise ValueError(f"log channel {channel.name} has no usable $P{index + 1}R")
            # The standard has readers take an offset of 0 as 1.
            slope[index], factor[index] = decade_count / value_range, parse_positive(offset_text) or 1.0
        elif is_integer or header.version != "3.2":
            factor[index] = 1 / (parse_positive(gains[index]) or 1.0)
    return Amplifiers(slope, factor) if slope.any() or (factor != 1).any() else None


def parse_spillover(text: str) -> tuple[list[str], np.ndarray]:
    """Return the channel names and the matrix in `$SPILLOVER`. Raise ValueError if it is malformed."""
    first, *fields = (field.strip() for field in text.strip(", ").split(","))
    size = int(first) if first.isdecimal() and len(first) < 9 else -1
    if size and (not 0 < size <= _MAX_SPILLOVER_CHANNELS or len(fields) != size + size * size):
        raise ValueError("it is not a list of channels and a square of numbers")
    return fields[:size], np.array(fields[size : size + size * size], np.float64).reshape(size, size)


def read_spillover(text: str, names: tuple[str, ...]) -> Spillover | None:
    """Return None if there is nothing to undo. Raise ValueError for a matrix that cannot be applied."""
    matrix_names, matrix = parse_spillover(text)
    columns = [_find_channel(name, names) for name in matrix_names]
    if None in columns:
        if np.array_equal(matrix, np.eye(len(matrix))) or any(map(_COMPENSATED.match, names)):
            return None
        raise ValueError(
            f"it names {matrix_names[columns.index(None)]!r}, which is not a channel of the file"
        )
    return create_spillover(matrix, columns)


def create_spillover(matrix: np.ndarray, columns: Sequence[int | None]) -> Spillover | None:
    """Return None for an identity `matrix`. Raise ValueError for one that cannot be applied."""
    if np.array_equal(matrix, np.eye(len(matrix))):
        return None
    if len(set(columns)) < len(matrix):
        raise ValueError("it names a channel twice")
    if not np.isfinite(matrix).all() or np.linalg.cond(matrix) > _MAX_CONDITION:
        raise ValueError("it has no inverse")
    is_percent = np.allclose(matrix.diagonal(), 100)
    return Spillover(np.array(columns), np.linalg.inv(matrix / 100 if is_percent else matrix))


def _find_channel(name: str, names: Sequence[str]) -> int | None:
    if names.count(name) == 1:
        return names.index(name)
    # Some instruments list channels by number.
    return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(names) else None
