"""Exact nearest neighbours on the CPU.

A k-d tree splits the points into leaves of one tile each. A query is compared with a whole leaf at once, and
only with leaves whose bounding box is within its current k-th distance. Distances come from differences, not
dot products, so duplicates are at exactly 0. Ties go to the lower index, whatever the order of evaluation.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dgcytof.kernels.jit import inlined, kernel
from dgcytof.kernels.vector import (
    TILE,
    allocate_aligned,
    compare_less_equal,
    count_trailing_zeros,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    subtract,
)

_QUERIES_PER_BLOCK = 32  # Compared with a leaf in succession, while it is in the L1 cache.
_QUERIES_PER_TASK = 2048
_MAX_CACHED_BYTES = 2**23


class _KdTree(NamedTuple):
    """Each leaf has a tile of `points` and `point_indices`, and a lane of its box's `lower` and `upper`.

    A leaf's number spells its path from the root in binary. `split_axes[i]` and `split_values[i]` belong to
    the node whose right subtree starts at leaf `i`.
    """

    points: np.ndarray
    point_indices: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    split_axes: np.ndarray
    split_values: np.ndarray


def find_nearest_neighbours(
    points: np.ndarray, queries: np.ndarray, k: int, thread_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of each query's `k` nearest points, nearest first.

    `points` and `queries` must be finite, C-ordered float32.
    """
    shape = len(queries), min(k, len(points))
    indices, squares = np.full(shape, len(points), np.int64), np.full(shape, np.inf, np.float32)
    if not indices.size:
        return indices, squares
    is_small = points.nbytes < _MAX_CACHED_BYTES
    tree = _get_cached_tree(points.tobytes(), points.shape) if is_small else _build_tree(points)
    query_leaves = _find_leaves(tree, queries)
    order = np.argsort(query_leaves, kind="stable")

    def run_task(start: int) -> None:
        rows = order[start : start + _QUERIES_PER_TASK]
        scratch = allocate_aligned(_QUERIES_PER_BLOCK, len(tree.lower) * TILE), allocate_aligned(TILE)
        _search(
            *tree[:4], len(tree.split_axes), queries, rows, query_leaves[rows], *scratch, indices, squares
        )

    with ThreadPoolExecutor(thread_count) as pool:
        map_tasks = pool.map if thread_count > 1 and len(queries) > _QUERIES_PER_TASK else map
        list(map_tasks(run_task, range(0, len(queries), _QUERIES_PER_TASK)))
    return indices, np.sqrt(squares, out=squares)


