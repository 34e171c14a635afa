"""The markers that define each population, and its levels on them, from the model alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dgcytof.core.model import Model
from dgcytof.stages.discovery.phenotype import PhenotypeDescriber

_MAX_CELLS = 2000


class Definition(NamedTuple):
    """`markers` index `Model.markers`, and `signs` has `+`, `lo` or `-` for each.

    `values` are synthetic reference cells of the population, in random order. There may be none.
    """

    markers: list[int]
    signs: list[str]
    values: np.ndarray


def define_populations(model: Model) -> list[Definition]:
    """Return each population's markers: those of its phenotype, then any others that bound its gate."""
    cells, definitions = model.reference, []
    describer = PhenotypeDescriber([item.marker for item in model.markers], cells.values, cells.weight)
    for index, bounds in enumerate(model.gate_bounds):
        values = cells.values[np.flatnonzero(cells.label == index)[:_MAX_CELLS]]
        if not len(values):
            definitions.append(Definition([], [], values))
            continue
        named, signs = describer.call_markers(np.median(values, axis=0))
        markers = list(dict.fromkeys([*named, *np.flatnonzero(np.isfinite(bounds).any(axis=0)).tolist()]))
        definitions.append(Definition(markers, [signs[marker] for marker in markers], values))
    return definitions


def format_bounds(lower: float, upper: float) -> str:
    """Return text such as `above 2.1`, which is empty if both bounds are infinite."""
    sides = [
        f"{word} {bound:.1f}" for word, bound in (("above", lower), ("below", upper)) if np.isfinite(bound)
    ]
    return ", ".join(sides)
