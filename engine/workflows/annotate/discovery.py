"""The discover stage: cluster the cohort's bounded samples once, in the submitting process."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.cells import Cells, Status
from dgcytof.execution.run_context import RunContext
from dgcytof.stages.cohort_summary import CohortSampler, CohortSummary, get_cell_classes, is_outlier
from dgcytof.workflows.annotate.annotator import Annotator

if TYPE_CHECKING:
    from dgcytof.stages.discovery.clusters import Clusters


def discover_cohort_clusters(
    context: RunContext, annotator: Annotator, sampler: CohortSampler, summary: CohortSummary
) -> Clusters | None:
    """Return None if there is no cluster. A sample with a suspect marker takes no part."""
    with context.timer("discover"):
        from dgcytof.stages.discovery.discover import CohortEvidence, discover_clusters
        from dgcytof.stages.discovery.weighted_cells import WeightedCells

        model, population_count = annotator.model, len(annotator.model.populations)
        is_sound = np.array([not item.alignment.faults.markers for item in annotator.samples])

        def weigh_cells(cells: Cells, weights: np.ndarray, is_included: np.ndarray) -> WeightedCells:
            rows = np.flatnonzero(is_included & is_sound[cells.sample])
            rows = rows[np.argsort(cells.sample[rows], kind="stable")]
            cells = cells.take(rows)
            values, classes = (
                annotator.correct_values(cells, CpuBackend()),
                get_cell_classes(np, cells.labels, population_count),
            )
            return WeightedCells(values, classes, cells.labels.novelty, cells.sample, weights[rows])

        pool, pool_weights = sampler.select_pool(summary)
        sampled, weights = sampler.select_by_group(summary)
        status = sampled.labels.status
        is_inlier = (status < Status.WITHHELD) & ~is_outlier(sampled.labels, model.thresholds.novelty)
        by_status = sampler.get_count_matrix(summary, len(is_sound)).reshape(len(is_sound), len(Status), -1)
        inlier_counts = np.column_stack(
            [by_status[:, Status.KNOWN, 1 : population_count + 1], by_status[:, Status.UNGATED].sum(axis=1)]
        )
        evidence = CohortEvidence(
            outliers=weigh_cells(pool, pool_weights, np.ones(len(pool), bool)),
            inliers=weigh_cells(sampled, weights, is_inlier),
            ungated=weigh_cells(sampled, weights, status == Status.UNGATED),
            class_counts=inlier_counts * is_sound[:, None],
        )
        return discover_clusters(context.backend, model, evidence, context.settings.seed)
