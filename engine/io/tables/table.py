"""The interface of tables of cells, whatever their format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.core.arrow_arrays import to_numpy
from dgcytof.core.errors import InputError
from dgcytof.core.samples import Channel
from dgcytof.io.fcs.layout import MAX_CHANNELS
from dgcytof.io.metadata.channel_names import clean_text, normalize_name
from dgcytof.io.metadata.channel_roles import resolve_channels
from dgcytof.io.metadata.vocabulary import MIN_MEAN_SAMPLE_ROWS, SAMPLE_COLUMN
from dgcytof.io.text_rows import format_cell
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.sampling import spread_rows

METADATA_COLUMNS = ("label", "sample", "batch")
CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class CategoricalColumn:
    """A text column: row `i` is `categories[codes[i]]`, which is empty for a missing value."""

    codes: np.ndarray
    categories: list[str]

    @staticmethod
    def from_codes(codes: np.ndarray, values: Sequence[object]) -> CategoricalColumn:
        """Create a column from `codes` into `values`, with -1 for missing. Equal texts are merged."""
        column = CategoricalColumn(codes, [clean_text(format_cell(value)) for value in [*values, ""]])
        return CategoricalColumn.concatenate([column])

    @staticmethod
    def fill(value: str, row_count: int) -> CategoricalColumn:
        return CategoricalColumn(np.zeros(row_count, np.int32), [value])

    @staticmethod
    def concatenate(columns: Sequence[CategoricalColumn]) -> CategoricalColumn:
        indices: dict[str, int] = {}
        codes = [np.empty(0, np.int32)]
        for column in columns:
            new_codes = [indices.setdefault(name, len(indices)) for name in column.categories]
            codes.append(np.array(new_codes, np.int32)[column.codes])
        return CategoricalColumn(np.concatenate(codes), list(indices))


@dataclass(frozen=True)
class TableChunk:
    """Consecutive rows: float32 `values` of the requested channels, and the requested `text` columns."""

    values: np.ndarray
    text: list[CategoricalColumn]


class Table(ABC):
    """A table whose header has been read.

    `numeric_positions` are the positions in `header` of its channels. Those in `empty_positions` have no
    value in the first rows, and may hold text.
    """

    def __init__(
        self,
        origin: str,
        path: Path | None,
        header: Sequence[str],
        is_numeric: Sequence[bool],
        events: int | None,
        labels: Sequence[str] | None = None,
    ) -> None:
        self.origin, self.path, self._events = origin, path, events
        self.header = [clean_text(name) for name in header]
        self.labels = labels or [""] * len(header)
        self.numeric_positions = [
            position
            for position, name in enumerate(self.header)
            if is_numeric[position] and not is_metadata_column(name)
        ]
        self.warnings: list[str] = []
        self.empty_positions: Collection[int] = ()

    @property
    def events(self) -> int | None:
        """The number of rows, or None if counting them would need a long file to be read."""
        return self._events

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        return resolve_channels(
            tuple(self.header[position] for position in self.numeric_positions),
            tuple(self.labels[position] for position in self.numeric_positions),
        )

    def find_column(self, name: str) -> int | None:
        """Return the position of column `name`, ignoring case and punctuation if there is no exact match."""
        names = self.header if name in self.header else map(normalize_name, self.header)
        key = name if name in self.header else normalize_name(name)
        positions = [position for position, other in enumerate(names) if other == key]
        if len(positions) > 1:
            raise InputError(f"{self.origin}: has {len(positions)} columns called {name}. Keep one.")
        return positions[0] if positions else None

    @cached_property
    def sample_position(self) -> int | None:
        """The position of column `sample`, or else of one such as `sample_id`, `FileName` or `FileNum`."""
        if (position := self.find_column("sample")) is not None:
            return position
        keys = list(map(normalize_name, self.header))
        positions = [position for position, key in enumerate(keys) if SAMPLE_COLUMN.fullmatch(key)]
        # A file may hold several barcoded samples, and a name is more telling than a number.
        positions.sort(key=lambda position: ("sample" not in keys[position], "name" not in keys[position]))
        with self._discard_warnings():
            head = self.read_head(range(len(self.channels))[:1], positions) if positions else None
        for position, column in zip(positions, head.text if head else (), strict=False):
            if len(np.unique(column.codes)) * MIN_MEAN_SAMPLE_ROWS <= len(column.codes):
                return position
        if head and len(head.values) >= 2 * MIN_MEAN_SAMPLE_ROWS:
            name = self.header[positions[0]]
            self.warnings.append(
                f"column {name} has too many values to name samples, so the table is one sample"
            )
        return None

    def get_sample_name(self, value: str, stem: str) -> str:
        """Return the name for a `value` at `sample_position`. A file number is unique only in its table."""
        is_file_number = value.isdecimal() and self.find_column("sample") is None
        return f"{stem}_{value}" if is_file_number else value or stem

    def select_compensation(self, report: ValidationReport) -> None:  # noqa: B027
        """Make `read_chunks` compensate, if the table holds a spillover matrix that is not applied yet."""

    def read_head(self, channels: Sequence[int], text: Sequence[int]) -> TableChunk | None:
        """Return the first rows, or None if there are none."""
        return next(self.read_chunks(channels, text, ()), None)

    @contextmanager
    def _discard_warnings(self) -> Iterator[None]:
        """A probe also reads columns that will not be used, whose invalid values concern nobody."""
        warning_count = len(self.warnings)
        yield
        del self.warnings[warning_count:]

    def take_probe(self, channels: Sequence[int], row_count: int, is_head_only: bool) -> np.ndarray:
        """Return up to `row_count` evenly spaced rows of the table or its head, grouped by sample."""
        text = [] if self.sample_position is None else [self.sample_position]
        parts, samples = [np.empty((0, len(channels)), np.float32)], []
        with self._discard_warnings():
            chunks = (
                [self.read_head(channels, text)] if is_head_only else self.read_chunks(channels, text, ())
            )
            for chunk in filter(None, chunks):
                rows = spread_rows(len(chunk.values), row_count)
                parts.append(chunk.values[rows])
                samples += [replace(column, codes=column.codes[rows]) for column in chunk.text]
        values = np.concatenate(parts)
        if samples:
            values = values[np.argsort(CategoricalColumn.concatenate(samples).codes, kind="stable")]
        return values[spread_rows(len(values), row_count)]

    def report_invalid_number(self, location: str, position: int, is_strict: bool) -> None:
        column = f"in column {self.header[position] or position + 1}"
        if is_strict:
            raise InputError(
                f"{self.origin}: {location} {column}, which is not a number. Correct or empty it."
            )
        if not any(f"{column}, " in warning for warning in self.warnings):
            self.warnings.append(f"{location} {column}, which is not a number, and is read as missing")

    @abstractmethod
    def read_chunks(
        self, channels: Sequence[int], text: Sequence[int], strict_columns: Collection[int]
    ) -> Iterator[TableChunk]:
        """Yield all rows in bounded chunks: `channels` by index, and `text` columns by position.

        A value that is not a number raises InputError in `strict_columns`. In other channels it is NaN, and
        is reported in `warnings`.
        """

    @abstractmethod
    def read_frame(self) -> Any:
        """Return the whole table as a pandas DataFrame."""


def is_metadata_column(name: str) -> bool:
    """Return whether column `name` is text even if it holds numbers."""
    key = normalize_name(name)
    return key in METADATA_COLUMNS or bool(SAMPLE_COLUMN.fullmatch(key))


def check_column_count(origin: object, columns: int) -> None:
    if columns > MAX_CHANNELS:
        raise InputError(
            f"{origin}: has {columns:,} columns, and the limit is {MAX_CHANNELS:,}. "
            "A table has a row for each cell and a column for each marker."
        )


def get_chunk_rows(columns: int) -> int:
    return max(1, CHUNK_VALUES // max(columns, 1))


def convert_arrow_chunk(numbers: Sequence[Any], text: Sequence[Any], rows: int) -> TableChunk:
    """Convert Arrow arrays. `numbers` may also be NumPy arrays."""
    import pyarrow as pa

    values = np.empty((rows, len(numbers)), np.float32, order="F")
    with np.errstate(over="ignore"):
        for index, column in enumerate(numbers):
            values[:, index] = column if isinstance(column, np.ndarray) else to_numpy(column, np.nan)
    text_columns = []
    for column in text:
        if pa.types.is_null(column.type):
            text_columns.append(CategoricalColumn.from_codes(np.full(rows, -1), []))
        else:
            column = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
            codes = to_numpy(column.indices.cast(pa.int32()), -1)
            text_columns.append(CategoricalColumn.from_codes(codes, column.dictionary.to_pylist()))
    return TableChunk(values, text_columns)
