"""All that a model keeps of its reference's cells beside the network: aggregates and synthetic cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.model import Model, Novelty, SyntheticReference
from dgcytof.core.samples import Reference
from dgcytof.stages.classification.gates import find_gate_bounds
from dgcytof.stages.classification.novelty import fit_novelty
from dgcytof.stages.classification.parent_gates import find_parent_bounds, get_output_classes
from dgcytof.stages.classification.synthesis import MIN_GROUP_SIZE, perturb_small_classes, synthesise_cells
from dgcytof.stages.sampling import sample_by_class

MAX_SYNTHETIC_CELLS = 60_000
OUTLIER_NOVELTY = 0.95
"""Outliers are synthesised apart from the other cells of their class, since discovery tests against them."""


class ReferenceSummary(NamedTuple):
    novelty: Novelty
    gate_bounds: np.ndarray
    parent_bounds: np.ndarray | None
    reference: SyntheticReference


def get_classes(label: np.ndarray, population_count: int) -> np.ndarray:
    """Return each cell's population, or `population_count` for an ungated one."""
    return np.where(label == NONE, population_count, label).astype(np.intp)


def summarise_reference(
    cells: Reference, weight: np.ndarray, learn_ungated: bool, seed: int
) -> ReferenceSummary:
    """`weight` is the number of cells that each row of `cells` represents."""
    rng, population_count = np.random.default_rng(seed), len(cells.populations)
    outputs = get_output_classes(cells.label, cells.enclosing_gate, population_count)
    rows, sampling_weight = sample_by_class(outputs, MAX_SYNTHETIC_CELLS, rng)
    outputs, classes = outputs[rows], get_classes(cells.label[rows], population_count)
    values = perturb_small_classes(cells.values[rows], outputs, rng)
    is_learnt = (classes < population_count) | learn_ungated
    cell_novelty = np.zeros(len(rows), np.float32)
    novelty, cell_novelty[is_learnt] = fit_novelty(
        values[is_learnt], classes[is_learnt], population_count + 1
    )

    is_outlier = cell_novelty > OUTLIER_NOVELTY
    is_outlier &= np.bincount(outputs, is_outlier)[outputs] >= MIN_GROUP_SIZE
    synthetic = synthesise_cells(np.column_stack([values, cell_novelty]), 2 * outputs + is_outlier, rng)
    reference = SyntheticReference(
        values=synthetic[:, :-1].copy(),
        label=cells.label[rows],
        weight=(weight[rows] * sampling_weight).astype(np.float32),
        novelty=synthetic[:, -1].copy(),
        enclosing_gate=None if cells.enclosing_gate is None else cells.enclosing_gate[rows],
    )
    gate_bounds = find_gate_bounds(values[is_learnt], classes[is_learnt], population_count)
    parent_bounds = find_parent_bounds(
        values[is_learnt], outputs[is_learnt], cells.populations, cells.enclosing_gates, cells.parents
    )
    return ReferenceSummary(novelty, gate_bounds, parent_bounds, reference)


def build_synthetic_reference(model: Model) -> Reference:
    """Return a model's synthetic cells as a reference. `model.reference.weight` has their weights."""
    cells = model.reference
    return Reference(
        values=cells.values,
        label=cells.label,
        sample=np.zeros(len(cells.label), np.int32),
        markers=model.markers,
        populations=model.populations,
        samples=("reference",),
        cofactor=model.cofactor,
        parents=model.parents,
        enclosing_gates=model.enclosing_gates,
        enclosing_gate=cells.enclosing_gate,
        spillover_overrides=model.spillover_overrides,
    )


def count_class_cells(model: Model) -> np.ndarray:
    """Return the number of reference cells of each population, then of ungated ones."""
    count = len(model.populations)
    sizes = np.bincount(get_classes(model.reference.label, count), model.reference.weight, count + 1)
    return sizes.round().astype(np.int64)
