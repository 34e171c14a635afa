"""Opens the files, directories and in-memory tables that a user names, reading little but headers."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel
from dgcytof.io.fcs.data_sets import open_data_sets
from dgcytof.io.fcs.source import FcsSource, open_fcs
from dgcytof.io.file_access import open_input_file
from dgcytof.io.metadata.channel_names import clean_text, normalize_name
from dgcytof.io.non_markers import exclude_non_markers
from dgcytof.io.opened_input import OpenedInput as OpenedInput
from dgcytof.io.tables.table import Table
from dgcytof.io.text_rows import COMPRESSED_SUFFIXES, WORKBOOK_SUFFIXES
from dgcytof.io.validation_report import ValidationReport

FCS_SUFFIXES = (".fcs", ".lmd")
PARQUET_SUFFIXES = (".parquet", ".pq")
BINARY_SUFFIXES = (*FCS_SUFFIXES, *PARQUET_SUFFIXES, ".h5ad")
DELIMITED_SUFFIXES = (".csv", ".tsv")
TEXT_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".txt", *WORKBOOK_SUFFIXES)
_SHEET_COLUMNS = {"filename", "fcscolname", "antigen", "markerclass"}
_MAX_SHEET_BYTES = 1 << 16


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_list(inputs: Any) -> list[Any]:
    if inputs is None:
        return []
    is_single = is_path(inputs) or hasattr(inputs, "shape") or not hasattr(inputs, "__iter__")
    return [inputs] if is_single else list(inputs)


def split_file_name(name: str) -> tuple[str, str]:
    """Return the stem and the lower-case suffix. A compression suffix on a text table is dropped."""
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in COMPRESSED_SUFFIXES and stem.lower().endswith((*DELIMITED_SUFFIXES, ".txt")):
        stem, suffix = os.path.splitext(stem)
    return clean_text(os.fsencode(stem).decode(errors="replace")), suffix.lower()


def open_file(path: Path, suffix: str, compensate: bool = True) -> FcsSource | Table:
    """Open `path` with the reader for `suffix`. Table readers are imported on demand, for start-up time."""
    if suffix in PARQUET_SUFFIXES:
        from dgcytof.io.tables.parquet import ParquetTable

        return ParquetTable(path)
    if suffix == ".h5ad":
        from dgcytof.io.tables.anndata_table import H5adTable

        return H5adTable(path)
    if suffix in TEXT_TABLE_SUFFIXES:
        from dgcytof.io.tables.delimited import DelimitedTable

        return DelimitedTable(path)
    if suffix not in FCS_SUFFIXES and not _has_fcs_magic(path):
        raise InputError(
            f"{path}: is not an FCS, Parquet, CSV, TSV, xlsx or h5ad file. Name one, or a directory."
        )
    return open_fcs(path, compensate)


def _has_fcs_magic(path: Path) -> bool:
    """Older instruments number their files (data.001, data.002), so only the content identifies them."""
    with open_input_file(path) as file:
        return file.read(3) == b"FCS"


def _open_object(value: Any, origin: str) -> Table:
    if hasattr(value, "obs") and hasattr(value, "var_names"):
        from dgcytof.io.tables.anndata_table import AnnDataTable

        return AnnDataTable(value, origin)
    if hasattr(value, "iloc") and hasattr(value, "columns"):
        from dgcytof.io.tables.typed import DeviceTable, FrameTable

        return (DeviceTable if hasattr(value, "to_cupy") else FrameTable)(value, origin)
    raise InputError(
        f"Cannot read a {type(value).__name__}. Give a path, or a pandas, cuDF or AnnData table."
    )


def open_inputs(
    inputs: Any,
    report: ValidationReport,
    compensate: bool = True,
    ignore: Collection[Any] = (),
    split_data_sets: bool = False,
    model_markers: Collection[Channel] = (),
) -> list[OpenedInput]:
    """Open each input once. A directory's files are sorted by name, and paths in `ignore` are skipped.

    With `split_data_sets`, each data set of an FCS file is an input; without, several are a problem.
    Channels other than `model_markers` lose the role `marker` if their values are not a stain's.
    """
    values = as_list(inputs)
    if not values:
        raise InputError("No input was given. Name a file or a directory.")
    seen_paths = {os.path.abspath(os.path.expanduser(path)) for path in ignore if is_path(path)}
    opened = []
    for number, value in enumerate(values, 1):
        with report.collect_errors():
            if not is_path(value):
                stem = "cells" if len(values) == 1 else f"cells_{number}"
                origin = f"the {type(value).__name__}" + (f" (input {number})" if len(values) > 1 else "")
                opened.append(OpenedInput(origin, stem, _open_object(value, origin)))
            elif os.path.isdir(path := Path(value).expanduser()):
                opened += _open_directory(path, seen_paths, report, compensate)
            elif not os.path.isfile(path):
                raise InputError(f"{path}: no such file or directory. Check the path.")
            elif (absolute_path := os.path.abspath(path)) not in seen_paths:
                seen_paths.add(absolute_path)
                stem, suffix = split_file_name(path.name)
                opened.append(
                    OpenedInput(str(path), stem, open_file(Path(absolute_path), suffix, compensate))
                )
    files, opened = opened, []
    for item in files:
        if isinstance(item.data, FcsSource) and not item.data.has_next:
            opened.append(item)
            continue
        with report.collect_errors():
            if isinstance(item.data, FcsSource):
                opened += _split_file(item, open_data_sets(item.data, compensate), split_data_sets)
                continue
            if compensate:
                item.data.select_compensation(report)
            opened.append(item)
    for item in opened:
        report_reader_notes(item.data, item.origin, report)
    if not opened and not report.problems:
        raise InputError(
            f"{format_list(values)}: holds no cells, only sheets. Name the data files, or their directory: "
            "subdirectories are not searched."
        )
    return exclude_non_markers(opened, model_markers, report)


def _split_file(item: OpenedInput, data_sets: dict[str, FcsSource], is_allowed: bool) -> list[OpenedInput]:
    if len(data_sets) == 1:
        return [item._replace(data=source) for source in data_sets.values()]
    if not is_allowed:
        raise InputError(
            f"{item.origin}: holds {len(data_sets):,} data sets ({format_list(data_sets)}), and this command "
            "takes one per file. Export each as its own FCS file."
        )
    return [
        OpenedInput(f"{item.origin} (data set {name})", f"{item.stem}_{name}", source, item.directory, name)
        for name, source in data_sets.items()
    ]


def report_reader_notes(data: FcsSource | Table, origin: str, report: ValidationReport) -> None:
    """A repaired offset loses no data and is a note. Anything that the reader skipped is a warning."""
    if isinstance(data, FcsSource) and data.layout.repair_note:
        report.add_note(origin, data.layout.repair_note)
    for warning in data.warnings:
        report.add_warning(origin, warning)


def _open_directory(
    directory: Path, seen_paths: set[str], report: ValidationReport, compensate: bool
) -> list[OpenedInput]:
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith((".", "~$"))]
    except OSError as error:
        raise InputError(
            f"{directory}: cannot be listed ({error.strerror}). Check its permissions."
        ) from None
    subdirectories = format_list(sorted(entry.name for entry in entries if entry.is_dir()))
    files = {
        entry.name: (entry.path, *split_file_name(entry.name)) for entry in entries if not entry.is_dir()
    }
    binary_names = {
        name
        for name, (_, _, suffix) in files.items()
        if suffix in BINARY_SUFFIXES or (suffix[1:].isdecimal() and _has_fcs_magic(directory / name))
    }
    names = binary_names | {name for name, (_, _, suffix) in files.items() if suffix in DELIMITED_SUFFIXES}
    # Text files and workbooks are notes and sheets, unless the directory has nothing else.
    names = names or {name for name, (_, _, suffix) in files.items() if suffix in TEXT_TABLE_SUFFIXES}
    if not names:
        fix = f"Name its subdirectories ({subdirectories}) instead." if subdirectories else "Check the path."
        raise InputError(f"{directory}: holds no FCS, Parquet, CSV or h5ad file. {fix}")
    if subdirectories:
        report.add_note(str(directory), f"subdirectories are not read ({subdirectories})")
    opened, absolute_directory = [], Path(os.path.abspath(directory))
    for name in sorted(names):
        path, (origin, stem, suffix) = absolute_directory / name, files[name]
        if str(path) in seen_paths:
            continue
        seen_paths.add(str(path))
        with report.collect_errors():
            if name in binary_names:
                opened.append(
                    OpenedInput(origin, stem, open_file(path, suffix, compensate), absolute_directory)
                )
            elif table := _open_cell_table(path, suffix, bool(binary_names)):
                opened.append(OpenedInput(origin, stem, table, absolute_directory))
            else:
                report.add_note(origin, "is not a table of cells, and is skipped")
    return opened


def _open_cell_table(path: Path, suffix: str, has_binary_siblings: bool) -> Table | None:
    """Open a text table, or return None if it is a sheet or a note that lies among the data files."""
    is_small = not path.exists() or path.stat().st_size <= _MAX_SHEET_BYTES
    try:
        table = open_file(path, suffix)
    except InputError:
        if has_binary_siblings and is_small:
            return None
        raise
    assert isinstance(table, Table)
    has_sheet_columns = not _SHEET_COLUMNS.isdisjoint(map(normalize_name, table.header))
    if sum(channel.role == "marker" for channel in table.channels) >= 2:
        return None if has_sheet_columns and is_small else table
    return (
        None
        if has_binary_siblings or has_sheet_columns or table.find_column("sample_id") is not None
        else table
    )
