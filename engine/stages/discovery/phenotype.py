"""A group's own phenotype in a cytometrist's notation, such as `CD3+ CD4- CD8+ CD57+`."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

MAX_NEGATIVE_LEVEL = 1.5
"""In arcsinh units. A marker that is brighter than this on every cell, as CD45 is, has no negative cells."""
MIN_LEVEL_GAP = 1.5
"""In arcsinh units: the least distance from a marker's negative level to its positive level."""
MAX_MARKER_COUNT = 6
_MAX_LINEAGE_COUNT = 4
_MAX_CELL_COUNT = 8000
_MIN_EXCLUDED_FRACTION = 0.15
_SIGNS = ("-", "lo", "+")
_SIGN_WEIGHTS = np.array([1.0, 0.7, 1.5])
"""A positive marker says more about a cell than another that gates it equally well."""
_SIGN_EDGES = (0.3, 0.55)
_GATE_RADIUS = 0.6
"""Like `_SIGN_EDGES`, on the scale of 0 at a marker's negative level and 1 at its positive level."""
_LINEAGE_MARKERS = "CD3 CD4 CD8 CD19 CD20 CD14 CD56 CD16 CD66B CD15 CD34 CD33 CD11C CD123 HLADR"
_LINEAGE_RANKS = {key: rank for rank, key in enumerate(_LINEAGE_MARKERS.split())}


class PhenotypeDescriber:
    """Calls markers negative, low or positive against a sample of cells of every kind. It needs no gates.

    `values` (cells x `markers`) are on the arcsinh scale and in random order. `weights` are the numbers of
    cells that the rows represent.
    """

    def __init__(self, markers: Sequence[str], values: np.ndarray, weights: np.ndarray) -> None:
        rows = np.flatnonzero(np.isfinite(values).all(axis=1))[:_MAX_CELL_COUNT]
        # The square root gives a rare population enough weight to set the level of its own marker.
        self._weights = np.sqrt(weights[rows], dtype=np.float64)
        low, high = _split_levels(values[rows], self._weights)
        self._negative_level = np.minimum(low, MAX_NEGATIVE_LEVEL)
        self._gap = np.maximum(high - self._negative_level, MIN_LEVEL_GAP)
        self._positions = self._scale_values(values[rows])
        self._markers = list(markers)
        self._keys = [_get_lineage_key(marker) for marker in markers]

    def describe_phenotype(self, median: np.ndarray) -> str:
        named, signs = self.call_markers(median)
        return " ".join(self._markers[index] + signs[index] for index in named)

    def call_markers(self, median: np.ndarray) -> tuple[list[int], list[str]]:
        """Return the indices of the markers that describe a group's `median` cell, and every marker's sign.

        They are its positive lineage markers, then those that best gate it.
        """
        position = self._scale_values(median)
        signs = np.digitize(position, _SIGN_EDGES)
        is_inside = np.abs(self._positions - position) < _GATE_RADIUS
        named = self._select_lineage_markers(signs)
        while len(named) < min(MAX_MARKER_COUNT, len(signs)):
            weights = self._weights * is_inside[:, named].all(axis=1)
            excluded = weights @ ~is_inside
            scores = excluded * _SIGN_WEIGHTS[signs]
            scores[named] = -1
            best = int(scores.argmax())
            if len(named) >= 2 and excluded[best] <= _MIN_EXCLUDED_FRACTION * weights.sum():
                break
            named.append(best)
        named.sort(key=lambda index: _LINEAGE_RANKS.get(self._keys[index], len(_LINEAGE_RANKS)))
        return named, [_SIGNS[sign] for sign in signs]

    def _scale_values(self, values: np.ndarray) -> np.ndarray:
        return ((values - self._negative_level) / self._gap).clip(0, 1)

    def _select_lineage_markers(self, signs: np.ndarray) -> list[int]:
        indices = {key: self._keys.index(key) for key in _LINEAGE_RANKS if key in self._keys}
        keys = [key for key, index in indices.items() if _SIGNS[signs[index]] == "+"]
        if "CD3" in keys:  # A T cell is always described by both of its co-receptors.
            keys = [key for key in indices if key in (*keys, "CD4", "CD8")]
        return [indices[key] for key in keys[:_MAX_LINEAGE_COUNT]]


def _get_lineage_key(marker: str) -> str:
    key = re.sub(r"[\W_]", "", marker).upper()
    return {"CD3E": "CD3", "CD8A": "CD8"}.get(key, key)


def _split_levels(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each marker's weighted means below and above the threshold of Otsu's method."""
    if len(values) < 2:
        return np.zeros(values.shape[1]), np.zeros(values.shape[1])
    by_marker = np.ascontiguousarray(values.T)
    order = by_marker.argsort(axis=1)
    masses = weights[order].cumsum(axis=1)
    sums = (weights[order] * np.take_along_axis(by_marker, order, axis=1)).cumsum(axis=1)
    low_mass, high_mass = masses[:, :-1], masses[:, -1:] - masses[:, :-1]
    low, high = sums[:, :-1] / low_mass, (sums[:, -1:] - sums[:, :-1]) / high_mass
    best = np.arange(len(low)), (low_mass * high_mass * (high - low) ** 2).argmax(axis=1)
    return low[best], high[best]
