"""Selects the markers to use where no model names them: a panel's, or those that all inputs share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel
from dgcytof.io.metadata.channel_names import get_antigen_key, normalize_name
from dgcytof.io.metadata.matching import (
    ChannelIndex,
    ChannelNotFound,
    MarkerMatcher,
    describe_channel,
    disambiguate_markers,
)
from dgcytof.io.metadata.panel import Panel, get_type_rows, locate_rows
from dgcytof.io.validation_report import ValidationReport

if TYPE_CHECKING:
    from dgcytof.io.inputs import OpenedInput


def select_markers(
    channels: tuple[Channel, ...], panel: Panel | None, origin: str, report: ValidationReport
) -> tuple[Channel, ...]:
    """Return the channels of the panel's `type` rows, or without a panel every marker channel."""
    if panel is None:
        return disambiguate_markers([channel for channel in channels if channel.role == "marker"])
    channel_index = ChannelIndex(channels, None, [])
    row_columns = {row: column for column, row in locate_rows(panel, channels).items()}
    markers = []
    for row in get_type_rows(panel):
        try:
            requested = Channel(row.column or row.antigen, "", row.antigen or row.column)
            column = row_columns[row] if row in row_columns else channel_index.find_marker(requested)
        except ChannelNotFound as error:
            report.add_problem(origin, f"{error} (Line {row.line} of {panel.origin}.)")
            continue
        channel, channel_key = channels[column], channel_index.keys[column]
        # `disambiguate_markers` adds this suffix, so a panel that `inspect` wrote may have it.
        panel_key = get_antigen_key(row.antigen.removesuffix(f" ({channel.name})"))
        if row.column and row not in row_columns:
            report.add_warning(
                origin, f"has no channel {row.column}, so {row.antigen} is {describe_channel(channel)}"
            )
        elif channel_key and panel_key and channel_key != panel_key:
            report.add_warning(
                origin, f"{describe_channel(channel)} is read as {row.antigen}, as the panel says"
            )
        markers.append(replace(channel, marker=row.antigen or channel.marker, role="marker"))
    return disambiguate_markers(markers)


def select_common_markers(
    inputs: Sequence[OpenedInput],
    panel: Panel | None,
    report: ValidationReport,
    excluded_keys: Collection[str] = (),
    with_scatter: bool = False,
) -> tuple[Channel, ...]:
    """Return the panel's markers, or those that all `inputs` have. `excluded_keys` are normalized names.

    Without a panel, `with_scatter` adds the scatter channels that all inputs have, which keep their role.
    """
    first = inputs[0]
    markers = select_markers(first.data.channels, panel, first.origin, report)
    markers = tuple(marker for marker in markers if normalize_name(marker.name) not in excluded_keys)
    if panel is None:
        matcher = MarkerMatcher(markers)
        missing = {item.origin: matcher.match(item.data.channels).missing_markers for item in inputs}
        all_missing = set().union(*missing.values())
        # An input that lacks most markers is the wrong file, which matching then reports as a problem.
        if len(all_missing) * 2 <= len(markers):
            for origin, names in missing.items():
                if names:
                    report.add_warning(
                        origin, f"has no {format_list(names, 10)}, which is therefore not used"
                    )
            markers = tuple(marker for marker in markers if marker.marker not in all_missing)
        others = [channel for channel in first.data.channels if channel.role != "marker" and channel.marker]
        if with_scatter and len(markers) >= 2:
            scatter = disambiguate_markers([channel for channel in others if channel.role == "scatter"])
            matcher = MarkerMatcher(scatter)
            columns = zip(*(matcher.match(item.data.channels).columns for item in inputs), strict=True)
            markers += tuple(
                channel for channel, found in zip(scatter, columns, strict=True) if min(found) >= 0
            )
            others = [channel for channel in others if channel.role != "scatter"]
        if others:
            report.add_note(first.origin, f"not markers: {format_list((item.marker for item in others), 30)}")
    if len(markers) < 2 and not report.problems:
        raise InputError(
            f"{first.origin}: at least two markers are needed, and it has "
            f"{format_list(marker.marker for marker in markers) or 'none'}. "
            "See dgcytof inspect, or give a panel (--panel)."
        )
    return markers
