"""Back-gating: each population's cells, by sample, on its defining markers and beside the reference's.

page/backgating.js draws the figure, from values of one byte each.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dgcytof.report.cohort import Cohort
from dgcytof.report.figure import Json, compute_panel_domains, escape_label, round_values
from dgcytof.report.palette import MUTED_COLOUR, STATUS_COLOURS, TEXT_COLOUR
from dgcytof.report.summary import Cluster
from dgcytof.stages.backgating import MAX_QUOTA, BackgatingCells
from dgcytof.stages.definitions import Definition, define_populations, format_bounds

MAX_PANELS = 3
_BACKGROUND_CELLS = 1200
_REFERENCE_CELLS = 300
_MAX_OVERSHOOT = 3.0
"""In arcsinh units: a cell further beyond the reference's range is drawn at the end of its axis."""


def serialize_backgating(
    cohort: Cohort, clusters: Sequence[Cluster], samples: Mapping[int, BackgatingCells], detail: float
) -> Json | None:
    """`samples` are by index into `cohort.samples`. Only a fraction `detail` of their cells is kept."""
    if not any(len(cells.population) for cells in samples.values()):
        return None
    model, step, indices = cohort.model, math.ceil(1 / detail), sorted(samples)
    population, values = map(np.concatenate, zip(*(samples[index] for index in indices), strict=True))
    sample = np.repeat(indices, [len(samples[index].population) for index in indices])
    definitions = dict(enumerate(define_populations(model)))
    for cluster in clusters:
        if cluster.kind == "novel":
            markers = list(cluster.markers)
            definitions[cluster.group] = Definition(markers, [""] * len(markers), values[:0])

    background = model.reference.values[:_BACKGROUND_CELLS]
    known = np.concatenate([background, *(item.values[:_REFERENCE_CELLS] for item in definitions.values())])
    low, high = known.min(axis=0), known.max(axis=0)
    low = np.clip(values.min(axis=0), low - _MAX_OVERSHOOT, low)
    high = np.maximum(np.clip(values.max(axis=0), high, high + _MAX_OVERSHOOT), low + 1)

    def encode_values(cells: np.ndarray, markers: list[int] | slice) -> str:
        """`cells` has a column for each of `markers`."""
        scaled = (cells - low[markers]) * (255 / (high - low))[markers]
        return base64.b64encode(scaled.round().clip(0, 255).astype(np.uint8).tobytes()).decode()

    populations = []
    for index, definition in definitions.items():
        if not (rows := np.flatnonzero(population == index)[::step]).size or not definition.markers:
            continue
        is_known = index < len(model.populations)
        bounds = model.gate_bounds[index] if is_known else np.full((2, len(low)), np.nan)
        markers = _select_markers(definition.markers, np.isfinite(bounds).any(axis=0))
        populations.append(
            {
                "index": index,
                "name": cohort.groups[index].name,
                "label": escape_label(cohort.groups[index].name),
                "colour": cohort.groups[index].colour,
                "markers": markers,
                "signs": [definition.signs[definition.markers.index(marker)] for marker in markers],
                "bounds": round_values(bounds[:, markers].T),
                "gates": [format_bounds(*bounds[:, marker]) for marker in markers],
                "reference": encode_values(definition.values[:_REFERENCE_CELLS, markers], markers),
                "cells": encode_values(values[rows[:, None], markers], markers),
                "drawn": np.bincount(sample[rows], minlength=len(cohort.samples)).tolist(),
                "counts": np.where(cohort.is_missing[:, index], -1, cohort.counts[:, index]).tolist(),
            }
        )
    return {
        "populations": populations,
        "markers": cohort.markers,
        "marker_labels": list(map(escape_label, cohort.markers)),
        "low": round_values(low, 3),
        "high": round_values(high, 3),
        "background": encode_values(background, slice(None)),
        "background_labels": model.reference.label[:_BACKGROUND_CELLS].tolist(),
        "max_cells": 2 * MAX_QUOTA,
        "domains": compute_panel_domains(MAX_PANELS, MAX_PANELS, (0.06, 0)),
        "colours": {"background": STATUS_COLOURS["ungated"], "reference": TEXT_COLOUR, "gate": MUTED_COLOUR},
    }


def _select_markers(markers: list[int], is_bounded: np.ndarray) -> list[int]:
    """Keep the order of `markers`. If there are too many, those that bound the gate take precedence."""
    kept = sorted(markers, key=lambda marker: not is_bounded[marker])[: 2 * MAX_PANELS]
    return [marker for marker in markers if marker in kept]
