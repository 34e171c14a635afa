"""Tables of cells as CSV, TSV or a worksheet, parsed by Arrow one block at a time.

The blocks are split here because `pyarrow.csv.open_csv` is single-threaded, and parsing dominates `annotate`
on CSV: with it, 500,000 cells of 32 markers take about 1.5 times as long to read on 2 cores.
A block that fails can also be parsed again as text, which a stream does not allow.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv as arrow_csv

from dgcytof.core.errors import InputError
from dgcytof.io.file_access import get_file_signature, open_input_file
from dgcytof.io.metadata.channel_names import clean_text
from dgcytof.io.metadata.spellings import SUMMARY_ROW_LABEL
from dgcytof.io.tables.dialect import is_blank_row, read_dialect
from dgcytof.io.tables.notation import MISSING_VALUES
from dgcytof.io.tables.table import Table, TableChunk, convert_arrow_chunk
from dgcytof.io.text_rows import (
    COMPRESSED_SUFFIXES,
    WORKBOOK_SUFFIXES,
    create_decoding_error,
    decode_text,
    read_worksheets,
    split_text_rows,
)

HEAD_BYTES = 1 << 16
_COUNTED_BYTES = 1 << 20
BLOCK_BYTES = 16 << 20
_PROBE_BLOCK_BYTES = 1 << 20


class DelimitedTable(Table):
    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.signature, self.encoding = path, get_file_signature(path), "utf_8"
        self.worksheet = _convert_workbook(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else None
        with self._open_stream() as stream:
            head = stream.read(HEAD_BYTES)
            is_complete = len(head) < HEAD_BYTES
            # The lines of a very wide table are long.
            if not is_complete and len(head.splitlines()) < 50:
                head += stream.read(63 * HEAD_BYTES)
                is_complete = len(head) < 64 * HEAD_BYTES
        # An even number of bytes, up to a line end, is whole characters in every encoding.
        head = head if is_complete else head[: _find_last_line_end(head) // 2 * 2]
        text, self.encoding = decode_text(head, path)
        self.dialect = read_dialect(text, path)
        super().__init__(str(path), path, self.dialect.header, self.dialect.is_numeric, None)
        self.empty_positions = self.dialect.empty_positions

    @cached_property
    def _blank_row_pattern(self) -> re.Pattern[bytes]:
        mark = re.escape(self.dialect.delimiter.encode())
        return re.compile(
            rb'(?<![^\r\n])(?:(?:#|```)[^\r\n%b]*+)?(?:[ \t\0\x1a%b]|"")*+(?:\r\n?|\n|\Z)' % (mark, mark)
        )

    @property
    def events(self) -> int | None:
        if self.signature.size > _COUNTED_BYTES or self.path.suffix.lower() in COMPRESSED_SUFFIXES:
            return None
        return sum(1 for block, _ in self._iterate_blocks() for _ in self._split_block(block))

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        """Yield the file's decompressed bytes, as UTF-8 once `encoding` is known."""
        with open_input_file(self.path, self.signature):
            stream = pa.input_stream(self.path if self.worksheet is None else pa.py_buffer(self.worksheet))
            try:
                with stream:
                    yield pa.transcoding_input_stream(stream, self.encoding, "utf_8")
            except UnicodeError:
                raise create_decoding_error(self.path) from None

    def _iterate_blocks(self, is_probe: bool = False) -> Iterator[tuple[memoryview, bool]]:
        """Yield blocks of whole rows, each valid until the next, and whether the block has quotes."""
        is_plain_file = (
            self.worksheet is None
            and self.encoding == "utf_8"
            and self.path.suffix.lower() not in COMPRESSED_SUFFIXES
        )
        size = min(BLOCK_BYTES, self.signature.size + 1) if is_plain_file else BLOCK_BYTES
        data = bytearray(
            min(size, _PROBE_BLOCK_BYTES + 64 * len(self.dialect.preamble)) if is_probe else size
        )
        view = memoryview(data)
        with self._open_stream() as stream:
            filled = stream.readinto(view)
            start = len(self.dialect.preamble.encode()) + 3 * data.startswith(codecs.BOM_UTF8)
            while True:
                is_last = filled < len(data)
                end = (
                    self._exclude_summary_rows(data, start, filled)
                    if is_last
                    else _find_last_row_end(data, start)
                )
                if end <= start and not is_last:
                    raise InputError(
                        f"{self.path}: has a line of over {BLOCK_BYTES:,} bytes. Export the file again."
                    )
                has_quotes = data.find(b'"', start, end) >= 0
                # Arrow would take all that follows an unclosed quote for one value, and lose those rows.
                if has_quotes and _has_odd_quotes(data, start, end):
                    deque(self._split_block(view[start:end]), maxlen=0)
                yield view[start:end], has_quotes
                if is_last:
                    return
                carried_size, start = filled - end, 0
                view[:carried_size] = view[end:filled]
                filled = carried_size + stream.readinto(view[carried_size:])

    def _exclude_summary_rows(self, data: bytearray, start: int, end: int) -> int:
        """Return `end` without last rows such as `Total`, unless an earlier row has the same text."""
        mark = re.escape(self.dialect.delimiter)
        pattern = re.compile(
            rf'(?:^|{mark})[ "]*({SUMMARY_ROW_LABEL})[ "]*(?:{mark}|$)'.encode(), re.IGNORECASE
        )
        blank_bytes = b' \t\r\n\0\x1a"' + self.dialect.delimiter.encode()
        while True:
            tail_start = max(start, end - HEAD_BYTES)
            line_end = tail_start + len(data[tail_start:end].rstrip(blank_bytes))
            line_start = max(start, _find_last_line_end(data, line_end))
            match = pattern.search(data[line_start:line_end])
            if not match or data.find(match[1], start, line_start) >= 0:
                return end
            warning = f"its row {match[1].decode()} summarises the others, and is skipped"
            self.warnings += [warning] * (warning not in self.warnings)
            end = line_start

    def _split_block(self, block: memoryview) -> Iterator[tuple[int, list[str]]]:
        """Yield a block's non-blank rows with their line indices, using Python's slower parser."""
        text = str(block, "utf-8", "replace")
        for line_index, row in split_text_rows(text, self.dialect.delimiter, self.path):
            if not is_blank_row(cells := list(map(clean_text, row))):
                yield line_index, cells

    def _iterate_tables(
        self,
        numbers: Sequence[int],
        text: Sequence[int],
        strict_columns: Collection[int],
        arrow_type: Any,
        is_probe: bool = False,
    ) -> Iterator[Any]:
        """Yield Arrow tables with the columns at the positions `numbers`, then those at `text`."""
        types = dict.fromkeys(map(str, numbers), arrow_type) | dict.fromkeys(map(str, text), pa.string())
        for index, (block, has_quotes) in enumerate(self._iterate_blocks(is_probe)):
            table = self._parse_block(block, types, has_quotes)
            # Arrow reads a row of bare separators as a cell with no values.
            if table is None or all(table[f"{position}"].null_count for position in numbers):
                rows = self._blank_row_pattern.sub(b"", block)
                if not rows:
                    continue
                if len(rows) < len(block):
                    table = self._parse_block(rows, types, has_quotes)
                if table is None:
                    table = self._parse_block_as_text(rows, types, strict_columns, index)
            yield table

    def _parse_block(self, block: bytes | memoryview, types: dict[str, Any], has_quotes: bool = True) -> Any:
        try:
            return arrow_csv.read_csv(
                pa.BufferReader(block),
                arrow_csv.ReadOptions(column_names=list(map(str, range(len(self.header))))),
                arrow_csv.ParseOptions(delimiter=self.dialect.delimiter, newlines_in_values=has_quotes),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=MISSING_VALUES,
                    decimal_point=self.dialect.notation.decimal,
                ),
            )
        except pa.ArrowInvalid:
            return None

    def _parse_block_as_text(
        self, block: bytes, types: dict[str, Any], strict_columns: Collection[int], index: int
    ) -> Any:
        """Parse thousands separators, or locate an invalid value."""
        table = self._parse_block(block, dict.fromkeys(types, pa.string()))
        if table is None:
            line, cells = self._find_line(index, lambda cells: len(cells) != len(self.header))
            if not cells:
                raise create_decoding_error(self.path)
            raise InputError(
                f"{self.path}: line {line:,} has {len(cells)} fields and the header {len(self.header)}. "
                "If the file was truncated, copy it again; otherwise correct or remove the line."
            )
        columns = {name: table[name] for name in types}
        for name in (name for name, arrow_type in types.items() if arrow_type != pa.string()):
            values, invalid_rows = self.dialect.notation.parse(table[name])
            if len(invalid_rows):
                value, position = clean_text(table[name][invalid_rows[0]].as_py()), int(name)
                self._report_value(value, position, index, position in strict_columns)
            columns[name] = pa.array(values).cast(types[name], safe=False)
        return pa.table(columns)

    def _report_value(self, value: str, position: int, index: int, is_strict: bool) -> None:
        location = "a line"
        if is_strict:
            line, _ = self._find_line(index, lambda cells: cells[position : position + 1] == [value])
            location = f"line {line:,}"
        self.report_invalid_number(f"{location} has {value[:40]!r}", position, is_strict)

    def _find_line(self, index: int, predicate: Callable[[list[str]], bool]) -> tuple[int, list[str]]:
        """Return the line number and cells of the first row of block `index` that satisfies `predicate`."""
        blocks = self._iterate_blocks()
        line_offset = len(self.dialect.preamble.encode().splitlines())
        line_offset += sum(len(bytes(block).splitlines()) for block, _ in islice(blocks, index))
        for line_index, cells in self._split_block(next(blocks)[0]):
            if predicate(cells):
                return line_offset + line_index + 1, cells
        return line_offset + 1, []

    def read_chunks(
        self, channels: Sequence[int], text: Sequence[int], strict_columns: Collection[int]
    ) -> Iterator[TableChunk]:
        numbers = [self.numeric_positions[channel] for channel in channels]
        strict_positions = {self.numeric_positions[channel] for channel in strict_columns}
        for table in self._iterate_tables(numbers, text, strict_positions, pa.float32()):
            yield from _convert_batches(table, numbers, text)

    def read_head(self, channels: Sequence[int], text: Sequence[int]) -> TableChunk | None:
        numbers = [self.numeric_positions[channel] for channel in channels]
        table = next(self._iterate_tables(numbers, text, (), pa.float32(), is_probe=True), None)
        return None if table is None else next(_convert_batches(table, numbers, text), None)

    def read_frame(self) -> Any:
        import pandas as pd

        names = {
            index: name for index, name in enumerate(self.header) if name or self.dialect.is_numeric[index]
        }
        numbers = [position for position in self.numeric_positions if position not in self.empty_positions]
        text = sorted(set(names) - set(numbers))
        markers = compress(self.numeric_positions, (channel.role == "marker" for channel in self.channels))
        tables = list(self._iterate_tables(numbers, text, set(markers), pa.float64()))
        if not tables:
            return pd.DataFrame(columns=list(names.values()), dtype=float)
        table = pa.concat_tables(tables)
        columns = {position: table[str(position)] for position in names}
        columns |= {position: self._clean_text_column(columns[position], position) for position in text}
        return pa.table(list(columns.values()), list(names.values())).to_pandas()

    def _clean_text_column(self, column: Any, position: int) -> Any:
        """Trim a column that was read as text and mark its nulls, or convert it if it holds numbers."""
        import pyarrow.compute as pc

        if position in self.empty_positions and position in self.numeric_positions:
            values, invalid_rows = self.dialect.notation.parse(column)
            if not len(invalid_rows):
                return values
        distinct = column.unique()
        cleaned = [
            None if (value := clean_text(raw)) in ("", "NA") else value for raw in distinct.to_pylist()
        ]
        if cleaned == distinct.to_pylist():
            return column
        return pa.array(cleaned, pa.string()).take(pc.index_in(column, distinct))


