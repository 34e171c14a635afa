"""Finds a file's single calibration beads among its candidates, with no manual gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.core.samples import Channel
from dgcytof.kernels.preprocessing import BACKGROUND_COUNTS, MIN_BEAD_SHARE, BeadChannels

MIN_BEAD_COUNT = 10
MAX_BEAD_RATIO = 8.0
"""A single bead is within this factor of its file's median in every bead channel."""

_MIN_MEDIAN_SHARE = 0.7
_MIN_MEDIAN_COUNTS = 4 * BACKGROUND_COUNTS
_MAX_RATIO_DEVIATION = 0.5
_DNA_PER_QUARTILE = 4


class BeadEvents(NamedTuple):
    """Events in file order. `shares` are those of `compute_bead_share`, and `counts` is events x masses."""

    rows: np.ndarray
    times: np.ndarray
    shares: np.ndarray
    dna: np.ndarray
    counts: np.ndarray

    def select(self, selection: np.ndarray | slice) -> BeadEvents:
        return BeadEvents(*(column[selection] for column in self))


def locate_bead_channels(channels: Sequence[Channel], masses: Sequence[int]) -> BeadChannels:
    """DNA is read at iridium 191, because bead elements' oxides and hydroxides interfere at mass 193."""
    channel_masses = [channel.mass for channel in channels]
    cell_columns = [
        column
        for column, channel in enumerate(channels)
        if channel.role in ("marker", "dna") and channel.mass and channel.mass not in masses
    ]
    dna_columns = [column for column in cell_columns if channels[column].role == "dna"]
    return BeadChannels(
        np.array([channel_masses.index(mass) for mass in masses], np.int32),
        np.array(cell_columns, np.int32),
        max(dna_columns, key=lambda column: channel_masses[column] == 191, default=-1),
    )


def compute_robust_deviations(values: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, as estimated from its interquartile range."""
    low, high = compute_quantiles(values, np.array([0.25, 0.75]))
    return (high - low) / 1.349


def compute_quantiles(values: np.ndarray, quantiles: np.ndarray | float) -> np.ndarray:
    """Return the order statistics of each column, in a tenth of the time that `np.quantile` takes."""
    return np.sort(values, axis=0)[(np.asarray(quantiles) * len(values)).astype(np.intp)]


def select_single_beads(candidates: BeadEvents, has_blank_channel: bool) -> tuple[BeadEvents, float] | None:
    """Return the single beads and the most DNA counts that one has, or None if the file has no beads.

    Beads have nearly all their signal in the bead masses, in fixed ratios. Cells with antibodies on those
    masses have neither property. Barcodes on those masses have both, so unless `has_blank_channel` (a bead
    mass that stains no cell), beads must also lack DNA.
    """
    seeds = candidates.select(candidates.shares > MIN_BEAD_SHARE)
    if len(seeds.rows) < MIN_BEAD_COUNT:
        return None
    # Beads can absorb some intercalator. The lower quartile is among the singlets, even beside many doublets.
    dna = max(float(compute_quantiles(seeds.dna, 0.25)), 0)
    max_dna = BACKGROUND_COUNTS + _DNA_PER_QUARTILE * dna * (has_blank_channel or dna < _MIN_MEDIAN_COUNTS)
    seeds = seeds.select(seeds.dna <= max_dna)
    if len(seeds.rows) < MIN_BEAD_COUNT:
        return None
    medians, logarithms = compute_quantiles(seeds.counts, 0.5), np.log(seeds.counts)
    ratio_deviations = compute_robust_deviations(logarithms - logarithms.mean(axis=1, keepdims=True))
    if (
        compute_quantiles(seeds.shares, 0.5) < _MIN_MEDIAN_SHARE
        or medians.min() < _MIN_MEDIAN_COUNTS
        or ratio_deviations.max() > _MAX_RATIO_DEVIATION
    ):
        return None
    is_typical = (candidates.counts > medians / MAX_BEAD_RATIO) & (
        candidates.counts < medians * MAX_BEAD_RATIO
    )
    beads = candidates.select(is_typical.all(axis=1) & (candidates.dna <= max_dna))
    return (beads, max_dna) if len(beads.rows) >= MIN_BEAD_COUNT else None
