"""A batch of events as kernels read it: segments of files, each with its own layout and preprocessing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.samples import Block

FIRST_CELL, CELL_COUNT, FIRST_WORD, STRIDE, IS_SWAPPED, FIRST_CURVE, FIRST_LIMIT, LIMIT_STOP = range(8)
"""The columns of `SegmentTable.fields`. FIRST_CURVE is -1 for a segment with no batch correction."""


class Segment(NamedTuple):
    """Consecutive events of one sample.

    A stored `x` becomes `y = arcsinh(gain * x)`, or `y = x` if `gain` is 0, and then `y + curves[marker](y)`.
    The network alone sees `gate_offsets` added to that. Each of `cleaning_rules` is a reason, and limits of
    `(column of block.data, value, above)`. `is_withheld` has an entry for each population, then the ungated.
    """

    block: Block
    gain: float = 0.0
    curves: np.ndarray | None = None
    gate_offsets: np.ndarray | None = None
    cleaning_rules: Sequence[tuple[int, Sequence[tuple[int, float, bool]]]] = ()
    is_withheld: np.ndarray | None = None


class SegmentTable(NamedTuple):
    """Marker `m` of a segment's event `i` is at `words[FIRST_WORD + i * STRIDE + offsets[segment, m]]`.

    A row of `limit_codes` holds a limit's word offset, the row after its rule, and the rule's reason. A value
    passes it if it is above the first of its `limit_values` or below the second. No array is empty.
    """

    fields: Array
    offsets: Array
    gains: Array
    gate_offsets: Array
    curves: Array
    limit_codes: Array
    limit_values: Array
    is_withheld: Array


def pack_curves(curves: Any) -> np.ndarray:
    """Return `Curves` as float32 rows of the start, the reciprocal of the step, and the values."""
    values = curves.values if curves.values.shape[1] > 1 else curves.values.repeat(2, axis=1)
    table = np.column_stack([curves.start, 1 / np.maximum(curves.step, 1e-30), values])
    return table.astype(np.float32, order="C")


def build_segment_table(
    segments: Sequence[Segment], first_words: Sequence[int], class_count: int = 1
) -> SegmentTable:
    """Describe segments whose data begin at `first_words` of a word array, with non-negative strides."""
    shape = len(segments), len(segments[0].block.columns)
    offsets, gate_offsets = np.empty(shape, np.int64), np.zeros(shape, np.float32)
    is_withheld = np.zeros((len(segments), class_count), bool)
    fields, limit_codes, limit_values, first_cell = [], [(0, 0, 0)], [(0.0, 0.0)], 0
    curves: list[np.ndarray] = []
    for index, segment in enumerate(segments):
        data = segment.block.data
        stride, column_stride = (size // 4 for size in data.strides)
        offsets[index] = segment.block.columns * column_stride
        first_curve, first_limit = -1, len(limit_codes)
        if segment.curves is not None:
            first_curve = len(curves) * shape[1]
            curves.append(segment.curves)
        if segment.gate_offsets is not None:
            gate_offsets[index] = segment.gate_offsets
        if segment.is_withheld is not None:
            is_withheld[index] = segment.is_withheld
        for reason, limits in segment.cleaning_rules:
            rule_stop = len(limit_codes) + len(limits)
            limit_codes += [(column * column_stride, rule_stop, reason) for column, _, _ in limits]
            limit_values += [(value, -np.inf) if above else (np.inf, value) for _, value, above in limits]
        layout = first_cell, len(data), first_words[index], stride, not data.dtype.isnative
        fields.append((*layout, first_curve, first_limit, len(limit_codes)))
        first_cell += len(data)
    return SegmentTable(
        fields=np.array(fields, np.int64),
        offsets=offsets,
        gains=np.array([segment.gain for segment in segments], np.float32),
        gate_offsets=gate_offsets,
        curves=np.concatenate(curves) if curves else np.zeros((1, 4), np.float32),
        limit_codes=np.array(limit_codes, np.int64),
        limit_values=np.array(limit_values, np.float32),
        is_withheld=is_withheld,
    )