def _convert_batches(table: Any, numbers: Sequence[int], text: Sequence[int]) -> Iterator[TableChunk]:
    for batch in table.to_batches():
        arrays = [batch[str(position)] for position in (*numbers, *text)]
        yield convert_arrow_chunk(arrays[: len(numbers)], arrays[len(numbers) :], len(batch))


def _find_last_line_end(data: bytes | bytearray, stop: int | None = None) -> int:
    return data.rfind(b"\n", 0, stop) + 1 or data.rfind(b"\r", 0, stop) + 1


def _has_odd_quotes(data: bytearray, start: int, end: int) -> bool:
    return data.find(b'"', start, end) >= 0 and data.count(b'"', start, end) % 2 == 1


def _find_last_row_end(data: bytearray, start: int) -> int:
    """Return the offset after the last line end that is not inside quotes."""
    end = _find_last_line_end(data)
    if _has_odd_quotes(data, start, end):
        earlier, is_odd = end, True
        # A lone quote inside a field opens nothing, so the search back is short.
        for _ in range(100):
            line = _find_last_line_end(data, max(earlier - 1, 0))
            earlier, is_odd = line, is_odd != _has_odd_quotes(data, line, earlier)
            if not is_odd and earlier > start:
                return earlier
    return end


def _convert_workbook(path: Path) -> bytes:
    """Return the longest worksheet as UTF-8 CSV."""
    text = io.StringIO()
    largest: list[list[str]] = max(read_worksheets(path), key=len, default=[])
    csv.writer(text).writerows(largest)
    return text.getvalue().encode()
