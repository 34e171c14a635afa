"""How people type values into sheets: missing values, summary rows, and variants of one name."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list

SUMMARY_ROW_LABEL = r"(?:(?:grand |sub ?)?totals?|sum|mean|average):?"
"""A pattern for the label of the row that a spreadsheet's user adds below the data."""

_MISSING_VALUE = re.compile(r"|#?n[/.]?a\.?|<na>|nan|null", re.IGNORECASE)
# A separator between digits (1-11, 11-1) or at an end (CD4-) is significant.
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])")


def is_missing_value(text: str) -> bool:
    """Return whether `text` states no value. `none` and `-` do, as levels of a treatment."""
    return bool(_MISSING_VALUE.fullmatch(text))


def describe_spelling_variants(values: Iterable[str | None], column: str) -> str:
    """Return a message on the `values` that differ only in letter case or punctuation, or ""."""
    spellings = defaultdict(list)
    for value in dict.fromkeys(values):
        if value and not is_missing_value(value):
            key = _SEPARATOR.sub("", unicodedata.normalize("NFKC", value)).casefold().rstrip(".")
            spellings[key].append(repr(value))
    variants = [" and ".join(group) for group in spellings.values() if len(group) > 1]
    if not variants:
        return ""
    return (
        f"column {column} has values that differ only in letter case or punctuation: "
        f"{format_list(variants, separator='; ')}. Spell them alike if they are one value, or rename one"
    )


def check_spellings(values: Iterable[str | None], column: str, origin: str) -> None:
    """Raise InputError if two `values` of a column that groups samples may be spellings of one."""
    if message := describe_spelling_variants(values, column):
        raise InputError(f"{origin}: {message}.")
