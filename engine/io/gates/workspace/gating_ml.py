"""Reads the gates of a Gating-ML 2.0 file, with the names and populations that Cytobank adds."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Literal
from xml.etree.ElementTree import Element

import numpy as np

from dgcytof.io.gates.workspace import elements
from dgcytof.io.gates.workspace.definitions import (
    Dimension,
    Ellipsoid,
    Gate,
    GateKind,
    GatePath,
    Matrix,
    Polygon,
    Rectangle,
    Region,
    SampleGates,
    create_unique_path,
    invert_spillover,
)
from dgcytof.io.gates.workspace.transforms import create_transform, keep_linear
from dgcytof.io.metadata.channel_names import clean_text

_OPERATORS: tuple[GateKind, ...] = ("and", "or", "not")
_TRUE = ("true", "1")


class GatingMlDocument:
    """Gates by id. A quadrant is a gate of its own, and `_owners` maps it to its QuadrantGate.

    Cytobank writes gates without parents, and each population as the AND of its gates: a gate set. Where
    there are gate sets, they alone form the tree.
    """

    def __init__(self, root: Element) -> None:
        self._transformations = {item.attrib["id"]: item for item in root.iterfind("transformation")}
        self._matrix_elements = {item.attrib["id"]: item for item in root.iterfind("spectrumMatrix")}
        self._matrices: dict[str, Matrix] = {}
        self._owners: dict[str, Element] = {}
        self._elements: dict[str, Element] = {}
        for owner in (item for item in root if item.tag.endswith("Gate")):
            for element in owner.findall("Quadrant") or [owner]:
                if (gate_id := element.attrib["id"]) in self._elements:
                    raise ValueError(f"two gates have the id {gate_id}")
                self._owners[gate_id], self._elements[gate_id] = owner, element
        self._gate_sets = {
            gate_id: frozenset(_read_operands(element))
            for gate_id, element in self._elements.items()
            if element.find("and") is not None
            and (gate_id.startswith("GateSet_") or _get_cytobank_field(element, "gate_set_id"))
        }
        self._paths: dict[str, GatePath] = {}
        for gate_id in self._elements:
            self._assign_path(gate_id, ())

    def read_sample_gates(self, file_names: Collection[str]) -> SampleGates:
        """Return the gates for a file. Cytobank may have tailored some to one of its `file_names`."""
        tailored = {
            _get_tailoring_key(owner, self._elements[gate_id]): gate_id
            for gate_id, owner in self._owners.items()
            if (name := _get_cytobank_field(owner, "fcs_file_filename")) and name in file_names
        }
        gates = {}
        for gate_id, element in self._elements.items():
            try:
                key = _get_tailoring_key(self._owners[gate_id], element)
                gate = self._read_gate(tailored.get(key, gate_id) if key[0] else gate_id)
            except elements.PARSE_ERRORS as error:
                gate = Gate(problem=elements.describe_error(error))
            gates[self._paths[gate_id]] = replace(gate, is_component=self._is_component(gate_id))
        used = [dimension.compensation for gate in gates.values() for dimension in gate.dimensions]
        most_used = max(filter(None, used), key=used.count, default=None)
        return SampleGates(gates, most_used if isinstance(most_used, Matrix) else None)

    def _is_component(self, gate_id: str) -> bool:
        return bool(self._gate_sets) and gate_id not in self._gate_sets

    def _assign_path(self, gate_id: str, descendants: tuple[str, ...]) -> GatePath:
        if gate_id in descendants:
            raise ValueError(f"gate {gate_id} is its own ancestor")
        if gate_id not in self._paths:
            parent_id, element = self._owners[gate_id].get("parent_id"), self._elements[gate_id]
            if operands := self._gate_sets.get(gate_id):
                supersets = [other for other, others in self._gate_sets.items() if others < operands]
                parent_id = max(supersets, key=lambda other: len(self._gate_sets[other]), default=parent_id)
            parent = self._assign_path(parent_id, (*descendants, gate_id)) if parent_id else ()
            name = element.findtext("custom_info//name", "").strip() or element.get("name") or gate_id
            name = gate_id if self._is_component(gate_id) else name
            self._paths[gate_id] = create_unique_path(parent, name, self._paths.values())
        return self._paths[gate_id]

    def _read_gate(self, gate_id: str) -> Gate:
        owner, element = self._owners[gate_id], self._elements[gate_id]
        if owner.tag == "BooleanGate":
            kinds = [kind for kind in _OPERATORS if owner.find(kind) is not None]
            operands = tuple((self._paths[name], is_negated) for name, is_negated in _read_operands(owner))
            if not kinds or not operands:
                raise KeyError("gateReference")
            return Gate("region" if gate_id in self._gate_sets else kinds[0], operands=operands)
        axes = owner.findall("dimension") or owner.findall("divider")
        if not axes:
            raise KeyError("dimension")
        ranges = _read_cytobank_ranges(owner, len(axes))
        dimensions = tuple(map(self._read_dimension, axes, ranges))
        return Gate("region", dimensions, _read_region(owner, element, len(axes)))

    def _read_dimension(self, axis: Element, linear_range: np.ndarray | None) -> Dimension:
        compensation = self._get_compensation(axis.get("compensation-ref", "uncompensated"))
        if (derived := axis.find("new-dimension")) is None:
            dimension = Dimension(elements.get_names(axis, "fcs-dimension")[0], compensation, keep_linear)
        else:
            ratio = self._transformations[derived.attrib["transformation-ref"]].findall("fratio")[0]
            numerator, denominator = elements.get_names(ratio, "fcs-dimension")
            parameters = tuple(float(ratio.attrib[key]) for key in "ABC")
            dimension = Dimension(
                numerator, compensation, keep_linear, denominator=denominator, ratio=parameters
            )
        if transformation_id := axis.get("transformation-ref"):
            wrapper = self._transformations[transformation_id]
            (function,) = (child for child in wrapper if child.tag != "custom_info")
            limits = float(wrapper.get("boundMin", "-inf")), float(wrapper.get("boundMax", "inf"))
            dimension = replace(
                dimension, transform=create_transform(function.tag, function.attrib), limits=limits
            )
        if linear_range is not None:
            dimension = replace(dimension, limits=tuple(dimension.transform(linear_range).tolist()))
        return dimension

    def _get_compensation(self, reference: str) -> Matrix | Literal["file"] | None:
        if reference in ("uncompensated", "FCS"):
            return "file" if reference == "FCS" else None
        if reference not in self._matrices:
            self._matrices[reference] = _read_matrix(self._matrix_elements[reference])
        return self._matrices[reference]


def _get_cytobank_field(element: Element, name: str) -> str:
    return clean_text(element.findtext(f"custom_info/cytobank/{name}", ""))


def _get_tailoring_key(owner: Element, element: Element) -> tuple[str, str, int]:
    """Return what a gate shares with its copies that are tailored to files."""
    quadrants = owner.findall("Quadrant") or [owner]
    gate_set_id = _get_cytobank_field(owner, "tailored_per_population_gateset_id")
    return _get_cytobank_field(owner, "gate_id"), gate_set_id, quadrants.index(element)


def _read_cytobank_ranges(owner: Element, axis_count: int) -> list[np.ndarray | None]:
    """Return each axis's range in linear units, or None if the gate does not state it."""
    ranges: list[np.ndarray | None] = [None] * axis_count
    with suppress(TypeError, LookupError, ValueError):
        scale = json.loads(_get_cytobank_field(owner, "definition"))["scale"]
        for index, axis in enumerate([scale] if "min" in scale else [scale["x"], scale["y"]]):
            ranges[index] = np.array([float(axis["min"]), float(axis["max"])])
    return ranges


