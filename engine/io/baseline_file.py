"""baseline.json: the bead counts that files are normalised to."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path

from dgcytof.core.errors import InputError
from dgcytof.io.atomic_write import write_json
from dgcytof.io.file_access import open_input_file

_FORMAT = "dgcytof baseline"
_FORMAT_VERSION = 1
_MAX_BYTES = 1 << 16


def write_baseline(path: Path, counts: Mapping[int, float]) -> None:
    """`counts` is by mass, and empty for a run without beads."""
    write_json(path, {"format": _FORMAT, "format_version": _FORMAT_VERSION, "counts": dict(counts)})


def read_baseline(path: Path) -> dict[int, float]:
    with open_input_file(path) as file:
        text = file.read(_MAX_BYTES)
    try:
        content = json.loads(text)
        counts = {int(mass): float(value) for mass, value in content["counts"].items()}
        is_valid = content["format"] == _FORMAT and all(0 < value < math.inf for value in counts.values())
        is_newer = content["format_version"] > _FORMAT_VERSION
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        is_valid = False
    if not is_valid:
        raise InputError(f"{path}: is not a baseline. Give the baseline.json that dgcytof preprocess wrote.")
    if is_newer:
        raise InputError(f"{path}: was written by a newer dgcytof. Upgrade to use it.")
    if not counts:
        raise InputError(f"{path}: holds no baseline, because its run used no beads. Give another.")
    return counts
