"""The last stages of annotate: the sampled cells, the tables, the cells files and the facts for run.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from operator import ior
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.execution.map_reduce import map_reduce
from dgcytof.execution.run_context import RunContext
from dgcytof.io import result_files
from dgcytof.io.cells_file import RESULT_COLUMNS
from dgcytof.io.model_file import save_model
from dgcytof.io.run_signature import compute_digest
from dgcytof.io.safe_text import make_file_stems
from dgcytof.stages.backgating import BackgatingCells, compute_quota, merge_cells
from dgcytof.stages.cohort_summary import CohortSampler, CohortSummary
from dgcytof.workflows.annotate.annotator import Annotator
from dgcytof.workflows.annotate.marker_quality import write_marker_quality
from dgcytof.workflows.annotate.run_state import RunState
from dgcytof.workflows.annotate.tables import ResultTables
from dgcytof.workflows.annotate.writing import (
    CellsFile,
    get_marker_columns,
    select_undecoded_cells,
    write_cells_files,
    write_sampled_cells,
)


def write_tables(
    context: RunContext,
    run: RunState,
    annotator: Annotator,
    sampler: CohortSampler,
    summary: CohortSummary,
    failures: Mapping[str, str],
    directory: Path,
) -> ResultTables:
    groups, names = sampler.groups, [item.sample.name for item in annotator.samples]
    with context.timer("sample"):
        cells, weights = replace(sampler, pool_size=0).select_by_group(summary)
        write_sampled_cells(directory / result_files.SAMPLED_CELLS, cells, weights, groups, run.model, names)
    with context.timer("tables"):
        index_by_name = {name: index for index, name in enumerate(names)}
        as_given = [index_by_name[sample.name] for sample in run.samples if sample.name not in failures]
        counts = sampler.get_count_matrix(summary, len(names))
        members = [cells.take(cells.cluster == index) for index in range(len(groups.clusters))]
        members = [item.take(np.argsort(item.sample, kind="stable")) for item in members]
        tables = ResultTables(
            model=run.model,
            groups=groups,
            samples=[annotator.samples[index].sample for index in as_given],
            alignments=[annotator.samples[index].alignment for index in as_given],
            counts=counts[as_given],
            members=members,
            corrected_values=[annotator.correct_values(item, CpuBackend()) for item in members],
            failures=[(sample, failures[sample.name]) for sample in run.samples if sample.name in failures],
            backgating_cells=select_undecoded_cells(annotator, cells, weights)
            if run.settings.report.enabled
            else {},
        )
        tables.write(directory)
        given_names = [sample.name for sample in tables.samples]
        write_marker_quality(
            directory / result_files.MARKER_QUALITY, run.model, given_names, tables.alignments
        )
        save_model(run.model, directory / result_files.MODEL)
    return tables


def write_cells(
    context: RunContext,
    run: RunState,
    annotator: Annotator,
    tables: ResultTables,
    is_calibrated: bool,
    directory: Path,
) -> dict[str, dict[str, Any]]:
    """Return each sample's entry in run.json. For a report, also fill `tables.backgating_cells`."""
    is_plotted = (tables.population_counts[:, :-2] > 0) & run.settings.report.enabled
    plotted_codes = {
        item.name: np.flatnonzero(row) for item, row in zip(tables.samples, is_plotted, strict=True)
    }
    keys = [compute_digest(item.key, annotator.device_name, RESULT_COLUMNS) for item in annotator.samples]
    cohort_key, samples = compute_digest(keys), [item.sample for item in annotator.samples]
    clustered = {
        item.name for item, row in zip(tables.samples, tables.cluster_counts, strict=True) if row.any()
    }
    files, facts, stems = [], {}, make_file_stems(sample.name for sample in samples)
    for index, (sample, stem, key) in enumerate(zip(samples, stems, keys, strict=True)):
        content = compute_digest(key, cohort_key) if is_calibrated or sample.name in clustered else key
        path = result_files.get_cells_path(directory, stem)
        identical_path = run.find_reusable_cells(sample.name, content)
        files.append(CellsFile(index, sample.source.events, path, identical_path, plotted_codes[sample.name]))
        facts[sample.name] = {
            "stem": stem,
            "input": run.signature.identities[sample.name],
            "content": content,
        }
    (directory / result_files.CELLS).mkdir()
    files.sort(key=lambda file: -file.event_count)
    quota, plotted = compute_quota(is_plotted), tables.backgating_cells
    shared = annotator, tables.groups, tables.parents, quota
    decoded: dict[str, BackgatingCells] = map_reduce(
        context, "write", files, write_cells_files, shared, ior, {}
    )
    plotted |= decoded | {
        name: merge_cells([cells, *filter(None, [decoded.get(name)])], quota)
        for name, cells in plotted.items()
    }
    return facts


def describe_results(
    run: RunState,
    tables: ResultTables,
    sample_facts: dict[str, dict[str, Any]],
    failures: Mapping[str, str],
) -> dict[str, Any]:
    corrections = {}
    for sample, alignment in zip(tables.samples, tables.alignments, strict=True):
        facts = sample_facts[sample.name]
        if alignment.correction is not None:
            curves = alignment.correction.to_json()
            corrections[facts.setdefault("correction", compute_digest(curves))] = curves
        if alignment.gate_offsets is not None:
            facts["gate_offsets"] = alignment.gate_offsets
    counts = dict(zip((sample.name for sample in tables.samples), tables.counts.tolist(), strict=True))
    return {
        "run_id": compute_digest(run.signature.parameters, counts),
        "events": int(tables.status_counts.sum()),
        "failed": dict(sorted(failures.items())),
        "populations": tables.groups.populations,
        "parents": tables.parents,
        "cofactor": run.model.cofactor,
        "marker_columns": get_marker_columns(run.model),
        "sheet_columns": list(tables.sheet_columns.values()),
        "samples": {sample.name: sample_facts[sample.name] for sample in tables.samples},
        "corrections": corrections,
    }
