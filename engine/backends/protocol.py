"""The operations that stages may request of a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import numpy as np

from dgcytof.core.cells import Array, Cells
from dgcytof.core.samples import BlockReader

if TYPE_CHECKING:
    from dgcytof.backends.worker_plan import WorkerPlan, Workload
    from dgcytof.conf.settings import Settings
    from dgcytof.core.model import Network, Novelty
    from dgcytof.kernels.cell import Rules
    from dgcytof.kernels.segments import Segment

Result = TypeVar("Result")
ClusterSelection = Literal["eom", "leaf"]


def require_finite(points: Array) -> Array:
    """Distances between points must be numbers, and their squares must fit in float32."""
    if points.size and not abs(points).max() < 1e17:
        raise ValueError("points must be finite, and below 1e17.")
    return points


class EventBatch(Protocol):
    """Segments of one or more files on a device. Their cells are numbered consecutively."""

    def transform(self, cells: Array | None = None, corrected: bool = True) -> Array:
        """Return the arcsinh values (float32, on the device) of ascending `cells`, by default of all."""


class Labeller(Protocol):
    """A model laid out for one device. Threads may share it."""

    def label(self, batch: Any, with_scores: bool = False) -> tuple[Array, Array]:
        """Return a buffer for `unpack_labels` and, if requested, each cell's logits and then its distance."""


class CellCache(Protocol):
    """Keeps cells that a later stage needs, near the device. It may drop any entry."""

    max_fraction: float
    """Beyond this fraction of a file's events, reading them again is cheaper than keeping them."""

    def put(self, key: str, cells: Cells) -> None: ...

    def get(self, key: str) -> Cells | None: ...


class Backend(BlockReader, Protocol):
    """A device. Threads may share one, and it can be sent to a worker.

    Methods accept host or device arrays and return device arrays. The exceptions are `find_neighbours`,
    `embed_umap` and `cluster_hdbscan`, which return arrays on the side of their last array argument.
    """

    name: str
    thread_count: int
    """How many threads a stage in the submitting process may use."""
    task_events: int
    """The number of events that makes one task worth its overhead."""

    @property
    def description(self) -> str:
        """The device in a few words, for the log."""

    @property
    def torch_device(self) -> str: ...

    def plan_workers(self, settings: Settings, workload: Workload) -> WorkerPlan:
        """Decide how many local workers and threads `workload` gets, and whether they need a cluster."""

    def preload_libraries(self, reads_parquet: bool, pool_size: int) -> None:
        """Start importing, in the background, the libraries that reading and discovery will need."""

    def run_task(self, task: Callable[[], Result]) -> Result:
        """Run a repeatable `task` on this thread's stream, again with smaller batches if memory runs out."""

    def get_batch_size(self, marker_count: int) -> int:
        """Return the number of events to label in one call."""

    def download(self, array: Array) -> np.ndarray: ...

    def load_batch(self, segments: Sequence[Segment], class_count: int = 1) -> EventBatch:
        """`class_count` must be that of any labeller that is given the batch."""

    def create_labeller(self, network: Network, novelty: Novelty, rules: Rules) -> Labeller: ...

    def create_cell_cache(self, directory: Path) -> CellCache:
        """`directory` is scratch space that all workers see."""

    def run_preprocessing_kernel(self, name: str, event_count: int, *arguments: Any) -> None:
        """Run this device's version of kernel `name` in kernels/preprocessing_cpu.py, on device arrays."""

    def count_lanes(self, event_count: int) -> int:
        """Return how many events a preprocessing kernel holds in its scratch buffers at once."""

    def compute_ranks(self, values: Array) -> tuple[Array, Array]:
        """Return each cell's marker ranks, ties averaged, as `2 * rank - (markers + 1)`, and their norm."""

    def sum_ranks(self, values: Array, population: Array, population_count: int) -> Array:
        """Per population, sum the unit rank vectors as int64 multiples of 1 / RANK_SCALE, then count them."""

    def correlate(self, values: Array, mean_ranks: np.ndarray, homology: np.ndarray) -> tuple[Array, Array]:
        """Among populations whose homology a cell beats, return the best or NONE, and that correlation."""

    def find_nearest(self, points: Array, queries: Array) -> tuple[Array, Array]:
        """Return the index and distance of each query's nearest point. It needs no RAPIDS library."""

    def find_neighbours(self, points: Array, queries: Array, k: int) -> tuple[Array, Array]:
        """Return the index and distance of each query's nearest `k` points (or all), nearest first."""

    def embed_umap(
        self,
        points: Array,
        dimensions: int,
        neighbours: int,
        min_dist: float,
        seed: int,
        epochs: int | None = None,
    ) -> Array:
        """Return float32 coordinates (points x dimensions). `neighbours` counts the point itself."""

    def cluster_hdbscan(
        self, points: Array, min_cluster_size: int, min_samples: int, selection: ClusterSelection = "eom"
    ) -> Array:
        """Return int32 labels, with -1 for noise. Each parameter has scikit-learn's meaning."""
