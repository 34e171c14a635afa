"""Compensates a cohort's FCS files as the reference's workspace compensated its own.

An override maps the matrix that a reference file stores ("" if none) to the matrix that the workspace used
instead. Both are texts in the format of `$SPILLOVER`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dgcytof.io.fcs.linearization import Spillover, read_spillover
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import OpenedInput
from dgcytof.io.validation_report import ValidationReport


def format_spillover(source: FcsSource) -> str:
    """Return the matrix that `source` applies, or "". The text does not depend on the channels' order."""
    if source.spillover is None:
        return ""
    names = [source.channels[column].name for column in source.spillover.columns]
    order = np.argsort(names)
    # Rounding removes the error of the two inversions, and adding zero maps -0.0 to 0.0.
    matrix = np.linalg.inv(source.spillover.inverse)[np.ix_(order, order)].round(8) + 0.0
    return ",".join([str(len(names)), *sorted(names), *map(str, matrix.ravel().tolist())])


def apply_spillover_overrides(
    opened: Sequence[OpenedInput], overrides: Mapping[str, str], report: ValidationReport
) -> list[OpenedInput]:
    """Return `opened`, with the workspace's matrix in each FCS file whose own is a key of `overrides`."""
    # Files of one panel share these two objects, so a matrix is formatted and parsed once per panel.
    panel_matrices: dict[tuple[int, int], tuple[Spillover | None, str]] = {}
    updated = list(opened)
    for index, item in enumerate(opened if overrides else ()):
        if not isinstance(source := item.data, FcsSource):
            continue
        if (key := (id(source.channels), id(source.spillover))) not in panel_matrices:
            panel_matrices[key] = _select_matrix(source, overrides)
        spillover, warning = panel_matrices[key]
        if warning:
            report.add_warning(item.origin, warning)
        elif spillover is not source.spillover:
            report.add_note(
                item.origin,
                "takes the spillover matrix of the reference's workspace (compensate=false disables it)",
            )
            updated[index] = item._replace(data=source._replace(spillover=spillover))
    return updated


def _select_matrix(source: FcsSource, overrides: Mapping[str, str]) -> tuple[Spillover | None, str]:
    """Return the matrix for `source`, and a warning if its override cannot be applied."""
    if (text := overrides.get(format_spillover(source))) is None:
        return source.spillover, ""
    try:
        return read_spillover(text, tuple(channel.name for channel in source.channels)) if text else None, ""
    except ValueError as error:
        return source.spillover, f"the spillover matrix of the reference's workspace is not applied: {error}"
