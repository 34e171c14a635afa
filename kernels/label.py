"""From stored events to labels in one pass on the CPU, a tile at a time, without leaving the cache."""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from dgcytof.core.cells import NONE, Labels
from dgcytof.kernels.cell import (
    UNASSIGNED,
    GateTree,
    Inputs,
    Rules,
    define_top_two_update,
    exclude_cell,
    get_class,
    merge_ungated_logits,
    review_cell,
    store_labels,
)
from dgcytof.kernels.elementary import exp
from dgcytof.kernels.events import Tile, allocate_tile, load_tile
from dgcytof.kernels.jit import inlined, kernel, routine
from dgcytof.kernels.layers import ROW_STRIDE, Layers, run_layers
from dgcytof.kernels.novelty import ClassShapes, compute_distances, compute_excesses
from dgcytof.kernels.ranks import allocate_padded_row
from dgcytof.kernels.segments import STRIDE, SegmentTable
from dgcytof.kernels.vector import (
    PANEL,
    TILE,
    allocate_aligned,
    load,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    select_if_greater,
    splat,
    store,
)

# The rows of a tile's lanes, once it is loaded. The last three are needed only within the softmax.
_CONFIDENCE, _DISTANCE, _EXCESS, _NOT_FINITE = range(4)
_BEST_LOGIT, _BEST_INDEX, _RUNNER_UP_INDEX = _DISTANCE, _EXCESS, _NOT_FINITE
_BEST, _RUNNER_UP, _PARENT = range(3)  # The rows of `ScratchBuffers.codes`.

_update_top_two = define_top_two_update(select_if_greater)


class ScratchBuffers(NamedTuple):
    tile: Tile
    activations: np.ndarray
    codes: np.ndarray
    classes: np.ndarray
    row: np.ndarray
    ranks: np.ndarray


def allocate_scratch(marker_count: int, unit_count: int) -> ScratchBuffers:
    activations = allocate_aligned(2, unit_count, ROW_STRIDE)
    codes, classes = np.full((3, TILE), NONE, np.int32), np.zeros(TILE, np.uint32)
    row, ranks = allocate_padded_row(marker_count), np.empty(marker_count, f32)
    return ScratchBuffers(allocate_tile(marker_count), activations, codes, classes, row, ranks)


