"""What discovery found, in a form that any worker can extend to its own cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import NONE, Array, Labels, Status
from dgcytof.stages.cell_groups import ClusterKind
from dgcytof.stages.cohort_summary import get_cell_classes, is_outlier
from dgcytof.stages.discovery.prototypes import Prototypes

ANY_NOVELTY = -1.0


@dataclass(frozen=True)
class Assignment:
    """A fitted clustering. Its tables have a row for each group, and a last one for cells with none.

    A cell gets its group's `cluster` if its novelty is above `min_novelty[group, class]`. That is infinite
    for a group with no cluster, and for a class that the cluster does not draw on.
    """

    prototypes: Prototypes
    cluster: np.ndarray
    min_novelty: np.ndarray

    def assign_cells(
        self, backend: Backend, values: Array, novelty: Array, classes: Array, is_open: Array
    ) -> Array:
        """Return the cluster, or NONE, of each cell that `is_open`. Arrays are on the device."""
        xp, min_novelty = backend.xp, backend.upload(self.min_novelty)
        cluster = xp.full(len(values), NONE, np.int16)
        rows = xp.flatnonzero(is_open & (novelty > backend.upload(self.min_novelty.min(axis=0))[classes]))
        groups = self.prototypes.find_groups(backend, values[rows])
        is_member = novelty[rows] > min_novelty[groups, classes[rows]]
        cluster[rows] = xp.where(is_member, backend.upload(self.cluster)[groups], NONE)
        return cluster


@dataclass(frozen=True)
class Clusters:
    """`names` and `kinds` have an entry for each cluster: the novel ones, the subsets, then the ungated."""

    names: tuple[str, ...]
    kinds: tuple[ClusterKind, ...]
    max_novelty: float
    of_outliers: Assignment | None
    of_ungated: Assignment | None

    def assign_cells(self, backend: Backend, values: Array, labels: Labels) -> Array:
        """Return each cell's index into `names`, or NONE. Arrays are on the device."""
        xp = backend.xp
        cluster = xp.full(len(values), NONE, np.int16)
        for assignment, is_eligible in (
            (self.of_outliers, is_outlier(labels, self.max_novelty)),
            (self.of_ungated, labels.status == Status.UNGATED.value),
        ):
            if assignment is not None:
                classes = get_cell_classes(xp, labels, assignment.min_novelty.shape[1] - 1)
                is_open = is_eligible & (cluster == NONE)
                cluster = xp.maximum(
                    cluster, assignment.assign_cells(backend, values, labels.novelty, classes, is_open)
                )
        return cluster
