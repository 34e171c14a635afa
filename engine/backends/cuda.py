"""The CUDA back end: CuPy arrays and Numba kernels, with cuDF and cuML where they are installed."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from dgcytof.backends import rapids
from dgcytof.backends.check_cache import require_agreement_once
from dgcytof.backends.cpu import CpuBackend
from dgcytof.backends.cuda_cluster import plan_cuda_workers
from dgcytof.backends.cuda_labeller import CudaBatch, CudaLabeller
from dgcytof.backends.cuda_stream import (
    count_blocks,
    download_array,
    get_thread_stream,
    launch_kernel,
    read_to_device,
)
from dgcytof.backends.protocol import (
    CellCache,
    ClusterSelection,
    EventBatch,
    Labeller,
    Result,
    require_finite,
)
from dgcytof.core.cells import Array, Cells
from dgcytof.core.errors import DeviceError
from dgcytof.core.model import Network, Novelty
from dgcytof.core.samples import ReadInto
from dgcytof.kernels import gpu, gpu_runtime
from dgcytof.kernels.cell import Rules
from dgcytof.kernels.segments import Segment

logger = logging.getLogger(__name__)

MIN_BATCH_SIZE = 2**14
_RANK_SUM_COPIES = 64
_LIBRARIES = {"cudf": ("cuDF", "Parquet is read"), "cuml": ("cuML", "discovery runs")}
_library_lock = threading.RLock()


class CudaBackend:
    """See `Backend`. It uses the first visible GPU, and holds no device memory, so it can be pickled.

    `host` does the work that needs no GPU. cuML is used for at least `min_cuml_points` points. Unless
    `checked` is false, cuDF and cuML are each compared with the CPU before their first use.
    """

    name = "cuda"
    task_events = 2**21
    xp: Any = property(lambda self: cupy)
    plan_workers = staticmethod(plan_cuda_workers)
    download = staticmethod(download_array)

    def __init__(
        self, host: CpuBackend | None = None, min_cuml_points: int = 0, checked: bool = True
    ) -> None:
        self.host, self.min_cuml_points, self.checked = host or CpuBackend(), min_cuml_points, checked
        self.thread_count = self.host.thread_count
        self._max_batch_size = self.task_events

    @property
    def description(self) -> str:
        device = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
        return f"{device['name'].decode()}, {device['totalGlobalMem'] / 2**30:.0f} GiB"

    @property
    def torch_device(self) -> str:
        import torch  # Only training needs it, and it takes seconds to import.

        if not torch.cuda.is_available():
            raise DeviceError(
                f"device=cuda, but Torch {torch.__version__} cannot use the GPU. Install a CUDA build of "
                "Torch, or use device=cpu."
            )
        return "cuda"

    def load_library(self, name: str) -> Any:
        """Return the module cudf or cuml, or None if it cannot be imported."""
        with _library_lock:
            return _import_and_check(name) if self.checked else _import_library(name)

    def preload_libraries(self, reads_parquet: bool, pool_size: int) -> None:
        names = ["cudf"] * reads_parquet + ["cuml"] * (pool_size > self.min_cuml_points)

        def import_libraries() -> None:
            for name in names:
                with _library_lock:
                    _import_library(name)

        threading.Thread(target=import_libraries, name="dgcytof-preload").start()

    def run_task(self, task: Callable[[], Result]) -> Result:
        while True:
            batch_size = self._max_batch_size
            try:
                with get_thread_stream() as stream:
                    result = task()
                    stream.synchronize()
                return result
            except MemoryError:  # CuPy and RMM both raise it.
                if batch_size <= MIN_BATCH_SIZE:
                    raise DeviceError(
                        f"The GPU has too little free memory for {batch_size:,} cells. Stop other programs "
                        "that use it, choose another with CUDA_VISIBLE_DEVICES, or use device=cpu."
                    ) from None
            self._max_batch_size = min(self._max_batch_size, batch_size // 2)
            cupy.get_default_memory_pool().free_all_blocks()
            logger.info(
                "The GPU ran out of memory; continuing with batches of %s cells.", f"{batch_size // 2:,}"
            )

    def get_batch_size(self, marker_count: int) -> int:
        """Sixteen threads' batches, each in two copies, take about half of the memory that was free."""
        return min(
            self._max_batch_size, max(MIN_BATCH_SIZE, _get_free_bytes() // (256 * (marker_count + 16)))
        )

    def upload(self, array: Array) -> Array:
        return cupy.asarray(array)

    def read_array(self, read_into: ReadInto, shape: tuple[int, int], dtype: np.dtype) -> Array:
        raw = read_to_device(read_into, shape[0] * shape[1] * dtype.itemsize)
        if not dtype.isnative:
            launch_kernel(gpu.reverse_bytes, shape[0] * shape[1], raw.reshape(-1, dtype.itemsize))
        return raw.view(dtype.newbyteorder("=")).reshape(shape)

    def read_parquet(self, path: Path, row_groups: Sequence[int], names: Sequence[str]) -> Array:
        if row_groups and (cudf := self.load_library("cudf")) is not None:
            try:
                return rapids.read_parquet(cudf, path, row_groups, names)
            except MemoryError:
                raise
            except Exception as error:  # libcudf raises many types, also for valid files. PyArrow decides.
                logger.debug("cuDF cannot read %s (%s), so PyArrow reads it.", path, error)
        return self.upload(self.host.read_parquet(path, row_groups, names))

    def load_batch(self, segments: Sequence[Segment], class_count: int = 1) -> EventBatch:
        return CudaBatch(segments, class_count)

    def create_labeller(self, network: Network, novelty: Novelty, rules: Rules) -> Labeller:
        return CudaLabeller(network, novelty, rules)

    def create_cell_cache(self, directory: Path) -> CellCache:
        return _DeviceCache(_get_free_bytes() // 4)

    def run_preprocessing_kernel(self, name: str, event_count: int, *arguments: Any) -> None:
        from dgcytof.kernels import preprocessing_gpu

        launch_kernel(getattr(preprocessing_gpu, name), event_count, *arguments)

    def count_lanes(self, event_count: int) -> int:
        return count_blocks(event_count) * gpu_runtime.THREADS_PER_BLOCK

    def compute_ranks(self, values: Array) -> tuple[Array, Array]:
        ranks, norms = cupy.empty(values.shape[::-1], np.float32), cupy.empty(len(values), np.float32)
        launch_kernel(gpu.compute_ranks, len(values), _require_layout(values.T), ranks, norms)
        return ranks.T, norms

    def sum_ranks(self, values: Array, population: Array, population_count: int) -> Array:
        ranks, norms = self.compute_ranks(values)
        sums = cupy.zeros((_RANK_SUM_COPIES, population_count, values.shape[1] + 1), np.int64)
        launch_kernel(gpu.add_ranks, len(values), ranks.T, norms, _require_layout(population, np.int16), sums)
        return sums.sum(axis=0)

    def correlate(self, values: Array, mean_ranks: np.ndarray, homology: np.ndarray) -> tuple[Array, Array]:
        ranks, norms = self.compute_ranks(values)
        outputs = cupy.empty(len(values), np.int16), cupy.empty(len(values), np.float32)
        targets = (
            _require_layout(mean_ranks),
            _require_layout(homology),
            cupy.zeros(len(homology), np.float32),
        )
        launch_kernel(gpu.correlate_cells, len(values), ranks.T, norms, *targets, *outputs)
        return outputs

    def find_nearest(self, points: Array, queries: Array) -> tuple[Array, Array]:
        outputs = cupy.empty(len(queries), np.int64), cupy.empty(len(queries), np.float32)
        launch_kernel(
            gpu.find_nearest, len(queries), _require_layout(points), _require_layout(queries.T), *outputs
        )
        return outputs

    def find_neighbours(self, points: Array, queries: Array, k: int) -> tuple[Array, Array]:
        k = min(k, len(points))
        if k and len(queries) and (cuml := self._load_cuml(points)):
            outputs = rapids.find_neighbours(cuml, _require_points(points), _require_points(queries), k)
        else:
            outputs = self.host.find_neighbours(self.download(points), self.download(queries), k)
        return _copy_to_matching_device(outputs[0], queries), _copy_to_matching_device(outputs[1], queries)

    def embed_umap(
        self,
        points: Array,
        dimensions: int,
        neighbours: int,
        min_dist: float,
        seed: int,
        epochs: int | None = None,
    ) -> Array:
        options = dimensions, max(neighbours, 2), min_dist, seed, epochs
        if len(points) >= rapids.MIN_UMAP_POINTS and (cuml := self._load_cuml(points)):
            return _copy_to_matching_device(
                rapids.embed_umap(cuml, _require_points(points), *options), points
            )
        return _copy_to_matching_device(self.host.embed_umap(self.download(points), *options), points)

    def cluster_hdbscan(
        self, points: Array, min_cluster_size: int, min_samples: int, selection: ClusterSelection = "eom"
    ) -> Array:
        options = min_cluster_size, min_samples, selection
        is_supported = len(points) >= max(2 * min_cluster_size, min_samples)
        if is_supported and min_samples <= rapids.MAX_MIN_SAMPLES and (cuml := self._load_cuml(points)):
            on_device = _require_points(points)
            if not rapids.has_duplicates(on_device):
                return _copy_to_matching_device(rapids.cluster_hdbscan(cuml, on_device, *options), points)
            _log_once("HDBSCAN runs on the CPU where points are identical, since cuML's can abort on them.")
        return _copy_to_matching_device(self.host.cluster_hdbscan(self.download(points), *options), points)

    def _load_cuml(self, points: Array) -> Any:
        return self.load_library("cuml") if len(points) >= self.min_cuml_points else None


class _DeviceCache:
    """See `CellCache`. It keeps entries in device memory until they add up to `capacity` bytes."""

    max_fraction = 1.0

    def __init__(self, capacity: int) -> None:
        self._free_bytes = capacity
        self._entries: dict[str, Cells] = {}
        self.get = self._entries.get

    def put(self, key: str, cells: Cells) -> None:
        if (size := sum(column.nbytes for column in cells.columns)) <= self._free_bytes:
            self._free_bytes -= size
            self._entries[key] = cells


@cache
def _get_free_bytes() -> int:
    """Return the device memory that was free at the first call."""
    return cupy.cuda.Device().mem_info[0]


@cache
def _import_library(name: str) -> Any:
    try:
        return rapids.import_library(name)
    except Exception as error:  # Not only ImportError: on import they also test the GPU and its driver.
        title, work = _LIBRARIES[name]
        _log_once(f"{title} cannot be imported ({error}), so {work} on the CPU.")
        return None


@cache
def _import_and_check(name: str) -> Any:
    library = _import_library(name)
    if library is not None:
        require_agreement_once(CudaBackend(checked=False), _LIBRARIES[name][0])
    return library


@cache
def _log_once(message: str) -> None:
    logger.info("%s", message)


def _require_layout(array: Array, dtype: Any = np.float32) -> Array:
    return cupy.ascontiguousarray(cupy.asarray(array, dtype))


def _require_points(points: Array) -> Array:
    return require_finite(_require_layout(points))


def _copy_to_matching_device(array: Array, argument: Array) -> Array:
    return cupy.asarray(array) if isinstance(argument, cupy.ndarray) else download_array(array)
