"""Gives the gates of a workspace's samples unique names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations

from dgcytof.io.gates.labelled_cells import parse_population_name
from dgcytof.io.gates.workspace.definitions import GatePath
from dgcytof.io.metadata.channel_names import clean_text


def name_gates(trees: Sequence[Collection[GatePath]]) -> dict[GatePath, str]:
    """Return each gate's name, after as many of its ancestors' as make it unique. "" stands for ungated.

    Gates of different samples share a name if their paths differ only by further ancestors, such as a time
    gate that one sample needed.
    """
    samples: dict[GatePath, set[int]] = defaultdict(set)
    for index, tree in enumerate(trees):
        for path in tree:
            samples[path].add(index)

    def is_same_gate(first: GatePath, second: GatePath) -> bool:
        shorter, longer = sorted((first, second), key=len)
        remaining = iter(longer)
        return samples[first].isdisjoint(samples[second]) and all(name in remaining for name in shorter)

    names = {path: parse_population_name(clean_text(path[-1])) for path in samples}
    max_depth = max(map(len, samples), default=0)
    for depth in range(2, max_depth + 2):
        paths_by_name = defaultdict(list)
        for path, name in names.items():
            paths_by_name[name].append(path)
        for name, paths in paths_by_name.items():
            if name and not all(is_same_gate(*pair) for pair in combinations(paths, 2)):
                for number, path in enumerate(paths, 1):
                    # Whole paths can be equal as text, if names differ in spaces or contain a slash.
                    names[path] = (
                        clean_text("/".join(path[-depth:])) if depth <= max_depth else f"{name} ({number})"
                    )
    return names
