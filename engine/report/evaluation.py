"""The report on an evaluation: its page, its figures and its notebook summary."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.report.figure import COLOUR_BAR, Figure, Json, Variant, escape_label, round_values, shorten_label
from dgcytof.report.frequency_errors import build_frequency_error_figure
from dgcytof.report.pages import render_standalone_page, render_template, write_page
from dgcytof.report.palette import BLUE, STATUS_COLOURS, get_population_colour

if TYPE_CHECKING:
    import plotly.graph_objects as go

_MAX_CONFUSED_GATES = 2
_SCORES = {
    "weighted_f1": "Weighted F1",
    "macro_f1": "Macro F1",
    "ari": "ARI",
    "fmi": "FMI",
    "v_measure": "V-measure",
}


def write_evaluation_page(directory: Path) -> Path:
    """Write report.html from the directory's metrics.json and curves.json."""
    figures = _build_figures(directory)
    return write_page(
        directory,
        render_standalone_page(
            "evaluation.html", {"figures": figures}, figures=figures, **_build_context(directory)
        ),
    )


def build_evaluation_figures(directory: Path) -> dict[str, go.Figure]:
    return {name: figure.to_plotly() for name, figure in _build_figures(directory).items()}


def render_evaluation_summary(directory: Path) -> str:
    """Render the top of the page, as HTML for a notebook."""
    return render_template("notebook.html", part="scores.html", **_build_context(directory))


def _read_json(directory: Path, name: str) -> Json:
    return json.loads((directory / name).read_bytes())


def _get_colours(metrics: Json) -> dict[str, str]:
    colours = {
        name: get_population_colour(index) for index, name in enumerate(metrics["confusion"]["labels"])
    }
    return colours | {"ungated": STATUS_COLOURS["ungated"]}


def _build_context(directory: Path) -> Json:
    metrics = _read_json(directory, "metrics.json")
    scores = {title: metrics[key] for key, title in _SCORES.items()}
    return {
        "metrics": metrics,
        "scores": scores,
        "colours": _get_colours(metrics),
        "populations": _rank_populations(metrics),
    }


def _rank_populations(metrics: Json) -> list[Json]:
    """Return the populations' scores, the lowest F1 first, each with the gates that it is `confused_with`.

    Those are pairs of a name and a cell count. Errors in both directions count, since both lower the F1.
    """
    names, counts = metrics["confusion"]["labels"], np.array(metrics["confusion"]["counts"])
    errors = (counts + counts.T) * ~np.eye(len(names), dtype=bool)
    rows = []
    for row in sorted(metrics["populations"], key=lambda row: (row["f1"] is None, row["f1"])):
        cells = errors[names.index(row["population"])]
        largest = np.argsort(-cells, kind="stable")[:_MAX_CONFUSED_GATES]
        rows.append(
            row | {"confused_with": [(names[index], int(cells[index])) for index in largest if cells[index]]}
        )
    return rows


def _build_figures(directory: Path) -> dict[str, Figure]:
    metrics = _read_json(directory, "metrics.json")
    # Evaluations before release 0.3.0 have no frequencies.
    figures = {"frequencies": build_frequency_error_figure(metrics)} if "frequencies" in metrics else {}
    return figures | {
        "confusion": _build_confusion_figure(metrics),
        "roc": _build_roc_figure(metrics, _read_json(directory, "curves.json")),
    }


def _build_confusion_figure(metrics: Json) -> Figure:
    """Rows and columns are in the order of the table of populations."""
    confusion = metrics["confusion"]
    names = list(
        dict.fromkeys([*(row["population"] for row in _rank_populations(metrics)), *confusion["labels"]])
    )
    order = [confusion["labels"].index(name) for name in names]
    counts = np.array(confusion["counts"])[np.ix_(order, order)]
    shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    labels = [escape_label(name) for name in names]
    heatmap = {
        "type": "heatmap",
        "x": labels,
        "y": labels,
        "z": round_values(np.where(counts > 0, shares, np.nan)),
        "customdata": counts.tolist(),
        "zmin": 0,
        "zmax": 100,
        # Steep at first, so that a few percent of errors shows.
        "colorscale": [[0, "#f1f6fa"], [0.05, "#c4e0f2"], [0.3, "#56b4e9"], [1, BLUE]],
        "colorbar": COLOUR_BAR | {"title": {"text": "Share of the gate", "side": "right"}, "ticksuffix": "%"},
        "texttemplate": "%{text}",
        "textfont": {"size": 11 if len(names) <= 24 else 8},
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "hovertemplate": "Gated as %{y}<br>Labelled %{x}<br>%{customdata:,} cells (%{z:.2~f}%)"
        "<extra></extra>",
    }
    axis = {
        "type": "category",
        "tickvals": labels,
        "ticktext": [shorten_label(name) for name in names],
        "showgrid": False,
    }
    axis |= {"showline": True, "mirror": True, "ticks": "outside", "ticklen": 3}
    layout = {
        "height": min(max(26 * len(names), 280), 20 * len(names) + 200) + 200,
        "xaxis": axis | {"title": {"text": "Labelled by the model"}, "side": "top", "tickangle": -45},
        "yaxis": axis | {"title": {"text": "Gated as"}, "autorange": "reversed"},
    }
    rounded = np.vectorize(lambda share: "<1" if share < 1 else ">99" if 99 < share < 100 else f"{share:.0f}")
    texts = {"cells": counts.astype(str), "percent of the gate": rounded(shares)}
    variants = {
        name: Variant(
            {"text": [[escape_label(text) for text in row] for row in np.where(counts > 0, table, "")]}
        )
        for name, table in texts.items()
    }
    columns = {"Gated as": "y", "Labelled": "x", "Cells": "customdata", "Share of the gate (%)": "z"}
    return Figure([heatmap], layout, variants=variants, table_columns=columns)


def _build_roc_figure(metrics: Json, curves: Json) -> Figure:
    colours = _get_colours(metrics)
    traces = [
        {
            "name": f"{shorten_label(row['population'])} ({row['roc_auc']:.4f})",
            "x": round_values(curves[row["population"]]["fpr"], 6),
            "y": round_values(curves[row["population"]]["tpr"], 4),
            "line": {"color": colours[row["population"]], "width": 2},
        }
        for row in _rank_populations(metrics)
        if row["population"] in curves and row["roc_auc"] is not None
    ]
    line = {"showline": True, "ticks": "outside"}
    layout = {
        "height": max(520, 19 * min(len(traces), 45) + 130),
        "showlegend": True,
        "legend": {"title": {"text": "Population (area)"}},
        "xaxis": line | {"title": {"text": "False positive rate"}},
        "yaxis": line | {"title": {"text": "True positive rate"}},
    }
    ranges = {"whole curves": (1, 0), "the top left corner": (0.02, 0.9)}
    variants = {
        name: Variant(
            layout={"xaxis": {"range": [-right / 100, right]}, "yaxis": {"range": [low, 1 + (1 - low) / 100]}}
        )
        for name, (right, low) in ranges.items()
    }
    return Figure(traces, layout, {"type": "scatter", "mode": "lines"}, variants)
