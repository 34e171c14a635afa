"""Finds markers among a file's channels, by name and never by position."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel
from dgcytof.io.metadata.channel_names import get_antigen_key, get_marker_key, normalize_name
from dgcytof.io.metadata.channel_roles import find_bare_detectors
from dgcytof.io.metadata.panel import Panel, apply_panel_row, locate_rows
from dgcytof.io.validation_report import ValidationReport

# The search for the closest name is slow, and useless once this many markers are missing.
_MAX_SUGGESTIONS = 40
_MAX_DETAILED_PROBLEMS = 3


@dataclass(eq=False)
class MarkerMatch:
    """`columns[i]` is the channel of marker `i`, or -1. `channels` are the file's, with the panel's names.

    `missing_markers` excludes those that are ambiguous. `unused_markers` are the file's other markers.
    `lacks_marker_names` is set if the missing markers may be there, on channels that name no antibody.
    """

    columns: tuple[int, ...] = ()
    channels: tuple[Channel, ...] = ()
    missing_markers: tuple[str, ...] = ()
    unused_markers: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    note: str = ""
    lacks_marker_names: bool = False

    def add_to_report(self, origin: str, report: ValidationReport) -> None:
        for message in self.problems:
            report.add_problem(origin, message)
        for message in self.warnings:
            report.add_warning(origin, message)
        if self.note:
            report.add_note(origin, self.note)


class ChannelNotFound(Exception):
    """The message gives the cause and the fix."""


class AmbiguousChannel(ChannelNotFound):
    """Several channels match one marker, or several markers one channel."""


def describe_channel(channel: Channel) -> str:
    return f'{channel.name} "{channel.label}"' if channel.label not in ("", channel.name) else channel.name


def disambiguate_markers(markers: Sequence[Channel]) -> tuple[Channel, ...]:
    """Append the channel's name to each marker name that occurs on several channels."""
    counts = Counter(get_marker_key(marker.marker) for marker in markers)
    return tuple(
        replace(m, marker=f"{m.marker} ({m.name})") if counts[get_marker_key(m.marker)] > 1 else m
        for m in markers
    )


def _get_detector_key(channel: Channel) -> int | str:
    return channel.mass or normalize_name(re.sub(r"^(FJ)?Comp[-_. ]", "", channel.name))


