"""Labelling: transform, correct, classify, score novelty, calibrate and clean, in one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.backends import Backend
from dgcytof.backends.protocol import EventBatch
from dgcytof.core.cells import NONE, Array, Labels, unpack_labels
from dgcytof.core.model import Model
from dgcytof.core.samples import Block
from dgcytof.kernels.cell import GateTree, Rules
from dgcytof.kernels.segments import Segment, pack_curves
from dgcytof.stages.classification.calibration import compute_targets

CELL_MARGIN = 0.7
"""In arcsinh units: how far beyond a bound of its gate a single cell must lie to be unassigned."""


class Scores(NamedTuple):
    """`logits` is cells x classes, and `distance` each cell's Mahalanobis distance from its class."""

    labels: Labels
    logits: np.ndarray
    distance: np.ndarray


class Classifier:
    """A model on a device. Threads may share it; a call uses one thread and releases the GIL.

    A cell's labels depend on that cell and its segment's options alone, never on its position or batch.
    """

    def __init__(self, backend: Backend, model: Model) -> None:
        self.backend, self.model = backend, model
        self._labeller = backend.create_labeller(model.network, model.novelty, build_rules(model))

    def load_batch(self, segments: Sequence[Segment]) -> EventBatch:
        class_count, marker_count = self.model.novelty.centre.shape
        for segment in segments:
            data, columns = segment.block.data, segment.block.columns
            if data.ndim != 2 or data.dtype.newbyteorder("=") != np.float32:
                raise TypeError(f"Events must be a 2-D float32 array, not {data.ndim}-D {data.dtype}.")
            counts = [len(array) for array in (columns, segment.curves) if array is not None]
            if set(counts) != {marker_count} or not 0 <= columns.min() <= columns.max() < data.shape[1]:
                raise ValueError(
                    f"The model has {marker_count} markers, but the segment's columns do not fit."
                )
        return self.backend.load_batch(segments, class_count)

    def label_batch(self, batch: EventBatch) -> Array:
        """Return a device buffer for `unpack_labels`."""
        return self._labeller.label(batch)[0]

    def label_on_host(self, batch: EventBatch) -> Labels:
        return unpack_labels(self.backend.download(self.label_batch(batch)))

    def label_values(self, values: Array) -> Labels:
        """Label cells x markers that are on the arcsinh scale. The result is on the host."""
        return self.label_on_host(self.load_batch([make_segment(values)]))

    def score_values(self, values: Array, gate_offsets: np.ndarray | None = None) -> Scores:
        """Like `label_values`, with the scores behind the labels."""
        batch = self.load_batch([make_segment(values, gate_offsets=gate_offsets)])
        buffer, scores = map(self.backend.download, self._labeller.label(batch, with_scores=True))
        return Scores(unpack_labels(buffer), scores[:, :-1], scores[:, -1])


def make_segment(
    values: Array, gain: float = 0, curves: np.ndarray | None = None, gate_offsets: np.ndarray | None = None
) -> Segment:
    """Return a segment in which every column of `values` is a marker."""
    block = Block(values.astype(np.float32, copy=False), np.arange(values.shape[1]))
    return Segment(block, gain, curves, gate_offsets)


def calibrates_against_cohort(model: Model) -> bool:
    return model.settings.get("method", {}).get("calibration", {}).get("against") == "cohort"


def build_rules(model: Model) -> Rules:
    thresholds, (mean_ranks, homology) = model.thresholds, compute_targets(model.ranks)
    return Rules(
        edge=pack_curves(model.novelty.edge),
        distance=pack_curves(model.novelty.distance),
        combined=pack_curves(model.novelty.combined),
        mean_ranks=mean_ranks,
        homology=homology,
        gate_bounds=np.array(model.gate_bounds + CELL_MARGIN * np.array([[-1], [1]]), np.float32, order="C"),
        min_confidence=np.float32(thresholds.confidence),
        max_novelty=np.float32(thresholds.novelty),
        log_likely=np.float32(math.log(thresholds.likely) if thresholds.likely > 0 else -math.inf),
        far_novelty=np.float32(thresholds.far),
        calibrates=not calibrates_against_cohort(model),
        tree=_build_gate_tree(model),
    )


def _build_gate_tree(model: Model) -> GateTree:
    indices: dict[str | None, int] = {gate: index for index, gate in enumerate(model.parent_gates)}

    def encode_gates(names: Sequence[str | None]) -> np.ndarray:
        return np.array([indices.get(name, NONE) for name in names or [None]], np.int32)

    bounds = model.gate_bounds[:1] if model.parent_bounds is None else model.parent_bounds
    return GateTree(
        innermost=encode_gates(
            [name if name in indices else model.parents.get(name) for name in model.populations]
        ),
        parent=encode_gates([model.parents.get(gate) for gate in model.parent_gates]),
        of_output=encode_gates([None, *model.enclosing_gates]),
        bounds=np.array(bounds, np.float32, order="C"),
    )
