"""The second pass over the events: each one's factor, and its sample or the reason that it is removed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends import Backend, select_backend
from dgcytof.core.cells import Array
from dgcytof.execution.partitions import Partition
from dgcytof.kernels.preprocessing import REASONS, BarcodeModel
from dgcytof.stages.preprocess.event_operations import (
    call_barcodes,
    compute_factors,
    compute_signals,
    screen_events,
    upload_fields,
)
from dgcytof.stages.preprocess.event_rate import count_rate_bins
from dgcytof.workflows.preprocess.normalisation import CohortNormalisation
from dgcytof.workflows.preprocess.raw_files import RawFile
from dgcytof.workflows.preprocess.scanning import load_arrays, save_arrays

SEPARATION_BIN_COUNT = 50


class Assignments(NamedTuple):
    """Per event. An outcome is as in `REASONS`, and 0 if kept without a key. A missing separation is NaN."""

    outcomes: np.ndarray
    factors: np.ndarray
    separations: np.ndarray


class EventCounts(NamedTuple):
    """`kept` is by partition and barcode, `removed` by file and reason, and `rates` by file and time bin.

    `separations` counts the pool's events by preliminary barcode and by separation from 0 to 1.
    """

    kept: dict[Partition, np.ndarray]
    removed: dict[int, np.ndarray]
    rates: dict[int, np.ndarray]
    separations: np.ndarray


def add_counts(total: EventCounts, other: EventCounts) -> EventCounts:
    total.kept.update(other.kept)
    for sums, terms in ((total.removed, other.removed), (total.rates, other.rates)):
        sums.update({index: sums.get(index, 0) + counts for index, counts in terms.items()})
    return total._replace(separations=total.separations + other.separations)


@dataclass(frozen=True)
class Assigner:
    """Assignments go to `directory`, from where the last pass reads them."""

    files: Sequence[RawFile]
    normalisation: CohortNormalisation
    barcode_masses: Sequence[int]
    model: BarcodeModel | None
    directory: Path
    device: str
    chunk_size: int | None

    @property
    def barcode_count(self) -> int:
        return len(self.model.cutoffs) if self.model else 1

    def create_counts(self) -> EventCounts:
        return EventCounts({}, {}, {}, np.zeros((self.barcode_count, SEPARATION_BIN_COUNT), np.int64))

    def assign_partitions(self, partitions: Sequence[Partition]) -> EventCounts:
        backend, total = select_backend(self.device), self.create_counts()
        model = upload_fields(backend, self.model) if self.model else None
        for partition in partitions:
            total = add_counts(total, self._assign_partition(partition, model, backend))
        return total

    def load_assignments(self, partition: Partition) -> Assignments:
        return Assignments(*load_arrays(self._get_path(partition)))

    def _get_path(self, partition: Partition) -> Path:
        return self.directory / f"assignments-{partition.sample_index}-{partition.start}"

    def _assign_partition(
        self, partition: Partition, model: BarcodeModel | None, backend: Backend
    ) -> EventCounts:
        index, xp, counts = partition.sample_index, backend.xp, self.create_counts()
        file, time_range = self.files[index], self.normalisation.time_ranges[index]
        normalisation = upload_fields(backend, self.normalisation.files[index])
        columns = backend.upload(
            np.array([file.mass_columns[mass] for mass in self.barcode_masses], np.int32)
        )
        if time_range and (
            time_range.has_restarts(file.event_count) or time_range.minimum == time_range.maximum
        ):
            time_range = None
        outcome_counts = xp.zeros(len(REASONS) + self.barcode_count, np.int64)
        rate_counts = xp.zeros(count_rate_bins(file.event_count), np.int64)
        separation_counts = xp.zeros(counts.separations.size + SEPARATION_BIN_COUNT, np.int64)
        dtypes = np.int16, np.float32, np.float32
        result = Assignments(*(np.empty(partition.event_count, dtype) for dtype in dtypes))

        for start, events in file.iter_chunks(partition, backend, self.chunk_size):
            rows = xp.arange(start, start + len(events))
            factors = compute_factors(backend, normalisation, events, file.time_column, rows)
            outcomes = screen_events(backend, events, factors, file.is_mass, normalisation.gate)
            span = slice(start - partition.start, start - partition.start + len(events))
            if model:
                calls = call_barcodes(
                    backend, compute_signals(backend, events, factors, columns), model, outcomes
                )
                bins = _find_bins(calls.separations, 0, 1, SEPARATION_BIN_COUNT, xp)
                bins += (calls.codes + 1) * SEPARATION_BIN_COUNT
                separation_counts += xp.bincount(bins, minlength=len(separation_counts))
                result.separations[span] = backend.download(
                    xp.where(calls.codes < 0, np.nan, calls.separations)
                )
            else:
                result.separations[span] = np.nan
            if time_range:
                bins = _find_bins(events[:, file.time_column], *time_range[:2], len(rate_counts), xp)
                rate_counts += xp.bincount(bins, minlength=len(rate_counts))
            outcome_counts += xp.bincount(outcomes + len(REASONS), minlength=len(outcome_counts))
            result.outcomes[span], result.factors[span] = (
                backend.download(outcomes),
                backend.download(factors),
            )

        save_arrays(self._get_path(partition), result)
        removed, counts.kept[partition] = np.split(backend.download(outcome_counts), [len(REASONS)])
        counts.removed[index] = removed[::-1]
        if time_range:
            counts.rates[index] = backend.download(rate_counts)
        return counts._replace(
            separations=backend.download(separation_counts).reshape(-1, SEPARATION_BIN_COUNT)[1:]
        )


def _find_bins(values: Array, low: float, high: float, bin_count: int, xp: Any) -> Array:
    """Values beyond `low` and `high` fall in the end bins, and NaN in the first."""
    scaled = (values - np.float32(low)) * np.float32(bin_count / (high - low))
    return xp.fmin(xp.fmax(scaled, np.float32(0)), np.float32(bin_count - 1)).astype(np.int32)
