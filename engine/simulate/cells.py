"""Simulated events, as arrays of ion counts.

A cell's expected count is its population's, times the cell's size (shared by all markers) and a log-normal
factor of its own. Counting noise is added, and signals under the detection limit read as zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from statistics import NormalDist

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.samples import Channel, Reference
from dgcytof.simulate.blood import FRACTIONS, POPULATIONS, compute_median_counts, marker_channels

BEAD, DEBRIS, DOUBLET, DEAD = -2, -3, -4, -5
"""The true labels of events that are not single live cells."""

INSTRUMENT = (
    Channel("Time", "", "Time", None, "time"),
    Channel("Event_length", "", "Event_length", None, "length"),
    Channel("Rh103Di", "103Rh_Viability", "Viability", 103, "viability"),
    Channel("Ce140Di", "140Ce_Bead", "Bead", 140, "bead"),
    Channel("Ir191Di", "191Ir_DNA1", "DNA1", 191, "dna"),
    Channel("Ir193Di", "193Ir_DNA2", "DNA2", 193, "dna"),
)

_CHUNK_SIZE = 2048
_BACKGROUND = 0.7
_DETECTION_LIMIT = 0.6
_BEAD_MASSES = (142, 151, 153, 165, 175, 176)


def simulate_cells(
    count: int,
    markers: int = 32,
    seed: int = 0,
    *,
    planted: float = 0,
    ungated: float = 0,
    variation: float = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 counts (cells x markers), and each cell's int16 index into POPULATIONS, or NONE.

    `planted` and `ungated` are fractions of the cells. `variation` scales the deviation of composition and
    staining from the average donor: 0 for none, 1 for a typical amount.
    """
    donor = Donor(markers, np.random.default_rng(seed), planted, ungated, variation)
    truth = donor.draw_labels(count)
    counts = np.empty((count, markers), np.float32)
    for rows in _iter_chunks(count):
        counts[rows] = donor.draw_counts(truth[rows])
    return counts, truth


def simulate_reference(count: int, markers: int = 32, seed: int = 0, *, ungated: float = 0) -> Reference:
    """Return gated cells of the average donor, for training."""
    counts, truth = simulate_cells(count, markers, seed, ungated=ungated)
    present = np.unique(truth[truth != NONE])
    return Reference(
        values=np.arcsinh(counts / np.float32(5)),
        label=np.where(truth == NONE, NONE, np.searchsorted(present, truth)).astype(np.int16),
        sample=np.zeros(count, np.int32),
        markers=marker_channels(markers),
        populations=tuple(POPULATIONS[index] for index in present),
        samples=("reference",),
        cofactor=5.0,
    )


def shift_batch(counts: np.ndarray, size: float = 1, seed: int = 0) -> np.ndarray:
    """Apply a batch effect to `counts`: a gain and extra background for each marker.

    At `size` 1 a gain is typically 1.6 times up or down, and the background a few counts.
    """
    rng, markers = np.random.default_rng(seed), int(counts.shape[1])
    gain = np.exp(rng.normal(0, 0.5 * size, markers)).astype(np.float32)
    background = rng.exponential(1.5 * size, markers).astype(np.float32)
    return counts * gain + background * rng.standard_exponential(counts.shape, np.float32)


