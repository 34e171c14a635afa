"""Which classes a model confuses. A confusion matrix is populations x classes; the last class is ungated."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.model import Model
from dgcytof.stages.metrics import count_pairs

MIN_LOST_FRACTION = 0.1
"""Two classes cannot be told apart if the fraction of one that is labelled the other rises by this much."""
MIN_LOST_CELLS = 3


class LostDistinction(NamedTuple):
    """The fraction of `population` that is labelled `other`, a class index, and that fraction before."""

    population: int
    other: int
    fraction: float
    previous_fraction: float


def count_synthetic_confusion(model: Model) -> np.ndarray:
    """Return the confusion matrix of the model's own synthetic cells."""
    from dgcytof.backends.cpu import CpuBackend
    from dgcytof.stages.classification.classifier import Classifier

    cells, count = model.reference, len(model.populations)
    is_gated = cells.label != NONE
    classes = Classifier(CpuBackend(), model).score_values(cells.values[is_gated]).logits.argmax(axis=1)
    return count_pairs(cells.label[is_gated], classes, (count, count + 1))


def get_row_fractions(confusion: np.ndarray) -> np.ndarray:
    return confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)


def find_lost_distinctions(previous: np.ndarray, current: np.ndarray) -> list[LostDistinction]:
    """Compare two confusion matrices. Return each newly confused pair once, the most confused first."""
    before, after = get_row_fractions(previous), get_row_fractions(current)
    is_lost = (after - before >= MIN_LOST_FRACTION) & (current >= MIN_LOST_CELLS)
    np.fill_diagonal(is_lost, False)
    pairs: dict[frozenset[int], LostDistinction] = {}
    for row, column in sorted(np.argwhere(is_lost).tolist(), key=lambda pair: -after[pair[0], pair[1]]):
        lost = LostDistinction(row, column, float(after[row, column]), float(before[row, column]))
        pairs.setdefault(frozenset((row, column)), lost)
    return list(pairs.values())
