"""The CUDA kernels. A thread has one cell at a time. They use no local memory and no float64 arithmetic."""

import math
from typing import Any, NamedTuple

from numpy import float32 as f32
from numpy import int32, int64, uint32

from dgcytof.core.cells import NONE, Array, Labels
from dgcytof.kernels.cell import (
    UNASSIGNED,
    GateTree,
    Inputs,
    Rules,
    define_top_two_update,
    exclude_cell,
    find_best_correlated,
    get_class,
    interpolate_curve,
    merge_ungated_logits,
    quantise_rank,
    rank_cell,
    read_value,
    review_cell,
    store_labels,
)
from dgcytof.kernels.gpu_runtime import cuda, gpu_kernel, load_vector
from dgcytof.kernels.jit import portable
from dgcytof.kernels.segments import FIRST_CELL, FIRST_CURVE, FIRST_WORD, STRIDE, SegmentTable

UNIT_GROUP = 16
"""Units of a layer whose sums a thread holds in registers at once."""


class DeviceModel(NamedTuple):
    """A model in the order in which `label_events` reads it. `load_vector` reads the flat float32 arrays.

    `layer_sizes` has each layer's input count and its output count, padded to whole UNIT_GROUPs. For each
    group, `weights` has its biases and then its weights for each input. `shapes` is `triangularise` as
    column bands x rows x classes x 4, without the rows that are zero in a band. `edges` is markers x classes
    x the gain and offset of each side. With the class innermost, a warp's loads share few cache lines.
    """

    inputs: Inputs
    layer_sizes: Array
    weights: Array
    shapes: Array
    edges: Array
    rules: Rules


