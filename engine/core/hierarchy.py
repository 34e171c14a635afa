"""The gate tree, as a mapping from each population or gate to its parent gate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np


def list_parent_gates(parents: Mapping[str, str]) -> tuple[str, ...]:
    """Return the gates that have a child, in the order that `Labels.parent` indexes."""
    return tuple(sorted(set(parents.values())))


def trace_path(parents: Mapping[str, str], name: str) -> list[str]:
    """Return the gates from the top level down to `name`, inclusive."""
    path = [name]
    while path[-1] in parents:
        path.append(parents[path[-1]])
    return path[::-1]


def build_membership(parents: Mapping[str, str], names: Sequence[str], gates: Sequence[str]) -> np.ndarray:
    """Return a mask of `names` x `gates`: whether the name is that gate or one of its descendants."""
    paths = [set(trace_path(parents, name)) for name in names]
    return np.array([[gate in path for gate in gates] for path in paths], bool).reshape(
        len(names), len(gates)
    )


def sort_depth_first(parents: Mapping[str, str], populations: Sequence[str]) -> list[str]:
    """Return `populations` and their ancestors, each before its children. Siblings keep their order."""
    paths = [trace_path(parents, name) for name in populations]
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(name for path in paths for name in path))}
    return sorted(ranks, key=lambda name: [ranks[gate] for gate in trace_path(parents, name)])
