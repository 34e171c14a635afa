"""The per-event logic of `preprocess`, which the CPU and CUDA kernels both call.

`events` is a C-contiguous float32 matrix of counts (events x channels).
"""

import math
from typing import Any, NamedTuple

from numpy import float32 as f32
from numpy import int32, int64, uint32

from dgcytof.core.cells import Array
from dgcytof.kernels.jit import portable

REASONS = ("not finite", "bead", "bead doublet", "unknown barcode", "low separation", "barcode outlier")
"""An event's outcome is the index of its sample, or `-1 - i` for an event that `REASONS[i]` removes."""
NOT_FINITE, BEAD, BEAD_DOUBLET, UNKNOWN_BARCODE, LOW_SEPARATION, BARCODE_OUTLIER = range(-1, -7, -1)

BACKGROUND_COUNTS = 2.5
"""Up to two ions in an event are detector background, with or without the instrument's randomisation."""
MIN_BEAD_SHARE = 0.5
MAX_SWEEPS = 5000

_MAX_COUNTS = f32(1e30)
_STEP_TOLERANCE = f32(2e-3)
_RELATIVE_STEP_TOLERANCE = f32(2e-7)


class BeadChannels(NamedTuple):
    """`cell_columns` are the other channels that a cell is bright in. `dna_column` is -1 if there is none."""

    columns: Array
    cell_columns: Array
    dna_column: int


class BeadGate(NamedTuple):
    """Lower bounds on the normalised counts in `columns`, which is empty if no beads are removed.

    `bead_bounds` apply to events with at most `max_dna` raw counts of DNA, and `doublet_bounds` to others.
    """

    columns: Array
    bead_bounds: Array
    doublet_bounds: Array
    dna_column: int
    max_dna: Any


class BarcodeModel(NamedTuple):
    """Each code's singlets, in arcsinh(counts / 5). A precision is the reciprocal of a standard deviation.

    An event's positive channels are the `positive_count` highest above `thresholds` or, if that count is
    0, all above them. `patterns` are the codes as bit masks. An event's brightness is the mean of its
    positives less the code's entry in `levels`, and its separation is a gap divided by that in `scales`.

    `singlets` is channels x codes x 4: the mean, its slope against brightness, the precision, and the prior
    odds of the opposite state times the ratio of the two densities' peaks. `opposites` is channels x 4: the
    mean and precision of that state for a negative channel, and then for a positive one.
    """

    positive_count: int
    thresholds: Array
    patterns: Array
    levels: Array
    singlets: Array
    opposites: Array
    scales: Array
    cutoffs: Array
    max_odds: Array


class BarcodeCalls(NamedTuple):
    """Per event: its pattern, its preliminary code or -1, its separation, and the odds against a singlet."""

    patterns: Array
    codes: Array
    separations: Array
    doublet_odds: Array
    debris_odds: Array


BARCODE_SCRATCH_ROWS = 4


class SparseSpillover(NamedTuple):
    """The spillover matrix over `columns` in compressed sparse rows, and each row's inverse squared norm."""

    columns: Array
    row_starts: Array
    receivers: Array
    fractions: Array
    inverse_norms: Array


@portable
def _select_larger(first: Any, second: Any) -> Any:
    """Unlike `max`, which handles NaN, this compiles to one instruction with no branch."""
    return first if first > second else second


@portable
def _select_smaller(first: Any, second: Any) -> Any:
    return first if first < second else second


@portable
def compute_bead_share(row: Array, channels: BeadChannels) -> Any:
    """Return the bead channels' share of an event's counts, or 0 if it cannot be a single bead."""
    bead_total, lowest = f32(0), _MAX_COUNTS
    for index in range(channels.columns.shape[0]):
        value = row[uint32(channels.columns[index])]
        bead_total += value
        lowest = _select_smaller(value, lowest)
    dna = row[channels.dna_column] if channels.dna_column >= 0 else f32(0)
    if not _select_smaller(lowest - f32(BACKGROUND_COUNTS), bead_total - dna) > f32(0):
        return f32(0)
    cell_total = f32(0)
    for index in range(channels.cell_columns.shape[0]):
        cell_total += row[uint32(channels.cell_columns[index])]
    share = bead_total / (bead_total + _select_larger(cell_total, f32(0)))
    lacks_dna = channels.dna_column >= 0 and dna <= f32(BACKGROUND_COUNTS)
    return share if lacks_dna or share > f32(MIN_BEAD_SHARE) else f32(0)


