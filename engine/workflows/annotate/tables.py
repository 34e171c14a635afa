"""The CSV tables of a results directory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.core.cells import REASONS, STATUSES, Cells, Status
from dgcytof.core.hierarchy import sort_depth_first
from dgcytof.core.model import Model
from dgcytof.core.samples import Sample
from dgcytof.io import result_files
from dgcytof.io.safe_text import write_csv
from dgcytof.stages.alignment.aligner import Alignment
from dgcytof.stages.alignment.marker_faults import MAX_COUNT_ERROR
from dgcytof.stages.backgating import BackgatingCells
from dgcytof.stages.cell_groups import CellGroups
from dgcytof.stages.cohort_summary import get_cell_classes
from dgcytof.stages.discovery.description import Description, describe_cluster
from dgcytof.workflows.annotate.parent_totals import ParentTotals, compute_parent_totals, find_cluster_parents

_MIN_LISTED_SHIFT = 0.05
_MAX_LISTED_SHIFTS = 5
_MIN_DISPLACEMENT = 1.0
"""In arcsinh units: a marker fault that moves a cluster's cells this far keeps them out of the cluster."""


@dataclass(frozen=True)
class ResultTables:
    """`alignments` and the rows of `counts` (as in `CohortSummary`) follow `samples`.

    `members` are some cells of each cluster, and `corrected_values` theirs. `failures` have no results.
    The write stage completes `backgating_cells`, by sample name.
    """

    model: Model
    groups: CellGroups
    samples: Sequence[Sample]
    alignments: Sequence[Alignment]
    counts: np.ndarray
    members: Sequence[Cells]
    corrected_values: Sequence[np.ndarray]
    failures: Sequence[tuple[Sample, str]]
    backgating_cells: dict[str, BackgatingCells] = field(default_factory=dict)

    def write(self, directory: Path) -> None:
        populations = self.groups.populations
        codes = {"code": range(1, len(populations) + 1), "population": populations}
        write_csv(directory / result_files.POPULATIONS, codes)
        frequencies = self._build_frequencies(self.row_names, self.population_counts, self.is_unreliable)
        write_csv(directory / result_files.FREQUENCIES, frequencies)
        write_csv(directory / result_files.PARENT_TOTALS, self._build_parent_totals())
        write_csv(directory / result_files.COUNTS, self._build_counts())
        write_csv(directory / result_files.SAMPLES, self._build_samples())
        write_csv(directory / result_files.CLUSTERS, self.clusters)
        write_csv(directory / result_files.CLUSTER_COUNTS, self._build_cluster_counts())

    @property
    def status_counts(self) -> np.ndarray:
        return self._slot_counts.sum(axis=2)

    @property
    def cluster_counts(self) -> np.ndarray:
        return self.counts[:, self.groups.base_count :]

    @property
    def row_names(self) -> tuple[str, ...]:
        return (*self.groups.populations, "ungated", "unassigned")

    @cached_property
    def is_unreliable(self) -> np.ndarray:
        """Samples x `row_names`: the counts that are left empty."""
        known_count, novel_count = len(self.groups.known), self.groups.novel_count
        is_novel_unreliable = self._is_cluster_unreliable[:, :novel_count]
        # The cells that a novel cluster loses stay in the classes that the network gives them.
        by_class = self._is_class_withheld | is_novel_unreliable @ self._cluster_classes[:novel_count]
        has_fault = np.array([bool(alignment.faults.markers) for alignment in self.alignments], bool)
        columns = by_class[:, :known_count], is_novel_unreliable, by_class[:, known_count], has_fault
        return np.column_stack(columns) | self._is_withheld[:, None]

    @cached_property
    def parents(self) -> dict[str, str]:
        """The model's gate tree, with the clusters that lie inside a parent gate."""
        return self.model.parents | find_cluster_parents(self.model, self.groups.clusters, self.members)

    @cached_property
    def parent_totals(self) -> ParentTotals:
        slots = self._slot_counts[:, [Status.UNGATED, Status.UNASSIGNED], 1:].sum(axis=1)
        enclosed_counts = slots[:, : len(self.model.parent_gates)]
        counts, is_unreliable = self.population_counts[:, :-2], self.is_unreliable[:, :-1]
        return compute_parent_totals(
            self.model, self.parents, self.groups.populations, counts, enclosed_counts, is_unreliable
        )

    @cached_property
    def sheet_columns(self) -> dict[str, str]:
        """For each carried column of the sample sheet, its name in the results."""
        names = [name for sample in self._all_samples for name in sample.details if name != "batch"]
        names = list(dict.fromkeys(names))
        reserved = ["population", "cells", "fraction", "parent", "fraction_of_parent", *self._sample_columns]
        return dict(zip(names, result_files.make_unique_names(names, reserved), strict=True))

    @cached_property
    def clusters(self) -> dict[str, list[Any]]:
        """The totals leave out the counts that are empty in cluster_counts.csv."""
        is_reliable, descriptions = ~self._is_cluster_unreliable, self._descriptions
        counts = self.cluster_counts * is_reliable
        medians = _compute_medians([cells.values for cells in self.members], len(self.model.markers))
        share_columns = (f"share_{sample.name}" for sample in self.samples)
        shares = np.where(is_reliable, self._compute_fractions(counts), np.nan)
        return {
            "cluster": list(self.groups.clusters),
            "status": list(self.groups.kinds),
            "cells": counts.sum(axis=0).tolist(),
            "fraction": (counts.sum(axis=0) / np.maximum(self._cell_counts @ is_reliable, 1)).tolist(),
            "samples": np.count_nonzero(counts, axis=0).tolist(),
            "nearest": [description and description.nearest for description in descriptions],
            "description": [description and description.text for description in descriptions],
            "markers": [description and ";".join(description.markers) for description in descriptions],
            **dict(zip(self._name_marker_columns("median"), medians.round(4).T.tolist(), strict=True)),
            **dict(zip(share_columns, shares.tolist(), strict=True)),
        }

    @cached_property
    def _slot_counts(self) -> np.ndarray:
        return self.counts[:, : self.groups.base_count].reshape(len(self.samples), len(Status), -1)

    @cached_property
    def population_counts(self) -> np.ndarray:
        """Samples x `row_names`."""
        known = self._slot_counts[:, [Status.KNOWN, Status.CALIBRATED], 1 : len(self.groups.known) + 1].sum(
            axis=1
        )
        others = self.status_counts[:, [Status.UNGATED, Status.UNASSIGNED]]
        return np.hstack([known, self.cluster_counts[:, : self.groups.novel_count], others])

    @cached_property
    def _is_withheld(self) -> np.ndarray:
        return np.array([alignment.is_withheld for alignment in self.alignments], bool)

    @property
    def _labelled_indices(self) -> list[int]:
        return np.flatnonzero(~self._is_withheld).tolist()

    @cached_property
    def _cell_counts(self) -> np.ndarray:
        """Each sample's events that were not removed, or 0 if the whole sample is withheld."""
        return self.status_counts[:, : Status.REMOVED].sum(axis=1) * ~self._is_withheld

    @cached_property
    def _descriptions(self) -> list[Description | None]:
        return [
            describe_cluster(self.model, values) if len(values) else None for values in self.corrected_values
        ]

    @cached_property
    def _is_class_withheld(self) -> np.ndarray:
        """Samples x classes: the known populations, then the ungated."""
        mask = np.zeros((len(self.samples), len(self.groups.known) + 1), bool)
        for row, alignment in zip(mask, self.alignments, strict=True):
            row[list(alignment.faults.unreliable_classes)] = True
        return mask

    @cached_property
    def _cluster_classes(self) -> np.ndarray:
        """Clusters x classes: whether the class holds enough of the cluster's cells to change its count."""
        mask = np.zeros((len(self.members), len(self.groups.known) + 1), bool)
        for row, cells in zip(mask, self.members, strict=True):
            classes = get_cell_classes(np, cells.labels, len(self.groups.known))
            row[:] = np.bincount(classes, minlength=len(row)) > MAX_COUNT_ERROR * len(cells)
        return mask

    @cached_property
    def _is_cluster_unreliable(self) -> np.ndarray:
        """Samples x clusters: those that draw on a withheld class, or whose cells a fault displaces."""
        medians = _compute_medians(self.corrected_values, len(self.model.markers))
        mask = self._is_class_withheld @ self._cluster_classes.T
        for row, alignment in zip(mask, self.alignments, strict=True):
            if (faults := alignment.faults).markers:
                moves = [medians[:, marker] for marker in faults.dead]
                moves += [medians[:, first] - medians[:, second] for first, second in faults.swapped]
                row |= (np.abs(moves) > _MIN_DISPLACEMENT).any(axis=0)
        return mask

    @property
    def _all_samples(self) -> list[Sample]:
        return [*self.samples, *(sample for sample, _ in self.failures)]

    @cached_property
    def _sample_columns(self) -> dict[str, list[Any]]:
        samples, alignments, markers = self._all_samples, self.alignments, self.model.markers
        shifts = np.array([alignment.shifts or (0.0,) * len(markers) for alignment in alignments]).round(4)
        measured = {
            **dict(zip(STATUSES, self.status_counts.T.tolist(), strict=True)),
            **{
                f"removed_{reason.replace(' ', '_')}": self._slot_counts[:, Status.REMOVED, code].tolist()
                for code, reason in enumerate(REASONS)
                if code
            },
            "suspect_markers": [
                "; ".join(markers[index].marker for index in item.faults.markers) or None
                for item in alignments
            ],
            "shifted_markers": [
                format_largest_shifts(self.model, item.residual_shifts) for item in alignments
            ],
            "correction": [format_largest_shifts(self.model, item.shifts) for item in alignments],
            "gate_offsets": [format_largest_shifts(self.model, item.gate_offsets) for item in alignments],
            "distance": [round(alignment.distance, 4) for alignment in alignments],
            "beyond": [round(alignment.beyond, 6) for alignment in alignments],
            **dict(zip(self._name_marker_columns("shift"), shifts.T.tolist(), strict=True)),
        }
        return {
            "sample": [sample.name for sample in samples],
            "file": [sample.source.path and _to_text(sample.source.path.name) for sample in samples],
            "events": [sample.source.events for sample in samples],
            "batch": [sample.batch for sample in samples],
            "scale": [sample.scale for sample in samples],
            "error": [None] * len(self.samples) + [_strip_directory(*failure) for failure in self.failures],
            "corrected": [item.correction is not None for item in alignments] + [False] * len(self.failures),
            **{name: [*values, *[None] * len(self.failures)] for name, values in measured.items()},
        }

    def _compute_fractions(self, counts: np.ndarray) -> np.ndarray:
        return counts / np.where(self._cell_counts > 0, self._cell_counts, np.nan)[:, None]

    def _get_details(self, samples: Sequence[Sample]) -> dict[str, list[str | None]]:
        return {
            new: [sample.details.get(old) for sample in samples] for old, new in self.sheet_columns.items()
        }

    def _name_marker_columns(self, prefix: str) -> list[str]:
        return result_files.make_unique_names(
            (f"{prefix}_{channel.marker}" for channel in self.model.markers), ()
        )

    def _build_samples(self) -> dict[str, list[Any]]:
        return (
            {"sample": self._sample_columns["sample"]}
            | self._get_details(self._all_samples)
            | self._sample_columns
        )

    def _build_parent_totals(self) -> dict[str, list[Any]]:
        gates, (counts, is_unreliable) = self.model.parent_gates, self.parent_totals
        names = [
            name
            for name in sort_depth_first(self.parents, [*self.groups.populations, *gates])
            if name in gates
        ]
        order = list(map(gates.index, names))
        return self._build_frequencies(names, counts[:, order], is_unreliable[:, order])

    def _build_frequencies(
        self, names: Sequence[str], counts: np.ndarray, is_unreliable: np.ndarray
    ) -> dict[str, list[Any]]:
        """`counts` and `is_unreliable` are samples x `names`."""
        carried, row_count = self._get_details(self.samples), len(names)
        if any(sample.batch is not None for sample in self.samples):
            carried["batch"] = [sample.batch for sample in self.samples]
        fractions = np.where(is_unreliable, np.nan, self._compute_fractions(counts))
        parents, fractions_of_parent = list(map(self.parents.get, names)), fractions.copy()
        totals = np.where(self.parent_totals.is_unreliable, 0, self.parent_totals.counts)
        for column, parent in enumerate(parents):
            if parent is not None:
                total = totals[:, self.model.parent_gates.index(parent)]
                fractions_of_parent[:, column] = counts[:, column] / np.where(total > 0, total, np.nan)
        return {
            "sample": [sample.name for sample in self.samples for _ in range(row_count)],
            "population": list(names) * len(self.samples),
            "cells": _blank_counts(counts, is_unreliable).ravel().tolist(),
            "fraction": fractions.ravel().tolist(),
            "parent": parents * len(self.samples),
            "fraction_of_parent": fractions_of_parent.ravel().tolist(),
            **{
                name: [value for value in values for _ in range(row_count)]
                for name, values in carried.items()
            },
        }

    def _build_counts(self) -> Mapping[str, Sequence[Any]]:
        rows = _blank_counts(self.population_counts, self.is_unreliable).tolist()
        counts = {self.samples[index].name: rows[index] for index in self._labelled_indices}
        (first,) = result_files.make_unique_names(["population"], counts)
        return {first: self.row_names, **counts}

    def _build_cluster_counts(self) -> dict[str, list[Any]]:
        kept = self._labelled_indices
        return {
            "sample": [self.samples[index].name for index in kept for _ in self.groups.clusters],
            "cluster": list(self.groups.clusters) * len(kept),
            "cells": _blank_counts(self.cluster_counts, self._is_cluster_unreliable)[kept].ravel().tolist(),
        }


