"""Reads a table of populations by markers, in Scyan's and ACDC's format or with signs such as `+`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import combinations
from typing import Any

import numpy as np

from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel
from dgcytof.io.metadata.channel_names import get_antigen_key, get_marker_key
from dgcytof.io.metadata.sheets import Sheet, read_sheet
from dgcytof.io.validation_report import ValidationReport

MAX_POPULATION_COUNT = 500

# ACDC's tables, and those that pandas or R save, have no heading above the names.
_NAME_ALIASES = ("populations", "cell type", "cell types", "subset", "name", "label", "Unnamed: 0", "")
_SPELLINGS = {
    "": ("", "na", "n/a", "nan", "+/-", "-/+", "±"),
    "-": ("-", "\N{MINUS SIGN}", "\N{EN DASH}", "neg", "negative"),
    "lo": ("lo", "low", "dim"),
    "mid": ("mid", "int"),
    "+": ("+", "pos", "positive"),
    "hi": ("hi", "high", "bright", "++"),
}
_SIGNS = {spelling: sign for sign, spellings in _SPELLINGS.items() for spelling in spellings}


@dataclass(frozen=True)
class MarkerTable:
    """`levels` is `populations` x `markers`, from -1 (negative) to 1 (positive), or NaN for any level."""

    origin: str
    populations: tuple[str, ...]
    markers: tuple[str, ...]
    levels: np.ndarray

    def align_levels(self, channels: Sequence[Channel]) -> np.ndarray:
        """Return `levels` with a column for each of `channels`. Raise InputError for an unknown marker."""
        report, levels = ValidationReport(), np.full((len(self.populations), len(channels)), np.nan)
        indices = {get_marker_key(channel.name): index for index, channel in enumerate(channels)}
        indices |= {get_marker_key(channel.marker): index for index, channel in enumerate(channels)}
        used: dict[int, str] = {}
        names = format_list((channel.marker for channel in channels), 60)
        for marker, column in zip(self.markers, self.levels.T, strict=True):
            index = indices.get(get_marker_key(marker), indices.get(get_antigen_key(marker)))
            if index is None:
                closest = get_close_matches(get_marker_key(marker), indices, 1)
                suggestion = "".join(f" The closest is {channels[indices[key]].marker}." for key in closest)
                report.add_problem(
                    self.origin,
                    f"{marker} is not among the inputs' markers ({names})."
                    f"{suggestion} Rename or remove its column, or make it a type marker in --panel.",
                )
            elif used.setdefault(index, marker) != marker:
                report.add_problem(
                    self.origin, f"{used[index]} and {marker} are one marker. Remove one column."
                )
            else:
                levels[:, index] = column
        report.raise_problems()
        return levels


def read_marker_table(source: Any) -> MarkerTable:
    """Read a path or a DataFrame. One InputError lists every problem."""
    if (
        hasattr(source, "rename_axis")
        and source.index.inferred_type == "string"
        and source.index.name is None
    ):
        source = source.rename_axis("population")
    sheet, report = (
        read_sheet(source, {"population": _NAME_ALIASES}, required=["population"]),
        ValidationReport(),
    )
    populations = tuple(" ".join(row["population"].split()) for row in sheet.rows)
    _check_names(sheet, populations, report)
    report.raise_problems()
    columns = {
        name: column
        for name in sheet.columns
        if name != "population" and (column := _parse_column(sheet, name, report))
    }
    report.raise_problems()
    levels = np.array(list(columns.values())).reshape(len(columns), len(populations)).T
    texts = [row[name] for row in sheet.rows for name in columns]
    if (levels == 0).any() and not (levels < 0).any():
        report.add_problem(
            sheet.origin,
            "has 0 but no negative level. Write -1 for negative, and leave a field empty for any level.",
        )
    elif (levels == 0).any() and np.isin(levels, (-1, 0, 1)).all() and not any(map(_get_sign, texts)):
        report.add_warning(
            sheet.origin,
            "has no empty field, so 0 means any level, as in ACDC. For a middle level, write mid",
        )
        levels[levels == 0] = np.nan
    for name in np.array(populations)[np.isnan(levels).all(axis=1)]:
        report.add_problem(sheet.origin, f"{name} has no marker level. Give it one, or remove its row.")
    keys = [row.tobytes() for row in np.nan_to_num(levels, nan=2) + 0.0]
    for first, second in combinations(range(len(keys)), 2):
        if keys[first] == keys[second] and keys.index(keys[first]) == first:
            report.add_problem(
                sheet.origin,
                f"{populations[first]} and {populations[second]} have the same levels, so they cannot be "
                "told apart. Add a marker on which they differ, or remove one row.",
            )
    report.raise_problems()
    report.log_notes()
    is_used = ~np.isnan(levels).all(axis=0)
    markers = tuple(name for name, flag in zip(columns, is_used, strict=True) if flag)
    return MarkerTable(sheet.origin, populations, markers, levels[:, is_used])


def _check_names(sheet: Sheet, populations: Sequence[str], report: ValidationReport) -> None:
    if not 0 < len(populations) <= MAX_POPULATION_COUNT:
        message = (
            f"has {len(populations):,} rows, and needs from 1 to {MAX_POPULATION_COUNT}, one a population."
        )
        report.add_problem(sheet.origin, message)
        return
    first_lines: dict[str, int] = {}
    for line, name in zip(sheet.lines, populations, strict=True):
        if not name:
            report.add_problem(
                sheet.origin, f"line {line} has no population. Name it in a column called population."
            )
        elif (first := first_lines.setdefault(name.casefold(), line)) != line:
            report.add_problem(sheet.origin, f"{name} is on lines {first} and {line}. Keep one row for it.")


def _get_sign(text: str) -> str | None:
    return _SIGNS.get(text.casefold())


def _parse_number(text: str) -> float | None:
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _parse_column(sheet: Sheet, name: str, report: ValidationReport) -> list[float]:
    """Return the column's levels, or an empty list if it holds only other text, such as notes."""
    texts = [row[name] for row in sheet.rows]
    signs = list(map(_get_sign, texts))
    if not any(signs) and all(
        _parse_number(text) is None or sign == "" for text, sign in zip(texts, signs, strict=True)
    ):
        if None in signs:
            report.add_warning(sheet.origin, f"column {name} holds no marker levels, and is not used")
        return []
    # `lo` and `+` are the ends of a marker's range, unless the column also has `-` or `hi`.
    sign_levels = {"": math.nan, "-": -1, "lo": -0.3 if "-" in signs else -1, "mid": 0, "hi": 1}
    sign_levels["+"] = 0.3 if "hi" in signs else 1
    levels = []
    for line, text, sign in zip(sheet.lines, texts, signs, strict=True):
        level = _parse_number(text) if sign is None else sign_levels[sign]
        if level is None or abs(level) > 1:
            report.add_problem(
                sheet.origin,
                f"line {line} has {text[:40]!r} for {name}. Write a number from -1 to 1, one of +, -, hi, "
                "mid and lo, or nothing.",
            )
        levels.append(math.nan if level is None else level)
    return levels
