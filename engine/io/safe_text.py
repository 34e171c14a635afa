"""Escaping of user-supplied text for file names, and for CSV files that a spreadsheet may open."""

from __future__ import annotations

import csv
import hashlib
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.io.atomic_write import atomic_path

if TYPE_CHECKING:
    import pandas as pd

_SIGNED_NUMBER = r"[+-](?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?%?(?![\s\S])"
# Leading apostrophes match too, so that escaping is reversible for every string. JavaScript uses this too.
FORMULA = re.compile(rf"(?!{_SIGNED_NUMBER})['\s]*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")

# Forbidden on Windows, control and bidirectional characters, and a leading or trailing dot or space.
_UNSAFE_CHARACTERS = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|^[. ]|[. ]$'
)
_WINDOWS_DEVICE_NAME = re.compile(
    r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE
)
_MAX_STEM_BYTES = 200


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    """The inverse of `escape_formula`."""
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def write_csv(path: Path, columns: Mapping[str, Iterable[Any]] | pd.DataFrame) -> None:
    """Write a small table atomically."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(encode_csv(columns, path.suffix))


def encode_csv(columns: Mapping[str, Iterable[Any]] | pd.DataFrame, suffix: str) -> bytes:
    """Encode a table in UTF-8, with tabs for `suffix` .tsv. Formulas are escaped; None and NaN are empty."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter="\t" if suffix.lower() == ".tsv" else ",")
    writer.writerow(map(_format_field, columns))
    writer.writerows(zip(*(map(_format_field, values) for _, values in columns.items()), strict=True))
    return buffer.getvalue().encode()


def transpose_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Convert rows to columns, in order of first appearance, with None where a row lacks a column."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _format_field(value: Any) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    text = str(value)
    return "" if text in ("None", "nan", "<NA>") else text


def read_csv(path: Path, text: Collection[str] | None = None) -> pd.DataFrame:
    """Read what `write_csv` wrote. Only an empty field is missing, so `NA` stays a string.

    The columns in `text` (by default, all) are strings, so `007` stays `007`; pandas infers the rest.
    """
    import pandas as pd

    frame = pd.read_csv(
        path,
        dtype=str if text is None else {escape_formula(name): str for name in text},
        keep_default_na=False,
        na_values=[""],
        skip_blank_lines=False,
        float_precision="round_trip",
    ).rename(columns=unescape_formula)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(unescape_formula, na_action="ignore").astype(frame[name].dtype)
    return frame


def make_file_stems(names: Iterable[str]) -> list[str]:
    """Return a file stem for each name: valid on Windows, and unique on a case-insensitive file system.

    A valid name is its own stem. Among colliding names, the first valid one keeps the stem, and the others
    get a hash suffix.
    """
    names = list(names)
    stems = [_sanitize_stem(name) for name in names]
    used_stems: set[str] = set()
    colliding_indices = []
    for index in sorted(range(len(names)), key=lambda index: stems[index] != names[index]):
        if _normalize_stem(stems[index]) in used_stems:
            colliding_indices.append(index)
        used_stems.add(_normalize_stem(stems[index]))
    for index in colliding_indices:
        base, digest = stems[index], names[index].encode(errors="surrogatepass")
        while _normalize_stem(stems[index]) in used_stems:
            digest = hashlib.sha256(digest).digest()
            stems[index] = f"{base}-{digest.hex()[:6]}"
        used_stems.add(_normalize_stem(stems[index]))
    return stems


def _sanitize_stem(name: str) -> str:
    truncated = name.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    stem = _UNSAFE_CHARACTERS.sub("_", truncated)
    return f"_{stem}" if not stem or _WINDOWS_DEVICE_NAME.match(stem) else stem


def _normalize_stem(stem: str) -> str:
    """macOS ignores case and Unicode composition; Windows compares in upper case."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", stem).upper().casefold())
