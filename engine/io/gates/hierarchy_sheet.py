"""The sheet of `--hierarchy`, with the columns `population` and `parent`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Any

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list, get_natural_sort_key
from dgcytof.io.gates.labelled_cells import parse_population_name
from dgcytof.io.metadata.sample_sheet import parse_optional
from dgcytof.io.metadata.sheets import Sheet, read_sheet
from dgcytof.io.validation_report import ValidationReport

_COLUMNS = {
    "population": ("gate", "label", "cell_type", "child"),
    "parent": ("parent_gate", "parent_population"),
}
MAX_ROWS = 10_000


def read_hierarchy_sheet(source: Any) -> Sheet:
    sheet = read_sheet(source, _COLUMNS, tuple(_COLUMNS))
    if not 0 < len(sheet.rows) <= MAX_ROWS:
        raise InputError(
            f"{sheet.origin}: has {len(sheet.rows):,} rows, and a hierarchy needs 1 to {MAX_ROWS:,}. "
            "Give one row for each population that has a parent."
        )
    return sheet


def apply_hierarchy_sheet(
    sheet: Sheet, populations: Collection[str], parents: Mapping[str, str]
) -> dict[str, str]:
    """Return `parents`, the tree that the inputs have, with each row's parent in place of the gate's own.

    A row's population is one of `populations`, a gate of `parents`, or the parent in another row. Raise
    InputError for any other, for two parents of one population, and for a cycle.
    """
    known_names = sorted({*populations, *parents, *parents.values()}, key=get_natural_sort_key)
    spellings: dict[str, list[str]] = {}
    for name in known_names:
        spellings.setdefault(_fold_name(name), []).append(name)

    def resolve_name(text: str, is_parent: bool) -> str:
        """Letter case and spacing do not count. A new parent is named by its first spelling."""
        if text in known_names:
            return text
        if not (name := parse_population_name(parse_optional(text) or "")):
            return ""
        if is_parent and (key := _fold_name(name)) != "root":
            spellings.setdefault(key, [name])
        matches = spellings.get(_fold_name(name), [])
        return matches[0] if len(matches) == 1 else "" if _fold_name(name) == "root" else name

    row_parents = [resolve_name(row["parent"], True) for row in sheet.rows]
    valid_names = {*known_names, *row_parents} - {""}
    report, first_rows = ValidationReport(), dict[str, tuple[int, str]]()
    for line, row, parent in zip(sheet.lines, sheet.rows, row_parents, strict=True):
        if (name := resolve_name(row["population"], False)) in valid_names:
            first_line, first_parent = first_rows.setdefault(name, (line, parent))
            if first_parent != parent:
                report.add_problem(
                    sheet.origin,
                    f"{name} has two parents: {first_parent or 'none'} (line {first_line}) and "
                    f"{parent or 'none'} (line {line}). Keep the innermost one.",
                )
        elif name or parent:
            closest = get_close_matches(name, known_names, 1)
            advice = f"Did you mean {closest[0]}?" if closest else f"It has {format_list(known_names, 10)}."
            report.add_problem(
                sheet.origin,
                f"line {line}: {row['population']!r} is not a population of the reference, nor the parent in "
                f"another row. {advice}",
            )
    report.raise_problems()
    merged = {**parents, **{name: parent for name, (_, parent) in first_rows.items()}}
    merged = {name: parent for name, parent in merged.items() if parent}
    try:
        TopologicalSorter({name: [parent] for name, parent in merged.items()}).prepare()
    except CycleError as error:
        raise InputError(
            f"{sheet.origin}: the parents form a cycle: {' > '.join(error.args[1])}. "
            "Leave the parent of a top-level gate empty."
        ) from None
    return merged


def _fold_name(name: str) -> str:
    """Punctuation is kept, since `CD4+` and `CD4-` differ."""
    return " ".join(name.casefold().split())
