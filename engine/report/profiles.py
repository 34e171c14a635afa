"""Each population's and cluster's marker medians and homology."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dgcytof.core.cells import Status
from dgcytof.report.cohort import Cohort
from dgcytof.report.figure import (
    COLOUR_BAR,
    Figure,
    Json,
    Table,
    Variant,
    escape_label,
    round_values,
    shorten_label,
)
from dgcytof.report.palette import BLUE, MUTED_COLOUR
from dgcytof.stages.classification.calibration import compute_homology, compute_rank_sums

if TYPE_CHECKING:
    from dgcytof.backends import Backend

_ROW_PIXELS = 19


def compute_medians(cohort: Cohort, groups: list[int]) -> np.ndarray:
    """Return weighted medians (groups x markers). The weights correct for stratified sampling.

    The result is that of `np.quantile(method="inverted_cdf")`, which is slow with weights.
    """
    result = np.full((len(groups), len(cohort.markers)), np.nan)
    for index, group in enumerate(groups):
        if (rows := (cohort.group == group) | (cohort.population == group)).any():
            values = np.ascontiguousarray(cohort.values[rows].T)
            order = values.argsort(axis=1)
            totals = cohort.weight[rows][order].cumsum(axis=1)
            ranks, markers = (totals < totals[:, -1:] / 2).sum(axis=1), np.arange(len(values))
            result[index] = values[markers, order[markers, ranks]]
    return result


def compute_homologies(cohort: Cohort, backend: Backend) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's mean pairwise Spearman correlation, without and with its calibrated cells.

    The two strata were sampled at different rates, so pairs within and between strata are averaged
    separately, and weighted by their pair counts in the whole cohort.
    """
    count = len(cohort.groups)
    stratum = 2 * cohort.group + (cohort.status == Status.CALIBRATED)
    sums = compute_rank_sums(backend, cohort.values, stratum.astype(np.int16), 2 * count)
    within = np.nan_to_num(compute_homology(sums)).reshape(count, 2)
    means = (sums.sums / np.maximum(sums.counts, 1)[:, None]).reshape(count, 2, -1)
    sampled = np.maximum(np.bincount(stratum, minlength=2 * count), 1)
    cells = (np.bincount(stratum, cohort.weight, 2 * count) * sums.counts / sampled).reshape(count, 2)

    pairs = np.where(sums.counts.reshape(count, 2) > 1, cells * (cells - 1), 0)
    cross_pairs = 2 * cells.prod(axis=1)
    total = (pairs * within).sum(axis=1) + cross_pairs * means.prod(axis=1).sum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.where(pairs[:, 0] > 0, within[:, 0], np.nan), total / (pairs.sum(axis=1) + cross_pairs)


def build_median_figure(cohort: Cohort, groups: list[int]) -> Figure:
    table = compute_medians(cohort, groups)
    # A marker that is low everywhere stays dark, rather than having its noise rescaled.
    scaled = table.clip(0) / np.fmax(np.fmax.reduce(table, axis=0), 1)
    heatmap = {
        "type": "heatmap",
        "x": [escape_label(name) for name in cohort.markers],
        "y": _get_row_names(cohort, groups),
        "customdata": round_values(table),
        "colorscale": "Viridis",
        "zmin": 0,
        "xgap": 1,
        "ygap": 1,
        "hovertemplate": "%{y}<br>%{x}: %{customdata}<extra></extra>",
    }
    layout = {
        "height": max(_ROW_PIXELS * len(groups), 200) + 110,
        "xaxis": {"type": "category", "side": "top", "tickangle": -50, "showgrid": False, "dtick": 1},
        "yaxis": _build_row_axis(cohort, groups) | {"showgrid": False},
    }
    scales = {
        "arcsinh": (table, "Median<br>(arcsinh)"),
        "each marker's highest": (scaled, "Share of<br>highest"),
    }
    variants = {
        name: Variant({"z": round_values(values), "colorbar": COLOUR_BAR | {"title": {"text": title}}})
        for name, (values, title) in scales.items()
    }
    return Figure([heatmap], layout, variants=variants)


def build_homology_figure(cohort: Cohort, groups: list[int], backend: Backend) -> Figure:
    before, after = (values[groups] for values in compute_homologies(cohort, backend))
    before[[cohort.groups[group].kind != "population" for group in groups]] = np.nan
    names = _get_row_names(cohort, groups)
    links = {
        "x": round_values(np.c_[before, after, np.full(len(groups), np.nan)].ravel(), 4),
        "y": [name for name in names for _ in range(3)],
        "mode": "lines",
        "line": {"color": MUTED_COLOUR, "width": 1.5},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    markers = {
        "Before calibration": (
            before,
            {"symbol": "circle-open", "size": 12, "color": MUTED_COLOUR, "line": {"width": 1.5}},
        ),
        "After calibration": (after, {"size": 7, "color": BLUE}),
    }
    points = [
        {"name": name, "x": round_values(values, 4), "y": names, "mode": "markers", "marker": marker}
        for name, (values, marker) in markers.items()
    ]
    layout = {
        "height": _ROW_PIXELS * len(groups) + 130,
        "hovermode": "y unified",
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "itemsizing": "trace"},
        "xaxis": {"title": {"text": "Mean Spearman correlation between its cells"}},
        "yaxis": _build_row_axis(cohort, groups),
    }
    rows = zip(groups, round_values(before, 4), round_values(after, 4), strict=True)
    table = Table(["Group", *markers], [[cohort.groups[group].name, *values] for group, *values in rows])
    return Figure([links, *points], layout, {"type": "scatter"}, table=table)


def _get_row_names(cohort: Cohort, groups: list[int]) -> list[str]:
    return [escape_label(cohort.groups[group].name) for group in groups]


def _build_row_axis(cohort: Cohort, groups: list[int]) -> Json:
    """Build an axis with one row per group, top down, each name followed by a dot of its colour."""
    ticks = []
    for group in (cohort.groups[index] for index in groups):
        name = f"<b>{shorten_label(group.name)}</b>" if group.kind == "novel" else shorten_label(group.name)
        ticks.append(f'{name} <span style="color:{group.colour}">●</span> ')
    names = _get_row_names(cohort, groups)
    return {
        "type": "category",
        "categoryarray": names,
        "range": [len(groups) - 0.5, -0.5],
        "tickvals": names,
        "ticktext": ticks,
    }
