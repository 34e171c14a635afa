"""How far each cell of a tile lies from its class, on the CPU. `classes` has each lane's row of `Novelty`."""

from typing import Any, NamedTuple

import numpy as np

from dgcytof.kernels.jit import inlined, routine
from dgcytof.kernels.vector import (
    BLOCK,
    TILE,
    allocate_aligned,
    load,
    maximum,
    multiply_add,
    reduce_max,
    reduce_sum,
    splat,
)
from dgcytof.kernels.whitening import triangularise

_BAND = 16


class ClassShapes(NamedTuple):
    """A row for each class.

    `bands` has each band of columns of `triangularise`, without the rows that are zero in it. `edges` has,
    for each BLOCK markers, the gains and offsets of one side and then of the other.
    """

    bands: np.ndarray
    edges: np.ndarray


def pack_shapes(centre: np.ndarray, whiten: np.ndarray, gain: np.ndarray, offset: np.ndarray) -> ClassShapes:
    classes, marker_count = centre.shape
    whole = triangularise(centre, whiten, _BAND)
    parts = [
        whole[:, np.r_[0, position + 1 : marker_count + 1], position : position + _BAND].reshape(classes, -1)
        for position in range(0, marker_count, _BAND)
    ]
    bands = allocate_aligned(classes, sum(part.shape[1] for part in parts))
    bands[:] = np.hstack(parts)
    padding = (0, 0), (0, 0), (0, -marker_count % BLOCK)
    lines = np.stack([np.pad(gain, padding), np.pad(offset, padding, constant_values=-np.inf)], axis=2)
    edges = allocate_aligned(classes, lines[0].size)
    edges[:] = lines.reshape(classes, 4, -1, BLOCK).swapaxes(1, 2).reshape(classes, -1)
    return ClassShapes(bands, edges)


@inlined
def _add_marker(
    sums: Any, values: np.ndarray, marker: Any, cell: int, bands: np.ndarray, position: int
) -> Any:
    return multiply_add(splat(values[marker, np.uintp(cell)], _BAND), load(bands, position, _BAND), sums)


@routine
def compute_distances(bands: np.ndarray, classes: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Mahalanobis distances, of four cells at once, which hides the latency of each sum."""
    marker_count, size = np.uintp(values.shape[0]), bands.shape[1]
    for cell in range(0, TILE, 4):
        i, j, k, m = (
            classes[cell] * size,
            classes[cell + 1] * size,
            classes[cell + 2] * size,
            classes[cell + 3] * size,
        )
        aa = bb = cc = dd = splat(0, _BAND)
        position = 0
        for band in range(np.uintp(0), marker_count, np.uintp(_BAND)):
            a, b = load(bands, i + position, _BAND), load(bands, j + position, _BAND)
            c, d = load(bands, k + position, _BAND), load(bands, m + position, _BAND)
            position += _BAND
            for marker in range(band, marker_count):
                a = _add_marker(a, values, marker, cell, bands, i + position)
                b = _add_marker(b, values, marker, cell + 1, bands, j + position)
                c = _add_marker(c, values, marker, cell + 2, bands, k + position)
                d = _add_marker(d, values, marker, cell + 3, bands, m + position)
                position += _BAND
            aa, bb = multiply_add(a, a, aa), multiply_add(b, b, bb)
            cc, dd = multiply_add(c, c, cc), multiply_add(d, d, dd)
        out[cell], out[cell + 1], out[cell + 2], out[cell + 3] = (
            reduce_sum(aa),
            reduce_sum(bb),
            reduce_sum(cc),
            reduce_sum(dd),
        )
    for cell in range(TILE):
        out[cell] = np.sqrt(out[cell])


@routine
def compute_excesses(edges: np.ndarray, classes: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """How far each of `rows` (from `load_tile`) lies past the edge of its class."""
    width = rows.shape[1]
    for cell in range(TILE):
        position = classes[cell] * edges.shape[1]
        excess = splat(-np.inf, BLOCK)
        for block in range(width // BLOCK):
            x = load(rows, cell * width + block * BLOCK, BLOCK)
            one = multiply_add(x, load(edges, position, BLOCK), load(edges, position + BLOCK, BLOCK))
            other = multiply_add(
                x, load(edges, position + 2 * BLOCK, BLOCK), load(edges, position + 3 * BLOCK, BLOCK)
            )
            excess = maximum(maximum(one, other), excess)
            position += 4 * BLOCK
        out[cell] = reduce_max(excess)
