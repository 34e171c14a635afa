"""The last pass over the events: each sample's FCS file, and each input's table of events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends import Backend, select_backend
from dgcytof.execution.map_reduce import map_items, map_reduce
from dgcytof.execution.partitions import Partition, split_sample_rows
from dgcytof.execution.run_context import RunContext
from dgcytof.export.fcs import FcsFile, compute_finite_maxima
from dgcytof.export.fcs_keywords import derive_keywords, update_keywords
from dgcytof.io.cells_file import encode_names, to_arrow, to_arrow_strings, write_parquet
from dgcytof.kernels.preprocessing import REASONS, SparseSpillover
from dgcytof.stages.preprocess.event_operations import compensate_events, scatter_events, upload_fields
from dgcytof.workflows.preprocess.assignment import Assigner
from dgcytof.workflows.preprocess.raw_files import RawFile
from dgcytof.workflows.preprocess.scanning import TimeRange

# These identify the input. The time of writing is dropped too, so that equal runs write equal bytes.
_DROPPED_KEYWORDS = ("GUID", "FILENAME", "$LAST_MODIFIED")
_TABLE_ROWS_PER_EVENT = 8
"""This many rows of a table take as long to write as one event of an FCS file."""


class OutputSample(NamedTuple):
    """`file_index` is the input whose channels and keywords the sample takes."""

    name: str
    path: Path
    file_index: int
    event_count: int


class _EventTable(NamedTuple):
    """The task of writing one input's table. It is serial, so it runs beside the FCS files' partitions."""

    file_index: int
    path: Path
    event_count: int


@dataclass(frozen=True)
class _EventWriter:
    """`first_rows` gives, by partition and barcode, the row of the sample's file where its events begin."""

    assigner: Assigner
    samples: Sequence[OutputSample]
    outputs: Mapping[int, FcsFile]
    first_rows: Mapping[Partition, np.ndarray]
    time_offsets: Mapping[int, float]
    matrices: Sequence[SparseSpillover] | None

    def write_items(self, items: Sequence[Partition | _EventTable]) -> dict[int, np.ndarray]:
        """Return the channels' maxima by `OutputSample.file_index`, so a pool's samples share ranges."""
        backend, maxima = select_backend(self.assigner.device), dict[int, np.ndarray]()
        for item in items:
            if isinstance(item, _EventTable):
                _write_event_table(self.assigner, self.samples, item)
            else:
                self._write_partition(item, backend, maxima)
        return maxima

    def _write_partition(self, partition: Partition, backend: Backend, maxima: dict[int, np.ndarray]) -> None:
        index, assigner = partition.sample_index, self.assigner
        file, assignments = assigner.files[index], assigner.load_assignments(partition)
        next_rows = self.first_rows[partition].tolist()
        matrix = upload_fields(backend, self.matrices[index]) if self.matrices else None
        for start, events in file.iter_chunks(partition, backend, assigner.chunk_size):
            span = slice(start - partition.start, start - partition.start + len(events))
            # A radix sort takes a pass for each byte.
            outcomes = assignments.outcomes[span].astype(np.min_scalar_type(-1 - len(next_rows)))
            order = np.argsort(outcomes, kind="stable")
            edges = outcomes.searchsorted(np.arange(len(next_rows) + 1, dtype=outcomes.dtype), sorter=order)
            if edges[0] == len(order):
                continue
            kept_count, destinations = len(order) - int(edges[0]), np.empty(len(order), np.int32)
            destinations[order] = np.arange(-edges[0], kept_count, dtype=np.int32)
            factors = backend.upload(assignments.factors[span])
            kept = scatter_events(
                backend, events, factors, file.is_mass, backend.upload(destinations), kept_count
            )
            if matrix:
                compensate_events(backend, kept, matrix)
            if self.time_offsets.get(index):
                kept[:, file.time_column] += np.float32(self.time_offsets[index])
            kept = backend.download(kept)
            _merge_maxima(maxima, {0 if assigner.model else index: compute_finite_maxima(kept)})
            for barcode, (first, stop) in enumerate(pairwise((edges - edges[0]).tolist())):
                if first < stop:
                    sample_index = barcode if assigner.model else index
                    self.outputs[sample_index].write_events(next_rows[barcode], kept[first:stop])
                    next_rows[barcode] += stop - first


