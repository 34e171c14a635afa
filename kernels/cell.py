"""Per-cell functions, shared by the CPU kernels, the CUDA kernels and the CUDA simulator.

Every constant is cast to float32, since a bare Python number would make the arithmetic float64.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import int32, uint32

from dgcytof.core.cells import NONE, NOT_FINITE, Array, Labels, Status
from dgcytof.kernels.jit import portable
from dgcytof.kernels.segments import FIRST_LIMIT, IS_SWAPPED, LIMIT_STOP, SegmentTable

KNOWN = int(Status.KNOWN)
CALIBRATED = int(Status.CALIBRATED)
UNGATED = int(Status.UNGATED)
UNASSIGNED = int(Status.UNASSIGNED)
WITHHELD = int(Status.WITHHELD)
REMOVED = int(Status.REMOVED)

RANK_SCALE = 2**23
"""Unit rank vectors are summed as multiples of 1 / RANK_SCALE, which float64 adds exactly for 10^9 cells."""


class Inputs(NamedTuple):
    """The network's inputs, as in `Network`."""

    marker: Array
    gain: Array
    offset: Array
    limit: Array


def select_inputs(network: Any, indices: Any) -> Inputs:
    scalings = (network.gain, network.offset, network.limit)
    return Inputs(network.marker[indices].astype(uint32), *(array[indices].astype(f32) for array in scalings))


class GateTree(NamedTuple):
    """A model's parent gates. Indices are int32 and may be NONE. No array is empty.

    `innermost` has the innermost gate around each population, `parent` that around each gate, and
    `of_output` the gate of each of the network's ungated outputs. `bounds` is like `Rules.gate_bounds`.
    """

    innermost: Array
    parent: Array
    of_output: Array
    bounds: Array


class Rules(NamedTuple):
    """A model's curves (from `pack_curves`), calibration targets, gates and thresholds, in float32."""

    edge: Array
    distance: Array
    combined: Array
    mean_ranks: Array
    homology: Array
    gate_bounds: Array
    min_confidence: f32
    max_novelty: f32
    log_likely: f32
    far_novelty: f32
    calibrates: bool
    tree: GateTree


@portable
def read_value(words: Array, index: Any, is_swapped: Any) -> Any:
    """Return the float32 whose bits are `words[index]`, with its bytes reversed if `is_swapped`."""
    word = words[np.uintp(index)]
    if is_swapped:
        word = uint32((word >> 24) | ((word >> 8) & 0xFF00) | ((word & 0xFF00) << 8) | ((word & 0xFF) << 24))
    return uint32(word).view(f32)


@portable
def find_knot_interval(curves: Array, row: Any, x: Any) -> Any:
    """Return the column of the knot below `x`, and the fraction of the way to the next. NaN is the top."""
    last = int32(curves.shape[1] - 3)
    position = (x - curves[row, 0]) * curves[row, 1]
    position = position if position < f32(last) else f32(last)
    position = position if position > f32(0) else f32(0)
    knot = min(int32(position), int32(last - 1))
    return uint32(knot + 2), position - f32(knot)


@portable
def interpolate_curve(curves: Array, row: Any, x: Any) -> Any:
    knot, fraction = find_knot_interval(curves, row, x)
    return curves[row, knot] + fraction * (curves[row, knot + uint32(1)] - curves[row, knot])


@portable
def rank_cell(values: Array, ranks: Array) -> Any:
    """Fill `ranks` with `2 * rank - (markers + 1)`, ties averaged, and return their Euclidean norm.

    `values` may be padded with NaN, which counts for nothing.
    """
    squares = f32(0)
    for marker in range(ranks.shape[0]):
        value, rank = values[marker], int32(0)
        for other in range(values.shape[0]):
            rank = int32(rank + int32(values[other] < value) - int32(values[other] > value))
        ranks[marker] = f32(rank)
        squares += f32(rank) * f32(rank)
    return f32(math.sqrt(squares))


@portable
def quantise_rank(rank: Any, norm: Any) -> Any:
    """Return a component of the unit rank vector, in multiples of 1 / RANK_SCALE."""
    return int32(math.floor(rank / norm * f32(RANK_SCALE) + f32(0.5)))


@portable
def correlate_ranks(ranks: Array, norm: Any, mean_ranks: Array, population: Any) -> Any:
    """Return a cell's mean Spearman correlation with a population. It is NaN for a constant cell."""
    product = f32(0)
    for marker in range(ranks.shape[0]):
        product += ranks[marker] * mean_ranks[population, marker]
    return product / norm if norm > f32(0) else f32(math.nan)


@portable
def find_best_correlated(
    ranks: Array, norm: Any, mean_ranks: Array, homology: Array, logits: Array, min_logit: Any
) -> Any:
    """Return the best correlated population or NONE, and that correlation.

    Only populations whose logit reaches `min_logit`, and whose homology the cell beats, are considered.
    """
    best, highest = NONE, f32(-2)
    for population in range(mean_ranks.shape[0]):
        if logits[population] >= min_logit:
            correlation = correlate_ranks(ranks, norm, mean_ranks, population)
            if correlation > homology[population] and correlation > highest:
                best, highest = population, correlation
    return best, highest


