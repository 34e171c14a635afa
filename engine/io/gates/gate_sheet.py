"""A sheet with one row per FCS file of a reference: its population, sample, group or batch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from dgcytof.core.errors import InputError
from dgcytof.io.inputs import TEXT_TABLE_SUFFIXES
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.metadata.sample_sheet import (
    FILE_COLUMN,
    ID_COLUMN,
    SampleKey,
    SampleRow,
    SampleSheet,
    match_rows,
)
from dgcytof.io.metadata.sheets import read_sheet
from dgcytof.io.validation_report import ValidationReport

_COLUMNS = {**FILE_COLUMN, **ID_COLUMN, "population": ("gate", "label", "cell_type"), "batch": ()}
_MAX_SHEET_BYTES = 1 << 20


def read_gate_sheet(path: Path, group_column: str) -> SampleSheet | None:
    """Return the sheet at `path`, or None if the file is anything else, such as a table of cells."""
    if (
        path.suffix.lower() not in TEXT_TABLE_SUFFIXES
        or not os.path.isfile(path)
        or path.stat().st_size > _MAX_SHEET_BYTES
    ):
        return None
    try:
        sheet = read_sheet(path, {group_column: (), **_COLUMNS}, ("file_name",))
    except InputError:
        return None
    file_count = len({normalize_name(cells["file_name"]) for cells in sheet.rows})
    if {"population", "batch", group_column}.isdisjoint(sheet.columns) or file_count * 2 <= len(sheet.rows):
        return None
    numbered_rows = zip(sheet.rows, sheet.lines, strict=True)
    return SampleSheet(
        sheet.origin, [SampleRow(c["file_name"], "", None, False, c, line) for c, line in numbered_rows]
    )


def find_file_rows(
    sheet: SampleSheet, paths: Sequence[Path], report: ValidationReport
) -> list[dict[str, str]]:
    """Return the cells of each file's row. A file without a row is a problem, and gets no cells."""
    rows = match_rows(sheet, [SampleKey(path, path.stem) for path in paths], report, require_all_rows=False)
    return [row.details if row else {} for row in rows]
