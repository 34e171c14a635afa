"""Reads a reference that has one FCS file per gate."""

from __future__ import annotations

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.gates import nesting
from dgcytof.io.gates.gate_names import split_names
from dgcytof.io.gates.gate_sheet import find_file_rows
from dgcytof.io.gates.gate_tree import merge_gate_paths
from dgcytof.io.gates.labelled_cells import (
    LabelledCells,
    ReferenceFile,
    parse_population_name,
    read_fcs_markers,
    split_rows,
)
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.metadata.sample_sheet import SampleSheet
from dgcytof.io.tables.table import CategoricalColumn
from dgcytof.io.validation_report import ValidationReport

logger = logging.getLogger(__name__)

GateNames = dict[int, tuple[str, str]]
"""The sample and the population ("" for ungated) of each leaf gate, by the index of its file."""


def read_gate_files(
    files: Sequence[ReferenceFile], stated_scale: str, sheet: SampleSheet | None, report: ValidationReport
) -> LabelledCells:
    """Return each distinct cell once. A `sheet` with a population column overrides the file names."""
    members, first_rows = nesting.number_events(_hash_events(files))
    shared_counts = nesting.count_shared_cells(members)
    inner_gates, identical_pairs = nesting.find_inner_gates(shared_counts)
    is_gate = np.array([not file.is_parent for file in files])
    for gate in np.flatnonzero(~is_gate).tolist():
        if not shared_counts[gate, is_gate].any():
            report.add_problem(
                files[gate].origin,
                "holds none of the gates' events, so its cells cannot be matched with theirs. Give the file "
                "that the gates were exported from, with the same compensation and scale.",
            )
    # A --parent file is no gate, even where a gate holds all of it.
    inner_gates = [[inner for inner in gates if is_gate[inner]] for gates in inner_gates]
    leaves = {gate: file for gate, file in enumerate(files) if is_gate[gate] and not inner_gates[gate]}
    sheet = sheet if sheet and "population" in sheet.rows[0].details else None
    names = _get_sheet_names(leaves, sheet, report) if sheet else _parse_file_names(leaves)
    report.raise_problems()
    for first, second in identical_pairs:
        if first in names and second in names and names[first][1] != names[second][1]:
            raise InputError(
                f"{files[first].origin} and {files[second].origin} hold identical events, "
                "so neither can name them. Remove one."
            )
    outer_names = {
        gate: name
        for gate, file in enumerate(files)
        if is_gate[gate]
        and inner_gates[gate]
        and (name := _name_outer_gate(file, inner_gates[gate], files, names, sheet))
    }
    _log_gates(files, names, outer_names, inner_gates, members, report)
    label, populations = _label_cells(
        files, names, set(outer_names.values()), members, len(first_rows), report
    )

    samples = list(dict.fromkeys(sample for sample, _ in names.values()))
    sample_codes = np.full(len(first_rows), -1, np.int32)
    for gate, (sample, _) in names.items():
        sample_codes[members[gate]] = samples.index(sample)
    for gate in sorted(set(range(len(files))) - set(names), key=lambda gate: len(members[gate])):
        own_codes = sample_codes[members[gate]]
        sample_codes[members[gate][own_codes < 0]] = own_codes.max(initial=0)

    is_kept, is_selected = label != nesting.OVERLAP, np.zeros(sum(map(len, members)), bool)
    is_selected[first_rows[is_kept]] = True
    enclosing = nesting.assign_enclosing_gates(
        ((name, members[gate]) for gate, name in outer_names.items()), label
    )
    leaf_names = {gate: name for gate, (_, name) in names.items() if name in populations}
    return LabelledCells(
        format_list(dict.fromkeys(os.path.dirname(file.origin) or "." for file in files)),
        *read_fcs_markers(files, is_selected, stated_scale, report),
        CategoricalColumn(label[is_kept] + 1, ["", *populations]),
        CategoricalColumn(sample_codes[is_kept], samples),
        file_samples={files[gate].source.path: sample for gate, (sample, _) in names.items()},
        enclosing_gate=CategoricalColumn(enclosing.codes[is_kept], enclosing.categories),
        parents=merge_gate_paths(_trace_gate_paths(leaf_names, outer_names, shared_counts)),
    )


def _label_cells(
    files: Sequence[ReferenceFile],
    names: GateNames,
    outer_names: Collection[str],
    members: Sequence[np.ndarray],
    cell_count: int,
    report: ValidationReport,
) -> tuple[np.ndarray, list[str]]:
    """Return each cell's population code, NONE or OVERLAP, and the populations."""
    gates_by_population, excluded_gates = defaultdict(list), []
    for gate, (_, population) in names.items():
        # A gate that is outer in one sample is no population in another, whose inner gates were not exported.
        if population in outer_names:
            excluded_gates.append(gate)
            report.add_warning(
                files[gate].origin, "is excluded: in another sample, this gate holds other gates"
            )
        elif population:
            gates_by_population[population].append(gate)
    population_cells = {
        population: np.unique(np.concatenate([members[gate] for gate in gates]))
        for population, gates in gates_by_population.items()
    }
    for population, others in nesting.find_crosscutting_gates(population_cells).items():
        report.add_warning(population, f"lies mostly in {format_list(others)}, so it is no population")
        del population_cells[population]
    label = nesting.assign_populations(population_cells.values(), cell_count)
    if overlap_count := np.count_nonzero(label == nesting.OVERLAP):
        overlapping = (
            name for name, cells in population_cells.items() if (label[cells] == nesting.OVERLAP).any()
        )
        report.add_warning(
            format_list(overlapping, 10),
            f"{overlap_count:,} cells lie in gates that overlap, and are excluded",
        )
    for gate in excluded_gates:
        label[members[gate]] = nesting.OVERLAP
    return label, list(population_cells)


