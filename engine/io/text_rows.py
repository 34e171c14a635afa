"""Delimited text and workbooks as rows of text."""

from __future__ import annotations

import csv
import datetime
import io
from collections.abc import Iterator
from pathlib import Path

from dgcytof.core.errors import InputError
from dgcytof.io.file_access import get_file_signature

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst")
DELIMITERS = ("\t", ";", "|", ",")
MAX_WORKBOOK_BYTES = 64 << 20


def decode_text(raw: bytes, path: Path) -> tuple[str, str]:
    """Return the text and its encoding, one of the three that spreadsheets save in."""
    from charset_normalizer import from_bytes

    matches = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10)
    if (match := matches.best()) is None:
        raise create_decoding_error(path)
    # Nearly any bytes are valid Windows-1252, and the library prefers its letters to a lone UTF-8 symbol.
    if match.encoding == "cp1252":
        match = next((other for other in matches if other.encoding == "utf_8"), match)
    return str(match), match.encoding


def create_decoding_error(path: Path) -> InputError:
    return InputError(f"{path}: its text cannot be decoded. Save it as CSV UTF-8.")


def split_text_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the index of its first line."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=delimiter != " ")
    line_index = 0
    try:
        for row in reader:
            if reader.line_num > line_index + 1 and stream.tell() == len(text) and text.count('"') % 2:
                raise csv.Error(f"a quote in {row[-1][:30]!r} runs to the end")
            yield line_index, row
            line_index = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}: is not a CSV file ({error}). Check that its quotes are closed.") from None


def read_worksheets(path: Path) -> Iterator[list[list[str]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    if (size := get_file_signature(path).size) > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{path}: is {size:,} bytes, and the limit for a workbook is {MAX_WORKBOOK_BYTES:,}. "
            "Save it as CSV."
        )
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for name in book.sheet_names:
                has_merges = path.suffix.lower() != ".ods"
                sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
                rows = [list(map(format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
                # A cell that is merged across rows, such as their batch, is stored only in the first.
                for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
                    for row in rows[top + 1 : bottom + 1]:
                        row[left : left + 1] = rows[top][left : left + 1]
                yield rows
    except CalamineError as error:
        raise InputError(f"{path}: is not a workbook that can be read ({error}). Save it again.") from None


def format_cell(value: object) -> str:
    """Return a typed cell as its user sees it: 7 and not 7.0, and "" for a missing value."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00").removesuffix("NaT")
    text = str(value)
    return "" if not isinstance(value, str) and text in ("None", "nan", "<NA>") else text
