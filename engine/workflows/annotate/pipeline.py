"""The stages of annotate, in order: from opened samples to a complete set of results in a directory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from dgcytof.core.samples import Sample
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.map_reduce import map_reduce
from dgcytof.execution.partitions import split_rows
from dgcytof.execution.run_context import RunContext
from dgcytof.stages.cell_groups import CellGroups
from dgcytof.stages.cohort_summary import CohortSampler, compute_pool_offsets
from dgcytof.workflows.annotate.annotator import Annotator
from dgcytof.workflows.annotate.assignment import calibrate_cohort, reassign_candidates
from dgcytof.workflows.annotate.discovery import discover_cohort_clusters
from dgcytof.workflows.annotate.labelling import label_partitions
from dgcytof.workflows.annotate.outputs import describe_results, write_cells, write_tables
from dgcytof.workflows.annotate.preparation import prepare_samples
from dgcytof.workflows.annotate.run_state import RunState
from dgcytof.workflows.annotate.tables import ResultTables


class StagedResults(NamedTuple):
    """`facts` are what run.json says of the results in `directory`."""

    directory: Path
    tables: ResultTables
    facts: dict[str, Any]
    checkpoint_names: list[str]


def annotate_cohort(
    context: RunContext, run: RunState, samples: Sequence[Sample], failures: Mapping[str, str]
) -> StagedResults:
    """`samples` are those of `run` that are not in `failures`. An unreadable one raises SampleReadError."""
    model, settings, checkpoints = run.model, run.settings, CheckpointStore(run.output.checkpoint_directory)
    partitions = [partition for partition in split_rows(samples) if partition.event_count]

    with threadpool_limits(1):  # As on worker processes: the number of threads can change a sum's last bit.
        prepared = prepare_samples(
            context, samples, model, run.compute_sample_keys(), checkpoints, run.corrections
        )
    scratch_directory = run.output.create_scratch_directory()
    annotator = Annotator(prepared, model, settings, context.device.name, checkpoints, scratch_directory)
    sampler = _create_sampler(annotator)
    context.backend.preload_libraries(any(item.source.block_edges for item in samples), sampler.pool_size)

    shared, combine = (annotator, sampler), sampler.merge_summaries
    summary = map_reduce(
        context, "label", partitions, label_partitions, shared, combine, sampler.create_summary(), True
    )
    calibration = None
    if summary.rank_sums is not None:
        calibration = calibrate_cohort(context, annotator, partitions, summary.rank_sums)
        summary = reassign_candidates(
            context, annotator, partitions, replace(sampler, stage="calibrate"), summary
        )
    if sampler.pool_size and (clusters := discover_cohort_clusters(context, annotator, sampler, summary)):
        groups = CellGroups(model.populations, clusters.names, clusters.kinds, model.parent_gates)
        sampler = replace(sampler, stage="assign", groups=groups, pool_size=0)
        summary = reassign_candidates(context, annotator, partitions, sampler, summary, clusters)

    directory = scratch_directory / "results"
    tables = write_tables(context, run, annotator, sampler, summary, failures, directory)
    sample_facts = write_cells(context, run, annotator, tables, calibration is not None, directory)
    facts = describe_results(run, tables, sample_facts, failures) | {"calibration": calibration}
    return StagedResults(directory, tables, facts, list(map(annotator.get_checkpoint_name, partitions)))


def _create_sampler(annotator: Annotator) -> CohortSampler:
    model, discovery, samples = annotator.model, annotator.settings.discovery, annotator.samples
    offsets = compute_pool_offsets(
        np.array([item.sample.source.events for item in samples]),
        np.array([item.alignment.outlier_fraction for item in samples]),
    )
    return CohortSampler(
        "label",
        CellGroups(model.populations, parent_gates=model.parent_gates),
        len(model.markers),
        model.thresholds.novelty,
        discovery.pool * discovery.enabled,
        offsets,
    )
