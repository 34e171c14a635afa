"""Barcode keys in the format of CATALYST and premessa: a row per sample, and a column per mass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.samples import Channel
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.metadata.mass_sheets import MassSheet, parse_number, read_mass_sheet

MAX_BARCODE_COUNT = 4096
MAX_MASS_COUNT = 62
"""A barcode is a bit mask in an int64."""

_LAYOUT = "a row per sample, with its name and then 0 or 1 under each mass (102, 104, ...)"
_NAME_COLUMNS = ("sampleid", "sample", "samplename", "name")
_CUTOFF_COLUMNS = ("cutoff", "sepcutoff", "separationcutoff")
_STATES = {
    **dict.fromkeys(["x", "+", "true", "t", "yes", "y"], 1.0),
    **dict.fromkeys(["", "-", "false", "f", "no", "n"], 0.0),
}


class BarcodeKey(NamedTuple):
    """`codes` is a boolean matrix of `samples` x `masses`. `cutoffs` has NaN where the key states none.

    `details` are the key's other columns.
    """

    origin: str
    samples: list[str]
    masses: list[int]
    codes: np.ndarray
    cutoffs: np.ndarray
    details: dict[str, list[str]]


def read_barcode_key(source: Any, channels: Sequence[Channel] = ()) -> BarcodeKey:
    """Read a path or a DataFrame. A column may be named by the label of one of `channels`."""
    sheet = read_mass_sheet(source, _LAYOUT, channels)
    origin, rows = sheet.origin, sheet.rows
    mass_columns = {column: mass for column, mass in enumerate(sheet.masses) if mass}
    if len(rows) > MAX_BARCODE_COUNT or len(mass_columns) > MAX_MASS_COUNT:
        raise InputError(
            f"{origin}: has {len(rows):,} barcodes of {len(mass_columns)} masses, and the limits are "
            f"{MAX_BARCODE_COUNT:,} and {MAX_MASS_COUNT}. Is it the right file?"
        )
    other_columns = {
        column: normalize_name(name)
        for column, name in enumerate(sheet.header)
        if column not in mass_columns and any(cells[column] for cells in rows.values())
    }
    cutoff_column = next((column for column, key in other_columns.items() if key in _CUTOFF_COLUMNS), None)
    candidates = [column for column in other_columns if column != cutoff_column]
    if not candidates:
        raise InputError(f"{origin}: has no column of sample names. It must have {_LAYOUT}.")
    name_column = _find_name_column(sheet, candidates)

    codes = np.array([[_parse_state(sheet, line, column) for column in mass_columns] for line in rows])
    for column in set(candidates) - {name_column}:
        _check_is_not_barcode(sheet, column, codes)
    first_lines: dict[object, int] = {}
    for (line, cells), code in zip(rows.items(), codes, strict=True):
        if not cells[name_column]:
            raise InputError(f"{origin}: line {line} has no sample name. Fill it in, or remove the line.")
        if not any(cells[column] for column in mass_columns):
            raise InputError(f"{origin}: line {line} has no barcode. Fill it in, or remove the line.")
        for value, kind in ((cells[name_column], f"name {cells[name_column]}"), (code.tobytes(), "barcode")):
            if (first := first_lines.setdefault(value, line)) != line:
                raise InputError(f"{origin}: lines {first} and {line} have the same {kind}. Correct one.")
    return BarcodeKey(
        origin,
        [cells[name_column] for cells in rows.values()],
        list(mass_columns.values()),
        codes,
        np.array([_parse_cutoff(sheet, line, cutoff_column) for line in rows]),
        {
            sheet.header[column]: [cells[column] for cells in rows.values()]
            for column in candidates
            if column != name_column and sheet.header[column]
        },
    )


def _find_name_column(sheet: MassSheet, candidates: Sequence[int]) -> int:
    """Prefer a column that is called so, and then the first that does not merely number the rows."""
    keys = [normalize_name(sheet.header[column]) for column in candidates]
    named = [candidates[keys.index(key)] for key in _NAME_COLUMNS if key in keys]
    unnumbered = [
        column
        for column in candidates
        if sheet.header[column] or not all(cells[column].isdecimal() for cells in sheet.rows.values())
    ]
    return [*named, *unnumbered, *candidates][0]


def _check_is_not_barcode(sheet: MassSheet, column: int, codes: np.ndarray) -> None:
    """Raise for a column of 0 and 1 that precedes a mass, or that gives all `codes` as many positives."""
    states = [
        _STATES.get(cells[column].lower(), parse_number(cells[column])) for cells in sheet.rows.values()
    ]
    if set(states) == {0, 1} and (
        any(sheet.masses[column:]) or np.ptp(codes.sum(axis=1) + np.array(states)) == 0
    ):
        raise InputError(
            f"{sheet.origin}: column {column + 1} looks like part of the barcodes, but its header "
            f"{sheet.header[column][:20]!r} names no mass. Give its mass, or remove the column."
        )


def _parse_state(sheet: MassSheet, line: int, column: int) -> bool:
    text = sheet.rows[line][column]
    if (state := _STATES.get(text.lower(), parse_number(text))) not in (0, 1):
        raise InputError(
            f"{sheet.origin}: line {line} has {text[:20]!r} under {sheet.header[column]}. Use 0 or 1."
        )
    return bool(state)


def _parse_cutoff(sheet: MassSheet, line: int, column: int | None) -> float:
    text = "" if column is None else sheet.rows[line][column]
    if text.lower() in ("", "na", "auto"):
        return np.nan
    if (cutoff := parse_number(text)) is None or not 0 <= cutoff <= 1:
        raise InputError(
            f"{sheet.origin}: line {line} has cutoff {text[:20]!r}. Give a number from 0 to 1, or none."
        )
    return cutoff
