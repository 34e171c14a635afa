"""What a run logs when it ends."""

from __future__ import annotations

import logging
from itertools import compress

from dgcytof.core.cells import STATUSES, Status
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.io import result_files
from dgcytof.workflows.annotate.tables import ResultTables, format_largest_shifts

logger = logging.getLogger(__name__)

_MAX_LINES = 10


def log_summary(tables: ResultTables, ran_discovery: bool) -> None:
    _log_corrections(tables)
    _log_sample_problems(tables)
    totals = tables.status_counts.sum(axis=0)
    shares = ", ".join(
        f"{totals[status] / totals.sum():.1%} {STATUSES[status]}" for status in Status if totals[status]
    )
    sample_count = format_count(len(tables.samples), "sample")
    logger.info("%s events in %s: %s.", f"{totals.sum():,}", sample_count, shares or "nothing to label")

    clusters, kinds = tables.clusters, tables.groups.kinds
    if ran_discovery and not totals[: Status.WITHHELD].any():
        logger.info("Discovery did not run, since no cell was labelled.")
    elif ran_discovery and "novel" not in kinds:
        logger.info("No population was found outside the reference's gates.")
    if count := kinds.count("subset"):
        logger.info(
            "The gates hold %s that the reference lacks. Such cells count in their population too.",
            format_count(count, "subset"),
        )
    if count := kinds.count("ungated"):
        logger.info(
            "The ungated cells hold %s, which the report lets you name.", format_count(count, "cluster")
        )
    columns = (clusters[name][:_MAX_LINES] for name in ("cluster", "cells", "fraction", "description"))
    for name, cells, fraction, description in zip(*columns, strict=True):
        logger.info("%s: %s cells (%.2f%%), %s.", name, f"{cells:,}", 100 * fraction, description)
    if len(kinds) > _MAX_LINES:
        logger.info("%d more clusters are in %s.", len(kinds) - _MAX_LINES, result_files.CLUSTERS)
    for sample, message in tables.failures:
        logger.warning("Sample %s failed, and has no results. %s", sample.name, message)


def _log_corrections(tables: ResultTables) -> None:
    shifts = {
        sample.name if sample.batch is None else f"batch {sample.batch}": alignment.shifts
        for sample, alignment in zip(tables.samples, tables.alignments, strict=True)
        if alignment.shifts is not None and not alignment.is_withheld
    }
    for name in list(shifts)[:_MAX_LINES]:
        logger.info(
            "Corrected %s for labelling: %s.", name, format_largest_shifts(tables.model, shifts[name])
        )
    if len(shifts) > _MAX_LINES:
        logger.info("%d more corrections are in %s.", len(shifts) - _MAX_LINES, result_files.SAMPLES)


def _log_sample_problems(tables: ResultTables) -> None:
    markers = [channel.marker for channel in tables.model.markers]
    withheld: list[str] = []
    samples_by_problem: dict[tuple[str, str], list[str]] = {}
    for sample, alignment, is_unreliable in zip(
        tables.samples, tables.alignments, tables.is_unreliable, strict=True
    ):
        if alignment.is_withheld:
            withheld.append(sample.name)
        if (faults := alignment.faults).markers:
            problems = [f"{markers[index]} has no signal" for index in faults.dead]
            problems += [
                f"{markers[first]} and {markers[second]} look swapped" for first, second in faults.swapped
            ]
            empty_rows = (
                "all" if is_unreliable.all() else ", ".join(compress(tables.row_names, is_unreliable))
            )
            samples_by_problem.setdefault(("; ".join(problems), empty_rows), []).append(sample.name)
    for (problem, empty_rows), names in samples_by_problem.items():
        logger.warning(
            "%s: %s. Check the staining and the channel names. These counts are left empty: %s.",
            *(format_list(names, _MAX_LINES), problem, empty_rows),
        )
    shifted = [
        f"{sample.name} ({format_largest_shifts(tables.model, alignment.residual_shifts)})"
        for sample, alignment in zip(tables.samples, tables.alignments, strict=True)
        if alignment.residual_shifts is not None
    ]
    if shifted:
        logger.warning(
            "Shifted markers put cells on the edges of gates, so check their staining: %s.",
            format_list(shifted, _MAX_LINES, "; "),
        )
    if withheld:
        logger.warning(
            "Withheld as too far from the reference to label: %s. Check their panel, scale and staining, or "
            "train on a reference from the same batch.",
            format_list(withheld, _MAX_LINES),
        )
    removed = zip(tables.samples, tables.status_counts[:, Status.REMOVED], strict=True)
    if emptied := [sample.name for sample, count in removed if 0 < count == sample.source.events]:
        logger.warning(
            "Every event was removed from: %s. %s says why.", format_list(emptied), result_files.SAMPLES
        )
