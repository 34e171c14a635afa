"""Withdraws the role `marker` from channels whose names leave it open, and whose values rule it out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Channel
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.metadata.channel_names import get_marker_key, is_known_antigen, is_measured_channel
from dgcytof.io.metadata.value_traits import find_non_markers
from dgcytof.io.opened_input import OpenedInput
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.sampling import spread_rows

_PROBE_CELLS = 2048
_MAX_PROBED_FILES = 16
_MAX_PROBED_TABLES = 3


def exclude_non_markers(
    opened: Sequence[OpenedInput], model_markers: Collection[Channel], report: ValidationReport
) -> list[OpenedInput]:
    """Return `opened` with such channels' role `other`. A few inputs are probed for all of the same panel.

    `model_markers` are markers whatever their values.
    """
    indices_by_panel = defaultdict(list)
    for index, item in enumerate(opened):
        indices_by_panel[id(item.data.channels)].append(index)
    model_keys = {get_marker_key(marker.marker) for marker in model_markers}
    updated = list(opened)
    for indices in indices_by_panel.values():
        channels = opened[indices[0]].data.channels
        reasons: dict[int, str] = {}
        with report.collect_errors():
            reasons = _find_reasons([opened[index] for index in indices], model_keys)
        if not reasons:
            continue
        descriptions = (f"{channels[column].marker} ({reasons[column]})" for column in sorted(reasons))
        note = (
            f"not markers, by their values: {format_list(descriptions, 20)}. A panel sheet can overrule this"
        )
        channels = tuple(replace(c, role="other") if i in reasons else c for i, c in enumerate(channels))
        for index in indices:
            updated[index] = opened[index].replace_channels(channels)
            report.add_note(opened[index].origin, note)
    return updated


def _find_reasons(inputs: Sequence[OpenedInput], model_keys: set[str]) -> dict[int, str]:
    markers = {column: c for column, c in enumerate(inputs[0].data.channels) if c.role == "marker"}
    is_certain = [
        is_measured_channel(c) or is_known_antigen(c.marker) or get_marker_key(c.marker) in model_keys
        for c in markers.values()
    ]
    if all(is_certain):
        return {}
    has_tables = not all(isinstance(item.data, FcsSource) for item in inputs)
    probed_count = _MAX_PROBED_TABLES if has_tables else _MAX_PROBED_FILES
    probed, columns = [inputs[index] for index in spread_rows(len(inputs), probed_count)], list(markers)
    reasons = find_non_markers(_take_probe(probed, columns, is_head_only=True), is_certain)
    # The head of a sorted table may hold one population. Where the verdict decides what is learnt, read on.
    if reasons and has_tables and not model_keys:
        reasons = find_non_markers(_take_probe(probed, columns, is_head_only=False), is_certain)
    return {columns[index]: reason for index, reason in reasons.items()}


def _take_probe(inputs: Sequence[OpenedInput], columns: list[int], is_head_only: bool) -> np.ndarray:
    cell_count = _PROBE_CELLS // len(inputs)
    return np.concatenate(
        [
            data.as_stored().take(spread_rows(data.events, cell_count), columns)
            if isinstance(data := item.data, FcsSource)
            else data.take_probe(columns, cell_count, is_head_only)
            for item in inputs
        ]
    )
