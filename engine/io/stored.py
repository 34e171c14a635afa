"""Reads a file's stored values into a DataFrame."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import PARQUET_SUFFIXES, open_file, report_reader_notes, split_file_name
from dgcytof.io.tables.table import get_chunk_rows
from dgcytof.io.validation_report import ValidationReport

if TYPE_CHECKING:
    import pandas as pd


def read_stored_values(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Return the values as stored, one column per channel, without gain, compensation or transform.

    An FCS file's columns are its `$PnN`, and `attrs["labels"]` lists its `$PnS`.
    """
    import pandas as pd

    path = Path(path).expanduser()
    if os.path.isdir(path):
        raise InputError(f"{path}: is a directory. Name one file in it.")
    _, suffix = split_file_name(path.name)
    if suffix in PARQUET_SUFFIXES:
        from dgcytof.io.tables.parquet import read_parquet_frame

        return read_parquet_frame(path)
    data, report = open_file(path, suffix, compensate=False), ValidationReport()
    if isinstance(data, FcsSource):
        columns = _create_index(tuple(channel.name for channel in data.channels)).view()
        frame = pd.DataFrame(_read_events(data), columns=columns, copy=False)
        frame.attrs["labels"] = [channel.label for channel in data.channels]
    else:
        frame = data.read_frame()
    report_reader_notes(data, str(path), report)
    report.log_notes()
    return frame


@lru_cache(maxsize=16)
def _create_index(names: tuple[str, ...]) -> pd.Index:
    """Cached, because creating an index takes as long as reading a small file."""
    import pandas as pd

    return pd.Index(names)


def _read_events(source: FcsSource) -> np.ndarray:
    """Floats keep their width. Integers are signed, so that a difference does not wrap around."""
    stored = np.dtype(np.float64) if source.layout.dtype is None else source.layout.dtype
    if stored.kind == "f" and stored.isnative and not source.is_integer:
        return source.read_stored(0, source.events)
    is_signed = source.is_integer and max(source.layout.masks) < 1 << 53
    dtype = np.dtype(np.int64 if is_signed else stored.newbyteorder("="))
    values = np.empty((source.events, len(source.channels)), dtype)
    step = get_chunk_rows(4 * len(source.channels))
    for start in range(0, source.events, step):
        values[start : start + step] = source.read_stored(start, start + step)
    return values
