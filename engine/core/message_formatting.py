"""Formatting of lists, counts and tables in log and error messages."""

import re
from collections.abc import Iterable, Sequence
from typing import Any


def format_list(names: Iterable[object], max_items: int = 5, separator: str = ", ") -> str:
    """Return text such as `a, b, c and 7 more`."""
    names = list(names)
    if len(names) <= max_items + 1:
        return separator.join(map(str, names))
    return f"{separator.join(map(str, names[:max_items]))} and {len(names) - max_items:,} more"


def format_count(count: int, noun: str) -> str:
    """Return text such as `1 cell` or `1,200 cells`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_natural_sort_key(name: str) -> list[Any]:
    """Return a key that compares digit runs by value, so `day 2` sorts before `day 10`."""
    return [
        (len(token), token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", name))
    ]


def replace_unprintable(text: object) -> str:
    return "".join(character if character.isprintable() else "?" for character in str(text))


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Return one line per row, with left-aligned columns."""
    cells = [list(map(replace_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
