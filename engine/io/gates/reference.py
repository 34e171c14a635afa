"""Reads a reference: labelled tables, one FCS file per gate, or a workspace with its FCS files."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_count, format_list, get_natural_sort_key
from dgcytof.core.samples import Channel, Reference
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.gates.gate_files import read_gate_files
from dgcytof.io.gates.gate_tree import attach_gate_tree, format_gate_tree, merge_parents
from dgcytof.io.gates.hierarchy_sheet import apply_hierarchy_sheet, read_hierarchy_sheet
from dgcytof.io.gates.label_check import check_labels_are_gates
from dgcytof.io.gates.labelled_cells import (
    LabelledCells,
    ReferenceFile,
    read_labelled_fcs,
    read_labelled_table,
)
from dgcytof.io.gates.reference_inputs import ReferenceInputs, open_reference_inputs
from dgcytof.io.gates.sample_attributes import DEFAULT_GROUP_COLUMN, get_sample_batches, get_sample_groups
from dgcytof.io.gates.scatter import drop_unused_scatter
from dgcytof.io.inputs import OpenedInput
from dgcytof.io.marker_selection import select_common_markers
from dgcytof.io.metadata import scale
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.metadata.matching import MarkerMatcher
from dgcytof.io.metadata.panel import read_panel
from dgcytof.io.rescaled_source import rescale_values
from dgcytof.io.tables.table import CategoricalColumn
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.sampling import spread_rows

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings

logger = logging.getLogger(__name__)

MAX_POPULATIONS = 1000


def read_reference(
    references: Any,
    settings: Settings,
    panel: Any = None,
    label_column: str = "label",
    parents: Any = (),
    group_column: str | None = None,
    hierarchy: Any = None,
) -> Reference:
    """Return the gated cells in `references`, on the arcsinh scale.

    `references` are tables with `label_column`, FCS files of one gate each, or FCS files with a FlowJo
    workspace or Gating-ML file. `parents` are the FCS files that gate files were exported from: their other
    events are ungated. `group_column` names the column of a table or gate sheet that gives
    `Reference.groups`. `hierarchy` is a sheet of populations and their parents.
    One InputError lists every problem with the headers.
    """
    report, parsed_panel, hierarchy_sheet = ValidationReport(), None, None
    with report.collect_errors():
        parsed_panel = None if panel is None else read_panel(panel)
    with report.collect_errors():
        hierarchy_sheet = None if hierarchy is None else read_hierarchy_sheet(hierarchy)
    text_columns = label_column, group_column or DEFAULT_GROUP_COLUMN, "batch"
    inputs = open_reference_inputs(
        references, parents, [panel, hierarchy], *text_columns[:2], settings.compensate, report
    )
    report.raise_problems()

    opened = [*inputs.labelled, *inputs.gates, *inputs.parents]
    excluded_keys = set(map(normalize_name, text_columns))
    candidates = select_common_markers(opened, parsed_panel, report, excluded_keys, with_scatter=True)
    matcher = MarkerMatcher(candidates, parsed_panel)
    for item in opened:
        match = matcher.match(item.data.channels)
        match.add_to_report(item.origin, report)
        extra = [name for name in match.unused_markers if normalize_name(name) not in excluded_keys]
        if extra and panel is None:
            report.add_warning(
                item.origin,
                f"has markers that other inputs lack, which are not used: {format_list(extra, 10)}",
            )
    report.raise_problems()

    parts = _read_parts(inputs, matcher, text_columns, settings, report)
    report.raise_problems()
    origin = format_list(part.origin for part in parts)
    markers = _drop_unmeasured_markers(parts, matcher.markers, panel is not None, origin, report)
    cofactor = settings.cofactor or _choose_cofactor(parts, markers, opened, origin, report)
    for part in parts:
        report.add_note(part.origin, part.estimate.describe(cofactor))
        if part.estimate.scale == "counts":
            np.arcsinh(np.divide(part.values, np.float32(cofactor), out=part.values), out=part.values)
    gate_parents = merge_parents(part.parents for part in parts)
    if hierarchy_sheet is not None:
        names = {name for part in parts for name in part.label.categories if name}
        gate_parents = apply_hierarchy_sheet(hierarchy_sheet, names, gate_parents)
    reference = drop_unused_scatter(
        _join_parts(parts, markers, float(cofactor), gate_parents, origin, report)
    )
    if inputs.labelled or inputs.workspace is None:
        check_labels_are_gates(reference, origin)
    groups = get_sample_groups(parts, inputs.sheet, reference.samples, group_column)
    report.log_notes()
    logger.info(
        "Reference: %s cells (%s ungated) in %d populations and %s, with %d markers: %s",
        f"{len(reference.label):,}",
        f"{np.count_nonzero(reference.label == NONE):,}",
        len(reference.populations),
        format_count(len(reference.samples), "sample"),
        len(reference.markers),
        ", ".join(marker.marker for marker in reference.markers),
    )
    if reference.parents:
        logger.info("Gate tree:\n%s", format_gate_tree(reference))
    return replace(
        reference, groups=groups, batches=get_sample_batches(parts, inputs.sheet, reference.samples)
    )


def _read_parts(
    inputs: ReferenceInputs,
    matcher: MarkerMatcher,
    text_columns: Sequence[str],
    settings: Settings,
    report: ValidationReport,
) -> list[LabelledCells]:
    def create_file(item: OpenedInput, is_parent: bool = False) -> ReferenceFile:
        assert isinstance(item.data, FcsSource)
        return ReferenceFile(
            item.origin, item.stem, item.data, matcher.match(item.data.channels).columns, is_parent
        )

    parts, tables = [], []
    for item in inputs.labelled:
        with report.collect_errors():
            if isinstance(item.data, FcsSource):
                parts.append(read_labelled_fcs(create_file(item), text_columns[0], settings.scale, report))
            else:
                tables.append(
                    read_labelled_table(item, matcher.match(item.data.channels).columns, text_columns, report)
                )
    estimates = [
        scale.STATED_SCALES.get(settings.scale) or _estimate_table_scale(t.values, matcher.markers)
        for t in tables
    ]
    estimates = scale.resolve_scales(
        estimates, [table.origin for table in tables], [None] * len(tables), report
    )
    for table, estimate in zip(tables, estimates, strict=True):
        values = (
            rescale_values(table.values, 1 / estimate.divisor, True) if estimate.divisor else table.values
        )
        parts.append(replace(table, values=values, estimate=estimate))

    files = [*map(create_file, inputs.gates), *(create_file(item, is_parent=True) for item in inputs.parents)]
    if inputs.workspace is not None:
        from dgcytof.io.gates.workspace.reading import read_workspace

        parts.append(read_workspace(inputs.workspace, files, inputs.sample_gates, settings, report))
    elif files:
        parts.append(read_gate_files(files, settings.scale, inputs.sheet, report))
    return parts


def _estimate_table_scale(values: np.ndarray, markers: Sequence[Channel]) -> scale.ScaleEstimate:
    unmeasured = _find_unmeasured_columns(values)
    columns = [
        column
        for column, marker in enumerate(markers)
        if column not in unmeasured and marker.role != "scatter"
    ]
    probe = values[spread_rows(len(values), scale.PROBE_CELLS)][:, columns]
    return scale.estimate_scale(probe, [markers[column].marker for column in columns])


def _find_unmeasured_columns(values: np.ndarray) -> dict[int, str]:
    """Return the columns that are empty or hold row numbers, each with its description."""
    is_empty = np.isnan(np.fmax.reduce(values, axis=0, initial=np.nan)) & (len(values) > 0)
    with np.errstate(invalid="ignore"):
        is_row_number = (np.diff(values[:1000], axis=0) == 1).all(axis=0) & (len(values) >= 20)
    columns = np.flatnonzero(is_empty | is_row_number).tolist()
    return {column: "has no values" if is_empty[column] else "only counts the rows" for column in columns}


def _drop_unmeasured_markers(
    parts: Sequence[LabelledCells],
    markers: Sequence[Channel],
    has_panel: bool,
    origin: str,
    report: ValidationReport,
) -> tuple[Channel, ...]:
    """Remove such markers from `parts`, and return the others. With a panel, each is a problem instead."""
    columns = set(range(len(markers)))
    for part in parts:
        for column, cause in _find_unmeasured_columns(part.values).items():
            if has_panel:
                report.add_problem(
                    part.origin, f"{markers[column].marker} {cause}. Set its marker_class to none."
                )
            report.add_warning(part.origin, f"column {markers[column].marker} {cause}, and is not used")
            columns.discard(column)
    if len(columns) < 2:
        report.add_problem(origin, "fewer than two markers have values. Export the table again.")
    report.raise_problems()
    for part in parts if len(columns) < len(markers) else ():
        part.values = part.values.take(sorted(columns), axis=1)
    return tuple(markers[column] for column in sorted(columns))


def _choose_cofactor(
    parts: Sequence[LabelledCells],
    markers: Sequence[Channel],
    inputs: Sequence[OpenedInput],
    origin: str,
    report: ValidationReport,
) -> float:
    """Return 5 for mass cytometry, or a fitted cofactor if names or values indicate fluorescence."""
    has_names = any(scale.has_fluorescence_names(item.data.channels) for item in inputs)
    raw = [part.values for part in parts if part.estimate.scale == "counts"]
    if not raw:
        if has_names and not all(part.estimate.divisor for part in parts):
            raise InputError(
                f"{origin}: is transformed fluorescence, and new files must be transformed alike. "
                "Set cofactor= to the one that was used (often 150)."
            )
        return scale.MASS_COFACTOR
    probe = np.concatenate([values[spread_rows(len(values), 50_000)] for values in raw])
    probe = probe[:, [marker.role != "scatter" for marker in markers]]
    has_metals = any(channel.mass for item in inputs for channel in item.data.channels)
    if not has_names and (has_metals or len(probe) < 100 or not scale.has_fluorescence_values(probe)):
        return scale.MASS_COFACTOR
    cofactor = scale.fit_cofactor(probe)
    report.add_note(
        origin, f"fluorescence: cofactor {cofactor:g} fits the unstained cells (cofactor= sets another)"
    )
    return cofactor


def _join_parts(
    parts: Sequence[LabelledCells],
    markers: tuple[Channel, ...],
    cofactor: float,
    gate_parents: dict[str, str],
    origin: str,
    report: ValidationReport,
) -> Reference:
    values = parts[0].values if len(parts) == 1 else np.concatenate([part.values for part in parts])
    label = CategoricalColumn.concatenate([part.label for part in parts])
    sample = CategoricalColumn.concatenate([part.sample for part in parts])
    is_finite = np.isfinite(values).all(axis=1)
    names = {label.categories[code] for code in np.unique(label.codes[is_finite])} - {""}
    if not is_finite.all():
        affected = [markers[c].marker for c in np.flatnonzero(~np.isfinite(values[~is_finite]).all(axis=0))]
        cell_count = np.count_nonzero(~is_finite)
        report.add_warning(
            origin,
            f"{cell_count:,} cells with a missing or infinite value ({format_list(affected)}) are excluded",
        )
        if lost := sorted({label.categories[code] for code in np.unique(label.codes)} - {"", *names}):
            report.add_warning(
                origin, f"every cell of {format_list(lost)} has a missing value, so training cannot learn it"
            )
        values = values[is_finite]

    populations = tuple(sorted(names, key=get_natural_sort_key))
    if not 2 <= len(populations) <= MAX_POPULATIONS:
        report.log_notes()
        raise InputError(
            f"{origin}: training needs 2 to {MAX_POPULATIONS:,} populations, and it has {len(populations):,}"
            f"{f' ({format_list(populations)})' if populations else ''}. Give one FCS file per gate, or a "
            "table whose label column (--label-column) names each cell's population."
        )
    spelling_counts = Counter(name.casefold() for name in populations)
    if similar := [name for name in populations if spelling_counts[name.casefold()] > 1]:
        report.add_warning(
            origin, f"populations that differ only in letter case are kept apart: {format_list(similar, 10)}"
        )
    indices = {name: index for index, name in enumerate(populations)}
    label_codes = np.array([indices.get(name, NONE) for name in label.categories], np.int16)[
        label.codes[is_finite]
    ]
    used_codes, sample_codes = np.unique(sample.codes[is_finite], return_inverse=True)
    samples = tuple(sample.categories[code] for code in used_codes)
    overrides = {key: text for part in parts for key, text in part.spillover_overrides.items()}
    reference = Reference(
        values,
        label_codes,
        sample_codes.astype(np.int32),
        markers,
        populations,
        samples,
        cofactor,
        spillover_overrides=overrides,
    )
    enclosing = CategoricalColumn.concatenate(
        [part.enclosing_gate or CategoricalColumn.fill("", len(part.values)) for part in parts]
    )
    return attach_gate_tree(reference, gate_parents, replace(enclosing, codes=enclosing.codes[is_finite]))
