"""The location and the binary format of the events in an FCS file."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.io.fcs.header import EXPORT_AGAIN, HEADER_BYTES, Header, parse_count
from dgcytof.io.file_access import open_input_file

MAX_CHANNELS = 10_000
_MAX_PADDING = 1 << 16

ByteOrder = Literal["<", ">", "pdp"]


class Layout(NamedTuple):
    """`events` records of `record_size` bytes, from byte `start`.

    Per channel, `datatypes` is I, F, D or A, `widths` is in bytes, and `masks` keeps the bits of an integer
    that its range needs. `dtype` is the NumPy type of all channels, if they share one. Delimited ASCII has
    widths of 0, and ends before byte `stop`. `repair_note` describes any inconsistency that was resolved.
    """

    start: int
    stop: int
    events: int
    repair_note: str
    datatypes: tuple[str, ...]
    widths: tuple[int, ...]
    masks: tuple[int, ...]
    byte_order: ByteOrder
    record_size: int
    dtype: np.dtype | None

    def mask_bits(self, values: Array, xp: Any = np) -> Array:
        """Keep the bits that each integer channel's range needs. `xp` is the array module of `values`."""
        if self.datatypes[0] != "I":
            return values
        return values & xp.asarray(np.array(self.masks, values.dtype.newbyteorder("=")))

    def decode(self, records: np.ndarray) -> np.ndarray:
        """Return the stored values (events x channels). For floats, the result is a view of `records`."""
        if self.dtype is not None:
            return self.mask_bits(records.view(self.dtype))
        values = np.empty((len(records), len(self.widths)), np.float64, order="F")
        offset = 0
        for column, (datatype, width) in enumerate(zip(self.datatypes, self.widths, strict=True)):
            numbers = _decode_column(records[:, offset : offset + width], datatype, self.byte_order)
            with np.errstate(invalid="ignore"):
                values[:, column] = numbers & self.masks[column] if datatype == "I" else numbers
            offset += width
        return values


def _get_dtype(datatype: str, width: int, byte_order: ByteOrder) -> np.dtype | None:
    if datatype == "A" or byte_order == "pdp" or width not in (1, 2, 4, 8):
        return None
    return np.dtype(f"{byte_order}{'u' if datatype == 'I' else 'f'}{width}")


def _decode_column(raw: np.ndarray, datatype: str, byte_order: ByteOrder) -> np.ndarray:
    width = raw.shape[1]
    if datatype == "A":
        return np.ascontiguousarray(raw).view(f"S{width}")[:, 0].astype(np.float64)
    if byte_order == "pdp":
        raw, byte_order = np.ascontiguousarray(raw[:, [2, 3, 0, 1]]) if width == 4 else raw, "<"
    if (dtype := _get_dtype(datatype, width, byte_order)) is not None:
        return raw.view(dtype)[:, 0]
    padded = np.zeros((len(raw), 8), np.uint8)
    padded[:, :width] = raw if byte_order == "<" else raw[:, ::-1]
    return padded.view("<u8")[:, 0]


def read_format(header: Header) -> Layout:
    """Return the layout of zero events in the file's format. Raise ValueError for an invalid keyword."""
    count = parse_count(header.get_value("$PAR"))
    if not count:
        raise ValueError(f"$PAR, the number of channels, is missing or not a count. {EXPORT_AGAIN}")
    if count > MAX_CHANNELS:
        raise ValueError(f"has {count:,} channels, and the limit is {MAX_CHANNELS:,}. Export fewer.")
    if header.get_value("$MODE", "L").strip().upper() != "L":
        raise ValueError("holds histograms, not events ($MODE is not L). Export it in list mode.")
    default = header.get_value("$DATATYPE")
    datatypes = tuple(
        (text or default).strip().upper() for text in header.get_channel_values("DATATYPE", count)
    )
    widths = _parse_widths(datatypes, header.get_channel_values("B", count))
    byte_order = "<" if datatypes[0] == "A" else _parse_byte_order(header.get_value("$BYTEORD"))
    if byte_order == "pdp" and max(widths) > 4:
        raise ValueError(f"$BYTEORD does not give the order of {max(widths)} bytes. {EXPORT_AGAIN}")
    masks = (
        tuple(map(_compute_mask, widths, header.get_channel_values("R", count))) if "I" in datatypes else ()
    )
    dtype = _get_dtype(datatypes[0], widths[0], byte_order) if len({*datatypes, *widths}) == 2 else None
    return Layout(0, 0, 0, "", datatypes, widths, masks, byte_order, sum(widths), dtype)


