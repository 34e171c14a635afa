"""Measure how a group of cells differs from the reference population that the network assigns it to."""

from __future__ import annotations

import numpy as np

from dgcytof.core.model import Model
from dgcytof.stages.classification.gates import EDGE_QUANTILE
from dgcytof.stages.discovery.policy import Deviation, GroupContrast
from dgcytof.stages.discovery.weighted_cells import WeightedCells

_MAX_CELLS_PER_CLASS = 2000
_CORE_QUANTILE = 0.025
"""Two populations are separated by a marker if their ranges, less this fraction at each end, are disjoint."""
_VARIANCE_FLOOR = 0.05
_MIN_BANDWIDTH = 0.15


class ContrastMeter:
    """`cohort` is a weighted sample of all of the cohort's cells."""

    def __init__(self, model: Model, reference: WeightedCells, cohort: WeightedCells) -> None:
        self._model, self._cohort = model, cohort
        self._members = {
            index: reference.values[reference.classes == index][:_MAX_CELLS_PER_CLASS]
            for index in np.unique(reference.classes)
        }
        levels = [EDGE_QUANTILE, _CORE_QUANTILE, 0.5, 1 - _CORE_QUANTILE, 1 - EDGE_QUANTILE]
        self._quantiles = {
            index: np.quantile(cells, levels, axis=0) for index, cells in self._members.items()
        }
        self._lowest_core_top = np.min(
            [item[3] for index, item in self._quantiles.items() if index < len(model.populations)], axis=0
        )

    def measure_deviation(self, group: WeightedCells) -> Deviation:
        home, _, median = _locate_group(group)
        return Deviation(home, self._compute_excesses(home, median))

    def measure_contrast(self, group: WeightedCells) -> GroupContrast:
        home, own, median = _locate_group(group)
        lower_edge, core_bottom, home_median, _, _ = self._quantiles[home]
        is_positive = core_bottom > self._lowest_core_top
        is_ungated = home == len(self._model.populations)
        lower_bound, upper_bound = (-np.inf, np.inf) if is_ungated else self._model.gate_bounds[home]
        return GroupContrast(
            is_ungated=is_ungated,
            gate_excess=float(
                np.median(np.maximum(lower_bound - own.values, own.values - upper_bound).max(1))
            ),
            range_excess=float(self._compute_excesses(home, median).max()),
            marker_loss=float(np.max((lower_edge - median)[is_positive], initial=0)),
            valley_ratio=self._measure_valley(own, home, median - home_median),
            novelty=float(np.median(own.novelty)),
        )

    def _compute_excesses(self, home: int, median: np.ndarray) -> np.ndarray:
        return np.r_[self._quantiles[home][0] - median, median - self._quantiles[home][-1]]

    def _measure_valley(self, own: WeightedCells, home: int, difference: np.ndarray) -> float:
        """Compare densities of class `home` in the group's samples, along the markers that differ most."""
        axis = difference / ((self._members[home].var(0) + own.values.var(0)) / 2 + _VARIANCE_FLOOR)
        axis *= axis * difference >= 0.2 * (axis * difference).max()
        axis /= max(np.linalg.norm(axis), 1e-9)
        cells, sample_count = self._cohort[self._cohort.classes == home], self._cohort.sample.max() + 1
        shares = np.bincount(own.sample, own.weight, sample_count) / np.maximum(
            np.bincount(cells.sample, cells.weight, sample_count), 1
        )
        low, middle, high = np.quantile(own.values @ axis, [0.25, 0.5, 0.75])
        points = np.linspace(self._quantiles[home][2] @ axis, middle, 16)
        is_near = np.abs(cells.values @ axis - points[:, None]) < max((high - low) / 2, _MIN_BANDWIDTH)
        density = is_near @ (cells.weight * shares[cells.sample])
        return float(density[1:].min() / max(min(density[0], density[-1]), 1e-9)) if density[0] else 1.0


def _locate_group(group: WeightedCells) -> tuple[int, WeightedCells, np.ndarray]:
    """Return the group's home, its cells of that class, and their median."""
    home = int(np.bincount(group.classes, group.weight).argmax())
    own = group[group.classes == home]
    return home, own, np.median(own.values, axis=0)
