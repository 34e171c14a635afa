"""Reads sheets whose header lists masses: barcode keys and spillover matrices."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from dgcytof.core.errors import InputError
from dgcytof.core.samples import Channel
from dgcytof.io.metadata.channel_names import clean_text, normalize_name, parse_channel_names
from dgcytof.io.metadata.sheets import MAX_TITLE_ROWS, is_summary_row, iterate_parsings
from dgcytof.io.safe_text import unescape_formula

MASS_RANGE = range(75, 210)
"""The masses that a mass cytometer records."""

# R puts an X before a leading digit. Cd112 alone is cadmium here, though elsewhere it is an antigen.
_MASS_PREFIX = re.compile(r"^(X|Cd|Mass\W?)", re.IGNORECASE)
_MAX_HEADER_CELLS = 1000


class MassSheet(NamedTuple):
    """`masses` has None for a column that names no mass. `rows` are as wide as `header`, by line number."""

    origin: str
    header: list[str]
    masses: list[int | None]
    rows: dict[int, list[str]]


def parse_mass(text: str, channels: Sequence[Channel] = ()) -> int | None:
    """Return the mass in `text`, such as 102 or Pd102Di, or else that of the channel with this label."""
    if (number := parse_number(_MASS_PREFIX.sub("", text))) is not None:
        return int(number) if number in MASS_RANGE else None
    if not (key := normalize_name(text)):
        return None
    labelled = (channel.mass for channel in channels if normalize_name(channel.label) == key)
    return parse_channel_names(text, "").mass or next(labelled, None)


def parse_number(text: str) -> float | None:
    """Return a finite number with a decimal point or comma, or a percentage as a fraction."""
    try:
        number = float(text.removesuffix("%").replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    return number / (100 if text.endswith("%") else 1) if math.isfinite(number) else None


def read_mass_sheet(sheet: Any, description: str, channels: Sequence[Channel] = ()) -> MassSheet:
    """Read a path or a DataFrame. The header is the row that names most masses.

    `description` is the expected layout, for the error message. The labels of `channels` may name masses.
    """
    origin = str(sheet) if isinstance(sheet, str | os.PathLike) else "the sheet"
    if hasattr(sheet, "rename_axis") and sheet.index.name is None and sheet.index.dtype.kind not in "iu":
        sheet = sheet.rename_axis("")
    best_count, best = 1, None
    for rows in iterate_parsings(sheet):
        head = list(islice(rows, MAX_TITLE_ROWS))
        for index, (_, cells) in enumerate(head):
            masses = [parse_mass(clean_text(cell), channels) for cell in cells[:_MAX_HEADER_CELLS]]
            if (count := len(set(masses) - {None})) > best_count:
                best_count, best = count, (cells, masses, head[index + 1 :], rows)
    if best is None:
        raise InputError(f"{origin}: has no header that names masses. It must have {description}.")
    header, masses = _clean_cells(best[0][:_MAX_HEADER_CELLS]), best[1]
    if duplicates := [mass for mass in masses if mass and masses.count(mass) > 1]:
        raise InputError(f"{origin}: has two columns for mass {duplicates[0]}. Remove one.")
    body = {line + 1: cells for line, raw in (*best[2], *best[3]) if any(cells := _clean_cells(raw))}
    body = {line: cells for line, cells in body.items() if cells != header and not cells[0].startswith("```")}
    while body and is_summary_row(body[max(body)]):
        body.popitem()
    if not body:
        raise InputError(f"{origin}: has no rows. It must have {description}.")
    # R's write.table gives the header no field for the row names.
    if masses[0] and all(len(cells) == len(header) + 1 and cells[-1] for cells in body.values()):
        header, masses = ["", *header], [None, *masses]
    for line, cells in body.items():
        if any(cells[len(header) :]):
            raise InputError(
                f"{origin}: line {line} has {len(cells)} fields and the header {len(header)}. "
                "Put quotes around a value that holds the separator."
            )
        if len(cells) < len(header) and any(masses[len(cells) :]) and any(cells[1:]):
            raise InputError(
                f"{origin}: line {line} has {len(cells)} fields and the header {len(header)}. Complete it."
            )
        body[line] = (cells + [""] * len(header))[: len(header)]
    return MassSheet(origin, header, masses, body)


def _clean_cells(cells: Sequence[str]) -> list[str]:
    return [unescape_formula(clean_text(cell)) for cell in cells]
