"""UMAP on the CPU (McInnes, Healy and Melville, 2018), from precomputed neighbours.

The graph, the gradients and the sampling rates are the published ones. The optimiser updates a batch of edges
at a time, on one thread, so it is vectorised and the same seed always gives the same result.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy import float32 as f32

from dgcytof.kernels.jit import kernel
from dgcytof.kernels.neighbours import find_nearest_neighbours
from dgcytof.kernels.vector import (
    allocate_aligned,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    store,
    subtract,
)

_LANES = 64
_NEGATIVE_SAMPLE_COUNT = 5
_MAX_GRADIENT = 4
_LANDMARK_COUNT = 128
_SMOOTHING_ROUNDS = 10
_INITIAL_EXTENT = 20  # In umap-learn's 10, the first steps of up to _MAX_GRADIENT can tangle a long curve.


def get_default_epochs(point_count: int) -> int:
    """Interpolate between umap-learn's 500 epochs for small inputs and its 200 for large ones."""
    return int(np.clip(2_000_000 // max(point_count, 1), 200, 500))


def embed_umap(
    points: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
    dimensions: int,
    min_dist: float,
    seed: int,
    epochs: int,
) -> np.ndarray:
    """Embed `points`, given the `indices` and `distances` of their neighbours, themselves included."""
    point_count = len(points)
    if point_count < 2:
        return np.zeros((point_count, dimensions), f32)
    random = np.random.default_rng(seed)
    # Edges in a batch do not see each other's updates, so few of them may share a point.
    batch_size = int(np.clip(point_count // 16, 1, _LANES))
    heads, tails, weights = _batch_edges(*build_fuzzy_graph(indices, distances), batch_size, random)
    phases = random.random(len(weights))
    # The first points are repeated after the last, so that a run of negative samples can start anywhere.
    wrapped = np.arange(point_count + _LANES) % point_count
    embedding = np.ascontiguousarray(_initialize_embedding(points, indices, dimensions, random)[wrapped].T)
    a, b = map(f32, fit_similarity_curve(min_dist))
    scratch = allocate_aligned(4, dimensions, _LANES)
    for epoch in range(epochs):
        # A batch of weight w is sampled in a fraction w of the epochs, evenly spaced.
        batches = random.permutation(np.flatnonzero((phases + epoch * weights) % 1 < weights))
        negatives = random.integers(point_count, size=(len(batches), _NEGATIVE_SAMPLE_COUNT))
        _run_epoch(embedding, heads, tails, batches, negatives, a, b, f32(1 - epoch / epochs), *scratch)
        embedding[:, point_count:] = embedding[:, wrapped[point_count:]]
    return np.ascontiguousarray(embedding[:, :point_count].T)


def build_fuzzy_graph(
    indices: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the head, tail and weight of each undirected edge, with head < tail."""
    point_count, k = indices.shape
    distances = np.ascontiguousarray(distances.T)
    excess = np.maximum(distances - np.where(distances > 0, distances, np.inf).min(axis=0), 0)
    # Bisect the logarithm of each point's bandwidth until its weights sum to log2(k).
    bandwidths = np.maximum(distances.mean(axis=0), f32(1e-20))
    min_bandwidths = bandwidths / 1000
    for iteration in range(16):
        is_too_wide = np.exp(excess[1:] / -bandwidths).sum(axis=0) > np.log2(k)
        bandwidths = bandwidths * np.exp2(np.where(is_too_wide, f32(-8), f32(8)) / 2**iteration)
    is_edge = indices != np.arange(point_count)[:, None]
    weights = np.exp(excess / -np.maximum(bandwidths, min_bandwidths)).T[is_edge]
    heads, tails = np.nonzero(is_edge)[0], indices[is_edge]
    keys, edges = np.unique(
        np.minimum(heads, tails) * point_count + np.maximum(heads, tails), return_inverse=True
    )
    complements = np.ones(len(keys), f32)
    np.multiply.at(complements, edges, 1 - weights)  # The fuzzy union of the two directions.
    return keys // point_count, keys % point_count, 1 - complements


def fit_similarity_curve(min_dist: float) -> tuple[float, float]:
    """Fit `a` and `b` of `1 / (1 + a d^2b)`, by Gauss-Newton, to 1 up to `min_dist` and a decay beyond it."""
    d = np.linspace(0, 3, 300)[1:]
    target = np.exp(-np.maximum(d - min_dist, 0))
    log_a, b = 0.0, 1.0
    for _ in range(40):
        fitted = 1 / (1 + np.exp(log_a) * d ** (2 * b))
        slope = fitted * (fitted - 1)
        step, *_ = np.linalg.lstsq(np.column_stack([slope, 2 * slope * np.log(d)]), target - fitted)
        log_a, b = log_a + step[0] / 2, b + step[1] / 2
    return float(np.exp(log_a)), float(b)


def _batch_edges(
    heads: np.ndarray, tails: np.ndarray, weights: np.ndarray, batch_size: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group edges of similar weight. Return heads and tails (batches x `batch_size`) and each batch's weight.

    Every batch appears once in each direction. The lightest edges are dropped if they fill no batch.
    """
    order = random.permutation(len(weights))
    order = order[np.argsort((weights[order] * 255).astype(np.uint8), kind="stable")]
    order = order[len(order) % batch_size :].reshape(-1, batch_size)
    heads, tails = heads[order].astype(np.uint32), tails[order].astype(np.uint32)
    return np.vstack([heads, tails]), np.vstack([tails, heads]), np.tile(weights[order].mean(axis=1), 2)


def _initialize_embedding(
    points: np.ndarray, indices: np.ndarray, dimensions: int, random: np.random.Generator
) -> np.ndarray:
    """Landmark Isomap, which unrolls coiled shapes like a spectral layout, without a sparse eigensolver."""
    regions = _partition_graph(points, indices, random)
    squares = _compute_region_distances(points, indices, regions) ** 2
    squares -= squares.mean(axis=0)
    gram = squares.mean(axis=1, keepdims=True) - squares
    # Classical MDS by orthogonal iteration. Unlike BLAS, einsum rounds the same for any thread count.
    axes = random.normal(size=(len(gram), dimensions))
    for _ in range(30):
        axes = np.linalg.qr(np.einsum("ij,jk->ik", gram, axes))[0]
    embedding = np.zeros((dimensions, len(points)), f32)
    embedding[: axes.shape[1]] = axes[regions].T
    columns = np.ascontiguousarray(indices[:, :15].T)
    for _ in range(_SMOOTHING_ROUNDS):
        embedding = np.stack([axis.take(columns).mean(axis=0) for axis in embedding])
    embedding -= embedding.min(axis=1, keepdims=True)
    embedding *= _INITIAL_EXTENT / np.maximum(embedding.max(axis=1, keepdims=True), f32(1e-20))
    return (embedding + random.normal(0, 1e-3, embedding.shape).astype(f32)).T


def _partition_graph(points: np.ndarray, indices: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return each point's region: the landmark fewest hops away or, if none is reachable, the nearest."""
    landmarks = random.permutation(len(points))[:_LANDMARK_COUNT]
    regions = np.full(len(points), -1)
    regions[landmarks] = np.arange(len(landmarks))
    while len(frontier := np.flatnonzero((regions < 0) & (regions >= 0)[indices].any(axis=1))):
        candidates = regions[indices[frontier]]
        regions[frontier] = candidates[np.arange(len(frontier)), (candidates >= 0).argmax(axis=1)]
    regions[regions < 0] = find_nearest_neighbours(points[landmarks], points[regions < 0], 1, 1)[0].ravel()
    return regions


def _compute_region_distances(points: np.ndarray, indices: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the distances between centroids, raised to half the geodesic distance where that is longer."""
    sums = np.column_stack([np.bincount(regions, column) for column in points.T])
    centroids = sums / np.bincount(regions)[:, None]
    euclidean = np.linalg.norm(centroids[:, None] - centroids, axis=2)
    is_adjacent = np.zeros(euclidean.shape, bool)
    is_adjacent[regions[:, None], regions[indices]] = True
    geodesic = np.where(is_adjacent | is_adjacent.T, euclidean, np.inf)
    for via in range(len(geodesic)):  # Floyd-Warshall.
        np.minimum(geodesic, geodesic[:, via, None] + geodesic[via], out=geodesic)
    return np.maximum(euclidean, np.nan_to_num(geodesic, posinf=0) / 2)


@intrinsic
def _divide(typing_context: Any, dividend: Any, divisor: Any) -> Any:
    return dividend(dividend, divisor), lambda context, builder, signature, vectors: builder.fdiv(*vectors)


@intrinsic
def _approximate_power(typing_context: Any, base: Any, exponent: Any) -> Any:
    """A float's bits are nearly linear in its logarithm, which gives `base ** exponent` to about 10%."""

    def emit(context: Any, builder: Any, signature: Any, vectors: Any) -> Any:
        floats, integers = vectors[0].type, ir.VectorType(ir.IntType(32), base.lanes)
        bias = floats([(127 - 0.057) * 2**23] * base.lanes)  # The bits of 1.0, less the mean error.
        logarithm = builder.fsub(builder.sitofp(builder.bitcast(vectors[0], integers), floats), bias)
        bits = builder.fptosi(builder.fadd(builder.fmul(logarithm, vectors[1]), bias), integers)
        return builder.bitcast(bits, floats)

    return base(base, exponent), emit


@kernel
def _run_epoch(
    embedding: np.ndarray,
    heads: np.ndarray,
    tails: np.ndarray,
    batches: np.ndarray,
    negatives: np.ndarray,
    a: f32,
    b: f32,
    learning_rate: f32,
    head_points: np.ndarray,
    head_updates: np.ndarray,
    tail_points: np.ndarray,
    deltas: np.ndarray,
) -> None:
    """Apply `batches` of edges to `embedding` (dimensions x points). The last four are scratch buffers.

    Sample 0 attracts each head and its tail. Each later one repels the heads from the run of points that
    starts at an entry of `negatives`; the edges are shuffled, so each head meets a uniformly random point.
    """
    dimensions, stride = embedding.shape
    zero, rate = splat(0, _LANES), splat(learning_rate, _LANES)
    lower, upper = splat(-_MAX_GRADIENT, _LANES), splat(_MAX_GRADIENT, _LANES)
    for position in range(len(batches)):
        batch = batches[position]
        for axis in range(dimensions):
            store(head_updates, axis * _LANES, zero)
            for lane in range(heads.shape[1]):
                head_points[axis, lane] = embedding[axis, heads[batch, lane]]
                tail_points[axis, lane] = embedding[axis, tails[batch, lane]]
        others, start, step = tail_points, 0, _LANES
        for sample in range(1 + _NEGATIVE_SAMPLE_COUNT):
            if sample:
                others, start, step = embedding, negatives[position, sample - 1], stride
            squares = splat(1e-12, _LANES)
            for axis in range(dimensions):
                row = axis * _LANES
                delta = subtract(load(head_points, row, _LANES), load(others, start + axis * step, _LANES))
                store(deltas, row, delta)
                squares = multiply_add(delta, delta, squares)
            power = multiply_add(splat(a, _LANES), _approximate_power(squares, splat(b, _LANES)), zero)
            numerator = splat(2 * b, _LANES)
            if sample:
                squares = subtract(squares, splat(-0.001, _LANES))
            else:
                numerator = multiply_add(splat(-2 * b, _LANES), power, zero)
            scale = _divide(numerator, multiply_add(squares, power, squares))
            for axis in range(dimensions):
                row = axis * _LANES
                gradient = multiply_add(load(deltas, row, _LANES), scale, zero)
                gradient = maximum(minimum(gradient, upper), lower)
                store(head_points, row, multiply_add(gradient, rate, load(head_points, row, _LANES)))
                store(head_updates, row, multiply_add(gradient, rate, load(head_updates, row, _LANES)))
                if not sample:
                    store(tail_points, row, load(head_updates, row, _LANES))
        for axis in range(dimensions):
            for lane in range(heads.shape[1]):
                embedding[axis, heads[batch, lane]] += head_updates[axis, lane]
                embedding[axis, tails[batch, lane]] -= tail_points[axis, lane]