def _group_columns(columns: Iterable[int], get_key: Callable[[int], object]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for column in columns:
        groups[get_key(column)].append(column)
    return dict(groups)


class ChannelIndex:
    """One file's channels, indexed by their own names and by the panel's. `keys` are their own antigens."""

    def __init__(
        self, channels: tuple[Channel, ...], panel: Panel | None, marker_names: Sequence[str]
    ) -> None:
        self.channels, columns = channels, range(len(channels))
        self.rows = locate_rows(panel, channels) if panel else {}
        self.keys = [get_antigen_key(channel.name, channel.label) for channel in channels]
        self.by_key = _group_columns(columns, self.keys.__getitem__)
        self.by_names = _group_columns(columns, lambda c: (channels[c].name, channels[c].label))
        self.by_detector = _group_columns(columns, lambda c: _get_detector_key(channels[c]))
        self.by_panel_key = _group_columns(self.rows, lambda c: get_antigen_key(self.rows[c].antigen))
        self.by_panel_key |= _group_columns(self.rows, lambda c: get_marker_key(self.rows[c].antigen))
        self.known_keys = set(
            map(get_marker_key, [*marker_names, *(row.antigen for row in self.rows.values())])
        )
        bare_columns = find_bare_detectors([c.name for c in channels], [c.label for c in channels])
        self.is_unlabelled = not any(
            self.keys[c] and channels[c].role == "marker" and c not in bare_columns for c in columns
        )
        self.matched_by_detector: list[str] = []
        self.warnings: list[str] = []
        self.suggestion_count = 0

    def find_marker(self, marker: Channel) -> int:
        """Return the column of `marker`: by its raw names, the panel, its antigen, or last its detector."""
        own_key = get_antigen_key(marker.name, marker.label)
        keys = list(filter(None, [get_marker_key(marker.marker), get_antigen_key(marker.marker), own_key]))
        assigned = next((self.by_panel_key[key] for key in keys if key in self.by_panel_key), [])
        # A panel may assign the channel another antibody than it had in training.
        identical = [
            column
            for column in self.by_names.get((marker.name, marker.label), [])
            if (column in assigned if assigned else own_key or not self._is_reassigned(column, keys))
        ]
        if len(identical) == 1:
            return identical[0]
        named = next((self.by_key[key] for key in keys if key in self.by_key), [])
        same_detector = self.by_detector.get(_get_detector_key(marker), [])
        assigned = [column for column in assigned if column in same_detector] or assigned
        if len(assigned) == 1:
            return self._check_panel_column(marker, assigned[0], named, keys, same_detector)
        if candidates := assigned or named:
            return self._select_unique(marker, candidates, same_detector)
        return self._find_by_detector(marker, own_key, keys, same_detector)

    def _is_reassigned(self, column: int, keys: list[str]) -> bool:
        return column in self.rows and get_antigen_key(self.rows[column].antigen) not in ("", *keys)

    def _check_panel_column(
        self, marker: Channel, column: int, named: list[int], keys: list[str], same_detector: list[int]
    ) -> int:
        """Return the panel's `column`, unless the file states that it carries another antibody."""
        channel, key, row = self.channels[column], self.keys[column], self.rows[column]
        if not key and named and not self.is_unlabelled:
            return self._select_unique(marker, named, same_detector)
        if (
            not key
            or key in keys
            or normalize_name(row.column) == normalize_name(channel.label or channel.name)
        ):
            return column
        if column in same_detector:
            if named:
                return self._select_unique(marker, named, same_detector)
            if key in self.known_keys or all(re.fullmatch(r"cd\d+[a-z]{0,2}", k) for k in (key, keys[0])):
                raise _create_other_antibody_error(marker, channel)
        self.warnings.append(
            f"{describe_channel(channel)} is read as {marker.marker}, as line {row.line} of the panel says"
        )
        return column

    def _select_unique(self, marker: Channel, candidates: list[int], same_detector: list[int]) -> int:
        selected = [column for column in candidates if self.channels[column].role == "marker"] or candidates
        if len(selected) > 1:
            selected = [column for column in selected if column in same_detector]
        if len(selected) != 1:
            raise AmbiguousChannel(
                f"{marker.marker} is on {len(candidates)} channels: "
                f"{format_list((describe_channel(self.channels[column]) for column in candidates), 8)}. "
                "Choose one as its fcs_colname in a panel sheet (--panel)."
            )
        return selected[0]

    def _find_by_detector(
        self, marker: Channel, own_key: str, keys: list[str], same_detector: list[int]
    ) -> int:
        """Return the channel that `marker` had in training, if the model or the file names no antibody."""
        if len(same_detector) == 1:
            (column,) = same_detector
            is_unnamed = not own_key and not get_antigen_key(marker.marker)
            if is_unnamed or (
                not self.keys[column] and self.is_unlabelled and not self._is_reassigned(column, keys)
            ):
                self.matched_by_detector.append(marker.marker)
                return column
            if self.keys[column]:
                raise _create_other_antibody_error(marker, self.channels[column])
        self.suggestion_count += 1
        closest = same_detector
        if not closest and keys and self.suggestion_count <= _MAX_SUGGESTIONS:
            other_keys = [key for key in self.by_key if key and key not in self.known_keys]
            closest = [self.by_key[key][0] for key in get_close_matches(keys[0], other_keys, 1, 0.6)]
        if not closest:
            raise ChannelNotFound(f"no channel for {marker.marker}.")
        channel = self.channels[closest[0]]
        raise ChannelNotFound(
            f"no channel for {marker.marker}; the closest is {describe_channel(channel)}. If that is it, "
            f"give a panel sheet (--panel) with fcs_colname {channel.name} and antigen {marker.marker}."
        )


def _create_other_antibody_error(marker: Channel, channel: Channel) -> ChannelNotFound:
    return ChannelNotFound(
        f"no channel for {marker.marker}: {describe_channel(channel)} carries another antibody. If it is the "
        f"same one, give a panel sheet (--panel) with fcs_colname {channel.label or channel.name} "
        f"and antigen {marker.marker}."
    )


class MarkerMatcher:
    """Finds `markers` in many files, once for each distinct tuple of channels."""

    def __init__(self, markers: Sequence[Channel], panel: Panel | None = None) -> None:
        self.markers, self.panel = tuple(markers), panel
        # Files with the same names share one tuple. The cache holds it, so that its id is not reused.
        self._cache: dict[int, tuple[tuple[Channel, ...], MarkerMatch]] = {}

    def match(self, channels: tuple[Channel, ...]) -> MarkerMatch:
        if id(channels) not in self._cache:
            self._cache[id(channels)] = channels, self._compute_match(channels)
        return self._cache[id(channels)][1]

    def _compute_match(self, channels: tuple[Channel, ...]) -> MarkerMatch:
        index = ChannelIndex(channels, self.panel, [marker.marker for marker in self.markers])
        match, renamed = MarkerMatch(warnings=index.warnings), list(channels)
        for column, row in index.rows.items():
            # A panel written for other files must not rename a channel that names its own antibody.
            if not index.keys[column] or row.marker_class != "type":
                renamed[column] = apply_panel_row(channels[column], row)
        for marker in self.markers:
            try:
                if (column := index.find_marker(marker)) in match.columns:
                    raise AmbiguousChannel(
                        f"{renamed[column].marker} and {marker.marker} both resolve to "
                        f"{describe_channel(channels[column])}. "
                        "Give each its fcs_colname in a panel sheet (--panel)."
                    )
                renamed[column] = replace(channels[column], marker=marker.marker, role=marker.role)
            except ChannelNotFound as error:
                column = -1
                match.problems.append(str(error))
                match.missing_markers += () if isinstance(error, AmbiguousChannel) else (marker.marker,)
            match.columns += (column,)
        missing = match.missing_markers
        unnamed = [
            c.name for column, c in enumerate(channels) if c.role == "marker" and column not in index.rows
        ]
        if missing and unnamed and index.is_unlabelled:
            match.lacks_marker_names = True
            match.problems = [
                f"names no antibodies ($PnS is empty), so {format_list(missing, 50)} cannot be found among "
                f"{format_list(unnamed, 8)}. Give a panel sheet (--panel) with each channel's fcs_colname "
                "and antigen; dgcytof inspect --write-panel writes one to fill in."
            ]
        elif len(missing) > max(len(self.markers) / 2, _MAX_DETAILED_PROBLEMS):
            summary = (
                f"lacks {len(missing)} of the {len(self.markers)} markers ({format_list(missing, 50)}). "
                "Check that the files, the model and the panel belong together. For example:"
            )
            match.problems = [summary, *match.problems[:_MAX_DETAILED_PROBLEMS]]
        if index.matched_by_detector:
            match.note = (
                f"matched by channel, as no antibody is named: {format_list(index.matched_by_detector)}"
            )
        used_columns = set(match.columns)
        unused = [c for column, c in enumerate(renamed) if c.role == "marker" and column not in used_columns]
        match.channels, match.unused_markers = (
            tuple(renamed),
            [c.marker for c in disambiguate_markers(unused)],
        )
        return match
