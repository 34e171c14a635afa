"""Reads small sheets with named columns from CSV, TSV, a workbook or a DataFrame."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.file_access import open_input_file
from dgcytof.io.metadata.channel_names import clean_text, normalize_name
from dgcytof.io.metadata.spellings import SUMMARY_ROW_LABEL
from dgcytof.io.safe_text import unescape_formula
from dgcytof.io.text_rows import (
    DELIMITERS,
    WORKBOOK_SUFFIXES,
    decode_text,
    format_cell,
    read_worksheets,
    split_text_rows,
)

MAX_SHEET_BYTES = 16 << 20
MAX_TITLE_ROWS = 100
_SUMMARY_LABEL = re.compile(SUMMARY_ROW_LABEL, re.IGNORECASE)

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Sheet:
    """`rows` hold trimmed text for each of `columns`, and are at `lines`."""

    origin: str
    columns: tuple[str, ...]
    rows: list[dict[str, str]]
    lines: list[int]


def read_sheet(sheet: Any, columns: Mapping[str, Sequence[str]], required: Sequence[str] = ()) -> Sheet:
    """Read a sheet from a path or a DataFrame.

    `columns` maps each expected column to its aliases, in order of preference; case and punctuation are
    ignored. These are returned under their expected names, and other columns under their own.
    """
    origin = str(sheet) if isinstance(sheet, str | os.PathLike) else "the sheet"
    best: tuple[tuple[bool, int, int], list[tuple[int, list[str]]], int, Rows] | None = None
    for rows in iterate_parsings(sheet):
        head = list(islice(rows, MAX_TITLE_ROWS))
        for index, (_, cells) in enumerate(head):
            located = _find_columns(cells, columns)
            score = (
                set(required) <= set(located.values()),
                len(located),
                sum(map(bool, cells)) if located else 0,
            )
            if any(cells) and (best is None or score > best[0]):
                best = score, head, index, rows
    if best is None:
        raise InputError(f"{origin}: is empty. It needs a header with {format_list(columns)}.")
    _, head, index, remaining_rows = best
    header = [unescape_formula(clean_text(cell)) for cell in head[index][1]]
    located = _find_columns(header, columns)
    missing = [name for name in required if name not in located.values()]
    if missing or not located:
        raise InputError(
            f"{origin}: has no column {format_list(missing or list(columns)[:1])}; its header is "
            f"{format_list([cell[:40] for cell in header if cell], 12)}. Add or rename the column."
        )
    names = [located.get(position, cell) for position, cell in enumerate(header)]
    keys = [normalize_name(name) or name for name in names if name]
    if len(set(keys)) < len(keys):
        duplicate = next(name for name in names if name and keys.count(normalize_name(name) or name) > 1)
        raise InputError(f"{origin}: has two columns called {duplicate}. Remove or rename one.")
    body, lines = _parse_body([*head[index + 1 :], *remaining_rows], names, origin)
    return Sheet(origin, tuple(filter(None, names)), body, lines)


def iterate_parsings(sheet: Any) -> Iterator[Rows]:
    """Yield the rows as split by each delimiter, or those of each worksheet."""
    if not isinstance(sheet, str | os.PathLike):
        if not hasattr(sheet, "itertuples"):
            raise InputError(f"A sheet is a path or a pandas DataFrame, not {type(sheet).__name__}.")
        cells = [sheet.columns, *sheet.itertuples(index=sheet.index.name is not None, name=None)]
        if sheet.index.name is not None:
            cells[0] = [sheet.index.name, *sheet.columns]
        yield enumerate([list(map(format_cell, row)) for row in cells])
    elif (path := Path(sheet).expanduser()).suffix.lower() in WORKBOOK_SUFFIXES:
        yield from map(enumerate, read_worksheets(path))
    else:
        with open_input_file(path) as file, open(file.fileno(), "rb", closefd=False) as buffered:
            raw = buffered.read(MAX_SHEET_BYTES + 1)
        if len(raw) > MAX_SHEET_BYTES:
            raise InputError(
                f"{path}: is over {MAX_SHEET_BYTES:,} bytes, the limit for a sheet. Is it the right file?"
            )
        text, _ = decode_text(raw, path)
        for delimiter in DELIMITERS:
            yield split_text_rows(text, delimiter, path)


def _find_columns(cells: Sequence[str], columns: Mapping[str, Sequence[str]]) -> dict[int, str]:
    keys = list(map(normalize_name, cells))
    located: dict[int, str] = {}
    for name, aliases in columns.items():
        positions = (keys.index(key) for key in map(normalize_name, (name, *aliases)) if key in keys)
        if (position := next((index for index in positions if index not in located), None)) is not None:
            located[position] = name
    return located


def _parse_body(
    rows: Iterable[tuple[int, list[str]]], names: list[str], origin: str
) -> tuple[list[dict[str, str]], list[int]]:
    non_empty = [
        (line_index + 1, [unescape_formula(clean_text(cell)) for cell in cells]) for line_index, cells in rows
    ]
    non_empty = [(line, cells) for line, cells in non_empty if any(cells) and not cells[0].startswith("```")]
    while non_empty and is_summary_row(non_empty[-1][1]):
        non_empty.pop()
    # R's write.table gives each row a number, and the header no field for it.
    if non_empty and all(
        len(cells) == len(names) + 1 and cells[0].isdecimal() and cells[-1] for _, cells in non_empty
    ):
        names = ["", *names]
    body = []
    for line, cells in non_empty:
        if any(cells[len(names) :]):
            raise InputError(
                f"{origin}: line {line} has {len(cells)} fields and the header {len(names)}. "
                "Put quotes around a value that holds the separator."
            )
        padded = cells + [""] * (len(names) - len(cells))
        body.append({name: cell for name, cell in zip(names, padded, strict=False) if name})
    kept_indices = [index for index, row in enumerate(body) if any(row.values())]
    return [body[index] for index in kept_indices], [non_empty[index][0] for index in kept_indices]


def is_summary_row(cells: list[str]) -> bool:
    """Return whether `cells` are a label such as `Total`, with nothing but numbers beside it."""
    texts = [cell for cell in cells if any(map(str.isalpha, cell))]
    return len(texts) == 1 and bool(_SUMMARY_LABEL.fullmatch(texts[0]))