class Donor:
    """One sample's composition and staining, and its random number generator."""

    def __init__(
        self, markers: int, rng: np.random.Generator, planted: float, ungated: float, variation: float
    ) -> None:
        self.rng = rng
        self.is_bead_channel = np.array(
            [channel.mass in _BEAD_MASSES for channel in marker_channels(markers)]
        )
        fractions = FRACTIONS * np.exp(rng.normal(0, 0.3 * variation, len(FRACTIONS)))
        self.gated_fractions = fractions / fractions.sum()
        self.fractions = np.append(self.gated_fractions * (1 - planted - ungated), ungated)
        self.fractions[-2] = planted
        median_counts = compute_median_counts(markers) * np.exp(rng.normal(0, 0.04 * variation, markers))
        self.median_counts = median_counts.astype(np.float32)
        # Background varies more from cell to cell than a stain does.
        stain = np.resize([0.25, 0.3, 0.3, 0.35, 0.3, 0.35, 0.45, 0.4, 0.45], markers)
        self.spread = (stain + 0.5 / (1 + median_counts / 5)).astype(np.float32)

    def draw_labels(self, count: int, artifact_fraction: float = 0) -> np.ndarray:
        """Draw true labels. `artifact_fraction` is equally beads, debris, doublets and dead cells."""
        labels = np.array([*range(len(POPULATIONS)), NONE, BEAD, DEBRIS, DOUBLET, DEAD], np.int16)
        return self.rng.choice(
            labels, count, p=np.append(self.fractions * (1 - artifact_fraction), [artifact_fraction / 4] * 4)
        )

    def draw_counts(self, truth: np.ndarray) -> np.ndarray:
        """Draw marker counts for events with the true labels `truth`."""
        population = truth.copy()
        unlabelled_rows = np.flatnonzero(truth < 0)
        population[unlabelled_rows] = self._draw_populations(len(unlabelled_rows))
        expected, spread = self.median_counts[population], self.spread[population]
        if len(unlabelled_rows):
            spread[truth == BEAD] = 0.1
            self._apply_artifacts(expected, truth)
        expected *= np.exp(0.15 * self._draw_normal(len(truth), 1))
        expected += np.float32(_BACKGROUND)
        expected *= np.exp(spread * self._draw_normal(*expected.shape))
        return self._add_counting_noise(expected)

    def iter_events(self, truth: np.ndarray, instrument: bool) -> Iterator[np.ndarray]:
        """Yield chunks of events: the INSTRUMENT channels if `instrument`, then the markers."""
        for rows in _iter_chunks(len(truth)):
            counts = self.draw_counts(truth[rows])
            yield (
                np.hstack([self._draw_instrument_channels(truth[rows], rows.start), counts])
                if instrument
                else counts
            )

    def _apply_artifacts(self, expected: np.ndarray, truth: np.ndarray) -> None:
        # Ungated cells fall outside their gates: CD45 is dim, and every other marker is dimmed at random.
        ungated, doublets = truth == NONE, truth == DOUBLET
        expected[ungated] *= np.exp(-1.2 * np.abs(self._draw_normal(int(ungated.sum()), expected.shape[1])))
        expected[ungated, 0] *= 0.2
        expected[doublets] += self.median_counts[self._draw_populations(int(doublets.sum()))]
        expected[truth == DEBRIS] *= 0.05
        expected[truth == DEAD] = 0.4 * expected[truth == DEAD] + 8
        expected[truth == BEAD] = 1500 * self.is_bead_channel

    def _draw_instrument_channels(self, truth: np.ndarray, start: int) -> np.ndarray:
        count = len(truth)
        nuclei = np.select([truth == BEAD, truth == DEBRIS, truth == DOUBLET], [0.001, 0.06, 2], 1)
        dna = 500 * nuclei * np.exp(np.where(truth == DEBRIS, 0.6, 0.09) * self._draw_normal(count))
        viability = np.where(truth == DEAD, 300, 2) * np.exp(0.5 * self._draw_normal(count))
        bead = np.where(truth == BEAD, 2000, 0.3) * np.exp(0.12 * self._draw_normal(count))
        length = np.rint(np.where(truth == DOUBLET, 30, 17) * np.exp(0.12 * self._draw_normal(count)))
        milliseconds = 3 * (start + np.arange(count) + self.rng.random(count))
        counts = self._add_counting_noise(
            np.column_stack([viability, bead, dna, 1.75 * dna]).astype(np.float32)
        )
        return np.column_stack([milliseconds, length, counts]).astype(np.float32)

    def _draw_populations(self, count: int) -> np.ndarray:
        return self.rng.choice(len(POPULATIONS), count, p=self.gated_fractions)

    def _add_counting_noise(self, expected: np.ndarray) -> np.ndarray:
        expected += np.sqrt(expected) * self._draw_normal(*expected.shape) - np.float32(_DETECTION_LIMIT)
        return np.maximum(expected, 0, out=expected)

    def _draw_normal(self, *shape: int) -> np.ndarray:
        # Looking up 14 random bits is several times as fast as Generator.standard_normal.
        count = int(np.prod(shape))
        bits = self.rng.bit_generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
        return _get_normal_quantiles().take(bits >> 2, mode="clip").reshape(shape)


@cache
def _get_normal_quantiles() -> np.ndarray:
    quantile = NormalDist().inv_cdf
    return np.array([quantile((index + 0.5) / 2**14) for index in range(2**14)], np.float32)


def _iter_chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, count, _CHUNK_SIZE))
