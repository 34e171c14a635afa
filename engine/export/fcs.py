"""Write FCS files, streaming the events."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dgcytof.export.fcs_keywords import conform_keywords, update_keywords
from dgcytof.io.atomic_write import atomic_path

_HEADER_BYTES = 58
_LAST_HEADER_OFFSET = 99_999_999
_FOLDED_ROWS = 32
_NUMBER_BYTES = 40  # the digits of the largest float32
# The standard allows any of ASCII 1 to 126. Instruments use the first three.
_DELIMITERS = b"|/\x0c!~\x1e\x1f" + bytes(range(1, 9))


@dataclass(frozen=True)
class FcsFile:
    """A float32 FCS 3.1 file in progress. Any thread or process may write its events, in any order.

    The methods raise OSError, which the caller translates with the path that the user knows.
    """

    path: Path
    keywords: dict[str, str]
    channel_count: int
    data_start: int

    @staticmethod
    def create(
        path: Path,
        names: Sequence[str],
        labels: Sequence[str] | None = None,
        keywords: Mapping[str, str] | None = None,
    ) -> FcsFile:
        """Create an empty file at `path`. `names` are the channels' `$PnN` and `labels` their `$PnS`.

        `keywords` are added to those that the standard requires, and override any with the same name.
        """
        text = {"$BYTEORD": "1,2,3,4", "$DATATYPE": "F", "$MODE": "L", "$PAR": str(len(names))}
        for number, (name, label) in enumerate(zip(names, labels or [""] * len(names), strict=True), 1):
            text |= {f"$P{number}N": name, f"$P{number}B": "32"} | ({f"$P{number}S": label} if label else {})
        text = conform_keywords(update_keywords(text.items(), keywords or {}), "3.1")
        largest_number = 10**_NUMBER_BYTES
        data_start = compute_data_start(_add_totals(text, largest_number, [largest_number] * len(names)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        return FcsFile(path, text, len(names), data_start)

    def write_events(self, first_row: int, events: np.ndarray) -> None:
        """Write `events` (events x channels) from `first_row` on."""
        values = np.ascontiguousarray(events, "<f4")
        if values.shape[1:] != (self.channel_count,):
            raise ValueError(f"Events of shape {values.shape} do not fit {self.channel_count} channels")
        # A buffered file would make eight system calls, each of which hands the GIL to another thread.
        descriptor, remainder = os.open(self.path, os.O_WRONLY), values.reshape(-1).view(np.uint8)
        try:
            stop = self._locate_row(first_row + len(values))
            while len(remainder):
                remainder = remainder[os.pwrite(descriptor, remainder.data, stop - len(remainder)) :]
        finally:
            os.close(descriptor)

    def finish(self, event_count: int, maxima: np.ndarray | None) -> None:
        """Write HEADER and TEXT. `maxima` bound each channel's finite values, or are None without events."""
        ranges = map(compute_channel_range, [0] * self.channel_count if maxima is None else maxima.tolist())
        with self.path.open("r+b") as file:
            file.seek(self._locate_row(event_count))
            write_header_and_text(
                file, "3.1", _add_totals(self.keywords, event_count, ranges), self.data_start
            )

    def _locate_row(self, row: int) -> int:
        return self.data_start + 4 * self.channel_count * row


def write_fcs(
    path: Path,
    events: np.ndarray | Iterable[np.ndarray],
    names: Sequence[str],
    labels: Sequence[str] | None = None,
    keywords: Mapping[str, str] | None = None,
) -> None:
    """Write an `FcsFile` atomically, from one events x channels array or from chunks of rows."""
    event_count, maxima = 0, np.zeros(len(names), np.float32)
    with atomic_path(path) as temporary:
        file = FcsFile.create(temporary, names, labels, keywords)
        for chunk in [events] if isinstance(events, np.ndarray) else events:
            file.write_events(event_count, values := np.asarray(chunk, "<f4"))
            maxima = np.maximum(maxima, compute_finite_maxima(values))
            event_count += len(chunk)
        file.finish(event_count, maxima)


