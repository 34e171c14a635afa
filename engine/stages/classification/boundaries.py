"""Move gates into a sample's density valleys, where the reference shows that its lab did so."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dgcytof.core.model import Boundaries
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.sampling import rank_within_groups

BIN_COUNT = 64
MAX_OFFSET_BINS = 8
PENALTIES = (0.3, 1.0)
"""The costs of an offset that training tries for each marker, from the most adaptive."""
TOLERATED_ERROR_RATIO = 1.1
"""A marker adapts only if that raises the errors on the reference's own samples by less than this."""
MIN_UNCERTAINTY = 0.01
"""Added to a sample's mean uncertainty. Below it, the gates lie in gaps, and nothing is gained by a move."""
MIN_OFFSET_BINS = 0.5
"""A smaller offset is dropped, so that sampling noise leaves a gate where the lab drew it."""
PRIOR_UNCERTAIN_CELLS = 20
"""The penalty doubles for a sample with this few cells' worth of uncertainty, whose valleys are noise."""

_TEMPERATURE = 0.01
_PROFILE_CELLS = 16
_MAX_SAMPLES, _CELLS_PER_SAMPLE = 8, 8000
_OFFSET_BINS = np.arange(-MAX_OFFSET_BINS, MAX_OFFSET_BINS + 1)


def compute_uncertainty(logits: np.ndarray) -> np.ndarray:
    """Return the Gini impurity of each row's softmax: 0 inside a gate, and 0.5 on the edge between two."""
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -30))
    return 1 - np.einsum("ck,ck->c", odds, odds) / odds.sum(axis=1) ** 2


def fit_gate_offsets(boundaries: Boundaries, values: np.ndarray, logits: np.ndarray) -> np.ndarray | None:
    """Return the offset of each marker that leaves the fewest of a sample's cells on a boundary, or None."""
    if not len(values):
        return None
    moves = _find_valleys(boundaries, values, logits) - boundaries.baseline
    offsets = np.zeros(values.shape[1], np.float32)
    offsets[boundaries.markers] = np.where(abs(moves) > MIN_OFFSET_BINS * boundaries.step, moves, 0)
    return offsets if offsets.any() else None


def _find_valleys(boundaries: Boundaries, values: np.ndarray, logits: np.ndarray) -> np.ndarray:
    class_count, marker_count, _ = boundaries.uncertainty.shape
    bins = np.rint((values[:, boundaries.markers] - boundaries.start) / boundaries.step).clip(
        0, BIN_COUNT - 1
    )
    codes = (logits.argmax(axis=1)[:, None] * marker_count + np.arange(marker_count)) * BIN_COUNT
    counts = np.bincount((codes + bins.astype(np.intp)).ravel(), minlength=boundaries.uncertainty.size)
    # `pairs[m, a, b]` is the summed uncertainty of the cells in bin `a` of marker `m`, if moved to bin `b`.
    histogram = counts.astype(np.float32).reshape(class_count, marker_count, BIN_COUNT)
    pairs = histogram.transpose(1, 2, 0) @ boundaries.uncertainty.swapaxes(0, 1)
    origins = np.arange(BIN_COUNT)
    totals = pairs[:, origins, (origins + _OFFSET_BINS[:, None]).clip(0, BIN_COUNT - 1)].sum(axis=2)
    current = compute_uncertainty(logits).sum() + MIN_UNCERTAINTY * len(values)
    offsets = _OFFSET_BINS * boundaries.step[:, None]
    penalty = boundaries.penalty * (1 + PRIOR_UNCERTAIN_CELLS / current)
    costs = totals / current + penalty[:, None] * offsets**2
    weights = np.exp((costs.min(axis=1, keepdims=True) - costs) / _TEMPERATURE)
    return np.average(offsets, axis=1, weights=weights)