def format_largest_shifts(model: Model, shifts: Sequence[float] | None) -> str | None:
    """Return text such as `CD4 +0.62, CD19 -0.31`."""
    if shifts is None:
        return None
    moves = sorted(zip(shifts, model.markers, strict=True), key=lambda move: -abs(move[0]))
    largest = [move for move in moves[:_MAX_LISTED_SHIFTS] if abs(move[0]) >= _MIN_LISTED_SHIFT] or moves[:1]
    return ", ".join(f"{channel.marker} {shift:+.2f}" for shift, channel in largest)


def _compute_medians(clusters: Sequence[np.ndarray], marker_count: int) -> np.ndarray:
    medians = [np.median(values, axis=0) if len(values) else [np.nan] * marker_count for values in clusters]
    return np.array(medians, float).reshape(-1, marker_count)


def _blank_counts(counts: np.ndarray, is_blank: np.ndarray) -> np.ndarray:
    blanked = counts.astype(object)
    blanked[is_blank] = None
    return blanked


def _strip_directory(sample: Sample, message: str) -> str:
    """A table is shared more widely than the layout of its author's disk should be."""
    path = sample.source.path
    return _to_text(message.replace(str(path), path.name) if path else message)


def _to_text(value: object) -> str:
    """A file's name may hold bytes that are not valid in any encoding."""
    return str(value).encode(errors="replace").decode()
