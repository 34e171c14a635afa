"""Numbers written as text, with a decimal point or a decimal comma."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

MISSING_VALUES = ("", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "null", "None", "<NA>")
"""Spellings of a missing value. Such a cell is NaN, and its event is removed and counted."""

_VOTES = 9
_SPACES = " \xa0\u202f\u2009'\u2019"
_ANY_NUMBER = re.compile(rf"[-+\u2212]?([.,]?\d[\d.,{_SPACES}]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_NUMBER_WITH_MARK = re.compile(r"[-+\u2212]?\d*[.,][\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")


def is_numeric_text(cell: str) -> bool:
    return bool(_ANY_NUMBER.fullmatch(cell))


def is_numeric_column(cells: Sequence[str]) -> bool:
    """Return whether most of the first values are numbers. An empty column counts as numeric."""
    if len(cells) > 2 and all(map(_ANY_NUMBER.fullmatch, cells[:2])):
        return True
    non_empty = (cell for cell in cells if cell not in MISSING_VALUES and not cell.startswith("#"))
    votes = list(map(is_numeric_text, islice(non_empty, _VOTES)))
    return sum(votes) * 2 >= len(votes)


@dataclass(frozen=True)
class Notation:
    """The decimal mark. Thousands separators are accepted only if it `is_certain`."""

    decimal: str = "."
    is_certain: bool = False

    @staticmethod
    def infer(cells: Iterable[str], delimiter: str) -> Notation:
        """Infer the notation. Raise ValueError with the cell if 1,234 could be a fraction or thousands."""
        votes, ambiguous_cell = {".": 0, ",": 0}, ""
        for cell in cells:
            unspaced = re.sub(f"[{_SPACES}]", "", cell)
            if _AMBIGUOUS_NUMBER.fullmatch(unspaced):
                if "," in unspaced or delimiter == ";":
                    ambiguous_cell = cell
            elif _NUMBER_WITH_MARK.fullmatch(unspaced):
                last = "." if unspaced.rfind(".") > unspaced.rfind(",") else ","
                votes[last if unspaced.count(last) == 1 else ".,".replace(last, "")] += 1
                if max(votes.values()) == _VOTES:
                    break
        if any(votes.values()):
            return Notation(max(votes, key=votes.__getitem__), is_certain=True)
        if ambiguous_cell:
            raise ValueError(ambiguous_cell)
        return Notation()

    def parse(self, column: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return an Arrow string column as float64, and the rows that are neither a number nor missing."""
        import pyarrow as pa
        import pyarrow.compute as pc

        text = pc.replace_substring(pc.utf8_trim(pc.fill_null(column, ""), " \t\xa0\0"), "\u2212", "-")
        marks = _SPACES + (".,".replace(self.decimal, "") if self.is_certain else "")
        integer_part, point = rf"(\d+|[1-9]\d{{0,2}}([{marks}]\d{{3}})+)", f"[{self.decimal}]"
        pattern = rf"^[-+]?(({integer_part}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|nan|inf(inity)?)$"
        is_valid = pc.match_substring_regex(text, pattern, ignore_case=True)
        digits = pc.replace_substring(pc.replace_substring_regex(text, f"[{marks}]", ""), self.decimal, ".")
        numbers = pc.if_else(is_valid, digits, "nan").cast(pa.float64())
        is_invalid = pc.invert(pc.or_(is_valid, pc.is_in(text, pa.array(MISSING_VALUES))))
        return np.asarray(numbers), np.flatnonzero(np.asarray(is_invalid))
