"""A cohort's counts, with two bounded random samples of its cells: one by group, and the discovery pool.

Both are Poisson samples: a cell is kept if its key is below the rate of its stratum. A rate follows from the
cohort's counts, and can only fall as cells are added. So a task keeps a superset, using the counts that it
has seen, and the summaries of any partitions merge into the same result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import Array, Cells, Labels, Status, allocate_labels, concatenate_cells
from dgcytof.core.model import RankSums
from dgcytof.stages.cell_groups import CellGroups
from dgcytof.stages.classification.calibration import add_rank_sums
from dgcytof.stages.sampling import KEY_RANGE, allocate_quotas

CELLS_PER_GROUP = 2000
"""About how many cells of each population, status and cluster are kept for the report and `promote`."""
POOL_EXPONENT = 1.3
"""A cell's odds of entering the pool go as this power of one over its tail probability."""
MIN_TAIL_PROBABILITY = 1e-4

_LEVEL_COUNT = 32
"""The odds are rounded to powers of two, so that the counts by level decide the rates."""
_MAX_UNTRIMMED_CELLS = 200_000


class Strata(NamedTuple):
    """A value for each code of `CellGroups`, and one for each class and level of the pool."""

    groups: np.ndarray
    pool: np.ndarray


@dataclass
class CohortSummary:
    """`counts` has each sample's cells by base code and then by cluster, so clustered cells count twice.

    `rank_sums` are those of the accepted cells, if the model calibrates against the cohort.
    """

    sizes: Strata
    cells: list[Cells]
    counts: dict[int, np.ndarray] = field(default_factory=dict)
    rank_sums: RankSums | None = None


def get_cell_classes(xp: Any, labels: Labels, population_count: int) -> Array:
    """Return each cell's best match, or `population_count` if it is ungated."""
    return xp.where(labels.status == Status.UNGATED.value, np.int16(population_count), labels.best_match)


def is_outlier(labels: Labels, max_novelty: float) -> Array:
    """Return whether each cell may belong to a group that the reference lacks."""
    is_unusual = (labels.novelty > np.float32(max_novelty)) & (labels.status < Status.WITHHELD.value)
    return is_unusual | (labels.status == Status.UNASSIGNED.value)


