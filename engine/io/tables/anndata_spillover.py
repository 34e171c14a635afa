"""The spillover matrix that readfcs and pytometry leave in AnnData's `uns`, applied or not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dgcytof.io.fcs.linearization import Spillover, create_spillover, parse_spillover
from dgcytof.io.metadata.channel_names import normalize_name

_MATRIX_KEYS = ("spill", "spillover")
_MAX_DEPTH = 3


def find_matrix(uns: Any, read_element: Callable[[Any], Any]) -> Any:
    """Return the first matrix in `uns`, a mapping or an HDF5 group, after `read_element`; or None."""

    def iterate_matches(group: Mapping[str, Any], depth: int) -> Iterator[Any]:
        for key, value in group.items():
            if normalize_name(str(key)) in _MATRIX_KEYS:
                yield read_element(value)
            elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
                yield from iterate_matches(value, depth + 1)

    return next(iterate_matches(uns, 1), None)


def convert_matrix(matrix: Any, aliases: Sequence[Sequence[str]]) -> tuple[Spillover | None, list[str]]:
    """Return the part of `matrix` for the channels with `aliases`, and the names in it that they lack.

    `matrix` is a DataFrame, the text of `$SPILLOVER`, or an array for all channels. Raise ValueError if it
    is none of these.
    """
    if isinstance(matrix, str):
        names, values = parse_spillover(matrix) if matrix.strip() else ([], np.empty((0, 0)))
    else:
        names = list(map(str, getattr(matrix, "columns", [channel[0] for channel in aliases])))
        values = np.asarray(matrix, np.float64)
    if values.shape != (len(names), len(names)):
        raise ValueError(f"it has shape {values.shape} for {len(names)} channels")
    columns = {
        index: column
        for index, name in enumerate(names)
        for column, channel in enumerate(aliases)
        if name in channel
    }
    missing_names = [name for index, name in enumerate(names) if index not in columns]
    return create_spillover(values[np.ix_([*columns], [*columns])], [*columns.values()]), missing_names
