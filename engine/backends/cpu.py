"""The CPU back end: NumPy arrays and Numba kernels.

Kernels are imported where they are used, so that a command which only reads files does not load Numba.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.backends.protocol import (
    CellCache,
    ClusterSelection,
    EventBatch,
    Labeller,
    Result,
    require_finite,
)
from dgcytof.backends.worker_plan import plan_cpu_workers
from dgcytof.conf.settings import count_usable_cores
from dgcytof.core.arrow_arrays import to_numpy
from dgcytof.core.cells import Array, Cells
from dgcytof.core.message_formatting import format_count
from dgcytof.core.samples import ReadInto

if TYPE_CHECKING:
    from dgcytof.core.model import Network, Novelty
    from dgcytof.kernels.cell import Rules
    from dgcytof.kernels.segments import Segment


class CpuBackend:
    """See `Backend`. `reason` says why no GPU is used."""

    name = "cpu"
    torch_device = "cpu"
    task_events = 2**18
    xp: Any = property(lambda self: np)
    plan_workers = staticmethod(plan_cpu_workers)

    def __init__(self, reason: str | None = None, thread_count: int = 1) -> None:
        self.reason = reason
        self.thread_count = thread_count

    @property
    def description(self) -> str:
        return f"CPU, {format_count(count_usable_cores(), 'core')}" + (
            f" ({self.reason})" if self.reason else ""
        )

    def preload_libraries(self, reads_parquet: bool, pool_size: int) -> None:
        """The CPU needs none."""

    def run_task(self, task: Callable[[], Result]) -> Result:
        return task()

    def get_batch_size(self, marker_count: int) -> int:
        """A batch stays under 32 MiB, above which glibc would map and fault in new pages for each."""
        return 2**17 if marker_count <= 48 else 2**16

    def upload(self, array: Array) -> np.ndarray:
        return array.get() if hasattr(array, "__cuda_array_interface__") else np.asarray(array)

    download = upload

    def read_array(self, read_into: ReadInto, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        read_into(0, array.reshape(-1).view(np.uint8).data)
        return array

    def read_parquet(self, path: Path, row_groups: Sequence[int], names: Sequence[str]) -> np.ndarray:
        import pyarrow.parquet as pq

        with pq.ParquetFile(path) as file, np.errstate(over="ignore"):
            row_count = sum(file.metadata.row_group(group).num_rows for group in row_groups)
            values = np.empty((row_count, len(names)), np.float32, order="F")
            for position, name in enumerate(names):  # One column at a time reuses Arrow's buffers.
                column = file.read_row_groups(list(row_groups), [name], use_threads=False)[name]
                if row_count:
                    chunks = [to_numpy(chunk, np.nan) for chunk in column.chunks]
                    np.concatenate(chunks, out=values[:, position], casting="unsafe")
        return values

    def load_batch(self, segments: Sequence[Segment], class_count: int = 1) -> EventBatch:
        from dgcytof.backends.cpu_labeller import CpuBatch

        return CpuBatch(segments)

    def create_labeller(self, network: Network, novelty: Novelty, rules: Rules) -> Labeller:
        from dgcytof.backends.cpu_labeller import CpuLabeller

        return CpuLabeller(network, novelty, rules)

    def create_cell_cache(self, directory: Path) -> CellCache:
        return _FileCache(directory)

    def run_preprocessing_kernel(self, name: str, event_count: int, *arguments: Any) -> None:
        from dgcytof.kernels import preprocessing_cpu

        getattr(preprocessing_cpu, name)(*arguments)

    def count_lanes(self, event_count: int) -> int:
        from dgcytof.kernels.preprocessing_cpu import LANE_COUNT

        return LANE_COUNT

    def compute_ranks(self, values: Array) -> tuple[np.ndarray, np.ndarray]:
        from dgcytof.kernels.ranks import allocate_padded_row, compute_ranks

        ranks, norms = np.empty(values.shape, np.float32), np.empty(len(values), np.float32)
        compute_ranks(_require_layout(values), allocate_padded_row(values.shape[1]), ranks, norms)
        return ranks, norms

    def sum_ranks(self, values: Array, population: Array, population_count: int) -> np.ndarray:
        from dgcytof.kernels.ranks import add_ranks

        sums = np.zeros((population_count, values.shape[1] + 1), np.int64)
        add_ranks(*self.compute_ranks(values), _require_layout(population, np.int16), sums)
        return sums

    def correlate(self, values: Array, mean_ranks: np.ndarray, homology: np.ndarray) -> tuple[Array, Array]:
        from dgcytof.kernels.ranks import correlate_cells

        outputs = np.empty(len(values), np.int16), np.empty(len(values), np.float32)
        targets = _require_layout(mean_ranks), _require_layout(homology), np.zeros(len(homology), np.float32)
        correlate_cells(*self.compute_ranks(values), *targets, *outputs)
        return outputs

    def find_nearest(self, points: Array, queries: Array) -> tuple[np.ndarray, np.ndarray]:
        indices, distances = self.find_neighbours(points, queries, 1)
        return indices[:, 0], distances[:, 0]

    def find_neighbours(self, points: Array, queries: Array, k: int) -> tuple[np.ndarray, np.ndarray]:
        from dgcytof.kernels.neighbours import find_nearest_neighbours

        if points.shape[1] != queries.shape[1]:
            raise ValueError(f"points has {points.shape[1]} dimensions, and queries {queries.shape[1]}.")
        points, queries = (require_finite(_require_layout(array)) for array in (points, queries))
        # A caller on another thread is one of several, which keep the cores busy between them.
        is_alone = threading.current_thread() is threading.main_thread()
        return find_nearest_neighbours(points, queries, k, self.thread_count if is_alone else 1)

    def embed_umap(
        self,
        points: Array,
        dimensions: int,
        neighbours: int,
        min_dist: float,
        seed: int,
        epochs: int | None = None,
    ) -> np.ndarray:
        from dgcytof.kernels.umap import embed_umap, get_default_epochs

        points = _require_layout(points)
        graph = self.find_neighbours(points, points, max(neighbours, 2))
        return embed_umap(
            points, *graph, dimensions, min_dist, seed, epochs or get_default_epochs(len(points))
        )

    def cluster_hdbscan(
        self, points: Array, min_cluster_size: int, min_samples: int, selection: ClusterSelection = "eom"
    ) -> np.ndarray:
        from dgcytof.kernels.hdbscan import cluster_hdbscan

        points = _require_layout(points)
        if len(points) < max(2 * min_cluster_size, min_samples):
            return np.full(len(points), -1, np.int32)
        core_distances = self.find_neighbours(points, points, min_samples)[1][:, -1]
        return cluster_hdbscan(points, core_distances, min_cluster_size, select_leaves=selection == "leaf")


class _FileCache:
    """See `CellCache`. Files keep memory flat, and reach the other worker processes."""

    max_fraction = 0.25

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def put(self, key: str, cells: Cells) -> None:
        # A worker that was given up for lost may still be writing, so only whole files get the final name.
        temporary = self._directory / f"{key}.{threading.get_native_id()}"
        with temporary.open("wb") as file:
            for column in cells.columns:
                np.save(file, column)
        temporary.replace(self._directory / key)

    def get(self, key: str) -> Cells | None:
        if not (self._directory / key).exists():
            return None
        with (self._directory / key).open("rb") as file:
            return Cells.from_columns([np.load(file) for _ in iter(lambda: file.peek(1), b"")])


def _require_layout(array: Array, dtype: Any = np.float32) -> np.ndarray:
    """Return the one array type that kernels are compiled for. A read-only one would recompile them."""
    return np.require(array, dtype, ["C", "A", "W", "E"])
