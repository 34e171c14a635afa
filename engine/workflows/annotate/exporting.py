"""The export stage: files for other tools, one task for each sample."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from dgcytof.backends.cpu import CpuBackend
from dgcytof.execution.map_reduce import map_items
from dgcytof.execution.run_context import RunContext
from dgcytof.export.groups import CountedGroups, list_groups
from dgcytof.export.labelled import LabelledSample, join_samples_to_results
from dgcytof.export.median_table import build_median_table, write_median_table
from dgcytof.export.medians import Medians, compute_sample_medians
from dgcytof.io.result_files import EXPORTS
from dgcytof.io.stored_results import StoredResults
from dgcytof.workflows.annotate.tables import ResultTables

logger = logging.getLogger(__name__)


def export_cohort(context: RunContext, results: StoredResults, tables: ResultTables) -> None:
    """Write what `export=` names, and the medians. `results.inputs` are `tables.samples`."""
    settings, names = context.settings, [sample.name for sample in results.inputs]
    corrections = (alignment.correction for alignment in tables.alignments)
    by_name = dict(zip(names, corrections, strict=True)) if settings.export_corrected else None
    cohort = join_samples_to_results(results, results.inputs, by_name)
    groups = list_groups(results)
    shared = results.directory, settings.export, groups
    medians = map_items(context, "export", dict(zip(names, cohort, strict=True)), _export_sample, shared)
    with context.timer("export"):
        write_median_table(results, build_median_table(results, groups.names, medians))
        if not_finite := sum(result.not_finite for result in medians.values()):
            suffix = (
                ", and exports hold 0 for NaN and a finite number for infinity" * settings.export_corrected
            )
            logger.warning(
                "%d marker values are not finite. The medians leave them out%s.", not_finite, suffix
            )
        if "h5ad" in settings.export:
            from dgcytof.export.annotations import get_categories, get_run_metadata
            from dgcytof.export.embedding import fit_embedding
            from dgcytof.export.h5ad import write_h5ad

            metadata = get_run_metadata(results) | {"corrected": settings.export_corrected}
            path, embedding = (
                results.directory / EXPORTS["h5ad"],
                fit_embedding(results, cohort, context.backend),
            )
            write_h5ad(path, cohort, get_categories(results), metadata, embedding)


def _export_sample(
    directory: Path, formats: Sequence[str], groups: CountedGroups, labelled: LabelledSample
) -> Medians:
    if "fcs" in formats:
        from dgcytof.export.labelled_fcs import write_labelled_fcs

        write_labelled_fcs(directory / EXPORTS["fcs"] / f"{labelled.cells.stem}.fcs", labelled)
    if "csv" in formats:
        from dgcytof.export.table import write_table

        write_table(directory / EXPORTS["csv"] / f"{labelled.cells.stem}.csv", labelled)
    return compute_sample_medians(labelled, groups, directory, CpuBackend())
