"""Per-cell results, as one array per column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array, whichever the back end holds."""

NONE = -1
"""The code for no population, or no cluster."""


class Status(IntEnum):
    KNOWN = 0
    CALIBRATED = 1
    NOVEL = 2
    UNGATED = 3
    UNASSIGNED = 4
    WITHHELD = 5
    REMOVED = 6


STATUSES = tuple(status.name.lower() for status in Status)
"""Each status's name in results."""

REASONS = ("", "not finite", "bead", "debris", "doublet", "dead")
"""Why an event was removed, by code. Code 0 is a cell."""

NOT_FINITE, BEAD, DEBRIS, DOUBLET, DEAD = range(1, len(REASONS))


class Labels(NamedTuple):
    """The classifier's output. Populations are indices into `Model.populations`, or NONE.

    `best_match` and `runner_up` are the two likeliest populations, whatever the status.
    `correlation` is the mean Spearman correlation of a calibrated or unassigned cell with its population
    (or best match), and NaN for any other cell. `reason` indexes REASONS.

    `parent` indexes `Model.parent_gates`: the innermost one around a cell that is ungated or was set aside.
    It is NONE for any other cell.
    """

    confidence: Array
    novelty: Array
    correlation: Array
    best_match: Array
    runner_up: Array
    population: Array
    parent: Array
    status: Array
    reason: Array

    def take(self, rows: Any) -> Labels:
        return Labels._make(column[rows] for column in self)


LABEL_DTYPES = Labels._make(map(np.dtype, ("<f4", "<f4", "<f4", "<i2", "<i2", "<i2", "<i2", "u1", "u1")))
LABEL_BYTES = sum(dtype.itemsize for dtype in LABEL_DTYPES)


def unpack_labels(buffer: Array) -> Labels:
    """Return views of a uint8 `buffer` that holds each column in turn, LABEL_BYTES a cell."""
    cell_count, columns, offset = len(buffer) // LABEL_BYTES, [], 0
    for dtype in LABEL_DTYPES:
        columns.append(buffer[offset : (offset := offset + cell_count * dtype.itemsize)].view(dtype))
    return Labels._make(columns)


def allocate_labels(cell_count: int) -> Labels:
    return unpack_labels(np.empty(cell_count * LABEL_BYTES, np.uint8))


def concatenate_labels(parts: Sequence[Labels]) -> Labels:
    return Labels._make(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Cells:
    """Some of a cohort's cells, on the host or the device.

    `sample` (int32) and `row` (uint32) locate each one, and `key` (uint32) is its seeded random number.
    `values` (float32, cells x markers) are arcsinh values as measured. `cluster` (int16) may be NONE.
    """

    sample: Array
    row: Array
    key: Array
    values: Array
    cluster: Array
    labels: Labels

    def __len__(self) -> int:
        return len(self.row)

    @property
    def columns(self) -> tuple[Array, ...]:
        return self.sample, self.row, self.key, self.values, self.cluster, *self.labels

    @staticmethod
    def from_columns(columns: Sequence[Array]) -> Cells:
        sample, row, key, values, cluster, *labels = columns
        return Cells(sample, row, key, values, cluster, Labels(*labels))

    def take(self, rows: Any) -> Cells:
        return Cells.from_columns([column[rows] for column in self.columns])


def concatenate_cells(parts: Sequence[Cells]) -> Cells:
    columns = zip(*(part.columns for part in parts), strict=True)
    return Cells.from_columns([np.concatenate(column) for column in columns])
