"""Table 3 and Figure 3: how well gated cells are labelled, with no cell rejected."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.paper import page, published
from benchmarks.paper.study import Study, score_partition
from dgcytof.report.palette import get_population_colour
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.metrics import (
    compute_class_scores,
    compute_confusion_matrix,
    compute_log_odds,
    compute_roc_curve,
)

FOLDS = 4
METHODS = {"paper": "DGCyTOF", "default": None, "DeepCyTOF": "DeepCyTOF"}
"""Ours, and the published column that each is set beside."""


def build_table3(study: Study) -> list[str]:
    rows = []
    for method, column in METHODS.items():
        measured = study.get_cached(f"table3-{method}", _score, method)
        published_values = published.CLASSIFICATION[study.name].get(
            column or "", [None] * len(published.SCORES)
        )
        figures = (
            page.format_comparison(measured[name], value, 4)
            for name, value in zip(published.SCORES, published_values, strict=True)
        )
        rows.append([method, *figures, f"{measured['macro F1']:.3f}"])
    return [page.format_table(["Method", *published.SCORES, "Macro F1"], rows)]


def _score(study: Study, method: str) -> dict[str, Any]:
    train, test = study.split_rows(2, 1)
    values, label = study.reference.values, study.reference.label
    if method == "DeepCyTOF":
        from benchmarks.paper import deepcytof

        network = study.build_settings("paper").method.network
        batches = min(network.batches, network.epochs * len(train) // deepcytof.BATCH_SIZE)
        predicted = deepcytof.predict_classes(values[train], label[train], values[test], batches, study.seed)
    else:
        predicted = (
            Classifier(study.backend, study.get_model(method, train)).label_values(values[test]).best_match
        )
    counts = compute_confusion_matrix(label[test], predicted, len(study.reference.populations))
    scores = compute_class_scores(counts)
    by_class = {"F": scores.weighted_f1, "macro F1": scores.macro_f1, "confusion": counts}
    return score_partition(label[test], predicted) | by_class


def build_figure3(study: Study) -> list[str]:
    names = study.reference.populations
    counts = np.array(study.get_cached("table3-paper", _score, "paper")["confusion"])
    curves = study.get_cached("figure3", _cross_validate)

    figure = Figure(figsize=(16, 6.5), layout="constrained")
    matrix, roc = figure.subplots(1, 2, width_ratios=(3, 2))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    matrix.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for true, predicted in np.argwhere(counts):
        text_colour = "white" if shares[true, predicted] > 0.5 else "black"
        matrix.text(
            predicted, true, counts[true, predicted], ha="center", va="center", size=6, color=text_colour
        )
    matrix.set_xticks(range(len(names)), names, rotation=90, size=7)
    matrix.set_yticks(range(len(names)), names, size=7)
    matrix.set(title=f"{study.name}: the held-out half", xlabel="Predicted", ylabel="Gated")
    for name, curve in curves.items():
        label = f"{name} {curve['area']:.4f}"
        roc.plot(curve["fpr"], curve["tpr"], color=get_population_colour(names.index(name)), label=label)
    roc.set_xscale("symlog", linthresh=1e-4)
    roc.set(
        title=f"ROC, {FOLDS}-fold", xlabel="False positive rate", ylabel="True positive rate", xlim=(0, 1)
    )
    roc.legend(fontsize=7, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))

    areas = {name: curve["area"] for name, curve in curves.items()}
    lowest = min(areas, key=areas.__getitem__)
    summary = (
        f"ROC area by population: median {np.median(list(areas.values())):.4f}, lowest {areas[lowest]:.4f} "
        f"({lowest}). Published: {published.ROC_AREAS[study.name]}."
    )
    return [summary, page.save_figure(figure, study, "figure3")]


def _cross_validate(study: Study) -> dict[str, Any]:
    """Each population's curve against the rest, from the scores of all folds together."""
    names, odds, truth = study.reference.populations, [], []
    for fold in range(FOLDS):
        train, test = study.split_rows(FOLDS, fold)
        logits = (
            Classifier(study.backend, study.get_model("paper", train))
            .score_values(study.reference.values[test])
            .logits
        )
        odds.append(compute_log_odds(logits[:, : len(names)]))
        truth.append(study.reference.label[test])
    scores, label = np.concatenate(odds), np.concatenate(truth)
    curves = {name: compute_roc_curve(label == code, scores[:, code]) for code, name in enumerate(names)}
    return {
        name: vars(curve.downsample(200)) | {"area": curve.area} for name, curve in curves.items() if curve
    }
