"""Detection of beads, debris, doublets and dead cells.

Each `find_` function yields lists of thresholds only if the artifact forms a separate mode. The tails of a
clean file decay steadily, so it gets none. A difference of `log(n)` between signals is a factor of `n`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dgcytof.core.bead_sets import BEAD_SETS
from dgcytof.core.samples import Channel
from dgcytof.stages.clean.event_sample import EventSample, Threshold

# The first mass of each kind of bead is one that no antibody uses: cerium 140, or else lanthanum 139.
_BEAD_MASSES = [sorted(masses, key=lambda mass: mass != 140) for masses in BEAD_SETS.values()]
_ANUCLEATE_MARKER = re.compile(r"CD(235|71|61|41|42)(?!\d)|Ter.?119|glycophorin", re.IGNORECASE)

_MIN_STAINED_SIGNAL = math.asinh(40 / 5)
_MIN_BEAD_SIGNAL = math.asinh(150 / 5)
_DEBRIS_GAP = math.log(6)
_DEAD_GAP = math.log(10)
_DOUBLET_GAP = math.log(1.5)
_MIN_EVENT_COUNT = 10
_BINS_PER_UNIT = 8


class DnaLevel(NamedTuple):
    """A DNA channel, and the signal of a single cell in it."""

    channel: int
    signal: float


@lru_cache(maxsize=16)
def select_diagnostic_columns(channels: tuple[Channel, ...]) -> tuple[int, ...]:
    """Return the channels that detection may read: none for fluorescence, or for antibodies alone."""
    roles = {channel.role for channel in channels}
    if "scatter" in roles or not roles & {"dna", "viability", "bead"}:
        return ()
    return tuple(
        index
        for index, channel in enumerate(channels)
        if channel.role in ("dna", "viability", "length", "gaussian")
        or any(channel.mass in masses for masses in _BEAD_MASSES)
        or _ANUCLEATE_MARKER.search(channel.marker)
    )


def estimate_dna_level(events: EventSample) -> DnaLevel | None:
    """Use iridium 193, the brighter isotope, if present. Return None if DNA was not stained."""
    channel = max(
        events.find_channels("dna"), key=lambda index: events.channels[index].mass == 193, default=None
    )
    if channel is None:
        return None
    counts = np.sort(events.get_counts(channel)[:: len(events.rows) // 2000 + 1])
    # The median weighted by DNA content lies among the cells, even if most events are debris.
    cumulative_dna = counts.clip(0, counts[int(0.95 * (len(counts) - 1))]).cumsum()
    weighted_median = math.asinh(counts[cumulative_dna.searchsorted(cumulative_dna[-1] / 2)] / 5)
    bounds = counts.searchsorted([5 * math.sinh(weighted_median + offset) for offset in (-1.2, 1.2)])
    level = np.arcsinh(counts[bounds.sum() // 2] * np.float32(1 / 5))
    return DnaLevel(channel, float(level)) if level > _MIN_STAINED_SIGNAL else None


def find_beads(events: EventSample, dna: DnaLevel | None) -> Iterator[list[Threshold]]:
    """Beads are bright in all their masses. Where antibodies could mimic that, they must also lack DNA."""
    channel_by_mass = {channel.mass: index for index, channel in enumerate(events.channels)}
    no_dna = [Threshold(dna.channel, dna.signal - _DEBRIS_GAP, above=False)] if dna else []
    for masses in _BEAD_MASSES:
        if masses[0] not in channel_by_mass:
            continue
        channels = [channel_by_mass[mass] for mass in masses if mass in channel_by_mass]
        has_blank_channel = events.channels[channels[0]].role in ("bead", "empty")
        bright = [Threshold(channel, _MIN_BEAD_SIGNAL) for channel in channels]
        is_bright = events.select(bright)
        bright_count = np.count_nonzero(is_bright)
        is_bead = events.select(bright + no_dna) if bright_count else is_bright
        # A barcode can be bright in every mass of a bead, but then nearly all such events are cells.
        if (
            no_dna
            and (has_blank_channel or len(channels) >= 3)
            and np.count_nonzero(is_bead) >= max(_MIN_EVENT_COUNT, bright_count / 3)
        ):
            medians = [_compute_median(events.compute_signal(channel, is_bead)) for channel in channels]
            bright = [
                Threshold(channel, median - 1) for channel, median in zip(channels, medians, strict=True)
            ]
            yield bright if len(channels) >= 4 - has_blank_channel else bright + no_dna
            return
        if has_blank_channel and len(channels) >= len(masses) - 1:
            yield bright
        elif has_blank_channel and no_dna and masses is _BEAD_MASSES[0]:
            yield bright + no_dna


def find_debris(events: EventSample, dna: DnaLevel | None) -> Iterator[list[Threshold]]:
    """Debris has a fraction of a cell's DNA. So do red cells and platelets, which are kept if stained."""
    if not dna or not events.select([Threshold(dna.channel, dna.signal - _DEBRIS_GAP, above=False)]).any():
        return
    unstained = [
        Threshold(channel, _MIN_STAINED_SIGNAL, above=False)
        for channel in events.find_channels("marker")
        if _ANUCLEATE_MARKER.search(events.channels[channel].marker)
    ]
    offsets = dna.signal - events.compute_signal(dna.channel, events.select(unstained))
    gap = _find_valley(offsets, _DEBRIS_GAP)
    if gap == _DEBRIS_GAP:
        # The largest fragments would form a cluster, so move towards the cells while the density falls.
        edges = _DEBRIS_GAP - np.arange(7) / _BINS_PER_UNIT
        counts = np.histogram(offsets, edges[::-1])[0][::-1]
        running_min = np.minimum.accumulate(counts)
        is_rising = np.append(counts > running_min + 2 * np.sqrt(running_min) + 2, True)
        gap = float(edges[is_rising.argmax()])
    if gap is not None:
        yield [Threshold(dna.channel, dna.signal - gap, above=False), *unstained]


