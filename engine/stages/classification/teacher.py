"""Gradient-boosted trees that show the network which markers the gates use, and where they cut.

Within one donor, a network also separates populations by markers that no gate used, and then fails on the
next donor. Trees do not, so they label synthetic cells whose other markers are perturbed.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import lightgbm
import numpy as np
import xxhash

from dgcytof.stages.sampling import sample_by_class

ROUND_COUNT = 60
MIN_CUT_DISTANCE = 0.15
"""Splits on one marker that are closer than this, in arcsinh units, count as one cut."""

_PARAMETERS = {
    "objective": "multiclass",
    "learning_rate": 0.15,
    "num_leaves": 16,
    "min_child_samples": 5,
    "min_child_weight": 0.01,
    "reg_lambda": 1,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


_MAX_CACHED_TEACHERS = 4
_teachers: dict[bytes, Teacher] = {}


def fit_teacher(
    values: np.ndarray, classes: np.ndarray, class_count: int, max_cells: int, rng: np.random.Generator
) -> Teacher:
    """Fit about `max_cells` of `values` (cells x markers) to their `classes`, which are below `class_count`.

    The last few are cached, since the trials of a search train different networks on the same folds.
    """
    rows, weights = sample_by_class(classes, max_cells, rng)
    arguments = values[rows], classes[rows], weights / weights.mean(), class_count
    key = xxhash.xxh3_128_digest(pickle.dumps(arguments))
    if (teacher := _teachers.get(key)) is None:
        teacher = _teachers[key] = Teacher(*arguments)
        for oldest in list(_teachers)[:-_MAX_CACHED_TEACHERS]:
            _teachers.pop(oldest, None)
    return teacher


class Teacher:
    def __init__(
        self, values: np.ndarray, classes: np.ndarray, weights: np.ndarray, class_count: int
    ) -> None:
        dataset = lightgbm.Dataset(values, classes, weight=weights)
        self._booster = lightgbm.train(_PARAMETERS | {"num_class": class_count}, dataset, ROUND_COUNT)
        trees = self._booster.dump_model()["tree_info"]
        self._splits = np.array([split for tree in trees for split in _iter_splits(tree["tree_structure"])])

    def predict_probabilities(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self._booster.predict(values, num_threads=1), np.float32)

    def find_cuts(self, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the marker index and the level of up to `max_count` cuts, by descending total split gain."""
        markers, levels, gains = self._splits.reshape(-1, 3).T
        cuts: list[tuple[float, float]] = []
        while len(cuts) < max_count and gains.any():
            best = gains.argmax()
            weights = gains * ((markers == markers[best]) & (abs(levels - levels[best]) < MIN_CUT_DISTANCE))
            cuts.append((markers[best], np.average(levels, weights=weights)))
            gains = gains - weights
        cut_markers, cut_levels = np.array(cuts).reshape(-1, 2).T
        return cut_markers.astype(np.int32), cut_levels.astype(np.float32)


def _iter_splits(node: dict[str, Any]) -> Iterator[tuple[int, float, float]]:
    if "split_feature" in node:
        yield node["split_feature"], node["threshold"], node["split_gain"]
        yield from _iter_splits(node["left_child"])
        yield from _iter_splits(node["right_child"])