def _add_totals(keywords: Mapping[str, str], event_count: int, ranges: Iterable[int]) -> dict[str, str]:
    totals = [(f"$P{number}R", str(value)) for number, value in enumerate(ranges, 1)]
    return update_keywords([("$TOT", str(event_count)), *totals], keywords)


def compute_finite_maxima(values: np.ndarray) -> np.ndarray:
    """Return each column's largest finite value, with a minimum of 0."""
    # NumPy reduces short rows slowly, so rows are first folded into long ones.
    folded_count, width = len(values) - len(values) % _FOLDED_ROWS, values.shape[1]
    folded = values[:folded_count].reshape(-1, _FOLDED_ROWS * width).max(axis=0, initial=0)
    maxima = np.concatenate([folded.reshape(-1, width), values[folded_count:]]).max(axis=0)
    if np.isfinite(maxima).all():
        return maxima
    return values.max(axis=0, initial=0, where=np.isfinite(values))


def compute_channel_range(maximum: float) -> int:
    """Return a `$PnR` above `maximum`, since flowCore truncates values to the stated range."""
    return math.floor(maximum) + 1


def compute_data_start(keywords: Mapping[str, str]) -> int:
    """Return a DATA offset that leaves space for TEXT with these `keywords` and any offsets."""
    end = _HEADER_BYTES + len(_encode_text_segment(keywords, 10**19, 10**19))
    return end + -end % 64


def write_header_and_text(file: BinaryIO, version: str, keywords: Mapping[str, str], start: int) -> None:
    """Write HEADER and TEXT of a file whose DATA runs from `start` to the current position."""
    last = file.tell() - 1
    file.write(b"0" * 8)  # FCS 3.1 section 3.5: no checksum
    # An absent segment has offsets of 0. Without events, DATA would otherwise end before it begins.
    data = (start, last) if last >= start else (0, 0)
    text = _encode_text_segment(keywords, *data)
    if _HEADER_BYTES + len(text) > start:
        raise ValueError(f"HEADER and {len(text)} bytes of TEXT overlap DATA at offset {start}")
    # FCS 3.1 section 3.1.1: offsets too long for the HEADER are zero there, and appear only in TEXT.
    if last > _LAST_HEADER_OFFSET:
        data, version = (0, 0), max(version, "3.0")
    offsets = (_HEADER_BYTES, _HEADER_BYTES + len(text) - 1, *data, 0, 0)
    file.seek(0)
    header = f"FCS{version:7}" + "".join(f"{offset:8}" for offset in offsets)
    file.write((header.encode() + text).ljust(start))


def _encode_text_segment(keywords: Mapping[str, str], first: int, last: int) -> bytes:
    unused_offsets = ("$BEGINANALYSIS", "$ENDANALYSIS", "$BEGINSTEXT", "$ENDSTEXT", "$NEXTDATA")
    layout = dict.fromkeys(unused_offsets, "0") | {"$BEGINDATA": str(first), "$ENDDATA": str(last)}
    pairs = [*layout.items(), *(pair for pair in keywords.items() if pair[0].upper() not in layout)]
    # The standard has no empty value: its two delimiters would read as one that is escaped.
    # Surrogates represent the bytes of an input's keywords that were not UTF-8.
    tokens = [token.encode(errors="surrogateescape") or b" " for pair in pairs for token in pair]
    # Readers differ over escaped delimiters, so take one that needs no escaping if there is any.
    joined_tokens = b"".join(tokens)
    delimiter = bytes([min(_DELIMITERS, key=lambda byte: byte in joined_tokens)])
    if delimiter in joined_tokens:
        padded = (
            b" " * token.startswith(delimiter) + token + b" " * token.endswith(delimiter) for token in tokens
        )
        tokens = [token.replace(delimiter, delimiter * 2) for token in padded]
    return delimiter + delimiter.join(tokens) + delimiter
