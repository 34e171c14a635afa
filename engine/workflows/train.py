"""`dgcytof train`: fit a model, say how far it can be trusted, and save it."""

from __future__ import annotations

import logging
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends import Backend
from dgcytof.conf.settings import Settings, get_thread_count
from dgcytof.core.cells import NONE
from dgcytof.core.message_formatting import format_count
from dgcytof.core.model import Model, Network
from dgcytof.core.progress import track_progress
from dgcytof.core.samples import Reference
from dgcytof.io.model_file import check_model_path, save_model
from dgcytof.stages.classification.reference_summary import get_classes
from dgcytof.stages.classification.training import preload_libraries
from dgcytof.stages.metrics import compute_class_scores, compute_confusion_matrix, count_pairs
from dgcytof.workflows.fit import ReportProgress, fit_model, fit_network, select_held_out

logger = logging.getLogger(__name__)

MIN_RELIABLE_CELLS = 30
MIN_RELIABLE_F1 = 0.9
MAX_TRIAL_BATCHES = 1000
"""Of the network that gives the held-out summary. Its training loop shares the GIL with the model's."""


class Trial(NamedTuple):
    """A network that was not trained on the reference's cells `is_held_out`."""

    network: Network
    is_held_out: np.ndarray


def train(
    reference: Reference,
    out: str | Path | None,
    settings: Settings,
    backend: Backend,
    weight: np.ndarray | None = None,
) -> Model:
    """Fit a model, score it on held-out cells, and save it if `out` is given."""
    if out is not None:
        check_model_path(out, settings.overwrite)
    model, trial = fit_with_trial(reference, settings, backend, weight)
    model = replace(model, summary=summarise_training(reference, trial))
    log_summary(model.summary, settings.method.learn_ungated)
    return write_model(model, out, settings.overwrite)


def write_model(model: Model, out: str | Path | None, overwrite: bool) -> Model:
    """Save `model` if `out` is given, and return it with that `path`."""
    if out is None:
        return model
    save_model(model, out, overwrite)
    logger.info("Wrote the model to %s.", Path(out))
    return replace(model, path=Path(out))


def drop_constant_markers(reference: Reference) -> Reference:
    """Return `reference` without the markers that have one value, so that the model does not require them."""
    is_constant = np.ptp(reference.values, axis=0) == 0
    if is_constant.all() or not is_constant.any():
        return reference
    names = (reference.markers[index].marker for index in np.flatnonzero(is_constant))
    logger.warning("Constant in the reference, so left out of the model: %s.", ", ".join(names))
    return select_markers(reference, np.flatnonzero(~is_constant))


def select_markers(reference: Reference, indices: np.ndarray) -> Reference:
    markers = tuple(reference.markers[index] for index in indices)
    return replace(reference, values=reference.values.take(indices, axis=1), markers=markers)


def fit_with_trial(
    reference: Reference, settings: Settings, backend: Backend, weight: np.ndarray | None
) -> tuple[Model, Trial]:
    is_held_out = select_held_out(reference, settings)
    with track_progress("Training", 2 if settings.method.refit else 1) as advance:
        if settings.method.refit:
            model, network = _fit_model_and_trial(reference, ~is_held_out, settings, backend, advance, weight)
        else:
            model = fit_model(reference, settings, backend, advance, weight)
            network = model.network
    return model, Trial(network, is_held_out)


def _fit_model_and_trial(
    reference: Reference,
    is_training: np.ndarray,
    settings: Settings,
    backend: Backend,
    advance: ReportProgress,
    weight: np.ndarray | None,
) -> tuple[Model, Network]:
    """Return the model of all the cells, and a network of `is_training`, fitted on any second core."""
    has_ended, method = threading.Event(), settings.method
    network = replace(method.network, batches=min(method.network.batches, MAX_TRIAL_BATCHES))
    trial_arguments = reference, is_training, replace(settings, method=replace(method, network=network))

    def advance_unless_ended(fraction: float) -> None:
        if has_ended.is_set():
            raise CancelledError
        advance(fraction)

    with ThreadPoolExecutor(1) as thread:
        preload_libraries(network, thread)
        trial = thread.submit(fit_network, *trial_arguments, backend, advance_unless_ended)
        try:
            if get_thread_count(settings) == 1:
                trial.result()
            return fit_model(reference, settings, backend, advance, weight), trial.result()
        finally:
            has_ended.set()


def summarise_training(
    reference: Reference, trial: Trial, weight: np.ndarray | None = None
) -> dict[str, Any]:
    """Return `Model.summary`. `weight` is the number of cells that each row counts as in the sizes."""
    from dgcytof.network import compute_logits

    names, is_gated = reference.populations, reference.label != NONE
    is_scored = trial.is_held_out & is_gated
    logits = compute_logits(trial.network, reference.values[is_scored])
    best_matches, classes = logits[:, : len(names)].argmax(axis=1), logits.argmax(axis=1).clip(max=len(names))
    counts = compute_confusion_matrix(reference.label[is_scored], best_matches, len(names))
    scores = compute_class_scores(counts)
    sizes = np.bincount(get_classes(reference.label, len(names)), weight, len(names) + 1).round()
    errors = (counts + counts.T) * (1 - np.eye(len(counts), dtype=int))
    is_constant = np.ptp(reference.values, axis=0) == 0
    return {
        "cells": int(sizes.sum()),
        "ungated": int(sizes[-1]),
        "held_out": int(is_scored.sum()),
        "weighted_f1": float(scores.weighted_f1) if is_scored.any() else None,
        "macro_f1": float(scores.macro_f1) if is_scored.any() else None,
        "populations": {
            name: {
                "cells": int(sizes[index]),
                "f1": float(scores.f1[index]) if scores.cells[index] else None,
                "mixed_with": names[errors[index].argmax()] if errors[index].any() else None,
            }
            for index, name in enumerate(names)
        },
        # Held-out cells by population (row) and predicted class, of which the last is ungated.
        "confusion": count_pairs(reference.label[is_scored], classes, (len(names), len(names) + 1)).tolist(),
        "constant_markers": [reference.markers[index].marker for index in np.flatnonzero(is_constant)],
    }


def log_summary(summary: dict[str, Any], learnt_ungated: bool) -> None:
    populations = summary["populations"]
    ungated = format_count(summary["ungated"], "ungated cell")
    logger.info(
        "Learnt %d populations from %s%s.",
        len(populations),
        format_count(summary["cells"] - summary["ungated"], "gated cell"),
        (f" and {ungated}" if learnt_ungated else f", leaving out {ungated}") * bool(summary["ungated"]),
    )
    if summary["held_out"]:
        logger.info(
            "On %s held-out cells: weighted F1 %.4f, macro F1 %.3f.",
            *(f"{summary['held_out']:,}", summary["weighted_f1"], summary["macro_f1"]),
        )
    small = [
        f"{name} ({facts['cells']})"
        for name, facts in populations.items()
        if facts["cells"] < MIN_RELIABLE_CELLS
    ]
    mixed = [
        f"{name} (F1 {facts['f1']:.2f}, mostly with {facts['mixed_with']})"
        for name, facts in populations.items()
        if facts["cells"] >= MIN_RELIABLE_CELLS and facts["f1"] is not None and facts["f1"] < MIN_RELIABLE_F1
    ]
    for heading, names in (
        (f"Too small to trust, with under {MIN_RELIABLE_CELLS} cells", small),
        ("Too mixed to trust", mixed),
        ("Constant in the reference, so of no use", summary["constant_markers"]),
    ):
        if names:
            logger.warning("%s: %s.", heading, ", ".join(names))