@portable
def screen_event(row: Array, factor: Any, checked_columns: Array, gate: BeadGate) -> Any:
    """Return 0 for a cell, or else BEAD, BEAD_DOUBLET or, judged by `checked_columns`, NOT_FINITE."""
    is_finite = math.isfinite(factor)
    for index in range(checked_columns.shape[0]):
        is_finite &= math.isfinite(row[checked_columns[index]])
    if not is_finite:
        return NOT_FINITE
    lacks_dna = gate.dna_column < 0 or row[gate.dna_column] <= gate.max_dna
    bounds, margin = gate.bead_bounds if lacks_dna else gate.doublet_bounds, _MAX_COUNTS
    for index in range(gate.columns.shape[0]):
        margin = _select_smaller(row[uint32(gate.columns[index])] * factor - bounds[index], margin)
    if f32(0) < margin < _MAX_COUNTS:
        return BEAD if lacks_dna else BEAD_DOUBLET
    return 0


@portable
def _find_codes(
    signals: Array, model: BarcodeModel, calls: BarcodeCalls, ranks: Array, first: Any, stop: Any
) -> None:
    """Fill the patterns and the codes. Channels that tie at the boundary are all negative."""
    patterns, codes = calls.patterns, calls.codes
    for event in range(first, stop):
        patterns[event], codes[event] = 0, -1
    for channel in range(signals.shape[0]):
        values, threshold = signals[channel], model.thresholds[channel]
        if model.positive_count == 0:
            for event in range(first, stop):
                patterns[event] |= int64(values[event] > threshold) << channel
            continue
        for event in range(first, stop):
            ranks[event] = f32(0)
        for other in range(signals.shape[0]):
            other_values, offset = signals[other], model.thresholds[other] - threshold
            for event in range(first, stop):
                ranks[event] += f32(other_values[event] - values[event] >= offset)
        for event in range(first, stop):
            patterns[event] |= int64(ranks[event] <= f32(model.positive_count)) << channel
    for code in range(model.patterns.shape[0]):
        pattern = model.patterns[code]
        for event in range(first, stop):
            codes[event] = int32(codes[event] + (code + 1) * (patterns[event] == pattern))


@portable
def _measure_events(
    signals: Array, model: BarcodeModel, calls: BarcodeCalls, scratch: Array, first: Any, stop: Any
) -> None:
    """Fill the separations, and row 0 of `scratch` with the brightness."""
    totals, counts, lowest_positives, highest_negatives = scratch[0], scratch[1], scratch[2], scratch[3]
    for event in range(first, stop):
        totals[event] = counts[event] = f32(0)
        lowest_positives[event], highest_negatives[event] = _MAX_COUNTS, -_MAX_COUNTS
    for channel in range(signals.shape[0]):
        values, bit = signals[channel], int64(1) << channel
        for event in range(first, stop):
            value, weight = values[event], f32((calls.patterns[event] & bit) != 0)
            totals[event] += weight * value
            counts[event] += weight
            lowest_positives[event] = _select_smaller(
                value + (f32(1) - weight) * _MAX_COUNTS, lowest_positives[event]
            )
            highest_negatives[event] = _select_larger(value - weight * _MAX_COUNTS, highest_negatives[event])
    for event in range(first, stop):
        code, count = uint32(max(calls.codes[event], 0)), counts[event]
        lowest = lowest_positives[event] if count > f32(0) else model.scales[code]
        highest = highest_negatives[event] if count < f32(signals.shape[0]) else f32(0)
        calls.separations[event] = (lowest - highest) / model.scales[code]
        totals[event] = totals[event] / _select_larger(count, f32(1)) - model.levels[code]


@portable
def _compute_density_ratio(singlet_score: Any, opposite_score: Any) -> Any:
    """Return the ratio of two densities of Student's t with 15 degrees of freedom, from their z-scores."""
    ratio = (f32(15) + singlet_score * singlet_score) / (f32(15) + opposite_score * opposite_score)
    ratio *= ratio
    ratio *= ratio
    return ratio * ratio


@portable
def _compute_odds(
    signals: Array, model: BarcodeModel, calls: BarcodeCalls, scratch: Array, first: Any, stop: Any
) -> None:
    """A doublet raises a negative channel and debris lowers a positive one. No other deviation counts."""
    brightness, means, precisions, priors = scratch[0], scratch[1], scratch[2], scratch[3]
    for event in range(first, stop):
        calls.doublet_odds[event] = calls.debris_odds[event] = f32(0)
    for channel in range(signals.shape[0]):
        values, table, bit = signals[channel], model.singlets[channel], int64(1) << channel
        for event in range(first, stop):
            code = uint32(max(calls.codes[event], 0))
            means[event] = table[code, 0] + table[code, 1] * brightness[event]
            precisions[event], priors[event] = table[code, 2], table[code, 3]
        high, high_precision = model.opposites[channel, 0], model.opposites[channel, 1]
        low, low_precision = model.opposites[channel, 2], model.opposites[channel, 3]
        for event in range(first, stop):
            value, is_positive = values[event], (calls.patterns[event] & bit) != 0
            excess = (value - _select_larger(means[event], f32(0))) * precisions[event]
            shortfall = (value - low) * low_precision if is_positive else (high - value) * high_precision
            odds = priors[event] * _compute_density_ratio(
                _select_larger(-excess if is_positive else excess, f32(0)), _select_larger(shortfall, f32(0))
            )
            calls.doublet_odds[event] += f32(0) if is_positive else odds
            calls.debris_odds[event] += odds if is_positive else f32(0)


