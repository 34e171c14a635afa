"""Where a run's inputs were and how their channels were named, so that `compare` can read them again.

The record holds absolute paths, so it lies in the state directory and not among the tables that are shared.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dgcytof.core.samples import Channel, Sample
from dgcytof.io.atomic_write import write_json
from dgcytof.io.result_files import STATE

_FILE_NAME = "inputs.json"


class ChannelLayout(NamedTuple):
    """`columns[i]` is the channel of the model's marker `i`."""

    channels: tuple[Channel, ...]
    columns: tuple[int, ...]


class RecordedInput(NamedTuple):
    """`path` is None for a table in memory."""

    path: Path | None
    layout: ChannelLayout


def write_input_record(directory: Path, samples: Sequence[Sample]) -> None:
    layouts: list[Any] = []
    # Files of one panel share their tuple of channels, whose identity is far cheaper to hash than its value.
    layout_indices: dict[tuple[int, tuple[int, ...]], int] = {}
    rows = {}
    for sample in samples:
        channels, path = sample.source.channels, sample.source.path
        index = layout_indices.setdefault((id(channels), sample.columns), len(layouts))
        if index == len(layouts):
            fields = [(channel.name, channel.marker, channel.role) for channel in channels]
            layouts.append((fields, list(map(int, sample.columns))))
        rows[sample.name] = path and str(path), index
    record = {"directory": os.path.abspath(directory), "layouts": layouts, "samples": rows}
    write_json(directory / STATE / _FILE_NAME, record, indent=None)


def read_input_record(directory: Path) -> dict[str, RecordedInput]:
    """Return each sample's input, or nothing if there is no intact record.

    A path follows the results in `directory` if both have been moved or copied together.
    """
    try:
        record = json.loads((directory / STATE / _FILE_NAME).read_bytes())
    except (OSError, ValueError):
        return {}
    layouts = [
        ChannelLayout(
            tuple(Channel(name, "", marker, role=role) for name, marker, role in fields), (*columns,)
        )
        for fields, columns in record["layouts"]
    ]

    def locate_file(path: str) -> Path:
        try:
            moved = os.path.abspath(directory / os.path.relpath(path, record["directory"]))
        except ValueError:  # On Windows, no relative path leads to another drive.
            return Path(path)
        return Path(moved if os.path.isfile(moved) else path)

    return {
        name: RecordedInput(path and locate_file(path), layouts[index])
        for name, (path, index) in record["samples"].items()
    }