def write_samples(
    context: RunContext,
    assigner: Assigner,
    samples: Sequence[OutputSample],
    kept_counts: Mapping[Partition, np.ndarray],
    matrices: Sequence[SparseSpillover] | None,
    keywords: Mapping[str, str],
    table_paths: Sequence[Path],
) -> None:
    """Write each input's table of events, and an FCS file for each sample that has events.

    `keywords` are added to those of the sample's input.
    """
    files, is_pool = assigner.files, assigner.model is not None
    order, time_offsets = list(range(len(files))), dict[int, float]()
    if is_pool:
        order, time_offsets = _join_time_ranges(assigner.normalisation.time_ranges)
    first_rows, next_rows = {}, np.zeros(assigner.barcode_count, np.int64)
    for index in order:
        next_rows = next_rows * is_pool
        for partition in split_sample_rows(index, files[index].sample):
            first_rows[partition], next_rows = next_rows, next_rows + kept_counts[partition]

    tasks = {str(index): Partition(index, 0, 0) for index, sample in enumerate(samples) if sample.event_count}
    created = map_items(context, "create", tasks, _create_output, (files, samples, keywords, bool(matrices)))
    outputs = {int(index): output for index, output in created.items()}
    writer = _EventWriter(assigner, samples, outputs, first_rows, time_offsets, matrices)
    items: list[Partition | _EventTable] = [
        _EventTable(index, path, files[index].event_count // _TABLE_ROWS_PER_EVENT)
        for index, path in enumerate(table_paths)
    ]
    maxima: dict[int, np.ndarray] = {}
    map_reduce(
        context,
        "write",
        [*items, *first_rows],
        _EventWriter.write_items,
        [writer],
        _merge_maxima,
        maxima,
        True,
    )
    map_items(context, "finish", tasks, _finish_output, (writer, maxima))


def _merge_maxima(total: dict[int, np.ndarray], other: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    total.update({index: np.maximum(total.get(index, maxima), maxima) for index, maxima in other.items()})
    return total


def _join_time_ranges(time_ranges: Sequence[TimeRange | None]) -> tuple[list[int], dict[int, float]]:
    """Return the order of a pool's pieces, and what to add to the times of those that restart the clock."""
    timed = {index: item for index, item in enumerate(time_ranges) if item}
    untimed = [index for index in range(len(time_ranges)) if index not in timed]
    by_time = sorted(timed, key=lambda index: timed[index].minimum)
    if all(timed[earlier].maximum <= timed[later].minimum for earlier, later in pairwise(by_time)):
        return by_time + untimed, {}
    offsets: dict[int, float] = {}
    # Shuffled pieces overlap in time without any restart.
    if not any(item.descent_count for item in timed.values()):
        end = -np.inf
        for index, item in timed.items():
            offsets[index] = end if item.minimum < end else 0
            end = item.maximum + offsets[index]
    return [*timed, *untimed], offsets


def _create_output(
    files: Sequence[RawFile],
    samples: Sequence[OutputSample],
    keywords: Mapping[str, str],
    is_compensated: bool,
    task: Partition,
) -> FcsFile:
    sample = samples[task.sample_index]
    file = files[sample.file_index]
    header = file.read_header()
    pairs = [
        pair for pair in derive_keywords(header.pairs).items() if pair[0].upper() not in _DROPPED_KEYWORDS
    ]
    # A factor for all mass channels commutes with a matrix that has yet to be applied.
    pending = {"$SPILLOVER": header.spillover} if header.spillover and not is_compensated else {}
    text = update_keywords(pairs, {"$FIL": sample.path.name, **pending, **keywords})
    names, labels = [channel.name for channel in file.channels], [channel.label for channel in file.channels]
    return FcsFile.create(sample.path, names, labels, text)


def _finish_output(writer: _EventWriter, maxima: Mapping[int, np.ndarray], task: Partition) -> None:
    sample = writer.samples[task.sample_index]
    writer.outputs[task.sample_index].finish(sample.event_count, maxima[sample.file_index])


def _write_event_table(assigner: Assigner, samples: Sequence[OutputSample], table: _EventTable) -> None:
    index = table.file_index
    names = to_arrow_strings([sample.name for sample in (samples if assigner.model else [samples[index]])])
    reasons = to_arrow_strings(REASONS)

    def encode_partition(partition: Partition) -> dict[str, Any]:
        outcomes, factors, separations = assigner.load_assignments(partition)
        return {
            "sample": encode_names(np.maximum(outcomes, -1), names),
            "reason": encode_names(np.maximum(-1 - outcomes, -1), reasons),
            "factor": to_arrow(factors, np.isfinite(factors)),
            "separation": to_arrow(separations, np.isfinite(separations)),
        }

    write_parquet(table.path, map(encode_partition, split_sample_rows(index, assigner.files[index].sample)))
