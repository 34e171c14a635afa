"""Finds the samples in an FCS file that a program concatenated, and reads each alone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgcytof.core.samples import Block, BlockReader, Channel, Source
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.metadata.channel_names import is_measured_channel, normalize_name
from dgcytof.io.metadata.vocabulary import MIN_MEAN_SAMPLE_ROWS, SAMPLE_COLUMN
from dgcytof.io.text_rows import format_cell

# Gate exports are concatenated too, with a channel that codes the population.
_POPULATION_CHANNEL = re.compile(r"label|population|gate|class|type|cluster|som|pheno|leiden|louvain|subset")
_PROBE_EVENTS = 32
_CHUNK_VALUES = 1 << 20
_MAX_INTERLEAVED_ID = 1000

Rows = range | np.ndarray


class SampleChannels(NamedTuple):
    """The channels of a panel that may identify samples: `named` say so by their names, `unnamed` do not."""

    named: list[int]
    unnamed: list[int]
    time: int | None


class Concatenation(NamedTuple):
    """`rows` maps each id in `channel` to its events. It is empty if the ids vary but form no samples."""

    channel: Channel
    rows: dict[str, Rows]


def find_sample_channels(channels: Sequence[Channel]) -> SampleChannels:
    time = next((column for column, channel in enumerate(channels) if channel.role == "time"), None)
    found = SampleChannels([], [], time)
    for column, channel in enumerate(channels):
        if channel.role != "other" or is_measured_channel(channel):
            continue
        keys = normalize_name(channel.name), normalize_name(channel.label)
        if any(map(SAMPLE_COLUMN.fullmatch, keys)):
            found.named.append(column)
        elif time is not None and not any(map(_POPULATION_CHANNEL.search, keys)):
            found.unnamed.append(column)
    return found


def find_concatenation(source: FcsSource, candidates: SampleChannels) -> Concatenation | None:
    """Return the finest division of `source` into samples, or None. Only a divided file is read whole."""
    if source.events < 2 * MIN_MEAN_SAMPLE_ROWS or not (candidates.named or candidates.unnamed):
        return None
    source, found = source.as_stored(), []
    head, tail = (source.read_stored(row, row + _PROBE_EVENTS) for row in (0, source.events - _PROBE_EVENTS))
    for column in candidates.named:
        if len({*head[:, column].tolist(), *tail[:, column].tolist()}) > 1:
            found.append(Concatenation(source.channels[column], _split_by_id(_read_channel(source, column))))
    if candidates.time is not None and not found:
        for column in candidates.unnamed:
            if not head[0, column] == head[1, column] != tail[-2, column] == tail[-1, column]:
                continue
            rows = _split_runs(_read_channel(source, column))
            # Such a channel is a sample's only if the acquisition time restarts wherever it changes.
            starts = np.array([run.start for run in rows.values()][1:], np.int64)
            before, after = (source.take(starts - shift, [candidates.time]) for shift in (1, 0))
            if rows and (after < before).all():
                found.append(Concatenation(source.channels[column], {**rows}))
    return max(found, key=lambda concatenation: len(concatenation.rows), default=None)


def _read_channel(source: FcsSource, column: int) -> np.ndarray:
    values, step = np.empty(source.events), _CHUNK_VALUES // len(source.channels)
    for start in range(0, source.events, step):
        values[start : start + step] = source.read_stored(start, start + step)[:, column]
    return values


def _split_by_id(ids: np.ndarray) -> dict[str, Rows]:
    if not np.isfinite(ids).all():
        return {}
    return {**(_split_runs(ids) or _split_interleaved(ids) or _split_jittered(ids))}


def _split_runs(ids: np.ndarray) -> dict[str, range]:
    """Return the rows of each id, if they are consecutive."""
    edges = np.r_[0, np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids)]
    if (len(edges) - 1) * MIN_MEAN_SAMPLE_ROWS > len(ids):
        return {}
    runs = {format_cell(float(ids[start])): range(start, stop) for start, stop in pairwise(edges.tolist())}
    return runs if len(runs) == len(edges) - 1 else {}


def _split_interleaved(ids: np.ndarray) -> dict[str, np.ndarray]:
    """Return the rows of each id in a file that was shuffled or sorted after concatenation."""
    if (ids % 1).any() or np.abs(ids).max() > _MAX_INTERLEAVED_ID:
        return {}
    distinct_ids, counts = np.unique(ids, return_counts=True)
    if len(distinct_ids) * MIN_MEAN_SAMPLE_ROWS > len(ids):
        return {}
    groups = np.split(np.argsort(ids, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(map(format_cell, distinct_ids.tolist()), groups, strict=True))


def _split_jittered(ids: np.ndarray) -> dict[str, range]:
    """Number the runs of ascending ids to which noise was added, as FlowJo does for display."""
    gaps = np.minimum.accumulate(ids[::-1])[-2::-1] - np.maximum.accumulate(ids)[:-1]
    starts = np.flatnonzero(gaps > np.median(np.abs(np.diff(ids)))) + 1
    # By chance, the first or last few events of a run may lie apart from all its others.
    starts = starts[(starts >= MIN_MEAN_SAMPLE_ROWS) & (starts <= len(ids) - MIN_MEAN_SAMPLE_ROWS)]
    edges = np.r_[0, starts, len(ids)]
    if not len(starts) or np.diff(edges).min() < MIN_MEAN_SAMPLE_ROWS:
        return {}
    return {str(number): range(*span) for number, span in enumerate(pairwise(edges.tolist()), 1)}


def select_rows(source: Source, rows: Rows) -> Source:
    """Return a source of `rows` alone. Consecutive events of an FCS file remain an `FcsSource`."""
    if isinstance(rows, range) and isinstance(source, FcsSource) and (size := source.layout.record_size):
        start, stop = (source.layout.start + row * size for row in (rows.start, rows.stop))
        return source._replace(layout=source.layout._replace(start=start, stop=stop, events=len(rows)))
    return SubsetSource(source, np.asarray(rows))


@dataclass(frozen=True)
class SubsetSource:
    """The ascending `rows` of `source`."""

    source: Source
    rows: np.ndarray

    @property
    def path(self) -> Path | None:
        return self.source.path

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self.source.channels

    @property
    def events(self) -> int:
        return len(self.rows)

    @property
    def block_edges(self) -> None:
        return None

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        return Block(device.upload(self.source.take(self.rows[start:stop], columns)), np.arange(len(columns)))

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        return self.source.take(self.rows[rows], columns)

    def table_rows(self) -> np.ndarray:
        return self.rows

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}-{self.rows[0]}-{self.events}"
