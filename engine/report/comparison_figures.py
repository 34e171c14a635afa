"""The figures of a comparison."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from dgcytof.report.figure import COLOUR_BAR, Figure, Json, Table, Variant, round_values, shorten_label
from dgcytof.report.palette import BLUE, TEXT_COLOUR, get_level_colour
from dgcytof.stages.comparison.findings import Findings

MAX_ABUNDANCE_PANELS = 60
MAX_STATE_PANELS = 8
_MAX_LINKED_PAIRS = 300
_DIVERGING_COLOURS = [[0, BLUE], [0.5, "#f7f7f7"], [1, "#d55e00"]]


class Panel(NamedTuple):
    figure: str
    title: str
    adjusted_p_value: float


class ComparisonFigures(NamedTuple):
    """`panels` are keyed by the page's sections."""

    figures: dict[str, Figure]
    panels: dict[str, list[Panel]]


def build_comparison_figures(findings: Findings) -> ComparisonFigures:
    data, page = findings.measurements, ComparisonFigures({}, {})
    population_indices = {name: index for index, name in enumerate(data.populations)}

    def add_panels(section: str, series: dict[str, tuple[np.ndarray, float]], axis: Json) -> None:
        page.panels[section] = []
        for title, (values, p_value) in series.items():
            page.figures[f"{section} {title}"] = _build_sample_plot(findings, values, axis)
            page.panels[section].append(Panel(f"{section} {title}", title, p_value))

    ranked = findings.abundance.sort_values("p_value", kind="stable").drop_duplicates("population")
    series = {
        findings.describe_population(row.population): (
            100 * data.fractions[:, population_indices[row.population]],
            row.adjusted_p_value,
        )
        for row in ranked.head(MAX_ABUNDANCE_PANELS).itertuples()
    }
    add_panels("abundance", series, {"title": {"text": "Share of cells (%)"}, "rangemode": "tozero"})
    series = {
        f"{row.marker} in {findings.describe_population(row.population)}": (
            data.medians[:, population_indices[row.population], data.markers.index(row.marker)],
            row.adjusted_p_value,
        )
        for row in findings.state_changes.drop_duplicates(["population", "marker"])
        .head(MAX_STATE_PANELS)
        .itertuples()
    }
    add_panels("state", series, {"title": {"text": "Median (arcsinh)"}})
    if len(findings.state):
        page.figures["heat map"] = _build_heat_map(findings)

    # The square root evens out the variances of large and rare populations, and is finite at 0.
    for name, features in (("abundance", np.sqrt(data.fractions)), ("state", data.medians)):
        if (projection := compute_principal_components(features.reshape(len(data.samples), -1))) is not None:
            page.figures[f"similarity by {name}"] = _build_similarity_map(findings, *projection)
    return page


