"""A run's clusters and sample flags: the top of the page, and the notebook summary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.core.cells import STATUSES
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.report.cluster_sources import count_main_samples, flag_sources
from dgcytof.report.cohort import CLUSTER_KINDS, Cohort
from dgcytof.report.figure import Json
from dgcytof.report.naming import get_phenotypes
from dgcytof.report.pages import format_percentage, strip_directories
from dgcytof.report.palette import STATUS_COLOURS
from dgcytof.report.profiles import compute_medians

if TYPE_CHECKING:
    from dgcytof.io.stored_results import StoredResults

MIN_CELL_COUNT = 1000
MAX_UNASSIGNED_FRACTION = 0.05
MAX_REMOVED_FRACTION = 0.5
MAX_LISTED_SAMPLES = 500
_MAX_LISTED_GROUPS = 12

# In descending order of severity.
_SAMPLE_FLAGS = (
    "failed",
    "withheld",
    "empty",
    "suspect marker",
    "shifted",
    "much unassigned",
    "mostly removed",
    "few cells",
    "corrected",
)
_STATUS_DESCRIPTIONS = {
    "known": "Given a population of the reference",
    "calibrated": "Set aside as uncertain, then returned to a population",
    "novel": "In a new cluster",
    "ungated": "Like the reference's cells that are in no gate",
    "unassigned": "Like no population, and in no cluster",
    "withheld": "In a sample too far from the reference, or in a population that a suspect marker defines",
    "removed": "Not a cell, or not finite",
}


@dataclass(frozen=True)
class Cluster:
    """`group` and `nearest` index the cohort's groups, and `markers` its markers, most distinctive first.

    `share` is of the `base_cells` of the `base_samples` in which the cluster is counted. `main_samples` is
    the number of samples that hold 90% of its cells.
    """

    group: int
    name: str
    colour: str
    kind: str
    cells: int
    share: float
    base_cells: int
    base_samples: int
    main_samples: int
    description: str
    nearest: int
    markers: list[int]
    source_flags: dict[str, str]


def read_clusters(results: StoredResults, cohort: Cohort) -> list[Cluster]:
    """Return the populations that `cluster` made, the novel clusters, and then the others."""
    rows = results.clusters.set_index("cluster")
    clusters = _describe_unnamed_populations(cohort)
    for index in cohort.find_groups(*CLUSTER_KINDS):
        row = rows.loc[cohort.groups[index].name]
        marker_list = f";{row['markers']};"
        markers_by_offset = {
            marker_list.find(f";{channel.marker};"): marker_index
            for marker_index, channel in enumerate(cohort.model.markers)
        }
        markers = [markers_by_offset[offset] for offset in sorted(markers_by_offset) if offset >= 0]
        nearest = cohort.model.populations.index(row["nearest"])
        clusters.append(_build_cluster(cohort, index, row["description"], nearest, markers))
    return clusters


def _describe_unnamed_populations(cohort: Cohort) -> list[Cluster]:
    """Each is compared with the nearest other one, since those two are the likeliest to be merged."""
    phenotypes, indices = get_phenotypes(cohort.model), cohort.find_groups("population")
    if not (phenotypes and indices):
        return []
    medians = compute_medians(cohort, indices)
    distances = np.square(medians[:, None] - medians).sum(axis=2)
    np.fill_diagonal(distances, np.inf)
    return [
        _build_cluster(cohort, index, phenotypes[cohort.groups[index].name], indices[nearest], [])
        for index, nearest in zip(indices, np.nan_to_num(distances, nan=np.inf).argmin(axis=1), strict=True)
    ]


def _build_cluster(cohort: Cohort, index: int, description: str, nearest: int, markers: list[int]) -> Cluster:
    group, counts = cohort.groups[index], cohort.counts[:, index]
    bases = cohort.count_comparable_cells(index)
    return Cluster(
        group=index,
        name=group.name,
        colour=group.colour,
        kind=group.kind,
        cells=int(counts.sum()),
        share=counts.sum() / bases.sum(),
        base_cells=int(bases.sum()),
        base_samples=int(np.count_nonzero(bases)),
        main_samples=count_main_samples(np.sort(counts)[::-1]),
        description=description,
        nearest=nearest,
        markers=markers,
        source_flags=flag_sources(cohort, index),
    )


def flag_sample(sample: dict[str, Any], empty_groups: Sequence[str] = ()) -> dict[str, str]:
    """Return the flags of a row of samples.csv, each with its message. `empty_groups` have no count."""
    if isinstance(sample["error"], str):
        # The message is `path: cause`, and file and directory names can identify a person.
        cause = sample["error"].partition(": ")[2]
        has_path = not cause or "/" in cause or "\\" in cause
        return {"failed": f"It could not be read: {'see samples.csv.' if has_path else cause}"}
    if not sample["events"]:
        return {"empty": "It has no events."}
    cells = int(sample["events"] - sample["removed"])
    flags, is_withheld = {}, 0 < cells == sample["withheld"]
    if is_withheld:
        flags["withheld"] = "Its cells are too unlike the reference's to label. Check its panel and staining."
    if isinstance(markers := sample.get("suspect_markers"), str):  # Format 1 lacks this column and the next.
        empty_counts = "all" if is_withheld else format_list(empty_groups, _MAX_LISTED_GROUPS)
        flags["suspect marker"] = (
            f"Dead or swapped: {markers.replace('; ', ', ')}. Check the staining and the channel names. "
            f"These counts are left empty: {empty_counts}."
        )
    if isinstance(shifts := sample.get("shifted_markers"), str):
        suffix = ", even after correction" if sample["corrected"] else ""
        flags["shifted"] = (
            f"Shifted from the reference{suffix}: {shifts} (arcsinh). That puts cells on the edges of gates, "
            "so check the staining and the populations that these markers define."
        )
    if sample["unassigned"] > MAX_UNASSIGNED_FRACTION * cells:
        flags["much unassigned"] = (
            f"{format_percentage(sample['unassigned'] / cells)} of its cells are unassigned. "
            "Check it for debris, and for populations that the reference lacks."
        )
    if sample["removed"] > MAX_REMOVED_FRACTION * sample["events"]:
        flags["mostly removed"] = (
            f"{format_percentage(sample['removed'] / sample['events'])} of its events were removed. "
            "Check the reasons in samples.csv."
        )
    if cells < MIN_CELL_COUNT:
        flags["few cells"] = f"It has {format_count(cells, 'cell')}, so its rare populations are imprecise."
    if sample["corrected"]:
        flags["corrected"] = f"Moved for labelling: {sample['correction']} (arcsinh)."
    return flags


def build_summary_context(results: StoredResults, cohort: Cohort, clusters: list[Cluster]) -> Json:
    """Return the template context of page/summary.html."""
    totals = {name: int(results.samples[name].sum()) for name in STATUSES}
    events = sum(totals.values())
    flagged = [
        (strip_directories(row["sample"]), flags)
        for row, is_missing in zip(results.samples.to_dict("records"), cohort.is_missing, strict=True)
        if (flags := flag_sample(row, [cohort.groups[index].name for index in np.flatnonzero(is_missing)]))
    ]
    flagged.sort(key=lambda item: min(map(_SAMPLE_FLAGS.index, item[1])))
    flag_counts = {name: sum(name in flags for _, flags in flagged) for name in _SAMPLE_FLAGS}
    cells = events - totals["removed"]
    return {
        "cells": cells,
        "known_fraction": (totals["known"] + totals["calibrated"]) / max(cells, 1),
        "samples": len(cohort.samples),
        "statuses": [
            {
                "name": name,
                "events": count,
                "share": count / max(events, 1),
                "colour": STATUS_COLOURS[name],
                "meaning": _STATUS_DESCRIPTIONS[name],
            }
            for name, count in totals.items()
        ],
        "discovery_enabled": results.run["settings"]["discovery"]["enabled"],
        "has_labelled_cells": cells > totals["withheld"],
        "clusters": clusters,
        "flagged": flagged[:MAX_LISTED_SAMPLES],
        "flagged_count": len(flagged),
        "flag_counts": {name: count for name, count in flag_counts.items() if count},
    }
