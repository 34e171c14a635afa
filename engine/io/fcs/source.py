"""An FCS file as a source of events."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.errors import InputError
from dgcytof.core.samples import Block, BlockReader, Channel, Scale
from dgcytof.io.fcs.header import EXPORT_AGAIN, Header, parse_count, read_header
from dgcytof.io.fcs.layout import Layout, locate_events, read_format
from dgcytof.io.fcs.linearization import Amplifiers, Spillover, read_amplifiers, read_spillover
from dgcytof.io.file_access import FileSignature, bind_reader, open_input_file, read_records, take_records
from dgcytof.io.metadata.channel_roles import apply_stated_types, resolve_channels
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.sampling import spread_rows

MAX_DELIMITED_BYTES = 64 << 20
_MAX_CACHED_PANELS = 64
_HEAD_EVENTS = 128
_PROBE_EVENTS = 2048
_MAX_BINS = 4096

_PanelFields = tuple[Layout, tuple[Channel, ...], Amplifiers | None, Spillover | None, str]
# A cohort may have thousands of small files of one panel, for which these fields are computed once.
_panel_cache: dict[object, _PanelFields] = {}


class FcsSource(NamedTuple):
    """The data set that starts at byte `offset` of a file. `has_next` says whether it links to another.

    `warnings` say what is not read. `linearization_problem` says why the stored values, which are still
    readable, cannot be made linear. `acquisition_id` is equal for files that were exported from one run.
    """

    path: Path
    signature: FileSignature
    layout: Layout
    channels: tuple[Channel, ...]
    amplifiers: Amplifiers | None
    spillover: Spillover | None
    linearization_problem: str
    warnings: tuple[str, ...]
    acquisition_id: str
    offset: int = 0
    has_next: bool = False

    @property
    def events(self) -> int:
        return self.layout.events

    @property
    def is_integer(self) -> bool:
        """Integers are counts or channel numbers, never arcsinh values."""
        return set(self.layout.datatypes) == {"I"}

    @property
    def may_be_binned(self) -> bool:
        """Whether the integers may number the bins of a display scale, which no keyword lets be undone."""
        if not self.is_integer or (self.amplifiers is not None and self.amplifiers.slope.any()):
            return False
        masks = zip(self.layout.masks, self.channels, strict=True)
        return all(mask < _MAX_BINS for mask, channel in masks if channel.role == "marker")

    def read_records(self, start: int, stop: int) -> np.ndarray:
        """Return the events' raw bytes (events x record size)."""
        size = self.layout.record_size
        with open_input_file(self.path, self.signature) as file:
            return read_records(file, self.layout.start + start * size, min(stop, self.events) - start, size)

    def read_stored(self, start: int, stop: int) -> np.ndarray:
        """Return all channels as stored, without gain, log scaling or compensation."""
        if not self.layout.record_size:
            return _read_delimited(self.path, self.signature, self.layout)[start:stop].copy()
        return self._decode(self.read_records(start, stop))

    @property
    def block_edges(self) -> None:
        return None

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        layout = self.layout
        if layout.dtype is None:  # ASCII, or channels of several widths: rare, and decoded on the host.
            stored = device.upload(self.read_stored(start, stop))
        else:
            shape = min(stop, self.events) - start, len(self.channels)
            with open_input_file(self.path, self.signature) as file:
                read_into = bind_reader(file, layout.start + start * layout.record_size)
                stored = layout.mask_bits(device.read_array(read_into, shape, layout.dtype), device.xp)
        return Block(self._linearize(stored, device.xp), np.array(columns, np.intp))

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        if self.layout.record_size:
            with open_input_file(self.path, self.signature) as file:
                stored = self._decode(take_records(file, self.layout.start, rows, self.layout.record_size))
        else:
            stored = _read_delimited(self.path, self.signature, self.layout)[rows]
        return self._linearize(stored).take(columns, axis=1).astype(np.float32, copy=False)

    def table_rows(self) -> None:
        return None

    def fingerprint(self) -> str:
        return f"{self.signature}-{self.layout.start}"

    def as_stored(self) -> FcsSource:
        return self._replace(amplifiers=None, spillover=None)

    def select_scale(self, scale: Scale, origin: str, report: ValidationReport) -> FcsSource:
        """Return the source for `scale`. Transformed values were linearized before they were stored."""
        if scale == "arcsinh":
            return self.as_stored()
        if self.linearization_problem:
            report.add_problem(origin, self.linearization_problem)
        if self.amplifiers is not None:
            report.add_note(origin, "gain and log amplification are undone, as $PnG and $PnE say")
        if self.spillover is None:
            return self
        if self._is_compensated(self.spillover):
            report.add_note(
                origin, "its values are compensated already, so its spillover matrix is not applied"
            )
            return self._replace(spillover=None)
        report.add_note(origin, "compensated by the file's spillover matrix (compensate=false disables it)")
        return self

    def _is_compensated(self, spillover: Spillover) -> bool:
        """Programs keep `$SPILLOVER` after compensation. The first events decide for most raw files."""
        source = self._replace(spillover=None)
        if spillover.is_applied(source._linearize(source.read_stored(0, _HEAD_EVENTS))) is False:
            return False
        probe = source.take(spread_rows(self.events, _PROBE_EVENTS), range(len(self.channels)))
        return bool(spillover.is_applied(probe))

    def _decode(self, records: np.ndarray) -> np.ndarray:
        try:
            return self.layout.decode(records)
        except ValueError:
            raise _create_ascii_error(self.path) from None

    def _linearize(self, stored: Array, xp: Any = np) -> Array:
        steps = [step for step in (self.amplifiers, self.spillover) if step is not None]
        if not steps and stored.dtype.kind == "f" and stored.itemsize == 4:
            return stored
        # A value that overflows float32 becomes infinite, and its event is removed and counted.
        with np.errstate(over="ignore", invalid="ignore"):
            values = stored.astype(np.float32)
            for step in steps:
                step.undo(values, xp)
        return values


