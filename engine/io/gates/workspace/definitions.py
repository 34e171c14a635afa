"""One sample's gates, in terms that FlowJo and Gating-ML share."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dgcytof.core.errors import InputError

GatePath = tuple[str, ...]
"""The names of a gate's ancestors, then its own."""

Transform = Callable[[np.ndarray], np.ndarray]
"""An increasing function from linear values to an axis's coordinates."""

GateKind = Literal["region", "and", "or", "not"]

AXIS_BINS = 256
"""FlowJo counts the events in polygons and ellipses on a grid with this many bins per axis."""


def import_optional_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            'Reading these gates needs FlowKit. In the dgcytof checkout, run pip install ".[flowjo]".'
        ) from None


@dataclass(frozen=True, eq=False)
class Matrix:
    """Compensation or unmixing: the `outputs` are the `detectors` times `inverse`.

    `main_detectors` names, for each output, the detector whose marker it measures.
    """

    outputs: tuple[str, ...]
    detectors: tuple[str, ...]
    main_detectors: tuple[str, ...]
    inverse: np.ndarray

    def __post_init__(self) -> None:
        if len(set(self.main_detectors).intersection(self.detectors)) < len(self.outputs):
            raise ValueError("its spillover matrix needs a different detector for each row")


def invert_spillover(coefficients: np.ndarray) -> np.ndarray:
    """Return the inverse of an outputs x detectors matrix, by least squares if it has more detectors."""
    if not np.isfinite(coefficients).all() or np.linalg.matrix_rank(coefficients) < len(coefficients):
        raise ValueError("its spillover matrix has no inverse")
    return np.linalg.pinv(coefficients)


@dataclass(frozen=True)
class Dimension:
    """An axis of a gate. Events beyond `limits`, which are transformed coordinates, are drawn at them.

    `compensation` "file" selects the FCS file's own matrix. `gain` is that of FlowJo's linear axes. With
    `denominator`, the value is `ratio[0] * (name - ratio[1]) / (denominator - ratio[2])`.
    """

    name: str
    compensation: Matrix | Literal["file"] | None
    transform: Transform
    limits: tuple[float, float] = (-np.inf, np.inf)
    gain: float = 1.0
    denominator: str | None = None
    ratio: tuple[float, ...] = ()

    @property
    def bin_width(self) -> float:
        width = (self.limits[1] - self.limits[0]) / AXIS_BINS
        return width if np.isfinite(width) else 0.0


class Rectangle(NamedTuple):
    """`bounds` (dimensions x 2) include the minimum and exclude the maximum, as Gating-ML specifies."""

    bounds: np.ndarray

    def contains(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        masks = [(x >= low) & (x < high) for x, (low, high) in zip(columns, self.bounds, strict=True)]
        return np.logical_and.reduce(masks)


class Polygon(NamedTuple):
    vertices: np.ndarray

    def contains(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        points = np.column_stack(columns)
        is_inside = np.isfinite(columns[0]) & np.isfinite(columns[1])
        if is_inside.any():
            gating = import_optional_module("flowutils.gating")
            is_inside &= gating.points_in_polygon(np.ascontiguousarray(self.vertices), points)
        return is_inside


class Ellipsoid(NamedTuple):
    """The points whose squared Mahalanobis distance from `centre`, under `precision`, is at most 1."""

    centre: np.ndarray
    precision: np.ndarray

    def contains(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        offsets = np.column_stack(columns) - self.centre
        return (offsets @ self.precision * offsets).sum(axis=1) <= 1


Region = Rectangle | Polygon | Ellipsoid


@dataclass(frozen=True)
class Gate:
    """The parent's events in `region`, or in all `operands` (any of them, for the `kind` "or").

    Each operand is a path and whether it is negated. The `kind` "not" takes the complement. `stored_count`
    is the count that the workspace records. `problem` says why the gate cannot be applied. A component only
    serves as an operand, and is no node of the gate tree.
    """

    kind: GateKind = "region"
    dimensions: tuple[Dimension, ...] = ()
    region: Region | None = None
    operands: tuple[tuple[GatePath, bool], ...] = ()
    stored_count: int | None = None
    problem: str = ""
    is_component: bool = False


@dataclass(frozen=True)
class SampleGates:
    """`matrix` is the compensation that the gates were drawn with, unless that is the file's own.

    `channel_names` are those of the file that was gated, if the workspace records them.
    """

    gates: dict[GatePath, Gate]
    matrix: Matrix | None = None
    channel_names: frozenset[str] = frozenset()


def create_unique_path(parent: GatePath, name: str, used_paths: Container[GatePath]) -> GatePath:
    """Return the path of a child of `parent`, numbered if `used_paths` contains it already."""
    path, number = (*parent, name), 1
    while path in used_paths:
        path = (*parent, f"{name} ({(number := number + 1)})")
    return path
