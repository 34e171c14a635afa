"""Infers a delimited table's separator, header, column types and notation from its first lines."""

from __future__ import annotations

import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dgcytof.core.errors import InputError
from dgcytof.io.metadata.channel_names import clean_text
from dgcytof.io.safe_text import unescape_formula
from dgcytof.io.tables.notation import MISSING_VALUES, Notation, is_numeric_column, is_numeric_text
from dgcytof.io.tables.table import check_column_count, is_metadata_column
from dgcytof.io.text_rows import DELIMITERS, split_text_rows

_TITLE_ROWS = 40
_PROBE_ROWS = 200
_FRACTION = re.compile(r"\d[.,](\d\d?|\d{4,})$")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Dialect:
    """`preamble` is all text above the first row of values. `empty_positions` had no value in the probe."""

    delimiter: str
    preamble: str
    header: list[str]
    is_numeric: list[bool]
    empty_positions: frozenset[int]
    notation: Notation


def is_blank_row(cells: list[str]) -> bool:
    """Return whether `cells` are an empty row, a comment or a code fence."""
    return not any(cells[1:]) and (not any(cells) or cells[0].startswith(("#", "```")))


def read_dialect(text: str, path: Path) -> Dialect:
    def read_rows(delimiter: str, count: int) -> list[Row]:
        stripped = (
            (line_index, list(map(str.strip, cells)))
            for line_index, cells in split_text_rows(text, delimiter, path)
        )
        return list(islice((row for row in stripped if not is_blank_row(row[1])), count))

    delimiters = [mark for mark in DELIMITERS if mark in text] or [" "]
    if len(delimiters) > 1:
        delimiters.sort(
            key=lambda mark: (
                -max((_count_names(cells) for _, cells in read_rows(mark, _TITLE_ROWS)), default=0)
            )
        )
    delimiter = delimiters[0]
    probe = read_rows(delimiter, _TITLE_ROWS)
    if not probe:
        raise InputError(f"{path}: is empty. Copy or export the file again.")
    index = _find_header_row([cells for _, cells in probe])
    header = [unescape_formula(clean_text(cell)) for cell in probe[index][1]]
    check_column_count(path, len(header))
    body = probe[index + 1 :]
    # Whole numbers do not show the decimal mark, so look further.
    if len(probe) == _TITLE_ROWS and (len(body) < 10 or not any(_FRACTION.search(c) for c in body[-1][1])):
        body = read_rows(delimiter, _PROBE_ROWS)[index + 1 :]
    _check_header(header, [cells for _, cells in probe[:index]], path)

    # A row of units under the header.
    if len(body) > 1 and not any(map(_is_value, body[0][1])) and any(map(is_numeric_text, body[1][1])):
        cells = zip(body[0][1], body[1][1], strict=False)
        if any(above and is_numeric_text(below) for above, below in cells):
            body = body[1:]
    header = _fit_header(header, [cells for _, cells in body])
    complete_rows = [cells for _, cells in body if len(cells) == len(header)]
    columns = list(zip(*complete_rows, strict=True)) or [()] * len(header)
    is_numeric = [
        is_numeric_column(column) and bool(name or any(column))
        for name, column in zip(header, columns, strict=True)
    ]
    numeric_cells = (
        cell
        for name, column, number in zip(header, columns, is_numeric, strict=True)
        if number and not is_metadata_column(name)
        for cell in column
    )
    try:
        notation = Notation.infer(numeric_cells, delimiter)
    except ValueError as error:
        line = next(line_index + 1 for line_index, cells in body if str(error) in cells)
        raise InputError(
            f"{path}: line {line} has {str(error)!r}, which may be a fraction or thousands, and no number "
            "near it tells. Save the table with commas between fields and no thousands separators."
        ) from None
    preamble = "".join(islice(io.StringIO(text, newline=""), body[0][0])) if body else text
    empty_positions = frozenset(
        index for index, column in enumerate(columns) if all(cell in MISSING_VALUES for cell in column)
    )
    return Dialect(delimiter, preamble, header, is_numeric, empty_positions, notation)


def _is_value(cell: str) -> bool:
    return bool(cell) and (is_numeric_text(cell) or cell in MISSING_VALUES or cell.startswith("#"))


def _count_names(cells: list[str]) -> int:
    """Count the distinct non-numeric cells, as a measure of how much a row resembles a header."""
    return len({cell for cell in cells if cell and not is_numeric_text(cell) and not {";", "\t"} & set(cell)})


def _find_header_row(candidates: list[list[str]]) -> int:
    """Return the index of the first row with the most names. A full row of names ends the search."""
    best, best_count, widest = 0, -1, max(map(len, candidates))
    for index, cells in enumerate(candidates):
        if (names := _count_names(cells)) > best_count:
            best, best_count = index, names
        if best_count >= widest - 1 > 1:
            break
    return best


def _check_header(header: list[str], above: list[list[str]], path: Path) -> None:
    def is_value_row(cells: list[str]) -> bool:
        return sum(map(is_numeric_text, cells)) * 2 >= sum(map(bool, cells)) >= sum(map(bool, header))

    if any(map(is_value_row, [*above, header])):
        raise InputError(f"{path}: has no header. Put a row of marker names above the values.")


def _fit_header(header: list[str], body: list[list[str]]) -> list[str]:
    """Return `header` with one field for each column of `body`."""
    width = Counter(map(len, body)).most_common(1)[0][0] if body else len(header)
    if width > len(header) and not any(any(cells[len(header) :]) for cells in body):
        return header + [""] * (width - len(header))
    first_cells = [cells[0] for cells in body]
    # R's write.table gives each row a name, and the header no field for it.
    if width == len(header) + 1 and len(set(first_cells)) == len(first_cells):
        return ["", *header]
    return header if any(header[width:]) else header[:width]
