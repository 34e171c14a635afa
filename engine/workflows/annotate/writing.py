"""The write stage: each sample's file of cells, and the sample of the cohort's cells."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.cells import Cells, Labels
from dgcytof.core.model import Model
from dgcytof.execution.map_reduce import attribute_read_errors
from dgcytof.execution.partitions import split_sample_rows
from dgcytof.io.cells_file import (
    RESULT_COLUMNS,
    CellColumns,
    encode_names,
    to_arrow,
    to_arrow_strings,
    write_parquet,
)
from dgcytof.io.result_files import make_unique_names
from dgcytof.stages.backgating import DECODED_ROWS, BackgatingCells, RowSelector, thin_sampled_cells
from dgcytof.stages.cell_groups import CellGroups
from dgcytof.stages.classification.classifier import make_segment
from dgcytof.workflows.annotate.annotator import Annotator
from dgcytof.workflows.annotate.assignment import load_final_labels
from dgcytof.workflows.annotate.preparation import PreparedSample


class CellsFile(NamedTuple):
    """Where a sample's cells go, and the file of an earlier run if that has the same content.

    `plotted_codes` are the populations of which the report needs cells.
    """

    sample_index: int
    event_count: int
    path: Path
    identical_path: Path | None
    plotted_codes: np.ndarray


def write_cells_files(
    annotator: Annotator, groups: CellGroups, parents: dict[str, str], quota: int, files: list[CellsFile]
) -> dict[str, BackgatingCells]:
    """Return, by sample name, up to `quota` cells of each of a file's `plotted_codes`."""
    columns, selections = CellColumns(groups.populations, groups.clusters, parents), []
    for file in files:
        prepared = annotator.samples[file.sample_index]
        row_stop = file.event_count if prepared.sample.source.block_edges is None else DECODED_ROWS
        selector = RowSelector(file.plotted_codes, quota, row_stop)
        partitions = _iter_final_labels(annotator, file.sample_index, selector)
        if not _link_file(file.identical_path, file.path):
            write_parquet(file.path, (columns.encode_events(*labels) for labels in partitions))
        while not selector.is_complete and next(partitions, None):
            pass
        if len(selector.rows):
            selections.append((prepared, selector))
    return _read_selected_cells(selections)


def select_undecoded_cells(
    annotator: Annotator, cells: Cells, weights: np.ndarray
) -> dict[str, BackgatingCells]:
    """Return, by sample name, the cohort's sampled `cells` in rows that `write_cells_files` does not read."""
    has_blocks = np.array([item.sample.source.block_edges is not None for item in annotator.samples])
    rows = np.flatnonzero(
        has_blocks[cells.sample] & (cells.row >= DECODED_ROWS) & thin_sampled_cells(cells, weights)
    )
    cells = cells.take(rows[np.argsort(cells.sample[rows], kind="stable")])
    indices, starts = np.unique(cells.sample, return_index=True)
    columns = cells.labels.population, annotator.correct_values(cells, CpuBackend())
    parts = zip(indices, *(np.split(column, starts[1:]) for column in columns), strict=False)
    return {annotator.samples[index].sample.name: BackgatingCells(*part) for index, *part in parts}


def _iter_final_labels(
    annotator: Annotator, sample_index: int, selector: RowSelector
) -> Iterator[tuple[Labels, np.ndarray]]:
    """Yield `load_final_labels` of each of a sample's partitions, after passing it to `selector`."""
    for partition in split_sample_rows(sample_index, annotator.samples[sample_index].sample):
        labels, cluster = load_final_labels(annotator, partition)
        selector.add_partition(labels.population, partition.start)
        yield labels, cluster


def _read_selected_cells(selections: list[tuple[PreparedSample, RowSelector]]) -> dict[str, BackgatingCells]:
    """Samples of one gain and correction are transformed together: a call costs more than its cells."""
    groups, cells = defaultdict(list), {}
    for prepared, selector in selections:
        with attribute_read_errors(sample := prepared.sample):
            stored = sample.source.take(selector.rows, sample.columns)
        groups[prepared.gain, id(prepared.alignment.correction)].append((prepared, selector, stored))
    for group in groups.values():
        samples, selectors, parts = zip(*group, strict=True)
        correction = samples[0].alignment.correction
        segment = make_segment(
            np.concatenate(parts), samples[0].gain, correction.table if correction else None
        )
        values = np.split(CpuBackend().load_batch([segment]).transform(), np.cumsum(list(map(len, parts))))
        for prepared, selector, part in zip(samples, selectors, values, strict=False):
            cells[prepared.sample.name] = BackgatingCells(selector.population, part)
    return cells


def _link_file(source: Path | None, path: Path) -> bool:
    if source is not None:
        with suppress(OSError):  # The file may be gone, and not every file system has hard links.
            os.link(source, path)
            return True
    return False


def write_sampled_cells(
    path: Path,
    cells: Cells,
    weights: np.ndarray,
    groups: CellGroups,
    model: Model,
    sample_names: Sequence[str],
) -> None:
    columns = {
        "sample": encode_names(cells.sample, to_arrow_strings(sample_names)),
        "row": to_arrow(cells.row.astype(np.int64)),
        **CellColumns(groups.populations, groups.clusters).encode_results(cells.labels, cells.cluster),
        "weight": to_arrow(weights),
        **dict(zip(get_marker_columns(model), map(to_arrow, cells.values.T), strict=True)),
    }
    write_parquet(path, [columns])


def get_marker_columns(model: Model) -> list[str]:
    markers = (channel.marker for channel in model.markers)
    return make_unique_names(markers, reserved=("sample", "row", "weight", *RESULT_COLUMNS))
