"""The axis transforms of Gating-ML 2.0 and FlowJo 10. Each maps its axis to the range 0 to 1."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from dgcytof.io.gates.workspace.definitions import Transform, import_optional_module

_BIEX_CHANNELS = 4096
_PARAMETERS = {
    "flin": ("T", "A"),
    "flog": ("T", "M"),
    "fasinh": ("T", "M", "A"),
    "logicle": ("T", "M", "W", "A"),
    "hyperlog": ("T", "M", "W", "A"),
    "linear": ("minRange", "maxRange"),
    "log": ("offset", "decades"),
    "biex": ("neg", "width", "pos", "maxRange"),
}


def keep_linear(values: np.ndarray) -> np.ndarray:
    return values


def create_transform(name: str, attributes: Mapping[str, str]) -> Transform:
    """Return the transform of the XML element `name`. Raise ValueError or KeyError if it is not valid."""
    if name not in _PARAMETERS:
        raise ValueError(f"the transform {name} is not supported")
    return _create_cached_transform(name, *(float(attributes[key]) for key in _PARAMETERS[name]))


@lru_cache(maxsize=256)
def _create_cached_transform(name: str, *parameters: float) -> Transform:
    transform = _define_transform(name, parameters)
    with np.errstate(all="ignore"):
        probe = transform(np.array([1.0, 1e5]))
    if not (np.isfinite(probe).all() and probe[0] < probe[1]):
        raise ValueError(f"the transform {name} has invalid parameters")
    return transform


def _define_transform(name: str, parameters: tuple[float, ...]) -> Transform:
    if name in ("flin", "linear"):
        bottom, top = parameters if name == "linear" else (-parameters[1], parameters[0])
        return lambda x: (x - bottom) / (top - bottom)
    if name == "flog":
        top, decades = parameters
        return lambda x: 1 + np.log10(np.maximum(x / top, np.finfo(np.float64).tiny)) / decades
    if name == "log":
        offset, decades = parameters
        return _extend_range(lambda x: (np.log10(x) - np.log10(offset)) / decades, offset, np.inf)
    if name == "fasinh":
        top, positive, negative = parameters[0], *np.multiply(parameters[1:], np.log(10))
        return lambda x: (np.arcsinh(x * np.sinh(positive) / top) + negative) / (positive + negative)
    if name == "biex":
        if not (parameters[1] <= -1 and parameters[2] > 0 and parameters[3] > 0):
            raise ValueError("the transform biex has invalid parameters")
        biex = import_optional_module("flowkit").transforms.WSPBiexTransform(*parameters)
        values = biex.inverse(np.arange(_BIEX_CHANNELS + 1))
        coordinates = np.linspace(0, 1, len(values))
        return _extend_range(lambda x: np.interp(x, values, coordinates), values[0], values[-1])
    top, decades, width, _ = parameters
    if not (top > 0 and 0 <= 2 * width <= decades):
        raise ValueError(f"the transform {name} has invalid parameters")
    function = getattr(import_optional_module("flowutils.transforms"), name)
    # FlowUtils finds a root for each value, which needs finite ones.
    return lambda x: np.where(np.isfinite(x), function(np.where(np.isfinite(x), x, 0), None, *parameters), x)


def _extend_range(transform: Transform, minimum: float, maximum: float) -> Transform:
    """Beyond its range, `transform` is constant. Add a negligible slope there, so that order is kept."""

    def apply_extended(values: np.ndarray) -> np.ndarray:
        clipped = np.clip(values, minimum, min(maximum, np.finfo(np.float64).max))
        return transform(clipped) + 1e-9 * np.arcsinh(values - clipped)

    return apply_extended
