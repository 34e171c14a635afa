"""Makes the keywords of a written FCS file conform to the standard."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import datetime

from dgcytof.core.version import __version__
from dgcytof.io.result_files import make_unique_names

# These say how the stored numbers become linear, compensated values, or what range they had.
_STORAGE_KEYWORD = re.compile(
    r"\$(BYTEORD|DATATYPE|MODE|PAR|TOT|UNICODE|P\d+(B|E|G|R|DATATYPE))|\$?(SPILL|SPILLOVER|COMP)"
    r"|FLOWCORE_\$P\d+RM(IN|AX)",
    re.IGNORECASE,
)
_UNPADDED_KEYWORD = re.compile(
    r"\$(ABRT|BYTEORD|DATATYPE|LOST|MODE|PAR|TIMESTEP|TOT|VOL|P\d+([BEGLOPRV]|DATATYPE))", re.IGNORECASE
)
# `strftime` would follow the locale.
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")


def update_keywords(pairs: Iterable[tuple[str, str]], changes: Mapping[str, str]) -> dict[str, str]:
    """Apply `changes` to the keyword `pairs`. Keys are compared without case, and keep their spelling."""
    spellings: dict[str, str] = {}
    return {spellings.setdefault(key.upper(), key): value for key, value in (*pairs, *changes.items())}


def build_modification_keywords(originality: str) -> dict[str, str]:
    """Return the keywords which state that dgcytof has now changed a data set."""
    now = datetime.now()
    return {
        "$ORIGINALITY": originality,
        "$LAST_MODIFIED": f"{now:%d}-{_MONTHS[now.month - 1]}-{now:%Y %H:%M:%S}",
        "$LAST_MODIFIER": f"dgcytof {__version__}",
    }


def derive_keywords(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return an input's keyword `pairs` for a float32 file of its linear, compensated or changed values."""
    kept_pairs = [
        (_convert_to_unicode(key), _convert_to_unicode(value))
        for key, value in pairs
        if not _STORAGE_KEYWORD.fullmatch(key)
    ]
    return update_keywords(kept_pairs, build_modification_keywords("DataModified"))


def _convert_to_unicode(text: str) -> str:
    """FCS 3.1 requires UTF-8. Surrogates represent other bytes of an input, which are taken as Latin-1."""
    return text if text.isascii() else re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) & 0xFF), text)


def conform_keywords(keywords: Mapping[str, str], version: str) -> dict[str, str]:
    """Return `keywords` without padded numbers, and with `$PnN` and `$PnE` that FCS `version` allows."""
    pairs = [
        (key, "".join(value.split()) if is_unpadded else value)
        for key, value in keywords.items()
        if not (is_unpadded := _UNPADDED_KEYWORD.fullmatch(key)) or value.strip()
    ]
    values = {key.upper(): value for key, value in pairs}
    numbers = range(1, int(values["$PAR"]) + 1)
    changes = {}
    for number in numbers:
        is_float = values.get(f"$P{number}DATATYPE", values["$DATATYPE"]).upper() in ("F", "D")
        amplification = "0,0" if is_float else values.get(f"$P{number}E", "0,0")
        if version >= "3.1":  # A logarithmic channel's offset of 0 means 1, and is no longer allowed.
            amplification = re.sub(r"^([\d.]*[1-9][\d.]*),[0.]+$", r"\1,1", amplification)
        changes[f"$P{number}E"] = amplification
    if version >= "3.1":
        names = [values.get(f"$P{number}N", "").strip() or f"P{number}" for number in numbers]
        # `$SPILLOVER` separates channel names with commas, so they are unique and hold none.
        valid_names = make_unique_names((name.replace(",", "_") for name in names), ())
        for number, name, valid_name in zip(numbers, names, valid_names, strict=True):
            changes[f"$P{number}N"] = valid_name
            if valid_name != name and not values.get(f"$P{number}S", "").strip():
                changes[f"$P{number}S"] = name
    return update_keywords(pairs, changes)
