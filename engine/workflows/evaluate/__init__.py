"""Cross-validate the whole method on a gated reference."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dgcytof.backends import Workload, select_client_backend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import SettingsError
from dgcytof.core.progress import track_progress
from dgcytof.core.samples import Reference
from dgcytof.execution.factory import open_executor
from dgcytof.io.output_directory import OutputDirectory, open_output_directory
from dgcytof.io.result_files import REPORT
from dgcytof.io.run_signature import build_run_signature, compute_reference_digest, write_recipe
from dgcytof.stages.folds import Split, split_reference
from dgcytof.workflows.evaluate.evaluation import FILES, METRICS, Evaluation, write_evaluation
from dgcytof.workflows.evaluate.held_out import Trial, TrialResult, run_trial
from dgcytof.workflows.evaluate.scores import Predictions, score_hidden_population, score_predictions
from dgcytof.workflows.jobs import group_by

__all__ = ["Evaluation", "evaluate", "evaluate_many"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Plan:
    """The trials of jobs that share their models: one per fold, then one per hidden population."""

    jobs: Sequence[tuple[Path, Settings]]
    split: Split
    trials: list[Trial]
    notes: list[str]


def evaluate(
    reference: Reference,
    out: Path,
    settings: Settings,
    input_paths: Sequence[Path] = (),
    group: str | None = None,
) -> Evaluation:
    return evaluate_many(reference, [(out, settings)], input_paths, group)[0]


def evaluate_many(
    reference: Reference,
    jobs: Sequence[tuple[Path, Settings]],
    input_paths: Sequence[Path] = (),
    group: str | None = None,
) -> list[Evaluation]:
    """Evaluate each job's settings into its directory, on the first job's workers, training no model twice.

    `group` is the column that the user named for `reference.groups`. No fold may then divide a group.
    """
    first_settings = jobs[0][1]
    backend = select_client_backend(first_settings)
    plans = [
        _plan_trials(reference, shared, group)
        for shared in group_by(jobs, lambda job: (job[1].training, repr(job[1].evaluate)))
    ]
    trials = [trial for plan in plans for trial in plan.trials]
    with ExitStack() as stack:
        outputs, reference_digest = {}, compute_reference_digest(reference)
        for directory, settings in jobs:
            signature = build_run_signature(settings, command="evaluate", reference=reference_digest)
            output = stack.enter_context(open_output_directory(directory, "evaluate", settings.overwrite))
            output.begin(signature, [*FILES, *[REPORT] * settings.report.enabled], input_paths)
            write_recipe(output.staging_directory, signature)
            outputs[directory] = output
        workers = stack.enter_context(
            open_executor(first_settings, backend, Workload(job_count=len(trials), is_training=True))
        )
        logger.info(
            "Training %d models on %s, with %s.", len(trials), backend.description, workers.description
        )
        results = {}
        with track_progress("Cross-validating", len(trials)) as advance:
            for trial, variant_results in workers.map_unordered(run_trial, trials, reference):
                results[trial] = variant_results
                advance(1)
                for plan in plans:
                    if all(trial in results for trial in plan.trials):
                        _commit_scores(
                            reference, plan, outputs, [results.pop(trial) for trial in plan.trials]
                        )
    return [Evaluation(directory) for directory, _ in jobs]


def _plan_trials(reference: Reference, jobs: Sequence[tuple[Path, Settings]], group: str | None) -> _Plan:
    variants = tuple(settings for _, settings in jobs)
    options = variants[0].evaluate

    def build_split(fold_count: int) -> Split:
        split = split_reference(
            reference, fold_count, variants[0].seed, whole_samples=options.split == "auto"
        )
        if group is not None and split.unit != "group":
            raise SettingsError(
                f"--group {group} needs evaluate.split=auto, and at least two groups that share most gated "
                f"cells' populations; the reference has {len(set(reference.groups or ()))}. Choose another "
                "column, or omit --group."
            )
        return split

    split = build_split(options.folds)
    trials = [Trial(split.fold == fold, variants) for fold in range(split.fold_count)]
    notes = []
    if options.hide:
        if not all(settings.discovery.enabled for settings in variants):
            raise SettingsError("evaluate.hide=true tests discovery, so it needs discovery.enabled=true.")
        is_test, is_gated = build_split(2).fold == 0, reference.label != NONE
        test_sizes = np.bincount(reference.label[is_test & is_gated], minlength=len(reference.populations))
        trained_codes = np.unique(reference.label[~is_test & is_gated])
        candidates = np.flatnonzero(test_sizes >= options.hide_min_cells)
        hidden_codes = [int(code) for code in candidates if np.count_nonzero(trained_codes != code) >= 2]
        trials += [Trial(is_test, variants, code) for code in hidden_codes]
        if len(hidden_codes) < len(test_sizes):
            notes.append(
                f"{len(hidden_codes)} of the {len(test_sizes)} populations were hidden: those that have "
                f"at least {options.hide_min_cells} cells in the test half, and leave two to train on."
            )
    return _Plan(jobs, split, trials, notes)


def _commit_scores(
    reference: Reference, plan: _Plan, outputs: dict[Path, OutputDirectory], by_trial: list[list[TrialResult]]
) -> None:
    for (directory, settings), results in zip(plan.jobs, zip(*by_trial, strict=True), strict=True):
        predictions = Predictions.from_folds(results[: plan.split.fold_count])
        summary, curves = score_predictions(reference, plan.split, predictions)
        summary["notes"] += plan.notes
        if settings.evaluate.hide:
            summary["hidden"] = [
                score_hidden_population(reference, trial.hidden_code, result)
                for trial, result in zip(plan.trials, results, strict=True)
                if trial.hidden_code is not None
            ]
        output = outputs[directory]
        write_evaluation(output.staging_directory, reference, plan.split.fold, predictions, summary, curves)
        if settings.report.enabled:
            from dgcytof.report import write_evaluation_page

            write_evaluation_page(output.staging_directory)
        output.commit(markers=[METRICS])
