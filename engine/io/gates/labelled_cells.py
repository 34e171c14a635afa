"""Labelled cells from a table or an FCS file, before they are transformed and joined into a reference."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.core.samples import Source
from dgcytof.io.fcs.concatenation import find_concatenation, find_sample_channels
from dgcytof.io.fcs.header import get_population_keyword, read_header
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import OpenedInput, report_reader_notes
from dgcytof.io.metadata import scale
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.rescaled_source import RescaledSource
from dgcytof.io.tables.table import CategoricalColumn, Table, get_chunk_rows
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.sampling import spread_rows

_UNGATED_CODE = re.compile(r"(-?0|-1)([.,]0+)?")
_UNGATED_TEXT = re.compile(r"|na|nan|#?n/a|<na>|none|null|ungated|unassigned|unlabell?ed", re.IGNORECASE)


@dataclass
class LabelledCells:
    """`values` (float32, cells x markers) are on `estimate.scale`. An empty `label` is ungated.

    `attributes` holds further text columns of a table, by name. `file_samples` maps FCS files to samples.
    `enclosing_gate` is empty for a cell that has none. It and the next two are as in `Reference`.
    """

    origin: str
    values: np.ndarray
    estimate: scale.ScaleEstimate
    label: CategoricalColumn
    sample: CategoricalColumn
    attributes: dict[str, CategoricalColumn] = field(default_factory=dict)
    file_samples: dict[Path, str] = field(default_factory=dict)
    enclosing_gate: CategoricalColumn | None = None
    parents: dict[str, str] = field(default_factory=dict)
    spillover_overrides: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ReferenceFile:
    """An FCS file with its markers' `columns`. A parent supplies ungated cells and names no population."""

    origin: str
    stem: str
    source: FcsSource
    columns: tuple[int, ...]
    is_parent: bool = False


def parse_population_name(label: str) -> str:
    """Return the population that `label` names, or "" for ungated. Spreadsheets may save `1` as `1.0`."""
    if _UNGATED_TEXT.fullmatch(label) or _UNGATED_CODE.fullmatch(label):
        return ""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def _resolve_labels(label: CategoricalColumn, origin: str, report: ValidationReport) -> CategoricalColumn:
    is_ungated_code = np.array([bool(_UNGATED_CODE.fullmatch(name)) for name in label.categories], bool)
    if cell_count := int(is_ungated_code[label.codes].sum()):
        cells = format_count(cell_count, "cell")
        report.add_warning(origin, f"label 0 or -1 is read as ungated in {cells}; rename it if it is a gate")
    return CategoricalColumn(label.codes, list(map(parse_population_name, label.categories)))


def check_label_column(table: Table, label_column: str) -> None:
    if table.find_column(label_column) is None:
        names = [
            name
            for position, name in enumerate(table.header)
            if name and position not in table.numeric_positions
        ]
        raise InputError(
            f"{table.origin}: has no column {label_column}"
            + (f"; its text columns are {format_list(names, 10)}" if names else "")
            + ". Name the column of populations with --label-column."
        )


def read_labelled_table(
    item: OpenedInput, columns: Sequence[int], text_columns: Sequence[str], report: ValidationReport
) -> LabelledCells:
    """Read a table's markers and those of `text_columns` that it has, of which the first holds the labels.

    The caller sets `estimate`.
    """
    table = item.data
    assert isinstance(table, Table)
    positions = {name: p for name in text_columns if (p := table.find_column(name)) is not None}
    if table.sample_position is not None:
        positions["sample"] = table.sample_position
    strict_columns = [c for c in columns if table.numeric_positions[c] not in table.empty_positions]
    chunks = list(table.read_chunks(columns, list(positions.values()), strict_columns))
    report_reader_notes(table, item.origin, report)
    values = np.empty((sum(len(chunk.values) for chunk in chunks), len(columns)), np.float32)
    np.concatenate([values[:0], *(chunk.values for chunk in chunks)], out=values)
    text = {
        name: CategoricalColumn.concatenate([chunk.text[index] for chunk in chunks])
        for index, name in enumerate(positions)
    }
    sample = text.get("sample") or CategoricalColumn.fill("", len(values))
    sample = CategoricalColumn(
        sample.codes, [table.get_sample_name(name, item.stem) for name in sample.categories]
    )
    label = _resolve_labels(text[text_columns[0]], item.origin, report)
    return LabelledCells(item.origin, values, scale.COUNTS, label, sample, text)


