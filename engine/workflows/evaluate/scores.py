"""The contents of metrics.json, from the held-out labels of every cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dgcytof.core.cells import NONE, STATUSES, Status
from dgcytof.core.samples import Reference
from dgcytof.stages import metrics
from dgcytof.stages.folds import Split, find_untrained_populations
from dgcytof.workflows.evaluate.held_out import TrialResult
from dgcytof.workflows.evaluate.levels import score_levels

FORMAT_VERSION = 1
CURVE_POINTS = 300
MIN_RELIABLE_CELLS = 20
FOUND_F1 = 0.5


@dataclass(frozen=True)
class Predictions:
    """Each cell's labels from the fold that held it out, in the reference's order."""

    best_match: np.ndarray
    population: np.ndarray
    status: np.ndarray
    log_odds: np.ndarray
    parent: np.ndarray | None = None

    @staticmethod
    def from_folds(folds: Sequence[TrialResult]) -> Predictions:
        order = np.argsort(np.concatenate([fold.rows for fold in folds]))
        names = [field.name for field in fields(Predictions) if getattr(folds[0], field.name) is not None]
        columns = ([getattr(fold, name) for fold in folds] for name in names)
        return Predictions(*(np.concatenate(column)[order] for column in columns))


def score_predictions(
    reference: Reference, split: Split, predictions: Predictions
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metrics, and each population's downsampled ROC curve."""
    is_gated = reference.label != NONE
    truth, counts = reference.label[is_gated], _count_best_matches(reference, predictions, is_gated)
    scores, agreement = metrics.compute_class_scores(counts), metrics.compute_agreement(counts)
    populations, curves = [], {}
    for code, name in enumerate(reference.populations):
        curve = metrics.compute_roc_curve(truth == code, predictions.log_odds[is_gated, code])
        if curve is not None:
            curves[name] = {
                axis: rates.tolist() for axis, rates in vars(curve.downsample(CURVE_POINTS)).items()
            }
        populations.append(
            {"population": name, **_get_class_row(scores, code), "roc_auc": curve and curve.area}
        )
    summary = {
        "format_version": FORMAT_VERSION,
        "split": split.description,
        "final": _score_final_labels(reference, predictions),
        "frequencies": _score_frequencies(reference, predictions),
        "weighted_f1": scores.weighted_f1,
        "macro_f1": scores.macro_f1,
        "ari": agreement.ari,
        "fmi": agreement.fmi,
        "v_measure": agreement.v_measure,
        "cells": len(truth),
        "errors": int(len(truth) - np.trace(counts)),
        "folds": [
            _score_fold(reference, predictions, split.fold == fold) for fold in range(split.fold_count)
        ],
        "notes": _build_notes(reference, split, predictions),
        "populations": populations,
        "confusion": {"labels": list(reference.populations), "counts": counts.tolist()},
    }
    if predictions.parent is not None:
        summary["hierarchy"] = score_levels(reference, predictions.population, predictions.parent)
    return summary, curves


def score_hidden_population(reference: Reference, hidden_code: int, result: TrialResult) -> dict[str, Any]:
    """Score the cluster, of any status, that best recovers the population left out of training."""
    is_member = reference.label[result.rows] == hidden_code
    cluster, f1 = metrics.find_best_cluster(is_member, result.cluster)
    return {
        "population": reference.populations[hidden_code],
        "cells": int(is_member.sum()),
        "found": f1 > FOUND_F1,
        "f1": f1,
        "cluster": result.clusters[cluster] if cluster != NONE else None,
        "nearest": reference.populations[np.bincount(result.best_match[is_member]).argmax()],
    }


def _score_final_labels(reference: Reference, predictions: Predictions) -> dict[str, Any]:
    """Score `population` on all cells, with "no known population" as one more class."""
    is_gated, is_wrong = reference.label != NONE, predictions.population != reference.label
    counts = metrics.compute_confusion_matrix(
        reference.label, predictions.population, len(reference.populations) + 1
    )
    scores = metrics.compute_class_scores(counts)
    cell_counts, error_counts = np.bincount(reference.sample), np.bincount(reference.sample, is_wrong)
    samples = [
        {
            "sample": reference.samples[code],
            "cells": int(cell_counts[code]),
            "error_rate": error_counts[code] / cell_counts[code],
        }
        for code in np.flatnonzero(cell_counts)
    ]
    status_counts = np.bincount(predictions.status, minlength=len(Status))
    return {
        "error_rate": float(np.mean([sample["error_rate"] for sample in samples])),
        "weighted_f1": scores.weighted_f1,
        "macro_f1": scores.macro_f1,
        "gated_right": float(np.mean(~is_wrong[is_gated])),
        "ungated": None if is_gated.all() else _get_class_row(scores, NONE),
        "status": dict(zip(STATUSES, status_counts.tolist(), strict=True)),
        "samples": samples,
    }


