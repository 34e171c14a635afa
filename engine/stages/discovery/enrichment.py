"""The reference as a control: is a group of outliers any commoner in the cohort?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dgcytof.core.model import Model
from dgcytof.stages.classification.reference_summary import get_classes
from dgcytof.stages.discovery.policy import DiscoveryPolicy
from dgcytof.stages.discovery.weighted_cells import WeightedCells

CONTROL_SAMPLE = -1
"""The `sample` of the reference's cells."""
_TAIL_FRACTIONS = 0.5 ** np.arange(0, 5.5, 0.5)
"""A group is tried whole, and cut down to ever more unusual cells: these fractions of the outliers' tail."""


class _Counts(NamedTuple):
    """Each array has an entry for each sample, and a last one for the whole cohort."""

    cells: np.ndarray
    effective_size: np.ndarray
    expected_per_control: np.ndarray
    controls: int


class EnrichmentTest:
    """`class_counts` (samples x classes) holds the cohort's cells that are not outliers.

    Outliers are compared class by class with those, so a population that is merely larger in the cohort is
    expected to have more of them.
    """

    def __init__(
        self, model: Model, class_counts: np.ndarray, min_ratio: float, policy: DiscoveryPolicy
    ) -> None:
        cells, self._min_ratio, self._policy = model.reference, min_ratio, policy
        classes, count = get_classes(cells.label, len(model.populations)), len(cells.label)
        self.reference = WeightedCells(
            cells.values, classes, cells.novelty, np.full(count, CONTROL_SAMPLE), np.ones(count)
        )
        is_outlier = cells.novelty > model.thresholds.novelty
        self.controls = self.reference[is_outlier]
        inlier_counts = np.bincount(classes[~is_outlier], minlength=class_counts.shape[1])
        self._exposure = (np.vstack([class_counts, class_counts.sum(axis=0)]) + 1) / (inlier_counts + 1)
        self._novelty_levels = 1 - (1 - model.thresholds.novelty) * _TAIL_FRACTIONS

    def find_enriched(self, group: WeightedCells) -> np.ndarray:
        """Return whether each sample, and then the whole cohort, has significantly too many such cells."""
        from scipy.special import betainc

        sample_count = len(self._exposure) - 1
        test_counts, is_enriched = (
            np.append(np.full(sample_count, sample_count), 1),
            np.zeros(sample_count + 1, bool),
        )
        for level in self._novelty_levels[::2]:
            cells, size, expected, controls = self._count_cells(group, group.novelty > level)
            rows = np.flatnonzero(
                (size >= self._policy.min_cells) & (cells >= self._min_ratio * expected * max(controls, 1))
            )
            # The binomial probability that so few of the cells are the reference's, were the fractions equal.
            odds = expected[rows] * size[rows] / cells[rows]
            is_enriched[rows] |= (
                betainc(size[rows], controls + 1, odds / (1 + odds)) * test_counts[rows]
                < self._policy.significance
            )
        return is_enriched

    def list_min_novelties(self, group: WeightedCells) -> np.ndarray:
        """Return ascending novelty levels, from the one that best separates a group from known populations.

        At the first, F1 is highest, taking as false the cells that the reference predicts.
        """
        counts = [self._count_cells(group, group.novelty > level) for level in self._novelty_levels]
        cells = np.array([item.cells[-1] for item in counts])
        true = np.maximum(cells - [item.controls * item.expected_per_control[-1] for item in counts], 0)
        return self._novelty_levels[np.argmax(true / (cells + true.max() + 1e-9)) :]

    def _count_cells(self, group: WeightedCells, is_included: np.ndarray) -> _Counts:
        is_cohort = is_included & (group.sample != CONTROL_SAMPLE)
        cells, squares = (
            np.append(np.bincount(group.sample[is_cohort], weights, len(self._exposure) - 1), weights.sum())
            for weights in (group.weight[is_cohort], group.weight[is_cohort] ** 2)
        )
        class_mix = np.bincount(group.classes[is_included], minlength=self._exposure.shape[1]) / max(
            is_included.sum(), 1
        )
        return _Counts(
            cells,
            cells**2 / np.maximum(squares, 1),
            self._exposure @ class_mix,
            int(is_included.sum() - is_cohort.sum()),
        )