@dataclass(frozen=True)
class CohortSampler:
    """A `pool_size` of 0 samples no pool. `pool_offsets` are the log2 odds of each sample's cells."""

    stage: str
    groups: CellGroups
    marker_count: int
    max_novelty: float
    pool_size: int
    pool_offsets: np.ndarray

    def create_summary(self) -> CohortSummary:
        pool_shape = len(self.groups.known) + 1, _LEVEL_COUNT
        sizes = Strata(np.zeros(len(self.groups), np.int64), np.zeros(pool_shape, np.int64))
        sample, row, key, cluster = (np.empty(0, dtype) for dtype in ("i4", "u4", "u4", "i2"))
        values = np.empty((0, self.marker_count), np.float32)
        return CohortSummary(sizes, [Cells(sample, row, key, values, cluster, allocate_labels(0))])

    def copy_summary(self, summary: CohortSummary, is_kept: np.ndarray) -> CohortSummary:
        """Copy the base codes that are `is_kept` from a summary without clusters. The pool is empty."""
        copy, padding = self.create_summary(), np.zeros(len(self.groups.clusters), np.int64)
        copy.sizes.groups[: len(is_kept)] = summary.sizes.groups * is_kept
        copy.counts = {
            sample: np.concatenate([counts * is_kept, padding]) for sample, counts in summary.counts.items()
        }
        copy.cells += [
            cells.take(is_kept[self.groups.encode_labels(cells.labels)]) for cells in summary.cells
        ]
        return copy

    def get_count_matrix(self, summary: CohortSummary, sample_count: int) -> np.ndarray:
        matrix = np.zeros((sample_count, len(self.groups)), np.int64)
        for sample, counts in summary.counts.items():
            matrix[sample] = counts
        return matrix

    def summarise_cells(
        self, backend: Backend, cells: Cells, get_values: Callable[[Array], Array], seen: Strata
    ) -> CohortSummary:
        """Count and sample device `cells`, which are in order of sample. Only the result reaches the host.

        `get_values` gives the values of some of their rows. `seen` counts any other cells of the cohort.
        """
        xp, groups, summary = backend.xp, self.groups, self.create_summary()
        if not len(cells):
            return summary
        base_codes = groups.encode_labels(cells.labels)
        codes = groups.encode_clusters(xp, base_codes, cells.cluster)
        first, last = int(cells.sample[0]), int(cells.sample[-1])

        def count_by_sample(cell_codes: Array) -> np.ndarray:
            joint = cell_codes if first == last else (cells.sample - first) * len(groups) + cell_codes
            counts = xp.bincount(joint, minlength=(last + 1 - first) * len(groups))
            return backend.download(counts).reshape(-1, len(groups))

        counts = count_by_sample(codes)
        summary.sizes.groups[:] = counts.sum(axis=0)
        if groups.clusters:
            counts[:, : groups.base_count] = count_by_sample(base_codes)[:, : groups.base_count]
        summary.counts = {first + index: row for index, row in enumerate(counts)}
        limits = xp.asarray(_to_keys(self._get_group_rates(seen.groups + summary.sizes.groups)))
        is_kept = cells.key < limits.take(codes)
        if self.pool_size and len(rows := xp.flatnonzero(is_outlier(cells.labels, self.max_novelty))):
            strata = self._get_pool_strata(xp, cells, rows)
            summary.sizes.pool.flat[:] = backend.download(xp.bincount(strata, minlength=seen.pool.size))
            limits = xp.asarray(_to_keys(self._get_pool_rates(seen.pool + summary.sizes.pool)))
            is_kept[rows] |= cells.key[rows] < limits.take(strata)
        rows = xp.flatnonzero(is_kept)
        kept = replace(cells.take(rows), values=get_values(rows))
        summary.cells.append(Cells.from_columns([backend.download(column) for column in kept.columns]))
        return summary

    def merge_summaries(self, total: CohortSummary, other: CohortSummary) -> CohortSummary:
        """Add `other` to `total`, and return that."""
        for sizes, more in zip(total.sizes, other.sizes, strict=True):
            sizes += more
        for sample, counts in other.counts.items():
            total.counts[sample] = total.counts.get(sample, 0) + counts
        total.cells += filter(len, other.cells)
        total.rank_sums = add_rank_sums(total.rank_sums, other.rank_sums)
        if sum(map(len, total.cells[1:])) > _MAX_UNTRIMMED_CELLS:
            cells = concatenate_cells(total.cells)
            rates = np.maximum(self._get_cell_rates(total, cells), self._get_cell_pool_rates(total, cells))
            total.cells = [cells.take(cells.key < _to_keys(rates))]
        return total

    def select_by_group(self, summary: CohortSummary) -> tuple[Cells, np.ndarray]:
        """Return the sample by group, which has half a pool of ungated cells, and its weights."""
        cells, _ = _select_cells(summary, lambda cells: self._get_cell_rates(summary, cells))
        codes = self._encode_cells(cells)
        return cells, summary.sizes.groups[codes] / np.bincount(codes)[codes]

    def select_pool(self, summary: CohortSummary) -> tuple[Cells, np.ndarray]:
        """Return the pool, and the cells that each represents."""
        cells, rates = _select_cells(summary, lambda cells: self._get_cell_pool_rates(summary, cells))
        return cells, 1 / rates

    def _encode_cells(self, cells: Cells) -> np.ndarray:
        return self.groups.encode_clusters(np, self.groups.encode_labels(cells.labels), cells.cluster)

    def _get_group_rates(self, sizes: np.ndarray) -> np.ndarray:
        quotas, statuses = np.full(len(sizes), CELLS_PER_GROUP), self.groups.statuses
        ungated = np.flatnonzero(statuses == Status.UNGATED)
        sizes = sizes.copy()  # The ungated cells of all parent gates share one rate.
        quotas[ungated], sizes[ungated] = max(CELLS_PER_GROUP, self.pool_size // 2), sizes[ungated].sum()
        quotas[: len(statuses)][statuses == Status.REMOVED] = 0
        return np.minimum(1, quotas / np.maximum(sizes, 1))

    def _get_cell_rates(self, summary: CohortSummary, cells: Cells) -> np.ndarray:
        return self._get_group_rates(summary.sizes.groups)[self._encode_cells(cells)]

    def _get_pool_strata(self, xp: Any, cells: Cells, rows: Array) -> Array:
        labels = cells.labels.take(rows)
        log_odds = xp.asarray(self.pool_offsets).take(cells.sample[rows])
        if self.max_novelty < 1:  # Else novelty is not used.
            log_odds -= POOL_EXPONENT * xp.log2(xp.maximum(1 - labels.novelty, MIN_TAIL_PROBABILITY))
        classes = get_cell_classes(xp, labels, len(self.groups.known)).astype(np.int32)
        return classes * _LEVEL_COUNT + xp.clip(log_odds, 0, _LEVEL_COUNT - 1).astype(np.int32)

    def _get_pool_rates(self, sizes: np.ndarray) -> np.ndarray:
        """Give each class an equal quota, at rates in proportion to the odds, but of at most 1."""
        quotas, odds = allocate_quotas(sizes.sum(axis=1), self.pool_size), 2.0 ** np.arange(_LEVEL_COUNT)
        # If the levels above one are kept whole, the rest of the quota fixes the scale. The largest is right.
        remaining = quotas[:, None] - sizes.sum(axis=1, keepdims=True) + sizes.cumsum(axis=1)
        scales = (remaining / np.maximum((sizes * odds).cumsum(axis=1), 0.5)).max(axis=1)
        return np.minimum(1, np.where(quotas < sizes.sum(axis=1), scales, 1)[:, None] * odds).ravel()

    def _get_cell_pool_rates(self, summary: CohortSummary, cells: Cells) -> np.ndarray:
        rates, rows = np.zeros(len(cells)), np.flatnonzero(is_outlier(cells.labels, self.max_novelty))
        if self.pool_size:
            rates[rows] = self._get_pool_rates(summary.sizes.pool)[self._get_pool_strata(np, cells, rows)]
        return rates


def compute_pool_offsets(event_counts: np.ndarray, outlier_fractions: np.ndarray) -> np.ndarray:
    """Return `CohortSampler.pool_offsets`, so that no large or drifted sample crowds out another's group.

    A sample's part of the pool then goes as the square root of its number of outliers.
    """
    outlier_counts = np.maximum(event_counts * np.maximum(outlier_fractions, 0.01), 1)
    return (14 - np.log2(outlier_counts) / 2).astype(np.float32)


def _to_keys(rates: np.ndarray) -> np.ndarray:
    return np.minimum(rates * KEY_RANGE, KEY_RANGE - 1).astype(np.uint32)


def _select_cells(
    summary: CohortSummary, get_rates: Callable[[Cells], np.ndarray]
) -> tuple[Cells, np.ndarray]:
    """Return the cells whose keys are below their rates, in the order of their keys, and those rates."""
    cells = concatenate_cells(summary.cells)
    rates = get_rates(cells)
    rows = np.flatnonzero(cells.key < _to_keys(rates))
    rows = rows[np.lexsort((cells.row[rows], cells.sample[rows], cells.key[rows]))]
    return cells.take(rows), rates[rows]
