"""A trained model, as plain host arrays. K is the number of populations and M of markers."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.core.hierarchy import list_parent_gates
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.core.samples import Channel


@dataclass(frozen=True)
class Network:
    """A multilayer perceptron in float32, with ReLU after every layer but the last.

    Input `f` is `clip(x[marker[f]] * gain[f] + offset[f], -limit[f], limit[f])` for a cell `x` on the
    arcsinh scale: a z-score where the limit is wide, and a learned step where it is 1. Each weight
    matrix is inputs x outputs. There are K + 1 outputs: the logits of the populations, then that of the
    ungated class, which is hugely negative if the reference had no such cells. One more output follows for
    each of `Model.enclosing_gates`; the ungated class then has the highest logit from output K on.
    """

    marker: np.ndarray
    gain: np.ndarray
    offset: np.ndarray
    limit: np.ndarray
    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Curves:
    """Piecewise linear functions, one a row, through `values[row, i]` at `start[row] + i * step[row]`.

    They are flat beyond their ends. All three arrays are float32.
    """

    start: np.ndarray
    step: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Novelty:
    """The fraction of the reference's cells that are less unusual for their class than a cell `x` is.

    Its class `k` is its best match, or K if it is ungated. `d = |(x - centre[k]) @ whiten[k]|` is its
    Mahalanobis distance; each `whiten[k]` is upper triangular. `e`, how far it lies past the class's edge,
    is the maximum of `x * edge_gain[k, side] + edge_offset[k, side]` over the markers and both sides.
    The fraction is `combined[0](max(edge[k](e), distance[k](d)))`.
    """

    centre: np.ndarray
    whiten: np.ndarray
    edge_gain: np.ndarray
    edge_offset: np.ndarray
    edge: Curves
    distance: Curves
    combined: Curves


@dataclass(frozen=True)
class Thresholds:
    """The rules that turn scores into a status, fixed in training.

    A cell is set aside if its confidence is below `confidence` or its novelty above `novelty`. Calibration
    returns it to the population that it correlates with best, among those whose homology it beats and whose
    probability is at least `likely` times the best match's. Failing that it gets its best match, unless it
    lies outside that population's gate and its novelty is at least `far`: then it stays unassigned.
    """

    confidence: float
    novelty: float
    likely: float
    far: float


@dataclass(frozen=True)
class RankSums:
    """Per population, the float64 sum (K x M) of its cells' unit rank vectors, and their int64 count."""

    sums: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class SyntheticReference:
    """Synthetic cells with the reference's distribution, in random order. None is a real cell.

    `weight` is the number of reference cells that each represents. `label` is NONE for an ungated cell.
    `novelty` follows the cross-validated novelty of the real cells, and is 0 for a class that was not learnt.
    `enclosing_gate` is as in `Reference`.
    """

    values: np.ndarray
    label: np.ndarray
    weight: np.ndarray
    novelty: np.ndarray
    enclosing_gate: np.ndarray | None = None


@dataclass(frozen=True)
class Boundaries:
    """Where the network's decision boundaries lie on the `markers` whose gates may move with each sample.

    `uncertainty[k, i, b]` is the mean Gini impurity of the network's output for cells of class `k`, when
    `markers[i]` is set to `start[i] + b * step[i]`. An offset `x` on that marker costs `penalty[i] * x**2`,
    and `baseline[i]` is the mean offset of the reference's own samples.
    """

    markers: np.ndarray
    start: np.ndarray
    step: np.ndarray
    uncertainty: np.ndarray
    penalty: np.ndarray
    baseline: np.ndarray


@dataclass(frozen=True, repr=False)
class Model:
    """All that is needed to label cells. `settings` and `summary` are plain JSON data.

    `gate_bounds` (float32, K x 2 x M) holds each population's lower and upper bounds, which are infinite but
    for the markers that define it. `boundaries` is None if no gate adapts to a sample.

    `parents`, `enclosing_gates` and `spillover_overrides` are as in `Reference`. `parent_bounds` is like
    `gate_bounds`, for `parent_gates`, or None if there are none. `path`, its file, is not stored.
    """

    markers: tuple[Channel, ...]
    populations: tuple[str, ...]
    cofactor: float
    network: Network
    novelty: Novelty
    thresholds: Thresholds
    ranks: RankSums
    reference: SyntheticReference
    gate_bounds: np.ndarray
    boundaries: Boundaries | None
    settings: dict[str, Any]
    summary: dict[str, Any]
    parents: dict[str, str] = field(default_factory=dict)
    enclosing_gates: tuple[str, ...] = ()
    parent_bounds: np.ndarray | None = None
    spillover_overrides: dict[str, str] = field(default_factory=dict)
    path: Path | None = field(default=None, compare=False)

    @property
    def parent_gates(self) -> tuple[str, ...]:
        return list_parent_gates(self.parents)

    def __repr__(self) -> str:
        markers = format_list((channel.marker for channel in self.markers), 8)
        return (
            f"Model({format_count(len(self.populations), 'population')}: {format_list(self.populations, 8)}; "
            f"{format_count(len(self.markers), 'marker')}: {markers})"
        )
