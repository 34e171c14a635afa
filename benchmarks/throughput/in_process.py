"""Single stages, called directly on one thread."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.common.timing import measure_min_seconds
from benchmarks.throughput.installation import Installation
from dgcytof.backends import Backend, select_backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE, unpack_labels
from dgcytof.core.samples import ReadInto, Sample
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.partitions import split_sample_rows
from dgcytof.io.cells_file import CellColumns, write_parquet
from dgcytof.io.cohort import open_samples
from dgcytof.kernels.segments import Segment
from dgcytof.simulate import simulate_reference
from dgcytof.stages.classification.calibration import calibrate_cells, compute_rank_sums
from dgcytof.stages.classification.classifier import Classifier

_STAGING_BYTES = 4 << 20  # As in backends/cuda_stream.py, which cannot be imported without CuPy.
_CLUSTER_NOVELTY = 0.97


class _StagingReader(CpuBackend):
    """Reads as the CUDA back end does, through two reused buffers, but copies nothing to a device."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers = cycle(np.ones((2, _STAGING_BYTES), np.uint8))

    def read_array(self, read_into: ReadInto, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        byte_count = shape[0] * shape[1] * dtype.itemsize
        for offset in range(0, byte_count, _STAGING_BYTES):
            read_into(offset, next(self._buffers)[: byte_count - offset].data)
        return np.empty((0, shape[1]), dtype)


def measure_on_device(installation: Installation) -> Iterator[Row]:
    """`label_batch` on events that are already on the device, until its stream is idle."""
    for device in dict.fromkeys(installation.config.devices[:2]):
        backend = select_backend(device)
        classifier, samples = _open_cohort(installation, backend)
        batch_size = backend.get_batch_size(len(classifier.model.markers))
        for max_size in (batch_size, 4 * batch_size) if backend.name == "cuda" else (batch_size,):
            size = min(max_size // len(samples), samples[0].source.events)
            batch = classifier.load_batch([_read_segment(classifier, item, 0, size) for item in samples])
            label = partial(backend.run_task, partial(classifier.label_batch, batch))
            seconds = measure_min_seconds({"label": label}, 10, time.perf_counter)["label"]
            name = backend.description if backend.name == "cuda" else "one CPU core"
            cell_count = size * len(samples)
            yield {
                "Device": name,
                "Cells in a batch": cell_count,
                "Million cells/s": cell_count / seconds / 1e6,
            }


def measure_host(installation: Installation) -> Iterator[Row]:
    """What one core does for each cell of a GPU run. The labels are real, but computed beforehand."""
    classifier, samples = _open_cohort(installation, select_backend("cpu"))
    reader, columns = _StagingReader(), CellColumns(classifier.model.populations, ["subset_1"])
    partitions = {sample.name: split_sample_rows(0, sample) for sample in samples}
    labels = {
        (sample.name, start): classifier.label_on_host(
            classifier.load_batch([_read_segment(classifier, sample, start, stop)])
        )
        for sample in samples
        for _, start, stop in partitions[sample.name]
    }
    clustered_rows = {key: np.flatnonzero(value.novelty > _CLUSTER_NOVELTY) for key, value in labels.items()}

    def read_events(store: CheckpointStore) -> None:
        for sample in samples:
            for _, start, stop in partitions[sample.name]:
                sample.source.read(start, stop, sample.columns, reader)

    def save_checkpoints(store: CheckpointStore) -> None:
        for (name, start), value in labels.items():
            store.save(f"{name}-{start}", value)

    def encode_partition(store: CheckpointStore, name: str, start: int) -> Row:
        stored = unpack_labels(store.load(f"{name}-{start}"))
        cluster = np.full(len(stored.status), NONE, np.int16)
        cluster[clustered_rows[name, start]] = 0
        return columns.encode_events(stored, cluster)

    def write_results(store: CheckpointStore) -> None:
        for name, items in partitions.items():
            pieces = (encode_partition(store, name, item.start) for item in items)
            write_parquet(store.directory / f"{name}.parquet", pieces)

    steps = {
        "read FCS into a reused buffer": read_events,
        "save the label checkpoints": save_checkpoints,
        "load them and write Parquet": write_results,
    }
    repeats = []
    for _ in range(installation.config.pairs):
        with TemporaryDirectory(dir=installation.workspace.directory) as directory:
            store = CheckpointStore(Path(directory))
            repeats.append(
                measure_min_seconds({name: partial(step, store) for name, step in steps.items()}, 1)
            )
    table = np.array([[*seconds.values(), sum(seconds.values())] for seconds in repeats])
    cell_count = sum(sample.source.events for sample in samples)
    for name, seconds in zip([*steps, "all (target: 15)"], np.median(table, axis=0).tolist(), strict=True):
        yield {"Step": name, "Million cells per CPU second": cell_count / seconds / 1e6}


def _open_cohort(installation: Installation, backend: Backend) -> tuple[Classifier, list[Sample]]:
    workspace, model = installation.workspace, dgcytof.load_model(installation.get_model(device="cpu"))
    cohort = workspace.get_cohort(installation.config.distinct_files)
    return Classifier(backend, model), open_samples([cohort], model, Settings(), workspace.directory)


def _read_segment(classifier: Classifier, sample: Sample, start: int, stop: int) -> Segment:
    block = sample.source.read(start, stop, sample.columns, classifier.backend)
    return Segment(block, gain=1 / classifier.model.cofactor)


def calibrate_pairwise(accepted: np.ndarray, population: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    """One round as the paper states it, from the Spearman correlation of every pair of cells."""
    from scipy.stats import rankdata

    matrix = np.corrcoef(rankdata(np.vstack([accepted, rejected]), axis=1))
    best, assigned = np.full(len(rejected), -np.inf), np.full(len(rejected), NONE)
    for code in np.flatnonzero(np.bincount(population) > 1):
        members = np.flatnonzero(population == code)
        pair_count = len(members) * (len(members) - 1)
        homology = (matrix[np.ix_(members, members)].sum() - len(members)) / pair_count
        correlation = matrix[len(accepted) :, members].mean(axis=1)
        is_better = (correlation > homology) & (correlation > best)
        best[is_better], assigned[is_better] = correlation[is_better], code
    return assigned


def measure_calibration(installation: Installation) -> Iterator[Row]:
    """One round with 5% of the cells rejected: linear, and pairwise where its matrix fits in memory."""
    config = installation.config
    for cell_count in [*config.pairwise_cells, installation.workspace.file_size]:
        yield _time_calibration(
            config.device, cell_count, config.markers, cell_count in config.pairwise_cells
        )


def _time_calibration(device: str, cell_count: int, marker_count: int, with_pairwise: bool) -> Row:
    backend, gated = select_backend(device), simulate_reference(cell_count, marker_count)
    rejected, accepted = np.split(gated.values, [cell_count // 20])
    population = gated.label[cell_count // 20 :]

    def calibrate_linear() -> np.ndarray:
        sums = compute_rank_sums(backend, accepted, population, len(gated.populations))
        return backend.download(calibrate_cells(backend, rejected, sums)[0])

    methods = {"Linear, ms": calibrate_linear}
    row: Row = {"Cells": cell_count}
    if with_pairwise:
        methods["Pairwise, ms"] = partial(calibrate_pairwise, accepted, population, rejected)
        row["Pairwise matrix, GB"] = 8 * cell_count**2 / 1e9
        row["Same result, %"] = 100 * np.mean(methods["Pairwise, ms"]() == calibrate_linear())
    seconds = measure_min_seconds(methods, 3, time.perf_counter)
    return row | {name: 1000 * value for name, value in seconds.items()}
