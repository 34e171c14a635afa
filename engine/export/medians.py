"""The exact median of every marker, for each sample and group of cells, on the arcsinh scale."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import Array
from dgcytof.export.groups import CountedGroups
from dgcytof.export.labelled import LabelledSample, convert_to_numpy, read_results

MEMORY_BYTES = 2**27


@dataclass(frozen=True)
class Medians:
    """One sample's `values` (groups x markers; NaN where there is none) and `cells` per group.

    `not_finite` is the number of the sample's marker values that are NaN or infinite.
    """

    markers: tuple[str, ...]
    values: np.ndarray
    cells: np.ndarray
    not_finite: int


def compute_sample_medians(
    labelled: LabelledSample, groups: CountedGroups, scratch: Path, backend: Backend
) -> Medians:
    """Read the events once, in bounded memory: a large sample is regrouped in a file under `scratch`.

    Each chunk is stored as one block per combination of groups, marker by marker, so that a group can be
    read back in batches of markers that fit `MEMORY_BYTES`. `backend` sorts them.
    """
    markers = labelled.marker_columns
    columns = list(markers.values())
    blocks: list[list[tuple[int, int]]] = [[] for _ in groups.names]
    middle, not_finite = np.full((len(blocks), len(columns), 2), np.nan), 0
    with SpooledTemporaryFile(MEMORY_BYTES, dir=str(scratch)) as store:
        if 4 * len(columns) * labelled.sample.source.events > MEMORY_BYTES:
            store.rollover()  # Before the in-memory buffer fills.
        for rows, order, spans in _iter_sorted_chunks(labelled.cells, groups):
            values = labelled.read_values(rows, columns, finite=False).take(order, axis=0)
            not_finite += values.size - int(np.count_nonzero(np.isfinite(values)))
            for start, stop, group_indices in spans:
                for group in group_indices:
                    blocks[group].append((store.tell(), stop - start))
                store.write(np.ascontiguousarray(values[start:stop].T).data)

        cells = np.array([sum(size for _, size in group_blocks) for group_blocks in blocks])
        for group in np.flatnonzero(cells).tolist():
            batch_size = max(1, MEMORY_BYTES // (4 * cells[group]))
            for first in range(0, len(columns), batch_size):
                batch = middle[group, first : first + batch_size]
                values, filled = np.empty((len(batch), cells[group]), np.float32), 0
                for offset, size in blocks[group]:
                    store.seek(offset + 4 * size * first)
                    stored = np.frombuffer(store.read(4 * size * len(batch)), np.float32)
                    values[:, filled : filled + size] = stored.reshape(len(batch), size)
                    filled += size
                batch[:] = backend.download(find_middle_values(backend.xp, backend.upload(values)))
    if labelled.sample.scale == "counts":  # arcsinh is monotonic, so only the two middle values need it.
        middle = np.arcsinh(middle / labelled.cofactor)
    return Medians(tuple(markers), middle.mean(axis=2), cells, not_finite)


def find_middle_values(xp: Any, values: Array) -> Array:
    """Return each row's two middle finite values, or NaN; they are equal for an odd count.

    `values` is sorted in place.
    """
    values.sort(axis=1)  # With as many zeros as markers have, a partition is slower.
    size = values.shape[1]
    if xp.isfinite(values[:, :: max(size - 1, 1)]).all():
        return xp.stack([values[:, size // 2], values[:, (size - 1) // 2]], axis=1)
    first, count = (mask.sum(axis=1, keepdims=True) for mask in (values == -np.inf, xp.isfinite(values)))
    indices = (first + (count - xp.arange(2)) // 2).clip(0, size - 1)
    return xp.where(count > 0, xp.take_along_axis(values, indices, axis=1), np.float32("nan"))


def _iter_sorted_chunks(
    cells: Path, groups: CountedGroups
) -> Iterator[tuple[range, np.ndarray, list[tuple[int, int, set[int]]]]]:
    """Yield each chunk's rows, an order of them, and the start, stop and groups of each span of that."""
    lookups = [[[], *members.values()] for members in groups.members.values()]
    shape = list(map(len, lookups))
    for rows, batch in read_results(cells, list(groups.members)):
        codes = [convert_to_numpy(batch[name], list(members)) + 1 for name, members in groups.members.items()]
        # NumPy sorts integers of up to 16 bits by radix.
        keys = np.ravel_multi_index(codes, shape).astype(np.min_scalar_type(np.prod(shape)))
        order = np.argsort(keys, kind="stable")
        edges = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), len(order)]
        spans = []
        for start, stop in pairwise(edges):
            found = (lookup[column[order[start]]] for lookup, column in zip(lookups, codes, strict=True))
            if group_indices := set().union(*found):
                spans.append((start, stop, group_indices))
        yield rows, order, spans
