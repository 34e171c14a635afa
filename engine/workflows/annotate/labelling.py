"""The label stage: read each chunk once, label it on the device, and keep only what later stages need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

from dgcytof.core.cells import Array, Cells, Labels, concatenate_cells, unpack_labels
from dgcytof.execution.partitions import Partition
from dgcytof.stages.classification.calibration import compute_rank_sums
from dgcytof.stages.classification.classifier import calibrates_against_cohort
from dgcytof.stages.cohort_summary import CohortSampler, CohortSummary
from dgcytof.workflows.annotate.annotator import Annotator, is_candidate

LabelledChunk = tuple[Cells, Callable[[Array], Array]]
"""Device cells without values, and a function that gives the values of some of their rows, as measured."""


def label_partitions(
    annotator: Annotator, sampler: CohortSampler, partitions: list[Partition]
) -> CohortSummary:
    """Label `partitions` or load their checkpoints, summarise them, and cache the candidates' values."""
    backend, model = annotator.state.backend, annotator.model
    summary, sums_ranks = sampler.create_summary(), calibrates_against_cohort(model)
    stored = [annotator.load_labels(partition) for partition in partitions]
    candidates: list[Cells] | None = None
    if (sums_ranks or sampler.pool_size) and all(labels is None for labels in stored):
        candidates = []
    is_cheap_to_reread = all(
        annotator.samples[index].sample.source.block_edges is None for index, _, _ in partitions
    )
    for cells, get_values in _iter_labelled_chunks(annotator, partitions, stored):
        seen = annotator.get_seen_sizes(sampler, summary.sizes)
        chunk_summary = sampler.summarise_cells(backend, cells, get_values, seen)
        if sums_ranks:
            values = annotator.correct_values(
                replace(cells, values=get_values(backend.xp.arange(len(cells)))), backend
            )
            chunk_summary.rank_sums = compute_rank_sums(
                backend, values, cells.labels.population, len(model.populations)
            )
        sampler.merge_summaries(summary, chunk_summary)
        if candidates is not None:
            rows = backend.xp.flatnonzero(is_candidate(cells.labels.status))
            if is_cheap_to_reread and len(rows) > annotator.state.cache.max_fraction * len(cells):
                candidates = None
            else:
                candidates.append(replace(cells.take(rows), values=get_values(rows)))
    if candidates:
        annotator.state.cache.put(annotator.get_checkpoint_name(partitions[0]), concatenate_cells(candidates))
    annotator.add_seen_sizes(sampler, summary.sizes)
    return summary


def _iter_labelled_chunks(
    annotator: Annotator, partitions: Sequence[Partition], stored: Sequence[Labels | None]
) -> Iterator[LabelledChunk]:
    for is_new, group in groupby(zip(partitions, stored, strict=True), lambda pair: pair[1] is None):
        own_partitions, labels = zip(*group, strict=True)
        if is_new:
            yield from _label_chunks(annotator, own_partitions)
        else:
            cells = annotator.upload_cells(own_partitions, labels)
            yield cells, partial(_read_rows, annotator, cells)


def _read_rows(annotator: Annotator, cells: Cells, rows: Array) -> Array:
    return annotator.read_values(cells.take(rows))


def _label_chunks(annotator: Annotator, partitions: Sequence[Partition]) -> Iterator[LabelledChunk]:
    """Each event goes to the device once. Its labels come back, and are saved with its whole partition."""
    backend, classifier = annotator.state.backend, annotator.state.classifier
    class_count, unsaved = len(annotator.model.populations) + 1, iter(partitions)
    partition, saved_pieces = next(unsaved), []
    for pieces in annotator.iter_chunks(partitions):
        segments = [
            annotator.samples[index].read_segment(start, stop, backend, class_count)
            for index, start, stop in pieces
        ]
        batch = classifier.load_batch(segments)
        buffer = classifier.label_batch(batch)
        on_host, offset = unpack_labels(backend.download(buffer)), 0
        for piece in pieces:
            saved_pieces.append(on_host.take(slice(offset, offset := offset + piece.event_count)))
            if piece.stop == partition.stop:
                columns = zip(*saved_pieces, strict=True)
                annotator.checkpoints.save(
                    annotator.get_checkpoint_name(partition), chain.from_iterable(columns)
                )
                partition, saved_pieces = next(unsaved, partition), []
        yield annotator.create_cells(pieces, unpack_labels(buffer)), partial(batch.transform, corrected=False)
        del segments, batch  # The allocator can then reuse their memory for the next chunk.
