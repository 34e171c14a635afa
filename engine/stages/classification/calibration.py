"""Spearman calibration, in its exact linear form.

Let z be a cell's marker ranks, centred and scaled to length 1, and S the sum of z over a population's n
cells. The cell's mean correlation with the population is z.S / n, and the population's own mean over distinct
pairs, its homology, is (|S|^2 - n) / (n (n - 1)). No n x n matrix is needed.
"""

from typing import Any

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import Array
from dgcytof.core.model import RankSums
from dgcytof.kernels.cell import RANK_SCALE


def compute_rank_sums(backend: Backend, values: Array, population: Array, population_count: int) -> RankSums:
    """Sum the cells of each population, leaving out those of none and constant ones, which have no ranks.

    The sums of any split of the cells add up to exactly the sums of the whole.
    """
    if len(values) != len(population):
        raise ValueError(f"values has {len(values)} cells, but population has {len(population)}.")
    totals = backend.download(backend.sum_ranks(values, population, population_count))
    return RankSums(sums=totals[:, :-1] / RANK_SCALE, counts=totals[:, -1].copy())


def add_rank_sums(first: RankSums | None, second: RankSums | None) -> Any:
    if first is None or second is None:
        return first or second
    return RankSums(first.sums + second.sums, first.counts + second.counts)


def compute_homology(ranks: RankSums) -> np.ndarray:
    """Return each population's mean correlation between distinct cells: NaN if it has fewer than two."""
    counts = np.where(ranks.counts > 1, ranks.counts, np.nan)
    return (np.square(ranks.sums).sum(axis=1) - counts) / (counts * (counts - 1))


def compute_targets(ranks: RankSums) -> tuple[np.ndarray, np.ndarray]:
    """Return each population's mean unit rank vector and homology, in float32."""
    means = ranks.sums / np.maximum(ranks.counts, 1)[:, None]
    return means.astype(np.float32, order="C"), compute_homology(ranks).astype(np.float32)


def calibrate_cells(backend: Backend, values: Array, ranks: RankSums) -> tuple[Array, Array]:
    """Apply the paper's rule: return the best correlated population whose homology a cell beats, or NONE.

    Also return that correlation. Both are on the device.
    """
    if values.shape[1] != ranks.sums.shape[1]:
        raise ValueError(f"values has {values.shape[1]} markers, and ranks {ranks.sums.shape[1]}.")
    return backend.correlate(values, *compute_targets(ranks))
