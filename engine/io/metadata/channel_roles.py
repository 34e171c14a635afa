"""Assigns each channel of a file its role, from its own names and from how the file names the others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from dgcytof.core.samples import Channel, Role
from dgcytof.io.metadata.channel_names import (
    PULSE,
    ParsedNames,
    clean_text,
    get_role,
    is_detector_name,
    is_known_antigen,
    is_measured_channel,
    normalize_name,
    parse_channel_names,
    split_names,
)
from dgcytof.io.metadata.vocabulary import MEASUREMENT_WORDS, REPORTER, SAMPLE_COLUMN, UNLABELLED_ROLES

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_AXES = {"x", "y", "z"}
_MIN_PANEL_SIZE = 3
"""This many antibodies, named in one way, show how a file names its antibodies."""
_TYPE_ROLES: dict[str, Role] = {
    "time": "time",
    "forwardscatter": "scatter",
    "sidescatter": "scatter",
    **dict.fromkeys(["electronicvolume", "classification", "index"], "other"),
}


@lru_cache(maxsize=256)
def resolve_channels(names: tuple[str, ...], labels: tuple[str, ...]) -> tuple[Channel, ...]:
    """Resolve a file's channels. One that names no antibody is `empty` if others do, else its own marker."""
    parsed = list(map(parse_channel_names, names, labels))
    roles = [_get_stated_role(name, info) for name, info in zip(names, parsed, strict=True)]
    bare_columns = find_bare_detectors(names, labels)
    antibody_count = sum(role == "marker" and column not in bare_columns for column, role in enumerate(roles))
    for column in bare_columns:
        roles[column] = "marker" if REPORTER.search(names[column]) else None
    # Stains alone do not make a file labelled, and neither does a lone marker among many bare channels.
    is_labelled = antibody_count >= max(1, min(_MIN_PANEL_SIZE, roles.count(None) / 10))
    is_flow = "scatter" in roles and not any(info.mass for info in parsed)
    pulses = list(map(PULSE.fullmatch, names))
    areas = {pulse[1]: info for pulse, info in zip(pulses, parsed, strict=True) if pulse and pulse[2] == "A"}
    channels = []
    for name, label, info, role, pulse in zip(names, labels, parsed, roles, pulses, strict=True):
        marker = info.antigen or (clean_text(label) if info.mass is None else "") or clean_text(name)
        role = role or _get_unlabelled_role(info, is_labelled)
        # The height and width of a pulse repeat its area, unless they alone name the antibody.
        area = areas.get(pulse[1]) if pulse and pulse[2] != "A" else None
        is_redundant = role == "marker" and area is not None and bool(area.antigen or not info.antigen)
        if is_redundant or (is_flow and role == "gaussian"):
            role = "other"
        channels.append(Channel(name, label, marker, info.mass, role))
    markers = {column: channel for column, channel in enumerate(channels) if channel.role == "marker"}
    for column in _find_appended_channels(markers) | _find_measurement_columns(markers):
        channels[column] = replace(channels[column], role="other")
    return tuple(channels)


def apply_stated_types(channels: tuple[Channel, ...], types: Sequence[str]) -> tuple[Channel, ...]:
    """Return `channels` with the roles that their `$PnTYPE` (FCS 3.2) states, where it rules out a stain."""
    roles = [_TYPE_ROLES.get(normalize_name(text), c.role) for c, text in zip(channels, types, strict=True)]
    if roles == [channel.role for channel in channels]:
        return channels  # Files with the same names share this tuple.
    return tuple(replace(channel, role=role) for channel, role in zip(channels, roles, strict=True))


def _get_stated_role(name: str, info: ParsedNames) -> Role | None:
    if info.mass is None and (role := get_role(name)) in ("time", "length", "gaussian", "scatter"):
        return role
    if not info.antigen:
        return None if name.strip() else "other"
    return "other" if SAMPLE_COLUMN.fullmatch(normalize_name(info.antigen)) else get_role(info.antigen)


def _get_unlabelled_role(info: ParsedNames, is_labelled: bool) -> Role:
    role = UNLABELLED_ROLES.get(f"{info.element}{info.mass}") or UNLABELLED_ROLES.get(info.element)
    return role if role in ("dna", "bead") else "empty" if is_labelled else role or "marker"


def _mentions_antigen(name: str) -> bool:
    return is_known_antigen(name) or any(map(is_known_antigen, re.findall(r"[^\W_]+", name)))


def find_bare_detectors(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Return the channels of a flow file whose only name is a dye that the vocabulary lacks.

    There are none if the file keeps antibodies in `$PnN`, or if few of its channels are named as detectors.
    """
    stained_count, detector_count, labelled_count, columns = 0, 0, 0, []
    for column, (raw_name, raw_label) in enumerate(zip(names, labels, strict=True)):
        info = parse_channel_names(raw_name, raw_label)
        if _get_stated_role(raw_name, info) not in ("marker", None):
            continue
        name, label = split_names(raw_name, raw_label)
        is_detector = info.mass is None and is_detector_name(name)
        stained_count, detector_count = stained_count + 1, detector_count + is_detector
        # Spectral instruments repeat the dye as the label, without the pulse's suffix.
        has_label = label and not (is_detector and name[:-2].endswith(label))
        labelled_count += bool(is_detector and has_label and info.antigen)
        if info.antigen and not has_label:
            if _mentions_antigen(info.antigen):
                return []
            columns += [column] * is_detector
    return columns if detector_count * 2 > stained_count or labelled_count >= _MIN_PANEL_SIZE else []


def _find_appended_channels(markers: dict[int, Channel]) -> set[int]:
    """Return the channels with no metal or detector, in a file whose antibodies all have one."""
    measured = [channel for channel in markers.values() if is_measured_channel(channel)]
    has_metals = sum(channel.mass is not None for channel in measured) >= _MIN_PANEL_SIZE
    has_detectors = (
        sum(all(split_names(channel.name, channel.label)) for channel in measured) >= _MIN_PANEL_SIZE
    )
    others = {column: c for column, c in markers.items() if not is_measured_channel(c)}
    if not (has_metals or has_detectors) or any(is_known_antigen(c.marker) for c in others.values()):
        return set()
    # A label beside an unfamiliar name may be an antibody on a dye that the vocabulary lacks.
    return {
        column
        for column, c in others.items()
        if has_metals or not (split_names(c.name, c.label)[1] or REPORTER.search(c.name))
    }


def _find_measurement_columns(markers: dict[int, Channel]) -> set[int]:
    """Return the columns that are named for a shape or a donor's attribute, or as a pair of coordinates."""
    words = {column: tuple(map(str.lower, _WORD.findall(c.marker))) for column, c in markers.items()}
    stains = {
        column for column, c in markers.items() if is_measured_channel(c) or _mentions_antigen(c.marker)
    }
    # A word that stains share, as in `CD3 Area`, describes how every intensity was measured.
    stain_words = Counter(word for column in stains for word in set(words[column]))
    measurement_words = {word for word in MEASUREMENT_WORDS if stain_words[word] * 2 <= len(stains)}
    without_axes = {column: tuple(w for w in words[column] if w not in _AXES) for column in words}
    has_axis = {column for column in words.keys() - stains if without_axes[column] != words[column]}
    axis_counts = Counter(without_axes[column] for column in has_axis)
    return {
        column
        for column in words.keys() - stains
        if measurement_words.intersection(words[column])
        or (column in has_axis and (axis_counts[without_axes[column]] > 1 or not without_axes[column]))
    }
