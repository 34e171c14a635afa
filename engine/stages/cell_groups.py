"""A code for every possible result of a cell. Each count in the results is a sum over these groups."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dgcytof.core.cells import NONE, REASONS, Array, Labels, Status

ClusterKind = Literal["novel", "subset", "ungated"]


@dataclass(frozen=True)
class CellGroups:
    """The first `base_count` codes are each status with a known population, or none, or a removal reason.

    A cell without a population has its index in `parent_gates` instead. One code for each of `clusters`
    follows. The novel clusters come first among those.
    """

    known: tuple[str, ...]
    clusters: tuple[str, ...] = ()
    kinds: tuple[ClusterKind, ...] = ()
    parent_gates: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.base_count + len(self.clusters)

    @property
    def slot_count(self) -> int:
        """The number of codes of each status."""
        return max(len(self.known) + 1, len(self.parent_gates) + 1, len(REASONS))

    @property
    def base_count(self) -> int:
        return len(Status) * self.slot_count

    @property
    def novel_count(self) -> int:
        return self.kinds.count("novel")

    @property
    def populations(self) -> tuple[str, ...]:
        return self.known + self.clusters[: self.novel_count]

    @property
    def statuses(self) -> np.ndarray:
        """The status of each base code."""
        return np.arange(len(Status)).repeat(self.slot_count)

    def encode_labels(self, labels: Labels) -> Array:
        """Return each cell's base code, as int32 on the labels' device."""
        codes = labels.status.astype(np.int32)
        codes *= self.slot_count
        slots = labels.population + np.int16(1)
        codes += slots * (slots <= len(self.known)) if self.novel_count else slots
        codes += labels.reason
        if self.parent_gates:
            codes += (labels.parent + np.int16(1)) * (labels.population == NONE)
        return codes

    def encode_clusters(self, xp: Any, base_codes: Array, cluster: Array) -> Array:
        """Return each cell's code: that of its cluster if it has one, else its base code."""
        if not self.clusters:
            return base_codes
        return xp.where(cluster == NONE, base_codes, cluster.astype(np.int32) + self.base_count)

    def apply_clusters(self, xp: Any, labels: Labels, cluster: Array) -> tuple[Labels, Array]:
        """Return `labels` and `cluster` made consistent, so that each cell of a subset has a population.

        A novel cluster gives its cells their status and population. A subset lies inside a gate, so it
        returns its unassigned cells to their best match, and takes no ungated cell. A cluster of ungated
        cells takes no other cell, since its count is a part of theirs.
        """
        is_novel = (cluster != NONE) & (cluster < self.novel_count)
        is_subset = (cluster >= self.novel_count) & (cluster < self.novel_count + self.kinds.count("subset"))
        is_returned = is_subset & (labels.status == Status.UNASSIGNED.value)
        status = xp.where(is_returned, np.uint8(Status.CALIBRATED), labels.status)
        population = xp.where(is_returned, labels.best_match, labels.population)
        labels = labels._replace(
            status=xp.where(is_novel, np.uint8(Status.NOVEL), status),
            population=xp.where(is_novel, cluster + np.int16(len(self.known)), population),
        )
        is_member = xp.where(is_subset, population != NONE, is_novel | (status == Status.UNGATED.value))
        return labels, xp.where(is_member, cluster, np.int16(NONE))
