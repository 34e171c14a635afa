"""`dgcytof train --table`: learn the populations of a marker table from unlabelled cells."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dgcytof.backends import Backend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import InputError
from dgcytof.core.hierarchy import trace_path
from dgcytof.core.message_formatting import format_count, format_list, format_table
from dgcytof.core.model import Model
from dgcytof.core.progress import StageTimer, track_progress
from dgcytof.execution.run_context import open_run_context
from dgcytof.io.cohort import open_samples
from dgcytof.io.gates.hierarchy_sheet import apply_hierarchy_sheet, read_hierarchy_sheet
from dgcytof.io.metadata.marker_table import MarkerTable, read_marker_table
from dgcytof.io.model_file import check_model_path
from dgcytof.report.naming import RESERVED
from dgcytof.stages.classification.parent_gates import infer_enclosing_gates
from dgcytof.stages.classification.reference_summary import get_classes
from dgcytof.stages.clustering.table_levels import find_compatible_rows, find_nested_rows
from dgcytof.stages.clustering.table_mixture import label_by_table
from dgcytof.workflows.fit import fit_model
from dgcytof.workflows.train import write_model
from dgcytof.workflows.unlabelled.fitting import shorten_training
from dgcytof.workflows.unlabelled.pooling import draw_pool

logger = logging.getLogger(__name__)

TRAINING_BATCHES = 800
_MAX_LISTED_PAIRS = 10


def train_from_table(
    sources: Sequence[Any],
    table: Any,
    out: str | Path | None,
    settings: Settings,
    backend: Backend,
    panel: Any = None,
    hierarchy: Any = None,
) -> Model:
    """Return a model of the rows of `table` that match cells of `sources`, and save it if `out` is given."""
    if out is not None:
        check_model_path(out, settings.overwrite)
    rows = read_marker_table(table)
    if reserved := list(filter(RESERVED.fullmatch, rows.populations)):
        raise InputError(
            f"{rows.origin}: dgcytof uses the name {reserved[0]!r} itself. Rename or remove that row."
        )
    parents = (
        {}
        if hierarchy is None
        else apply_hierarchy_sheet(read_hierarchy_sheet(hierarchy), rows.populations, {})
    )
    with TemporaryDirectory(prefix="dgcytof-") as staging_directory:
        sheet_paths = [sheet for sheet in (table, hierarchy) if isinstance(sheet, Path)]
        samples = open_samples(sources, None, settings, Path(staging_directory), panel, ignore=sheet_paths)
        levels = rows.align_levels([samples[0].source.channels[column] for column in samples[0].columns])
        _warn_of_overlapping_rows(rows, parents)
        with open_run_context(settings, samples, StageTimer()) as context:
            pool, failures = draw_pool(context, samples)
    if failures:
        raise InputError("\n".join(failures.values()))

    with threadpool_limits(1), track_progress("Training", 2) as advance:
        row_indices = label_by_table(backend, pool.values, pool.weights, levels, settings.seed)
        advance(1)
        populations, label = _drop_unmatched_rows(rows, row_indices)
        gates = {gate for name in populations for gate in trace_path(parents, name)}
        parents = {name: parent for name, parent in parents.items() if name in gates}
        reference = infer_enclosing_gates(replace(pool.build_reference(label, populations), parents=parents))
        model = fit_model(
            reference, shorten_training(settings, batches=TRAINING_BATCHES), backend, advance, pool.weights
        )
    model = replace(model, summary=_summarise_populations(populations, label, pool.weights))
    _log_populations(model.summary)
    return write_model(model, out, settings.overwrite)


def _warn_of_overlapping_rows(table: MarkerTable, parents: dict[str, str]) -> None:
    """A row that `parents` makes another's ancestor is meant to overlap it."""
    names, is_nested, descriptions = table.populations, find_nested_rows(table.levels), []
    for first, second in np.argwhere(np.triu(find_compatible_rows(table.levels), 1)):
        if is_nested[second, first]:
            first, second = second, first
        if names[first] not in trace_path(parents, names[second]):
            rule = " (the second takes the cells that fit both)" if is_nested[first, second] else ""
            descriptions.append(f"{names[first]} and {names[second]}{rule}")
    if descriptions:
        logger.warning(
            "%s: no marker tells these rows apart: %s. Add one on which they differ.",
            *(table.origin, format_list(descriptions, _MAX_LISTED_PAIRS, "; ")),
        )


def _drop_unmatched_rows(table: MarkerTable, row_indices: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the populations that have cells, and each cell's index among them or NONE."""
    is_matched = np.isin(np.arange(len(table.populations)), row_indices)
    if not is_matched.any():
        raise InputError(
            f"{table.origin}: no row matches any cells ({format_list(table.populations, 20)}). Check the "
            "signs, and the inputs' scale with dgcytof inspect."
        )
    if len(np.unique(row_indices)) == 1:
        raise InputError(
            f"{table.origin}: every cell fits {table.populations[row_indices[0]]}, so there is nothing to "
            "tell apart. Add rows or markers."
        )
    if unmatched := [name for name, flag in zip(table.populations, is_matched, strict=True) if not flag]:
        logger.warning(
            "%s: these rows match no cells, and are left out of the model: %s.",
            table.origin,
            ", ".join(unmatched),
        )
    populations = tuple(name for name in table.populations if name not in unmatched)
    return populations, np.append(np.cumsum(is_matched) - 1, NONE)[row_indices]


def _summarise_populations(
    populations: Sequence[str], label: np.ndarray, weights: np.ndarray
) -> dict[str, Any]:
    """Return `Model.summary`. Without gates there are no held-out scores, and the sizes are estimates."""
    sizes = np.bincount(get_classes(label, len(populations)), weights, len(populations) + 1).round()
    return {
        "cells": int(sizes.sum()),
        "ungated": int(sizes[-1]),
        "held_out": 0,
        "weighted_f1": None,
        "macro_f1": None,
        "populations": {
            name: {"cells": int(size), "f1": None, "mixed_with": None}
            for name, size in zip(populations, sizes, strict=False)
        },
    }


def _log_populations(summary: dict[str, Any]) -> None:
    sizes = {name: facts["cells"] for name, facts in summary["populations"].items()}
    shares = [(name, f"{size / summary['cells']:.2%}") for name, size in sizes.items()]
    logger.info(
        "Learnt %s from the table. %.2f%% of the cells fit no row, and are ungated.\n%s",
        *(
            format_count(len(sizes), "population"),
            100 * summary["ungated"] / summary["cells"],
            format_table(shares),
        ),
    )
