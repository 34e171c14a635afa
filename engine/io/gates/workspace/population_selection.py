"""Decides which leaves of a gate tree are populations. Boolean and auxiliary gates overlap the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dgcytof.core.message_formatting import format_list
from dgcytof.io.gates import nesting
from dgcytof.io.gates.workspace.definitions import GateKind


class Leaf(NamedTuple):
    """`factors` name the gates whose intersection an AND gate is, through any AND gates among them."""

    cells: np.ndarray
    kind: GateKind
    factors: frozenset[str]


class Selection(NamedTuple):
    """`rejections` say why a leaf is no population. `parents` maps a population to one that holds it."""

    populations: dict[str, np.ndarray]
    rejections: dict[str, str]
    parents: dict[str, str]


def select_populations(leaves: Mapping[str, Leaf]) -> Selection:
    """Return the populations among `leaves`, which are in the order of the workspace."""
    if not leaves:
        return Selection({}, {}, {})
    shared_counts = nesting.count_shared_cells([leaf.cells for leaf in leaves.values()])
    indices = {name: index for index, name in enumerate(leaves)}
    rejections: dict[str, str] = {}

    def get_fraction_inside(name: str, outer: str) -> float:
        return shared_counts[indices[name], indices[outer]] / max(len(leaves[name].cells), 1)

    def is_mostly_in(name: str, others: list[str]) -> bool:
        cells = leaves[name].cells
        return bool(others) and 2 * np.isin(
            cells, np.concatenate([leaves[other].cells for other in others])
        ).sum() >= len(cells)

    # An operand such as `CD4+` only serves to define the AND gates that take most of it.
    for name in leaves:
        if is_mostly_in(name, products := [other for other, leaf in leaves.items() if name in leaf.factors]):
            rejections[name] = f"it is an operand of {format_list(products)}"

    # A Boolean gate such as `B-` gives way to the gates that it merely collects.
    all_factors = frozenset[str]().union(*(leaf.factors for leaf in leaves.values()))
    regions = [name for name, leaf in leaves.items() if leaf.kind == "region" and name not in rejections]
    intersections = [name for name, leaf in leaves.items() if leaf.kind == "and" and name not in rejections]
    for name, leaf in leaves.items():
        if leaf.kind != "region" and name not in rejections:
            others = (
                [other for other in regions if other not in all_factors]
                if leaf.kind == "and"
                else regions + intersections
            )
            if held := [other for other in others if get_fraction_inside(other, name) > 0.5]:
                rejections[name] = f"it holds {format_list(held)}"

    # A gate that holds others is no population, unless they are a small part of it, such as its doublets.
    ordered = sorted(
        (name for name in reversed(list(leaves)) if name not in rejections),
        key=lambda name: -len(leaves[name].cells),
    )
    populations, holders = {}, dict[str, list[str]]()
    for position, name in enumerate(ordered):
        held = [
            other
            for other in ordered[position + 1 :]
            if get_fraction_inside(other, name) >= nesting.MIN_NESTED_FRACTION
        ]
        if is_mostly_in(name, held) or sum(name not in leaves[other].factors for other in held) > 1:
            rejections[name] = f"it holds {format_list(held)}"
            continue
        populations[name] = leaves[name].cells
        for other in held:
            populations[name] = populations[name][~np.isin(populations[name], leaves[other].cells)]
            holders.setdefault(other, []).append(name)

    by_priority = sorted(populations, key=lambda name: (leaves[name].kind != "region", indices[name]))
    populations = {name: populations[name] for name in by_priority}
    for name, others in nesting.find_crosscutting_gates(populations).items():
        rejections[name] = f"it lies mostly in {format_list(others)}"
        del populations[name]
    parents = {
        name: names[0] for name, names in holders.items() if len(names) == 1 and names[0] in populations
    }
    return Selection(populations, rejections, parents)
