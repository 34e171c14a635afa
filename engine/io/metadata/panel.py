"""Panel sheets in CATALYST's format: which antibody each channel carries, and which markers gate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel
from dgcytof.io.metadata.channel_names import clean_text, get_role, normalize_name, parse_channel_names
from dgcytof.io.metadata.sheets import read_sheet
from dgcytof.io.metadata.spellings import is_missing_value

COLUMNS = {
    "fcs_colname": (
        "fcs_col_name",
        "fcs_column",
        "colname",
        "channel",
        "channel_name",
        "$PnN",
        "isotope",
        "metal",
    ),
    "antigen": ("marker", "marker_name", "target", "antibody", "$PnS"),
    "marker_class": ("class", "marker_type"),
}
_CLASSES = {"type": "type", "state": "state", "none": "none", "na": "none", "nan": "none", "": "none"}


@dataclass(frozen=True)
class PanelRow:
    """`marker_class` is type, state or none, or empty in a sheet without that column."""

    column: str
    antigen: str
    marker_class: str
    line: int


@dataclass(frozen=True)
class Panel:
    origin: str
    rows: tuple[PanelRow, ...]


def read_panel(source: Any) -> Panel:
    sheet = read_sheet(source, COLUMNS)
    if not {"fcs_colname", "antigen"} & set(sheet.columns):
        raise InputError(f"{sheet.origin}: has no column fcs_colname or antigen. Add them.")
    rows: dict[str, PanelRow] = {}
    for line, cells in zip(sheet.lines, sheet.rows, strict=True):
        column, antigen = (
            "" if is_missing_value(cell := cells.get(name, "")) else cell
            for name in ("fcs_colname", "antigen")
        )
        marker_class = _CLASSES.get(normalize_name(cells["marker_class"])) if "marker_class" in cells else ""
        if marker_class is None:
            raise InputError(
                f"{sheet.origin}: line {line} has marker_class {cells['marker_class']!r}. "
                "Use type, state or none."
            )
        if not column and not antigen:
            raise InputError(f"{sheet.origin}: line {line} has no fcs_colname and no antigen. Fill one in.")
        row = PanelRow(column, antigen, marker_class, line)
        first = rows.setdefault(column or antigen, row)
        if replace(first, line=line) != row:
            raise InputError(
                f"{sheet.origin}: lines {first.line} and {line} both describe {column or antigen}. "
                "Remove one."
            )
    if not rows:
        raise InputError(
            f"{sheet.origin}: has no rows. List the channels; dgcytof inspect can write them out."
        )
    return Panel(sheet.origin, tuple(rows.values()))


def locate_rows(panel: Panel, channels: tuple[Channel, ...]) -> dict[int, PanelRow]:
    """Map channel indices to the rows whose `fcs_colname` names them: by `$PnN`, `$PnS` or mass."""
    lookups: list[dict[object, list[int]]] = [{}, {}, {}, {}]
    for index, channel in enumerate(channels):
        keys = (
            clean_text(channel.name),
            normalize_name(channel.name),
            normalize_name(channel.label),
            channel.mass,
        )
        for lookup, key in zip(lookups, keys, strict=True):
            if key:
                lookup.setdefault(key, []).append(index)
    located: dict[int, PanelRow] = {}
    unlocated = [row for row in panel.rows if row.column]
    for level, lookup in enumerate(lookups):
        pending, unlocated = unlocated, []
        for row in pending:
            key = (
                row.column,
                normalize_name(row.column),
                normalize_name(row.column),
                parse_channel_names(row.column, "").mass,
            )[level]
            unassigned = [index for index in lookup.get(key, []) if index not in located]
            if len(unassigned) == 1:
                located[unassigned[0]] = row
            else:
                unlocated.append(row)
    return located


def apply_panel_row(channel: Channel, row: PanelRow) -> Channel:
    """Return `channel` with the panel's name and role. `none` keeps a role such as DNA or bead."""
    if not row.antigen:
        return replace(channel, role="marker") if row.marker_class in ("type", "state") else channel
    antigen = parse_channel_names(row.antigen, "").antigen
    role = get_role(antigen) if antigen else channel.role
    if row.marker_class in ("type", "state"):
        role = "marker"
    elif role == "marker" and channel.role not in ("marker", "empty"):
        role = channel.role
    return replace(channel, marker=row.antigen, role=role)


def get_type_rows(panel: Panel) -> list[PanelRow]:
    """Return the rows of the markers to train on."""
    rows = [
        row
        for row in panel.rows
        if row.marker_class == "type"
        or (
            not row.marker_class
            and (antigen := parse_channel_names(row.column or row.antigen, row.antigen).antigen)
            and get_role(antigen) == "marker"
        )
    ]
    if len(rows) < 2:
        raise InputError(
            f"{panel.origin}: at least two markers must have marker_class type; it has "
            f"{format_list(row.antigen or row.column for row in rows) or 'none'}. "
            "Mark those that the gates use."
        )
    return rows