def to_tiles(rows: np.ndarray) -> np.ndarray:
    """Convert rows x dimensions to tiles x dimensions x TILE, padded with NaN."""
    padded = np.pad(rows, ((0, -len(rows) % TILE), (0, 0)), constant_values=np.nan)
    tiles = allocate_aligned(len(padded) // TILE, rows.shape[1], TILE)
    tiles[:] = padded.reshape(-1, TILE, rows.shape[1]).transpose(0, 2, 1)
    return tiles


@lru_cache(maxsize=1)
def _get_cached_tree(point_bytes: bytes, shape: tuple[int, ...]) -> _KdTree:
    """Every file of a cohort queries the same points, and building the tree can cost more than a search."""
    return _build_tree(np.frombuffer(point_bytes, np.float32).reshape(shape))


def _build_tree(points: np.ndarray) -> _KdTree:
    """Split each node along its axis of largest variance, with a power of two of leaves on the left."""
    point_indices = np.arange(len(points))
    leaf_capacity = 1 << ((len(points) - 1) // TILE).bit_length()
    split_axes, split_values = np.zeros(leaf_capacity, np.intp), np.full(leaf_capacity, np.inf, np.float32)
    stack = [(0, point_indices)]
    while stack:
        start, node = stack.pop()
        if len(node) > TILE:
            axis = points[node[:: 1 + len(node) // 256]].var(axis=0, dtype=np.float64).argmax()
            left_size = 1 << ((len(node) - 1).bit_length() - 1)
            node[:] = node[np.argpartition(points[node, axis], left_size)]
            right_leaf = (start + left_size) // TILE
            split_axes[right_leaf], split_values[right_leaf] = axis, points[node[left_size], axis]
            stack += [(start, node[:left_size]), (start + left_size, node[left_size:])]
    tiles = to_tiles(points[point_indices])
    lower, upper = to_tiles(np.nanmin(tiles, axis=2)), to_tiles(np.nanmax(tiles, axis=2))
    return _KdTree(tiles, point_indices, lower, upper, split_axes, split_values)


def _find_leaves(tree: _KdTree, queries: np.ndarray) -> np.ndarray:
    """Descend to each query's leaf. Searching it first tightens the k-th distance, so more is pruned."""
    leaves, row_offsets = np.zeros(len(queries), np.intp), np.arange(0, queries.size, queries.shape[1])
    subtree_size = len(tree.split_axes)
    while subtree_size := subtree_size // 2:
        right = leaves + subtree_size
        is_right = queries.take(row_offsets + tree.split_axes.take(right)) >= tree.split_values.take(right)
        leaves += subtree_size * is_right
    return leaves


@inlined
def compute_squared_distances(points: np.ndarray, tile: int, queries: np.ndarray, row: Any) -> Any:
    """Return the vector of squared distances from `queries[row]` to the lanes of `points[tile]`."""
    dimensions = queries.shape[1]
    sums = splat(0, TILE)
    for axis in range(dimensions):
        delta = subtract(
            splat(queries[row, axis], TILE), load(points, (tile * dimensions + axis) * TILE, TILE)
        )
        sums = multiply_add(delta, delta, sums)
    return sums


@kernel
def _search(
    points: np.ndarray,
    point_indices: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    leaf_capacity: int,
    queries: np.ndarray,
    rows: np.ndarray,
    query_leaves: np.ndarray,
    box_squares: np.ndarray,
    lane_squares: np.ndarray,
    indices: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Fill `rows` of `indices` and `squares`. `box_squares` and `lane_squares` are scratch buffers."""
    dimensions, last = queries.shape[1], squares.shape[1] - 1
    for start in range(0, len(rows), _QUERIES_PER_BLOCK):
        block_size = min(_QUERIES_PER_BLOCK, len(rows) - start)
        for slot in range(block_size):
            for tile in range(len(lower)):
                # Summed in the same order as a distance to a point, so it stays a lower bound after rounding.
                sums = zero = splat(0, TILE)
                for axis in range(dimensions):
                    offset, x = (
                        (tile * dimensions + axis) * TILE,
                        splat(queries[rows[start + slot], axis], TILE),
                    )
                    delta = maximum(
                        subtract(load(lower, offset, TILE), x), subtract(x, load(upper, offset, TILE))
                    )
                    delta = maximum(delta, zero)
                    sums = multiply_add(delta, delta, sums)
                store(box_squares, (slot * len(lower) + tile) * TILE, sums)
        for step in range(leaf_capacity):
            leaf = query_leaves[start + block_size // 2] ^ step  # XOR visits the nearest subtrees first.
            for slot in range(block_size if leaf < len(points) else 0):
                row = np.uintp(rows[start + slot])
                if box_squares[slot, leaf] > squares[row, last]:
                    continue
                sums = compute_squared_distances(points, leaf, queries, row)
                candidates = compare_less_equal(sums, splat(squares[row, last], TILE))
                if candidates:
                    store(lane_squares, 0, sums)
                while candidates:
                    lane = count_trailing_zeros(candidates)
                    index = point_indices[leaf * TILE + lane]
                    _insert_sorted(indices, squares, row, index, lane_squares[lane])
                    candidates &= (candidates - 1) & compare_less_equal(sums, splat(squares[row, last], TILE))


@inlined
def _insert_sorted(indices: np.ndarray, squares: np.ndarray, row: Any, index: int, square: Any) -> None:
    """Insert into a row that is sorted by (square, index), discarding its last entry."""
    k = column = squares.shape[1]
    while column > 0:
        previous = np.uintp(column - 1)
        if square > squares[row, previous] or (
            square == squares[row, previous] and index > indices[row, previous]
        ):
            break
        if column < k:
            indices[row, np.uintp(column)] = indices[row, previous]
            squares[row, np.uintp(column)] = squares[row, previous]
        column -= 1
    if column < k:
        indices[row, column], squares[row, column] = index, square
