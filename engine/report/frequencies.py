"""Frequencies per sample, grouped by a column of the sample sheet."""

from __future__ import annotations

import math

import numpy as np

from dgcytof.report.cohort import Cohort, Factor
from dgcytof.report.figure import (
    Figure,
    Json,
    Variant,
    compute_panel_domains,
    escape_label,
    round_values,
    shorten_label,
)
from dgcytof.report.palette import MUTED_COLOUR, TEXT_COLOUR

UNGROUPED = "no grouping"
MAX_PLOTTED_SAMPLES = 2500
_MAX_BARS = 3000
_MAX_SAMPLE_LABELS = 60
_MAX_LEVEL_LABELS = 24
_MAX_PANELS = 60
_PANEL_COLUMNS = 6
_MAX_PANEL_LEVELS = 12
_TABLE_COLUMNS = {
    "Population": "name",
    "Sample": "hovertext",
    "Group": "text",
    "Cells": "customdata",
    "Share of the sample (%)": "y",
}


def build_frequency_figures(cohort: Cohort, seed: int, limit: int = MAX_PLOTTED_SAMPLES) -> dict[str, Figure]:
    """Build the composition figure and the per-population panels, each with a variant per factor."""
    samples = np.flatnonzero(cohort.labelled)
    if not len(samples):
        return {}
    samples = np.sort(np.random.default_rng(seed).permutation(samples)[:limit])
    groups = np.flatnonzero(cohort.counts[cohort.labelled > 0].any(axis=0)).tolist()
    percentages = 100 * cohort.counts[samples] / cohort.labelled[samples, None]
    percentages[cohort.is_missing[samples]] = np.nan
    values = {
        index: {
            "name": shorten_label(cohort.groups[index].name),
            "y": round_values(percentages[:, index], 3),
            "customdata": np.where(
                cohort.is_missing[samples, index], np.array(None), cohort.counts[samples, index]
            ).tolist(),
        }
        for index in groups
    }
    factors = _restrict_factors(cohort, samples)
    names = [cohort.samples[sample] for sample in samples]
    disjoint_groups = [index for index in groups if cohort.groups[index].kind != "subset"]
    figures = {"frequencies": _build_composition_figure(cohort, disjoint_groups, values, names, factors)}
    if len(samples) > 1:
        figures["frequencies_by_population"] = _build_population_panels(
            cohort, groups, values, names, factors
        )
    return figures


def _restrict_factors(cohort: Cohort, samples: np.ndarray) -> dict[str, Factor]:
    """Restrict the factors to `samples`. The first is the default: `condition`, or one with few levels."""
    factors = {}
    for name, factor in cohort.factors.items():
        used, codes = np.unique(factor.codes[samples], return_inverse=True)
        factors[name] = Factor([factor.levels[level] for level in used], codes)
    candidates = [
        name
        for name, factor in factors.items()
        if 1 < len(factor.levels) <= min(_MAX_PANEL_LEVELS, len(samples) - 1)
    ]
    factors.setdefault(UNGROUPED, Factor([""], np.zeros(len(samples), int)))
    first = min(candidates, key=lambda name: name.casefold() != "condition", default=UNGROUPED)
    return {first: factors[first]} | factors


def _build_hover_attributes(names: list[str]) -> Json:
    return {
        "hovertext": [shorten_label(name, 60) for name in names],
        "hovertemplate": "<b>%{fullData.name}</b>: %{y:.3~f}% (%{customdata:,} cells)<br>"
        "%{hovertext}<br>%{text}<extra></extra>",
    }


def _get_sample_levels(factor: Factor) -> list[str]:
    levels = [shorten_label(level) for level in factor.levels]
    return [levels[code] for code in factor.codes]


def _build_composition_figure(
    cohort: Cohort, groups: list[int], values: dict[int, Json], names: list[str], factors: dict[str, Factor]
) -> Figure:
    # Each bar is a DOM element, while a stacked area is one element for all samples.
    as_bars, has_labels = len(groups) * len(names) <= _MAX_BARS, len(names) <= _MAX_SAMPLE_LABELS
    traces = []
    for index in groups:
        group = cohort.groups[index]
        fill: Json = {"marker": {"color": group.colour}} if as_bars else {"fillcolor": group.colour}
        traces.append(values[index] | fill)
    areas = {"type": "scatter", "stackgroup": "all", "mode": "lines", "line": {"width": 0, "shape": "hvh"}}
    padding = 0.5 * as_bars + max(0, 4 - len(names)) / 2
    x_axis = {"range": [-padding, len(names) - 1 + padding], "showticklabels": has_labels, "showgrid": False}
    x_axis |= {"tickangle": -45 if len(names) > 4 else 0, "ticklabeloverflow": "allow"}
    label_margin = 4 * min(max(map(len, names)), 36) * has_labels
    legend_rows = math.ceil(min(len(groups), _MAX_PANELS) / 6)
    layout = {
        "height": 440 + label_margin + 20 * legend_rows,
        "margin": {"t": 30, "l": max(label_margin, 20)},
        "barmode": "stack",
        "bargap": 0.12 * has_labels,
        "showlegend": True,
        "legend": {
            "orientation": "h",
            "traceorder": "normal",
            "yref": "container",
            "y": 0,
            "yanchor": "bottom",
        },
        "xaxis": x_axis | {"tickfont": {"size": 11}},
        "yaxis": {"range": [0, 100], "ticksuffix": "%", "title": {"text": "Share of the sample's cells"}},
    }
    variants = {column: _build_sorted_variant(column, factor, names) for column, factor in factors.items()}
    style: Json = {"type": "bar", "textposition": "none"} if as_bars else areas
    return Figure(
        traces, layout, _build_hover_attributes(names) | style, variants, table_columns=_TABLE_COLUMNS
    )


