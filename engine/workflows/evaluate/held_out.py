"""One trial of an evaluation: train on some cells, and run `annotate` on the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dgcytof.backends import select_backend
from dgcytof.conf.settings import ReportSettings, Settings
from dgcytof.core.cells import NONE, STATUSES, Status
from dgcytof.core.errors import OutputError
from dgcytof.core.samples import Reference, Sample
from dgcytof.io.tables.memory import ArraySource
from dgcytof.results import Results
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.folds import select_cells
from dgcytof.stages.metrics import expand_log_odds
from dgcytof.workflows.annotate import annotate
from dgcytof.workflows.fit import fit_model
from dgcytof.workflows.jobs import get_task_settings, suppress_logging


@dataclass(frozen=True, eq=False)
class Trial:
    """`is_test` masks the held-out cells. All `variants` of the settings train the same model.

    `hidden_code` is a population to leave out of training.
    """

    is_test: np.ndarray
    variants: tuple[Settings, ...]
    hidden_code: int | None = None


@dataclass(frozen=True)
class TrialResult:
    """The labels of the held-out `rows`, in the whole reference's population codes.

    `cluster` indexes `clusters`. `log_odds` is cells x populations, or None if a population was hidden.
    `parent` indexes the reference's parent gates, and is None if it has none.
    """

    rows: np.ndarray
    best_match: np.ndarray
    population: np.ndarray
    status: np.ndarray
    cluster: np.ndarray
    clusters: tuple[str, ...] = ()
    log_odds: np.ndarray | None = None
    parent: np.ndarray | None = None


def run_trial(reference: Reference, trial: Trial) -> list[TrialResult]:
    """Return a result for each of `trial.variants`."""
    backend, populations = select_backend(trial.variants[0].device, thread_count=1), reference.populations
    is_training = ~trial.is_test
    if trial.hidden_code is not None:
        is_training &= reference.label != trial.hidden_code
    training, trained_codes = select_cells(reference, is_training)
    rows = np.flatnonzero(trial.is_test)
    rows = rows[np.argsort(reference.sample[rows], kind="stable")]
    if len(trained_codes) == 1 < len(populations):  # No classifier is needed for one population.
        label, status, cluster = (np.full(len(rows), code) for code in (trained_codes[0], Status.KNOWN, NONE))
        log_odds = np.zeros((len(rows), len(populations)), np.float32)
        parent = np.full(len(rows), NONE) if reference.parents else None
        return [TrialResult(rows, label, label, status, cluster, (), log_odds, parent)] * len(trial.variants)

    sample_codes, starts = np.unique(reference.sample[rows], return_index=True)
    sample_values = np.split(reference.values[rows], starts[1:])
    samples = [
        Sample(
            reference.samples[code],
            ArraySource(values, reference.markers),
            tuple(range(len(reference.markers))),
            "arcsinh",
            batch=reference.batches[code] if reference.batches else None,
        )
        for code, values in zip(sample_codes, sample_values, strict=True)
    ]
    trial_results = []
    with suppress_logging():
        model = fit_model(training, trial.variants[0], backend)
        for variant in trial.variants:
            settings = replace(
                get_task_settings(variant), report=ReportSettings(False), export=[], clean=False
            )
            with TemporaryDirectory(prefix="dgcytof-") as directory:
                try:
                    results = annotate(samples, model, Path(directory), settings)
                except OutputError as error:
                    raise OutputError(
                        f"{directory}: this temporary directory cannot be written. Free some space there, or "
                        "set TMPDIR to another file system."
                    ) from error
                clusters = tuple(results.clusters["cluster"])
                codes = read_label_codes(
                    results, best_match=populations, population=populations, status=STATUSES, cluster=clusters
                )
                if model.parents:
                    codes |= read_label_codes(results, parent=model.parent_gates)
            result = TrialResult(rows=rows, clusters=clusters, **codes)
            if trial.hidden_code is None:
                classifier = Classifier(backend, model)
                logits = [
                    _compute_logits(classifier, results, sample.name, values)
                    for sample, values in zip(samples, sample_values, strict=True)
                ]
                result = replace(
                    result, log_odds=expand_log_odds(np.concatenate(logits), trained_codes, len(populations))
                )
            trial_results.append(result)
    return trial_results


def _compute_logits(classifier: Classifier, results: Results, name: str, values: np.ndarray) -> np.ndarray:
    """Return the logits of a sample's `values`, as its run aligned them."""
    if correction := results.correction(name):
        values = correction.apply(classifier.backend, values)
    return classifier.score_values(values, results.run["samples"][name].get("gate_offsets")).logits


def read_label_codes(results: Results, **categories: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the named columns of all samples, in input order, as indices into their `categories` or NONE."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    paths = map(results.cells_path, results.run["samples"])
    table = pa.concat_tables(pq.read_table(path, columns=list(categories)) for path in paths)
    return {
        column: pc.index_in(table[column].cast(pa.string()), pa.array(names, pa.string()))
        .fill_null(NONE)
        .to_numpy()
        for column, names in categories.items()
    }
