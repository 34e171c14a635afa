"""Differential abundance: a Poisson mixed model with a log-normal effect of each sample.

It is fitted by penalized quasi-likelihood (Breslow and Clayton, 1993). For a large population that is a
linear model of the log fractions. For a rare one, each sample is weighted by its Poisson error, and a count
of 0 says more in a large sample than in a small one.
"""

from __future__ import annotations

import numpy as np

from dgcytof.stages.comparison.design import MIN_GROUP_SIZE, Design
from dgcytof.stages.comparison.inference import (
    Estimates,
    compute_estimates,
    compute_residual_variances,
    find_testable,
)
from dgcytof.stages.comparison.linear_model import fit_linear_models
from dgcytof.stages.comparison.moderation import limit_shrinkage, moderate_variances

PRIOR_COUNT = 0.5
"""Added in proportion to a sample's size, so that a group without any cell has a finite fold change."""
_FEW_POPULATIONS = 8
_ITERATION_COUNT = 20
_MAX_LOG_STEP = 2.0
_MIN_SAMPLE_VARIANCE = 1e-6


def estimate_abundance_changes(
    design: Design, counts: np.ndarray, totals: np.ndarray, min_cells: int
) -> Estimates:
    """Return log2 fold changes of `counts` (populations x samples; NaN if missing) over `totals`."""
    is_counted = np.isfinite(counts)
    is_abundant = (counts >= min_cells).sum(axis=1) >= MIN_GROUP_SIZE
    sizes, counts = design.sum_units(is_counted * totals), design.sum_units(np.nan_to_num(counts))
    is_observed = design.drop_unmatched(sizes > 0)
    is_testable = find_testable(design, is_observed) & is_abundant[:, None]
    sample_counts = (is_counted & is_observed[:, design.units]).sum(axis=1)

    rows = is_testable.any(axis=1)
    is_observed, sizes = is_observed[rows], np.maximum(sizes[rows], 1)
    mean_sizes = sizes.mean(axis=1, keepdims=True, where=is_observed)
    counts = counts[rows] + PRIOR_COUNT * sizes / mean_sizes
    log_fractions, sample_variance = np.log(counts / sizes), 0.2
    for _ in range(_ITERATION_COUNT):
        means = np.exp(log_fractions) * sizes
        responses, weights = log_fractions + counts / means - 1, is_observed / (sample_variance + 1 / means)
        fit = fit_linear_models(design.matrix, design.blocks, responses, weights)
        variances = compute_residual_variances(fit, weights)
        poisson_fractions = 1 / (1 + sample_variance * means)
        steps = responses - poisson_fractions * fit.residuals - log_fractions
        log_fractions += is_observed * steps.clip(-_MAX_LOG_STEP, _MAX_LOG_STEP)
        # One variance of the sample effect sets all weights. Each population then has its own dispersion.
        poisson_variances = poisson_fractions.mean(axis=1, where=is_observed)
        precisions = (1 - poisson_variances) ** 2
        ratio = variances @ precisions / precisions.sum() if rows.any() else 1
        sample_variance = max(sample_variance * ratio, _MIN_SAMPLE_VARIANCE)

    posterior, degrees_of_freedom = moderate_variances(variances, fit.degrees_of_freedom)
    # A prior from few populations is uncertain, and would make the most variable one significant too often.
    variances = limit_shrinkage(
        posterior, variances, 0.5 * _FEW_POPULATIONS / max(len(variances), _FEW_POPULATIONS)
    )
    variances = np.maximum(variances, poisson_variances)  # No count is more precise than Poisson's limit.
    scale = design.effect_scale / np.log(2)
    return compute_estimates(fit, variances, degrees_of_freedom, is_testable, sample_counts, scale)
