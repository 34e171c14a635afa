"""From stored events to tiles of arcsinh values, on the CPU. A table here holds one segment."""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from dgcytof.kernels.cell import find_knot_interval, read_value
from dgcytof.kernels.elementary import arcsinh
from dgcytof.kernels.jit import inlined, kernel, routine
from dgcytof.kernels.segments import CELL_COUNT, FIRST_CURVE, IS_SWAPPED, STRIDE, SegmentTable
from dgcytof.kernels.vector import BLOCK, TILE, allocate_aligned, prefetch, transpose_block


class Tile(NamedTuple):
    """Scratch buffers: `values` (markers x TILE), their transpose `rows` padded with zeros, and `lanes`."""

    values: np.ndarray
    rows: np.ndarray
    lanes: np.ndarray


def allocate_tile(marker_count: int) -> Tile:
    padded = marker_count + -marker_count % BLOCK
    values, rows = allocate_aligned(padded, TILE), allocate_aligned(TILE, padded)
    return Tile(values[:marker_count], rows, allocate_aligned(4, TILE))


def view_words(data: np.ndarray) -> np.ndarray:
    """Return the memory that a float32 matrix with non-negative strides spans, as read-only uint32."""
    size = (
        sum((length - 1) * stride for length, stride in zip(data.shape, data.strides, strict=True)) // 4 + 1
    )
    return np.lib.stride_tricks.as_strided(data.view(np.uint32), (size,), (4,), writeable=False)


@inlined
def _gather(
    words: np.ndarray, start: int, stride: int, is_swapped: bool, count: int, row: np.ndarray
) -> None:
    for cell in range(count):
        row[cell] = read_value(words, start + cell * stride, is_swapped)


@inlined
def _apply_curve(curves: np.ndarray, marker: int, values: np.ndarray, lanes: np.ndarray) -> None:
    """`interpolate_curve` in three loops, so that only the look-ups are left unvectorised."""
    for cell in range(TILE):
        knot, lanes[1, cell] = find_knot_interval(curves, marker, values[cell])
        lanes[0, cell] = np.uint32(knot).view(f32)  # Only its bits are stored.
    for cell in range(TILE):
        knot = f32(lanes[0, cell]).view(np.uint32)
        lanes[2, cell], lanes[3, cell] = curves[marker, knot], curves[marker, knot + np.uint32(1)]
    for cell in range(TILE):
        values[cell] += lanes[2, cell] + lanes[1, cell] * (lanes[3, cell] - lanes[2, cell])


@routine
def load_tile(words: np.ndarray, table: SegmentTable, first: int, tile: Tile) -> None:
    """Fill `tile` from event `first` on, and prefetch the next. Lanes past the end keep their old numbers."""
    values, stride, gain = tile.values, table.fields[0, STRIDE], table.gains[0]
    count = min(TILE, table.fields[0, CELL_COUNT] - first)
    line_count = 4 if stride == 1 else 4 * stride // len(values) + 1
    for marker in range(len(values)):
        start, row = first * stride + table.offsets[0, marker], values[marker]
        if table.fields[0, IS_SWAPPED]:
            _gather(words, start, stride, True, count, row)
        else:
            _gather(words, start, stride, False, count, row)
        ahead = start + TILE if stride == 1 else (first + TILE) * stride + 16 * line_count * marker
        for line in range(line_count):
            prefetch(words, ahead + 16 * line)
        if gain > 0:
            for cell in range(TILE):
                row[cell] = arcsinh(row[cell] * gain)
        if table.fields[0, FIRST_CURVE] >= 0:
            _apply_curve(table.curves, marker, row, tile.lanes)
    width = tile.rows.shape[1]
    for marker in range(0, width, BLOCK):
        for cell in range(0, TILE, BLOCK):
            transpose_block(values, marker * TILE + cell, TILE, tile.rows, cell * width + marker, width)


@kernel
def transform_events(words: np.ndarray, table: SegmentTable, tile: Tile, out: np.ndarray) -> None:
    """Write the events' arcsinh values to `out` (cells x markers)."""
    for first in range(0, len(out), TILE):
        load_tile(words, table, first, tile)
        for cell in range(min(TILE, len(out) - first)):
            for marker in range(out.shape[1]):
                out[np.uintp(first + cell), marker] = tile.rows[cell, marker]
