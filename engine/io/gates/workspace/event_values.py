"""The values of an FCS file's events on the dimensions of gates."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property

import numpy as np

from dgcytof.io.fcs.header import read_header
from dgcytof.io.fcs.layout import parse_positive
from dgcytof.io.fcs.linearization import Spillover, read_spillover
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.gates.labelled_cells import split_rows
from dgcytof.io.gates.workspace.definitions import Dimension, Matrix
from dgcytof.io.metadata.channel_names import normalize_name

_SECONDS_PER_DAY = 86_400
_MIN_WEIGHT = 1e-12
"""A smaller entry of an inverted matrix is rounding error."""


class MissingChannelError(Exception):
    """Its argument is a channel that a gate needs and the file lacks."""


def find_column(source: FcsSource, name: str) -> int:
    """Return the channel with that `$PnN`, or else `$PnS`. FlowJo writes a slash as an underscore."""
    names, labels = zip(*((channel.name, channel.label) for channel in source.channels), strict=True)
    for keys, key in (names, name), (tuple(map(normalize_name, names)), normalize_name(name)), (labels, name):
        if keys.count(key) == 1:
            return keys.index(key)
    raise MissingChannelError(name)


def convert_matrix(source: FcsSource, matrix: Matrix) -> Spillover | None:
    """Return the compensation that puts each output in its main detector's channel. None is the identity."""
    columns = [find_column(source, name) for name in matrix.detectors]
    inverse = np.eye(len(columns))
    inverse[:, [columns.index(find_column(source, name)) for name in matrix.main_detectors]] = matrix.inverse
    return None if np.allclose(inverse, np.eye(len(columns))) else Spillover(np.array(columns), inverse)


class EventValues:
    """Holds all of a file's linear, uncompensated events, and caches their coordinates on each axis."""

    def __init__(self, source: FcsSource) -> None:
        self.source, self._header = source, read_header(source.path)
        linear, columns = source._replace(spillover=None), range(len(source.channels))
        self._values = np.empty((source.events, len(columns)), np.float32, order="F")
        start = 0
        for rows in split_rows(np.arange(source.events), source):
            self._values[start : (start := start + len(rows))] = linear.take(rows, columns)
        self._coordinates: dict[tuple[Dimension, float], np.ndarray] = {}

    def is_time(self, dimension: Dimension) -> bool:
        with suppress(MissingChannelError):
            return self.source.channels[find_column(self.source, dimension.name)].role == "time"
        return False

    def set_time(self, row: int) -> None:
        """Give every event the acquisition time of the event in `row`."""
        columns = [index for index, channel in enumerate(self.source.channels) if channel.role == "time"]
        self._values[:, columns] = self._values[row, columns]
        self._coordinates = {key: x for key, x in self._coordinates.items() if not self.is_time(key[0])}

    def list_unit_factors(self, dimension: Dimension) -> list[float]:
        """Return the factors that may convert linear values to the gate's units, the likeliest first."""
        try:
            column = find_column(self.source, dimension.name)
        except MissingChannelError:
            return [1.0]
        if self.is_time(dimension):
            # Instruments write wrong values of $TIMESTEP, so FlowJo derives the gain from $BTIM and $ETIM.
            gain = None if dimension.gain == 1 else dimension.gain
            factors = [
                gain,
                parse_positive(self._header.get_value("$TIMESTEP")),
                1.0,
                self._measure_timestep(column),
            ]
        else:
            # Whether FlowJo undoes $PnG depends on its preferences for the cytometer.
            amplifiers = self.source.amplifiers
            file_gain = 1 / amplifiers.factor[column] if amplifiers and not amplifiers.slope[column] else 1.0
            factors = [1.0, file_gain, file_gain * dimension.gain, dimension.gain]
        return list(dict.fromkeys(filter(None, factors)))

    def get_coordinates(self, dimension: Dimension, unit_factor: float) -> np.ndarray:
        if (key := (dimension, unit_factor)) not in self._coordinates:
            with np.errstate(all="ignore"):
                values = self._compensate(dimension.name, dimension.compensation) * unit_factor
                if dimension.denominator is not None:
                    factor, numerator_offset, denominator_offset = dimension.ratio
                    denominator = self._compensate(dimension.denominator, dimension.compensation)
                    values = factor * (values - numerator_offset) / (denominator - denominator_offset)
                self._coordinates[key] = dimension.transform(values)
        return self._coordinates[key]

    def _compensate(self, name: str, compensation: Matrix | str | None) -> np.ndarray:
        spillover = self._file_spillover if compensation == "file" else None
        if isinstance(compensation, Matrix):
            detector = dict(zip(compensation.outputs, compensation.main_detectors, strict=True)).get(
                name, name
            )
            # A file that was exported with compensated values has the outputs as channels.
            if name == detector or all(channel.name != name for channel in self.source.channels):
                name, spillover = detector, convert_matrix(self.source, compensation)
        elif spillover is not None and all(channel.name != name for channel in self.source.channels):
            name = name.removeprefix("Comp-")
        column = find_column(self.source, name)
        if spillover is None or column not in spillover.columns:
            return self._values[:, column].astype(np.float64)
        weights = spillover.inverse[:, spillover.columns.tolist().index(column)]
        values = np.zeros(len(self._values))
        for index in np.flatnonzero(np.abs(weights) > _MIN_WEIGHT):
            values += weights[index] * self._values[:, spillover.columns[index]]
        return values

    @cached_property
    def _file_spillover(self) -> Spillover | None:
        """The gates need the file's matrix even with compensate=false. The reader reports an invalid one."""
        with suppress(ValueError):
            return read_spillover(self._header.spillover, tuple(item.name for item in self.source.channels))
        return None

    def _measure_timestep(self, column: int) -> float | None:
        times = [re.match(r"\s*(\d+):(\d+):(\d+)", self._header.get_value(key)) for key in ("$BTIM", "$ETIM")]
        seconds = [3600 * int(time[1]) + 60 * int(time[2]) + int(time[3]) for time in times if time]
        if len(seconds) < 2 or not len(self._values) or not (span := np.ptp(self._values[:, column])) > 0:
            return None
        return (seconds[1] - seconds[0]) % _SECONDS_PER_DAY / float(span)
