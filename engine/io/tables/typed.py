"""Tables with typed columns: Parquet files, and pandas and cuDF frames."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dgcytof.core.cells import Array
from dgcytof.core.errors import InputError
from dgcytof.io.metadata.channel_names import clean_text
from dgcytof.io.tables.notation import MISSING_VALUES, Notation, is_numeric_column
from dgcytof.io.tables.table import Table, TableChunk, check_column_count, convert_arrow_chunk, get_chunk_rows
from dgcytof.io.text_rows import format_cell

PROBE_ROWS = 200


def is_numeric_type(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def is_text_type(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_decimal(kind))


def has_numeric_text(values: Iterable[object]) -> bool:
    """One typing error turns a numeric column into text, which must not drop its marker."""
    cells = [
        cell for cell in (clean_text(format_cell(value)) for value in values) if cell not in MISSING_VALUES
    ]
    return bool(cells) and is_numeric_column(cells)


class TypedTable(Table):
    @abstractmethod
    def read_columns(self, positions: Sequence[int], row_count: int) -> Iterator[list[Any]]:
        """Yield Arrow arrays of the columns at `positions`, at most `row_count` rows at a time."""

    def read_chunks(
        self, channels: Sequence[int], text: Sequence[int], strict_columns: Collection[int]
    ) -> Iterator[TableChunk]:
        positions = [*(self.numeric_positions[channel] for channel in channels), *text]
        offset = 0
        for arrays in self.read_columns(positions, get_chunk_rows(len(positions))):
            numbers = [
                array
                if is_numeric_type(array.type)
                else self._parse_numbers(array, channel, channel in strict_columns, offset)
                for channel, array in zip(channels, arrays, strict=False)
            ]
            try:
                yield convert_arrow_chunk(numbers, arrays[len(channels) :], len(arrays[0]))
            except pa.ArrowNotImplementedError:
                names = " or ".join(self.header[position] for position in text)
                raise InputError(
                    f"{self.origin}: column {names} holds lists or records. Make it text."
                ) from None
            offset += len(arrays[0])

    def _parse_numbers(self, array: Any, channel: int, is_strict: bool, offset: int) -> np.ndarray:
        strings = array.cast(pa.string())
        values, invalid_rows = Notation().parse(strings)
        if len(invalid_rows):
            location = f"row {offset + invalid_rows[0] + 1:,} has {strings[invalid_rows[0]].as_py()[:40]!r}"
            self.report_invalid_number(location, self.numeric_positions[channel], is_strict)
        return values


class FrameTable(TypedTable):
    """A pandas DataFrame."""

    def __init__(self, data: Any, origin: str) -> None:
        check_column_count(origin, data.shape[1])
        self.data = data
        numbers = [
            kind.kind in "fiu"
            or (kind.kind == "O" and kind.name != "category" and self._has_numeric_text(position))
            for position, kind in enumerate(data.dtypes)
        ]
        super().__init__(origin, None, list(map(format_cell, data.columns)), numbers, len(data))

    def _has_numeric_text(self, position: int) -> bool:
        return has_numeric_text(self._to_arrow(self.data.iloc[:PROBE_ROWS, position]).to_pylist())

    def _to_arrow(self, column: Any) -> Any:
        if column.dtype == object:
            return pa.array(list(map(format_cell, column)), pa.string())
        return pa.array(column, from_pandas=True)

    def read_columns(self, positions: Sequence[int], row_count: int) -> Iterator[list[Any]]:
        series = [self.data.iloc[:, position] for position in positions]
        for start in range(0, len(self.data), row_count):
            arrays = [self._to_arrow(column.iloc[start : start + row_count]) for column in series]
            yield [a.combine_chunks() if isinstance(a, pa.ChunkedArray) else a for a in arrays]

    def read_frame(self) -> Any:
        return self.data


class DeviceTable(FrameTable):
    """A cuDF DataFrame."""

    def _has_numeric_text(self, position: int) -> bool:
        return False

    def _to_arrow(self, column: Any) -> Any:
        return column.to_arrow()

    def on_device(self) -> Array:
        """Return all channels as a float32 matrix, without leaving the GPU."""
        return (
            self.data.iloc[:, self.numeric_positions]
            .astype("float32")
            .to_cupy(dtype="float32", na_value=np.nan)
        )