def find_doublets(events: EventSample, dna: DnaLevel | None) -> Iterator[list[Threshold]]:
    """A doublet has two cells' DNA and an irregular pulse; a dividing cell has only the DNA."""
    if not dna:
        return
    high_dna = Threshold(dna.channel, dna.signal + _DOUBLET_GAP)
    has_high_dna = events.select([high_dna])
    if np.count_nonzero(has_high_dna) < _MIN_EVENT_COUNT:
        return
    is_singlet = ~has_high_dna & events.select([Threshold(dna.channel, dna.signal - _DOUBLET_GAP)])
    if np.count_nonzero(is_singlet) < _MIN_EVENT_COUNT:
        return
    # A large cell is a long event too, so the fit to a Gaussian pulse is better evidence where it exists.
    pulse_channels = [
        channel
        for channel in events.find_channels("gaussian")
        if events.channels[channel].name.lower() in ("residual", "center")
    ]
    rules, is_candidate = [], np.zeros_like(is_singlet)
    for channel in pulse_channels or events.find_channels("length"):
        singlets = events.compute_signal(channel, is_singlet)
        median = _compute_median(singlets)
        robust_deviation = 1.48 * _compute_median(np.abs(singlets - median))
        threshold = Threshold(channel, median + max(2 * robust_deviation, math.log(1.25)))
        is_irregular = threshold.select(events.compute_signal(channel, has_high_dna))
        min_fraction = max(0.2, 4 * threshold.select(singlets).mean())
        if np.count_nonzero(is_irregular) >= _MIN_EVENT_COUNT and is_irregular.mean() > min_fraction:
            rules.append([high_dna, threshold])
            is_candidate[has_high_dna] |= is_irregular
    if rules and _has_average_profile(events, is_candidate, is_singlet):
        yield from rules


def find_dead_cells(events: EventSample, dna: DnaLevel | None) -> Iterator[list[Threshold]]:
    """Dead cells take up many times the viability stain that live ones do, monocytes included."""
    for channel in events.find_channels("viability"):
        if np.count_nonzero(events.select([Threshold(channel, _MIN_STAINED_SIGNAL)])) < _MIN_EVENT_COUNT:
            continue
        signal = np.sort(events.compute_signal(channel, events.is_cell))
        # The dimmest cells are alive, even if most cells are not.
        live_level = float(signal[np.searchsorted(signal, signal[len(signal) // 10] + 2) // 2])
        gap = _find_valley(signal - live_level, max(_DEAD_GAP, _MIN_STAINED_SIGNAL - live_level))
        if gap is not None:
            yield [Threshold(channel, live_level + gap)]


def _find_valley(offsets: np.ndarray, min_offset: float) -> float | None:
    """Return the valley before a second mode of `offsets`, at `min_offset` or beyond; None if there is none.

    A mode outnumbers the events in the unit before it, which a tail that halves per unit cannot do.
    """
    unit = _BINS_PER_UNIT
    tail = offsets[offsets > min_offset - 1]
    if len(tail) < _MIN_EVENT_COUNT:
        return None
    bins = ((tail - (min_offset - 1)) * unit).astype(np.intp).clip(0, 12 * unit)
    counts = np.bincount(bins, minlength=13 * unit)
    survival = np.cumsum(counts[::-1])[::-1]
    beyond, before = survival[unit:], survival[:-unit] - survival[unit:]
    significant_bins = np.flatnonzero(beyond - before > 3 * np.sqrt(beyond + before + 1))
    if not len(significant_bins):
        return None
    median_bin = np.count_nonzero(beyond > beyond[significant_bins[0]] / 2)
    density = np.convolve(counts, np.ones(3), "same")[unit : unit + median_bin]
    return min_offset + int(np.argmax(density <= density.min() + 2 * np.sqrt(density.min()))) / unit


def _has_average_profile(events: EventSample, is_candidate: np.ndarray, is_singlet: np.ndarray) -> bool:
    """Random pairs of cells have the sample's mean marker profile; a population of large cells does not."""
    markers = events.find_channels("marker")
    if not markers:
        return True
    pairs, cells = (np.sqrt(events.compute_mean_counts(mask, markers)) for mask in (is_candidate, is_singlet))
    return bool(pairs @ cells > 0.95 * np.linalg.norm(pairs) * np.linalg.norm(cells))


def _compute_median(values: np.ndarray) -> float:
    """The upper median, which takes a fraction of `np.median`'s time."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
