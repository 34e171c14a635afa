"""The cell map: cell sampling, UMAP embedding and colourings."""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.core.cells import STATUSES
from dgcytof.report.cohort import Cohort
from dgcytof.report.figure import COLOUR_BAR, Figure, Json, Table, escape_label, shorten_label
from dgcytof.report.map_views import PointCloud, build_2d_view, build_3d_view, build_height_view
from dgcytof.report.palette import GRID_COLOUR, STATUS_COLOURS, get_level_colour

if TYPE_CHECKING:
    from dgcytof.backends import Backend

MAP_CELLS = 8000
_MAX_LEGEND_ENTRIES = 64
"""Beyond the size of the palette, colours repeat."""
_NEIGHBOUR_COUNT = 15
_MIN_DIST = 0.5
_EPOCHS = 200


@dataclass(frozen=True)
class CellMap:
    """`rows` indexes the cohort's sampled cells, ordered by `groups`.

    `counts` has each group's cells and the base of its share, which is None for the withheld cells.
    """

    groups: list[int]
    rows: np.ndarray
    views: dict[str, Figure]
    counts: dict[int, tuple[int, int | None]]


def allocate_map_cells(totals: np.ndarray, available: np.ndarray, budget: int) -> np.ndarray:
    """Divide `budget` cells among groups: a third evenly, and the rest by the square root of `totals`."""
    weights = 1 / len(totals) + 2 * np.sqrt(totals) / np.sqrt(totals).sum()
    sizes = np.zeros(len(totals), np.int64)
    while (remaining := budget - sizes.sum()) > 0 and (unfilled := sizes < available).any():
        increments = np.ceil(remaining * weights * unfilled / weights[unfilled].sum())
        sizes = np.minimum(available, sizes + increments.astype(int))
    return sizes


def build_cell_map(cohort: Cohort, backend: Backend, seed: int, budget: int = MAP_CELLS) -> CellMap | None:
    """Return None if the run has no cells."""
    available = np.bincount(cohort.group, minlength=len(cohort.groups))
    ordered_groups = [
        group
        for kind in ("novel", "subset", "population", "dense", "rest")
        for group in cohort.find_groups(kind)
    ]
    groups = [group for group in reversed(ordered_groups) if available[group]]
    if not groups:
        return None
    sizes = allocate_map_cells(cohort.totals[groups], available[groups], budget)
    rows = np.concatenate(
        [cohort.sample_rows(group, size, seed) for group, size in zip(groups, sizes, strict=True)]
    )

    def embed(axes: int) -> list[PointCloud]:
        points = backend.embed_umap(cohort.values[rows], axes, _NEIGHBOUR_COUNT, _MIN_DIST, seed, _EPOCHS)
        low, high = points.min(axis=0), points.max(axis=0)
        parts = np.split((2 * points - low - high) / np.maximum(high - low, 1e-6), sizes.cumsum()[:-1])
        return [PointCloud(cohort.groups[group], part) for group, part in zip(groups, parts, strict=True)]

    with ThreadPoolExecutor(min(2, backend.thread_count)) as threads:
        clouds_2d, clouds_3d = threads.map(embed, (2, 3))
    views = {
        "umap_2d": build_2d_view(clouds_2d),
        "umap_height": build_height_view(clouds_2d),
        "umap_3d": build_3d_view(clouds_3d),
    }
    totals, withheld = cohort.totals, len(cohort.groups) - 1
    counts = {
        group: (
            int(totals[group]),
            None if group == withheld else int(cohort.count_comparable_cells(group).sum()),
        )
        for group in groups
    }
    return CellMap(groups, rows, views, counts)


def serialize_cell_map(cohort: Cohort, cell_map: CellMap) -> Json:
    """Return the data for page/map.js, with colourings by population, status, sample, factor and marker."""
    rows, groups = cell_map.rows, [cohort.groups[group] for group in cell_map.groups]
    cloud_indices = np.zeros(len(cohort.groups), int)
    cloud_indices[cell_map.groups] = range(len(groups))
    samples, sample_codes = np.unique(cohort.sample[rows], return_inverse=True)
    names, codes = [group.name for group in groups], cloud_indices[cohort.group[rows]]
    per_cell = [
        _build_categorical_colouring("Population", names, codes, lambda index: groups[index].colour),
        _build_categorical_colouring(
            "Status", STATUSES, cohort.status[rows], lambda status: STATUS_COLOURS[STATUSES[status]]
        ),
    ]
    per_sample = [_build_categorical_colouring("Sample", cohort.samples, samples, get_level_colour)] + [
        _build_categorical_colouring(name, factor.levels, factor.codes[samples], get_level_colour)
        for name, factor in cohort.factors.items()
    ]
    markers = [
        _build_marker_colouring(name, values)
        for name, values in zip(cohort.markers, cohort.values[rows].T, strict=True)
    ]
    return {
        "views": cell_map.views,
        "colourings": per_cell + [colouring | {"per_sample": True} for colouring in per_sample] + markers,
        "samples": sample_codes.tolist(),
        "colour_bar": COLOUR_BAR | {"y": 0.97},
        "legend_limit": _MAX_LEGEND_ENTRIES,
        "hidden_colour": GRID_COLOUR,
        "table": _build_group_table(cohort, cell_map),
    }


def _build_group_table(cohort: Cohort, cell_map: CellMap) -> Table:
    drawn_counts = np.bincount(cohort.group[cell_map.rows])
    rows = [
        [
            cohort.groups[group].name,
            count,
            base,
            round(100 * count / base, 4) if base else None,
            int(drawn_counts[group]),
        ]
        for group, (count, base) in reversed(cell_map.counts.items())
    ]
    return Table(["Group", "Cells", "Out of", "Share (%)", "Cells drawn"], rows)


def _build_categorical_colouring(
    label: str, levels: Sequence[str], codes: np.ndarray, get_colour: Callable[[int], str]
) -> Json:
    used, codes = np.unique(codes, return_inverse=True)
    return {
        "label": escape_label(label),
        "levels": [shorten_label(levels[level], 60) for level in used],
        "colours": [get_colour(level) for level in used],
        "codes": codes.tolist(),
    }


def _build_marker_colouring(marker: str, values: np.ndarray) -> Json:
    """Quantize `values` to a byte from `low` to `high`. The colour scale saturates at `top`, for outliers."""
    low = min(float(values.min()), 0)
    high = max(float(values.max()), low + 1)
    encoded = base64.b64encode(np.round((values - low) / (high - low) * 255).astype(np.uint8).tobytes())
    top = max(float(np.quantile(values, 0.995)), 1)
    return {"label": escape_label(marker), "low": low, "high": high, "top": top, "bytes": encoded.decode()}
