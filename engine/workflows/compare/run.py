"""The stages of compare, in order: design, abundance, medians, state, and the output."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.export.groups import list_groups, read_cell_totals, read_group_counts
from dgcytof.export.median_table import MedianTable
from dgcytof.io.output_directory import open_output_directory
from dgcytof.io.result_files import RECIPE, REPORT
from dgcytof.io.run_signature import RunSignature, write_recipe
from dgcytof.io.safe_text import write_csv
from dgcytof.io.stored_results import StoredResults
from dgcytof.report.naming import get_phenotypes
from dgcytof.stages.comparison.abundance import estimate_abundance_changes
from dgcytof.stages.comparison.design import Design
from dgcytof.stages.comparison.findings import Measurements
from dgcytof.stages.comparison.inference import Estimates
from dgcytof.stages.comparison.state import estimate_state_changes
from dgcytof.workflows.compare.comparison import Comparison
from dgcytof.workflows.compare.medians import load_medians
from dgcytof.workflows.compare.sheet import (
    build_sheet_design,
    check_batches,
    read_sample_columns,
    warn_of_repeated_donors,
)

logger = logging.getLogger(__name__)

ABUNDANCE, STATE, LEFT_OUT = "abundance.csv", "state.csv", "left_out.csv"


class Question(NamedTuple):
    """Columns of the sample sheet, and the level of `by` that the others are compared with."""

    by: str
    baseline: str | None = None
    pair: str | None = None
    covariates: Sequence[str] = ()


def compare(
    results: StoredResults,
    question: Question,
    out: Path,
    settings: Settings,
    sheet: Any = None,
    inputs: Sequence[Any] = (),
) -> Comparison:
    """Test `question` on `results`. `sheet` adds to the run's sample sheet; `inputs` are the run's."""
    options, totals = settings.compare, read_cell_totals(results)
    design, samples, omitted_samples = _plan_comparison(results, question, sheet, totals, settings)
    with open_output_directory(out, "compare", settings.overwrite) as output:
        parameters = {"results": results.run["run_id"], **question._asdict(), "compare": asdict(options)}
        signature = RunSignature(parameters | {"covariates": list(question.covariates)})
        names = [ABUNDANCE, STATE, LEFT_OUT, RECIPE, *[REPORT] * settings.report.enabled]
        output.begin(signature, names, [path for path in (sheet, *inputs) if isinstance(path, Path)])

        groups, counts = list_groups(results), read_group_counts(results).loc[samples]
        counts = counts.reindex(columns=[*groups.names, *["ungated"] * bool(counts["ungated"].any())])
        populations, sizes = list(counts.columns), totals[samples].to_numpy()
        medians, state_error = None, None
        try:
            medians = (
                load_medians(results, groups, samples, inputs, settings, output) if options.state else None
            )
        except InputError as error:
            if STATE in output.manifest.files and not settings.overwrite:
                raise InputError(f"{error}\nThe earlier comparison in {out} is unchanged.") from None
            state_error = (
                f"State is not tested, since its medians need the run's inputs. {error}\nGive the original "
                "files with --inputs, or run annotate again. compare.state=false tests abundance alone."
            )
            logger.error("%s", state_error)
        markers, values, cell_counts = _align_medians(medians, len(samples), populations)
        values[~(cell_counts >= options.min_cells)] = np.nan

        with threadpool_limits(1):  # The number of threads can change a sum's last bit.
            abundance = estimate_abundance_changes(design, counts.to_numpy().T, sizes, options.min_cells)
            by_test = values.reshape(len(samples), -1).T, cell_counts.T.repeat(len(markers), axis=0)
            state = estimate_state_changes(design, *by_test, options.min_cells)
        keys = pd.DataFrame(product(populations, markers), columns=["population", "marker"])
        abundance_table = _build_table(
            pd.DataFrame({"population": populations}), design, abundance, "log2_fold_change"
        )
        state_table = _build_table(keys, design, state, "difference")
        left_out = [("sample", name, reason) for name, reason in omitted_samples.items()]
        left_out += _list_untested("abundance", populations, abundance_table, options.min_cells)
        left_out += _list_untested("state", medians.groups if medians else [], state_table, options.min_cells)
        comparison = Comparison(
            design=design,
            measurements=Measurements(
                samples, populations, markers, counts.to_numpy() / sizes[:, None], values
            ),
            abundance=abundance_table,
            state=state_table,
            left_out=pd.DataFrame(left_out, columns=["kind", "name", "reason"]),
            state_error=state_error,
            fdr=options.fdr,
            min_cells=options.min_cells,
            phenotypes=_collect_phenotypes(results),
            directory=out,
        )

        staging = output.staging_directory
        write_recipe(staging, signature)
        write_csv(staging / ABUNDANCE, comparison.abundance)
        write_csv(staging / LEFT_OUT, comparison.left_out)
        if medians:
            write_csv(staging / STATE, comparison.state)
        if settings.report.enabled:
            from dgcytof.report.comparison import write_comparison_page

            write_comparison_page(staging, comparison)
        output.commit(markers=[ABUNDANCE])
    logger.info("Wrote the comparison to %s.", out)
    return comparison


def _plan_comparison(
    results: StoredResults, question: Question, sheet: Any, totals: pd.Series, settings: Settings
) -> tuple[Design, list[str], dict[str, str]]:
    """Return the design, its samples in order of name, and the reason for each other sample."""
    columns = read_sample_columns(results, sheet).sort_index()
    withheld = results.samples.set_index("sample")["withheld"]
    left_out = {
        name: "could not be read"
        if name in results.failed
        else "is withheld"
        if withheld[name]
        else "has no cells"
        for name in columns.index
        if not totals.get(name)
    }
    columns = columns.drop(index=list(left_out))
    design, samples, left_out = build_sheet_design(columns, *question, left_out)
    if not settings.compare.ignore_batch:
        check_batches(design, columns.loc[samples])
    warn_of_repeated_donors(design, columns.loc[samples])
    if left_out:
        logger.warning("Left out: %s.", format_list(f"{name} {reason}" for name, reason in left_out.items()))
    return design, samples, left_out


def _collect_phenotypes(results: StoredResults) -> dict[str, str]:
    """A description is a phenotype, a semicolon and a comparison. Earlier releases have only the last."""
    described = results.clusters.dropna(subset="description")
    phenotypes = {row.cluster: row.description.partition("; ")[0] for row in described.itertuples()}
    return get_phenotypes(results.model) | phenotypes


def _align_medians(
    medians: MedianTable | None, sample_count: int, populations: list[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the markers, the medians and their cell counts, with NaN for a population that has none."""
    markers = medians.markers if medians else []
    values = np.full((sample_count, len(populations), len(markers)), np.nan)
    cell_counts = np.full(values.shape[:2], np.nan)
    if medians:
        indices = pd.Index(medians.groups).get_indexer(populations)
        is_present = indices >= 0
        values[:, is_present] = medians.values[:, indices[is_present]]
        cell_counts[:, is_present] = medians.cells[:, indices[is_present]]
    return markers, values, cell_counts


def _build_table(keys: pd.DataFrame, design: Design, estimates: Estimates, effect_name: str) -> pd.DataFrame:
    """Return a row for each tested contrast, by contrast and then by ascending p-value."""
    rows, contrasts = np.nonzero(np.isfinite(estimates.p_value))
    order = np.lexsort((estimates.p_value[rows, contrasts], contrasts))
    rows, contrasts = rows[order], contrasts[order]
    columns = {name: values[rows, contrasts] for name, values in estimates._asdict().items()}
    table = keys.iloc[rows].assign(contrast=np.array(design.contrasts, object)[contrasts], **columns)
    return table.rename(columns={"effect": effect_name}).reset_index(drop=True)


def _list_untested(
    kind: str, populations: Sequence[str], table: pd.DataFrame, min_cells: int
) -> list[tuple[str, str, str]]:
    tested = set(table["population"])
    reason = f"has too few samples with at least {min_cells} cells"
    return [(kind, name, reason) for name in populations if name not in tested]
