"""The network on a tile of cells, on the CPU.

Activations are units x cells, with a cell to a vector lane, so a cell's result cannot depend on its
neighbours or its position, and a zero weight is simply left out. Bias and ReLU are applied in registers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from dgcytof.kernels.jit import routine
from dgcytof.kernels.vector import PANEL, TILE, load, maximum, multiply_add, splat, store

GROUP = 6
"""Units of a dense layer that are summed together, sharing each load of their inputs."""

ROW_STRIDE = TILE + 16
"""Floats from one unit's activations to the next. A power of two would crowd them into few cache sets."""

_MAX_SPARSE_DENSITY = 0.7  # The fraction of non-zero weights at which the two kernels take equally long.


class Layers(NamedTuple):
    """A network's weights, in the order in which they are used.

    Layer `i` is the groups `first[i]` to `first[i + 1]`, each of `width[i]` units: GROUP, or 1 if the layer
    is sparse. Group `g` reads the activations at `source[start[g]:start[g + 1]]`. In `parameters`, each group
    has its biases and then its weights for each source.
    """

    first: np.ndarray
    width: np.ndarray
    start: np.ndarray
    source: np.ndarray
    parameters: np.ndarray


def pack_layers(weights: Sequence[np.ndarray], biases: Sequence[np.ndarray]) -> tuple[Layers, np.ndarray]:
    """Pack the layers without the units that no output depends on, and return the inputs that remain."""
    kept_units = np.arange(len(biases[-1]))
    pruned: list[tuple[np.ndarray, np.ndarray]] = []
    for weight, bias in zip(reversed(weights), reversed(biases), strict=True):
        # Weight decay can leave weights so small that their products are subnormal, which is slow.
        weight, bias = np.where(abs(weight) < 1e-20, 0, weight)[:, kept_units], bias[kept_units]
        kept_units = np.flatnonzero(weight.any(axis=1))
        pruned.insert(0, (weight[kept_units], bias))

    first, widths, start, sources, parameters = [0], [], [0], [np.empty(0, np.intp)], []
    for weight, bias in pruned:
        width = 1 if np.count_nonzero(weight) < _MAX_SPARSE_DENSITY * weight.size else GROUP
        table = np.pad(np.vstack([bias, weight]), ((0, 0), (0, -len(bias) % width)))
        for unit in range(0, len(bias), width):
            group = table[:, unit : unit + width]
            used = np.flatnonzero(group[1:].any(axis=1))
            sources.append(used * ROW_STRIDE)
            parameters += [group[0], group[1:][used].ravel()]
            start.append(start[-1] + len(used))
        first.append(len(start) - 1)
        widths.append(width)
    indices = (np.asarray(part, np.uint32) for part in (first, widths, start, np.concatenate(sources)))
    return Layers(*indices, parameters=np.concatenate(parameters, dtype=f32)), kept_units  # type: ignore[misc]


def count_buffer_rows(layers: Layers, inputs: int) -> int:
    """Return the number of rows that a buffer of activations needs."""
    return max(inputs, int((np.diff(layers.first) * layers.width).max()))


@routine
def run_layers(layers: Layers, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Run the layers, from one buffer to the other in turn. After an odd number, `outputs` has the logits."""
    position = np.intp(0)  # A literal would make Numba compile each routine twice.
    depth = len(layers.width)
    for layer in range(depth):
        floor = f32(0) if layer < depth - 1 else f32(-np.inf)
        start = layers.start[layers.first[layer] : layers.first[layer + 1] + 1]
        if layers.width[layer] == 1:
            position = _run_sparse_layer(
                start, layers.source, layers.parameters, position, floor, inputs, outputs
            )
        else:
            position = _run_dense_layer(
                start, layers.source, layers.parameters, position, floor, inputs, outputs
            )
        inputs, outputs = outputs, inputs


@routine
def _run_sparse_layer(
    start: np.ndarray,
    source: np.ndarray,
    parameters: np.ndarray,
    position: int,
    floor: f32,
    x: np.ndarray,
    y: np.ndarray,
) -> int:
    for unit in range(len(start) - 1):
        sums = splat(parameters[np.uintp(position)], TILE)
        position += 1
        for entry in range(np.uintp(start[unit]), np.uintp(start[unit + 1])):
            sums = multiply_add(
                splat(parameters[np.uintp(position)], TILE), load(x, source[entry], TILE), sums
            )
            position += 1
        store(y, unit * ROW_STRIDE, maximum(sums, splat(floor, TILE)))
    return position


@routine
def _run_dense_layer(
    start: np.ndarray,
    source: np.ndarray,
    parameters: np.ndarray,
    position: int,
    floor: f32,
    x: np.ndarray,
    y: np.ndarray,
) -> int:
    next_position = position
    for lane in range(0, TILE, PANEL):
        next_position = position
        for group in range(len(start) - 1):
            w = parameters[np.uintp(next_position) :]
            a, b, c = splat(w[0], PANEL), splat(w[1], PANEL), splat(w[2], PANEL)
            d, e, f = splat(w[3], PANEL), splat(w[4], PANEL), splat(w[5], PANEL)
            next_position += GROUP
            for entry in range(np.uintp(start[group]), np.uintp(start[group + 1])):
                inputs = load(x, source[entry] + lane, PANEL)
                a = multiply_add(splat(parameters[np.uintp(next_position)], PANEL), inputs, a)
                b = multiply_add(splat(parameters[np.uintp(next_position + 1)], PANEL), inputs, b)
                c = multiply_add(splat(parameters[np.uintp(next_position + 2)], PANEL), inputs, c)
                d = multiply_add(splat(parameters[np.uintp(next_position + 3)], PANEL), inputs, d)
                e = multiply_add(splat(parameters[np.uintp(next_position + 4)], PANEL), inputs, e)
                f = multiply_add(splat(parameters[np.uintp(next_position + 5)], PANEL), inputs, f)
                next_position += GROUP
            target, floors = group * GROUP * ROW_STRIDE + lane, splat(floor, PANEL)
            store(y, target, maximum(a, floors))
            store(y, target + ROW_STRIDE, maximum(b, floors))
            store(y, target + 2 * ROW_STRIDE, maximum(c, floors))
            store(y, target + 3 * ROW_STRIDE, maximum(d, floors))
            store(y, target + 4 * ROW_STRIDE, maximum(e, floors))
            store(y, target + 5 * ROW_STRIDE, maximum(f, floors))
    return next_position
