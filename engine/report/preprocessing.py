"""The page of `preprocess`: bead signal, event rate, barcodes and spillover."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgcytof.report.figure import COLOUR_BAR, Figure, Json, escape_label, round_values, shorten_label
from dgcytof.report.pages import render_standalone_page, write_page
from dgcytof.report.palette import BLUE, STATUS_COLOURS, TEXT_COLOUR, get_population_colour
from dgcytof.stages.preprocess.drift import BeadSignal, Normalisation
from dgcytof.stages.preprocess.event_rate import RateAnomaly, compute_typical_count
from dgcytof.stages.preprocess.spillover import Spillover

_MAX_POINTS = 2000
_MAX_POINTS_PER_FILE = 150
_MAX_NAMED_FILES = 20
_MAX_LISTED_ANOMALIES = 500
_BEAD_NAMES = {"eq4": "EQ Four", "eq6": "EQ Six"}
_COLOUR_SCALE = [[0, "white"], [1, BLUE]]


class Acquisition(NamedTuple):
    """One input. `row` is its row of files.csv, and `rates` its events in equal bins of `time_span`."""

    row: Json
    time_span: tuple[float, ...] | None
    signal: BeadSignal | None
    normalisation: Normalisation
    rates: np.ndarray | None
    anomalies: list[RateAnomaly]


class PoolSummary(NamedTuple):
    """`rows` are those of barcodes.csv. `separations` counts events by barcode, in equal bins from 0 to 1."""

    rows: list[Json]
    separations: np.ndarray


def write_preprocessing_page(
    directory: Path,
    acquisitions: Sequence[Acquisition],
    bead_set: str,
    bead_masses: Sequence[int],
    pool: PoolSummary | None,
    spillover: Spillover | None,
    warnings: Sequence[str],
) -> Path:
    figures: dict[str, Figure] = {}
    if bead_masses:
        figures |= _build_bead_figures(acquisitions, bead_masses)
    if any(item.rates is not None for item in acquisitions):
        figures["event_rate"] = _build_rate_figure(acquisitions)
    if pool:
        figures |= {"separation": _build_separation_figure(pool), "yields": _build_yield_figure(pool)}
    if spillover:
        figures["spillover"] = _build_spillover_figure(spillover)
    rows = [item.row for item in acquisitions]
    anomalies = [row for item in acquisitions for row in _describe_anomalies(item)]
    page = render_standalone_page(
        "preprocessing.html",
        {"figures": figures},
        figures=figures,
        files=rows,
        totals={
            name: sum(row[name] for row in rows) for name, value in rows[0].items() if isinstance(value, int)
        },
        bead_name=_BEAD_NAMES.get(bead_set, bead_set),
        bead_masses=bead_masses,
        barcodes=pool.rows if pool else [],
        anomalies=anomalies[:_MAX_LISTED_ANOMALIES],
        anomaly_count=len(anomalies),
        warnings=warnings,
    )
    return write_page(directory, page)


def _describe_anomalies(item: Acquisition) -> list[Json]:
    if item.rates is None or item.time_span is None:
        return []
    edges = np.linspace(item.time_span[0], item.time_span[1], len(item.rates) + 1).tolist()
    return [
        anomaly._asdict()
        | {"file": item.row["file_name"], "start": edges[anomaly.start], "stop": edges[anomaly.stop]}
        for anomaly in item.anomalies
    ]


def _build_time_axis(acquisitions: Sequence[Acquisition]) -> Json:
    """File number `n`, from 1, spans `n - 1` to `n`."""
    count = len(acquisitions)
    axis: Json = {"title": {"text": "Acquisition time, file by file"}, "range": [0, count]}
    if count <= _MAX_NAMED_FILES:
        names = [shorten_label(item.row["file_name"], 24) for item in acquisitions]
        minor = {"tick0": 0, "dtick": 1, "showgrid": True, "gridcolor": STATUS_COLOURS["ungated"]}
        axis |= {
            "tickvals": (np.arange(count) + 0.5).tolist(),
            "ticktext": names,
            "showgrid": False,
            "minor": minor,
        }
    return axis


def _count_points(acquisitions: Sequence[Acquisition]) -> int:
    return min(_MAX_POINTS_PER_FILE, max(2, _MAX_POINTS // len(acquisitions)))


def _build_bead_figures(acquisitions: Sequence[Acquisition], masses: Sequence[int]) -> dict[str, Figure]:
    """A row of NaN after each file breaks the lines there."""
    grid, times, before, after, names = np.linspace(0, 1, _count_points(acquisitions)), [], [], [], []
    for index, item in enumerate(acquisitions):
        if (signal := item.signal) is None:
            continue
        span = (0, item.row["events"]) if signal.uses_rows or not item.time_span else item.time_span
        knots = signal.positions.searchsorted(span[0] + grid * (span[1] - span[0])).clip(
            0, len(signal.positions) - 1
        )
        gap = np.full(len(masses), np.nan)
        times += [*(index + grid), index + 1]
        before += [*signal.medians[knots], gap]
        after += [*(signal.medians[knots] * item.normalisation.factors[knots, None]), gap]
        names += [escape_label(item.row["file_name"])] * (len(grid) + 1)
    limits = np.log10([np.nanmin([before, after]) / 1.1, np.nanmax([before, after]) * 1.1]).tolist()
    layout = {
        "height": 360,
        "xaxis": _build_time_axis(acquisitions),
        "yaxis": {"title": {"text": "Bead counts"}, "type": "log", "range": limits},
    }
    shared = {
        "type": "scatter",
        "mode": "lines",
        "x": round_values(times, 4),
        "hovertext": names,
        "hovertemplate": "%{hovertext}<br>%{y:,.1f} counts",
    }
    return {
        name: Figure(
            [
                {
                    "name": f"mass {mass}",
                    "y": round_values(column, 1),
                    "line": {"color": get_population_colour(index)},
                }
                for index, (mass, column) in enumerate(zip(masses, np.transpose(values), strict=True))
            ],
            layout,
            shared,
        )
        for name, values in (("beads_before", before), ("beads_after", after))
    }


def _build_rate_figure(acquisitions: Sequence[Acquisition]) -> Figure:
    line: Json = {"name": "rate", "mode": "lines", "line": {"color": BLUE, "width": 1}}
    markers: Json = {"name": "clog or jump", "mode": "markers", "marker": {"color": STATUS_COLOURS["novel"]}}
    points: dict[str, list[tuple[float, float, str]]] = {line["name"]: [], markers["name"]: []}
    max_count = 2 * _count_points(acquisitions)
    for index, item in enumerate(acquisitions):
        if item.rates is None:
            continue
        rates, name = item.rates / compute_typical_count(item.rates), escape_label(item.row["file_name"])
        starts = np.arange(0, len(rates), -(-len(rates) // max_count))
        widths = np.diff(starts, append=len(rates))
        centres, means = index + (starts + widths / 2) / len(rates), np.add.reduceat(rates, starts) / widths
        points[line["name"]] += [
            *zip(centres, means, [name] * len(starts), strict=True),
            (index + 1, np.nan, name),
        ]
        points[markers["name"]] += [
            (index + (anomaly.start + anomaly.stop) / 2 / len(rates), anomaly.relative_rate, name)
            for anomaly in item.anomalies
        ]
    traces = [
        trace | {"x": round_values(columns[0], 4), "y": round_values(columns[1]), "hovertext": columns[2]}
        for trace in (line, markers)
        if (columns := list(zip(*points[trace["name"]], strict=True)))
    ]
    y_axis = {"title": {"text": "Rate / the file's median"}, "rangemode": "tozero"}
    layout = {"height": 320, "xaxis": _build_time_axis(acquisitions), "yaxis": y_axis}
    return Figure(
        traces, layout, {"type": "scatter", "hovertemplate": "%{hovertext}<br>%{y:.2f}<extra></extra>"}
    )


def _build_barcode_layout(pool: PoolSummary, x_axis: Json) -> Json:
    labels = [shorten_label(row["sample_id"], 24) for row in pool.rows]
    names = [escape_label(row["sample_id"]) for row in pool.rows]
    y_axis = {"type": "category", "autorange": "reversed", "tickvals": names, "ticktext": labels}
    return {
        "height": 130 + 18 * len(names),
        "xaxis": x_axis,
        "yaxis": y_axis | {"title": {"text": "Sample"}},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "showlegend": True,
    }


def _build_separation_figure(pool: PoolSummary) -> Figure:
    counts, names = pool.separations, [escape_label(row["sample_id"]) for row in pool.rows]
    histogram = {
        "type": "heatmap",
        "name": "events (%)",
        "x": round_values((np.arange(counts.shape[1]) + 0.5) / counts.shape[1]),
        "y": names,
        "z": round_values(100 * counts / counts.sum(axis=1, keepdims=True).clip(1), 1),
        "zmin": 0,
        "zmax": 8,
        "colorscale": _COLOUR_SCALE,
        "colorbar": COLOUR_BAR | {"ticksuffix": "%"},
        "hovertemplate": "%{y}: %{z:.1f}% of events near %{x:.2f}<extra></extra>",
    }
    cutoffs = {
        "type": "scatter",
        "name": "cut-off",
        "mode": "markers",
        "x": [row["cutoff"] for row in pool.rows],
        "y": names,
        "marker": {"symbol": "line-ns-open", "size": 12, "color": TEXT_COLOUR, "line": {"width": 2}},
        "hovertemplate": "%{y}: cut-off %{x:.2f}<extra></extra>",
    }
    return Figure(
        [histogram, cutoffs], _build_barcode_layout(pool, {"title": {"text": "Separation"}, "range": [0, 1]})
    )


def _build_yield_figure(pool: PoolSummary) -> Figure:
    kept, preliminary = (np.array([row[name] for row in pool.rows]) for name in ("kept", "preliminary"))
    traces = [
        {"name": "kept", "x": kept.tolist(), "marker": {"color": BLUE}},
        {
            "name": "removed",
            "x": (preliminary - kept).tolist(),
            "marker": {"color": STATUS_COLOURS["ungated"]},
        },
    ]
    shared = {
        "type": "bar",
        "orientation": "h",
        "y": [escape_label(row["sample_id"]) for row in pool.rows],
        "hovertemplate": "%{y}: %{x:,}",
    }
    return Figure(
        traces, _build_barcode_layout(pool, {"title": {"text": "Events"}}) | {"barmode": "stack"}, shared
    )


def _build_spillover_figure(spillover: Spillover) -> Figure:
    percentages = 100 * spillover.fractions
    is_diagonal = np.equal.outer(*([metal.mass for metal in metals] for metals in spillover[:2]))
    trace = {
        "type": "heatmap",
        "name": "spillover (%)",
        "x": [escape_label(metal.name) for metal in spillover.receivers],
        "y": [escape_label(metal.name) for metal in spillover.emitters],
        "z": round_values(np.where(is_diagonal, np.nan, percentages)),
        "zmin": 0,
        "colorscale": _COLOUR_SCALE,
        "colorbar": COLOUR_BAR | {"ticksuffix": "%"},
        "hoverongaps": False,
        "hovertemplate": "%{y} into %{x}: %{z:.2f}%<extra></extra>",
    }
    layout = {
        "height": 170 + 15 * len(spillover.emitters),
        "plot_bgcolor": STATUS_COLOURS["ungated"],
        "xaxis": {
            "title": {"text": "Receiving channel"},
            "type": "category",
            "side": "top",
            "showgrid": False,
        },
        "yaxis": {
            "title": {"text": "Emitting metal"},
            "type": "category",
            "autorange": "reversed",
            "showgrid": False,
        },
    }
    return Figure([trace], layout)
