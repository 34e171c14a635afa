"""Resolves nested and overlapping gates into one label per cell."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.io.tables.table import CategoricalColumn

OVERLAP = -2
"""The label of a cell that is excluded from training, since it belongs to two populations or may do so."""
MIN_NESTED_FRACTION = 0.9
"""A gate is nested in a larger one that holds this much of it, since gates get edited between exports."""

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of float32 `values`. Adding zero maps -0.0 to 0.0."""
    hashes = np.zeros(len(values), np.uint64)
    for start in range(0, len(values), 8192):
        part = hashes[start : start + 8192]
        for column in (values[start : start + 8192] + np.float32(0)).view(np.uint32).T:
            part ^= column
            part *= _HASH_MULTIPLIER
            part ^= part >> np.uint64(32)
    return hashes


def number_events(hashes: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Number the distinct events of several files in order of appearance.

    Return each file's event numbers, and each event's first row in the concatenated files. Equal events in
    one file are distinct cells, and are paired in order with those of another file.
    """
    keys = []
    for entries in hashes:
        order = np.argsort(entries, kind="stable")
        occurrence = np.empty(len(entries), np.uint64)
        occurrence[order] = np.arange(len(entries)) - np.searchsorted(entries[order], entries[order])
        keys.append(entries + occurrence * _HASH_MULTIPLIER)
    _, first, inverse = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
    numbers = np.argsort(np.argsort(first))[inverse]
    return np.split(numbers, np.cumsum([len(entries) for entries in hashes])[:-1]), np.sort(first)


def count_shared_cells(members: Sequence[np.ndarray]) -> np.ndarray:
    """Return the number of cells in each pair of gates. The diagonal holds the gates' sizes."""
    from scipy.sparse import csr_array

    cells, offsets = np.concatenate(members), np.cumsum([0, *map(len, members)])
    shape = len(members), cells.max(initial=0) + 1
    membership = csr_array((np.ones(len(cells), np.int32), cells, offsets), shape)
    return (membership @ membership.T).toarray()


def find_inner_gates(shared_counts: np.ndarray) -> tuple[list[list[int]], list[tuple[int, int]]]:
    """Return the smaller gates that are nested in each gate, and the pairs of gates with identical cells."""
    sizes = shared_counts.diagonal()
    is_inner = (shared_counts >= MIN_NESTED_FRACTION * sizes) & (sizes > 0) & (sizes < sizes[:, None])
    is_identical = (shared_counts == sizes) & (sizes == sizes[:, None]) & (sizes > 0)
    pairs = [(first, second) for first, second in np.argwhere(np.triu(is_identical, 1)).tolist()]
    return [np.flatnonzero(row).tolist() for row in is_inner], pairs


def find_crosscutting_gates(members: Mapping[str, np.ndarray]) -> dict[str, list[str]]:
    """Map each gate that lies mostly in several others, such as `Ki-67+` beside lineages, to those.

    Later gates are tested first, and one that is found no longer counts against the others.
    """
    if not members:
        return {}
    names, shared_counts = list(members), count_shared_cells(list(members.values()))
    gate_counts = np.bincount(np.concatenate(list(members.values())))
    crosscutting = {}
    for gate, name in reversed(list(enumerate(names))):
        cells = members[name]
        others = [
            names[other] for other in np.flatnonzero(shared_counts[gate] * 10 > len(cells)) if other != gate
        ]
        if len(others) > 1 and np.count_nonzero(gate_counts[cells] > 1) * 2 > len(cells):
            crosscutting[name] = others
            gate_counts[cells] -= 1
            shared_counts[:, gate] = 0
    return crosscutting


def assign_populations(members: Iterable[np.ndarray], cell_count: int) -> np.ndarray:
    """Return each cell's index into `members`: NONE if it is in none of them, and OVERLAP if in several."""
    label = np.full(cell_count, NONE, np.int32)
    for code, cells in enumerate(members):
        label[cells] = np.where(label[cells] == NONE, code, OVERLAP)
    return label


def assign_enclosing_gates(members: Iterable[tuple[str, np.ndarray]], label: np.ndarray) -> CategoricalColumn:
    """Return the name of the smallest gate around each ungated cell. Of equal gates, the last counts."""
    codes, names = np.zeros(len(label), np.int32), [""]
    for name, cells in sorted(members, key=lambda pair: -len(pair[1])):
        codes[cells] = len(names)
        names.append(name)
    codes[label != NONE] = 0
    return CategoricalColumn(codes, names)
