"""Simulated barcoded pools with known truth."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

DOUBLET, DEBRIS = -2, -3
"""The truth of an event that belongs to no sample."""


@dataclass(frozen=True)
class PoolDesign:
    """Spreads are standard deviations of a natural logarithm. `leak` is a negative's share of a positive."""

    channel_count: int = 6
    positive_count: int = 3
    size_ratio: float = 1
    absent_count: int = 0
    counts: float = 1000
    size_spread: float = 0.4
    staining_spread: float = 0.15
    gain_spread: float = 0.1
    noise_spread: float = 0.15
    leak: float = 0.005
    background: float = 2
    doublet_fraction: float = 0.1
    debris_fraction: float = 0.03
    has_fragments: bool = False


DESIGNS = {
    "even, 3 of 6": PoolDesign(),
    "sizes 100 to 1": PoolDesign(size_ratio=100),
    "sizes 1,000 to 1, 6 absent": PoolDesign(size_ratio=1000, absent_count=6),
    "uneven staining": PoolDesign(size_ratio=20, staining_spread=0.8),
    "dim and noisy": PoolDesign(size_ratio=10, counts=120, noise_spread=0.4, leak=0.03, background=4),
    "30% doublets": PoolDesign(size_ratio=10, doublet_fraction=0.3, size_spread=0.7),
    "20% cell fragments": PoolDesign(size_ratio=10, debris_fraction=0.2, has_fragments=True),
    "2 of 5, unequal channels": PoolDesign(5, 2, size_ratio=10, counts=300, gain_spread=0.9, leak=0.02),
    "4 of 9": PoolDesign(9, 4, size_ratio=10),
    "1 of 4": PoolDesign(4, 1, size_ratio=10, counts=200, leak=0.03, noise_spread=0.3),
}


class Pool(NamedTuple):
    """`counts` is events x channels. `truth` is the index in `codes`, DOUBLET or DEBRIS."""

    counts: np.ndarray
    truth: np.ndarray
    codes: np.ndarray


def list_codes(channel_count: int, positive_count: int) -> np.ndarray:
    subsets = combinations(range(channel_count), positive_count)
    return np.array([np.isin(np.arange(channel_count), subset) for subset in subsets])


def simulate_pool(design: PoolDesign, event_count: int, seed: int, codes: np.ndarray | None = None) -> Pool:
    """Two cells of one sample count as that sample, since no barcode can tell them from one."""
    rng = np.random.default_rng(seed)
    codes = list_codes(design.channel_count, design.positive_count) if codes is None else codes
    shape = event_count, codes.shape[1]
    sizes = np.geomspace(1, design.size_ratio, len(codes) - design.absent_count)
    sizes = rng.permutation(np.append(sizes, np.zeros(design.absent_count)))
    levels = design.counts * rng.lognormal(0, design.staining_spread, (len(codes), 1))
    gains = rng.lognormal(0, design.gain_spread, codes.shape[1])
    profiles = levels * gains * np.where(codes, 1, design.leak * rng.lognormal(0, 0.4, codes.shape))

    def draw_cells() -> tuple[np.ndarray, np.ndarray]:
        samples = rng.choice(len(codes), event_count, p=sizes / sizes.sum())
        cell_sizes = rng.lognormal(0, design.size_spread, (event_count, 1))
        return samples, profiles[samples] * cell_sizes * rng.lognormal(0, design.noise_spread, shape)

    (truth, means), (partners, partner_means), kind = draw_cells(), draw_cells(), rng.random(event_count)
    is_doublet, is_debris = kind < design.doublet_fraction, kind > 1 - design.debris_fraction
    means[is_doublet] += partner_means[is_doublet]
    debris = design.counts * gains * rng.lognormal(np.log(0.02), 1, shape)
    if design.has_fragments:
        debris = means * rng.lognormal(np.log(0.02), 0.7, (event_count, 1))
    means[is_debris] = debris[is_debris]
    truth[is_doublet & (partners != truth)], truth[is_debris] = DOUBLET, DEBRIS
    counts = rng.poisson(means + rng.exponential(design.background, shape))
    return Pool((counts - rng.random(shape) * (counts > 0)).astype(np.float32), truth, codes)