def _read_operands(element: Element) -> list[tuple[str, bool]]:
    references = element.iterfind("*/gateReference")
    return [(item.attrib["ref"], item.get("use-as-complement") in _TRUE) for item in references]


def _read_matrix(element: Element) -> Matrix:
    outputs, detectors = (elements.get_names(element, f"{tag}/*") for tag in ("fluorochromes", "detectors"))
    coefficients = elements.read_numbers(element, "spectrum")
    inverse = (
        coefficients if element.get("matrix-inverted-already") in _TRUE else invert_spillover(coefficients)
    )
    if inverse.shape != (len(detectors), len(outputs)):
        raise ValueError("the shape of its spectrum matrix does not fit the detectors")
    # Cytobank names an output after its detector. Otherwise the two lists are taken to be in the same order.
    names = (output.removeprefix("Comp_") for output in outputs)
    main_detectors = tuple(
        name if name in detectors else detectors[index] for index, name in enumerate(names)
    )
    return Matrix(outputs, detectors, main_detectors, inverse)


def _read_region(owner: Element, element: Element, axis_count: int) -> Region:
    if owner.tag == "RectangleGate":
        return Rectangle(elements.read_bounds(owner))
    if owner.tag == "PolygonGate":
        return Polygon(elements.read_vertices(owner))
    if owner.tag == "EllipsoidGate":
        covariance = elements.read_numbers(owner, "covarianceMatrix/row").reshape(axis_count, axis_count)
        distance_squared = float(owner.findall("distanceSquare")[0].attrib["value"])
        centre = elements.read_numbers(owner, "mean").reshape(axis_count)
        return Ellipsoid(centre, np.linalg.inv(covariance * distance_squared))
    if element.tag != "Quadrant":
        raise ValueError(f"a gate of the type {owner.tag} is not supported")
    locations = {
        item.attrib["divider_ref"]: float(item.attrib["location"]) for item in element.iterfind("position")
    }
    bounds = np.tile([-np.inf, np.inf], (axis_count, 1))
    for row, divider in zip(bounds, owner.iterfind("divider"), strict=True):
        if (location := locations.get(divider.attrib["id"])) is not None:
            cuts = [float(value.text or "") for value in divider.iterfind("value")]
            row[0] = max((cut for cut in cuts if cut <= location), default=-np.inf)
            row[1] = min((cut for cut in cuts if cut > location), default=np.inf)
    return Rectangle(bounds)