def _score_frequencies(reference: Reference, predictions: Predictions) -> dict[str, Any]:
    """Compare each population's gated and predicted fraction of each sample."""
    cell_counts = np.bincount(reference.sample)
    shape, has_cells = (len(cell_counts), len(reference.populations) + 1), cell_counts > 0
    gated, predicted = (
        metrics.count_pairs(reference.sample, label % shape[1], shape)[has_cells, :-1]
        for label in (reference.label, predictions.population)
    )
    difference = abs(predicted - gated)
    # A population that is rightly absent from a sample would only dilute the errors.
    absolute = np.where(gated + predicted > 0, difference / cell_counts[has_cells, None], np.nan)
    relative = np.where(gated >= MIN_RELIABLE_CELLS, difference / np.maximum(gated, 1), np.nan)

    def summarize_errors(columns: int | slice) -> dict[str, Any]:
        return {
            "absolute_error": _compute_quantiles(absolute[:, columns]),
            "relative_error": _compute_quantiles(relative[:, columns]),
        }

    populations = [
        {
            "population": name,
            **summarize_errors(code),
            "gated": gated[:, code].tolist(),
            "predicted": predicted[:, code].tolist(),
        }
        for code, name in enumerate(reference.populations)
    ]
    return summarize_errors(slice(None)) | {"populations": populations}


def _compute_quantiles(errors: np.ndarray) -> dict[str, float] | None:
    errors = errors[~np.isnan(errors)]
    return {"median": np.median(errors), "p90": np.quantile(errors, 0.9)} if errors.size else None


def _get_class_row(scores: metrics.ClassScores, code: int) -> dict[str, Any]:
    return {name: column[code].item() for name, column in vars(scores).items()}


def _count_best_matches(reference: Reference, predictions: Predictions, mask: np.ndarray) -> np.ndarray:
    """Return the confusion matrix of `best_match` on the gated cells in `mask`."""
    mask = mask & (reference.label != NONE)
    return metrics.compute_confusion_matrix(
        reference.label[mask], predictions.best_match[mask], len(reference.populations)
    )


def _score_fold(reference: Reference, predictions: Predictions, is_test: np.ndarray) -> dict[str, Any]:
    counts = _count_best_matches(reference, predictions, is_test)
    return {
        "cells": int(counts.sum()),
        "samples": [reference.samples[code] for code in np.unique(reference.sample[is_test])],
        "weighted_f1": metrics.compute_class_scores(counts).weighted_f1,
    }


def _build_notes(reference: Reference, split: Split, predictions: Predictions) -> list[str]:
    sizes = np.bincount(reference.label[reference.label != NONE], minlength=len(reference.populations))
    is_untrained = find_untrained_populations(reference, split.fold)

    def format_populations(mask: np.ndarray) -> str:
        return ", ".join(f"{reference.populations[code]} ({sizes[code]:,})" for code in np.flatnonzero(mask))

    notes = []
    if is_untrained.any():
        cause = "with one cell" if split.unit == "cell" else "in the samples of one fold alone"
        counts = _count_best_matches(reference, predictions, ~is_untrained[reference.label])
        notes.append(
            f"Populations {cause} cannot be both learned and tested, so their cells count as errors: "
            f"{format_populations(is_untrained)}. Weighted F1 on the other cells is "
            f"{metrics.compute_class_scores(counts).weighted_f1:.4f}."
            + ("" if split.unit == "cell" else " evaluate.split=cells tests them too.")
        )
    if (is_small := (sizes < MIN_RELIABLE_CELLS) & ~is_untrained).any():
        notes.append(f"Populations with too few cells for reliable scores: {format_populations(is_small)}.")
    if len(constant_indices := np.flatnonzero(np.ptp(reference.values, axis=0) == 0)):
        markers = ", ".join(reference.markers[index].marker for index in constant_indices)
        notes.append(f"Markers that are constant, and so separate no populations: {markers}.")
    if len(reference.populations) == 2:
        notes.append("With only two populations, best_match is a binary choice: chance alone scores well.")
    if len(withheld_codes := np.unique(reference.sample[predictions.status == Status.WITHHELD])):
        samples = ", ".join(reference.samples[code] for code in withheld_codes)
        notes.append(f"Samples too far from the others to label, whose cells got no population: {samples}.")
    return notes