def _hash_events(files: Sequence[ReferenceFile]) -> list[np.ndarray]:
    """Hash the stored channels that all files have, except those that an export may add or renumber."""
    extra_columns = [
        {
            normalize_name(c.name): i
            for i, c in enumerate(file.source.channels)
            if c.role != "other" and i not in file.columns
        }
        for file in files
    ]
    shared_names = sorted(set.intersection(*map(set, extra_columns)))
    hashes = []
    for file, extra in zip(files, extra_columns, strict=True):
        source, columns = file.source.as_stored(), [*file.columns, *(extra[name] for name in shared_names)]
        chunks = split_rows(np.arange(source.events), source)
        hashes.append(np.concatenate([nesting.hash_rows(source.take(rows, columns)) for rows in chunks]))
    return hashes


def _parse_file_names(leaves: dict[int, ReferenceFile]) -> GateNames:
    gates_by_directory: dict[Path, list[int]] = defaultdict(list)
    for gate, file in leaves.items():
        gates_by_directory[file.source.path.parent].append(gate)
    parsed = {}
    for directory, gates in gates_by_directory.items():
        pairs = split_names([leaves[g].stem for g in gates], [leaves[g].source.acquisition_id for g in gates])
        for gate, (sample, population) in zip(gates, pairs, strict=True):
            parsed[gate] = directory, sample or directory.name, parse_population_name(population)
    directory_counts = Counter(sample for _, sample in {entry[:2] for entry in parsed.values()})
    return {
        gate: (f"{directory.name}_{sample}" if directory_counts[sample] > 1 else sample, population)
        for gate, (directory, sample, population) in sorted(parsed.items())
    }


def _get_sheet_names(
    leaves: dict[int, ReferenceFile], sheet: SampleSheet, report: ValidationReport
) -> GateNames:
    paths = [file.source.path for file in leaves.values()]
    return {
        gate: (cells.get("sample_id") or path.parent.name, parse_population_name(cells.get("population", "")))
        for gate, path, cells in zip(leaves, paths, find_file_rows(sheet, paths, report), strict=True)
    }


def _name_outer_gate(
    file: ReferenceFile,
    inner_gates: Sequence[int],
    files: Sequence[ReferenceFile],
    names: GateNames,
    sheet: SampleSheet | None,
) -> str:
    """Return the name of a gate that holds `inner_gates`, or "" if the file stands for a whole sample.

    The file's name is read like that of a leaf in it, with the same text around the gate's name.
    """
    leaves = [gate for gate in inner_gates if gate in names and names[gate][1]]
    if not leaves:
        return ""
    sample, population = names[leaves[0]]
    prefix, separator, suffix = files[leaves[0]].stem.rpartition(population)
    prefix, suffix = (prefix, suffix) if separator else ("", "")
    if sheet and (row := find_file_rows(sheet, [file.source.path], ValidationReport())[0]):
        name = row.get("population", "")
    elif file.stem.startswith(prefix) and file.stem.endswith(suffix) and file.stem != sample:
        name = file.stem.removeprefix(prefix).removesuffix(suffix)
    else:
        holds_all = all(gate in leaves for gate, (other, name) in names.items() if other == sample and name)
        name = "" if holds_all else file.stem
    name = parse_population_name(name.strip())
    return "" if any(name == names[gate][1] for gate in leaves) else name


def _trace_gate_paths(
    leaf_names: dict[int, str], outer_names: dict[int, str], shared_counts: np.ndarray
) -> Iterator[list[str]]:
    """Yield the names of the outer gates that hold most of each gate, largest first, and then its own."""
    sizes = shared_counts.diagonal()
    outer_gates = sorted(outer_names, key=lambda gate: -sizes[gate])
    for gate, name in (leaf_names | outer_names).items():
        larger = outer_gates[: outer_gates.index(gate)] if gate in outer_names else outer_gates
        yield [
            *(outer_names[other] for other in larger if shared_counts[other, gate] * 2 > sizes[gate]),
            name,
        ]


def _log_gates(
    files: Sequence[ReferenceFile],
    names: GateNames,
    outer_names: dict[int, str],
    inner_gates: Sequence[Sequence[int]],
    members: Sequence[np.ndarray],
    report: ValidationReport,
) -> None:
    lines = [
        f"{files[gate].source.path.name} -> {population or 'ungated'} "
        f"({len(members[gate]):,} events, sample {sample})"
        for gate, (sample, population) in names.items()
    ]
    logger.info("Gates read from %d files:\n  %s", len(lines), "\n  ".join(lines))
    for gate, file in enumerate(files):
        if inner_gates[gate] and not file.is_parent:
            stems = format_list(files[inner].stem for inner in inner_gates[gate])
            role = f"the parent gate {outer_names[gate]}, and " if gate in outer_names else ""
            report.add_warning(
                file.origin, f"holds {stems}, so it is {role}no population: its other cells are ungated"
            )
        elif gate in names and not len(members[gate]):
            report.add_warning(file.origin, "has 0 events")
