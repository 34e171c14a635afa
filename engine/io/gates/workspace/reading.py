"""Labels the events of a workspace's FCS files by their gates."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.hierarchy import sort_depth_first, trace_path
from dgcytof.core.message_formatting import format_list
from dgcytof.core.progress import track_progress
from dgcytof.io.gates import nesting
from dgcytof.io.gates.gate_tree import merge_gate_paths
from dgcytof.io.gates.labelled_cells import LabelledCells, ReferenceFile, read_fcs_markers
from dgcytof.io.gates.workspace.compensation import apply_workspace_matrices
from dgcytof.io.gates.workspace.definitions import Gate, GatePath, SampleGates
from dgcytof.io.gates.workspace.document import Workspace
from dgcytof.io.gates.workspace.event_values import EventValues
from dgcytof.io.gates.workspace.gating import GateEvaluator
from dgcytof.io.gates.workspace.naming import name_gates
from dgcytof.io.gates.workspace.population_selection import Leaf, select_populations
from dgcytof.io.gates.workspace.time_artifacts import find_time_artifacts
from dgcytof.io.metadata.sample_names import assign_sample_names
from dgcytof.io.metadata.sample_sheet import SampleKey
from dgcytof.io.tables.table import CategoricalColumn
from dgcytof.io.validation_report import ValidationReport

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings

logger = logging.getLogger(__name__)


class _GatedSample(NamedTuple):
    """Cells are numbered across all samples. `cells` holds those of each gate, and of the root at `()`."""

    gates: dict[GatePath, Gate]
    cells: dict[GatePath, np.ndarray]
    time_gates: set[GatePath]
    time_excluded_cells: np.ndarray


def read_workspace(
    workspace: Workspace,
    files: Sequence[ReferenceFile],
    sample_gates: Sequence[SampleGates],
    settings: Settings,
    report: ValidationReport,
) -> LabelledCells:
    """Label each event by its leaf gate. Raise InputError if a count that is stored is not reproduced."""
    origin, samples, cell_count = str(workspace.path), [], 0
    with track_progress("Applying gates", sum(file.source.events for file in files)) as advance:
        for file, gates in zip(files, sample_gates, strict=True):
            samples.append(_apply_gates(workspace, file, gates, cell_count, report))
            cell_count += file.source.events
            advance(file.source.events)
    report.raise_problems()

    names = name_gates([[path for path in sample.cells if path] for sample in samples])
    paths = ([names[path[:depth]] for depth in range(1, len(path) + 1)] for path in names if names[path])
    parents = merge_gate_paths([list(filter(None, path)) for path in paths])
    leaves, rejections = _collect_leaves(samples, names)
    selection = select_populations(leaves)
    _log_gates(origin, names, leaves, rejections | selection.rejections, report)
    for name, holder in selection.parents.items():
        if parents.get(name) == parents.get(holder):
            parents[name] = holder

    label = nesting.assign_populations(selection.populations.values(), cell_count)
    if overlap_count := np.count_nonzero(label == nesting.OVERLAP):
        report.add_warning(origin, f"{overlap_count:,} cells lie in gates that overlap, and are excluded")
    populations = [name for name, cells in selection.populations.items() if len(cells)]
    for file, sample in zip(files, samples, strict=True):
        _exclude_unknown_cells(label, file, sample, names, parents, populations, report)
    outer_gates = set(sort_depth_first(parents, populations)) - set(populations)
    enclosing = nesting.assign_enclosing_gates(
        (
            (names[path], sample.cells[path])
            for sample in samples
            for path in sorted(sample.cells, key=len)
            if names.get(path) in outer_gates
        ),
        label,
    )

    overrides: dict[str, str] = {}
    if settings.compensate:
        files, overrides = apply_workspace_matrices(files, sample_gates, report)
    keys = [SampleKey(file.source.path, file.stem) for file in files]
    sample_names = assign_sample_names(keys, [None] * len(files), report)
    sample_codes = np.repeat(np.arange(len(files), dtype=np.int32), [file.source.events for file in files])
    is_kept = label != nesting.OVERLAP
    return LabelledCells(
        origin,
        *read_fcs_markers(files, is_kept, settings.scale, report),
        CategoricalColumn(label[is_kept] + 1, ["", *selection.populations]),
        CategoricalColumn(sample_codes[is_kept], sample_names),
        file_samples={file.source.path: name for file, name in zip(files, sample_names, strict=True)},
        enclosing_gate=CategoricalColumn(enclosing.codes[is_kept], enclosing.categories),
        parents=parents,
        spillover_overrides=overrides,
    )


def _apply_gates(
    workspace: Workspace, file: ReferenceFile, sample: SampleGates, first_cell: int, report: ValidationReport
) -> _GatedSample:
    evaluator = GateEvaluator(sample, EventValues(file.source))
    tree = [path for path in evaluator.members if not sample.gates[path].is_component]
    _report_evaluation(workspace, file, sample, evaluator, report)
    masks = {(): np.ones(file.source.events, bool)} | {path: evaluator.members[path] for path in tree}
    time_gates, parents = evaluator.find_time_gates(), {path[:-1] for path in tree}
    leaves = [path for path in tree if path not in parents | time_gates and sample.gates[path].kind != "not"]
    cut_rows, gated_rows = evaluator.split_by_time(leaves)
    return _GatedSample(
        sample.gates,
        {path: np.flatnonzero(mask).astype(np.int32) + first_cell for path, mask in masks.items()},
        time_gates,
        np.setdiff1d(cut_rows, find_time_artifacts(file, cut_rows, gated_rows)) + first_cell,
    )


def _report_evaluation(
    workspace: Workspace,
    file: ReferenceFile,
    sample: SampleGates,
    evaluator: GateEvaluator,
    report: ValidationReport,
) -> None:
    origin, name = file.origin, workspace.path.name
    for path in evaluator.mismatches:
        report.add_problem(
            origin,
            f"gate {'/'.join(path)} holds {np.count_nonzero(evaluator.members[path]):,} events here, and "
            f"{sample.gates[path].stored_count:,} in {name}, so it is not reproduced. Check that this is "
            "the file that was gated, and save the workspace with its counts up to date; or export each gate "
            "as an FCS file.",
        )
    if evaluator.missing_channels:
        report.add_problem(
            origin,
            f"has no channel {format_list(sorted(evaluator.missing_channels))}, which it had when it was "
            f"gated in {name}. Give the file that was gated.",
        )
    omitted = defaultdict(list)
    for path, gate in sample.gates.items():
        if path in evaluator.problems and not gate.is_component:
            omitted[evaluator.problems[path]].append(path[-1])
    has_gates = any(not sample.gates[path].is_component for path in evaluator.members)
    for cause, gate_names in omitted.items():
        if has_gates:
            report.add_warning(
                origin, f"gates of {name} are left out ({format_list(gate_names, 10)}): {cause}"
            )
        else:
            report.add_problem(
                origin,
                f"gates of {name} cannot be applied ({format_list(gate_names, 10)}): {cause}. "
                "Export each gate as an FCS file instead.",
            )
    for path, cause in evaluator.bypassed.items():
        report.add_warning(
            origin, f"gate {path[-1]} is not applied, and its count shows that it excludes no event: {cause}"
        )
    unchecked = [path[-1] for path in evaluator.members if sample.gates[path].stored_count is None]
    if unchecked and workspace.stores_counts:
        report.add_warning(
            origin, f"{name} stores no count to check these gates against: {format_list(unchecked)}"
        )


def _collect_leaves(
    samples: Sequence[_GatedSample], names: dict[GatePath, str]
) -> tuple[dict[str, Leaf], dict[str, str]]:
    """Return the gates that have no child in any sample, and why some of them cannot be populations."""
    outer_names = {names[path[:depth]] for path in names for depth in range(1, len(path))}
    occurrences = defaultdict(list)
    for sample in samples:
        for path in sample.cells:
            if names.get(path) and names[path] not in outer_names:
                occurrences[names[path]].append((sample, path))
    leaves, rejections = {}, {}
    for name, pairs in occurrences.items():
        sample, path = pairs[0]
        if path in sample.time_gates:
            rejections[name] = "it is drawn on time alone"
        else:
            factors = frozenset(names.get(factor, "") for factor in _iterate_factors(sample.gates, path))
            cells = np.concatenate([sample.cells[path] for sample, path in pairs])
            leaves[name] = Leaf(cells, sample.gates[path].kind, factors)
    return leaves, rejections


def _iterate_factors(gates: dict[GatePath, Gate], path: GatePath) -> Iterator[GatePath]:
    for operand, is_negated in gates[path].operands if gates[path].kind == "and" else ():
        if not is_negated:
            yield operand
            yield from _iterate_factors(gates, operand)


def _exclude_unknown_cells(
    label: np.ndarray,
    file: ReferenceFile,
    sample: _GatedSample,
    names: dict[GatePath, str],
    parents: dict[str, str],
    populations: Sequence[str],
    report: ValidationReport,
) -> None:
    """Exclude the cells that are ungated for a reason that their markers do not show."""

    def exclude_ungated(cells: np.ndarray) -> int:
        ungated = cells[label[cells] == NONE]
        label[ungated] = nesting.OVERLAP
        return len(ungated)

    if count := exclude_ungated(sample.time_excluded_cells):
        report.add_note(
            file.origin, f"{count:,} cells miss a population only by their time, and are excluded"
        )
    paths = {names[path]: path for path in sample.cells if path}
    absent = [name for name in populations if name not in paths]
    ancestors = {
        next((paths[gate] for gate in trace_path(parents, name)[::-1] if gate in paths), ())
        for name in absent
    }
    if count := sum(exclude_ungated(sample.cells[path]) for path in ancestors):
        report.add_warning(
            file.origin,
            f"lacks gates that other samples have ({format_list(absent)}), so {count:,} ungated cells that "
            "may belong to them are excluded",
        )


def _log_gates(
    origin: str,
    names: dict[GatePath, str],
    leaves: dict[str, Leaf],
    rejections: dict[str, str],
    report: ValidationReport,
) -> None:
    paths = {name: "/".join(path) for path, name in names.items()}
    lines = [
        f"{paths[name]} -> {name} ({len(leaf.cells):,} events)"
        for name, leaf in leaves.items()
        if name not in rejections
    ]
    logger.info("Gates read from %s:\n  %s", origin, "\n  ".join(lines))
    for name, cause in rejections.items():
        report.add_warning(origin, f"gate {paths[name]} is no population, since {cause}")
    if unnamed := [repr(path[-1]) for path, name in names.items() if not name]:
        report.add_warning(origin, f"gates named {format_list(unnamed)} are read as ungated")
    if empty := [name for name, leaf in leaves.items() if not len(leaf.cells) and name not in rejections]:
        report.add_warning(origin, f"gates with 0 events are not learnt: {format_list(empty, 10)}")
