"""The HEADER and TEXT segments of an FCS file, versions 2.0 to 3.2."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from io import FileIO
from itertools import pairwise
from pathlib import Path

from dgcytof.core.errors import InputError
from dgcytof.io.file_access import FileSignature, open_input_file

MAX_TEXT_BYTES = 16 << 20
HEADER_BYTES = 58
EXPORT_AGAIN = "Copy or export the file again."

_VERSIONS = ("2.0", "3.0", "3.1", "3.2")
_SPILLOVER_KEYWORDS = ("$SPILLOVER", "SPILL", "$SPILL", "SPILLOVER")
_PANEL_KEYWORD = r"\$(P\d+([BEGNS]|(DATA)?TYPE)|PAR|MODE|BYTEORD|DATATYPE)|\$?SPILL(OVER)?"
# The keywords that affect events or channel names. An ambiguity in any other changes no result.
_CRITICAL_KEYWORD = re.compile(rf"{_PANEL_KEYWORD}|\$TOT|\$BEGINDATA", re.IGNORECASE)


def get_population_keyword(number: int | str, code: str) -> str:
    """Return dgcytof's own keyword, whose value is the name of `code` in channel `number`."""
    return f"P{number}POPULATION{code}"


@lru_cache(maxsize=16)
def _index_keywords(joined_names: str, delimiter: str) -> tuple[dict[str, int], list[int], list[int], bool]:
    """Return the indices by upper-case keyword, of the panel's keywords and of `$PnR`, and whether any
    `$PnDATATYPE` is present.
    """
    keys = [name.upper().strip() for name in joined_names.split(delimiter)] if joined_names else []
    indices = {key: index for index, key in enumerate(keys)}
    panel_indices = [index for key, index in indices.items() if re.fullmatch(_PANEL_KEYWORD, key)]
    range_indices = [index for key, index in indices.items() if re.fullmatch(r"\$P\d+R", key)]
    return indices, panel_indices, range_indices, any(re.fullmatch(r"\$P\d+DATATYPE", key) for key in keys)


@dataclass
class Header:
    """The keywords of the data set that starts at byte `offset`, to which its own offsets are relative.

    `names` and `values` are as written, in order; bytes that are not UTF-8 are kept as surrogates. The spans
    are the first and last byte of each segment according to the HEADER, or 0. `panel_key` is equal for files
    whose channels have the same names, format and linearization.
    """

    path: Path
    signature: FileSignature
    offset: int
    version: str
    delimiter: str
    text_span: tuple[int, int]
    data_span: tuple[int, int]
    names: list[str]
    values: list[str]

    def __post_init__(self) -> None:
        joined_names = self.delimiter.join(self.names)
        self._indices, panel_indices, range_indices, has_channel_datatypes = _index_keywords(
            joined_names, self.delimiter
        )
        for name, value in self.pairs if len(self._indices) < len(self.names) else ():
            last_value = self.get_value(key := name.upper().strip())
            if value.strip() != last_value.strip() and _CRITICAL_KEYWORD.fullmatch(key):
                raise InputError(
                    f"{self.path}: keyword {key} is given twice, as {value[:40]!r} and {last_value[:40]!r}. "
                    f"{EXPORT_AGAIN}"
                )
        # Only integers depend on `$PnR`. For floats, many programs write each file's own maximum there.
        is_float = self.get_value("$DATATYPE") in ("F", "D") and not has_channel_datatypes
        panel_values = map(
            self.values.__getitem__, panel_indices if is_float else panel_indices + range_indices
        )
        self.panel_key = self.version, joined_names, *panel_values

    def get_value(self, key: str, default: str = "") -> str:
        return self.values[self._indices[key]] if key in self._indices else default

    def get_channel_values(self, suffix: str, count: int) -> list[str]:
        """Return the value of `$Pn<suffix>` for each of `count` channels."""
        return [self.get_value(f"$P{number}{suffix}") for number in range(1, count + 1)]

    @property
    def keywords(self) -> dict[str, str]:
        return {key: self.values[index] for key, index in self._indices.items()}

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return list(zip(self.names, self.values, strict=True))

    @property
    def spillover(self) -> str:
        return next(filter(str.strip, map(self.get_value, _SPILLOVER_KEYWORDS)), "")


