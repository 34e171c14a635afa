"""Replace reference cells by synthetic ones, so that sharing a model shares nobody's measurements."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

MIN_GROUP_SIZE = 16
"""Each synthetic cell mixes at least this many similar real cells, unless its class has fewer."""
SMALL_CLASS_NOISE = 0.3
"""In arcsinh units, for a class of one cell. It falls to 0 for a class of MIN_GROUP_SIZE cells."""


def perturb_small_classes(values: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise to the classes whose statistics, such as the mean of a single cell, would reveal a cell."""
    deviations = (
        SMALL_CLASS_NOISE * np.maximum(MIN_GROUP_SIZE - np.bincount(classes), 0) / (MIN_GROUP_SIZE - 1)
    )
    return values + deviations[classes, None].astype(np.float32) * rng.standard_normal(
        values.shape, np.float32
    )


def synthesise_cells(values: np.ndarray, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a synthetic cell for each row, drawn from a Gaussian copula of a small group of similar rows.

    Groups never span `strata`. Each group keeps its range on every marker, so gates keep their edges.
    """
    synthetic = np.empty_like(values)
    for stratum in np.unique(strata):
        for rows in _split_into_groups(values, np.flatnonzero(strata == stratum)):
            group = values[rows]
            latent = rng.standard_normal((len(rows), len(rows)), np.float32) @ (group - group.mean(axis=0))
            # Each value moves part of the way to the next towards the median, so that none is copied.
            ordered, index = np.sort(group, axis=0), np.arange(len(rows))
            inner = ordered[np.where(index < len(rows) // 2, index + 1, index - 1)]
            ordered += (inner - ordered) * rng.uniform(0.05, 0.5, group.shape).astype(np.float32)
            np.put_along_axis(group, latent.argsort(axis=0), ordered, axis=0)
            synthetic[rows] = group
    return synthetic


def _split_into_groups(values: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Bisect `rows` along their principal axis, at the point that leaves the least variance."""
    pending = [rows]
    while pending:
        rows = pending.pop()
        if len(rows) < 3 * MIN_GROUP_SIZE:
            yield rows
            continue
        centred = values[rows] - values[rows].mean(axis=0)
        projection = centred[:, np.square(centred).sum(axis=0).argmax()]
        for _ in range(2):  # Power iterations.
            axis = projection @ centred
            projection = centred @ (axis / (np.linalg.norm(axis) + 1e-12))
        order = np.argsort(projection, kind="stable")
        # The floor on each side's size bounds the depth, even for identical cells.
        margin = max(MIN_GROUP_SIZE, len(rows) // 50)
        sizes = np.arange(margin, len(rows) - margin + 1)
        separation = np.cumsum(projection[order])[sizes - 1] ** 2 / (sizes * (len(rows) - sizes))
        pending += np.split(rows[order], [sizes[separation.argmax()]])
