"""Which columns of the sample sheet a report may contain, given that reports are mailed."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

MAX_GROUP_COUNT = 12

_DESIGN_HEADER = re.compile(
    r"condition|treat|stim|group|batch|timepoint|time point|visit|dose|genotype|tissue|status|diagnos|cohort"
)
_PERSONAL_HEADER = re.compile(
    r"name|initials|birth|patient|donor|subject|participant|individual|person|volunteer|operator|physician"
    r"|doctor|address|postcode|phone|mail|comment|\b(id|age|dob|born|mrn|nhs|ssn|zip|notes?)\b"
)
_DONOR_HEADER = re.compile(
    r"(donor|patient|subject|participant|individual|volunteer|animal|mouse) ?(id|no|number|name|code)?"
)
_IDENTIFYING_VALUE = re.compile(
    r"\d+[-/.]\d+[-/.]\d+|\d[- ]?[^\W\d]{3,}[-, ]*(19|20)\d\d|\d,? (19|20)\d\d"  # A date.
    r"|\d{5}|\S@\S"  # A record number, a date without separators, or an email address.
)
_PATH = re.compile(r"^~?/|\\|/.*[^-+]/|/.*\.[A-Za-z]{3,}$")


def select_columns(sheet: Mapping[str, Sequence[str | None]], requested: Sequence[str]) -> list[str]:
    """Return the columns named in `requested` and, if it contains `auto`, those that are safe by default.

    Group sizes alone cannot tell two donors with three visits each from two conditions. So a column is also
    left out if it looks personal, or groups the samples exactly as one that does.
    """
    # Results append `_` to a sheet column that has the name of one of theirs.
    selected = {name for name in sheet if {name, name.rstrip("_")} & (set(requested) - {"auto"})}
    if "auto" in requested:
        personal = {name for name, values in sheet.items() if _looks_personal(name, values)}
        personal_groupings = [_encode_grouping(sheet[name]) for name in personal]
        selected |= {
            name
            for name, values in sheet.items()
            if name not in personal
            and _has_few_groups(values)
            and (
                _DESIGN_HEADER.search(_split_words(name))
                or _encode_grouping(values) not in personal_groupings
            )
        }
    return [name for name in sheet if name in selected]


def find_donor_column(names: Iterable[str]) -> str | None:
    return next((name for name in names if _DONOR_HEADER.fullmatch(_split_words(name).strip())), None)


def _has_few_groups(values: Sequence[str | None]) -> bool:
    """The square root excludes the larger factor of a paired design, which is usually the donor."""
    sizes = Counter(value for value in values if value is not None)
    max_count = min(MAX_GROUP_COUNT, math.ceil(math.sqrt(len(values))))
    return 2 <= len(sizes) <= max_count and min(sizes.values()) >= 2


def _looks_personal(name: str, values: Sequence[str | None]) -> bool:
    header, levels = _split_words(name), set(filter(None, values))
    if any(map(_PATH.search, levels)):
        return True
    if name != "batch" and any(map(_IDENTIFYING_VALUE.search, levels)):  # Batches are often named by date.
        return True
    if _DESIGN_HEADER.search(header):
        return False
    return bool(_PERSONAL_HEADER.search(header)) or any(map(_looks_like_full_name, levels))


def _looks_like_full_name(value: str) -> bool:
    words = re.split(r"[\s,._]+", value.strip())
    return sum(len(word) > 1 and word.istitle() and word.replace("-", "").isalpha() for word in words) >= 2


def _split_words(header: str) -> str:
    """Convert `patientID` or `patient_id` to `patient id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", header).lower()


def _encode_grouping(values: Sequence[str | None]) -> list[int]:
    """Number the values in order of first appearance, so that equal partitions compare equal."""
    codes: dict[str | None, int] = {}
    return [codes.setdefault(value, len(codes)) for value in values]
