"""`--multirun`: a job for each combination of settings. Work that jobs share is done once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dgcytof.backends import Workload, select_client_backend
from dgcytof.conf.compose import check_method
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import STATUSES
from dgcytof.core.errors import DgcytofError
from dgcytof.core.model import Model
from dgcytof.core.progress import track_progress
from dgcytof.core.samples import Reference, Sample
from dgcytof.execution.factory import open_executor
from dgcytof.io.cohort import open_samples
from dgcytof.io.model_file import save_model
from dgcytof.io.output_directory import open_output_directory
from dgcytof.io.result_files import MODEL
from dgcytof.io.run_signature import build_run_signature, compute_reference_digest
from dgcytof.results import Results
from dgcytof.workflows.annotate import annotate
from dgcytof.workflows.evaluate import evaluate_many
from dgcytof.workflows.jobs import get_task_settings, group_by, suppress_logging
from dgcytof.workflows.sweep.table import Job, Row, Sweep, plan_jobs, run_groups
from dgcytof.workflows.train import drop_constant_markers, train

__all__ = ["Sweep", "plan_jobs", "sweep_annotate", "sweep_evaluate", "sweep_sequentially", "sweep_train"]

logger = logging.getLogger(__name__)

Reader = Callable[[Settings], Reference]


def sweep_train(jobs: list[Job], out: Path, read_reference: Reader, input_paths: Sequence[Path]) -> Sweep:
    def run_group(group: list[Job]) -> list[Row]:
        first_settings = group[0].settings
        reference = drop_constant_markers(read_reference(first_settings))
        training_groups = group_by(group, lambda job: job.settings.training)
        rows, outputs, reference_digest = {}, {}, compute_reference_digest(reference)
        with ExitStack() as stack:
            for job in group:
                signature = build_run_signature(job.settings, reference=reference_digest)
                output = stack.enter_context(
                    open_output_directory(out / job.name, "train", job.settings.overwrite)
                )
                output.begin(signature, [MODEL])
                outputs[job.name] = output
            backend = select_client_backend(first_settings)
            workers = stack.enter_context(
                open_executor(
                    first_settings, backend, Workload(job_count=len(training_groups), is_training=True)
                )
            )
            advance = stack.enter_context(track_progress("Training", len(training_groups)))
            for training_group, model in workers.map_unordered(_train_model, training_groups, reference):
                for job in training_group:
                    save_model(model, outputs[job.name].staging_directory / MODEL)
                    outputs[job.name].commit()
                    rows[job.name] = _get_model_scores(model)
                advance(1)
        return [rows[job.name] for job in group]

    return run_groups("train", jobs, _get_sharing_key, out, run_group, input_paths)


def _train_model(reference: Reference, jobs: list[Job]) -> Model:
    settings = get_task_settings(jobs[0].settings)
    with suppress_logging():
        return train(reference, None, settings, select_client_backend(settings))


def sweep_evaluate(
    jobs: list[Job], out: Path, read_reference: Reader, input_paths: Sequence[Path], group_column: str | None
) -> Sweep:
    def run_group(group: list[Job]) -> list[Row]:
        targets = [(out / job.name, job.settings) for job in group]
        return [
            evaluation.headline
            for evaluation in evaluate_many(
                read_reference(group[0].settings), targets, input_paths, group_column
            )
        ]

    return run_groups("evaluate", jobs, _get_sharing_key, out, run_group, input_paths)


def sweep_annotate(
    jobs: list[Job], out: Path, inputs: list[Any], model: Model, panel: Any, sheet: Any
) -> Sweep:
    for job in jobs:
        check_method(job.values, model.settings)

    def run_group(group: list[Job]) -> list[Row]:
        first_settings = group[0].settings
        with TemporaryDirectory(prefix=".staging-", dir=out.absolute()) as staging:
            samples = open_samples(inputs, model, first_settings, Path(staging), panel=panel, sheet=sheet)
            targets = [(out.absolute() / job.name, job.settings) for job in group]
            with track_progress("Annotating", len(targets)) as advance:
                if len(targets) == 1:
                    return [_annotate_job(samples, model, targets[0])]
                return _annotate_in_parallel(samples, model, targets, advance)

    return run_groups("annotate", jobs, _get_sharing_key, out, run_group)


def _annotate_in_parallel(
    samples: list[Sample], model: Model, targets: list[tuple[Path, Settings]], advance: Callable[[int], None]
) -> list[Row]:
    """Run one job per GPU or Dask worker, or divide the local cores among threads, which start faster."""
    first_settings = targets[0][1]
    backend = select_client_backend(first_settings)
    threads_per_job = 1
    if (
        not first_settings.scheduler
        and not (worker_plan := backend.plan_workers(first_settings, Workload())).create_cluster
    ):
        threads_per_job = max(1, worker_plan.worker_count // len(targets))
    tasks = [(directory, get_task_settings(settings, threads_per_job)) for directory, settings in targets]
    rows = {}
    with open_executor(first_settings, backend, Workload(job_count=len(tasks))) as workers:
        for (directory, _), row in workers.map_unordered(_annotate_job, tasks, samples, model):
            rows[directory] = row
            advance(1)
    return [rows[directory] for directory, _ in targets]


def _annotate_job(samples: list[Sample], model: Model, task: tuple[Path, Settings]) -> Row:
    try:
        with suppress_logging():
            results = annotate(samples, model, *task)
    except DgcytofError as error:
        return {"error": str(error)}
    counts = {name: int(results.samples[name].sum()) for name in STATUSES}
    events = sum(counts.values())
    return {
        "events": events,
        **{name: count / max(events, 1) for name, count in counts.items()},
        "novel_clusters": len(results.populations) - len(model.populations),
        "seconds": results.run["seconds"]["total"],
        "error": " ".join(results.failed.values()) or None,
    }


def sweep_sequentially(
    command: str, jobs: list[Job], out: Path | None, run_command: Callable[..., Any]
) -> Sweep:
    """Run the jobs one at a time, for commands that share no work or use all workers themselves."""

    def run_group(group: list[Job]) -> list[Row]:
        (job,) = group
        output_argument = (
            {}
            if out is None
            else {"out": out / job.name / (MODEL if command in ("train", "promote") else "")}
        )
        result = run_command(**output_argument, **job.values)
        if isinstance(result, Model):
            return [_get_model_scores(result)]
        if isinstance(result, Results):
            return [
                {"populations": len(result.populations), "error": " ".join(result.failed.values()) or None}
            ]
        logger.info("%s", result)
        return [getattr(result, "headline", {}) | {"error": None if result.ok else "A check failed."}]

    return run_groups(command, jobs, lambda job: job.name, out, run_group)


def _get_sharing_key(job: Job) -> tuple[object, ...]:
    """Jobs with the same key read the same values, and request the same workers."""
    return job.settings.reading, job.settings.device, job.settings.workers, job.settings.scheduler


def _get_model_scores(model: Model) -> Row:
    scores = {name: model.summary[name] for name in ("weighted_f1", "macro_f1")}
    return {"populations": len(model.populations), **scores}
