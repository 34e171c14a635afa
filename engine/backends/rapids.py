"""Our calls to cuDF and cuML. Arrays here are on the device, and points are C-ordered float32."""

import glob
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from dgcytof.backends.protocol import ClusterSelection
from dgcytof.core.cells import Array

MAX_MIN_SAMPLES = 1024
MIN_UMAP_POINTS = 64
"""UMAP's spectral start needs more points than dimensions, and so few are no work for the CPU."""

_EXTRA_NEIGHBOURS = 8
_FLOATS_PER_BATCH = 2**26


def import_library(name: str) -> Any:
    """Import cuDF or cuML. That moves CuPy to RMM, which outside a Dask-CUDA worker has no pool: undo it."""
    allocator = cupy.cuda.get_allocator()
    try:
        return import_module(name)
    finally:
        cupy.cuda.set_allocator(allocator)


def read_parquet(cudf: Any, path: Path, row_groups: Sequence[int], names: Sequence[str]) -> Array:
    """Raise ValueError for a file that cuDF would misread."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # cuDF would take `cells[1].parquet` for a pattern, and fsspec would cut a path at `::`.
    if glob.has_magic(str(path)) or "::" in str(path):
        raise ValueError("its path has special characters")
    schema = pq.read_schema(path)
    if any(schema.field(name).type == pa.float16() for name in names):
        raise ValueError("cuDF has no float16 type")
    table = cudf.read_parquet(
        str(path),
        columns=list(dict.fromkeys(names)),
        row_groups=[list(row_groups)],
        use_pandas_metadata=False,
        ignore_missing_columns=False,
        dataset_kwargs={"partitioning": None},  # A directory named `batch=1` is not a column.
    )
    values = cupy.empty((len(table), len(names)), np.float32, order="F")
    for position, name in enumerate(names):
        values[:, position] = table[name].astype("float32").to_cupy(na_value=np.nan)
    return values


def find_neighbours(cuml: Any, points: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """cuML's distances come from dot products, which blur near ties: take a few more, and measure again.

    Its own `two_pass_precision` looks the neighbours up among the queries, so it cannot serve here.
    """
    mean = points.mean(axis=0)
    candidate_count = min(k + _EXTRA_NEIGHBOURS, len(points))
    estimator = cuml.neighbors.NearestNeighbors(
        n_neighbors=candidate_count, algorithm="brute", output_type="cupy"
    )
    estimator.fit(points - mean)
    index, distance = cupy.empty((len(queries), k), np.int64), cupy.empty((len(queries), k), np.float32)
    step = max(1, _FLOATS_PER_BATCH // (candidate_count * points.shape[1]))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        candidates = cupy.sort(estimator.kneighbors(queries[rows] - mean, return_distance=False), axis=1)
        squares = cupy.square(points[candidates] - queries[rows, None]).sum(axis=2)
        order = cupy.argsort(squares, axis=1, kind="stable")[:, :k]
        index[rows] = cupy.take_along_axis(candidates, order, axis=1)
        distance[rows] = cupy.sqrt(cupy.take_along_axis(squares, order, axis=1))
    return index, distance


def embed_umap(
    cuml: Any, points: Array, dimensions: int, neighbours: int, min_dist: float, seed: int, epochs: int | None
) -> Array:
    estimator = cuml.manifold.UMAP(
        n_components=dimensions,
        n_neighbors=min(neighbours, len(points)),
        min_dist=min_dist,
        n_epochs=epochs,
        random_state=seed % 2**32,
        build_algo="brute_force_knn",  # The other one is not repeatable.
        force_serial_epochs=True,  # The parallel update can fling points far out.
        output_type="cupy",
    )
    return cupy.ascontiguousarray(estimator.fit_transform(points))


def cluster_hdbscan(
    cuml: Any, points: Array, min_cluster_size: int, min_samples: int, selection: ClusterSelection
) -> Array:
    estimator = cuml.cluster.HDBSCAN(
        min_cluster_size=min_cluster_size,
        # cuML does not count the point itself. Counting it, 1 and 2 give the same clusters.
        min_samples=max(min_samples - 1, 1),
        cluster_selection_method=selection,
        output_type="cupy",
    )
    return estimator.fit_predict(points).astype(np.int32)


def has_duplicates(points: Array) -> bool:
    """Equal rows can make cuML's HDBSCAN abort the process (rapidsai/cuml#4474)."""
    ordered = points[cupy.lexsort(cupy.ascontiguousarray(points.T))]
    return bool((ordered[1:] == ordered[:-1]).all(axis=1).any())
