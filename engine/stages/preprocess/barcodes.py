"""Fits the debarcoder to a sample of a pool's events.

The preliminary code and the separation are those of Zunder et al. (2015). The cut-offs come from a mixture
model instead of a yield curve: each code's singlets, against events with a channel in the opposite state.
The codes share their priors, so a rare or absent sample is not fitted to other samples' doublets.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.kernels.preprocessing import BarcodeCalls, BarcodeModel
from dgcytof.stages.preprocess.event_operations import call_barcodes

_ITERATION_COUNT = 5
_MEAN_PRIOR_EVENTS = 5
_VARIANCE_PRIOR_EVENTS = 20
_MIN_DEVIATION_PER_GAP = 0.08
_IMBALANCE_PER_GAP = 0.12
_DOUBLET_SPREAD = 1.5
_DEBRIS_DEVIATION_PER_GAP = 0.25
_SCALE_PERCENTILE = 95
_MAX_ODDS = 1
_MAX_SEPARATION = 1000
_CUTOFF_DEVIATIONS = 4.5
_MAX_CUTOFF_DROP = 0.57


def fit_barcode_model(signals: np.ndarray, codes: np.ndarray, stated_cutoffs: np.ndarray) -> BarcodeModel:
    """Fit to `signals` (channels x events, arcsinh), for the boolean `codes` (samples x channels).

    A code with a number in `stated_cutoffs`, and not NaN, is decided by that cut-off alone.
    """
    model = _create_initial_model(signals, codes)
    calls = _call_codes(signals, model)
    gaps = np.sort(calls.separations[calls.codes >= 0].clip(0))
    # Weighting by the squared gap puts the median among the singlets, even if most events are debris.
    weights = np.cumsum(gaps**2, dtype=np.float64)
    typical_gap = gaps[weights.searchsorted(weights[-1] / 2)] if len(gaps) else 0
    is_singlet = (calls.codes >= 0) & (calls.separations > typical_gap / 2)
    if not is_singlet.any():
        return model._replace(cutoffs=np.ones(len(codes), np.float32), max_odds=-model.scales)
    for _ in range(_ITERATION_COUNT):
        model = _estimate_model(signals, codes, model, calls, is_singlet)
        calls = _call_codes(signals, model)
        is_probable = (calls.codes >= 0) & (calls.doublet_odds + calls.debris_odds < _MAX_ODDS)
        cutoffs = _compute_cutoffs(calls, is_singlet & is_probable, len(codes))
        is_singlet = is_probable & (calls.separations >= cutoffs[calls.codes])

    scales = np.empty(len(codes), np.float32)
    order = np.argsort(calls.codes.astype(np.int16), kind="stable")
    edges = calls.codes[order].searchsorted(np.arange(len(codes) + 1))
    for index, code in enumerate(codes):
        rows = order[edges[index] : edges[index + 1]]
        positives = signals[:, rows][code]
        scale = np.percentile(positives, _SCALE_PERCENTILE) if positives.size else model.scales[index]
        scales[index] = max(scale, 0.1)
    cutoffs = np.where(np.isfinite(cutoffs), cutoffs * model.scales / scales, 1)
    is_stated = np.isfinite(stated_cutoffs)
    return model._replace(
        scales=scales,
        cutoffs=np.where(is_stated, stated_cutoffs, cutoffs).astype(np.float32),
        max_odds=np.where(is_stated, np.inf, _MAX_ODDS).astype(np.float32),
    )


def _call_codes(signals: np.ndarray, model: BarcodeModel) -> BarcodeCalls:
    return call_barcodes(CpuBackend(), signals, model, np.zeros(signals.shape[1], np.int16))


def _create_initial_model(signals: np.ndarray, codes: np.ndarray) -> BarcodeModel:
    """Return a model that gives preliminary codes, with their unscaled gaps as the separations."""
    positive_counts = codes.sum(axis=1)
    positive_count = int(positive_counts[0]) if np.ptp(positive_counts) == 0 else 0
    patterns = (codes.astype(np.int64) << np.arange(codes.shape[1])).sum(axis=1)
    threshold = 0.0 if positive_count else _find_two_means_threshold(signals)
    (code_count, channel_count), ones = codes.shape, np.ones(len(codes), np.float32)
    return BarcodeModel(
        positive_count,
        thresholds=np.full(channel_count, threshold, np.float32),
        patterns=patterns,
        levels=ones,
        singlets=np.zeros((channel_count, code_count, 4), np.float32),
        opposites=np.zeros((channel_count, 4), np.float32),
        scales=ones * np.float32(max(1, 2 * threshold)),
        cutoffs=-ones,
        max_odds=ones,
    )


def _find_two_means_threshold(signals: np.ndarray) -> float:
    values = np.sort(signals[:, :: signals.shape[1] // 10_000 + 1], axis=None).astype(np.float64)
    if len(values) < 2:
        return 0.0
    counts, sums = np.arange(1, len(values)), np.cumsum(values)[:-1]
    low_means, high_means = sums / counts, (values.sum() - sums) / counts[::-1]
    split = np.argmax(counts * counts[::-1] * (high_means - low_means) ** 2)
    return float(low_means[split] + high_means[split]) / 2


def _estimate_model(
    signals: np.ndarray, codes: np.ndarray, model: BarcodeModel, calls: BarcodeCalls, is_singlet: np.ndarray
) -> BarcodeModel:
    """The maximisation step. Each code's parameters are shrunk towards those of the whole pool."""
    code_count, rows = len(codes), np.flatnonzero(is_singlet)
    labels, values = calls.codes[rows].astype(np.intp), signals.take(rows, axis=1)
    counts = np.bincount(labels, minlength=code_count)[:, None]
    positive_counts = codes.sum(axis=1, keepdims=True).clip(1)

    def sum_by_code(terms: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(labels, row, code_count) for row in terms], axis=1)

    def expand_to_events(table: np.ndarray) -> np.ndarray:
        return table.T.astype(np.float32).take(labels, axis=1)

    def pool_by_state(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each channel's mean when positive and when negative. An unseen state borrows the others'."""
        pooled = []
        for mask in (codes, ~codes):
            totals, sizes = (sums * mask).sum(axis=0), (counts * mask).sum(axis=0)
            pooled.append((totals + totals.sum() / max(sizes.sum(), 1)) / (sizes + 1))
        return pooled[0], pooled[1]

    sums = sum_by_code(values)
    high, low = pool_by_state(sums)
    gap = max(float(np.mean(high - low)), 0.1)
    shared_means = np.where(codes, high, low)
    offsets = ((sums - counts * shared_means) * codes).sum(axis=1, keepdims=True) / positive_counts
    prior_means = shared_means + codes * offsets / (counts + 1)
    means = (sums + _MEAN_PRIOR_EVENTS * prior_means) / (counts + _MEAN_PRIOR_EVENTS)
    high_variances, low_variances = pool_by_state(sum_by_code((values - expand_to_events(shared_means)) ** 2))

    residuals = values - expand_to_events(means)
    brightness = (residuals * expand_to_events(codes / positive_counts)).sum(axis=0)
    slopes = sum_by_code(residuals * brightness) / (sum_by_code(brightness[None] ** 2) + _MEAN_PRIOR_EVENTS)
    slopes = slopes.clip(0, 1) * ~codes
    residuals -= expand_to_events(slopes) * brightness
    # Background is skewed, so each variance is that of the side which faces the opposite state.
    squares = 2 * sum_by_code((residuals * expand_to_events(np.where(codes, -1, 1))).clip(0) ** 2)
    prior_squares = _VARIANCE_PRIOR_EVENTS * np.where(codes, high_variances, low_variances)
    deviations = np.sqrt((squares + prior_squares) / (counts + _VARIANCE_PRIOR_EVENTS))
    deviations = deviations.clip(_MIN_DEVIATION_PER_GAP * gap)
    doublet_deviations = _DOUBLET_SPREAD * np.sqrt(high_variances).clip(_MIN_DEVIATION_PER_GAP * gap)
    debris_deviations = np.full(len(low), _DEBRIS_DEVIATION_PER_GAP * gap)

    is_rejected = (calls.codes >= 0) & ~is_singlet
    is_debris = calls.debris_odds > calls.doublet_odds
    debris_counts, doublet_counts = (
        np.bincount(calls.codes[is_rejected & mask], minlength=code_count)[:, None]
        for mask in (is_debris, ~is_debris)
    )
    negative_counts = (~codes).sum(axis=1, keepdims=True).clip(1)
    priors = np.where(codes, (debris_counts + 1) / positive_counts, (doublet_counts + 1) / negative_counts)
    priors *= deviations / np.where(codes, debris_deviations, doublet_deviations) / (counts + 0.1)
    # Channels of similar brightness share a threshold, so that the highest counts are the positives.
    midpoints = (high + low) / 2
    tolerated = (midpoints - midpoints.mean()).clip(-_IMBALANCE_PER_GAP * gap, _IMBALANCE_PER_GAP * gap)
    tables = {
        "thresholds": midpoints - tolerated,
        "levels": (means * codes / positive_counts).sum(axis=1),
        "singlets": np.stack([means.T, slopes.T, 1 / deviations.T, priors.T], axis=2),
        "opposites": np.stack([high, 1 / doublet_deviations, low, 1 / debris_deviations], axis=1),
        "scales": np.full(code_count, max(high.mean(), 0.1)),
    }
    fields: dict[str, Any] = {name: np.ascontiguousarray(table, np.float32) for name, table in tables.items()}
    return model._replace(**fields)


def _compute_cutoffs(calls: BarcodeCalls, is_singlet: np.ndarray, code_count: int) -> np.ndarray:
    """Return the lower limit of each code's singlet separations, or infinity for a code with no singlets."""
    labels = calls.codes[is_singlet]
    counts = np.bincount(labels, minlength=code_count)
    # One sort orders the separations within every code.
    offsets = 4.0 * _MAX_SEPARATION * np.arange(code_count)
    ordered = np.sort(offsets[labels] + calls.separations[is_singlet].clip(-_MAX_SEPARATION, _MAX_SEPARATION))
    low, median, high = (
        np.append(ordered, 0)[np.cumsum(counts) - counts + (counts * quantile).astype(np.intp)] - offsets
        for quantile in (0.25, 0.5, 0.75)
    )
    deviations = np.where(counts >= _VARIANCE_PRIOR_EVENTS, (high - low) / 1.349, np.inf)
    cutoffs = np.maximum(median - _CUTOFF_DEVIATIONS * deviations, median - _MAX_CUTOFF_DROP * np.abs(median))
    return np.where(counts > 0, cutoffs, np.inf)