@gpu_kernel
def reverse_bytes(numbers: Array) -> None:
    """Reverse each row of uint8 `numbers` in place."""
    last = numbers.shape[1] - 1
    for index in range(cuda.grid(1), numbers.shape[0], cuda.gridsize(1)):
        for byte in range(numbers.shape[1] // 2):
            numbers[index, byte], numbers[index, last - byte] = (
                numbers[index, last - byte],
                numbers[index, byte],
            )


@portable
def _locate_cell(table: SegmentTable, cell: Any) -> Any:
    """Return the segment of a batch's cell, and the index of the cell's first word."""
    low, high = 0, table.fields.shape[0]
    while high - low > 1:
        middle = (low + high) // 2
        if table.fields[middle, FIRST_CELL] <= cell:
            low = middle
        else:
            high = middle
    fields = table.fields[low]
    return low, fields[FIRST_WORD] + (cell - fields[FIRST_CELL]) * fields[STRIDE]


@portable
def _decode_cell(words: Array, first_word: Any, table: SegmentTable, segment: Any, values: Array) -> bool:
    """Fill `values` with a cell's arcsinh values, and return whether all are finite."""
    gain, first_curve, is_finite = table.gains[segment], table.fields[segment, FIRST_CURVE], True
    for marker in range(values.shape[0]):
        value = read_value(words, first_word + table.offsets[segment, marker], False)
        if gain > f32(0):
            value = f32(math.asinh(value * gain))
        if first_curve >= 0:
            value += interpolate_curve(table.curves, first_curve + marker, value)
        is_finite &= math.isfinite(value)
        values[marker] = value
    return is_finite


@gpu_kernel
def transform_events(words: Array, table: SegmentTable, cells: Array, out: Array) -> None:
    """Write the arcsinh values of the batch's `cells` to the rows of `out`."""
    for index in range(cuda.grid(1), cells.shape[0], cuda.gridsize(1)):
        segment, first_word = _locate_cell(table, cells[index])
        _decode_cell(words, first_word, table, segment, out[index])


@portable
def _add_products(sums: Array, start: int, x: Any, weights: Array, position: Any) -> None:
    a, b, c, d = load_vector(weights, position + start)
    sums[start] += x * a
    sums[start + 1] += x * b
    sums[start + 2] += x * c
    sums[start + 3] += x * d


@portable
def _run_layers(model: DeviceModel, sums: Array, inputs: Array, outputs: Array) -> None:
    """Run the layers from one buffer to the other in turn. After an odd number, `outputs` has the logits."""
    position, depth = 0, model.layer_sizes.shape[0]
    for layer in range(depth):
        floor = f32(0) if layer < depth - 1 else f32(-math.inf)
        for first_unit in range(0, model.layer_sizes[layer, 1], UNIT_GROUP):
            for unit in range(UNIT_GROUP):
                sums[unit] = model.weights[uint32(position + unit)]
            position += UNIT_GROUP
            for source in range(model.layer_sizes[layer, 0]):
                x = inputs[uint32(source)]
                for start in range(0, UNIT_GROUP, 4):
                    _add_products(sums, start, x, model.weights, position)
                position += UNIT_GROUP
            for unit in range(UNIT_GROUP):
                outputs[uint32(first_unit + unit)] = sums[unit] if sums[unit] > floor else floor
        inputs, outputs = outputs, inputs


@portable
def _select_if_greater(a: Any, b: Any, x: Any, y: Any) -> Any:
    return x if a > b else y


_update_top_two = define_top_two_update(_select_if_greater)


@portable
def _apply_softmax(logits: Array, tree: GateTree, labels: Labels, cell: Any) -> Any:
    """Store `runner_up` and `parent`. Return the best match, its probability, and the cell's class."""
    population_count = tree.innermost.shape[0]
    best, best_logit, runner_up, runner_up_logit = int32(0), logits[0], int32(NONE), f32(-math.inf)
    for population in range(1, population_count):
        best, best_logit, runner_up, runner_up_logit = _update_top_two(
            best, best_logit, runner_up, runner_up_logit, int32(population), logits[population]
        )
    total = f32(0)
    for output in range(population_count + tree.of_output.shape[0]):
        total += f32(math.exp(min(logits[output] - best_logit, f32(80))))
    labels.runner_up[cell] = runner_up
    labels.parent[cell] = merge_ungated_logits(logits, best_logit, tree)
    return (
        uint32(best),
        f32(1) / total,
        get_class(best, best_logit, logits[population_count], population_count),
    )


@portable
def _score_outlier(model: DeviceModel, row: Any, values: Array) -> Any:
    """Return a cell's Mahalanobis distance from class `row`, and how far it lies past that class's edges."""
    position, step, squares = 4 * int64(row), 4 * model.rules.distance.shape[0], f32(0)
    for band in range(0, values.shape[0], 4):
        a, b, c, d = load_vector(model.shapes, position)
        position += step
        for marker in range(band, values.shape[0]):
            x, weights = values[uint32(marker)], load_vector(model.shapes, position)
            a, b, c, d = a + x * weights[0], b + x * weights[1], c + x * weights[2], d + x * weights[3]
            position += step
        squares += a * a + b * b + c * c + d * d
    excess = f32(-math.inf)
    for marker in range(values.shape[0]):
        x, (a, b, c, d) = values[marker], load_vector(model.edges, 4 * int64(row) + marker * step)
        excess = max(excess, x * a + b, x * c + d)
    return f32(math.sqrt(squares)), excess


@gpu_kernel
def label_events(
    words: Array, table: SegmentTable, model: DeviceModel, scratch: Array, labels: Labels, scores: Array
) -> None:
    """Fill `labels` and, if it has several columns, `scores` with the logits and then the distance.

    `scratch` is blocks x 3 x rows x threads, so that a warp's accesses are consecutive.
    """
    marker_count, population_count = table.offsets.shape[1], model.rules.homology.shape[0]
    own, inputs = scratch[cuda.blockIdx.x, :, :, cuda.threadIdx.x], model.inputs
    values, sums = own[0, :marker_count], cuda.local.array(UNIT_GROUP, f32)
    parity = model.layer_sizes.shape[0] % 2
    logits, ranks = own[1 + parity], own[2 - parity, :marker_count]
    for cell in range(cuda.grid(1), labels.status.shape[0], cuda.gridsize(1)):
        segment, first_word = _locate_cell(table, cell)
        is_finite = _decode_cell(words, first_word, table, segment, values)
        for unit in range(inputs.marker.shape[0]):
            marker, gain, limit = inputs.marker[unit], inputs.gain[unit], inputs.limit[unit]
            x = values[marker] * gain + (inputs.offset[unit] + gain * table.gate_offsets[segment, marker])
            own[1, unit] = limit if x > limit else x if x > -limit else -limit
        _run_layers(model, sums, own[1], own[2])
        best, confidence, row = _apply_softmax(logits, model.rules.tree, labels, cell)
        distance, excess = _score_outlier(model, row, values)
        store_labels(labels, cell, model.rules, best, row, confidence, distance, excess)
        if labels.status[cell] == UNASSIGNED and is_finite:
            review_cell(labels, cell, model.rules, logits, values, ranks)
        exclude_cell(labels, cell, is_finite, words, first_word, table, segment)
        if scores.shape[1] > 1:
            for output in range(population_count + 1):
                scores[cell, output] = logits[output]
            scores[cell, population_count + 1] = distance


@gpu_kernel
def compute_ranks(values: Array, ranks: Array, norms: Array) -> None:
    """`values` and `ranks` are markers x cells, here and below, so that a warp's accesses are consecutive."""
    for cell in range(cuda.grid(1), norms.shape[0], cuda.gridsize(1)):
        norms[cell] = rank_cell(values[:, cell], ranks[:, cell])


@gpu_kernel
def add_ranks(ranks: Array, norms: Array, population: Array, sums: Array) -> None:
    """Add to `sums` (copies x populations x markers + 1). The copies spread the contention."""
    for cell in range(cuda.grid(1), norms.shape[0], cuda.gridsize(1)):
        if 0 <= population[cell] < sums.shape[1] and norms[cell] > f32(0):
            copy, row = cell % sums.shape[0], int32(population[cell])
            for marker in range(ranks.shape[0]):
                cuda.atomic.add(
                    sums, (copy, row, marker), int64(quantise_rank(ranks[marker, cell], norms[cell]))
                )
            cuda.atomic.add(sums, (copy, row, ranks.shape[0]), 1)


@gpu_kernel
def correlate_cells(
    ranks: Array,
    norms: Array,
    mean_ranks: Array,
    homology: Array,
    logits: Array,
    population: Array,
    correlation: Array,
) -> None:
    for cell in range(cuda.grid(1), norms.shape[0], cuda.gridsize(1)):
        population[cell], correlation[cell] = find_best_correlated(
            ranks[:, cell], norms[cell], mean_ranks, homology, logits, f32(0)
        )


@gpu_kernel
def find_nearest(points: Array, queries: Array, indices: Array, distances: Array) -> None:
    """Find the nearest of `points` (points x markers) to each of `queries` (markers x queries)."""
    for query in range(cuda.grid(1), indices.shape[0], cuda.gridsize(1)):
        nearest, min_squares = 0, f32(math.inf)
        for point in range(points.shape[0]):
            squares = f32(0)
            for marker in range(points.shape[1]):
                difference = queries[marker, query] - points[point, marker]
                squares += difference * difference
            if squares < min_squares:
                nearest, min_squares = point, squares
        indices[query], distances[query] = nearest, f32(math.sqrt(min_squares))
