"""Rejects a reference whose labels name whole samples or conditions instead of gated populations."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Reference
from dgcytof.stages.sampling import spread_rows

MIN_CELLS = 50
MAX_CELLS = 500
MAX_POPULATIONS_COMPARED = 12
MIN_GATE_SEPARATION = 0.8
"""A Kolmogorov-Smirnov distance: the best gate between two populations misclassifies at most 10%."""
MIN_MIXTURE_SIMILARITY = 0.5
"""A cosine between the marker covariances of two populations."""


def check_labels_are_gates(reference: Reference, origin: str) -> None:
    """Raise InputError if most of the largest populations are the same mixture of cells as another one."""
    labels, cell_counts = np.unique(reference.label[reference.label >= 0], return_counts=True)
    largest = np.argsort(-cell_counts, kind="stable")[:MAX_POPULATIONS_COMPARED]
    rows = {
        reference.populations[labels[index]]: np.flatnonzero(reference.label == labels[index])
        for index in np.sort(largest)
        if cell_counts[index] >= MIN_CELLS
    }
    mixtures: dict[str, None] = {}
    for first, second in combinations(rows, 2):
        if is_same_mixture(*_select_cells(reference, rows[first], rows[second])):
            mixtures |= dict.fromkeys([first, second])
    if 2 * len(mixtures) > len(rows):
        raise InputError(
            f"{origin}: is not a gated reference. The labels {format_list(mixtures)} look like whole "
            "samples or conditions, not cell types: they hold similar mixtures of cells, and no gate on the "
            "markers separates them. Give one FCS file per gate, a workspace, or a table whose "
            "--label-column names each cell's population. If these are gates, add the markers that define "
            "them to the panel."
        )


def is_same_mixture(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two sets of cells share their marker covariances, and no gate separates them.

    Mixtures of the same cell types have the same covariances between markers, whatever their batch shift.
    """
    covariances = np.cov(first.T), np.cov(second.T)
    one, other = (matrix[np.triu_indices(len(matrix), 1)] for matrix in covariances)
    # The standard error of `one @ other` if the markers are independent.
    error = covariances[0].diagonal() @ covariances[1].diagonal() / np.sqrt(2 * len(first) * len(second))
    if one @ other <= max(MIN_MIXTURE_SIMILARITY * np.linalg.norm(one) * np.linalg.norm(other), 5 * error):
        return False
    return compute_gate_separation(first, second, np.add(*covariances)) < MIN_GATE_SEPARATION


def compute_gate_separation(first: np.ndarray, second: np.ndarray, covariance: np.ndarray) -> float:
    """Return the largest Kolmogorov-Smirnov distance on one marker, or on the best discriminant of two."""
    pairs = np.column_stack(np.triu_indices(len(covariance), 1))
    differences = (first.mean(axis=0) - second.mean(axis=0))[pairs]
    pair_covariances = covariance[pairs[:, :, None], pairs[:, None, :]] + 1e-6 * np.eye(2)
    directions = np.linalg.solve(pair_covariances, differences[..., None])[..., 0]
    best = (directions * differences).sum(axis=1).argmax()
    values = np.concatenate([first, second])
    values = np.column_stack([values, values[:, pairs[best]] @ directions[best]])
    weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    distances = np.abs(weights[values.argsort(axis=0)].cumsum(axis=0))[:-1]
    return float((distances * (np.diff(np.sort(values, axis=0), axis=0) > 0)).max())


def _select_cells(reference: Reference, *population_rows: np.ndarray) -> list[np.ndarray]:
    """Subsample each population, from one sample if any has enough of each: gates move between samples."""
    samples = [reference.sample[rows] for rows in population_rows]
    shared_counts = np.min(
        [np.bincount(codes, minlength=len(reference.samples)) for codes in samples], axis=0
    )
    selected = list(population_rows)
    if shared_counts.max() >= MIN_CELLS:
        selected = [
            rows[codes == shared_counts.argmax()] for rows, codes in zip(selected, samples, strict=True)
        ]
    return [reference.values[rows[spread_rows(len(rows), MAX_CELLS)]] for rows in selected]
