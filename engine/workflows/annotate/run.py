"""One annotate run: open the inputs, build the results in a staging directory, and commit them."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dgcytof.backends.precompile import precompile_kernels
from dgcytof.conf.settings import Settings, get_thread_count
from dgcytof.core.errors import InputError
from dgcytof.core.model import Model
from dgcytof.core.progress import StageTimer
from dgcytof.core.samples import Sample
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.map_reduce import SampleReadError, retry_with_readable_samples
from dgcytof.execution.run_context import RunContext, open_run_context
from dgcytof.io.cohort import open_samples
from dgcytof.io.input_record import write_input_record
from dgcytof.io.output_directory import OutputDirectory, open_output_directory
from dgcytof.results import Results
from dgcytof.stages.alignment.correction import Correction
from dgcytof.workflows.annotate.log_summary import log_summary
from dgcytof.workflows.annotate.pipeline import StagedResults, annotate_cohort
from dgcytof.workflows.annotate.run_state import RunState
from dgcytof.workflows.annotate.tables import ResultTables

logger = logging.getLogger(__name__)


def annotate(
    inputs: Sequence[Any], model: Model, out: Path, settings: Settings, panel: Any = None, sheet: Any = None
) -> Results:
    """Label `inputs` (paths, tables, or samples that are already open) and write the results to `out`.

    The same call resumes an unfinished run, and the same call with more inputs extends a finished one.
    """
    timer = StageTimer()
    with open_output_directory(Path(out), "annotate", settings.overwrite) as output:
        with timer("open"):
            samples = open_inputs(inputs, model, settings, output, panel, sheet)
        return annotate_samples(output, samples, model, settings, [panel, sheet], timer)


def annotate_samples(
    output: OutputDirectory,
    samples: list[Sample],
    model: Model,
    settings: Settings,
    sheets: Sequence[Any],
    timer: StageTimer,
    write_extras: Callable[[Results], None] | None = None,
    corrections: Mapping[str, Correction | None] | None = None,
) -> Results:
    """`write_extras` may add files to the staged results, before the exports and the report."""
    out = output.path
    with timer("open"):
        run = RunState(output, model, samples, settings, corrections)
    if run.is_complete:
        write_input_record(out, samples)
        logger.info("%s already holds these results. Add overwrite=true to compute them again.", out)
        return Results(out, samples)
    precompiles = settings.discovery.enabled and get_thread_count(settings) > 1
    with (
        precompile_kernels() if precompiles else nullcontext(),
        open_run_context(run.settings, samples, timer) as context,
    ):
        run.begin(sheets)
        staged = _annotate_readable_samples(context, run)
        name, description, _, executor = context.device
        devices = {"backend": name, "device": description, "workers": executor.description}
        facts = {"devices": devices, **staged.facts}
        if write_extras or run.settings.export or settings.report.enabled:
            run.write_run_file(staged.directory, facts, timer)
            results = Results(staged.directory, staged.tables.samples)
            if write_extras:
                write_extras(results)
            _write_exports_and_report(context, results, staged.tables)
    run.commit(staged.directory, facts, timer)
    write_input_record(out, samples)
    CheckpointStore(output.checkpoint_directory).prune(staged.checkpoint_names)
    log_summary(staged.tables, settings.discovery.enabled)
    logger.info("Wrote the results to %s in %.1f s.", out, timer.total)
    return Results(out, samples)


def open_inputs(
    inputs: Sequence[Any],
    model: Model | None,
    settings: Settings,
    output: OutputDirectory,
    panel: Any,
    sheet: Any,
) -> list[Sample]:
    if len(inputs) and all(isinstance(item, Sample) for item in inputs):
        return list(inputs)
    # The output directory may also be an input directory, where its tables are not samples.
    named = {os.path.abspath(item) for item in inputs if isinstance(item, str | os.PathLike)}
    tables = {os.path.abspath(output.path / name) for name in output.manifest.files if "/" not in name}
    return open_samples(
        inputs, model, settings, output.create_scratch_directory(), panel, sheet, ignore=tables - named
    )


def _annotate_readable_samples(context: RunContext, run: RunState) -> StagedResults:
    """Restart from the checkpoints when samples fail. A sample of the earlier results may not fail."""

    def annotate_readable(samples: list[Sample], failures: dict[str, str]) -> StagedResults:
        try:
            return annotate_cohort(context, run, samples, failures)
        except SampleReadError as error:
            if lost := [
                text for name, text in error.messages.items() if name in run.previous.get("samples", ())
            ]:
                raise InputError(
                    "\n".join([*lost, f"The earlier results in {run.output.path} are unchanged."])
                ) from None
            raise

    return retry_with_readable_samples(run.samples, annotate_readable)


def _write_exports_and_report(context: RunContext, results: Results, tables: ResultTables) -> None:
    settings = context.settings
    if settings.export:
        from dgcytof.workflows.annotate.exporting import export_cohort

        export_cohort(context, results, tables)
    if settings.report.enabled:
        with context.timer("report"):
            from dgcytof.report import write_report

            write_report(results, context.backend, settings, tables.backgating_cells)
