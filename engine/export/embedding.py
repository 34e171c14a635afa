"""UMAP coordinates for every cell of a cohort, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.backends import Backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.export.annotations import UNLABELLED_STATUSES

if TYPE_CHECKING:
    from dgcytof.export.labelled import LabelledSample
    from dgcytof.io.stored_results import StoredResults

LANDMARK_COUNT = 3000
_MIN_LANDMARKS_PER_POPULATION = 30
_MIN_EMBEDDED_CELLS = 4
_UMAP_NEIGHBOURS, _UMAP_MIN_DIST, _UMAP_EPOCHS = 15, 0.5, 200
_INTERPOLATED_NEIGHBOURS = 4
_MAX_VALUE = 100
"""In arcsinh units; above that of any finite float32."""


@dataclass(frozen=True)
class Embedding:
    """Landmark cells with their `values` of the model's markers, UMAP `points` and `populations` (codes)."""

    backend: Backend
    values: np.ndarray
    points: np.ndarray
    populations: np.ndarray

    def project_cells(self, values: np.ndarray, populations: np.ndarray) -> np.ndarray:
        """Place each cell among the nearest landmarks of its population, weighted by inverse distance."""
        points, values = np.zeros((len(values), 2), np.float32), _clip_values(values)
        for code in np.unique(populations) if len(self.points) else ():
            rows, is_candidate = np.flatnonzero(populations == code), self.populations == code
            is_candidate |= not is_candidate.any()
            nearest, distances = self.backend.find_neighbours(
                self.values[is_candidate], values[rows], _INTERPOLATED_NEIGHBOURS
            )
            weights = 1 / (distances + 1e-6)
            weights /= weights.sum(axis=1, keepdims=True)
            points[rows] = np.einsum("ij,ijk->ik", weights, self.points[is_candidate][nearest])
        return points


def fit_embedding(results: StoredResults, cohort: Sequence[LabelledSample], backend: Backend) -> Embedding:
    """Embed some of the sampled cells. A population gets landmarks by the square root of its size."""
    cells = results.sampled_cells
    codes = {name: code for code, name in enumerate([*results.populations, *UNLABELLED_STATUSES])}
    populations = cells["population"].astype(object).fillna(cells["status"]).map(codes)
    by_population = cells.groupby(populations)["weight"]
    roots = np.sqrt(by_population.sum())
    quotas = np.maximum(LANDMARK_COUNT * roots / roots.sum(), _MIN_LANDMARKS_PER_POPULATION)
    is_landmark = by_population.cumcount() < populations.map(quotas)
    landmarks = cells[is_landmark]
    values = _clip_values(landmarks[list(results.marker_columns)].to_numpy(np.float32))
    corrections = {item.sample.name: item.correction for item in cohort if item.correction}
    for name, rows in landmarks.groupby("sample").indices.items():
        if name in corrections:
            values[rows] = corrections[name].apply(CpuBackend(), values[rows])
    points = np.zeros((len(values), 2), np.float32)
    if len(values) >= _MIN_EMBEDDED_CELLS:
        neighbour_count, seed = min(_UMAP_NEIGHBOURS, len(values) - 1), results.run["settings"]["seed"]
        points = backend.embed_umap(values, 2, neighbour_count, _UMAP_MIN_DIST, seed, _UMAP_EPOCHS)
    return Embedding(backend, values, points, populations[is_landmark].to_numpy())


def _clip_values(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values).clip(-_MAX_VALUE, _MAX_VALUE)
