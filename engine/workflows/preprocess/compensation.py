"""Gets the spillover matrix, and lays it out and checks it for each file."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.execution.map_reduce import map_items
from dgcytof.execution.partitions import Partition
from dgcytof.execution.run_context import RunContext
from dgcytof.io.validation_report import ValidationReport
from dgcytof.kernels.preprocessing import SparseSpillover
from dgcytof.stages.preprocess.spillover import (
    MIN_STAINED_BEAD_COUNT,
    Metal,
    Spillover,
    compress_matrix,
    estimate_spillover,
    find_stained_columns,
    lacks_expected_spillover,
)
from dgcytof.stages.sampling import spread_runs
from dgcytof.workflows.preprocess.raw_files import RawFile

_MAX_STAINED_BEADS = 200_000
_CHECKED_EVENTS = 2048
_MAX_CONDITION = 20
"""The solver's sweeps grow with the square of this. Metals' matrices are below 1.5."""
_MAX_TRANSFORMED_VALUE = 12
_MIN_EVENTS_FOR_SCALE = 100


def estimate_from_single_stains(file: RawFile) -> Spillover:
    """Spillover is a ratio within one event, so the beads need no normalisation."""
    counts = file.take_events(spread_runs(file.event_count, _MAX_STAINED_BEADS), list(file.metals))
    counts = counts[np.isfinite(counts).all(axis=1)].astype(np.float64)
    if counts.shape[1] < 2 or len(stained_columns := find_stained_columns(counts)) < 2:
        raise InputError(
            f"{file.origin}: is not a pool of single-stained beads: it needs most events to be bright in "
            f"one metal alone, and {MIN_STAINED_BEAD_COUNT} such events for each of two or more metals."
        )
    return estimate_spillover(counts, list(file.metals.values()), stained_columns)


def prepare_compensation(
    context: RunContext, files: Sequence[RawFile], spillover: Spillover, origin: str, report: ValidationReport
) -> list[SparseSpillover]:
    """Return each file's matrix over all its mass channels. `origin` names the source of `spillover`."""
    layouts: dict[object, tuple[np.ndarray, SparseSpillover, list[str]]] = {}
    matrices, compressed_matrices = [], []
    for file in files:
        if file.channels not in layouts:
            matrix = spillover.build_square_matrix(list(file.mass_columns))
            _check_matrix(matrix, file, spillover, origin)
            compressed = compress_matrix(matrix, list(file.metals))
            layouts[file.channels] = matrix, compressed, _list_differences(file, spillover)
        matrix, compressed, differences = layouts[file.channels]
        matrices.append(matrix)
        compressed_matrices.append(compressed)
        for message in differences:
            report.add_warning(file.origin, message)

    tasks = {str(index): Partition(index, 0, _CHECKED_EVENTS) for index in range(len(files))}
    findings = map_items(context, "check", tasks, _check_events, (files, matrices))
    for file, (is_transformed, lacks_spillover) in zip(files, findings.values(), strict=True):
        if is_transformed and context.settings.scale != "counts":
            report.add_problem(
                file.origin,
                f"has no value above {_MAX_TRANSFORMED_VALUE}, as after arcsinh. Compensation needs "
                "counts: give the raw file, or scale=counts if these are counts.",
            )
        elif lacks_spillover:
            report.add_warning(
                file.origin,
                "has far less signal in receiving channels than the matrix predicts, so it was probably "
                "compensated already, or the matrix is not for this panel",
            )
    report.raise_problems()
    return compressed_matrices


def _check_matrix(matrix: np.ndarray, file: RawFile, spillover: Spillover, origin: str) -> None:
    if not any(metal.mass in file.mass_columns for metal in spillover.emitters):
        raise InputError(
            f"{origin}: none of its metals ({format_list(metal.name for metal in spillover.emitters)}) is a "
            f"channel of {file.origin}. Give this panel's spillover."
        )
    if (condition := np.linalg.cond(matrix)) > _MAX_CONDITION:
        raise InputError(
            f"{origin}: its metals' signals are too alike to separate: the condition number is "
            f"{condition:.3g}, and the limit is {_MAX_CONDITION}. Check that it holds no percentages."
        )


def _list_differences(file: RawFile, spillover: Spillover) -> list[str]:
    emitters: dict[int, Metal] = {metal.mass: metal for metal in spillover.emitters}
    unmeasured, swapped = [], []
    for column, metal in file.metals.items():
        channel, emitter = file.channels[column], emitters.get(metal.mass)
        if emitter is None and channel.role == "marker":
            unmeasured.append(metal.name)
        elif emitter and emitter.element and metal.element and emitter.element != metal.element:
            swapped.append(f"{metal.name} for {emitter.name}")
    messages = [f"the matrix has no row for {format_list(unmeasured, 8)}, whose spillover stays"] * bool(
        unmeasured
    )
    return messages + [f"has another element than the matrix at a mass: {format_list(swapped)}"] * bool(
        swapped
    )


def _check_events(
    files: Sequence[RawFile], matrices: Sequence[np.ndarray], task: Partition
) -> tuple[bool, bool]:
    """Return whether a file's values look transformed, and whether they lack the matrix's spillover."""
    file = files[task.sample_index]
    counts = file.take_events(spread_runs(file.event_count, task.event_count), list(file.metals))
    counts = counts[np.isfinite(counts).all(axis=1)]
    is_transformed = len(counts) >= _MIN_EVENTS_FOR_SCALE and counts.max() <= _MAX_TRANSFORMED_VALUE
    return bool(is_transformed), lacks_expected_spillover(counts, matrices[task.sample_index])
