"""Opens a cohort, checking every header, panel and sheet before any events are processed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Sample
from dgcytof.io.cohort_scale import InputSamples, resolve_cohort_scales
from dgcytof.io.fcs.concatenation import find_concatenation, find_sample_channels, select_rows
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import OpenedInput, open_inputs, report_reader_notes
from dgcytof.io.marker_selection import select_common_markers
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.metadata.matching import MarkerMatch, MarkerMatcher
from dgcytof.io.metadata.missing_markers import report_missing_markers
from dgcytof.io.metadata.panel import read_panel
from dgcytof.io.metadata.sample_names import assign_sample_names
from dgcytof.io.metadata.sample_sheet import (
    SampleKey,
    SampleRow,
    SampleSheet,
    match_rows,
    parse_optional,
    read_sample_sheet,
)
from dgcytof.io.metadata.spellings import describe_spelling_variants
from dgcytof.io.spillover_overrides import apply_spillover_overrides
from dgcytof.io.tables.table import Table
from dgcytof.io.validation_report import ValidationReport

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings
    from dgcytof.core.model import Model

_MIN_RELIABLE_EVENTS = 100


def open_samples(
    inputs: Any,
    model: Model | None,
    settings: Settings,
    staging_directory: Path,
    panel: Any = None,
    sheet: Any = None,
    ignore: Collection[Any] = (),
    split_concatenated: bool = True,
) -> list[Sample]:
    """Return the samples in `inputs` (files, directories and tables), with their markers and scale resolved.

    The markers are the model's. Without a model they are the panel's `type` markers, or else all that the
    inputs share; `sample.source.channels[column].marker` names each of `sample.columns`. One InputError lists
    every problem. Tables without random access are copied to `staging_directory`, which must outlive the
    samples. Paths in `ignore` are skipped. Without `split_concatenated`, a column or channel such as
    `FileNum` or `sample_id` divides no file.
    """
    report = ValidationReport()
    parsed_panel, sample_sheet = None, None
    with report.collect_errors():
        parsed_panel = None if panel is None else read_panel(panel)
    with report.collect_errors():
        sample_sheet = None if sheet is None else read_sample_sheet(sheet)
    problem_count = len(report.problems)
    opened = open_inputs(
        inputs,
        report,
        settings.compensate,
        ignore=(panel, sheet, *ignore),
        split_data_sets=True,
        model_markers=model.markers if model else (),
    )
    if model and settings.compensate:
        opened = apply_spillover_overrides(opened, model.spillover_overrides, report)
    for item in () if split_concatenated else opened:
        if isinstance(item.data, Table):
            item.data.sample_position = item.data.find_column("sample")
    all_opened = len(report.problems) == problem_count
    matches = []
    if opened and (panel is None or parsed_panel is not None):
        markers = model.markers if model else select_common_markers(opened, parsed_panel, report)
        matches = _match_inputs(opened, MarkerMatcher(markers, parsed_panel), report)
    if model and report.problems:
        report_missing_markers((match for _, match in matches), model, report)

    # A table's samples are known only once it is read. Without such a table, the sheet can be checked now.
    has_sample_column = any(
        isinstance(item.data, Table) and item.data.sample_position is not None for item, _ in matches
    )
    require_all_rows = has_sample_column or any(item.directory for item in opened)
    if sample_sheet and report.problems and matches and all_opened and not has_sample_column:
        match_rows(
            sample_sheet,
            [_create_key(item) for item, _ in matches],
            report,
            require_all_rows,
        )
    report.raise_problems()

    groups = []
    for index, (item, match) in enumerate(matches):
        with report.collect_errors():
            groups.append(_split_input(item, match, staging_directory, index, report))
    all_read = not report.problems
    resolve_cohort_scales(groups, model, settings, report)
    if split_concatenated and not report.problems:
        _split_concatenated_files(groups, sample_sheet, report)
    keys = [key for group in groups for key in group.keys]
    rows: Sequence[SampleRow | None] = [None] * len(keys)
    if sample_sheet and all_read:
        rows = match_rows(sample_sheet, keys, report, require_all_rows)
    report.raise_problems()

    samples, named_rows = [], zip(assign_sample_names(keys, rows, report), rows, strict=True)
    for group in groups:
        for source, batch, (name, row) in zip(group.sources, group.batches, named_rows, strict=False):
            sample = Sample(name, source, group.columns, group.estimate.scale, batch)
            if row:
                sample = replace(
                    sample, batch=row.batch or batch, anchor=row.anchor, details=dict(row.details)
                )
            if source.events < _MIN_RELIABLE_EVENTS:
                report.add_warning(
                    f"{name} ({source.events} events)", "too few events for reliable frequencies"
                )
            samples.append(sample)
    _check_spellings(samples, sample_sheet.origin if sample_sheet else "the input", report)
    report.raise_problems()
    report.log_notes()
    return samples


def _create_key(item: OpenedInput, part: str = "") -> SampleKey:
    """Return the key of `item`, or of the sample with id `part` in it."""
    name = f"{item.stem}_{part}" if part else item.stem if item.data_set else ""
    return SampleKey(item.data.path, item.file_stem, name)


def _check_spellings(samples: Sequence[Sample], origin: str, report: ValidationReport) -> None:
    """Batches decide the labels, so a doubt stops the run. In other columns, `Aa` and `aa` may differ."""
    if message := describe_spelling_variants((sample.batch for sample in samples), "batch"):
        report.add_problem(origin, f"{message}.")
    for column in samples[0].details if samples else ():
        if message := describe_spelling_variants((sample.details.get(column) for sample in samples), column):
            report.add_warning(origin, message)


def _split_concatenated_files(
    groups: Sequence[InputSamples], sheet: SampleSheet | None, report: ValidationReport
) -> None:
    """Give each concatenated FCS file a source and a key per sample, unless `sheet` names it as one."""
    panels = {id(group.sources[0].channels): group.sources[0].channels for group in groups}
    panel_candidates = {key: find_sample_channels(channels) for key, channels in panels.items()}
    for group in groups:
        data, source = group.input.data, group.sources[0]
        candidates = panel_candidates[id(source.channels)]
        if not isinstance(data, FcsSource) or not (candidates.named or candidates.unnamed):
            continue
        with report.collect_errors():
            if (found := find_concatenation(data, candidates)) is None:
                continue
            name, keys = found.channel.name, [_create_key(group.input, part) for part in found.rows]
            if not keys:
                message = f"channel {name} varies but does not separate samples, so the file is one sample"
                report.add_warning(group.origin, message)
            elif sheet and (sample_id := _find_pooled_id(sheet, keys, found.rows)):
                message = f"its {len(keys):,} parts by channel {name} are one sample, as the sheet names it"
                report.add_warning(group.origin, f"{message} {sample_id}")
            else:
                report.add_note(group.origin, f"holds {len(keys):,} samples, told apart by channel {name}")
                group.sources = [select_rows(source, rows) for rows in found.rows.values()]
                group.keys, group.batches = keys, [None] * len(keys)


def _find_pooled_id(sheet: SampleSheet, keys: Sequence[SampleKey], part_ids: Collection[str]) -> str:
    """Return the `sample_id` of the one row that describes all `keys`, or ""."""
    first, *others = match_rows(sheet, keys, ValidationReport(), require_all_rows=False)
    is_pooled = first is not None and all(row is first for row in others)
    return first.id if first and is_pooled and first.id not in {*part_ids, *map(str, keys)} else ""


def _match_inputs(
    opened: Sequence[OpenedInput], matcher: MarkerMatcher, report: ValidationReport
) -> list[tuple[OpenedInput, MarkerMatch]]:
    fcs_directories = {item.directory for item in opened if isinstance(item.data, FcsSource)} - {None}
    matches = []
    for item in opened:
        match = matcher.match(item.data.channels)
        if isinstance(item.data, Table) and item.directory in fcs_directories and set(match.columns) == {-1}:
            report.add_warning(item.origin, "has none of the markers, and is skipped")
            continue
        match.add_to_report(item.origin, report)
        if match.unused_markers:
            report.add_note(item.origin, f"markers that are not used: {format_list(match.unused_markers, 8)}")
        matches.append((item, match))

    instrument_channels = {
        match: {
            c.mass or normalize_name(c.name): c.name
            for c in match.channels
            if c.role not in ("marker", "other")
        }
        for match in {match for _, match in matches}
    }
    counts = Counter(key for names in instrument_channels.values() for key in names)
    for item, match in matches if len(instrument_channels) > 1 else ():
        names = instrument_channels[match]
        if extra := [name for key, name in names.items() if counts[key] < len(instrument_channels)]:
            report.add_note(item.origin, f"has channels that other files lack: {format_list(extra, 8)}")
    return matches


def _split_input(
    item: OpenedInput, match: MarkerMatch, staging_directory: Path, index: int, report: ValidationReport
) -> InputSamples:
    if isinstance(item.data, FcsSource):
        source = item.data._replace(channels=match.channels)
        return InputSamples(item, match.columns, [source], [_create_key(item)], [None])
    from dgcytof.io.tables.staging import split_samples

    group = InputSamples(item, match.columns, [], [], [])
    samples = split_samples(item.data, match.channels, match.columns, staging_directory / f"table-{index}")
    report_reader_notes(item.data, item.origin, report)
    for sample in samples:
        batches = sorted(filter(parse_optional, sample.batches))
        if len(batches) > 1:
            report.add_warning(
                item.origin,
                f"sample {sample.name or item.stem} is in {len(batches)} batches ({format_list(batches)}), "
                "and is aligned as one. To correct each batch, give its cells their own sample name",
            )
        if not sample.name and len(samples) > 1:
            report.add_warning(
                item.origin, f"{sample.row_count:,} rows have no sample, and are named after the file"
            )
        group.sources.append(sample.source)
        # Only a column named `sample` renames a table that holds one sample.
        is_named = sample.name and (len(samples) > 1 or item.data.find_column("sample") is not None)
        name = item.data.get_sample_name(sample.name, item.stem) if is_named else ""
        group.keys.append(SampleKey(item.data.path, item.stem, name))
        group.batches.append(batches[0] if len(batches) == 1 else None)
    return group