def read_header(path: Path, offset: int = 0) -> Header:
    """Read the data set that starts at byte `offset`."""
    with open_input_file(path) as file:
        signature = FileSignature.from_file(file)
        head = os.pread(file.fileno(), HEADER_BYTES, offset)
        version = head[3:6].decode("ascii", "replace")
        if head[:3] != b"FCS" or version not in _VERSIONS:
            description = f"starts with {head[:6]!r}" if head else "is empty"
            raise InputError(
                f"{path}: not an FCS file of version 2.0 to 3.2: it {description}. {EXPORT_AGAIN}"
            )
        first, last, *data = (parse_count(head[index : index + 8]) or 0 for index in (10, 18, 26, 34))
        if not HEADER_BYTES <= first < last:
            raise InputError(f"{path}: the HEADER does not say where the keywords are. {EXPORT_AGAIN}")
        text = _read_segment(file, path, signature, offset + first, offset + last)
        spans = (first, last), (data[0], data[1])
        header = Header(path, signature, offset, version, text[0], *spans, *_split_text(text, path))

        begin, end = (parse_count(header.get_value(key, "0")) or 0 for key in ("$BEGINSTEXT", "$ENDSTEXT"))
        # Some instruments point these at the primary TEXT, or at an attachment that holds no keywords.
        is_separate = HEADER_BYTES <= begin < end and not first <= begin <= last
        if is_separate and _read_byte(file, offset + begin) == _read_byte(file, offset + first):
            supplement = _read_segment(file, path, signature, offset + begin, offset + end)
            names, values = _split_text(supplement, path)
            return replace(header, names=header.names + names, values=header.values + values)
    return header


def parse_count(text: str | bytes) -> int | None:
    """Return the value of a count or an offset, or None if `text` is not one."""
    try:
        number = int(text)
    except ValueError:
        return None
    return number if 0 <= number < 1 << 62 else None


def _read_byte(file: FileIO, offset: int) -> bytes:
    file.seek(min(offset, FileSignature.from_file(file).size))
    return file.read(1)


def _read_segment(file: FileIO, path: Path, signature: FileSignature, first: int, last: int) -> str:
    if last - first >= MAX_TEXT_BYTES:
        raise InputError(
            f"{path}: its keywords take {last - first + 1:,} bytes, and the limit is {MAX_TEXT_BYTES:,}. "
            "Export it without the embedded workspace."
        )
    if last > signature.size:
        raise InputError(
            f"{path}: is truncated: its keywords end at byte {last:,} of {signature.size:,}. {EXPORT_AGAIN}"
        )
    return os.pread(file.fileno(), last - first + 1, first).decode("utf-8", "surrogateescape")


def _split_text(text: str, path: Path) -> tuple[list[str], list[str]]:
    """Split TEXT into keywords and values.

    The standard doubles a delimiter inside a value and forbids empty values, which instruments write
    anyway. A doubled delimiter directly after a keyword is an empty value, and elsewhere an escape.
    """
    delimiter = text[0]
    body = text[1:].rstrip(" \0\r\n".replace(delimiter, ""))
    if delimiter * 2 in body:
        names, values, remainder = _split_escaped_text(body, delimiter, path)
    else:
        fields = body.removesuffix(delimiter).split(delimiter)
        remainder = fields.pop() if len(fields) % 2 else ""
        names, values = fields[::2], fields[1::2]
    if "\0$" in "\0".join(values):
        for index, value in enumerate(values):
            if (
                index
                and not names[index].startswith("$")
                and _CRITICAL_KEYWORD.fullmatch(value)
                and value[0] == "$"
            ):
                raise InputError(
                    f"{path}: keyword {names[index - 1]!r} can be read two ways: its value is "
                    f"{values[index - 1]!r} or {values[index - 1] + delimiter + names[index]!r}. "
                    f"Export the file again with no {delimiter!r} in that value."
                )
    # The remainder is at most one byte of DATA, if the end offset of TEXT is one too high.
    if _CRITICAL_KEYWORD.fullmatch(remainder):
        raise InputError(f"{path}: keyword {remainder!r} has no value. {EXPORT_AGAIN}")
    return names, values


def _split_escaped_text(body: str, delimiter: str, path: Path) -> tuple[list[str], list[str], str]:
    escaped = re.escape(delimiter)
    pair = f"([^{escaped}]++){escaped}((?:[^{escaped}]++|{escaped}{escaped})*+)(?:{escaped}|\\Z)"
    matches = re.findall(f"{pair}|(.+)", body, re.DOTALL)
    remainder = matches.pop()[2] if matches[-1][2] else ""
    for (previous_name, previous_value, _), (name, _, _) in pairwise(matches):
        if not previous_value and "$" not in previous_name[0] + name[0] and _CRITICAL_KEYWORD.fullmatch(name):
            raise InputError(
                f"{path}: keyword {previous_name!r} can be read two ways: as empty and followed by {name!r}, "
                f"or as part of {previous_name + delimiter + name!r}. Export the file again with a value."
            )
    values = [value.replace(delimiter * 2, delimiter) for _, value, _ in matches]
    return [name for name, _, _ in matches], values, remainder
