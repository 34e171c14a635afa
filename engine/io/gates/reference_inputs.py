"""Classifies the paths of a reference into labelled inputs, gate files, a workspace and a gate sheet."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.gates.gate_sheet import read_gate_sheet
from dgcytof.io.gates.labelled_cells import check_label_column, find_label_channel
from dgcytof.io.inputs import OpenedInput, as_list, is_path, open_inputs
from dgcytof.io.metadata.sample_sheet import SampleSheet
from dgcytof.io.validation_report import ValidationReport

if TYPE_CHECKING:
    from dgcytof.io.gates.workspace.definitions import SampleGates
    from dgcytof.io.gates.workspace.document import Workspace

_WORKSPACE_SUFFIXES = (".wsp", ".xml")


@dataclass(frozen=True)
class ReferenceInputs:
    """`labelled` inputs name each cell. `gates` are named by `workspace`, `sheet` or their file names.

    With a workspace, `sample_gates` holds the gates of each file in `gates`.
    """

    labelled: list[OpenedInput]
    gates: list[OpenedInput]
    parents: list[OpenedInput]
    workspace: Workspace | None
    sample_gates: list[SampleGates]
    sheet: SampleSheet | None


def open_reference_inputs(
    references: Any,
    parents: Any,
    sheets: Sequence[Any],
    label_column: str,
    group_column: str,
    compensate: bool,
    report: ValidationReport,
) -> ReferenceInputs:
    """Open the headers. `sheets` are the paths of other arguments, which may lie among the files."""
    values = [Path(value).expanduser() if is_path(value) else value for value in as_list(references)]
    paths = [value for value in values if isinstance(value, Path)]
    workspaces = [
        path for path in paths if path.suffix.lower() in _WORKSPACE_SUFFIXES and not os.path.isdir(path)
    ]
    if len(workspaces) > 1:
        raise InputError(
            f"{format_list(workspaces)}: only one workspace or Gating-ML file can be read. Name one."
        )
    workspace = _open_workspace(workspaces[0]) if workspaces else None
    has_fcs = workspace or any(os.path.isdir(path) or path.suffix.lower() == ".fcs" for path in paths)
    sheet = next(filter(None, (read_gate_sheet(path, group_column) for path in paths if has_fcs)), None)
    ignore = [*sheets, *workspaces, sheet and sheet.origin, *as_list(parents)]
    if workspace and len(values) == 1 + bool(sheet):
        values = list(workspace.locate_files())

    labelled: list[OpenedInput] = []
    gates: list[OpenedInput] = []
    for item in open_inputs(values, report, compensate, ignore):
        is_gate = isinstance(item.data, FcsSource) and (
            workspace or find_label_channel(item.data, label_column) is None
        )
        (gates if is_gate else labelled).append(item)
    gate_directories = {item.directory for item in gates if item.directory}
    for item in list(labelled):
        if isinstance(item.data, FcsSource):
            continue
        if item.directory in gate_directories and item.data.find_column(label_column) is None:
            report.add_note(item.origin, f"has no column {label_column}, and is skipped")
            labelled.remove(item)
            continue
        with report.collect_errors():
            check_label_column(item.data, label_column)
    parent_inputs = open_inputs(parents, report, compensate) if as_list(parents) else []
    for item in parent_inputs:
        if not isinstance(item.data, FcsSource) or not gates or workspace:
            report.add_problem(
                item.origin, "a parent must be an FCS file, and goes with one FCS file per gate."
            )
    if workspace and not gates and not report.problems:
        raise InputError(
            f"{workspace.path}: holds gates but no events. Name its FCS files or their directory after it."
        )
    if not workspace and (
        unread := [path for directory in gate_directories for path in directory.glob("*.wsp")]
    ):
        report.add_warning(
            format_list(unread), "is not read, so each FCS file is taken as a gate. Name it to use its gates"
        )
    sample_gates = []
    if workspace and gates:
        pairs = workspace.match_files(gates, report)
        gates, sample_gates = [item for item, _ in pairs], [sample for _, sample in pairs]
    return ReferenceInputs(labelled, gates, parent_inputs, workspace, sample_gates, sheet)


def _open_workspace(path: Path) -> Workspace:
    from dgcytof.io.gates.workspace.document import Workspace

    return Workspace(path)
