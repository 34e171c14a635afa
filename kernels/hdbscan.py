"""HDBSCAN on the CPU (Campello, Moulavi and Sander, 2013), for tens of thousands of points.

Prim's algorithm visits the points in an order in which every cluster, at every density, is a contiguous
range. So the hierarchy is that order, with the mutual reachability distance at which each point was added.
Equal distances are cut together, which makes the clusters independent of the order of the input.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dgcytof.kernels.jit import kernel
from dgcytof.kernels.neighbours import compute_squared_distances, to_tiles
from dgcytof.kernels.vector import (
    TILE,
    compare_less_equal,
    count_trailing_zeros,
    load,
    maximum,
    minimum,
    splat,
    store,
)


@dataclass
class _Cluster:
    """The range `start:stop` of Prim's order, which separates from its parent at `birth_density`."""

    start: int
    stop: int
    birth_density: float
    stability: float = 0.0
    children: list["_Cluster"] = field(default_factory=list)
    selected: list["_Cluster"] = field(default_factory=list)


def cluster_hdbscan(
    points: np.ndarray, core_distances: np.ndarray, min_cluster_size: int, select_leaves: bool
) -> np.ndarray:
    """Return labels, with -1 for noise. Clusters are selected by excess of mass unless `select_leaves`."""
    order, edge_squares = np.arange(len(points)), np.zeros(len(points), np.float32)
    core_squares = to_tiles(np.square(core_distances)[:, None]).ravel()
    scratch = np.full_like(core_squares, np.inf), np.empty_like(points[:1])
    _run_prim(to_tiles(points), core_squares, *scratch, order, edge_squares)
    root, *descendants = _condense_tree(np.sqrt(edge_squares), min_cluster_size)
    for cluster in [*reversed(descendants), root]:
        subclusters = [selected for child in cluster.children for selected in child.selected]
        is_split = (
            select_leaves or sum(subcluster.stability for subcluster in subclusters) > cluster.stability
        )
        cluster.selected = subclusters if cluster is root or (subclusters and is_split) else [cluster]
    labels = np.full(len(points), -1, np.int32)
    for label, cluster in enumerate(root.selected):
        labels[order[cluster.start : cluster.stop]] = label
    return labels


@kernel
def _run_prim(
    points: np.ndarray,
    core_squares: np.ndarray,
    best_squares: np.ndarray,
    current_point: np.ndarray,
    order: np.ndarray,
    edge_squares: np.ndarray,
) -> None:
    """Fill `order` and `edge_squares`. Visited `points` are swapped to the front, and set to NaN."""
    current = 0
    for step in range(len(order)):
        edge_squares[step], core_square = best_squares[current], core_squares[current]
        order[step], order[current] = order[current], order[step]
        best_squares[current], core_squares[current] = best_squares[step], core_squares[step]
        best_squares[step] = np.inf
        current_tile, current_lane, tile, lane = current // TILE, current % TILE, step // TILE, step % TILE
        for axis in range(points.shape[1]):
            current_point[0, axis] = points[current_tile, axis, current_lane]
            points[current_tile, axis, current_lane] = points[tile, axis, lane]
            points[tile, axis, lane] = np.nan
        current, min_square = step + 1, np.float32(np.inf)
        for tile in range(step // TILE, len(points)):
            # `maximum` and `minimum` return their second argument for NaN, so visited points stay infinite.
            squares = maximum(load(core_squares, tile * TILE, TILE), splat(core_square, TILE))
            squares = maximum(squares, compute_squared_distances(points, tile, current_point, np.uintp(0)))
            squares = minimum(squares, load(best_squares, tile * TILE, TILE))
            store(best_squares, tile * TILE, squares)
            candidates = ~compare_less_equal(splat(min_square, TILE), squares)
            while candidates:
                index = tile * TILE + count_trailing_zeros(candidates)
                candidates &= candidates - 1
                if best_squares[index] < min_square:
                    current, min_square = index, best_squares[index]


def _condense_tree(edge_lengths: np.ndarray, min_cluster_size: int) -> list[_Cluster]:
    """Return the clusters, parents first. `edge_lengths[i]` joins point `i` to the points before it.

    A window of `min_cluster_size` consecutive points is connected up to some density. At any density the
    clusters are the runs of connected windows, so a cluster splits at its lowest interior valley.
    """
    overlap = min_cluster_size - 1
    with np.errstate(divide="ignore"):
        window_densities = 1 / sliding_window_view(edge_lengths[1:], overlap).max(axis=1).astype(np.float64)
    exit_densities = sliding_window_view(np.pad(window_densities, overlap), min_cluster_size).max(axis=1)
    clusters = [_Cluster(0, len(edge_lengths), birth_density=0.0)]
    for cluster in clusters:  # Children are appended during the loop.
        densities = window_densities[cluster.start : cluster.stop - overlap]
        peaks = np.minimum(np.maximum.accumulate(densities), np.maximum.accumulate(densities[::-1])[::-1])
        split_density = densities[densities < peaks].min(initial=np.inf)
        lifetimes = np.minimum(exit_densities[cluster.start : cluster.stop], split_density)
        cluster.stability = (lifetimes - cluster.birth_density).sum()
        bounds = cluster.start + np.flatnonzero(
            np.diff(densities > split_density, prepend=False, append=False)
        )
        cluster.children = [
            _Cluster(start, stop + overlap, split_density) for start, stop in bounds.reshape(-1, 2)
        ]
        clusters += cluster.children
    return clusters