def define_top_two_update(select_if_greater: Any) -> Any:
    """Return the step of a search for the two highest logits, for one cell or for a vector of cells.

    `select_if_greater(a, b, x, y)` is `x` where `a > b`, and `y` elsewhere.
    """

    @portable
    def update_top_two(
        best: Any, best_logit: Any, runner_up: Any, runner_up_logit: Any, population: Any, logit: Any
    ) -> Any:
        """Return the first four arguments after one more population. A tie keeps the earlier one."""
        loser = select_if_greater(logit, best_logit, best, population)
        loser_logit = select_if_greater(logit, best_logit, best_logit, logit)
        return (
            select_if_greater(logit, best_logit, population, best),
            select_if_greater(logit, best_logit, logit, best_logit),
            select_if_greater(logit, runner_up_logit, loser, runner_up),
            select_if_greater(loser_logit, runner_up_logit, loser_logit, runner_up_logit),
        )

    return update_top_two


@portable
def merge_ungated_logits(logits: Array, best_logit: Any, tree: GateTree) -> Any:
    """Move the highest ungated logit to the first such output. Return its gate if it beats `best_logit`."""
    first, highest = tree.innermost.shape[0], 0
    for index in range(1, tree.of_output.shape[0]):
        if logits[first + index] > logits[first]:
            highest, logits[first] = index, logits[first + index]
    return tree.of_output[highest] if logits[first] > best_logit else int32(NONE)


@portable
def get_class(best: Any, best_logit: Any, ungated_logit: Any, population_count: int) -> Any:
    """Return a cell's row of `Novelty`: its best match, or `population_count` if it is ungated."""
    return uint32(population_count) if ungated_logit > best_logit else uint32(best)


@portable
def store_labels(
    labels: Labels, cell: Any, rules: Rules, best: Any, row: Any, confidence: Any, distance: Any, excess: Any
) -> None:
    """Store the labels of a cell of class `row`, except `runner_up` and `parent`, before any review."""
    distance_score = interpolate_curve(rules.distance, row, distance)
    edge_score = interpolate_curve(rules.edge, row, excess)
    score = edge_score if edge_score > distance_score else distance_score
    novelty = interpolate_curve(rules.combined, uint32(0), score)
    is_aside = (confidence < rules.min_confidence) | (novelty > rules.max_novelty)
    status = UNGATED if row != best else UNASSIGNED if is_aside else KNOWN
    labels.confidence[cell] = confidence
    labels.novelty[cell] = novelty
    labels.correlation[cell] = f32(math.nan)
    labels.best_match[cell] = best
    labels.population[cell] = best if status == KNOWN else NONE
    labels.status[cell] = status
    labels.reason[cell] = 0


@portable
def _is_outside(bounds: Array, gate: Any, values: Array) -> bool:
    is_outside = False
    for marker in range(bounds.shape[2]):
        is_outside |= (values[marker] < bounds[gate, 0, marker]) | (values[marker] > bounds[gate, 1, marker])
    return is_outside


@portable
def review_cell(labels: Labels, cell: Any, rules: Rules, logits: Array, values: Array, ranks: Array) -> None:
    """Find the `parent` of a set-aside cell, and calibrate it by `Thresholds`. `ranks` is scratch."""
    best = np.intp(labels.best_match[cell])
    gate = rules.tree.innermost[best]
    while gate != NONE and _is_outside(rules.tree.bounds, np.intp(gate), values):
        gate = rules.tree.parent[gate]
    labels.parent[cell] = gate
    if not rules.calibrates:
        return
    norm = rank_cell(values, ranks)
    population, correlation = find_best_correlated(
        ranks, norm, rules.mean_ranks, rules.homology, logits, logits[best] + rules.log_likely
    )
    if population == NONE:
        population, correlation = best, correlate_ranks(ranks, norm, rules.mean_ranks, best)
        if labels.novelty[cell] >= rules.far_novelty and _is_outside(rules.gate_bounds, best, values):
            population = NONE
    labels.correlation[cell] = correlation
    labels.population[cell] = population
    labels.status[cell] = UNASSIGNED if population == NONE else CALIBRATED


@portable
def _find_removal_reason(words: Array, first_word: Any, table: SegmentTable, segment: Any) -> Any:
    """Return the reason of the first cleaning rule whose limits the event all passes, or 0."""
    index, is_swapped = table.fields[segment, FIRST_LIMIT], table.fields[segment, IS_SWAPPED]
    while index < table.fields[segment, LIMIT_STOP]:
        value = read_value(words, first_word + table.limit_codes[index, 0], is_swapped)
        passes = value > table.limit_values[index, 0] or value < table.limit_values[index, 1]
        rule_stop = table.limit_codes[index, 1]
        if passes and index + 1 == rule_stop:
            return table.limit_codes[index, 2]
        index = index + 1 if passes else rule_stop
    return 0


@portable
def exclude_cell(
    labels: Labels,
    cell: Any,
    is_finite: bool,
    words: Array,
    first_word: Any,
    table: SegmentTable,
    segment: Any,
) -> None:
    """Mark an event as removed if it is not a cell, or as withheld if its class is in its segment."""
    reason = _find_removal_reason(words, first_word, table, segment) if is_finite else NOT_FINITE
    row = labels.best_match[cell] if labels.population[cell] == NONE else labels.population[cell]
    if reason:
        labels.confidence[cell] = labels.novelty[cell] = f32(math.nan)
        labels.best_match[cell] = labels.runner_up[cell] = NONE
        labels.reason[cell] = reason
    elif not table.is_withheld[segment, -1 if labels.status[cell] == UNGATED else row]:
        return
    labels.correlation[cell] = f32(math.nan)
    labels.population[cell] = labels.parent[cell] = NONE
    labels.status[cell] = REMOVED if reason else WITHHELD
