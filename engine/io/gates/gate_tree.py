"""Builds a reference's gate tree from those of its samples and inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.hierarchy import sort_depth_first, trace_path
from dgcytof.core.message_formatting import replace_unprintable
from dgcytof.core.samples import Reference
from dgcytof.io.tables.table import CategoricalColumn


def merge_gate_paths(paths: Iterable[Sequence[str]]) -> dict[str, str]:
    """Return the parent of each path's last gate, with no cycle. Where paths disagree, the longest counts."""
    parents: dict[str, str] = {}
    for path in sorted(paths, key=len, reverse=True):
        if len(path) > 1 and path[-1] not in parents and path[-1] not in trace_path(parents, path[-2]):
            parents[path[-1]] = path[-2]
    return parents


def merge_parents(trees: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return merge_gate_paths(trace_path(parents, name) for parents in trees for name in parents)


def attach_gate_tree(
    reference: Reference, parents: Mapping[str, str], enclosing: CategoricalColumn
) -> Reference:
    """Return `reference` with the part of `parents` above its populations, and each cell's `enclosing` gate.

    A gate with no population below it passes its cells to its nearest ancestor that has one. Cells whose gate
    is a population, because another input labels cells with it, get that label.
    """
    kept = set(sort_depth_first(parents, reference.populations))
    names = [
        next((gate for gate in trace_path(parents, name)[::-1] if gate in kept), "")
        for name in enclosing.categories
    ]
    used_names = {names[code] for code in np.flatnonzero(np.bincount(enclosing.codes))}
    gates = tuple(sorted(used_names - {"", *reference.populations}))

    def encode_names(targets: Sequence[str]) -> np.ndarray:
        codes = {name: code for code, name in enumerate(targets)}
        return np.array([codes.get(name, NONE) for name in names], np.int16)[enclosing.codes]

    return replace(
        reference,
        label=np.where(reference.label == NONE, encode_names(reference.populations), reference.label),
        parents={name: parent for name, parent in parents.items() if name in kept},
        enclosing_gates=gates,
        enclosing_gate=encode_names(gates) if gates else None,
    )


def format_gate_tree(reference: Reference) -> str:
    """Return an indented line for each gate, with the number of reference cells in it and below it."""
    own_counts = dict(zip(reference.populations, np.bincount(reference.label + 1)[1:], strict=False))
    if reference.enclosing_gate is not None:
        own_counts.update(
            zip(reference.enclosing_gates, np.bincount(reference.enclosing_gate + 1)[1:], strict=True)
        )
    paths = {
        name: trace_path(reference.parents, name)
        for name in sort_depth_first(reference.parents, reference.populations)
    }
    totals = dict.fromkeys(paths, 0)
    for name, count in own_counts.items():
        for gate in paths[name]:
            totals[gate] += count
    return "\n".join(
        f"{'  ' * len(paths[name])}{replace_unprintable(name)} ({totals[name]:,} cells)" for name in paths
    )
