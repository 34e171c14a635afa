"""What annotate's tasks share: the prepared samples, the model on its device, and stored labels."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends import Backend, select_backend
from dgcytof.backends.protocol import CellCache
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import (
    LABEL_BYTES,
    NONE,
    Array,
    Cells,
    Labels,
    Status,
    allocate_labels,
    concatenate_labels,
    unpack_labels,
)
from dgcytof.core.errors import OutputError
from dgcytof.core.model import Model
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.partitions import Partition, iter_chunks
from dgcytof.stages.classification.classifier import Classifier, make_segment
from dgcytof.stages.cohort_summary import CohortSampler, Strata
from dgcytof.stages.sampling import compute_cell_keys, compute_sample_seed
from dgcytof.workflows.annotate.preparation import PreparedSample

_initialisation_lock = threading.Lock()


class WorkerState(NamedTuple):
    """`seen` counts, by stage, the cells of the tasks that this process has finished."""

    backend: Backend
    classifier: Classifier
    cache: CellCache
    sample_seeds: Array
    seen: dict[str, Strata]


@dataclass
class Annotator:
    """Sent once to each worker, which sets up its own `state` on first use.

    `checkpoints` outlast the run and `scratch_directory` does not. Every worker must see both.
    """

    samples: Sequence[PreparedSample]
    model: Model
    settings: Settings
    device_name: str
    checkpoints: CheckpointStore
    scratch_directory: Path
    _state: WorkerState | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": None}

    @property
    def state(self) -> WorkerState:
        with _initialisation_lock:
            if self._state is None:
                backend = select_backend(self.device_name, thread_count=self.settings.workers)
                seeds = [compute_sample_seed(self.settings.seed, item.sample.name) for item in self.samples]
                on_device = backend.upload(np.array(seeds, np.uint32))
                cache = backend.create_cell_cache(self.scratch_directory)
                self._state = WorkerState(backend, Classifier(backend, self.model), cache, on_device, {})
        return self._state

    def iter_chunks(self, partitions: Sequence[Partition]) -> Iterator[list[Partition]]:
        batch_size = self.state.backend.get_batch_size(len(self.model.markers))
        return iter_chunks(partitions, min(self.settings.chunk_size or batch_size, batch_size))

    def get_checkpoint_name(self, partition: Partition) -> str:
        sample_index, start, stop = partition
        return f"{self.samples[sample_index].key}-{self.device_name}-{LABEL_BYTES}-{start}-{stop}"

    def load_labels(self, partition: Partition) -> Labels | None:
        """Return a partition's labels before discovery, on the host, if its checkpoint is intact."""
        buffer = self.checkpoints.load(self.get_checkpoint_name(partition))
        return None if buffer is None else unpack_labels(buffer)

    def require_labels(self, partition: Partition) -> Labels:
        if not partition.event_count:
            return allocate_labels(0)
        if (labels := self.load_labels(partition)) is None:
            name, path = self.samples[partition.sample_index].sample.name, self.checkpoints.directory
            raise OutputError(
                f"{path}: the label checkpoint of sample {name}, rows {partition.start}:{partition.stop}, is "
                "missing or corrupt. Mount --out at the same path on every worker, then rerun the command."
            )
        return labels

    def create_cells(self, pieces: Sequence[Partition], labels: Labels) -> Cells:
        """Return the cells of consecutive `pieces` with their device `labels`, but no values."""
        xp, cell_count = self.state.backend.xp, len(labels.status)
        rows = xp.arange(cell_count, dtype=np.uint32)
        if len(pieces) == 1:
            samples = xp.full(cell_count, pieces[0].sample_index, np.int32)
            rows += np.uint32(pieces[0].start)
            seeds = self.state.sample_seeds[pieces[0].sample_index]
        else:
            indices, starts, stops = np.array(pieces).T
            edges = np.cumsum(stops - starts)
            is_first = xp.zeros(cell_count, np.int32)
            is_first[xp.asarray(edges[:-1])] = 1
            piece_of_cell = xp.cumsum(is_first)
            samples = xp.asarray(indices.astype(np.int32)).take(piece_of_cell)
            rows += xp.asarray((stops - edges).astype(np.uint32)).take(piece_of_cell)
            seeds = self.state.sample_seeds.take(samples)
        no_values, no_cluster = xp.empty((cell_count, 0), np.float32), xp.full(cell_count, NONE, np.int16)
        return Cells(samples, rows, compute_cell_keys(seeds, rows), no_values, no_cluster, labels)

    def upload_cells(self, partitions: Sequence[Partition], labels: Sequence[Labels]) -> Cells:
        """Like `create_cells`, from each partition's labels on the host."""
        joined = Labels._make(map(self.state.backend.upload, concatenate_labels(labels)))
        return self.create_cells(partitions, joined)

    def read_values(self, cells: Cells) -> Array:
        """Read the values of ordered device `cells` from their files."""
        backend = self.state.backend
        samples, rows = backend.download(cells.sample), backend.download(cells.row).astype(np.int64)
        parts = [
            self.samples[index].take_values(rows[span], backend) for index, span in _split_by_sample(samples)
        ]
        return backend.xp.concatenate(parts or [backend.xp.empty((0, len(self.model.markers)), np.float32)])

    def get_candidates(self, partitions: Sequence[Partition]) -> Cells:
        """Return a task's device cells that calibration or discovery may change, with their values."""
        cells = self.state.cache.get(self.get_checkpoint_name(partitions[0]))
        if cells is None:
            cells = self.upload_cells(
                partitions, [self.require_labels(partition) for partition in partitions]
            )
            cells = cells.take(self.state.backend.xp.flatnonzero(is_candidate(cells.labels.status)))
            cells = replace(cells, values=self.read_values(cells))
        return cells

    def correct_values(self, cells: Cells, backend: Backend) -> Array:
        """Return the values of `cells` as they were labelled. Those of one sample must be consecutive."""
        spans = _split_by_sample(backend.download(cells.sample)) if self.has_corrections else []
        corrections = [self.samples[index].alignment.correction for index, _ in spans]
        if not any(corrections):
            return cells.values
        segments = [
            make_segment(cells.values[span], curves=correction.table if correction else None)
            for (_, span), correction in zip(spans, corrections, strict=True)
        ]
        return backend.load_batch(segments).transform()

    def get_seen_sizes(self, sampler: CohortSampler, task_sizes: Strata) -> Strata:
        """Return the counts of this process's finished tasks with `sampler`, plus `task_sizes`."""
        return Strata(*map(np.add, task_sizes, self.state.seen.get(sampler.stage, (0, 0))))

    def add_seen_sizes(self, sampler: CohortSampler, task_sizes: Strata) -> None:
        """A lost update only makes later tasks keep more cells than they need."""
        self.state.seen[sampler.stage] = self.get_seen_sizes(sampler, task_sizes)

    @cached_property
    def has_corrections(self) -> bool:
        return any(sample.alignment.correction for sample in self.samples)


def is_candidate(status: Array) -> Array:
    """Return whether calibration or discovery may change a cell of each `status`."""
    return (status > Status.KNOWN.value) & (status < Status.WITHHELD.value)


def _split_by_sample(samples: np.ndarray) -> list[tuple[int, slice]]:
    edges = np.flatnonzero(np.diff(samples, prepend=NONE, append=NONE)).tolist()
    return [(int(samples[start]), slice(start, stop)) for start, stop in pairwise(edges)]
