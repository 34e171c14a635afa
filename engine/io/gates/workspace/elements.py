"""Reads the XML elements that FlowJo and Gating-ML share. Malformed ones raise one of PARSE_ERRORS."""

from __future__ import annotations

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from dgcytof.io.file_access import open_input_file

PARSE_ERRORS = (ElementTree.ParseError, ValueError, LookupError, ArithmeticError, RecursionError)


def read_document(path: Path) -> Element:
    """Return the root, with namespaces removed from all tags and attributes."""
    with open_input_file(path) as file:
        root = ElementTree.parse(file).getroot()
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    return root


def describe_error(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def get_names(element: Element, path: str) -> tuple[str, ...]:
    return tuple(child.attrib["name"] for child in element.iterfind(path))


def read_numbers(element: Element, path: str) -> np.ndarray:
    """Return a matrix with a row for each element at `path`, holding the `value` of its children."""
    rows = [[float(child.attrib["value"]) for child in row] for row in element.iterfind(path)]
    if not rows:
        raise KeyError(path)
    return np.array(rows)


def read_bounds(element: Element) -> np.ndarray:
    """Return the minimum and maximum of each dimension of a rectangle. An absent one is infinite."""
    dimensions = element.iterfind("dimension")
    return np.array([[float(item.get("min", "-inf")), float(item.get("max", "inf"))] for item in dimensions])


def read_vertices(element: Element) -> np.ndarray:
    vertices = read_numbers(element, "vertex")
    if len(vertices) < 3 or vertices.shape[1] != 2 or len(element.findall("dimension")) != 2:
        raise ValueError("a polygon needs two dimensions and three vertices")
    return vertices
