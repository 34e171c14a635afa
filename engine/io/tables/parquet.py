"""Parquet files, as a table to stream and as a source that the back end decodes."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgcytof.core.arrow_arrays import to_numpy
from dgcytof.core.cells import Array
from dgcytof.core.errors import InputError
from dgcytof.core.samples import Block, BlockReader, Channel
from dgcytof.io.file_access import FileSignature, get_file_signature, open_input_file
from dgcytof.io.tables.table import check_column_count, convert_arrow_chunk, get_chunk_rows
from dgcytof.io.tables.typed import PROBE_ROWS, TypedTable, has_numeric_text, is_numeric_type, is_text_type

# A row group is decoded whole. Files with larger ones are streamed instead.
_MAX_GROUP_VALUES = 1 << 26
_MIN_RUN_ROWS = 1 << 18
_decode_cache = threading.local()


@contextmanager
def _translate_errors(path: Path, expected: FileSignature | None) -> Iterator[None]:
    with open_input_file(path, expected):
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{path}: is not a valid Parquet file ({cause}). Copy or export the file again."
            ) from None


def _read_batches(
    path: Path, expected: FileSignature, names: Sequence[str], rows: int, groups: Any = None
) -> Iterator[Any]:
    with (
        _translate_errors(path, expected),
        pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file,
    ):
        # One row group per call: given several, Arrow retains the memory of all that it has read.
        for group in range(file.num_row_groups) if groups is None else groups:
            yield from file.iter_batches(rows, [group], list(dict.fromkeys(names)), use_threads=False)


def read_parquet_frame(path: Path) -> Any:
    with _translate_errors(path, None), pq.ParquetFile(path) as file:
        return file.read().to_pandas()


class ParquetTable(TypedTable):
    path: Path

    def __init__(self, path: Path) -> None:
        self.signature = get_file_signature(path)
        with _translate_errors(path, self.signature), pq.ParquetFile(path) as file:
            schema, metadata = file.schema_arrow, file.metadata
            self.group_sizes = [
                metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)
            ]
        check_column_count(path, len(schema))
        self.names: list[str] = schema.names
        if len(set(self.names)) < len(self.names):
            raise InputError(f"{path}: has two columns of one name. Rename one.")
        self.is_native = [is_numeric_type(field.type) for field in schema]
        strings = [field.name for field in schema if is_text_type(field.type)]
        head = next(_read_batches(path, self.signature, strings, PROBE_ROWS), None) if strings else None
        numbers = [
            is_native or (head is not None and name in strings and has_numeric_text(head[name].to_pylist()))
            for name, is_native in zip(self.names, self.is_native, strict=True)
        ]
        super().__init__(str(path), path, self.names, numbers, sum(self.group_sizes))

    def read_columns(self, positions: Sequence[int], rows: int) -> Iterator[list[Any]]:
        names = [self.names[position] for position in positions]
        for batch in _read_batches(self.path, self.signature, names, rows):
            yield [batch[name] for name in names]

    def read_frame(self) -> Any:
        return read_parquet_frame(self.path)

    def create_source(
        self, channels: tuple[Channel, ...], used_columns: Collection[int]
    ) -> ParquetSource | None:
        """Return a source that reads in place, or None if a channel is text or a row group is too large."""
        if not all(self.is_native[position] for position in self.numeric_positions):
            return None
        if max(self.group_sizes, default=0) * len(used_columns) > _MAX_GROUP_VALUES:
            return None
        names = tuple(self.names[position] for position in self.numeric_positions)
        starts = np.cumsum([0, *self.group_sizes])
        runs = np.unique(starts[:-1] // _MIN_RUN_ROWS, return_index=True)[1]
        return ParquetSource(
            self.path, self.signature, channels, names, starts, np.append(runs, len(self.group_sizes))
        )


@dataclass(frozen=True)
class ParquetSource:
    """Row group `g` starts at row `starts[g]`. The groups from `runs[r]` to `runs[r + 1]` decode together."""

    path: Path
    signature: FileSignature
    channels: tuple[Channel, ...]
    names: tuple[str, ...]
    starts: np.ndarray
    runs: np.ndarray

    @property
    def events(self) -> int:
        return int(self.starts[-1])

    @property
    def block_edges(self) -> list[int]:
        return np.unique(self.starts[self.runs]).tolist()

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        names = tuple(self.names[column] for column in columns)
        edges, stop = self.starts[self.runs], min(stop, self.events)
        parts = []
        while start < stop:
            run = int(np.searchsorted(edges, start, side="right")) - 1
            first, end = int(edges[run]), int(edges[run + 1])
            parts.append(self._decode_run(run, names, device, keep=stop < end)[start - first : stop - first])
            start = end
        if len(parts) != 1:
            parts = [device.xp.concatenate(parts or [device.xp.empty((0, len(names)), np.float32)])]
        return Block(parts[0], np.arange(len(names)))

    def _decode_run(self, run: int, names: tuple[str, ...], device: BlockReader, keep: bool) -> Array:
        """Each thread caches the run that it has partly read, so consecutive reads decode it once."""
        key = (self.path, self.signature, run, names, type(device))
        values = vars(_decode_cache).pop("last", {}).get(key)
        if values is None:
            with _translate_errors(self.path, self.signature):
                values = device.read_parquet(self.path, range(*self.runs[run : run + 2].tolist()), names)
        if keep:
            _decode_cache.last = {key: values}
        return values

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        names = [self.names[column] for column in columns]
        taken = np.empty((len(rows), len(names)), np.float32)
        if not taken.size:
            return taken
        groups = np.unique(np.searchsorted(self.starts, rows, side="right") - 1).tolist()
        size = min(get_chunk_rows(len(names)), int(rows[-1]) + 1)
        taken_count = position = end = 0
        for batch in _read_batches(self.path, self.signature, names, size, tuple(groups)):
            if position == end:
                position, end = self.starts[(group := groups.pop(0)) : group + 2].tolist()
            taken_stop = int(np.searchsorted(rows, position + len(batch)))
            if taken_stop > taken_count:
                indices = rows[taken_count:taken_stop] - position
                arrays = [to_numpy(batch[name], np.nan)[indices] for name in names]
                taken[taken_count:taken_stop] = convert_arrow_chunk(arrays, [], len(indices)).values
            taken_count, position = taken_stop, position + len(batch)
            if taken_count == len(rows):
                break
        return taken

    def table_rows(self) -> None:
        return None

    def fingerprint(self) -> str:
        return str(self.signature)
