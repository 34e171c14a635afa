"""Sample sheets in CATALYST's format: each file's id, batch and other attributes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.metadata.channel_names import clean_text
from dgcytof.io.metadata.sheets import Sheet, read_sheet
from dgcytof.io.metadata.spellings import is_missing_value
from dgcytof.io.validation_report import ValidationReport

FILE_COLUMN = {"file_name": ("file", "fcs_file", "fcs_file_name", "fcs_name", "fcs", "file_path", "path")}
ID_COLUMN = {"sample_id": ("sample", "sample_name")}
COLUMNS = {
    **FILE_COLUMN,
    **ID_COLUMN,
    "batch": ("batch_id",),
    "anchor": ("is_anchor",),
    "condition": (),
    "patient_id": (),
}
_DATA_SUFFIXES = (".fcs", ".lmd", ".parquet", ".pq", ".csv", ".tsv", ".txt", ".h5ad", ".xlsx")
_BOOLEANS = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "y", "x", "anchor"], True),
    **dict.fromkeys(["", "0", "0.0", "false", "f", "no", "n"], False),
}


@dataclass(frozen=True)
class SampleRow:
    file: str
    id: str
    batch: str | None
    anchor: bool
    details: dict[str, str]
    line: int


class SampleKey(NamedTuple):
    """Identifies a sample: a file, or the part of a file or table that is named `value`."""

    path: Path | None
    stem: str
    value: str = ""

    def __str__(self) -> str:
        return self.value or (self.path.name if self.path else self.stem)


@dataclass(frozen=True)
class SampleSheet:
    origin: str
    rows: list[SampleRow]


def parse_optional(value: str) -> str | None:
    """Return a batch's or a donor's name, or None if `value` says that there is none."""
    is_placeholder = value.lower() in ("none", "unknown") or not value.strip("-?\u2013\u2014")
    return None if is_placeholder or is_missing_value(value) else value


def read_sample_sheet(source: Any) -> SampleSheet:
    sheet = read_sheet(source, COLUMNS)
    if not {"file_name", "sample_id"} & set(sheet.columns):
        raise InputError(
            f"{sheet.origin}: has no column file_name; it has {format_list(sheet.columns, 12)}. Add one."
        )
    rows = [_parse_row(sheet, cells, line) for cells, line in zip(sheet.rows, sheet.lines, strict=True)]
    if not rows:
        raise InputError(f"{sheet.origin}: has no rows. Add one for each file.")
    id_lines: dict[str, int] = {}
    for row in rows:
        if row.id and id_lines.setdefault(row.id, row.line) != row.line:
            raise InputError(
                f"{sheet.origin}: lines {id_lines[row.id]} and {row.line} both have sample_id {row.id}. "
                "Give each its own, and group them by another column."
            )
    return SampleSheet(sheet.origin, rows)


def _parse_row(sheet: Sheet, cells: dict[str, str], line: int) -> SampleRow:
    details = dict(cells)
    file, name, batch, anchor = (
        details.pop(key, "") for key in ("file_name", "sample_id", "batch", "anchor")
    )
    anchor = parse_optional(anchor) or ""
    if anchor.lower() not in _BOOLEANS:
        raise InputError(f"{sheet.origin}: line {line} has anchor {anchor!r}. Use yes or no.")
    if _BOOLEANS[anchor.lower()] and not parse_optional(batch):
        raise InputError(
            f"{sheet.origin}: line {line} is an anchor, but has no batch. Fill in the column batch."
        )
    if not file and not name:
        raise InputError(f"{sheet.origin}: line {line} has no file_name. Fill it in, or remove the line.")
    return SampleRow(file, name, parse_optional(batch), _BOOLEANS[anchor.lower()], details, line)


def _split_path(text: str) -> list[str]:
    return [part for part in clean_text(text).replace("\\", "/").split("/") if part not in ("", ".")] or [""]


def _get_name_key(name: str) -> str:
    stem, suffix = os.path.splitext(name := name.casefold().removesuffix(".gz"))
    return stem if suffix in _DATA_SUFFIXES else name


def _score_row(row: SampleRow, key: SampleKey) -> tuple[int, ...] | None:
    """Score `row` by sample value, file name, shared directories and exact name. None is no match."""
    parts = _split_path(row.file)
    key_parts = _split_path(str(key.path or key.stem))
    by_file = bool(row.file) and _get_name_key(parts[-1]) == _get_name_key(key_parts[-1])
    depth = sum(takewhile(bool, map(str.__eq__, parts[-2::-1], key_parts[-2::-1])))
    if key.value and (
        key.value in (row.id, row.file) or _get_name_key(parts[-1]) == _get_name_key(key.value)
    ):
        return 1, by_file, depth, key.value in (row.id, row.file)
    if by_file and key.value == f"{key.stem}_{row.id}":
        return 1, True, depth, False
    if by_file:
        return 0, True, depth, parts[-1] == key_parts[-1]
    return (0, False, 0, False) if not row.file and not key.value and row.id == key.stem else None


def match_rows(
    sheet: SampleSheet, keys: Sequence[SampleKey], report: ValidationReport, require_all_rows: bool = True
) -> list[SampleRow | None]:
    """Return each key's row. With `require_all_rows`, a row that matches no key is a problem too."""
    index: dict[str, list[SampleRow]] = {}
    for row in sheet.rows:
        for name in {_get_name_key(_split_path(row.file)[-1]), _get_name_key(row.id)} - {""}:
            index.setdefault(name, []).append(row)
    matched: list[SampleRow | None] = []
    unmatched_names, used = [], set()
    owners: dict[int, SampleKey] = {}
    for key in keys:
        name = _split_path(str(key.path or key.stem))[-1]
        candidates = {
            row.line: row for text in (key.value, name) for row in index.get(_get_name_key(text), [])
        }
        scores = {line: score for line, row in candidates.items() if (score := _score_row(row, key))}
        best = [line for line, score in scores.items() if score == max(scores.values())]
        used.update(best)
        if len(best) > 1:
            report.add_problem(sheet.origin, f"lines {format_list(best)} all describe {key}. Keep one.")
        elif not best:
            unmatched_names.append(str(key))
        elif (owner := owners.setdefault(best[0], key)).path != key.path:
            report.add_problem(
                sheet.origin,
                f"line {best[0]} fits both {owner.path} and {key.path}. "
                "Give each a row, with its directory in file_name.",
            )
        matched.append(candidates[best[0]] if len(best) == 1 else None)
    unused_rows = [row.file or row.id for row in sheet.rows if row.line not in used]
    if unmatched_names or (unused_rows and require_all_rows):
        report.add_problem(sheet.origin, _describe_mismatch(unused_rows, unmatched_names, keys))
    elif unused_rows:
        report.add_note(sheet.origin, f"{len(unused_rows)} rows are for files that were not given")
    return matched


def _describe_mismatch(row_names: list[str], unmatched_names: list[str], keys: Sequence[SampleKey]) -> str:
    text = "does not match the input."
    for heading, names, others in (
        ("Rows with no file", row_names, unmatched_names or list(map(str, keys))),
        ("Files or samples with no row", unmatched_names, row_names),
    ):
        nearest = {name: match for name in names[:20] for match in get_close_matches(name, others, 1)}
        described = [f"{name} (nearest: {nearest[name]})" if name in nearest else name for name in names]
        text += f" {heading}: {format_list(described, 20)}." if names else ""
    return f"{text} Correct file_name, or add or remove rows."
