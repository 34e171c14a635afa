"""`dgcytof cluster`: cluster a pool of a cohort's cells, fit a model to it, and label the cohort."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_count
from dgcytof.core.model import Model
from dgcytof.core.progress import StageTimer, track_progress
from dgcytof.execution.run_context import RunContext, open_run_context
from dgcytof.io import result_files
from dgcytof.io.output_directory import open_output_directory
from dgcytof.io.safe_text import write_csv
from dgcytof.report.naming import PHENOTYPES, PHENOTYPES_FILE, get_phenotypes, get_run_tag
from dgcytof.results import Results
from dgcytof.stages.clustering.agglomeration import cluster_cells
from dgcytof.stages.discovery.phenotype import PhenotypeDescriber
from dgcytof.workflows.annotate.run import annotate_samples, open_inputs
from dgcytof.workflows.fit import fit_model
from dgcytof.workflows.unlabelled.fitting import CellPool, shorten_training
from dgcytof.workflows.unlabelled.pooling import draw_pool

logger = logging.getLogger(__name__)


def cluster(
    inputs: Sequence[Any], out: Path, settings: Settings, panel: Any = None, sheet: Any = None
) -> Results:
    """Write what `annotate` writes to `out`, with the populations `cluster_1`, `cluster_2`, ... by size."""
    timer = StageTimer()
    with open_output_directory(Path(out), "annotate", settings.overwrite) as output:
        with timer("open"):
            samples = open_inputs(inputs, None, settings, output, panel, sheet)
        output.check_replaceable(name for name in [PHENOTYPES_FILE] if name not in output.manifest.files)
        settings = _derive_settings(settings)
        with open_run_context(settings, samples, timer) as context:
            pool, _ = draw_pool(context, samples)  # Labelling reports the unreadable samples.
            model, medians = _fit_cluster_model(context, pool)
        write_phenotypes = partial(_write_phenotypes, model, medians)
        return annotate_samples(
            output, samples, model, settings, [panel, sheet], timer, write_phenotypes, pool.corrections
        )


def _derive_settings(settings: Settings) -> Settings:
    """Every cell gets a cluster, so none may be left unassigned, withheld or to discovery."""
    settings = shorten_training(settings)
    return replace(
        settings,
        method=replace(
            settings.method, far=0.0, calibration=replace(settings.method.calibration, against="reference")
        ),
        discovery=replace(settings.discovery, enabled=False),
        alignment=replace(settings.alignment, withhold=False),
    )


def _fit_cluster_model(context: RunContext, pool: CellPool) -> tuple[Model, np.ndarray]:
    """Return the model, and its clusters' marker medians."""
    settings, count = context.settings, context.settings.cluster.count
    with threadpool_limits(1), track_progress("Clustering", 2) as advance:
        with context.timer("cluster"):
            label = cluster_cells(context.backend, pool.values, pool.weights, count, settings.seed)
        if (found_count := int(label.max()) + 1) < (count or 2):
            raise InputError(
                f"The cells are too few or too alike for {count or 2} clusters: they form "
                f"{format_count(found_count, 'distinct group')}. Lower cluster.count, or check the markers "
                "with dgcytof inspect."
            )
        advance(1)
        names = tuple(f"cluster_{number}" for number in range(1, found_count + 1))
        with context.timer("train"):
            model = fit_model(
                pool.build_reference(label, names), settings, context.backend, advance, pool.weights
            )
        describer = PhenotypeDescriber([item.marker for item in pool.markers], pool.values, pool.weights)
        medians = _compute_medians(pool, label)
        phenotypes = dict(zip(names, map(describer.describe_phenotype, medians), strict=True))
    logger.info(
        "Found %d clusters%s. %s has their phenotypes; name and merge them there or in the report.",
        *(found_count, "" if count else " (cluster.count=N sets another number)", PHENOTYPES_FILE),
    )
    return replace(model, summary={PHENOTYPES: phenotypes}), medians


def _compute_medians(pool: CellPool, label: np.ndarray) -> np.ndarray:
    return np.array(
        [
            np.quantile(pool.values[rows], 0.5, axis=0, weights=pool.weights[rows], method="inverted_cdf")
            for rows in (label == index for index in range(label.max() + 1))
        ]
    )


def _write_phenotypes(model: Model, medians: np.ndarray, results: Results) -> None:
    """Write a table that is also a sheet for `promote`, once its `name` column is filled in."""
    names, phenotypes = model.populations, get_phenotypes(model)
    counts = results.counts.loc[list(names)].sum(axis=1).to_numpy(np.int64)
    columns = result_files.make_unique_names((f"median_{channel.marker}" for channel in model.markers), ())
    table = {
        "cluster": names,
        "name": [None] * len(names),
        "phenotype": phenotypes.values(),
        "cells": counts.tolist(),
        "fraction": (counts / max(counts.sum(), 1)).tolist(),
        **dict(zip(columns, medians.astype(float).round(4).T.tolist(), strict=True)),
        "run": [get_run_tag(results)] * len(names),
    }
    write_csv(results.directory / PHENOTYPES_FILE, table)