def _parse_widths(datatypes: tuple[str, ...], bits: list[str]) -> tuple[int, ...]:
    widths = []
    for number, (datatype, text) in enumerate(zip(datatypes, bits, strict=True), 1):
        size = parse_count(text) or 0
        if datatype not in ("I", "F", "D", "A") or (datatype == "A") != (datatypes[0] == "A"):
            raise ValueError(f"$DATATYPE {datatype[:20]!r} of channel {number} is not valid. {EXPORT_AGAIN}")
        if datatype == "A" and (0 < size <= 64 or text.strip() == "*"):
            widths.append(size)
        elif size in {"I": range(8, 65, 8), "F": (32,), "D": (64,), "A": ()}[datatype]:
            widths.append(size // 8)
        else:
            raise ValueError(
                f"$P{number}B is {text[:20]!r}, which is not a width in whole bytes for $DATATYPE "
                f"{datatype}. Export the file again as FCS 3.1."
            )
    if any(widths) and not all(widths):
        raise ValueError(f"only some $PnB are '*'. {EXPORT_AGAIN}")
    return tuple(widths)


def _parse_byte_order(text: str) -> ByteOrder:
    digits = text.replace(" ", "").replace(",", "")
    if digits and "12345678".startswith(digits):
        return "<"
    if digits and "87654321".endswith(digits):
        return ">"
    if digits == "3412":
        return "pdp"
    raise ValueError(f"$BYTEORD {text[:20]!r} is not a known byte order. {EXPORT_AGAIN}")


def parse_positive(text: str) -> float | None:
    """Return the finite positive number in `text`, or None."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def _compute_mask(width: int, span: str) -> int:
    """The standard has readers ignore the bits beyond the next power of two of `$PnR`."""
    value_range = parse_positive(span)
    required_size = max(1, (math.ceil(value_range) - 1).bit_length()) if value_range else 64
    return (1 << min(8 * width, required_size)) - 1


def locate_events(header: Header, record_size: int, channels: int) -> tuple[int, int, int, str]:
    """Return start, stop, event count and repair note. Either HEADER or TEXT may locate DATA wrongly."""
    start, stop, event_count, repair_note = _locate_in_data_set(header, record_size, channels)
    return header.offset + start, header.offset + stop, event_count, repair_note


def _locate_in_data_set(header: Header, record_size: int, channels: int) -> tuple[int, int, int, str]:
    size = header.signature.size - header.offset
    begin, end = (parse_count(header.get_value(key)) or 0 for key in ("$BEGINDATA", "$ENDDATA"))
    spans = [span for span in dict.fromkeys([(begin, end), header.data_span]) if span[0] >= HEADER_BYTES]
    total_text = header.get_value("$TOT").strip()
    total = parse_count(total_text)
    if total is None and (total_text or not record_size):
        raise ValueError(f"$TOT, the number of events, is {total_text[:20]!r}. {EXPORT_AGAIN}")
    if total == 0 and all(min(last + 1, size) - first < max(record_size, 2) for first, last in spans):
        return size, size, 0, ""
    if not spans:
        raise ValueError(f"neither the HEADER nor $BEGINDATA says where the events are. {EXPORT_AGAIN}")
    if total is not None and not record_size:
        if len({first for first, _ in spans}) > 1:
            raise _create_two_starts_error(spans)
        first, stop = spans[0][0], min(spans[0][1] + 1, size)
        if total * channels > stop - first:
            raise ValueError(
                f"{total * channels} values expected, which DATA is too short for. {EXPORT_AGAIN}"
            )
        return first, stop, total, ""

    candidates = []
    for first, last in spans:
        events = (last + 1 - first) // record_size if total is None else total
        if events >= 0 and (rating := _rate_span(header, first, last, events * record_size)):
            candidates.append((*rating, first, events))
    if not candidates:
        first, last = spans[0]
        value_count = max(0, min(last + 1, size) - first) * channels // record_size
        if total is None:
            raise ValueError(f"has no $TOT, and its DATA is not a whole number of events. {EXPORT_AGAIN}")
        raise ValueError(
            f"{total * channels} values expected ($TOT {total} x $PAR {channels}), {value_count} found"
            f"{' in a span that overlaps the keywords' if value_count == total * channels else ''}. "
            + EXPORT_AGAIN
        )
    penalty, repair_note, first, events = min(candidates)
    if any(other[0] == penalty and other[2:] != (first, events) for other in candidates):
        raise _create_two_starts_error(spans)
    if len(spans) > 1 and not repair_note:
        repair_note = "the HEADER and $BEGINDATA or $ENDDATA disagree, and only one of them fits the events"
    return first, first + events * record_size, events, repair_note


def _rate_span(header: Header, first: int, last: int, required_size: int) -> tuple[int, str] | None:
    """Return a penalty and a note for `required_size` bytes of events at `first`, or None if impossible."""
    stop, size = first + required_size, header.signature.size - header.offset
    if stop > size or (first < header.text_span[1] and stop > header.text_span[0]):
        return None
    surplus = last + 1 - stop
    if surplus == 0:
        return 0, ""
    if surplus == 1:
        return 1, "the end of DATA is given one byte too far; the events are whole"
    if (surplus == -1 and first == header.text_span[1] + 1) or (
        stop == size and (last == 0 or surplus >= -1)
    ):
        return 2, "the end of DATA is wrong; its start and $TOT fit the file"
    if 0 < surplus <= _MAX_PADDING and last < size:
        with open_input_file(header.path) as file:
            file.seek(header.offset + stop)
            if not file.read(surplus).strip(b"\0 "):
                return 2, "DATA is padded beyond the last event"
    return None


def _create_two_starts_error(spans: list[tuple[int, int]]) -> ValueError:
    text, head = (f"{first} to {last}" for first, last in spans)
    return ValueError(
        f"the HEADER puts the events at bytes {head} and $BEGINDATA at {text}, and both fit. {EXPORT_AGAIN}"
    )