def fit_boundaries(
    classifier: Classifier, values: np.ndarray, classes: np.ndarray, samples: np.ndarray, seed: int
) -> Boundaries | None:
    """Choose each marker's penalty by adapting to each reference sample. Return None if none adapts."""
    order = np.random.default_rng(seed).permutation(len(values))
    values, classes, samples = values[order], classes[order], samples[order]
    profiled = _profile_boundaries(classifier, values, classes)
    largest = np.argsort(-np.bincount(samples), kind="stable")[:_MAX_SAMPLES]
    subsets = [
        rows for sample in largest if len(rows := np.flatnonzero(samples == sample)[:_CELLS_PER_SAMPLE])
    ]
    logits = [classifier.score_values(values[rows]).logits for rows in subsets]

    def count_errors(offsets: np.ndarray) -> int:
        predictions = (
            classifier.score_values(values[rows], offset).logits.argmax(axis=1)
            for rows, offset in zip(subsets, offsets, strict=True)
        )
        return int(np.count_nonzero(np.concatenate(list(predictions)) != classes[np.concatenate(subsets)]))

    identity = np.eye(values.shape[1], dtype=np.float32)
    tolerated = TOLERATED_ERROR_RATIO * count_errors(np.zeros((len(subsets), values.shape[1]))) + 2
    penalty, baseline = np.full((2, len(profiled.markers)), np.inf, np.float32)
    for candidate in PENALTIES:
        trial = replace(profiled, penalty=np.full(len(penalty), candidate))
        valleys = np.array(
            [_find_valleys(trial, values[rows], own) for rows, own in zip(subsets, logits, strict=True)]
        )
        for index in np.flatnonzero(penalty == np.inf):
            if count_errors(valleys[:, index, None] * identity[profiled.markers[index]]) <= tolerated:
                penalty[index], baseline[index] = candidate, valleys[:, index].mean()
    kept = np.flatnonzero(penalty < np.inf)
    if not len(kept):
        return None
    grid = profiled.markers[kept], profiled.start[kept], profiled.step[kept]
    return Boundaries(*grid, profiled.uncertainty[:, kept], penalty[kept], baseline[kept])


def transfer_boundaries(
    previous: Boundaries, classifier: Classifier, values: np.ndarray, classes: np.ndarray
) -> Boundaries | None:
    """Return a retrained network's boundaries, on which the same markers adapt as on `previous`."""
    profiled = _profile_boundaries(classifier, values, classes)
    markers, kept, shared = np.intersect1d(profiled.markers, previous.markers, return_indices=True)
    if not len(markers):
        return None
    grid = markers, profiled.start[kept], profiled.step[kept]
    return Boundaries(
        *grid, profiled.uncertainty[:, kept], previous.penalty[shared], previous.baseline[shared]
    )


def _profile_boundaries(classifier: Classifier, values: np.ndarray, classes: np.ndarray) -> Boundaries:
    """Sweep each marker for a few cells of each class. Keep the markers with a boundary among the cells."""
    class_count, marker_count = len(classifier.model.populations) + 1, values.shape[1]
    low, high = np.quantile(values[:50_000], [0.001, 0.999], axis=0).astype(np.float32)
    start, step = low - 0.5, (high - low + 1) / (BIN_COUNT - 1)
    rows = np.flatnonzero(rank_within_groups(classes, np.arange(len(classes))) < _PROFILE_CELLS)
    class_means = np.eye(class_count, dtype=np.float32)[classes[rows]].T
    class_means /= class_means.sum(axis=1, keepdims=True).clip(1)
    uncertainty = np.empty((class_count, marker_count, BIN_COUNT), np.float32)
    for marker in range(marker_count):
        swept = values[rows].repeat(BIN_COUNT, axis=0)
        swept[:, marker] = np.tile(start[marker] + step[marker] * np.arange(BIN_COUNT), len(rows))
        uncertainties = compute_uncertainty(classifier.score_values(swept).logits)
        uncertainty[:, marker] = class_means @ uncertainties.reshape(len(rows), BIN_COUNT)
    markers = np.flatnonzero(np.ptp(uncertainty, axis=2).max(axis=0) > 0.2).astype(np.int32)
    unset = np.zeros(len(markers), np.float32)
    return Boundaries(markers, start[markers], step[markers], uncertainty[:, markers], unset, unset)
