"""Splits a table into samples with random access, copying rows to a staging directory where necessary."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgcytof.core.errors import InputError, OutputError
from dgcytof.core.samples import Block, BlockReader, Channel, Source
from dgcytof.io.file_access import (
    bind_reader,
    get_file_signature,
    open_input_file,
    take_records,
)
from dgcytof.io.tables.memory import ArraySource
from dgcytof.io.tables.parquet import ParquetTable
from dgcytof.io.tables.table import CategoricalColumn, Table
from dgcytof.io.tables.typed import DeviceTable

MAX_SAMPLES = 20_000
_BUFFER_BYTES = 32 << 20


@dataclass(frozen=True)
class StagedSource:
    """A sample's rows, copied to `staged_path` as float32.

    `rows` are their indices in the table: None for all, a range, or a file of int64. For an in-memory table
    they are an array, because it receives its labels after the staging directory is deleted.
    """

    path: Path | None
    channels: tuple[Channel, ...]
    events: int
    staged_path: Path
    rows: range | np.ndarray | Path | None
    content_id: str

    @property
    def block_edges(self) -> None:
        return None

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        shape = min(stop, self.events) - start, len(self.channels)
        with open_input_file(self.staged_path) as file:
            values = device.read_array(bind_reader(file, 4 * start * shape[1]), shape, np.dtype(np.float32))
        return Block(values, np.array(columns, np.intp))

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        with open_input_file(self.staged_path) as file:
            return take_records(file, 0, rows, 4 * len(self.channels)).view(np.float32).take(columns, axis=1)

    def table_rows(self) -> np.ndarray | None:
        if isinstance(self.rows, range):
            return np.arange(self.rows.start, self.rows.stop)
        return np.fromfile(self.rows, np.int64) if isinstance(self.rows, Path) else self.rows

    def fingerprint(self) -> str:
        return self.content_id


@dataclass
class TableSample:
    """The rows with one value in the column `sample`; `name` is empty for rows without a value.

    `value_buffer` and `row_buffer` batch the rows, so that interleaved samples do not cause small writes.
    """

    name: str
    index: int = 0
    first_row: int = 0
    last_row: int = 0
    row_count: int = 0
    checksum: int = 0
    batches: set[str] = field(default_factory=set)
    value_buffer: list[np.ndarray] = field(default_factory=list)
    row_buffer: list[np.ndarray] = field(default_factory=list)
    source: Source = field(init=False)


def split_samples(
    table: Table, channels: tuple[Channel, ...], used_columns: Collection[int], directory: Path
) -> list[TableSample]:
    """Return the samples of `table` in order of appearance. Copies, if needed, are written to `directory`."""
    samples: dict[str, TableSample] = {}
    if isinstance(table, DeviceTable):
        for sample, rows, _ in _iterate_sample_rows(table, samples):
            sample.row_buffer.append(rows)
        values = table.on_device()
        for sample in samples.values():
            own_rows = np.concatenate(sample.row_buffer) if len(samples) > 1 else None
            sample.source = ArraySource(values if own_rows is None else values[own_rows], channels, own_rows)
        return list(samples.values())
    source = table.create_source(channels, used_columns) if isinstance(table, ParquetTable) else None
    if source and all(len(samples) == 1 for _ in _iterate_sample_rows(table, samples)):
        (sample,) = samples.values()
        sample.source = source
        return [sample]
    try:
        return _stage_samples(table, channels, used_columns, directory)
    except OSError as error:
        raise OutputError(
            f"{directory.parent}: cannot hold a working copy of {table.origin} ({error.strerror}). "
            "Free some space, or write the results elsewhere."
        ) from error


def _iterate_sample_rows(
    table: Table,
    samples: dict[str, TableSample],
    columns: Sequence[int] = (),
    strict_columns: Collection[int] = (),
) -> Iterator[tuple[TableSample, np.ndarray, np.ndarray]]:
    """Yield each sample of each chunk, its row indices in `table` and its `columns`. Fills `samples`."""
    sample_position, batch_position = table.sample_position, table.find_column("batch")
    text_positions = [position for position in (sample_position, batch_position) if position is not None]
    offset = 0
    for chunk in (
        table.read_chunks(columns, text_positions, strict_columns) if columns or text_positions else ()
    ):
        values = np.ascontiguousarray(chunk.values)
        names = CategoricalColumn.fill("", len(values)) if sample_position is None else chunk.text[0]
        order = np.argsort(names.codes, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(names.codes[order])) + 1) if len(order) else []
        for rows in sorted(groups, key=lambda rows: rows[0]):
            name = names.categories[names.codes[rows[0]]]
            sample = samples.setdefault(name, TableSample(name, len(samples), offset + int(rows[0])))
            if len(samples) > MAX_SAMPLES:
                raise InputError(
                    f"{table.origin}: its sample column has over {MAX_SAMPLES:,} values, which is the limit. "
                    "If it names cells and not samples, rename it."
                )
            sample.row_count, sample.last_row = sample.row_count + len(rows), offset + int(rows[-1])
            if batch_position is not None:
                batches = chunk.text[-1]
                sample.batches.update(batches.categories[code] for code in np.unique(batches.codes[rows]))
            yield sample, rows + offset, values if len(groups) == 1 else values[rows]
        offset += len(values)
    if not samples:
        samples[""] = TableSample("")


def _stage_samples(
    table: Table, channels: tuple[Channel, ...], used_columns: Collection[int], directory: Path
) -> list[TableSample]:
    def flush_buffers(sample: TableSample) -> None:
        mode = "ab" if sample.index in started_indices else "wb"
        started_indices.add(sample.index)
        for suffix, buffer in ("values", sample.value_buffer), ("rows", sample.row_buffer):
            with open(directory / f"{sample.index}.{suffix}", mode) as file:
                file.writelines(array.data for array in buffer)
            buffer.clear()

    directory.mkdir(parents=True, exist_ok=True)
    started_indices: set[int] = set()
    file_version = str(get_file_signature(table.path)) if table.path else ""
    has_sample_column, buffered_bytes = table.sample_position is not None, 0
    samples: dict[str, TableSample] = {}
    for sample, rows, values in _iterate_sample_rows(table, samples, range(len(channels)), used_columns):
        sample.value_buffer.append(values)
        sample.row_buffer += [rows] if has_sample_column else []
        sample.checksum = 0 if file_version else zlib.crc32(values.data, sample.checksum)
        buffered_bytes += values.nbytes
        if buffered_bytes > _BUFFER_BYTES or len(samples) == 1:
            buffered_bytes = 0
            for buffered in filter(lambda other: other.value_buffer, samples.values()):
                flush_buffers(buffered)
    for sample in samples.values():
        flush_buffers(sample)
        path = directory / f"{sample.index}.values"
        table_rows: range | np.ndarray | Path | None = range(sample.first_row, sample.last_row + 1)
        if len(samples) == 1:
            table_rows = None
        elif sample.last_row - sample.first_row >= sample.row_count:
            table_rows = (
                path.with_suffix(".rows") if table.path else np.fromfile(path.with_suffix(".rows"), np.int64)
            )
        content_id = f"{file_version or sample.checksum}-{sample.first_row}-{sample.row_count}"
        sample.source = StagedSource(table.path, channels, sample.row_count, path, table_rows, content_id)
    return list(samples.values())
