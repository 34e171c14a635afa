"""Results as Markdown tables and JSON. A row is a dictionary whose keys are the column headings."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]


def format_value(heading: str, value: Any) -> str:
    """Format a fraction to 3 significant digits, or an F1 score to 4 decimals. None and NaN are empty."""
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if "F1" in heading:
        return f"{value:.4f}"
    if float(value).is_integer() or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}" if abs(value) > 1e-6 else f"{value:.2g}"


def format_table(rows: Sequence[Row]) -> str:
    """Return `rows` as Markdown. Dictionaries and lists are details for the JSON file, and are omitted."""
    headings = list({key: None for row in rows for key in row if not isinstance(row[key], dict | list)})
    lines = [headings, ["---"] * len(headings)]
    lines += [[format_value(heading, row.get(heading)) for heading in headings] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_tables(tables: Mapping[str, Sequence[Row]]) -> str:
    return "\n".join(f"## {name}\n\n{format_table(rows)}" for name, rows in tables.items())


def load_tables(stem: Path) -> dict[str, list[Row]]:
    path = stem.with_suffix(".json")
    return json.loads(path.read_text()) if path.exists() else {}


def save_tables(stem: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Add `tables` to `stem`.json and `stem`.md, replacing those of the same name."""
    merged = load_tables(stem) | dict(tables)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(merged, indent=1, default=lambda x: x.item()) + "\n")
    stem.with_suffix(".md").write_text(format_tables(merged))


def publish_tables(stem: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Save and print `tables`."""
    save_tables(stem, tables)
    print(format_tables(tables), flush=True)
