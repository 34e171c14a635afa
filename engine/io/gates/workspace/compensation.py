"""Gives the reference's files the spillover matrices that their gates were drawn with."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dgcytof.io.fcs.linearization import Spillover
from dgcytof.io.gates.labelled_cells import ReferenceFile
from dgcytof.io.gates.workspace.definitions import SampleGates
from dgcytof.io.gates.workspace.event_values import MissingChannelError, convert_matrix
from dgcytof.io.spillover_overrides import format_spillover
from dgcytof.io.validation_report import ValidationReport

# A workspace stores a copy of the file's matrix with rounded coefficients.
_COEFFICIENT_TOLERANCE = 1e-4


def apply_workspace_matrices(
    files: Sequence[ReferenceFile], samples: Sequence[SampleGates], report: ValidationReport
) -> tuple[list[ReferenceFile], dict[str, str]]:
    """Return the files with the workspace's matrices, and the equivalent `spillover_overrides`."""
    updated, overrides = [], dict[str, str]()
    for file, sample in zip(files, samples, strict=True):
        source = file.source
        # A matrix whose detectors the file lacks was applied before export, or belongs to another panel.
        with suppress(MissingChannelError):
            spillover = convert_matrix(source, sample.matrix) if sample.matrix else source.spillover
            matrices = (_expand_matrix(item, len(source.channels)) for item in (spillover, source.spillover))
            if np.abs(np.subtract(*matrices)).max() > _COEFFICIENT_TOLERANCE:
                source = source._replace(spillover=spillover)
                report.add_note(file.origin, "takes the workspace's spillover matrix, which the model keeps")
        text = format_spillover(source)
        if overrides.setdefault(format_spillover(file.source), text) != text:
            report.add_warning(
                file.origin,
                "the workspace gives it another spillover matrix than an earlier sample, though their files "
                "do not differ in that. annotate uses the earlier sample's matrix for both: export them "
                "compensated to avoid that",
            )
        updated.append(replace(file, source=source))
    return updated, {stored: used for stored, used in overrides.items() if stored != used}


def _expand_matrix(spillover: Spillover | None, channel_count: int) -> np.ndarray:
    matrix = np.eye(channel_count)
    if spillover is not None:
        matrix[np.ix_(spillover.columns, spillover.columns)] = spillover.inverse
    return matrix
