"""A few cells of each population in each sample, for the report's back-gating plots."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dgcytof.core.cells import NONE, Cells
from dgcytof.stages.sampling import KEY_RANGE, rank_within_groups

TOTAL_CELLS = 400_000
MAX_QUOTA = 400
DECODED_ROWS = 2**14
"""Of a source that decodes only whole blocks, only so many first rows are read again.

The cohort's sampled cells, whose values are already known, stand for its other rows.
"""


class BackgatingCells(NamedTuple):
    """Cells of one sample: their `population` codes, and arcsinh `values` after any batch correction."""

    population: np.ndarray
    values: np.ndarray


def compute_quota(is_present: np.ndarray) -> int:
    """Return the cells to select of each population in each sample, from a samples x populations mask."""
    return int(np.clip(TOTAL_CELLS // max(int(is_present.sum()), 1), 1, MAX_QUOTA))


def thin_sampled_cells(cells: Cells, weights: np.ndarray) -> np.ndarray:
    """Return a mask of the cohort's sampled `cells` that is a uniform sample of each population.

    They were sampled by status and cluster, each at a rate of about one over its `weights`.
    """
    population = cells.labels.population
    max_weights = np.ones(population.max(initial=0) + 2)
    np.maximum.at(max_weights, population, weights)
    return (population != NONE) & (cells.key < KEY_RANGE / max_weights[population])


def merge_cells(parts: list[BackgatingCells], quota: int) -> BackgatingCells:
    """Return up to `quota` cells of each population, from the first of `parts` on."""
    population, values = map(np.concatenate, zip(*parts, strict=True))
    is_kept = rank_within_groups(population, np.arange(len(population))) < quota
    return BackgatingCells(population[is_kept], values[is_kept])


class RowSelector:
    """Selects up to `quota` rows of each population in `codes`, from the first partition that has any.

    They are evenly spread over its cells there, below `row_stop`. `rows` is ascending, and `population` has
    their codes.
    """

    def __init__(self, codes: np.ndarray, quota: int, row_stop: int) -> None:
        self._pending_codes, self._quota, self._row_stop = codes.astype(np.int16), quota, row_stop
        self.rows, self.population = np.empty(0, np.intp), np.empty(0, np.int16)

    @property
    def is_complete(self) -> bool:
        return not len(self._pending_codes)

    def add_partition(self, population: np.ndarray, first_row: int) -> None:
        if self.is_complete:
            return
        searched, codes = population[: max(self._row_stop - first_row, 0)], self._pending_codes
        order = searched.argsort(kind="stable")
        ordered = searched.take(order)
        starts = ordered.searchsorted(codes)[:, None]
        counts = ordered.searchsorted(codes, "right")[:, None] - starts
        ranks = np.arange(self._quota)
        spread_ranks = (2 * ranks + 1) * np.maximum(counts, self._quota) // (2 * self._quota)
        rows = np.sort(order.take((starts + spread_ranks)[ranks < counts]))
        self.rows = np.concatenate([self.rows, first_row + rows])
        self.population = np.concatenate([self.population, searched.take(rows)])
        self._pending_codes = codes[(counts[:, 0] == 0) & (len(searched) == len(population))]
