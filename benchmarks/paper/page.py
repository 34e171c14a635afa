"""Markdown tables and figures for the page of results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.paper.study import Study
from dgcytof.core.cells import NONE
from dgcytof.report.palette import STATUS_COLOURS, get_population_colour


def format_comparison(measured: float | None, published: float | None, digits: int = 3) -> str:
    """Our figure, then the paper's in brackets."""
    text = "-" if measured is None else f"{measured:.{digits}f}"
    return text if published is None else f"{text} ({published:.{digits}f})"


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def draw_cells(axes: Axes, points: Any, codes: Any, title: str) -> None:
    """Cells coloured by their code, over those that have none."""
    points, codes = np.asarray(points), np.asarray(codes)
    order = np.argsort(codes != NONE, kind="stable")
    colours = [
        STATUS_COLOURS["ungated"] if code == NONE else get_population_colour(code) for code in codes[order]
    ]
    axes.scatter(*points[order].T, c=colours, s=max(1.5, 8000 / len(codes) ** 0.95), linewidths=0)
    axes.set(title=title, xticks=[], yticks=[])


def draw_legend(figure: Figure, names: Sequence[str]) -> None:
    handles = [
        figure.axes[0].scatter([], [], color=get_population_colour(code)) for code in range(len(names))
    ]
    figure.legend(handles, names, loc="outside right center", frameon=False, fontsize=7)


def save_figure(figure: Figure, study: Study, name: str) -> str:
    """Write the figure, and return the Markdown that shows it."""
    file = f"{name}-{study.name}.png"
    figure.savefig(study.out / file, dpi=110)
    return f"![{name} of {study.name}]({file})"
