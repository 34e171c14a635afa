"""`dgcytof inspect`: events, channels, markers and panel differences, without processing events."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.core.errors import OutputError
from dgcytof.core.message_formatting import format_list, format_table, replace_unprintable
from dgcytof.core.samples import Channel
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import OpenedInput, open_inputs
from dgcytof.io.marker_selection import select_markers
from dgcytof.io.metadata.channel_names import get_marker_key
from dgcytof.io.metadata.matching import MarkerMatcher, describe_channel, disambiguate_markers
from dgcytof.io.metadata.missing_markers import report_missing_markers
from dgcytof.io.metadata.panel import read_panel
from dgcytof.io.output_directory import check_output_file
from dgcytof.io.safe_text import encode_csv, write_csv
from dgcytof.io.text_rows import WORKBOOK_SUFFIXES
from dgcytof.io.validation_report import ValidationReport, format_file_list

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings
    from dgcytof.core.model import Model


@dataclass(frozen=True)
class InspectedFile:
    """`events` is None for a long CSV file. `columns` are the channels of the model's or panel's markers."""

    name: str
    events: int | None
    channels: tuple[Channel, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Inspection:
    """A printable summary. `problems` would stop `train` or `annotate`."""

    files: list[InspectedFile]
    differences: list[str]
    notes: list[str]
    problems: list[str]
    verdict: str

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        groups = _group_by_panel(self.files)
        numbers = {channels: number for number, channels in enumerate(groups, 1)}
        rows = [
            [
                file.name,
                "?" if file.events is None else f"{file.events:,}",
                len(file.channels),
                numbers[file.channels],
            ]
            for file in self.files
        ]
        sections = [format_table([["file", "events", "channels", "panel"], *rows])] if rows else []
        for number, (channels, files) in enumerate(groups.items(), 1):
            rows = [
                [
                    c.name,
                    c.label,
                    c.marker if c.role == "marker" else "",
                    c.mass or "",
                    c.role,
                    "yes" * (column in files[0].columns),
                ]
                for column, c in enumerate(channels)
            ]
            header = ["channel", "label", "marker", "mass", "role", "used" * bool(files[0].columns)]
            sections.append(
                f"Panel {number}, in {len(files):,} of the files\n{format_table([header, *rows])}"
            )
        for title, lines in (
            ("Differences", self.differences),
            ("Notes", self.notes),
            ("Problems", self.problems),
        ):
            if lines:
                sections.append(
                    "\n- ".join(
                        [title, *("\n".join(map(replace_unprintable, line.split("\n"))) for line in lines)]
                    )
                )
        return "\n\n".join(filter(None, [*sections, self.verdict]))


def inspect_inputs(
    inputs: Any,
    settings: Settings,
    model: Model | None = None,
    panel: Any = None,
    write_panel: Path | None = None,
) -> Inspection:
    """Describe `inputs`, and check them against `model` or `panel`. `write_panel` receives a panel sheet."""
    report = ValidationReport()
    parsed_panel = None if panel is None else read_panel(panel)
    markers = model.markers if model else ()
    opened = open_inputs(
        inputs, report, settings.compensate, ignore=[panel], split_data_sets=True, model_markers=markers
    )
    if opened and parsed_panel and not model:
        markers = select_markers(opened[0].data.channels, parsed_panel, opened[0].origin, report)
    matcher = MarkerMatcher(markers, parsed_panel)
    files = _describe_files(opened, matcher, report)
    if model:
        report_missing_markers((matcher.match(item.data.channels) for item in opened), model, report)
    if write_panel is not None and files:
        _write_panel(write_panel, files, settings.overwrite)
        report.add_note(
            str(write_panel), "a starting panel sheet; set marker_class to type for the gates' markers alone"
        )
    verdict = ""
    if markers and not report.problems:
        verdict = f"Every file has the {len(markers)} markers of the {'model' if model else 'panel'}."
    return Inspection(files, _describe_differences(files), report.notes, report.problems, verdict)


def _describe_files(
    opened: Sequence[OpenedInput], matcher: MarkerMatcher, report: ValidationReport
) -> list[InspectedFile]:
    files = []
    for item in opened:
        match = matcher.match(item.data.channels)
        match.add_to_report(item.origin, report)
        if isinstance(item.data, FcsSource):
            if item.data.linearization_problem:
                report.add_warning(item.origin, item.data.linearization_problem)
            if item.data.spillover is not None:
                report.add_note(
                    item.origin, "has a spillover matrix, which is applied unless its values are compensated"
                )
        files.append(InspectedFile(item.origin, item.data.events, match.channels, match.columns))
    return files


def _group_by_panel(files: Sequence[InspectedFile]) -> dict[tuple[Channel, ...], list[InspectedFile]]:
    groups: dict[tuple[Channel, ...], list[InspectedFile]] = {}
    for file in files:
        groups.setdefault(file.channels, []).append(file)
    return groups


def _describe_differences(files: Sequence[InspectedFile]) -> list[str]:
    """List markers that are on several channels, and how each panel differs from the commonest."""
    groups, lines = _group_by_panel(files), []
    if not groups:
        return []
    commonest = max(groups, key=lambda channels: len(groups[channels]))
    base, base_number = _group_by_marker(commonest), list(groups).index(commonest) + 1
    for number, (channels, members) in enumerate(groups.items(), 1):
        markers = _group_by_marker(channels)
        lines += [
            f"panel {number} has {duplicates[0].marker} on {len(duplicates)} channels: "
            f"{format_list(map(describe_channel, duplicates), 8)}"
            for duplicates in markers.values()
            if len(duplicates) > 1
        ]
        if channels == commonest:
            continue
        moved = [
            f"{markers[key][0].marker} on {markers[key][0].name}, not {base[key][0].name}"
            for key in markers
            if key in base and markers[key][0].mass and base[key][0].mass not in (None, markers[key][0].mass)
        ]
        changes = {
            "lacks": [base[key][0].marker for key in base if key not in markers],
            "adds": [markers[key][0].marker for key in markers if key not in base],
            "has": moved,
        }
        text = "; ".join(f"{verb} {format_list(names, 50)}" for verb, names in changes.items() if names)
        names = format_file_list([file.name for file in members], 5)
        lines.append(f"{names}: against panel {base_number}, panel {number} {text or 'has the same markers'}")
    return lines


def _group_by_marker(channels: Sequence[Channel]) -> dict[str, list[Channel]]:
    opened: dict[str, list[Channel]] = {}
    for channel in channels:
        if channel.role == "marker":
            opened.setdefault(get_marker_key(channel.marker), []).append(channel)
    return opened


def _write_panel(path: Path, files: Sequence[InspectedFile], overwrite: bool) -> None:
    """Write the first file's channels. A marker is `type` if every file has it, as in training."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise OutputError(f"{path}: the panel sheet is written as CSV. Give a name that ends in .csv.")
    if any(os.path.exists(file.name) and os.path.exists(path) and path.samefile(file.name) for file in files):
        raise OutputError(f"{path}: is one of the inputs. Write the panel sheet elsewhere.")
    groups = _group_by_panel(files)
    counts = Counter(key for channels in groups for key in _group_by_marker(channels))
    channels = [channel for channel in files[0].channels if channel.name]
    unique_markers = iter(disambiguate_markers([channel for channel in channels if channel.role == "marker"]))
    is_shared = [c.role == "marker" and counts[get_marker_key(c.marker)] == len(groups) for c in channels]
    columns = {
        "fcs_colname": [channel.name for channel in channels],
        "antigen": [
            (next(unique_markers) if channel.role == "marker" else channel).marker for channel in channels
        ],
        "marker_class": ["type" if is_in_all_files else "none" for is_in_all_files in is_shared],
    }
    content = encode_csv(columns, path.suffix)
    check_output_file(path, overwrite, "this starting panel", lambda file: file.read_bytes() == content)
    write_csv(path, columns)
