"""Spearman ranks, their sums and calibration for cells x markers arrays, on the CPU."""

import numpy as np
from numpy import float32 as f32

from dgcytof.kernels.cell import find_best_correlated, quantise_rank, rank_cell
from dgcytof.kernels.jit import kernel


def allocate_padded_row(marker_count: int) -> np.ndarray:
    """Return a buffer for one cell, padded with NaN to whole iterations of the vectorised counting loop."""
    return np.full(marker_count + -marker_count % 32, np.nan, f32)


@kernel
def compute_ranks(values: np.ndarray, padded_row: np.ndarray, ranks: np.ndarray, norms: np.ndarray) -> None:
    for cell in range(len(values)):
        for marker in range(values.shape[1]):
            padded_row[marker] = values[cell, marker]
        norms[cell] = rank_cell(padded_row, ranks[cell])


@kernel
def add_ranks(ranks: np.ndarray, norms: np.ndarray, population: np.ndarray, sums: np.ndarray) -> None:
    """Add each cell to its population's row of `sums`, whose last column counts cells."""
    for cell in range(len(ranks)):
        if 0 <= population[cell] < len(sums) and norms[cell] > 0:
            row = sums[population[cell]]
            for marker in range(ranks.shape[1]):
                row[marker] += quantise_rank(ranks[cell, marker], norms[cell])
            row[ranks.shape[1]] += 1


@kernel
def correlate_cells(
    ranks: np.ndarray,
    norms: np.ndarray,
    mean_ranks: np.ndarray,
    homology: np.ndarray,
    logits: np.ndarray,
    population: np.ndarray,
    correlation: np.ndarray,
) -> None:
    for cell in range(len(ranks)):
        population[cell], correlation[cell] = find_best_correlated(
            ranks[cell], norms[cell], mean_ranks, homology, logits, f32(0)
        )
