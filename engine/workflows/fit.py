"""From a reference to a model: its network, reference summary, thresholds and boundaries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from dgcytof.backends import Backend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import InputError
from dgcytof.core.model import Model, Network, Thresholds
from dgcytof.core.samples import Reference
from dgcytof.stages.classification import training
from dgcytof.stages.classification.boundaries import fit_boundaries
from dgcytof.stages.classification.calibration import compute_rank_sums
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.classification.parent_gates import get_output_classes
from dgcytof.stages.classification.reference_summary import get_classes, summarise_reference
from dgcytof.stages.sampling import rank_within_groups

UNREACHABLE_NOVELTY = 2.0

ReportProgress = Callable[[float], None]


def fit_model(
    reference: Reference,
    settings: Settings,
    backend: Backend,
    report_progress: ReportProgress | None = None,
    weight: np.ndarray | None = None,
) -> Model:
    """Return a model with no summary. `weight` is the number of cells that each row represents, if not 1."""
    method, population_count = settings.method, len(reference.populations)
    values, label, is_gated = reference.values, reference.label, reference.label != NONE
    is_held_out = np.zeros(len(label), bool) if method.refit else select_held_out(reference, settings)
    network = fit_network(reference, ~is_held_out, settings, backend, report_progress)
    weight = np.ones(len(label)) if weight is None else weight
    model = Model(
        markers=reference.markers,
        populations=reference.populations,
        cofactor=reference.cofactor,
        network=network,
        thresholds=Thresholds(
            confidence=0.0,
            novelty=1 - method.unusual if method.unusual else UNREACHABLE_NOVELTY,
            likely=method.calibration.likely,
            far=1 - method.far if method.far else UNREACHABLE_NOVELTY,
        ),
        ranks=compute_rank_sums(backend, values[is_gated], label[is_gated], population_count),
        boundaries=None,
        settings={"method": asdict(method), "seed": settings.seed},
        summary={},
        parents=reference.parents,
        enclosing_gates=reference.enclosing_gates,
        spillover_overrides=reference.spillover_overrides,
        **summarise_reference(reference, weight, method.learn_ungated, settings.seed)._asdict(),
    )
    classifier = Classifier(backend, model)
    if method.uncertain:
        is_scored = is_gated & is_held_out if (is_gated & is_held_out).any() else is_gated
        confidence = float(
            np.quantile(classifier.label_values(values[is_scored]).confidence, method.uncertain)
        )
        model = replace(model, thresholds=replace(model.thresholds, confidence=confidence))
    if method.adapt_gates and np.ptp(reference.sample):  # One sample cannot show whether gates move.
        rows = is_gated | method.learn_ungated
        classes = get_classes(label[rows], population_count)
        boundaries = fit_boundaries(classifier, values[rows], classes, reference.sample[rows], settings.seed)
        model = replace(model, boundaries=boundaries)
    return model


def fit_network(
    reference: Reference,
    is_training: np.ndarray,
    settings: Settings,
    backend: Backend,
    report_progress: ReportProgress | None = None,
) -> Network:
    """Train the network alone, on the cells of `is_training`."""
    rows = is_training & ((reference.label != NONE) | settings.method.learn_ungated)
    population_count = len(reference.populations)
    classes = get_output_classes(reference.label, reference.enclosing_gate, population_count)[rows]
    if len(np.unique(classes)) < 2:
        raise InputError(
            "The reference has only one class of cells, so there is nothing to tell apart. "
            "Add a second population, or (with method=default) the ungated cells."
        )
    # device=auto may have chosen a GPU for labelling. Training is too small to repay starting Torch on it.
    device = backend.torch_device if settings.device == "cuda" else "cpu"
    options = settings.method.network, settings.seed, device, report_progress
    output_count = population_count + 1 + len(reference.enclosing_gates)
    return training.train_network(reference.values[rows], classes, output_count, *options)


def select_held_out(reference: Reference, settings: Settings) -> np.ndarray:
    """Return a mask of a random `method.held_out` fraction of each class."""
    classes = get_classes(reference.label, len(reference.populations))
    ranks = rank_within_groups(classes, np.random.default_rng(settings.seed).random(len(classes)))
    return ranks < (np.bincount(classes) * settings.method.held_out).astype(int)[classes]
