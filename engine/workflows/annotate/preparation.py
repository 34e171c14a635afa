"""Before labelling: each sample's cleaning rules and alignment, fitted on the host to some of its events."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends import Backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import Array
from dgcytof.core.message_formatting import format_list
from dgcytof.core.model import Model
from dgcytof.core.samples import Block, Sample
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.map_reduce import attribute_read_errors, map_items
from dgcytof.execution.run_context import RunContext
from dgcytof.io.run_signature import compute_digest
from dgcytof.kernels.segments import Segment
from dgcytof.stages.alignment.aligner import GATE_OFFSET_CELLS, SURVEY_CELLS, Aligner, Alignment, ReadValues
from dgcytof.stages.alignment.correction import Correction
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.clean import Cleaning, fit_cleaning
from dgcytof.stages.sampling import spread_runs

logger = logging.getLogger(__name__)

_MAX_SURVEY_COST = 60_000
_initialisation_lock = threading.Lock()


@dataclass(frozen=True)
class PreparedSample:
    """A sample that is ready to label. `key` is a digest of all that decides its labels on one device."""

    sample: Sample
    gain: float
    cleaning: Cleaning | None
    alignment: Alignment
    key: str

    @cached_property
    def columns(self) -> list[int]:
        """The channels to read: the model's markers, then any others that cleaning needs."""
        extra = self.cleaning.columns if self.cleaning else ()
        return [*self.sample.columns, *(column for column in extra if column not in self.sample.columns)]

    def read_segment(self, start: int, stop: int, backend: Backend, class_count: int) -> Segment:
        """Read events to the device, with all the options that they are labelled with."""
        with attribute_read_errors(self.sample):
            block = self.sample.source.read(start, stop, self.columns, backend)
        alignment, is_withheld = self.alignment, None
        if alignment.is_withheld or alignment.faults.unreliable_classes:
            is_withheld = (
                np.isin(np.arange(class_count), alignment.faults.unreliable_classes) | alignment.is_withheld
            )
        return Segment(
            Block(block.data, block.columns[: len(self.sample.columns)]),
            self.gain,
            alignment.correction.table if alignment.correction else None,
            None if alignment.gate_offsets is None else np.array(alignment.gate_offsets),
            self.locate_cleaning_rules(block.columns),
            is_withheld,
        )

    def locate_cleaning_rules(self, block_columns: np.ndarray) -> list[Any]:
        if self.cleaning is None:
            return []
        return self.cleaning.locate_rules(dict(zip(self.columns, block_columns.tolist(), strict=True)))

    def take_values(self, rows: np.ndarray, backend: Backend) -> Array:
        """Return the uncorrected arcsinh values of ascending `rows`, on the device."""
        with attribute_read_errors(self.sample):
            stored = self.sample.source.take(rows, self.sample.columns)
        return backend.load_batch([Segment(Block(stored, np.arange(stored.shape[1])), self.gain)]).transform()


class _AlignmentTask(NamedTuple):
    """The samples to pool for a batch's correction, or one sample with any correction of its batch."""

    sample_indices: tuple[int, ...]
    event_count: int
    correction: Correction | None = None
    has_batch: bool = False


_RunTasks = Callable[[Mapping[str, _AlignmentTask], Callable[..., Any]], dict[str, Any]]


class _Surveyor:
    """Sent once to each worker, which builds its own aligner on first use."""

    def __init__(self, samples: Sequence[Sample], model: Model, settings: Settings) -> None:
        self.samples, self.model, self.settings = samples, model, settings
        self._aligner: Aligner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_aligner": None}

    def get_aligner(self) -> Aligner:
        with _initialisation_lock:
            if self._aligner is None:
                self._aligner = Aligner(Classifier(CpuBackend(), self.model), self.settings)
        return self._aligner

    def create_task(self, *indices: int) -> _AlignmentTask:
        """Its `event_count` is a cost in labelled events. A source of blocks is decoded whole."""
        sources = [self.samples[index].source for index in indices]
        costs = (item.events if item.block_edges else min(item.events, _MAX_SURVEY_COST) for item in sources)
        return _AlignmentTask(indices, sum(costs))

    def prepare_sample(
        self, index: int, cleaning: Cleaning | None, alignment: Alignment, key: str
    ) -> PreparedSample:
        sample = self.samples[index]
        return PreparedSample(
            sample, 1 / self.model.cofactor if sample.scale == "counts" else 0, cleaning, alignment, key
        )

    def open_reader(self, index: int, cleaning: Cleaning | None, counts: Sequence[int]) -> ReadValues:
        """Return a reader of the cells among events from all through a sample. It takes one of `counts`.

        A source that decodes whole blocks is read once, for all the `counts` together.
        """
        prepared = self.prepare_sample(index, cleaning, Alignment(), "")
        sample, classifier = prepared.sample, self.get_aligner().classifier
        source, columns = sample.source, np.arange(len(prepared.columns))
        rules = prepared.locate_cleaning_rules(columns)

        def take_events(rows: np.ndarray) -> np.ndarray:
            with attribute_read_errors(sample):
                return source.take(rows, prepared.columns)

        if source.block_edges is not None:
            all_rows = np.unique(np.concatenate([spread_runs(source.events, count) for count in counts]))
            all_events = take_events(all_rows)

        def read_values(count: int) -> np.ndarray:
            rows = spread_runs(source.events, count)
            stored = (
                take_events(rows) if source.block_edges is None else all_events[all_rows.searchsorted(rows)]
            )
            block = Block(stored, columns[: len(sample.columns)])
            batch = classifier.load_batch([Segment(block, prepared.gain, cleaning_rules=rules)])
            return batch.transform(
                np.flatnonzero(classifier.label_on_host(batch).reason == 0) if rules else None
            )

        return read_values