@inlined
def _fill_inputs(inputs: Inputs, gate_offsets: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for unit in range(len(inputs.marker)):
        marker, gain, limit = np.intp(inputs.marker[unit]), inputs.gain[unit], inputs.limit[unit]
        offset = inputs.offset[unit] + gain * gate_offsets[0, marker]
        x = multiply_add(load(values, marker * TILE, TILE), splat(gain, TILE), splat(offset, TILE))
        store(out, unit * ROW_STRIDE, minimum(maximum(x, splat(-limit, TILE)), splat(limit, TILE)))


@routine
def _find_top_two(logits: np.ndarray, population_count: int, lanes: np.ndarray) -> None:
    """The indices are floats, so that all four running values stay in vector registers."""
    for lane in range(0, TILE, PANEL):
        state = splat(0, PANEL), load(logits, lane, PANEL), splat(NONE, PANEL), splat(-np.inf, PANEL)
        for population in range(1, population_count):
            logit = load(logits, population * ROW_STRIDE + lane, PANEL)
            state = _update_top_two(*state, splat(population, PANEL), logit)
        store(lanes, _BEST_INDEX * TILE + lane, state[0])
        store(lanes, _BEST_LOGIT * TILE + lane, state[1])
        store(lanes, _RUNNER_UP_INDEX * TILE + lane, state[2])


@inlined
def _apply_softmax(
    logits: np.ndarray, codes: np.ndarray, classes: np.ndarray, lanes: np.ndarray, tree: GateTree
) -> None:
    population_count, best, best_logit = len(tree.innermost), codes[_BEST], lanes[_BEST_LOGIT]
    _find_top_two(logits, population_count, lanes)
    for cell in range(TILE):
        best[cell] = np.int32(lanes[_BEST_INDEX, cell])
        codes[_RUNNER_UP, cell] = np.int32(lanes[_RUNNER_UP_INDEX, cell])
        lanes[_CONFIDENCE, cell] = 0
    for output in range(len(logits)):
        for cell in range(TILE):
            lanes[_CONFIDENCE, cell] += exp(min(logits[output, cell] - best_logit[cell], f32(80)))
    for cell in range(TILE if len(tree.of_output) > 1 else 0):
        codes[_PARENT, cell] = merge_ungated_logits(logits[:, cell], best_logit[cell], tree)
    for cell in range(TILE):
        lanes[_CONFIDENCE, cell] = f32(1) / lanes[_CONFIDENCE, cell]
        ungated_logit = logits[population_count, cell]
        classes[cell] = get_class(best[cell], best_logit[cell], ungated_logit, population_count)


@inlined
def _prefetch_labels(labels: Labels, first: int) -> None:
    """Request the cache lines of a tile's labels, which are written to too many columns at once to stream."""
    for cell in range(first, first + TILE, 16):
        prefetch(labels.confidence, cell)
        prefetch(labels.novelty, cell)
        prefetch(labels.correlation, cell)
    for cell in range(first, first + TILE, 32):
        prefetch(labels.best_match, cell)
        prefetch(labels.runner_up, cell)
        prefetch(labels.population, cell)
        prefetch(labels.parent, cell)
    prefetch(labels.status, first)
    prefetch(labels.reason, first)


@inlined
def _copy_codes(source: np.ndarray, target: np.ndarray) -> None:
    for lane in range(len(target)):
        target[lane] = source[lane]


@kernel
def label_events(
    words: np.ndarray,
    table: SegmentTable,
    inputs: Inputs,
    layers: Layers,
    shapes: ClassShapes,
    rules: Rules,
    scratch: ScratchBuffers,
    excludes_cells: bool,
    labels: Labels,
    scores: np.ndarray,
) -> None:
    """Fill `labels` and, unless it has no rows, `scores` with each cell's logits and then its distance.

    `excludes_cells` says whether the segment has cleaning rules or withheld classes.
    """
    tile, lanes, codes, classes = scratch.tile, scratch.tile.lanes, scratch.codes, scratch.classes
    population_count = len(rules.homology)
    logits = scratch.activations[len(layers.width) % 2, : population_count + len(rules.tree.of_output)]
    for first in range(0, len(labels.status), TILE):
        count = min(TILE, len(labels.status) - first)
        load_tile(words, table, first, tile)
        _fill_inputs(inputs, table.gate_offsets, tile.values, scratch.activations)
        _prefetch_labels(labels, first)
        run_layers(layers, scratch.activations[0], scratch.activations[1])
        _apply_softmax(logits, codes, classes, lanes, rules.tree)
        compute_distances(shapes.bands, classes, tile.values, lanes[_DISTANCE])
        compute_excesses(shapes.edges, classes, tile.rows, lanes[_EXCESS])
        zeros = splat(0, TILE)
        for marker in range(len(tile.values)):
            zeros = multiply_add(load(tile.values, marker * TILE, TILE), splat(0, TILE), zeros)
        store(lanes, _NOT_FINITE * TILE, zeros)

        for lane in range(count):
            cell, confidence = np.uintp(first + lane), lanes[_CONFIDENCE, lane]
            distance, excess = lanes[_DISTANCE, lane], lanes[_EXCESS, lane]
            store_labels(labels, cell, rules, codes[_BEST, lane], classes[lane], confidence, distance, excess)
        _copy_codes(codes[_RUNNER_UP], labels.runner_up[first : first + count])
        _copy_codes(codes[_PARENT], labels.parent[first : first + count])
        for lane in range(count):  # The rare cases, apart so that the loop above has no branch to mispredict.
            cell, is_finite = np.uintp(first + lane), lanes[_NOT_FINITE, lane] == 0
            if labels.status[cell] == UNASSIGNED and is_finite:
                for marker in range(len(scratch.ranks)):
                    scratch.row[marker] = tile.rows[lane, marker]
                review_cell(labels, cell, rules, logits[:, lane], scratch.row, scratch.ranks)
            if excludes_cells or not is_finite:
                exclude_cell(
                    labels, cell, is_finite, words, (first + lane) * table.fields[0, STRIDE], table, 0
                )
        for lane in range(count if len(scores) else 0):
            for output in range(population_count + 1):
                scores[first + lane, output] = logits[output, lane]
            scores[first + lane, population_count + 1] = lanes[_DISTANCE, lane]
