"""The medians of a cohort as one array, and as medians.csv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dgcytof.export.groups import read_group_counts
from dgcytof.io.result_files import EXPORTS, make_unique_names
from dgcytof.io.safe_text import write_csv

if TYPE_CHECKING:
    from dgcytof.export.medians import Medians
    from dgcytof.io.stored_results import StoredResults

_KEY_COLUMNS = ("sample", "population", "cells")


class MedianTable(NamedTuple):
    """`values` (float32) are samples x groups x markers, and `cells` samples x groups. NaN is missing."""

    samples: list[str]
    groups: list[str]
    markers: list[str]
    values: np.ndarray
    cells: np.ndarray


def build_median_table(
    results: StoredResults, groups: Sequence[str], medians: Mapping[str, Medians]
) -> MedianTable:
    """Join each sample's `medians`, less those of a suspect marker or of a count that is empty."""
    markers = list(dict.fromkeys(marker for item in medians.values() for marker in item.markers))
    indices = {marker: index for index, marker in enumerate(markers)}
    model_indices = {
        channel.marker: indices[column]
        for channel, column in zip(results.model.markers, results.marker_columns, strict=True)
    }
    suspects = results.samples.set_index("sample").get("suspect_markers", {})  # Absent before release 0.3.0.
    values = np.full((len(medians), len(groups), len(markers)), np.nan, np.float32)
    for sample_values, (name, item) in zip(values, medians.items(), strict=True):
        sample_values[:, [indices[marker] for marker in item.markers]] = item.values
        if isinstance(listed := suspects.get(name), str):
            is_suspect = [f"; {marker}; " in f"; {listed}; " for marker in model_indices]
            sample_values[:, np.compress(is_suspect, list(model_indices.values()))] = np.nan
    is_empty = read_group_counts(results).reindex(index=list(medians), columns=groups).isna().to_numpy()
    values[is_empty] = np.nan
    cells = np.where(is_empty, np.nan, [item.cells for item in medians.values()])
    return MedianTable(list(medians), list(groups), markers, values, cells)


def write_median_table(results: StoredResults, table: MedianTable) -> None:
    """Write a row for every sample and group: the keys, the markers, then the sample sheet's columns."""
    group_count, sheet_columns = len(table.groups), _list_sheet_columns(results)
    sheet = results.samples.set_index("sample").loc[table.samples, sheet_columns]
    keys = (
        [name for name in table.samples for _ in range(group_count)],
        table.groups * len(table.samples),
        [None if np.isnan(count) else int(count) for count in table.cells.ravel()],
    )
    names = [
        *_KEY_COLUMNS,
        *make_unique_names(table.markers, [*_KEY_COLUMNS, *sheet_columns]),
        *sheet_columns,
    ]
    columns = (
        *keys,
        *table.values.reshape(-1, len(table.markers)).T,
        *(sheet[name].to_numpy(object).repeat(group_count) for name in sheet_columns),
    )
    write_csv(results.directory / EXPORTS["medians"], dict(zip(names, columns, strict=True)))


def read_median_table(results: StoredResults, samples: Sequence[str]) -> MedianTable | None:
    """Return the rows of `samples` in medians.csv, or None if it is absent or holds corrected values."""
    is_corrected = results.run["settings"]["export_corrected"] and results.run["corrections"]
    name = EXPORTS["medians"]
    if is_corrected or name not in results.run["files"] or not (results.directory / name).exists():
        return None
    frame = results.medians.drop(columns=_list_sheet_columns(results), errors="ignore")
    groups = list(frame["population"].unique())
    frame = frame.set_index(["sample", "population"]).reindex([(a, b) for a in samples for b in groups])
    values = frame.to_numpy(np.float64).reshape(len(samples), len(groups), -1)
    markers = list(frame.columns[1:])
    return MedianTable(list(samples), groups, markers, values[..., 1:].astype(np.float32), values[..., 0])


def _list_sheet_columns(results: StoredResults) -> list[str]:
    return [*results.sheet_columns, *["batch"] * bool(results.samples["batch"].notna().any())]
