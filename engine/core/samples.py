"""The types that readers return: samples to label, and a reference to train on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from dgcytof.core.cells import Array

Scale = Literal["counts", "arcsinh"]
Role = Literal[
    "marker", "time", "length", "dna", "viability", "bead", "barcode", "gaussian", "scatter", "empty", "other"
]


@dataclass(frozen=True)
class Channel:
    """A column of a file: its raw names (`$PnN`, `$PnS`) and what they resolve to."""

    name: str
    label: str
    marker: str
    mass: int | None = None
    role: Role = "marker"


@dataclass(frozen=True)
class Block:
    """Consecutive events, not yet transformed.

    `data` is a read-only 2-D float32 array of either byte order and any strides, on the host or the
    device. It may hold more columns than were requested: `columns` are the indices of those requested.
    """

    data: Array
    columns: np.ndarray


ReadInto = Callable[[int, memoryview], object]
"""Fills a buffer with the bytes from an offset on."""


class BlockReader(Protocol):
    """What a source needs of a back end, to read events straight to its device."""

    @property
    def xp(self) -> Any:
        """NumPy or CuPy."""

    def upload(self, array: Array) -> Array:
        """Return `array` on the device, copied only if it is not there yet."""

    def read_array(self, read_into: ReadInto, shape: tuple[int, int], dtype: np.dtype) -> Array:
        """Read stored numbers of either byte order."""

    def read_parquet(self, path: Path, row_groups: Sequence[int], names: Sequence[str]) -> Array:
        """Return columns of some row groups as a float32 matrix, with NaN for null."""


class Source(Protocol):
    """One sample's events. It holds no open file, so threads share it and workers can be sent it."""

    @property
    def path(self) -> Path | None:
        """The user's file, or None for a table in memory."""

    @property
    def channels(self) -> tuple[Channel, ...]: ...

    @property
    def events(self) -> int: ...

    @property
    def block_edges(self) -> list[int] | None:
        """The rows between which events decode only whole, or None if any row can be read alone."""

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        """Return events `start` to `stop` on `device`, linear and compensated."""

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        """The same values for ascending `rows`, as a native float32 array on the host."""

    def table_rows(self) -> np.ndarray | None:
        """Which rows of its table these events are, ascending, or None if they are all of it."""

    def fingerprint(self) -> str:
        """Cheap to get, the same in every run, and different once the content has changed."""


@dataclass(frozen=True)
class Sample:
    """A sample with its markers resolved: `columns[i]` is the channel of marker `i`."""

    name: str
    source: Source
    columns: tuple[int, ...]
    scale: Scale
    batch: str | None = None
    anchor: bool = False
    details: dict[str, str] = field(default_factory=dict)
    """The sample sheet's other columns."""


@dataclass(frozen=True)
class Reference:
    """Gated cells: finite float32 `values` (cells x markers) on the arcsinh scale.

    `label` (int16) indexes `populations`, with NONE for an ungated cell. `sample` (int32) indexes `samples`.
    `groups` (such as donors) and `batches` have one entry per sample, or are None if the input states none.
    `parents` maps a gate to its parent gate. A parent that is also one of `populations` holds the cells that
    are in none of its children. `enclosing_gate` (int16) indexes `enclosing_gates`: the innermost parent gate
    that holds an ungated cell. It is NONE for every other cell, and None if no parent gate holds such a cell.
    """

    values: np.ndarray
    label: np.ndarray
    sample: np.ndarray
    markers: tuple[Channel, ...]
    populations: tuple[str, ...]
    samples: tuple[str, ...]
    cofactor: float
    groups: tuple[str, ...] | None = None
    batches: tuple[str | None, ...] | None = None
    parents: dict[str, str] = field(default_factory=dict)
    enclosing_gates: tuple[str, ...] = ()
    enclosing_gate: np.ndarray | None = None
    spillover_overrides: dict[str, str] = field(default_factory=dict)
    """Maps the `$SPILLOVER` of the reference's files ("" if none) to the one that its workspace used."""