def _build_sorted_variant(column: str, factor: Factor, names: list[str]) -> Variant:
    """Order the samples by level, with a title above each level and a line between levels."""
    order = np.argsort(factor.codes, kind="stable")
    edges = np.r_[0, np.bincount(factor.codes).cumsum()] - 0.5
    levels = factor.levels if len(factor.levels) <= _MAX_LEVEL_LABELS else []
    title_style = {"y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
    line = {"type": "line", "y0": 0, "y1": 1, "yref": "paper", "line": {"color": TEXT_COLOUR, "width": 1.5}}
    axis: Json = {
        "tickvals": list(range(len(names))),
        "ticktext": [shorten_label(names[index]) for index in order],
    }
    if len(names) > _MAX_SAMPLE_LABELS:
        sorting = f", in order of {escape_label(column)}" if len(factor.levels) > 1 else ""
        axis = {"title": {"text": f"{len(names):,} samples{sorting}"}}
    layout = {
        "annotations": [
            title_style
            | {"text": shorten_label(level, 150 // len(levels)), "x": edges[index : index + 2].mean()}
            for index, level in enumerate(levels)
        ],
        "shapes": [line | {"x0": edge, "x1": edge} for edge in edges[1 : len(levels)]],
        "xaxis": axis,
    }
    return Variant({"x": np.argsort(order).tolist(), "text": _get_sample_levels(factor)}, layout)


def _build_population_panels(
    cohort: Cohort, groups: list[int], values: dict[int, Json], names: list[str], factors: dict[str, Factor]
) -> Figure:
    groups = [index for index in groups if index != len(cohort.groups) - 1]  # The withheld are no population.
    groups = sorted(groups, key=lambda group: cohort.groups[group].kind != "novel")[:_MAX_PANELS]
    height = 190 * math.ceil(len(groups) / _PANEL_COLUMNS) + 40
    grid = compute_panel_domains(len(groups), _PANEL_COLUMNS, (0.04, 75 / height))
    layout: Json = {"height": height, "margin": {"t": 30, "b": 50}, "showlegend": False, "annotations": []}
    traces = []
    for index, (axis, x_domain, y_domain) in zip(groups, grid, strict=True):
        group = cohort.groups[index]
        traces.append(
            values[index]
            | {
                "xaxis": f"x{axis}",
                "yaxis": f"y{axis}",
                "marker": {"color": group.colour, "size": 5, "line": {"color": MUTED_COLOUR, "width": 0.5}},
                "line": {"color": group.colour, "width": 1.2},
            }
        )
        axis_style = {"tickfont": {"size": 10}, "fixedrange": True}
        layout[f"xaxis{axis}"] = axis_style | {
            "domain": x_domain,
            "anchor": f"y{axis}",
            "showgrid": False,
            "automargin": False,
        }
        layout[f"yaxis{axis}"] = axis_style | {
            "domain": y_domain,
            "anchor": f"x{axis}",
            "rangemode": "tozero",
            "ticksuffix": "%",
            "nticks": 5,
        }
        layout["annotations"].append(
            {
                "text": f"<b>{shorten_label(group.name, 26)}</b>",
                "x": x_domain[0],
                "y": y_domain[1],
                "xref": "paper",
                "yref": "paper",
            }
            | {"xanchor": "left", "yanchor": "bottom", "showarrow": False, "font": {"size": 11}}
        )

    variants = {}
    for column, factor in factors.items():
        levels = factor.levels if len(factor.levels) <= _MAX_PANEL_LEVELS else []
        ticks = {
            "tickvals": list(range(len(levels))),
            "ticktext": [shorten_label(level, 12) for level in levels],
        }
        # Hundreds of boxes in a panel could not be read, so such a factor gets one box for all samples.
        codes = factor.codes if len(factor.levels) <= _MAX_SAMPLE_LABELS else np.zeros_like(factor.codes)
        variants[column] = Variant(
            {"x": codes.tolist(), "text": _get_sample_levels(factor)},
            {f"xaxis{axis}": ticks for axis, _, _ in grid},
        )
    points = "all" if len(groups) * len(names) <= _MAX_BARS else "outliers"
    boxes = {
        "type": "box",
        "boxpoints": points,
        "pointpos": 0,
        "jitter": 0.5,
        "hoveron": "points",
        "opacity": 0.9,
    }
    return Figure(
        traces, layout, _build_hover_attributes(names) | boxes, variants, table_columns=_TABLE_COLUMNS
    )
