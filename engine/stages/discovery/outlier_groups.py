"""Groups among the outliers that the reference cannot explain."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import NONE
from dgcytof.core.model import Model
from dgcytof.stages.cell_groups import ClusterKind
from dgcytof.stages.discovery.clusters import ANY_NOVELTY, Assignment
from dgcytof.stages.discovery.contrast import ContrastMeter
from dgcytof.stages.discovery.dense_groups import (
    assign_noise_points,
    find_dense_groups,
    merge_touching_groups,
    order_by_size,
)
from dgcytof.stages.discovery.enrichment import CONTROL_SAMPLE, EnrichmentTest
from dgcytof.stages.discovery.policy import DiscoveryPolicy
from dgcytof.stages.discovery.prototypes import fit_prototypes, use_every_cell
from dgcytof.stages.discovery.weighted_cells import WeightedCells


class OutlierGroups(NamedTuple):
    """Clusters are numbered from the largest."""

    assignment: Assignment
    kinds: list[ClusterKind]


def find_all_groups(
    backend: Backend, model: Model, outliers: WeightedCells, seed: int
) -> OutlierGroups | None:
    """Apply the paper's rule: every cluster among the cells that were set aside is novel."""
    method = model.settings["method"]
    (groups,) = find_dense_groups(backend, outliers.values, method, seed, method["min_cluster_size"])
    if (groups == NONE).all():
        return None
    cluster = np.full(groups.max() + 2, NONE)
    cluster[order_by_size(groups, outliers.weight)] = np.arange(groups.max() + 1)
    min_novelty = np.full((len(cluster), len(model.populations) + 1), ANY_NOVELTY)
    return OutlierGroups(
        Assignment(use_every_cell(outliers.values, groups), cluster, min_novelty),
        ["novel"] * (groups.max() + 1),
    )


def find_enriched_groups(
    backend: Backend,
    model: Model,
    outliers: WeightedCells,
    inliers: WeightedCells,
    class_counts: np.ndarray,
    seed: int,
    policy: DiscoveryPolicy,
) -> OutlierGroups | None:
    """Cluster the cohort's outliers with the reference's, and keep the enriched groups that are distinct."""
    method = model.settings["method"]
    test = EnrichmentTest(model, class_counts, method["enrichment"], policy)
    cells, meter = outliers + test.controls, ContrastMeter(model, test.reference, outliers + inliers)
    (groups,) = find_dense_groups(backend, cells.values, method, seed, method["min_cluster_size"])
    groups = assign_noise_points(backend, cells.values, groups, min_vote=0)

    accepted = np.full(len(groups), NONE)
    min_novelty = np.full((groups.max() + 2, class_counts.shape[1]), np.inf)

    def accept_distinct_core(rows: np.ndarray) -> None:
        """A group that is mostly a drifted population may have a distinct core of more unusual cells."""
        for level in test.list_min_novelties(cells[rows]):
            rows = rows[(cells.novelty[rows] > level) & (cells.sample[rows] != CONTROL_SAMPLE)]
            if len(rows) >= policy.min_cells and policy.is_distinct(meter.measure_contrast(cells[rows])):
                accepted[rows], min_novelty[groups[rows], cells.classes[rows]] = groups[rows].min(), level
                return

    pieces: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
    for index in np.unique(groups):
        rows = np.flatnonzero(groups == index)
        is_enriched = test.find_enriched(cells[rows])
        if not is_enriched.any():
            home, excesses = meter.measure_deviation(cells[rows])
            if excesses.max() > policy.min_range_excess:
                pieces[home, int(excesses.argmax())].append(rows)
            continue
        if not is_enriched[-1]:
            is_near = _is_among_samples(backend, cells[rows], np.flatnonzero(is_enriched))
            groups[rows[~is_near]], rows = NONE, rows[is_near]
        accept_distinct_core(rows)
    # UMAP may tear a rare population into pieces that are too small to test, but that deviate alike.
    for parts in pieces.values():
        if test.find_enriched(cells[rows := np.concatenate(parts)])[-1]:
            accept_distinct_core(rows)
    if (accepted == NONE).all():
        return None
    deviations = {
        index: meter.measure_deviation(cells[accepted == index])
        for index in np.unique(accepted[accepted != NONE])
    }
    merged = merge_touching_groups(
        cells.values,
        accepted,
        lambda first, second: policy.are_separate(deviations[first], deviations[second]),
    )
    cluster, kinds = np.full(len(min_novelty), NONE), list[ClusterKind]()
    for index in order_by_size(merged, cells.weight):
        cluster[groups[merged == index]] = len(kinds)
        kinds.append(policy.get_kind(meter.measure_contrast(cells[merged == index])))
    return OutlierGroups(Assignment(fit_prototypes(cells.values, groups), cluster, min_novelty), kinds)


def _is_among_samples(backend: Backend, group: WeightedCells, samples: np.ndarray) -> np.ndarray:
    """Return whether each cell has mostly cells of `samples` as neighbours. The rest are others' outliers."""
    neighbours = backend.find_neighbours(group.values, group.values, min(10, len(group)))[0]
    return np.isin(group.sample, samples)[neighbours].mean(axis=1) >= 0.5
