"""The first pass over the events: each file's time range, and its candidates for beads."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgcytof.backends import Backend, select_backend
from dgcytof.core.cells import Array
from dgcytof.execution.partitions import Partition, split_sample_rows
from dgcytof.stages.preprocess.beads import BeadEvents, locate_bead_channels
from dgcytof.stages.preprocess.event_operations import compute_bead_shares, upload_fields
from dgcytof.workflows.preprocess.raw_files import RawFile

_MAX_CANDIDATES_PER_FILE = 2**18
_MIN_EVENTS_PER_RESTART = 100


class TimeRange(NamedTuple):
    """The extremes of a time channel, its values in the first and last row, and how often it decreases."""

    minimum: float
    maximum: float
    first: float
    last: float
    descent_count: int

    def has_restarts(self, event_count: int) -> bool:
        """Concatenated acquisitions restart the clock a few times. In a shuffled file it falls everywhere."""
        return 0 < self.descent_count <= event_count / _MIN_EVENTS_PER_RESTART


def merge_time_ranges(ranges: Sequence[TimeRange | None]) -> TimeRange | None:
    """Merge the ranges of consecutive rows. None is the range of rows without a finite time."""
    known = [item for item in ranges if item]
    if not known:
        return None
    descent_count = sum(item.descent_count for item in known)
    descent_count += sum(later.first < earlier.last for earlier, later in pairwise(known))
    minimum, maximum = min(item.minimum for item in known), max(item.maximum for item in known)
    return TimeRange(minimum, maximum, known[0].first, known[-1].last, descent_count)


def save_arrays(path: Path, arrays: Sequence[np.ndarray]) -> None:
    """Write to the scratch directory. A repeated task may write the same file, so the write is atomic."""
    temporary = path.with_name(os.urandom(8).hex())
    with temporary.open("wb") as file:
        for array in arrays:
            np.save(file, array)
    temporary.replace(path)


def load_arrays(path: Path) -> list[np.ndarray]:
    with path.open("rb") as file:
        return [np.load(file) for _ in iter(lambda: file.peek(1), b"")]


@dataclass(frozen=True)
class Scanner:
    """Candidates go to `directory`, so that memory does not grow with the cohort."""

    files: Sequence[RawFile]
    bead_sets: Sequence[tuple[int, ...]]
    directory: Path
    device: str
    chunk_size: int | None

    def scan_partitions(self, partitions: Sequence[Partition]) -> dict[Partition, TimeRange | None]:
        backend = select_backend(self.device)
        return {partition: self._scan_partition(partition, backend) for partition in partitions}

    def load_candidates(self, file_index: int) -> list[BeadEvents]:
        """Return a scanned file's candidates for each of `bead_sets`."""
        partitions = split_sample_rows(file_index, self.files[file_index].sample)
        tables = zip(*(load_arrays(self._get_path(partition)) for partition in partitions), strict=True)
        return [BeadEvents._make([*table[:4], table[4:].T]) for table in map(np.hstack, tables)]

    def _get_path(self, partition: Partition) -> Path:
        return self.directory / f"beads-{partition.sample_index}-{partition.start}"

    def _scan_partition(self, partition: Partition, backend: Backend) -> TimeRange | None:
        file, xp = self.files[partition.sample_index], backend.xp
        tables = [[np.empty((4 + len(masses), 0), np.float32)] for masses in self.bead_sets]
        searches = [
            (channels := locate_bead_channels(file.channels, masses), upload_fields(backend, channels), parts)
            for masses, parts in zip(self.bead_sets, tables, strict=True)
            if file.mass_columns.keys() >= set(masses)
        ]
        time_ranges = []
        for start, events in file.iter_chunks(partition, backend, self.chunk_size):
            if file.time_column is not None:
                time_ranges.append(_measure_times(xp.ascontiguousarray(events[:, file.time_column]), backend))
            for channels, on_device, parts in searches:
                shares = compute_bead_shares(backend, events, on_device)
                rows = xp.flatnonzero(shares > 0)
                values = backend.download(events.take(rows, axis=0)).T
                absent = np.zeros(len(rows), np.float32)
                columns = (
                    backend.download(rows) + start,
                    absent if file.time_column is None else values[file.time_column],
                    backend.download(shares.take(rows)),
                    absent if channels.dna_column < 0 else values[channels.dna_column],
                    *values[channels.columns],
                )
                parts.append(np.array(columns, np.float32))
        if self.bead_sets:
            quota = math.ceil(_MAX_CANDIDATES_PER_FILE * partition.event_count / max(file.event_count, 1))
            save_arrays(self._get_path(partition), [_subsample(np.hstack(parts), quota) for parts in tables])
        return merge_time_ranges(time_ranges)


def _subsample(table: np.ndarray, max_count: int) -> np.ndarray:
    table = table[:, np.isfinite(table).all(axis=0)]
    return table[:, :: -(-table.shape[1] // max_count)] if table.shape[1] > max_count else table


def _measure_times(times: Array, backend: Backend) -> TimeRange | None:
    xp = backend.xp
    if not (is_finite := xp.isfinite(times)).all() and not len(times := times[is_finite]):
        return None
    extremes = backend.download(xp.stack([times.min(), times.max(), times[0], times[-1]])).tolist()
    return TimeRange._make([*extremes, int(xp.count_nonzero(times[1:] < times[:-1]))])
