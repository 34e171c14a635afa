"""Separates the artifacts that a time gate cut off from the ordinary cells that it cut off with them."""

from __future__ import annotations

import numpy as np
from scipy.spatial.distance import cdist

from dgcytof.io.gates.labelled_cells import ReferenceFile
from dgcytof.io.metadata import scale
from dgcytof.stages.sampling import spread_rows

MAX_EVENTS = 2000
NEIGHBOUR_COUNT = 10
"""Half the candidate neighbours are gated, so one ordinary cell in 2 ** NEIGHBOUR_COUNT has none."""


def find_time_artifacts(file: ReferenceFile, cut_rows: np.ndarray, gated_rows: np.ndarray) -> np.ndarray:
    """Return those of up to MAX_EVENTS `cut_rows` that have no gated event among their nearest neighbours.

    Their markers distinguish them from the populations, so a model can learn them as ungated.
    """
    count = min(len(cut_rows), len(gated_rows), MAX_EVENTS)
    if count <= NEIGHBOUR_COUNT:
        return cut_rows[:0]
    cut_rows, gated_rows = (rows[spread_rows(len(rows), count)] for rows in (cut_rows, gated_rows))
    values = np.concatenate([file.source.take(rows, file.columns) for rows in (cut_rows, gated_rows)])
    values = np.arcsinh(values / max(scale.MASS_COFACTOR, scale.fit_cofactor(values)))
    distances = cdist(values[:count], values)
    # An event's distance to itself is the first in its row.
    radii = np.partition(distances[:, :count], NEIGHBOUR_COUNT, axis=1)[:, NEIGHBOUR_COUNT]
    return cut_rows[np.fmin.reduce(distances[:, count:], axis=1) > radii]
