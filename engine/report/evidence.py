"""A cluster's figure: two-marker plots against its nearest population, and its frequency by sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from dgcytof.report.cohort import Cohort
from dgcytof.report.figure import Figure, Json, Table, escape_label, round_values, shorten_label
from dgcytof.report.palette import MUTED_COLOUR
from dgcytof.report.summary import Cluster

PLOT_CELLS = 400
_MIN_COMPARISON_CELLS = 50
_MAX_LISTED_SAMPLES = 16
_PLOT_DOMAINS = ([0, 0.18], [0.23, 0.41], [0.46, 0.64])
_SAMPLE_DOMAIN = [0.81, 1]


def build_cluster_figure(cohort: Cohort, cluster: Cluster, seed: int, cells: int = PLOT_CELLS) -> Figure:
    cluster_values = cohort.values[cohort.sample_rows(cluster.group, cells, seed)]
    nearest = cohort.groups[cluster.nearest]
    nearest_values = cohort.values[cohort.sample_rows(cluster.nearest, cells, seed)]
    nearest_name = shorten_label(nearest.name, 60)
    if len(nearest_values) < _MIN_COMPARISON_CELLS:
        reference = cohort.model.reference
        nearest_values = reference.values[reference.label == cluster.nearest][:cells]
        nearest_name += " (synthetic reference cells)"

    layout: Json = {
        "height": 300,
        "margin": {"t": 30, "r": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "font": {"size": 12}},
    }
    # Only novel clusters have colours that no population resembles.
    outline = {"color": nearest.colour if cluster.kind == "novel" else MUTED_COLOUR, "symbol": "circle-open"}
    series = [
        (nearest_name, nearest_values, outline | {"size": 4.5, "opacity": 0.8}),
        (escape_label(cluster.name), cluster_values, {"color": cluster.colour, "size": 4, "opacity": 0.75}),
    ]
    traces = []
    pairs = _select_marker_pairs(cluster.markers, cluster_values, nearest_values)
    for index, (pair, domain) in enumerate(zip(pairs, _PLOT_DOMAINS, strict=False)):
        axis = str(index + 1) if index else ""
        x_title, y_title = (escape_label(cohort.markers[marker]) for marker in pair)
        line = {"showline": True, "showgrid": False, "ticks": "outside", "ticklen": 3}
        layout[f"xaxis{axis}"] = line | {"domain": domain, "anchor": f"y{axis}", "title": {"text": x_title}}
        layout[f"yaxis{axis}"] = line | {"anchor": f"x{axis}", "title": {"text": y_title}}
        traces += [
            {
                "type": "scatter",
                "mode": "markers",
                "name": name,
                "legendgroup": name,
                "showlegend": not index,
                "x": round_values(values[:, pair[0]]),
                "y": round_values(values[:, pair[1]]),
                "xaxis": f"x{axis}",
                "yaxis": f"y{axis}",
                "marker": marker,
            }
            for name, values, marker in series
        ]
    samples = _select_samples(cohort, cluster)
    bars, axes = _build_sample_bars(cohort, cluster, samples)
    markers = list(dict.fromkeys(marker for pair in pairs for marker in pair))
    medians = np.transpose(
        [np.median(values[:, markers], axis=0) for values in (cluster_values, nearest_values)]
    )
    rows = [
        [f"Median {cohort.markers[marker]} of the drawn cells", *pair]
        for marker, pair in zip(markers, round_values(medians), strict=True)
    ]
    table = Table(["", cluster.name, nearest.name], rows + _tabulate_samples(cohort, cluster, samples))
    return Figure([*traces, bars], layout | axes, table=table)


def _select_marker_pairs(
    described_markers: list[int], cluster_values: np.ndarray, nearest_values: np.ndarray
) -> list[tuple[int, int]]:
    """Select up to three marker pairs: `described_markers` first, then by standardized median difference."""
    separation = abs(np.median(cluster_values, axis=0) - np.median(nearest_values, axis=0)) / (
        cluster_values.std(axis=0) + nearest_values.std(axis=0) + 0.1
    )
    ranked = list(dict.fromkeys([*described_markers, *np.argsort(-separation).tolist()]))
    return [
        (ranked[first], ranked[second]) for first, second in ((0, 1), (0, 2), (1, 3)) if second < len(ranked)
    ]


def _select_samples(cohort: Cohort, cluster: Cluster) -> np.ndarray:
    """Return the samples with most of the cluster's cells, in descending order of its frequency."""
    counts, cells = cohort.counts[:, cluster.group], cohort.count_comparable_cells(cluster.group)
    labelled = np.flatnonzero(cells)
    top = labelled[np.argsort(-counts[labelled], kind="stable")][:_MAX_LISTED_SAMPLES]
    return top[np.argsort(-counts[top] / cells[top], kind="stable")]


def _tabulate_samples(cohort: Cohort, cluster: Cluster, samples: np.ndarray) -> list[list[Any]]:
    cells = np.ix_(samples, np.array([cluster.group, cluster.nearest]))
    counts = np.where(cohort.is_missing[cells], np.nan, cohort.counts[cells])
    measures = {"Cells in {}": counts, "Share of {} (%)": 100 * counts / cohort.labelled[samples, None]}
    return [
        [label.format(cohort.samples[sample]), *pair]
        for label, values in measures.items()
        for sample, pair in zip(samples, round_values(values, 4), strict=True)
    ]


def _build_sample_bars(cohort: Cohort, cluster: Cluster, top: np.ndarray) -> tuple[Json, Json]:
    """Return the bar trace and axes of the cluster's frequency in the samples `top`."""
    counts, cells = cohort.counts[:, cluster.group], cohort.count_comparable_cells(cluster.group)
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": round_values(100 * counts[top] / cells[top], 4),
        "hovertext": [
            f"{escape_label(cohort.samples[sample])}: {counts[sample]:,} of {cells[sample]:,} cells"
            for sample in top
        ],
        "hoverinfo": "text",
        "marker": {"color": cluster.colour},
        "showlegend": False,
        "xaxis": "x4",
        "yaxis": "y4",
    }
    title = "Share of the sample" + f" (top {len(top)} of {cluster.base_samples:,})" * (
        len(top) < cluster.base_samples
    )
    axes = {
        "xaxis4": {
            "domain": _SAMPLE_DOMAIN,
            "anchor": "y4",
            "ticksuffix": "%",
            "nticks": 5,
            "title": {"text": title},
        },
        "yaxis4": {
            "anchor": "x4",
            "range": [max(len(top), 6) - 0.5, -0.5],
            "tickvals": list(range(len(top))),
            "ticktext": [shorten_label(cohort.samples[sample], 30) + " " for sample in top],
            "tickfont": {"size": 10},
            "showgrid": False,
        },
    }
    return bars, axes
