"""Find and name a cohort's clusters: novel populations, subsets inside gates, and groups of ungated cells."""

from __future__ import annotations

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dgcytof.backends import Backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.cells import NONE
from dgcytof.core.model import Model
from dgcytof.stages.cell_groups import ClusterKind
from dgcytof.stages.discovery.clusters import ANY_NOVELTY, Assignment, Clusters
from dgcytof.stages.discovery.dense_groups import order_by_size
from dgcytof.stages.discovery.outlier_groups import OutlierGroups, find_all_groups, find_enriched_groups
from dgcytof.stages.discovery.policy import DiscoveryPolicy
from dgcytof.stages.discovery.prototypes import fit_prototypes
from dgcytof.stages.discovery.ungated_groups import find_ungated_groups
from dgcytof.stages.discovery.weighted_cells import WeightedCells

POLICY = DiscoveryPolicy()
MIN_OVERLAP = 1 / 3
"""A group of ungated cells joins the cluster of outliers that holds this fraction of it."""
_KINDS: tuple[ClusterKind, ...] = ("novel", "subset", "ungated")


class CohortEvidence(NamedTuple):
    """Samples of a cohort's cells. `class_counts` (samples x classes) counts those that are no outliers."""

    outliers: WeightedCells
    inliers: WeightedCells
    ungated: WeightedCells
    class_counts: np.ndarray


def discover_clusters(backend: Backend, model: Model, evidence: CohortEvidence, seed: int) -> Clusters | None:
    """Return None if there is no cluster."""
    with ThreadPoolExecutor(min(2, backend.thread_count)) as threads:
        arguments = evidence.ungated.values, model.settings["method"], seed, POLICY
        pending = threads.submit(find_ungated_groups, backend, *arguments)
        if backend.thread_count == 1:
            pending.result()
        outliers, ungated_groups = _find_outlier_groups(backend, model, evidence, seed), pending.result()
    kinds = outliers.kinds if outliers else []
    of_outliers, of_ungated = outliers and outliers.assignment, None
    if (ungated_groups != NONE).any():
        of_ungated, kinds = _assign_ungated_groups(model, evidence, ungated_groups, of_outliers, kinds)
    if not kinds:
        return None

    order = np.argsort([_KINDS.index(kind) for kind in kinds], kind="stable")
    new_index = np.append(np.argsort(order), NONE)
    assignments = (
        item and replace(item, cluster=new_index[item.cluster]) for item in (of_outliers, of_ungated)
    )
    names = tuple(name for kind in _KINDS for name in _make_names(model, kind, kinds.count(kind)))
    return Clusters(names, tuple(kinds[index] for index in order), model.thresholds.novelty, *assignments)


def _find_outlier_groups(
    backend: Backend, model: Model, evidence: CohortEvidence, seed: int
) -> OutlierGroups | None:
    method = model.settings["method"]
    if len(evidence.outliers) < method["min_cluster_size"]:
        return None
    if not method["enrichment"]:
        return find_all_groups(backend, model, evidence.outliers, seed)
    return find_enriched_groups(
        backend, model, evidence.outliers, evidence.inliers, evidence.class_counts, seed, POLICY
    )


def _assign_ungated_groups(
    model: Model,
    evidence: CohortEvidence,
    groups: np.ndarray,
    of_outliers: Assignment | None,
    kinds: list[ClusterKind],
) -> tuple[Assignment, list[ClusterKind]]:
    """Give each group a cluster of outliers that it overlaps, or a new one. Return the extended `kinds`."""
    host, cells, kinds = CpuBackend(), evidence.ungated, list(kinds)
    prototypes = fit_prototypes(cells.values, groups)
    claims = np.full(len(cells), NONE)
    if of_outliers:
        claims = of_outliers.assign_cells(
            host, cells.values, cells.novelty, cells.classes, np.ones(len(cells), bool)
        )

    cluster = np.full(groups.max() + 2, NONE)
    for index in order_by_size(groups, cells.weight):
        is_member = groups == index
        overlaps = np.bincount(claims[is_member] - NONE, minlength=2)[1:] / is_member.sum()
        if overlaps.max() >= MIN_OVERLAP:
            cluster[index] = overlaps.argmax()
        else:
            cluster[index] = len(kinds)
            kinds.append("ungated")
    return Assignment(
        prototypes, cluster, np.full((len(cluster), len(model.populations) + 1), ANY_NOVELTY)
    ), kinds


def _make_names(model: Model, prefix: str, count: int) -> list[str]:
    """Return numbered names, less those that populations were promoted under."""
    numbered = (f"{prefix}_{number}" for number in itertools.count(1))
    return list(itertools.islice((name for name in numbered if name not in model.populations), count))
