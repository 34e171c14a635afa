"""Spillover matrices in CATALYST's format: a row per emitting metal, and a column per receiving one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.io.metadata.channel_names import parse_channel_names
from dgcytof.io.metadata.mass_sheets import MassSheet, parse_mass, parse_number, read_mass_sheet
from dgcytof.io.safe_text import write_csv
from dgcytof.stages.preprocess.spillover import OXIDE_SHIFT, Metal, Spillover

_LAYOUT = "a row per emitting metal, with its name and then a fraction under each receiving metal"
_MIN_REVERSED_OXIDE_COUNT = 3


def read_spillover_sheet(source: Any) -> Spillover:
    """Read a path or a DataFrame, in fractions or percentages. An empty cell is 0, or 1 on the diagonal."""
    sheet = read_mass_sheet(source, _LAYOUT)
    columns = [column for column, mass in enumerate(sheet.masses) if mass]
    receivers = tuple(_create_metal(sheet.header[column], sheet.masses[column] or 0) for column in columns)
    emitters = _read_emitters(sheet, receivers)
    for column, name in enumerate(sheet.header):
        if column not in columns and any(
            (parse_number(cells[column]) or 0) % 1 for cells in sheet.rows.values()
        ):
            raise InputError(
                f"{sheet.origin}: column {column + 1} holds fractions, but its header {name[:20]!r} names no "
                "metal. Give its metal, or remove the column."
            )
    fractions = np.array(
        [[_parse_fraction(sheet, line, column) for column in columns] for line in sheet.rows]
    )
    shifts = np.array([[receiver.mass - emitter.mass for receiver in receivers] for emitter in emitters])

    is_diagonal = shifts == 0
    diagonal = fractions[is_diagonal]
    if (diagonal == 100).any():
        fractions, diagonal = fractions / 100, diagonal / 100
    if not (diagonal == 1).any() and fractions.any() and "%" not in str(sheet.rows):
        raise InputError(
            f"{sheet.origin}: its diagonal is neither 1 nor 100, so its values may be fractions or "
            "percentages. Fill in the diagonal."
        )
    fractions[is_diagonal] = np.where(diagonal == 0, 1, diagonal)
    is_invalid = np.where(is_diagonal, abs(fractions - 1) > 1e-6, (fractions < 0) | (fractions >= 1))
    for row, column in np.argwhere(is_invalid)[:1]:
        raise InputError(
            f"{sheet.origin}: {emitters[row].name} into {receivers[column].name} is "
            f"{fractions[row, column]:g}. A spillover matrix has 1 on its diagonal and fractions from 0 to 1 "
            "elsewhere; a compensation matrix, its inverse, cannot be used."
        )
    above, below = (np.count_nonzero(fractions[shifts == shift]) for shift in (OXIDE_SHIFT, -OXIDE_SHIFT))
    if below >= _MIN_REVERSED_OXIDE_COUNT and not above:
        raise InputError(
            f"{sheet.origin}: its oxides lie {OXIDE_SHIFT} masses below their metals, not above, so it is "
            f"transposed. It must have {_LAYOUT}."
        )
    return Spillover(emitters, receivers, fractions)


def write_spillover_sheet(path: Path, spillover: Spillover) -> None:
    names = (metal.name for metal in spillover.receivers)
    columns = dict(zip(names, spillover.fractions.T.tolist(), strict=True))
    write_csv(path, {"from": [metal.name for metal in spillover.emitters], **columns})


def _create_metal(name: str, mass: int) -> Metal:
    return Metal(name, parse_channel_names(name, "").element, mass)


def _read_emitters(sheet: MassSheet, receivers: tuple[Metal, ...]) -> tuple[Metal, ...]:
    """A square matrix needs no row names."""
    name_columns = [
        column
        for column, mass in enumerate(sheet.masses)
        if not mass and any(parse_mass(cells[column]) for cells in sheet.rows.values())
    ]
    if not name_columns:
        if len(sheet.rows) == len(receivers):
            return receivers
        raise InputError(f"{sheet.origin}: its rows name no metals. It must have {_LAYOUT}.")
    emitters: dict[int, Metal] = {}
    for line, cells in sheet.rows.items():
        name = cells[name_columns[-1]]
        if not (mass := parse_mass(name)) or mass in emitters:
            cause = f"repeats mass {mass}" if mass else f"starts with {name[:40]!r}, which is not a metal"
            raise InputError(f"{sheet.origin}: line {line} {cause}. Correct it, or remove the line.")
        emitters[mass] = _create_metal(name, mass)
    return tuple(emitters.values())


def _parse_fraction(sheet: MassSheet, line: int, column: int) -> float:
    text = sheet.rows[line][column]
    if (fraction := 0.0 if text in ("", "NA", "-") else parse_number(text)) is None:
        raise InputError(
            f"{sheet.origin}: line {line} has {text[:20]!r} under {sheet.header[column]}. Give a number."
        )
    return fraction
