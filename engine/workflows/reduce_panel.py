"""`dgcytof train MODEL --without MARKER...`: retrain a model on its synthetic cells, with fewer markers."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgcytof.backends import Backend
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError, OutputError
from dgcytof.core.model import Boundaries, Model, Network
from dgcytof.io.metadata.channel_names import get_marker_key
from dgcytof.io.model_file import check_model_path
from dgcytof.stages.classification.boundaries import transfer_boundaries
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.classification.confusion import count_synthetic_confusion, find_lost_distinctions
from dgcytof.stages.classification.parent_gates import get_output_classes
from dgcytof.stages.classification.reference_summary import build_synthetic_reference, get_classes
from dgcytof.workflows.train import fit_with_trial, select_markers, summarise_training, write_model

logger = logging.getLogger(__name__)

MIN_MARKER_COUNT = 2


def train_without(
    previous: Model, names: Sequence[str], out: str | Path | None, settings: Settings, backend: Backend
) -> Model:
    """Return a model of the same populations that does not require the markers `names`.

    Its summary has `without`, the removed markers, and `inseparable`, the pairs that it newly confuses.
    """
    removed = _find_markers(previous, names)
    kept = np.setdiff1d(np.arange(len(previous.markers)), removed)
    if len(kept) < MIN_MARKER_COUNT:
        raise InputError(
            f"--without leaves {len(kept)} of the model's {len(previous.markers)} markers, and a model needs "
            f"{MIN_MARKER_COUNT}. Name only the markers that the cohort lacks."
        )
    if out is not None:
        check_model_path(out, settings.overwrite)
        source = previous.path and previous.path.expanduser()
        if source and source.exists() and Path(out).exists() and source.samefile(out):
            raise OutputError(
                f"{out} is the input model, which --without never replaces. Choose another --out."
            )

    reference, weight = select_markers(build_synthetic_reference(previous), kept), previous.reference.weight
    model, trial = fit_with_trial(reference, settings, backend, weight)
    outputs = get_output_classes(reference.label, reference.enclosing_gate, len(reference.populations))
    model = replace(model, network=_restore_priors(model.network, outputs, weight))
    trial = trial._replace(network=_restore_priors(trial.network, outputs, weight))
    if previous.boundaries is not None:  # The samples that chose them are gone, so they cannot be refitted.
        classes = get_classes(reference.label, len(reference.populations))
        boundaries = _renumber_markers(previous.boundaries, kept)
        model = replace(
            model,
            boundaries=transfer_boundaries(boundaries, Classifier(backend, model), reference.values, classes),
        )

    summary, class_names = summarise_training(reference, trial, weight), [*model.populations, "ungated"]
    lost = find_lost_distinctions(count_synthetic_confusion(previous), np.array(summary["confusion"]))
    removed_names = [previous.markers[index].marker for index in removed]
    summary["without"] = [*previous.summary.get("without", ()), *removed_names]
    summary["inseparable"] = [[class_names[item.population], class_names[item.other]] for item in lost]
    markers = ", ".join(removed_names)
    for item, (name, other) in zip(lost, summary["inseparable"], strict=True):
        logger.warning(
            "%s and %s can no longer be told apart without %s: %.0f%% of %s is labelled %s, up from %.0f%%.",
            *(name, other, markers, 100 * item.fraction, name, other, 100 * item.previous_fraction),
        )
    if not lost:
        logger.info("No two populations become indistinguishable without %s.", markers)
    return write_model(replace(model, summary=summary), out, settings.overwrite)


def _find_markers(model: Model, names: Sequence[str]) -> list[int]:
    """Return the indices of `names`: markers as the model spells them, in another spelling, or channels."""
    markers, indices = [channel.marker for channel in model.markers], set()
    if not names:
        raise InputError("--without names no marker. Give at least one.")
    for name in names:
        matches = (
            [index for index, marker in enumerate(markers) if marker == name]
            or [
                index
                for index, marker in enumerate(markers)
                if get_marker_key(marker) == get_marker_key(name)
            ]
            or [index for index, channel in enumerate(model.markers) if name in (channel.name, channel.label)]
        )
        if len(matches) != 1:
            similar = [markers[index] for index in matches] or difflib.get_close_matches(name, markers, 1)
            advice = f"Did you mean {' or '.join(similar)}? " if similar else ""
            raise InputError(
                f"--without {name}: the model has {len(matches) or 'no'} such marker{'s' * bool(matches)}. "
                f"{advice}Its markers are: {', '.join(markers)}."
            )
        indices.add(matches[0])
    return sorted(indices)


def _restore_priors(network: Network, outputs: np.ndarray, weight: np.ndarray) -> Network:
    """Apply Bayes' rule for the classes' real sizes, which decide where two populations now overlap.

    A model keeps fewer synthetic cells of a large class than it had. `outputs` has each row's class.
    """
    bias = network.biases[-1].copy()
    for output in np.unique(outputs):
        bias[output] += np.log(weight[outputs == output].mean())
    return replace(network, biases=(*network.biases[:-1], bias))


def _renumber_markers(boundaries: Boundaries, kept: np.ndarray) -> Boundaries:
    """Return `boundaries` for the markers `kept`, as indices into those."""
    _, rows, markers = np.intersect1d(boundaries.markers, kept, return_indices=True)
    grid = markers.astype(np.int32), boundaries.start[rows], boundaries.step[rows]
    return Boundaries(
        *grid, boundaries.uncertainty[:, rows], boundaries.penalty[rows], boundaries.baseline[rows]
    )
