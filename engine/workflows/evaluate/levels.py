"""Scores at each level of the gate tree."""

from __future__ import annotations

from typing import Any

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.hierarchy import list_parent_gates, sort_depth_first, trace_path
from dgcytof.core.samples import Reference
from dgcytof.stages import metrics


def score_levels(reference: Reference, population: np.ndarray, parent: np.ndarray) -> dict[str, Any]:
    """Score each cell's predicted `population` or, where that is NONE, its `parent` gate.

    At level n, a cell's class is the n-th gate on its path, or the last of a shorter path. The cells outside
    every gate are one more class. A gate's own scores count all the cells inside it.
    """
    parents, gates = reference.parents, list_parent_gates(reference.parents)
    names = sort_depth_first(parents, [*reference.populations, *gates])
    paths = [[names.index(gate) for gate in trace_path(parents, name)] for name in names]

    def encode_nodes(label: np.ndarray, gate: np.ndarray | None, gate_names: tuple[str, ...]) -> np.ndarray:
        own, enclosing = (
            np.array([*map(names.index, item), NONE]) for item in (reference.populations, gate_names)
        )
        return np.where(label != NONE, own[label], NONE if gate is None else enclosing[gate])

    counts = metrics.compute_confusion_matrix(
        encode_nodes(reference.label, reference.enclosing_gate, reference.enclosing_gates),
        encode_nodes(population, parent, gates),
        len(names) + 1,
    )
    levels, gate_rows = [], {}
    for level in range(1, max(map(len, paths)) + 1):
        merge = np.eye(len(counts), dtype=np.int64)[[*(path[:level][-1] for path in paths), NONE]]
        merged = merge.T @ counts @ merge
        scores = metrics.compute_class_scores(merged)
        indices = [index for index, path in enumerate(paths) if len(path) == level]
        levels.append(
            {
                "level": level,
                "gates": len(indices),
                "error_rate": float(1 - np.trace(merged) / merged.sum()),
                "weighted_f1": scores.weighted_f1,
                "macro_f1": scores.macro_f1,
            }
        )
        for index in indices:
            gate_rows[index] = {
                "gate": names[index],
                "parent": parents.get(names[index]),
                "level": level,
                **{name: column[index].item() for name, column in vars(scores).items()},
            }
    return {"levels": levels, "gates": [gate_rows[index] for index in sorted(gate_rows)]}
