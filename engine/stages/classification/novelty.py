"""Calibrate two outlier scores on the reference's own cells, so that they combine into a tail probability."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dgcytof.core.model import Curves, Novelty

KNOT_COUNT = 256
MAX_SURPRISAL = 14.0
"""Minus the log of the smallest tail probability that differs from 0. A float32 near 1 holds little more."""
FOLD_COUNT = 5
MIN_VARIANCE = 0.02
"""Added to each marker's variance, on the arcsinh scale: a marker that is all zeros may show a few counts."""
PRIOR_CELLS = 20
"""A class's spread is shrunk towards the pooled one with the weight of this many cells."""
EDGE_FRACTION, MIN_EDGE_CELLS = 0.01, 8
"""An edge is estimated from this fraction of a class's cells, and from at least this many."""
MIN_EDGE_SCALE = 0.02
NEGATIVE_LEVEL = 0.3
"""A class that reaches down to this level has no lower edge: below it lie only zeros and noise."""
EDGE_KNEE, EDGE_SLOPE = 4.6, 0.25
"""Past a tail of 1 in 100, edges count for less: another donor's cells often lie just outside a gate."""


def fit_novelty(values: np.ndarray, classes: np.ndarray, class_count: int) -> tuple[Novelty, np.ndarray]:
    """Fit reference cells that are in random order. Also return each one's cross-validated novelty."""
    distance, excess = _cross_validate_scores(values, classes, class_count)
    distance_curves = _fit_surprisal(distance, classes, class_count)
    edge_curves = _fit_surprisal(
        excess, classes, class_count, EDGE_KNEE + (MAX_SURPRISAL - EDGE_KNEE) / EDGE_SLOPE
    )
    damped = np.minimum(edge_curves.values, EDGE_KNEE + (edge_curves.values - EDGE_KNEE) * EDGE_SLOPE)
    edge_curves = replace(edge_curves, values=damped)
    score = np.maximum(
        _evaluate_curves(distance_curves, classes, distance), _evaluate_curves(edge_curves, classes, excess)
    )
    start, step, surprisal = _fit_tail(score)
    combined = Curves(*(np.array([part], np.float32) for part in (start, step, -np.expm1(-surprisal))))
    centre, whiten = _fit_gaussians(values, classes, class_count)
    edge_gain, edge_offset = _fit_edges(values, classes, class_count)
    novelty = Novelty(centre, whiten, edge_gain, edge_offset, edge_curves, distance_curves, combined)
    return novelty, _evaluate_curves(combined, np.zeros_like(classes), score)