def compute_principal_components(features: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the samples' scores on two components, and each one's fraction of the variance.

    A missing value is taken as its feature's mean. None is returned if fewer than two features vary.
    """
    features = features[:, np.isfinite(features).any(axis=0)]
    centred = np.nan_to_num(features - np.nanmean(features, axis=0))
    if np.count_nonzero(np.abs(centred).max(axis=0) > 1e-9) < 2:
        return None
    products = centred @ centred.T
    variances, vectors = eigh(products, subset_by_index=(len(products) - 2, len(products) - 1))
    variances, vectors = variances[::-1].clip(0), vectors[:, ::-1]
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), [0, 1]])
    return vectors * signs * np.sqrt(variances), variances / products.trace()


def _build_sample_plot(findings: Findings, values: np.ndarray, y_axis: Json) -> Figure:
    """Plot each sample's value by group, or against the numeric column."""
    design, by = findings.design, findings.design.by
    x_axis: Json = {"title": {"text": shorten_label(by.name)}}
    x, traces = by.values.astype(float), []
    if by.levels:
        # The golden ratio spreads any number of points evenly, and the samples of a pair alike.
        owners = design.pair.values if design.pair else np.arange(len(x))
        x = x + 0.36 * (owners * 0.618 % 1 - 0.5)
        labels = [shorten_label(level, 14) for level in by.levels]
        x_axis = {
            "tickvals": list(range(len(labels))),
            "ticktext": labels,
            "range": [-0.5, len(labels) - 0.5],
        }
        for code in range(len(labels)):
            if len(members := values[(by.values == code) & np.isfinite(values)]):
                line = {"x": [code - 0.3, code + 0.3], "y": round_values([np.median(members)] * 2, 4)}
                traces.append(line | {"mode": "lines", "line": {"color": TEXT_COLOUR}, "hoverinfo": "skip"})
    layout = {
        "width": 320,
        "height": 210,
        "showlegend": False,
        "margin": {"t": 8, "b": 8, "l": 8, "r": 8},
        "xaxis": x_axis | {"showgrid": False, "fixedrange": True},
        "yaxis": y_axis | {"nticks": 5, "fixedrange": True},
    }
    table = _build_sample_table(findings, {y_axis["title"]["text"]: values})
    return Figure(
        [*_build_point_traces(findings, x, values), *traces], layout, {"type": "scatter"}, table=table
    )


def _build_sample_table(findings: Findings, columns: dict[str, np.ndarray]) -> Table:
    by = findings.design.by
    by_values = [by.levels[code] for code in by.values] if by.levels else by.values.tolist()
    values = (round_values(column, 4) for column in columns.values())
    rows = zip(findings.measurements.samples, by_values, *values, strict=True)
    return Table(["Sample", by.name, *columns], list(rows))


def _build_point_traces(findings: Findings, x: np.ndarray, y: np.ndarray) -> list[Json]:
    """Return the lines that join each pair's samples, then the samples of each group."""
    design, by, traces = findings.design, findings.design.by, []
    if design.pair and design.is_paired and len(design.pair.levels) <= _MAX_LINKED_PAIRS:
        order = np.lexsort((by.values, design.pair.values))
        breaks = np.flatnonzero(np.diff(design.pair.values[order])) + 1
        x_line, y_line = (round_values(np.insert(axis[order], breaks, np.nan), 4) for axis in (x, y))
        style = {"mode": "lines", "line": {"color": "#c3c8cf", "width": 1}, "hoverinfo": "skip"}
        traces.append({"x": x_line, "y": y_line, "showlegend": False, **style})
    names = np.array([shorten_label(name, 60) for name in findings.measurements.samples], object)
    for code, level in enumerate(by.levels or [by.name]):
        rows = by.values == code if by.levels else slice(None)
        points = {"x": round_values(x[rows], 4), "y": round_values(y[rows], 4), "mode": "markers"}
        marker = {"color": get_level_colour(code), "size": 7 if len(x) < 100 else 4}
        hover = {"hovertext": names[rows].tolist(), "hovertemplate": "%{hovertext}: %{y}<extra></extra>"}
        traces.append(points | hover | {"name": shorten_label(level), "marker": marker})
    return traces


def _build_similarity_map(findings: Findings, scores: np.ndarray, fractions: np.ndarray) -> Figure:
    traces, by = _build_point_traces(findings, *scores.T), findings.design.by
    if not by.levels:
        colour_bar = COLOUR_BAR | {"title": {"text": shorten_label(by.name, 16)}}
        traces[-1]["marker"] |= {"color": by.values.tolist(), "colorscale": "Viridis", "colorbar": colour_bar}
    x_axis, y_axis = (
        {"title": {"text": f"Component {number} ({fraction:.0%} of the variance)"}}
        for number, fraction in enumerate(fractions, 1)
    )
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    layout = {
        "width": 600,
        "height": 400,
        "showlegend": bool(by.levels),
        "legend": legend,
        "xaxis": x_axis,
        "yaxis": y_axis,
    }
    table = _build_sample_table(findings, {"Component 1": scores[:, 0], "Component 2": scores[:, 1]})
    return Figure(traces, layout, {"type": "scatter"}, table=table)


def _build_heat_map(findings: Findings) -> Figure:
    state, data = findings.state, findings.measurements
    tested_populations, tested_markers = set(state["population"]), set(state["marker"])
    populations = [name for name in data.populations if name in tested_populations]
    markers = [name for name in data.markers if name in tested_markers]
    variants = {}
    for contrast, rows in state.groupby("contrast", sort=False):
        differences, p_values = (
            rows.pivot(index="population", columns="marker", values=name)
            .reindex(index=populations, columns=markers)
            .to_numpy()
            for name in ("difference", "adjusted_p_value")
        )
        limit = float(np.nanmax(np.abs(differences))) or 1
        values = round_values(differences, max(2, 2 - int(np.floor(np.log10(limit)))))
        marks = np.where(p_values < findings.fdr, "•", "").tolist()
        variants[contrast] = Variant({"z": values, "text": marks, "zmin": -limit, "zmax": limit})
    trace = {
        "type": "heatmap",
        "colorscale": _DIVERGING_COLOURS,
        "colorbar": COLOUR_BAR | {"title": {"text": "arcsinh units", "side": "right"}, "len": 140},
        "texttemplate": "%{text}",
        "textfont": {"size": 14},
        "hovertemplate": "%{x} in %{y}: %{z}<extra></extra>",
        "hoverongaps": False,
        "xgap": 1,
        "ygap": 1,
    }

    def build_axis(names: list[str]) -> Json:
        labels = [shorten_label(name, 48) for name in names]
        return {
            "tickvals": list(range(len(names))),
            "ticktext": labels,
            "showgrid": False,
            "fixedrange": True,
        }

    layout = {
        "height": max(260, 130 + 22 * len(populations)),
        "xaxis": build_axis(markers) | {"side": "top", "tickangle": -60},
        "yaxis": build_axis(list(map(findings.describe_population, populations))) | {"autorange": "reversed"},
    }
    return Figure([trace], layout, variants=variants)