def prepare_samples(
    context: RunContext,
    samples: Sequence[Sample],
    model: Model,
    sample_keys: Mapping[str, str],
    checkpoints: CheckpointStore,
    corrections: Mapping[str, Correction | None] | None = None,
) -> list[PreparedSample]:
    """`sample_keys` change with a sample's content, the model and the settings.

    `corrections`, by sample name, are used instead of fitting any.
    """
    surveyor = _Surveyor(samples, model, context.settings)
    keys = [sample_keys[sample.name] for sample in samples]
    cleanings: list[Cleaning | None] = [None] * len(samples)
    if context.settings.clean:
        tasks = {key: surveyor.create_task(index) for index, key in enumerate(keys)}
        cleanings = list(map_items(context, "clean", tasks, _fit_cleaning, [surveyor]).values())
    if pools := [
        item.name for item, found in zip(samples, cleanings, strict=True) if found and found.is_barcoded
    ]:
        logger.warning(
            "%s: still barcoded: the events carry several barcodes, so several samples are counted as one. "
            "Debarcode first, with dgcytof preprocess --key.",
            format_list(pools),
        )

    def run_tasks(tasks: Mapping[str, _AlignmentTask], function: Callable[..., Any]) -> dict[str, Any]:
        return map_items(context, "align", tasks, function, (surveyor, cleanings), checkpoints)

    if corrections is None:
        records = _align_by_batch(surveyor, keys, run_tasks)
    else:
        records = _align_with_corrections(surveyor, keys, run_tasks, corrections)
    return [
        surveyor.prepare_sample(index, cleaning, Alignment.from_json(record), compute_digest(key, record))
        for index, (cleaning, record, key) in enumerate(zip(cleanings, records, keys, strict=True))
    ]


def _align_with_corrections(
    surveyor: _Surveyor,
    keys: Sequence[str],
    run_tasks: _RunTasks,
    corrections: Mapping[str, Correction | None],
) -> list[dict[str, Any]]:
    """Return each sample's `Alignment` as JSON data, under its entry of `corrections`."""
    tasks = {}
    for index, (sample, key) in enumerate(zip(surveyor.samples, keys, strict=True)):
        correction = corrections.get(sample.name)
        task = surveyor.create_task(index)._replace(correction=correction, has_batch=True)
        tasks[compute_digest(key, correction and correction.to_json())] = task
    return list(run_tasks(tasks, _align_sample).values())


def _align_by_batch(surveyor: _Surveyor, keys: Sequence[str], run_tasks: _RunTasks) -> list[dict[str, Any]]:
    """Return each sample's `Alignment` as JSON data. The samples of a batch share one correction."""
    members: dict[str | None, list[int]] = defaultdict(list)
    for index, sample in enumerate(surveyor.samples):
        members[sample.batch].append(index)
    batches = [indices for batch, indices in members.items() if batch is not None and len(indices) > 1]
    anchors = {
        index for index, sample in enumerate(surveyor.samples) if sample.anchor and sample.source.events
    }

    def align_samples(excluded: set[int]) -> list[dict[str, Any]]:
        """The `excluded` samples take their batch's correction, but it is fitted without them."""
        batch_tasks, tasks = {}, [(key, surveyor.create_task(index)) for index, key in enumerate(keys)]
        for indices in batches:
            usable = set(indices) - excluded or set(indices)
            pooled = sorted(usable & anchors or usable)
            batch_key = compute_digest("batch", [keys[index] for index in pooled])
            batch_tasks[batch_key] = surveyor.create_task(*pooled)
        for indices, (batch_key, curve) in zip(
            batches, run_tasks(batch_tasks, _fit_batch).items(), strict=True
        ):
            correction = curve and Correction.from_json(curve)
            for index in indices:
                task = surveyor.create_task(index)._replace(correction=correction, has_batch=True)
                tasks[index] = compute_digest(batch_key, keys[index]), task
        return list(run_tasks(dict(tasks), _align_sample).values())

    records = align_samples(set())
    # A dead or swapped marker in one sample would bias the correction of its whole batch.
    broken = {index for index in chain(*batches) if Alignment.from_json(records[index]).faults.markers}
    return align_samples(broken) if broken else records


def _fit_cleaning(surveyor: _Surveyor, task: _AlignmentTask) -> Cleaning | None:
    sample = surveyor.samples[task.sample_indices[0]]
    with attribute_read_errors(sample):
        return fit_cleaning(sample.source, sample.scale, surveyor.model.cofactor)


def _fit_batch(surveyor: _Surveyor, cleanings: Sequence[Cleaning | None], task: _AlignmentTask) -> Any:
    if len(task.sample_indices) == 1:  # An anchor gets the same correction as it would in no batch.
        return _align_sample(surveyor, cleanings, task)["correction"]
    count = -(-surveyor.settings.alignment.cells // len(task.sample_indices))
    values = [surveyor.open_reader(index, cleanings[index], [count])(count) for index in task.sample_indices]
    correction = surveyor.get_aligner().fit_batch(np.concatenate(values))
    return correction and correction.to_json()


def _align_sample(surveyor: _Surveyor, cleanings: Sequence[Cleaning | None], task: _AlignmentTask) -> Any:
    (index,) = task.sample_indices
    counts = SURVEY_CELLS, GATE_OFFSET_CELLS, surveyor.settings.alignment.cells
    read_values = surveyor.open_reader(index, cleanings[index], counts)
    return surveyor.get_aligner().align_sample(read_values, task.correction, task.has_batch).to_json()
