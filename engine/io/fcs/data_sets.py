"""The data sets of one FCS file, which `$NEXTDATA` links: usually the wells of a plate."""

from __future__ import annotations

import os

from dgcytof.core.errors import InputError
from dgcytof.io.fcs.header import Header, parse_count, read_header
from dgcytof.io.fcs.source import FcsSource, create_fcs_source
from dgcytof.io.file_access import open_input_file
from dgcytof.io.metadata.channel_names import clean_text

MAX_DATA_SETS = 20_000
_NAME_KEYWORDS = ("$WELLID", "WELL ID", "GTI$WELL", "$SMNO", "TUBE NAME", "$SRC")


def open_data_sets(first: FcsSource, compensate: bool) -> dict[str, FcsSource]:
    """Return each data set of events by its well, tube or number. `first` is the file's first data set."""
    headers, warnings = _read_linked_headers(first), []
    if parse_count(headers[-1].get_value("$NEXTDATA")):
        warnings.append(
            f"$NEXTDATA of data set {len(headers)} points to no further data set. If the file held more, "
            "it is truncated"
        )
    sample_headers: list[Header] = []
    for number, header in enumerate(headers, 1):
        if header.get_value("$MODE", "L").strip().upper() != "L":
            warnings.append(f"data set {number} holds histograms, and is skipped")
        elif not sample_headers or not _is_other_encoding(header, sample_headers[-1]):
            sample_headers.append(header)
    sources = [
        create_fcs_source(header, compensate)._replace(warnings=tuple(warnings)) for header in sample_headers
    ]
    return dict(zip(_select_names(sample_headers), sources, strict=True))


def _read_linked_headers(first: FcsSource) -> list[Header]:
    headers = [read_header(first.path)]
    while (offset := _find_next_offset(headers[-1])) is not None:
        if len(headers) == MAX_DATA_SETS:
            raise InputError(
                f"{first.path}: has over {MAX_DATA_SETS:,} data sets, the limit. Split the file."
            )
        headers.append(read_header(first.path, offset))
    return headers


def _find_next_offset(header: Header) -> int | None:
    """`$NEXTDATA` counts from the start of its data set, but some programs count from that of the file."""
    if not (stated := parse_count(header.get_value("$NEXTDATA"))):
        return None
    with open_input_file(header.path) as file:
        for offset in (header.offset + stated, stated):
            if (
                header.offset < offset < header.signature.size
                and os.pread(file.fileno(), 3, offset) == b"FCS"
            ):
                return offset
    return None


def _is_other_encoding(header: Header, previous: Header) -> bool:
    """Beckman Coulter's LMD files hold one acquisition twice: as FCS 2.0, and then as FCS 3.0."""
    counts = {parse_count(item.get_value("$TOT")) for item in (header, previous)}
    return header.version != previous.version and len(counts) == 1


def _select_names(headers: list[Header]) -> list[str]:
    for keyword in _NAME_KEYWORDS:
        names = [
            clean_text(header.get_value(keyword).encode(errors="replace").decode()) for header in headers
        ]
        if all(names) and len(set(names)) == len(names):
            return names
    return [str(number) for number in range(1, len(headers) + 1)]
