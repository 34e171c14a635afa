"""Empirical Bayes moderation of residual variances, as in limma (Smyth, 2004)."""

from __future__ import annotations

import numpy as np
from scipy import special

MIN_VARIANCE = 1e-12
"""A smaller residual variance is rounding error: the response is constant, and says nothing of the prior."""
_MIN_TEST_COUNT = 3
_TESTS_PER_TREND_TERM = 15


def moderate_variances(
    variances: np.ndarray, degrees_of_freedom: np.ndarray, trend_terms: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each test's posterior variance and total degrees of freedom.

    The prior is a scaled inverse chi-square, fitted by the moments of the log variances. Its scale is
    log-linear in the leading columns of `trend_terms` (tests x terms), as many as the tests can support.
    """
    is_used = variances > MIN_VARIANCE
    variances, test_count = np.maximum(variances, MIN_VARIANCE), int(is_used.sum())
    if test_count < _MIN_TEST_COUNT:
        return variances, degrees_of_freedom
    terms = np.ones((len(variances), 1))
    if trend_terms is not None:
        terms = np.hstack([terms, trend_terms[:, : test_count // _TESTS_PER_TREND_TERM]])
    halves = degrees_of_freedom[is_used] / 2
    logs = np.log(variances[is_used]) - special.digamma(halves) + np.log(halves)
    solver = np.linalg.pinv(terms[is_used])
    trend, leverages = terms @ (solver @ logs), (terms[is_used] * solver.T).sum(axis=1)
    residuals = logs - trend[is_used]
    spread = residuals @ residuals / (test_count - leverages.sum())
    excess = spread - special.polygamma(1, halves).mean()
    if terms.shape[1] > 1:
        # A test's own variance would count twice in a flexible trend, whose error also widens the prior.
        odds = leverages / np.maximum(1 - leverages, 0.5)
        trend[is_used] -= odds * residuals
        excess = max(excess, 0) + odds.mean() * spread
    pooled_count = degrees_of_freedom[is_used].sum()
    prior_count = min(2 * _invert_trigamma(max(excess, 1e-6)), pooled_count)
    prior = np.exp(trend + special.digamma(prior_count / 2) - np.log(prior_count / 2))
    total = prior_count + degrees_of_freedom
    return (prior_count * prior + degrees_of_freedom * variances) / total, np.minimum(total, pooled_count)


def limit_shrinkage(posterior: np.ndarray, own: np.ndarray, fraction: float) -> np.ndarray:
    """Give each test whose `own` variance was shrunk downwards a `fraction` of the difference back."""
    return posterior + fraction * np.maximum(own - posterior, 0)


def _invert_trigamma(value: float) -> float:
    """Newton's method on 1 / trigamma, which is convex and nearly linear."""
    root = 0.5 + 1 / value
    for _ in range(25):
        trigamma = special.polygamma(1, root)
        root += trigamma * (1 - trigamma / value) / special.polygamma(2, root)
    return float(root)
