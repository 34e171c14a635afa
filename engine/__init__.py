"""Learn a lab's gates, label a cohort, and find the populations that nobody gated.

The functions match the command line's commands. Importing this package loads no numerical library.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from dgcytof.api import (
    annotate,
    cluster,
    compare,
    demo,
    doctor,
    evaluate,
    inspect,
    preprocess,
    promote,
    read,
    sweep,
    train,
    tune,
)
from dgcytof.core.errors import DeviceError, DgcytofError, InputError, OutputError, SettingsError
from dgcytof.core.version import __version__ as __version__

__all__ = [
    "DeviceError",
    "DgcytofError",
    "InputError",
    "Model",
    "OutputError",
    "Results",
    "SettingsError",
    "annotate",
    "cluster",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "inspect",
    "load_model",
    "preprocess",
    "promote",
    "read",
    "save_model",
    "sweep",
    "train",
    "tune",
]

_LAZY_ATTRIBUTES = {
    "Model": "core.model",
    "Results": "results",
    "load_model": "io.model_file",
    "save_model": "io.model_file",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_ATTRIBUTES:
        raise AttributeError(f"module 'dgcytof' has no attribute {name!r}")
    return getattr(import_module(f"dgcytof.{_LAZY_ATTRIBUTES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
