"""The groups of cells that a run counts: its populations, its other clusters and its parent gates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.core.hierarchy import trace_path
from dgcytof.io.result_files import make_unique_names

if TYPE_CHECKING:
    import pandas as pd

    from dgcytof.io.stored_results import StoredResults


@dataclass(frozen=True)
class CountedGroups:
    """Groups may overlap, as a subset and its population do.

    `members[column][value]` are the indices into `names` of the groups that hold every cell with that value
    in that column of the cells files.
    """

    names: tuple[str, ...]
    members: dict[str, dict[str, list[int]]]

    @staticmethod
    def from_names(populations: Sequence[str], clusters: Sequence[str] = ()) -> CountedGroups:
        members = {"population": {name: [index] for index, name in enumerate(populations)}}
        if clusters:
            members["cluster"] = {name: [index] for index, name in enumerate(clusters, len(populations))}
        return CountedGroups((*populations, *clusters), members)


def list_groups(results: StoredResults) -> CountedGroups:
    groups = CountedGroups.from_names(results.populations, _list_clusters(results))
    if not (totals := _name_parent_totals(results)):
        return groups
    indices = {gate: index for index, gate in enumerate(totals, len(groups.names))}
    for name, own_indices in groups.members["population"].items():
        own_indices += [indices[name]] if name in indices else []
    parents = results.parents
    by_parent = {gate: [indices[outer] for outer in trace_path(parents, gate)] for gate in totals}
    return CountedGroups((*groups.names, *totals.values()), groups.members | {"parent": by_parent})


def read_group_counts(results: StoredResults) -> pd.DataFrame:
    """Return samples x every counted name, as floats. A count that is withheld or unreliable is NaN."""
    counts = results.frequencies.pivot(index="sample", columns="population", values="cells")
    clusters = results.cluster_counts.pivot(index="sample", columns="cluster", values="cells")
    totals = results.parent_totals.pivot(index="sample", columns="population", values="cells")
    counts = counts.join(clusters.reindex(columns=_list_clusters(results)))
    counts = counts.join(totals.rename(columns=_name_parent_totals(results)))
    return counts.reindex(list(results.run["samples"])).astype(np.float64)


def read_cell_totals(results: StoredResults) -> pd.Series:
    """Return each sample's cells that were not removed, or 0 if it has no counts."""
    sums = results.frequencies.groupby("sample")[["cells", "fraction"]].sum()
    return (sums["cells"] / sums["fraction"]).fillna(0).round()


def _list_clusters(results: StoredResults) -> list[str]:
    """Return the clusters that are no population."""
    return [name for name in results.clusters["cluster"] if name not in results.populations]


def _name_parent_totals(results: StoredResults) -> dict[str, str]:
    """Return the name of each parent gate's total. A gate may also be a population, of its own cells."""
    gates = results.model.parent_gates if results.parents else ()
    reserved = {*results.populations, *results.clusters["cluster"], "ungated", "unassigned"}
    names = (f"{gate} (total)" if gate in reserved else gate for gate in gates)
    return dict(zip(gates, make_unique_names(names, reserved), strict=True))