@portable
def call_event_barcodes(
    signals: Array,
    model: BarcodeModel,
    calls: BarcodeCalls,
    outcomes: Array,
    scratch: Array,
    first: Any,
    stop: Any,
) -> None:
    """For events `first` to `stop`, fill `calls`, and set each of `outcomes` that is 0.

    `signals` is channels x events, and `scratch` BARCODE_SCRATCH_ROWS x events. Events are the innermost
    loop throughout, so that the CPU's code is vectorised.
    """
    _find_codes(signals, model, calls, scratch[0], first, stop)
    _measure_events(signals, model, calls, scratch, first, stop)
    _compute_odds(signals, model, calls, scratch, first, stop)
    for event in range(first, stop):
        code = calls.codes[event]
        if outcomes[event] != 0:
            calls.codes[event] = -1
        elif code < 0:
            outcomes[event] = UNKNOWN_BARCODE
        elif calls.separations[event] < model.cutoffs[code]:
            outcomes[event] = LOW_SEPARATION
        elif calls.doublet_odds[event] + calls.debris_odds[event] > model.max_odds[code]:
            outcomes[event] = BARCODE_OUTLIER
        else:
            outcomes[event] = code


@portable
def scale_event(row: Array, factor: Any, unscaled_columns: Array, out: Array) -> None:
    for column in range(row.shape[0]):
        out[column] = row[column] * factor
    for index in range(unscaled_columns.shape[0]):
        out[unscaled_columns[index]] = row[unscaled_columns[index]]


class SolverScratch(NamedTuple):
    """One lane per event in flight. `estimates` and `residuals` are channels x lanes."""

    estimates: Array
    residuals: Array
    steps: Array
    is_active: Array
    has_moved: Array


@portable
def _subtract_steps(
    matrix: SparseSpillover, emitter: Any, scratch: SolverScratch, first: Any, stop: Any
) -> None:
    for entry in range(matrix.row_starts[emitter], matrix.row_starts[emitter + 1]):
        residuals, fraction = scratch.residuals[matrix.receivers[entry]], matrix.fractions[entry]
        for lane in range(first, stop):
            residuals[lane] -= fraction * scratch.steps[lane]


@portable
def solve_non_negative(matrix: SparseSpillover, scratch: SolverScratch, first: Any, stop: Any) -> None:
    """For lanes `first` to `stop`, find the `estimates` x >= 0 that minimise |x S - y|, for y in `residuals`.

    S is near the identity, so cyclic coordinate descent gains over a digit a sweep. A lane that has converged
    is frozen, so its result does not depend on the events in the other lanes.
    """
    steps, is_active, has_moved = scratch.steps, scratch.is_active, scratch.has_moved
    emitter_count = matrix.columns.shape[0]
    for emitter in range(emitter_count):
        estimates, residuals = scratch.estimates[emitter], scratch.residuals[emitter]
        for lane in range(first, stop):
            estimates[lane] = max(residuals[lane], f32(0))
    for emitter in range(emitter_count):
        estimates = scratch.estimates[emitter]
        for lane in range(first, stop):
            steps[lane] = estimates[lane]
        _subtract_steps(matrix, emitter, scratch, first, stop)
    for lane in range(first, stop):
        has_moved[lane] = f32(1)

    for _ in range(MAX_SWEEPS):
        active_count = f32(0)
        for lane in range(first, stop):
            is_active[lane], has_moved[lane] = has_moved[lane], f32(0)
            active_count += is_active[lane]
        if active_count == f32(0):
            return
        for emitter in range(emitter_count):
            for lane in range(first, stop):
                steps[lane] = f32(0)
            for entry in range(matrix.row_starts[emitter], matrix.row_starts[emitter + 1]):
                residuals, fraction = scratch.residuals[matrix.receivers[entry]], matrix.fractions[entry]
                for lane in range(first, stop):
                    steps[lane] += fraction * residuals[lane]
            estimates, inverse_norm = scratch.estimates[emitter], matrix.inverse_norms[emitter]
            for lane in range(first, stop):
                previous = estimates[lane]
                estimate = previous + steps[lane] * inverse_norm * is_active[lane]
                estimate = estimate if estimate > f32(0) else f32(0)
                step = estimate - previous
                is_large = abs(step) > _STEP_TOLERANCE + _RELATIVE_STEP_TOLERANCE * estimate
                estimates[lane], steps[lane] = estimate, step
                has_moved[lane] = f32(1) if is_large else has_moved[lane]
            _subtract_steps(matrix, emitter, scratch, first, stop)
