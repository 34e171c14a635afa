"""One `preprocess` run: its passes over the events in order, and the commit of what they wrote."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.backends import Backend
from dgcytof.conf.settings import Settings, get_thread_count
from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.progress import StageTimer
from dgcytof.execution.map_reduce import SampleReadError, map_reduce
from dgcytof.execution.partitions import split_rows
from dgcytof.execution.run_context import RunContext, open_run_context
from dgcytof.io.metadata.spillover_sheet import write_spillover_sheet
from dgcytof.io.output_directory import OutputDirectory, open_output_directory
from dgcytof.io.result_files import REPORT, SAMPLES
from dgcytof.io.run_signature import RunSignature, build_run_signature, compute_digest
from dgcytof.io.safe_text import make_file_stems
from dgcytof.io.validation_report import ValidationReport
from dgcytof.kernels.preprocessing import REASONS
from dgcytof.workflows.preprocess.assignment import Assigner, EventCounts, add_counts
from dgcytof.workflows.preprocess.compensation import estimate_from_single_stains, prepare_compensation
from dgcytof.workflows.preprocess.debarcoding import check_pieces, fit_debarcoder
from dgcytof.workflows.preprocess.inputs import OpenedInputs, PreprocessOptions, open_all_inputs
from dgcytof.workflows.preprocess.normalisation import normalise_cohort
from dgcytof.workflows.preprocess.raw_files import COMPENSATED_KEYWORD, DEBARCODED_KEYWORD, NORMALISED_KEYWORD
from dgcytof.workflows.preprocess.result import (
    BARCODES,
    BASELINE,
    EVENTS,
    FCS,
    FILES,
    SPILLOVER,
    PreprocessedCohort,
)
from dgcytof.workflows.preprocess.summaries import write_summaries
from dgcytof.workflows.preprocess.writing import OutputSample, write_samples

logger = logging.getLogger(__name__)


def preprocess(
    sources: Sequence[Any], out: Path, options: PreprocessOptions, settings: Settings
) -> PreprocessedCohort:
    timer, report = StageTimer(), ValidationReport()
    with open_output_directory(out, "preprocess", settings.overwrite) as output:
        try:
            with timer("open"):
                inputs = open_all_inputs(sources, options, report)
                if inputs.single_stains:
                    inputs = inputs._replace(spillover=estimate_from_single_stains(inputs.single_stains))
                input_paths = [*(file.source.path for file in inputs.files), *options.paths]
                output.begin(_build_signature(inputs, settings), _list_outputs(inputs, settings), input_paths)
            report.log_notes()
            with open_run_context(settings, [file.sample for file in inputs.files], timer) as context:
                _check_device(context.backend)
                result = _process_events(context, inputs, options, output, report)
        except SampleReadError as error:
            raise InputError("\n".join(error.messages.values())) from None
        with timer("commit"):
            output.commit(markers=[SAMPLES], thread_count=get_thread_count(settings))
    logger.info("Wrote the samples to %s in %.1f s.", out / FCS, timer.total)
    return result


def _check_device(backend: Backend) -> None:
    if backend.name == "cuda":
        from dgcytof.backends.check_cache import require_agreement_once
        from dgcytof.stages.preprocess.device_check import check_preprocessing

        require_agreement_once(backend, "preprocess", check_preprocessing)


def _list_sample_names(inputs: OpenedInputs) -> list[str]:
    return inputs.key.samples if inputs.key else [file.sample.name for file in inputs.files]


def _list_sample_files(inputs: OpenedInputs) -> list[str]:
    return [f"{FCS}/{stem}.fcs" for stem in make_file_stems(_list_sample_names(inputs))]


def _list_event_tables(inputs: OpenedInputs) -> list[str]:
    return [f"{EVENTS}/{stem}.parquet" for stem in make_file_stems(file.sample.name for file in inputs.files)]


def _list_outputs(inputs: OpenedInputs, settings: Settings) -> list[str]:
    optional = {BARCODES: inputs.key, SPILLOVER: inputs.spillover, REPORT: settings.report.enabled}
    names = [
        FCS,
        EVENTS,
        SAMPLES,
        FILES,
        BASELINE,
        *(name for name, is_written in optional.items() if is_written),
    ]
    return names + _list_sample_files(inputs) + _list_event_tables(inputs)


def _build_signature(inputs: OpenedInputs, settings: Settings) -> RunSignature:
    key, spillover = inputs.key, inputs.spillover
    return build_run_signature(
        settings,
        [file.sample for file in inputs.files],
        exclude=[field.name for field in fields(settings) if field.name != "preprocess"],
        beads=list(inputs.bead_sets.values()),
        baseline=inputs.baseline and compute_digest(inputs.baseline),
        key=key and compute_digest(key.samples, key.masses, key.codes.tolist(), key.cutoffs.tolist()),
        spillover=spillover and compute_digest(*spillover[:2], spillover.fractions.tolist()),
    )


def _process_events(
    context: RunContext,
    inputs: OpenedInputs,
    options: PreprocessOptions,
    output: OutputDirectory,
    report: ValidationReport,
) -> PreprocessedCohort:
    files, key, settings = inputs.files, inputs.key, context.settings
    directory, scratch_directory, matrices = output.staging_directory, output.create_scratch_directory(), None
    if inputs.spillover:
        source = options.single_stains or options.spillover
        origin = str(source) if isinstance(source, Path) else "the spillover sheet"
        matrices = prepare_compensation(context, files, inputs.spillover, origin, report)
        write_spillover_sheet(directory / SPILLOVER, inputs.spillover)
    normalisation = normalise_cohort(context, inputs, scratch_directory, report)
    model = fit_debarcoder(context, files, normalisation.files, key, report) if key else None

    masses, device = key.masses if key else [], context.device.name
    assigner = Assigner(files, normalisation, masses, model, scratch_directory, device, settings.chunk_size)
    partitions = split_rows([file.sample for file in files])
    counts = map_reduce(
        context,
        "assign",
        partitions,
        Assigner.assign_partitions,
        [assigner],
        add_counts,
        assigner.create_counts(),
        True,
    )
    samples = _plan_samples(inputs, assigner, counts, directory, report)

    steps = {
        NORMALISED_KEYWORD: normalisation.baseline,
        DEBARCODED_KEYWORD: key,
        COMPENSATED_KEYWORD: matrices,
    }
    keywords = {keyword: "True" for keyword, step in steps.items() if step}
    table_paths = [directory / name for name in _list_event_tables(inputs)]
    write_samples(context, assigner, samples, counts.kept, matrices, keywords, table_paths)
    warnings = write_summaries(context, directory, inputs, assigner, samples, counts, report)
    removed = dict(zip(REASONS, np.sum(list(counts.removed.values()), axis=0).tolist(), strict=True))
    event_count = sum(file.event_count for file in files)
    return PreprocessedCohort(
        output.path,
        sum(sample.event_count > 0 for sample in samples),
        event_count,
        removed,
        warnings,
        context.timer.seconds,
    )


def _plan_samples(
    inputs: OpenedInputs, assigner: Assigner, counts: EventCounts, directory: Path, report: ValidationReport
) -> list[OutputSample]:
    """Return every sample, with or without events."""
    kept = np.zeros((len(inputs.files), assigner.barcode_count), np.int64)
    for partition, sizes in counts.kept.items():
        kept[partition.sample_index] += sizes
    if inputs.key:
        check_pieces(inputs.files, assigner.normalisation.time_ranges, kept, report)
    sizes_by_sample = kept.sum(axis=0 if inputs.key else 1).tolist()
    columns = zip(_list_sample_names(inputs), _list_sample_files(inputs), sizes_by_sample, strict=True)
    samples = [
        OutputSample(name, directory / path, 0 if inputs.key else index, size)
        for index, (name, path, size) in enumerate(columns)
    ]
    if empty := [sample.name for sample in samples if not sample.event_count]:
        report.add_warning(format_list(empty, 20), "no event is kept, so no FCS file is written")
    return samples
