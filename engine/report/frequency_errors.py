"""An evaluation's gated against predicted frequencies."""

from __future__ import annotations

import numpy as np

from dgcytof.report.figure import Figure, Json, round_values, shorten_label
from dgcytof.report.pages import strip_directories
from dgcytof.report.palette import MUTED_COLOUR, get_population_colour


def build_frequency_error_figure(metrics: Json) -> Figure:
    """Plot a point per sample and population on logarithmic axes, with a count of 0 at the lower edge."""
    samples = metrics["final"]["samples"]
    cell_counts = np.array([sample["cells"] for sample in samples])
    floor = 50 / cell_counts.max()  # Half a cell of the largest sample, as a percentage.
    identity = {
        "x": [floor, 100],
        "y": [floor, 100],
        "mode": "lines",
        "line": {"color": MUTED_COLOUR, "width": 1},
    }
    traces: list[Json] = [identity | {"showlegend": False, "hoverinfo": "skip"}]
    for index, row in enumerate(metrics["frequencies"]["populations"]):
        counts = np.array([row["gated"], row["predicted"]])
        shown = np.flatnonzero(counts.any(axis=0))
        x, y = round_values(np.maximum(100 * counts / cell_counts, floor)[:, shown], 7)
        traces.append(
            {
                "name": shorten_label(row["population"]),
                "x": x,
                "y": y,
                "mode": "markers",
                "marker": {"color": get_population_colour(index), "size": 7, "opacity": 0.8},
                "hovertext": [
                    shorten_label(strip_directories(samples[sample]["sample"]), 60) for sample in shown
                ],
                "customdata": counts.T[shown].tolist(),
                "hovertemplate": "<b>%{fullData.name}</b><br>%{hovertext}<br>%{customdata[0]:,} cells gated, "
                "%{customdata[1]:,} predicted<extra></extra>",
            }
        )
    axis = {"type": "log", "dtick": 1, "ticksuffix": "%", "exponentformat": "none", "showline": True}
    layout = {
        "height": max(520, 19 * min(len(traces), 45) + 130),
        "showlegend": True,
        "xaxis": axis | {"title": {"text": "Gated share of the sample"}},
        "yaxis": axis | {"title": {"text": "Predicted share of the sample"}},
    }
    columns = {
        "Population": "name",
        "Sample": "hovertext",
        "Gated": "customdata.0",
        "Predicted": "customdata.1",
    }
    return Figure(traces, layout, {"type": "scatter"}, table_columns=columns)