def read_fcs_markers(
    files: Sequence[ReferenceFile], is_selected: np.ndarray, stated_scale: str, report: ValidationReport
) -> tuple[np.ndarray, scale.ScaleEstimate]:
    """Return the markers of the events where `is_selected` (over all `files`) is true, and their scale."""
    estimate = _estimate_common_scale(files, stated_scale, report)
    values = np.empty((np.count_nonzero(is_selected), len(files[0].columns)), np.float32)
    masks, offset = np.split(is_selected, np.cumsum([file.source.events for file in files])[:-1]), 0
    for file, mask in zip(files, masks, strict=True):
        source: Source = file.source.select_scale(estimate.scale, file.origin, report)
        if estimate.divisor:
            source = RescaledSource(source, frozenset(file.columns), 1 / estimate.divisor, is_linear=True)
        for rows in split_rows(np.flatnonzero(mask), source):
            values[offset : offset + len(rows)] = source.take(rows, file.columns)
            offset += len(rows)
    return values, estimate


def split_rows(rows: np.ndarray, source: Source) -> list[np.ndarray]:
    """Split `rows` into at least one chunk, each small enough to read at once."""
    return np.array_split(rows, len(rows) // get_chunk_rows(len(source.channels)) + 1)


def _estimate_common_scale(
    files: Sequence[ReferenceFile], stated_scale: str, report: ValidationReport
) -> scale.ScaleEstimate:
    """Estimate one scale for all `files`, because a single gate may be dim in every marker."""
    is_integer = all(file.source.is_integer for file in files)
    if stated_scale != "auto" or (is_integer and not all(file.source.may_be_binned for file in files)):
        return scale.STATED_SCALES.get(stated_scale, scale.COUNTS)
    cell_count = max(256, scale.PROBE_CELLS // len(files))
    channels = [files[0].source.channels[column] for column in files[0].columns]
    # Exports often leave scatter linear beside transformed markers.
    indices = [index for index, channel in enumerate(channels) if channel.role != "scatter"] or [0]
    probes = {
        f.origin: f.source.as_stored().take(spread_rows(f.source.events, cell_count), f.columns)[:, indices]
        for f in files
    }
    names = [channels[index].marker for index in indices]
    estimate_scale = scale.estimate_integer_scale if is_integer else scale.estimate_scale
    estimate = estimate_scale(np.concatenate(list(probes.values())), names)
    if estimate.problem:
        report.add_problem(format_list(probes, 2), estimate.problem)
    for origin, probe in probes.items() if estimate == scale.COUNTS and not is_integer else ():
        if scale.is_clearly_arcsinh(probe):
            report.add_problem(
                origin,
                "looks transformed, but the other files are counts. Export all alike, or set scale=counts.",
            )
    return estimate


def find_label_channel(source: FcsSource, label_column: str) -> int | None:
    """Return the index of the channel of population codes, if the file has one."""
    key = normalize_name(label_column)
    return next(
        (i for i, c in enumerate(source.channels) if key in map(normalize_name, (c.name, c.label))), None
    )


def read_labelled_fcs(
    file: ReferenceFile, label_column: str, stated_scale: str, report: ValidationReport
) -> LabelledCells:
    source, channel = file.source.as_stored(), find_label_channel(file.source, label_column)
    assert channel is not None
    stored = np.concatenate(
        [source.take(rows, [channel]) for rows in split_rows(np.arange(source.events), source)]
    )
    numbers, codes = np.unique(stored[:, 0], return_inverse=True)
    label = CategoricalColumn.from_codes(codes, numbers.tolist())
    # Files that annotate exports name their codes in keywords. Such a name is a population even if it is "0".
    keywords = read_header(source.path).keywords
    names = {code: keywords.get(get_population_keyword(channel + 1, code)) for code in label.categories}
    if any(names.values()):
        categories = [name or parse_population_name(code) for code, name in names.items()]
        label = CategoricalColumn.from_codes(
            label.codes, [None if _UNGATED_TEXT.fullmatch(n) else n for n in categories]
        )
    else:
        label = _resolve_labels(label, file.origin, report)
    values, estimate = read_fcs_markers([file], np.ones(source.events, bool), stated_scale, report)
    sample = _read_sample_names(file)
    return LabelledCells(file.origin, values, estimate, label, sample, file_samples={source.path: file.stem})


def _read_sample_names(file: ReferenceFile) -> CategoricalColumn:
    """Return each event's sample: the file, or one of the files that were concatenated into it."""
    concatenation = find_concatenation(file.source, find_sample_channels(file.source.channels))
    if concatenation is None or not concatenation.rows:
        return CategoricalColumn.fill(file.stem, file.source.events)
    codes = np.empty(file.source.events, np.int32)
    for code, rows in enumerate(concatenation.rows.values()):
        codes[rows] = code
    return CategoricalColumn(codes, [f"{file.stem}_{sample_id}" for sample_id in concatenation.rows])
