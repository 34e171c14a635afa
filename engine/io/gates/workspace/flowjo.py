"""Reads the gates of one `Sample` element of a FlowJo 10 workspace."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from dgcytof.io.fcs.header import parse_count
from dgcytof.io.gates.workspace import elements
from dgcytof.io.gates.workspace.definitions import (
    AXIS_BINS,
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

_BOOLEAN_KINDS: dict[str, GateKind] = {"AndNode": "and", "OrNode": "or", "NotNode": "not"}


def read_keywords(sample: Element) -> dict[str, str]:
    return {
        keyword.get("name", "").upper(): keyword.get("value", "").strip()
        for keyword in sample.iterfind("Keywords/Keyword")
    }


def find_child_nodes(node: Element) -> list[Element]:
    """Return the populations below `node`, a plug-in's included. Statistics and platforms are skipped."""
    return [
        child
        for child in node.iterfind("Subpopulations/*")
        if child.tag in ("Population", "ExternalPopNode", *_BOOLEAN_KINDS)
    ]


def read_sample_gates(sample: Element) -> SampleGates:
    matrix = _read_matrix(sample.find("spilloverMatrix"))
    axes = {
        name: axis
        for axis in sample.iterfind("Transformations/*")
        for name in elements.get_names(axis, "parameter")
    }
    nodes: dict[GatePath, Element] = {}

    def add_nodes(parent: Element, parent_path: GatePath) -> None:
        for node in find_child_nodes(parent):
            nodes[path := create_unique_path(parent_path, node.attrib["name"], nodes)] = node
            add_nodes(node, path)

    add_nodes(sample.findall("SampleNode")[0], ())
    gates = {}
    for path, node in nodes.items():
        try:
            gate = _read_gate(node, path, nodes, axes, matrix)
        except elements.PARSE_ERRORS as error:
            gate = Gate(problem=elements.describe_error(error))
        # FlowJo stores -1 for a count that it has not computed.
        gates[path] = replace(gate, stored_count=parse_count(node.get("count", "")))
    names = (value for key, value in read_keywords(sample).items() if re.fullmatch(r"\$P\d+N", key))
    return SampleGates(gates, matrix, frozenset(names))


def _read_matrix(element: Element | None) -> Matrix | None:
    if element is None or not (rows := element.findall("spillover")):
        return None
    coefficients = [{item.attrib["parameter"]: float(item.attrib["value"]) for item in row} for row in rows]
    main_detectors = tuple(row.attrib["parameter"] for row in rows)
    detectors = tuple(dict.fromkeys(name for row in coefficients for name in row))
    values = np.array([[row.get(name, 0.0) for name in detectors] for row in coefficients])
    outputs = tuple(element.get("prefix", "") + name + element.get("suffix", "") for name in main_detectors)
    return Matrix(outputs, detectors, main_detectors, invert_spillover(values))


def _read_gate(
    node: Element,
    path: GatePath,
    paths: Collection[GatePath],
    axes: dict[str, Element],
    matrix: Matrix | None,
) -> Gate:
    kind, shape = _BOOLEAN_KINDS.get(node.tag, "region"), node.find("Gate/*")
    if kind != "region":
        names = elements.get_names(node, "Dependents/Dependent")
        operands = [operand for name in names if (operand := _find_operand(name, path, paths))]
        if names and len(operands) == len(names):
            return Gate(kind, operands=tuple((operand, False) for operand in operands))
        # A NotNode also holds a copy of the gate that it negates.
        if kind != "not" or shape is None:
            raise ValueError(f"its operands ({', '.join(names)}) are not all gates of this sample")
    if shape is None:
        raise ValueError("a plug-in computed it, and the workspace does not store its events")
    if shape.get("eventsInside") == "0":
        kind = "region" if kind == "not" else "not"
    is_rectangle = shape.tag == "RectangleGate"
    dimensions = tuple(
        _read_dimension(name, axes, matrix, is_rectangle)
        for name in elements.get_names(shape, "dimension/fcs-dimension")
    )
    return Gate(kind, dimensions, _read_region(shape, dimensions))


def _find_operand(name: str, path: GatePath, paths: Collection[GatePath]) -> GatePath | None:
    """Return the gate that `name` refers to. Paths are compared as text, since a name may contain a slash."""
    texts = {"/".join(other): other for other in paths}
    return texts.get(name) or texts.get(name.removeprefix("/")) or texts.get("/".join([*path[:-1], name]))


def _read_dimension(
    name: str, axes: dict[str, Element], matrix: Matrix | None, is_rectangle: bool
) -> Dimension:
    if matrix and name in matrix.outputs:
        dimension = Dimension(name, matrix, keep_linear)
        detector = matrix.main_detectors[matrix.outputs.index(name)]
    else:
        detector = name.removeprefix("Comp-")
        dimension = Dimension(name, None if detector == name else "file", keep_linear)
    if (axis := axes.get(name, axes.get(detector))) is not None:
        # A rectangle selects the same events on every scale, so it can do without an unsupported one.
        with suppress(*(elements.PARSE_ERRORS if is_rectangle else ())):
            transform, gain = create_transform(axis.tag, axis.attrib), float(axis.get("gain", "1"))
            return replace(dimension, transform=transform, limits=(0.0, 1.0), gain=gain or 1.0)
    return dimension


def _read_region(shape: Element, dimensions: tuple[Dimension, ...]) -> Region:
    """FlowJo stores rectangles and polygons in linear units, and ellipses in bins of the axes."""
    if not dimensions:
        raise KeyError("dimension")
    if shape.tag == "RectangleGate":
        rows = zip(dimensions, elements.read_bounds(shape), strict=True)
        return Rectangle(np.array([dimension.transform(bounds) for dimension, bounds in rows]))
    if shape.tag == "PolygonGate":
        columns = zip(dimensions, elements.read_vertices(shape).T, strict=True)
        return Polygon(np.column_stack([dimension.transform(column) for dimension, column in columns]))
    if shape.tag != "EllipsoidGate":
        raise ValueError(f"a gate of the type {shape.tag} is not supported")
    if [bool(dimension.bin_width) for dimension in dimensions] != [True, True]:
        raise ValueError("an ellipse needs two axes with known transforms")
    foci, edge = (elements.read_numbers(shape, f"{tag}/vertex") / AXIS_BINS for tag in ("foci", "edge"))
    # The edge points are the ends of the two axes. Those of the minor axis are less accurate than the foci.
    major_radius = np.linalg.norm(edge[[0, 2]] - edge[[1, 3]], axis=1).max() / 2
    focus = (foci[1] - foci[0]) / 2
    if (minor_radius_squared := major_radius**2 - focus @ focus) <= 0:
        raise ValueError("the foci of its ellipse lie outside it")
    covariance = minor_radius_squared * np.eye(2) + np.outer(focus, focus)
    return Ellipsoid(foci.mean(axis=0), np.linalg.inv(covariance))
