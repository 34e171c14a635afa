"""Weighted statistics of groups of cells, and k-means with its assignments on the back end's device."""

from __future__ import annotations

import numpy as np

from dgcytof.backends import Backend


def compute_group_means(values: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return groups x markers, in float64. Every index up to `groups.max()` must occur."""
    sums = np.column_stack([np.bincount(groups, column * weights) for column in values.T])
    return sums / np.bincount(groups, weights)[:, None]


def find_nearest_centroids(
    backend: Backend, centroids: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and distance of each point's nearest centroid, on the host."""
    indices, distances = backend.find_nearest(centroids.astype(np.float32), points)
    return backend.download(indices), backend.download(distances)


def run_kmeans(
    backend: Backend, points: np.ndarray, count: int, rng: np.random.Generator, iteration_count: int = 8
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` non-empty centroids of float32 `points`, and each point's index among them."""
    centroids, device_points = _seed_centroids(points, count, rng), backend.upload(points)
    for _ in range(iteration_count):
        groups = np.unique(find_nearest_centroids(backend, centroids, device_points)[0], return_inverse=True)[
            1
        ]
        centroids = compute_group_means(points, groups, np.ones(len(points), np.float32))
    return centroids, groups


def _seed_centroids(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """k-means++: draw each seed by its squared distance from the earlier ones, which favours rare groups."""
    centred = points - points.mean(axis=0)
    norms = np.einsum("ij,ij->i", centred, centred)
    rows, squares = [int(rng.integers(len(points)))], np.full(len(points), np.inf)
    while len(rows) < count:
        squares = np.minimum(squares, (norms - 2 * (centred @ centred[rows[-1]]) + norms[rows[-1]]).clip(0))
        cumulative = np.cumsum(squares)
        rows.append(int(np.searchsorted(cumulative, rng.random() * cumulative[-1])))
    return points[rows]