def open_fcs(path: Path, compensate: bool = True) -> FcsSource:
    """Read and validate the header of the first data set, without reading events."""
    return create_fcs_source(read_header(path), compensate)


def create_fcs_source(header: Header, compensate: bool) -> FcsSource:
    path = header.path
    try:
        if (panel := _panel_cache.get(key := (header.panel_key, compensate))) is None:
            if len(_panel_cache) >= _MAX_CACHED_PANELS:
                _panel_cache.clear()
            panel = _panel_cache[key] = _read_panel_keywords(header, compensate)
        location = locate_events(header, panel[0].record_size, len(panel[1]))
    except ValueError as error:
        location_text = f" (the data set at byte {header.offset:,})" if header.offset else ""
        raise InputError(f"{path}{location_text}: {error}") from None
    has_next = bool(parse_count(header.get_value("$NEXTDATA", "0")))
    warnings = ("there are several data sets, and only the first is read",) if has_next else ()
    start_time = header.get_value("$BTIM").strip()
    acquisition_id = start_time and f"{header.get_value('$DATE')} {start_time}"
    layout = Layout._make(location + panel[0][len(location) :])
    return FcsSource(
        path, header.signature, layout, *panel[1:], warnings, acquisition_id, header.offset, has_next
    )


def _read_panel_keywords(header: Header, compensate: bool) -> _PanelFields:
    layout = read_format(header)
    names, labels = (
        tuple(map(_clean_name, header.get_channel_values(key, len(layout.widths)))) for key in "NS"
    )
    # FCS 2.0 does not require `$PnN`, so a channel may be named by its number.
    names = tuple(name or f"P{number}" for number, name in enumerate(names, 1))
    channels = apply_stated_types(
        resolve_channels(names, labels), header.get_channel_values("TYPE", len(names))
    )
    amplifiers, spillover, problem = None, None, ""
    try:
        amplifiers = read_amplifiers(header, layout, channels)
    except ValueError as error:
        problem = f"{error}. {EXPORT_AGAIN}"
    try:
        spillover = read_spillover(header.spillover, names) if compensate and header.spillover else None
    except ValueError as error:
        problem = (
            f"its spillover matrix cannot be applied: {error}. Set compensate=false if the "
            "values are compensated already; otherwise export the file again, compensated."
        )
    return layout, channels, amplifiers, spillover, problem


def _clean_name(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text).strip(" \0\t\r\n")


@lru_cache(maxsize=1)
def _read_delimited(path: Path, signature: FileSignature, layout: Layout) -> np.ndarray:
    """Read all delimited ASCII events, which have no fixed offsets."""
    size, expected_count = max(0, layout.stop - layout.start), layout.events * len(layout.widths)
    if size > MAX_DELIMITED_BYTES:
        raise InputError(
            f"{path}: holds {size:,} bytes of delimited ASCII, and the limit is {MAX_DELIMITED_BYTES:,}. "
            "Export it as FCS 3.1."
        )
    with open_input_file(path, signature) as file:
        text = read_records(file, min(layout.start, signature.size), 1, size).tobytes()
    try:
        values = np.fromstring(text.replace(b",", b" ").strip(), sep=" ")
    except ValueError:
        raise _create_ascii_error(path) from None
    if len(values) != expected_count:
        raise InputError(f"{path}: {expected_count} values expected, {len(values)} found. {EXPORT_AGAIN}")
    return values.reshape(layout.events, len(layout.widths))


def _create_ascii_error(path: Path) -> InputError:
    return InputError(f"{path}: its ASCII events hold a value that is not a number. {EXPORT_AGAIN}")
