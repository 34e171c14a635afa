"""An instrument's FCS file: its events in chunks, and what its keywords say was done to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import Array
from dgcytof.core.samples import Channel, Sample
from dgcytof.execution.map_reduce import attribute_read_errors
from dgcytof.execution.partitions import Partition
from dgcytof.io.fcs.header import Header, read_header
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.metadata.channel_names import normalize_name, parse_channel_names
from dgcytof.stages.preprocess.spillover import Metal

NORMALISED_KEYWORD = "DGCYTOF_NORMALISED"
DEBARCODED_KEYWORD = "DGCYTOF_DEBARCODED"
COMPENSATED_KEYWORD = "DGCYTOF_COMPENSATED"

_BATCHES_PER_CHUNK = 2
"""A chunk holds every channel and is copied once, so half of a labelling batch fits the same cache."""


@dataclass(frozen=True)
class RawFile:
    """`sample.columns` orders the channels as `channels`, which in a pool are those of the first piece.

    `normalised_by` and `compensated_by` cite the evidence of earlier processing, or are empty.
    """

    sample: Sample
    source: FcsSource
    origin: str
    channels: tuple[Channel, ...]
    started_at: datetime | None
    normalised_by: str
    compensated_by: str

    @property
    def event_count(self) -> int:
        return self.source.events

    @cached_property
    def time_column(self) -> int | None:
        return next((column for column, channel in enumerate(self.channels) if channel.role == "time"), None)

    @cached_property
    def metals(self) -> dict[int, Metal]:
        """The first channel of each mass, by column."""
        columns = {channel.mass: column for column, channel in reversed(list(enumerate(self.channels)))}
        return {
            column: Metal(
                channel.name, parse_channel_names(channel.name, channel.label).element, channel.mass
            )
            for column, channel in enumerate(self.channels)
            if channel.mass and columns[channel.mass] == column
        }

    @cached_property
    def mass_columns(self) -> dict[int, int]:
        return {metal.mass: column for column, metal in self.metals.items()}

    @cached_property
    def is_mass(self) -> np.ndarray:
        """Which channels hold ion counts. One that sums several isotopes has an element but no mass."""
        return np.array(
            [bool(item.mass or parse_channel_names(item.name, item.label).element) for item in self.channels]
        )

    def read_header(self) -> Header:
        return read_header(self.source.path, self.source.offset)

    def iter_chunks(
        self, partition: Partition, backend: Backend, chunk_size: int | None
    ) -> Iterator[tuple[int, Array]]:
        """Yield each chunk's first row, and its events as a C-contiguous float32 matrix on the device."""
        columns, xp = self.sample.columns, backend.xp
        size = chunk_size or backend.get_batch_size(len(columns)) // _BATCHES_PER_CHUNK
        for start in range(partition.start, partition.stop, size):
            with attribute_read_errors(self.sample):
                events = self.source.read(start, min(start + size, partition.stop), columns, backend).data
            if list(columns) != sorted(columns):
                events = events.take(backend.upload(np.array(columns)), axis=1)
            yield start, xp.ascontiguousarray(events, np.float32)

    def take_events(self, rows: np.ndarray, columns: Sequence[int] | None = None) -> np.ndarray:
        """Return ascending `rows` on the host, by default in all channels."""
        source_columns = self.sample.columns
        if columns is not None:
            source_columns = tuple(source_columns[column] for column in columns)
        with attribute_read_errors(self.sample):
            return np.ascontiguousarray(self.source.take(rows, source_columns))


def create_raw_file(source: FcsSource, name: str, origin: str) -> RawFile:
    header, channels = read_header(source.path, source.offset), source.channels
    sample = Sample(name, source, tuple(range(len(channels))), "counts")
    normalised_by, compensated_by = "", ""
    if header.get_value(NORMALISED_KEYWORD):
        normalised_by = "by dgcytof"
    elif header.get_value("FLUIDIGMNORMALIZED").strip().lower() == "true":
        normalised_by = "by the instrument's software"
    elif any(normalize_name(channel.name) == "beaddist" for channel in channels):
        normalised_by = "its channel beadDist shows"
    if header.get_value(COMPENSATED_KEYWORD):
        compensated_by = "by dgcytof"
    elif any(channel.name.lower().startswith(("comp-", "comp_", "fjcomp-")) for channel in channels):
        compensated_by = "its channels are named Comp-"
    return RawFile(sample, source, origin, channels, _parse_start(header), normalised_by, compensated_by)


def _parse_start(header: Header) -> datetime | None:
    """FCS gives `$DATE` as dd-mmm-yyyy, and `$BTIM` as hh:mm:ss with an optional fraction."""
    with suppress(ValueError):
        text = f"{header.get_value('$DATE').strip()} {header.get_value('$BTIM').strip()[:8]}"
        return datetime.strptime(text, "%d-%b-%Y %H:%M:%S")
    return None
