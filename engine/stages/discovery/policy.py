"""Which groups of cells are reported, and as what: pure functions of their measurements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dgcytof.stages.cell_groups import ClusterKind


class GroupContrast(NamedTuple):
    """A group against its home, the reference class that the network assigns most of its cells to.

    All distances are those of the group's median on one marker, the farthest, in arcsinh units.
    """

    is_ungated: bool
    gate_excess: float
    """Beyond the bounds of the home's gate. It is negative inside them."""
    range_excess: float
    """Beyond the range of the home's cells."""
    marker_loss: float
    """Below that range, on a marker for which the home is positive and another population is negative."""
    valley_ratio: float
    """The lowest density between its median and the home's, in its samples, over the lower of those two."""
    novelty: float
    """The median of its cells."""


class Deviation(NamedTuple):
    """How far a group's median lies beyond its home's range: below it on each marker, and then above it."""

    home: int
    excesses: np.ndarray


@dataclass(frozen=True)
class DiscoveryPolicy:
    """`benchmarks/ablation.py` disables each rule in turn."""

    significance: float = 1e-3
    min_cells: int = 15
    min_range_excess: float = 0.3
    max_valley_ratio: float = 0.5
    min_separate_excess: float = 0.3
    novel_gate_excess: float = 0.3
    novel_marker_loss: float = 1.0
    novel_ungated_novelty: float = 0.999
    min_ungated_fraction: float = 0.003
    max_ungated_width: float = 3.0

    def is_distinct(self, group: GroupContrast) -> bool:
        """Return whether an enriched group is more than a known population that has drifted."""
        if group.gate_excess > 0 or group.range_excess > self.min_range_excess:
            return True
        # Ungated cells are no single population, so they have no mode to be separate from.
        return group.is_ungated or group.valley_ratio < self.max_valley_ratio

    def are_separate(self, first: Deviation, second: Deviation) -> bool:
        """Return whether one group leaves their common home's range on a marker where the other is inside it.

        Otherwise a group that has gained a marker would merge with those that have drifted on another.
        """
        lower, upper = np.sort([first.excesses, second.excesses], axis=0)
        return first.home == second.home and bool(((lower < 0) & (upper > self.min_separate_excess)).any())

    def get_kind(self, group: GroupContrast) -> ClusterKind:
        """A group that gains a marker which no gate uses, as activated cells do, stays in its population."""
        if group.is_ungated:
            return "novel" if group.novelty > self.novel_ungated_novelty else "ungated"
        is_novel = group.gate_excess > self.novel_gate_excess or group.marker_loss > self.novel_marker_loss
        return "novel" if is_novel else "subset"