def _evaluate_curves(curves: Curves, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    knots = curves.values.shape[1]
    position = np.clip((points - curves.start[rows]) / curves.step[rows], 0, knots - 1)
    return np.interp(
        position + rows.astype(int) * knots, np.arange(curves.values.size), curves.values.ravel()
    )


def _fit_gaussians(
    values: np.ndarray, classes: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean, and a triangular root of the inverse of its shrunk covariance."""
    marker_count = values.shape[1]
    centre, scatter = (
        np.zeros((class_count, marker_count)),
        np.zeros((class_count, marker_count, marker_count)),
    )
    sizes = np.bincount(classes, minlength=class_count)
    for index in np.flatnonzero(sizes):
        members = values[classes == index].astype(np.float64)
        centre[index] = members.mean(0)
        members -= centre[index]
        scatter[index] = members.T @ members
    variances = np.diagonal(scatter, axis1=1, axis2=2)
    pooled = variances.sum(0) / max(len(values) - np.count_nonzero(sizes), 1)
    diagonal = (variances + PRIOR_CELLS * pooled) / (sizes + PRIOR_CELLS)[:, None]
    sample_weight = (sizes / (sizes + 2.0 * marker_count))[:, None, None]
    covariance = sample_weight * scatter / np.maximum(sizes, 1)[:, None, None]
    covariance += np.eye(marker_count) * ((1 - sample_weight) * diagonal[:, None, :] + MIN_VARIANCE)
    whiten = np.triu(np.linalg.inv(np.linalg.cholesky(covariance)).mT)
    return centre.astype(np.float32), np.ascontiguousarray(whiten, np.float32)


def _fit_edges(values: np.ndarray, classes: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class, side and marker, a line that gives minus the log of the fraction of cells further out.

    It is an exponential tail, fitted to the outermost cells. It is steep where a gate cut the class off.
    """
    gain, offset = np.zeros((2, class_count, 2, values.shape[1]), np.float32)
    for index in np.unique(classes):
        members = np.sort(values[classes == index], axis=0)
        size = len(members)
        outer = min(max(int(EDGE_FRACTION * size), MIN_EDGE_CELLS), size // 2)
        for side, (sign, inward) in enumerate(((1, members[::-1]), (-1, -members))):
            start = inward[outer]
            length = (inward[:outer] - start).sum(0) / max(outer, 1) + MIN_EDGE_SCALE + 2 / (size + 4)
            bounded = (sign > 0) | (-start > NEGATIVE_LEVEL)
            gain[index, side] = bounded * sign / length
            offset[index, side] = bounded * (np.log((size + 1) / (outer + 1)) - start / length)
    return gain, offset


def _cross_validate_scores(
    values: np.ndarray, classes: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's distance and excess over an edge, under a fit that did not see it, as for a later cell."""
    fold = np.empty(len(values), int)
    fold[np.argsort(classes, kind="stable")] = np.arange(len(values)) % FOLD_COUNT
    fold[np.bincount(classes)[classes] == 1] = -1
    distance, excess = (
        np.full(len(values), np.sqrt(values.shape[1])),
        np.log(np.full(len(values), values.shape[1])),
    )
    for test_fold in range(FOLD_COUNT):
        centre, whiten = _fit_gaussians(values[fold != test_fold], classes[fold != test_fold], class_count)
        gain, offset = _fit_edges(values[fold != test_fold], classes[fold != test_fold], class_count)
        for index in range(class_count):
            rows = np.flatnonzero((fold == test_fold) & (classes == index))
            distance[rows] = np.linalg.norm((values[rows] - centre[index]) @ whiten[index], axis=1)
            excess[rows] = (values[rows, None] * gain[index] + offset[index]).max((1, 2))
    return distance, excess


def _fit_surprisal(
    score: np.ndarray, classes: np.ndarray, class_count: int, max_surprisal: float = MAX_SURPRISAL
) -> Curves:
    """Minus the log of a score's tail probability. Classes share a shape, but not a location or a scale."""
    sizes = np.bincount(classes, minlength=class_count)
    low, high = np.tile(np.quantile(score, [0.5, 0.95])[:, None], class_count)
    for index in np.flatnonzero(sizes):
        low[index], high[index] = np.quantile(score[classes == index], [0.5, 0.95])
    width = (sizes * (high - low) + PRIOR_CELLS * np.mean((high - low)[classes])) / (sizes + PRIOR_CELLS)
    width = np.maximum(width, 1e-3)
    start, step, surprisal = _fit_tail((score - low[classes]) / width[classes], max_surprisal)
    parts = (low + start * width, step * width, np.tile(surprisal, (class_count, 1)))
    return Curves(*(part.astype(np.float32) for part in parts))


def _fit_tail(score: np.ndarray, max_surprisal: float = MAX_SURPRISAL) -> tuple[float, float, np.ndarray]:
    """The start, step and values of minus the log of the fraction of scores above each knot.

    Past the last few scores, the tail goes on as an exponential one.
    """
    fractions = np.geomspace(1, min(10 / len(score), 0.3), 100)
    levels, surprisal = np.quantile(score, 1 - fractions), -np.log(fractions)
    slope = max((levels[-1] - levels[50]) / (surprisal[-1] - surprisal[50]), 1e-3)
    levels = np.append(levels, levels[-1] + slope * (max_surprisal - surprisal[-1]))
    knots = np.linspace(levels[0], levels[-1], KNOT_COUNT)
    return knots[0], knots[1] - knots[0], np.interp(knots, levels, np.append(surprisal, max_surprisal))
