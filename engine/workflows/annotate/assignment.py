"""The stages that revisit the candidates: calibration against the cohort, and assignment to clusters.

Their changes to a partition's labels are saved in the scratch directory, where the write stage applies them.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.core.cells import LABEL_BYTES, NONE, Cells, Labels, Status, unpack_labels
from dgcytof.core.model import RankSums
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.map_reduce import map_reduce
from dgcytof.execution.partitions import Partition
from dgcytof.execution.run_context import RunContext
from dgcytof.io.atomic_write import atomic_path
from dgcytof.stages.classification.calibration import (
    add_rank_sums,
    calibrate_cells,
    compute_homology,
    compute_rank_sums,
)
from dgcytof.stages.classification.classifier import calibrates_against_cohort
from dgcytof.stages.cohort_summary import CohortSampler, CohortSummary
from dgcytof.workflows.annotate.annotator import Annotator, is_candidate

if TYPE_CHECKING:
    from dgcytof.stages.discovery.clusters import Clusters

logger = logging.getLogger(__name__)


def calibrate_cohort(
    context: RunContext, annotator: Annotator, partitions: Sequence[Partition], accepted: RankSums
) -> dict[str, Any]:
    """Run the paper's rounds against the `accepted` cells until no cell moves. Return run.json's record.

    Only sums of ranks pass between workers. They are exact, so their order of arrival changes nothing.
    """
    sums, returned = accepted, []
    for round_index in range(annotator.model.settings["method"]["calibration"]["rounds"]):
        shared = annotator, (round_index, sums)
        moved = map_reduce(
            context, "calibrate", partitions, _calibrate_round, shared, add_rank_sums, None, on_device=True
        )
        if moved is None or not moved.counts.any():
            break
        returned.append(int(moved.counts.sum()))
        sums = add_rank_sums(sums, moved)
    else:
        logger.info("Calibration stopped at its limit of %d rounds.", len(returned))
    before, after = (
        [None if np.isnan(value) else value for value in compute_homology(item).tolist()]
        for item in (accepted, sums)
    )
    return {"returned": returned, "homology_before": before, "homology_after": after}


def reassign_candidates(
    context: RunContext,
    annotator: Annotator,
    partitions: Sequence[Partition],
    sampler: CohortSampler,
    summary: CohortSummary,
    clusters: Clusters | None = None,
) -> CohortSummary:
    """Return `summary` with the candidates counted and sampled anew, after any calibration and `clusters`."""
    total = sampler.copy_summary(summary, ~is_candidate(sampler.groups.statuses))
    shared, combine = (annotator, sampler, clusters), sampler.merge_summaries
    return map_reduce(
        context, sampler.stage, partitions, _reassign_task, shared, combine, total, on_device=True
    )


def load_final_labels(annotator: Annotator, partition: Partition) -> tuple[Labels, np.ndarray]:
    """Return a partition's labels after calibration and discovery, and each event's cluster or NONE."""
    labels, cluster = annotator.require_labels(partition), np.full(partition.event_count, NONE, np.int16)
    changes = CheckpointStore(annotator.scratch_directory).load(_get_changes_name(annotator, partition))
    if changes is not None:
        count = len(changes) // (4 + LABEL_BYTES + 2)
        rows = changes[: 4 * count].view(np.uint32) - partition.start
        for column, changed in zip(labels, unpack_labels(changes[4 * count : -2 * count]), strict=True):
            column[rows] = changed
        cluster[rows] = changes[-2 * count :].view(np.int16)
    return labels, cluster


def _calibrate_round(
    annotator: Annotator, state: tuple[int, RankSums], partitions: list[Partition]
) -> RankSums:
    """Return the rank sums of the cells that this round's sums return to a population."""
    (round_index, sums), backend = state, annotator.state.backend
    cells, xp = annotator.get_candidates(partitions), backend.xp
    correlation, population, rounds = moves = _load_moves(annotator, partitions, len(cells))
    # A task that lost its worker runs again, and must count the cells that it returned the first time.
    rows = np.flatnonzero((population == NONE) | (rounds == round_index))
    values = annotator.correct_values(cells, backend)[xp.asarray(rows)]
    outputs = calibrate_cells(backend, values, sums)
    population[rows], correlation[rows], rounds[rows] = *map(backend.download, outputs), round_index
    name = _get_moves_name(annotator, partitions)
    with atomic_path(annotator.scratch_directory / name) as temporary:
        temporary.write_bytes(b"".join(column.tobytes() for column in moves))
    return compute_rank_sums(backend, values, outputs[0], len(annotator.model.populations))


def _load_moves(annotator: Annotator, partitions: Sequence[Partition], count: int) -> list[np.ndarray]:
    """Return each candidate's correlation, the population that it was returned to, and its last round."""
    path = annotator.scratch_directory / _get_moves_name(annotator, partitions)
    if not path.exists():
        return [np.full(count, np.nan, np.float32), *np.full((2, count), NONE, np.int32)]
    correlation, population, rounds = np.fromfile(path, np.int32).reshape(3, count)
    return [correlation.view(np.float32), population, rounds]


def _reassign_task(
    annotator: Annotator, sampler: CohortSampler, clusters: Clusters | None, partitions: list[Partition]
) -> CohortSummary:
    backend, xp = annotator.state.backend, annotator.state.backend.xp
    cells = annotator.get_candidates(partitions)
    labels, cluster, is_changed = cells.labels, cells.cluster, xp.zeros(len(cells), bool)
    if calibrates_against_cohort(annotator.model):
        correlation, population, _ = map(backend.upload, _load_moves(annotator, partitions, len(cells)))
        is_changed = population != NONE
        labels = labels._replace(
            correlation=xp.where(is_changed, correlation, np.float32(np.nan)),
            population=population.astype(np.int16),
            status=xp.where(is_changed, np.uint8(Status.CALIBRATED), labels.status),
        )
    if clusters is not None:
        cluster = clusters.assign_cells(backend, annotator.correct_values(cells, backend), labels)
        labels, cluster = sampler.groups.apply_clusters(xp, labels, cluster)
        is_changed |= cluster != NONE
    cells = replace(cells, labels=labels, cluster=cluster)
    _save_changes(
        annotator, partitions, replace(cells, values=cells.values[:, :0]).take(xp.flatnonzero(is_changed))
    )
    seen = annotator.get_seen_sizes(sampler, sampler.create_summary().sizes)
    summary = sampler.summarise_cells(backend, cells, cells.values.__getitem__, seen)
    annotator.add_seen_sizes(sampler, summary.sizes)
    return summary


def _save_changes(annotator: Annotator, partitions: Sequence[Partition], changed: Cells) -> None:
    changed = Cells.from_columns([annotator.state.backend.download(column) for column in changed.columns])
    positions = changed.sample.astype(np.int64) << 32 | changed.row
    for partition in partitions:
        edges = np.searchsorted(
            positions, (partition.sample_index << 32) + np.array([partition.start, partition.stop])
        )
        if len(own := changed.take(slice(*edges))):
            name = _get_changes_name(annotator, partition)
            CheckpointStore(annotator.scratch_directory).save(name, [own.row, *own.labels, own.cluster])


def _get_changes_name(annotator: Annotator, partition: Partition) -> str:
    return f"{annotator.get_checkpoint_name(partition)}.changes"


def _get_moves_name(annotator: Annotator, partitions: Sequence[Partition]) -> str:
    return f"{annotator.get_checkpoint_name(partitions[0])}.moves"
