"""Weighted least squares for many responses at once, each with its own weights and missing values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_RANK_TOLERANCE = 1e-10
_MAX_BATCH_ELEMENTS = 2**21


class LinearFit(NamedTuple):
    """One row per response.

    `unscaled_variances` are those of `coefficients` at a residual variance of 1, and NaN for a coefficient
    that the response's observations cannot estimate. `log_determinant` is that of X'WX, blocks included.
    """

    coefficients: np.ndarray
    unscaled_variances: np.ndarray
    residuals: np.ndarray
    degrees_of_freedom: np.ndarray
    log_determinant: np.ndarray


def fit_linear_models(
    matrix: np.ndarray, blocks: np.ndarray, responses: np.ndarray, weights: np.ndarray
) -> LinearFit:
    """Regress each row of `responses` on `matrix` (observations x terms) and one intercept per block.

    `blocks` are ascending codes from 0. Their intercepts are removed by centring, so a thousand pairs cost
    no more than none. A weight of 0 marks a missing observation, whose response must still be finite.
    """
    size = max(1, _MAX_BATCH_ELEMENTS // (matrix.size + len(blocks)))
    fits = [
        _fit_batch(matrix, blocks, responses[start : start + size], weights[start : start + size])
        for start in range(0, max(len(responses), 1), size)
    ]
    return LinearFit._make(map(np.concatenate, zip(*fits, strict=True)))


def sum_blocks(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Sum the last axis of `values` by `blocks`, which are ascending codes from 0."""
    return np.add.reduceat(values, np.flatnonzero(np.diff(blocks, prepend=-1)), axis=-1)


def _fit_batch(
    matrix: np.ndarray, blocks: np.ndarray, responses: np.ndarray, weights: np.ndarray
) -> LinearFit:
    block_weights = sum_blocks(weights, blocks)
    divisors = np.where(block_weights > 0, block_weights, 1)
    fractions = weights / divisors[:, blocks]
    terms = matrix.T - sum_blocks(fractions[:, None] * matrix.T, blocks)[..., blocks]
    centred = responses - sum_blocks(fractions * responses, blocks)[:, blocks]

    weighted_terms = terms * weights[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(weighted_terms @ terms.mT)
    is_nonzero = eigenvalues > _RANK_TOLERANCE * weights.sum(axis=1, keepdims=True)
    eigenvalues = np.where(is_nonzero, eigenvalues, 1)
    inverse = (eigenvectors * (is_nonzero / eigenvalues)[:, None]) @ eigenvectors.mT
    coefficients = np.matvec(inverse, np.matvec(weighted_terms, centred))
    is_estimable = (eigenvectors**2 * ~is_nonzero[:, None]).sum(axis=2) < np.sqrt(_RANK_TOLERANCE)
    rank = np.count_nonzero(block_weights, axis=1) + is_nonzero.sum(axis=1)
    return LinearFit(
        coefficients=coefficients,
        unscaled_variances=np.where(is_estimable, inverse.diagonal(axis1=1, axis2=2), np.nan),
        residuals=centred - np.vecmat(coefficients, terms),
        degrees_of_freedom=np.count_nonzero(weights, axis=1) - rank,
        log_determinant=np.log(eigenvalues).sum(axis=1) + np.log(divisors).sum(axis=1),
    )
