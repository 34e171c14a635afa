"""A figure as plain Plotly data, which the page, a notebook and a saved image all draw."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dgcytof.core.errors import OutputError, SettingsError
from dgcytof.io.output_directory import open_output_directory
from dgcytof.io.safe_text import make_file_stems
from dgcytof.report.palette import GRID_COLOUR, MUTED_COLOUR, TEXT_COLOUR

if TYPE_CHECKING:
    import plotly.graph_objects as go

Json: TypeAlias = dict[str, Any]

_AXIS = {
    "automargin": True,
    "gridcolor": GRID_COLOUR,
    "linecolor": MUTED_COLOUR,
    "zeroline": False,
    "title": {"standoff": 6},
}
STYLE: Json = {
    "layout": {
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 12, "color": TEXT_COLOUR},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 20, "r": 20, "t": 20, "b": 20},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "font": {"color": TEXT_COLOUR}, "namelength": -1, "align": "left"},
        "legend": {"itemsizing": "constant", "font": {"size": 11}, "tracegroupgap": 0},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}
COLOUR_BAR: Json = {
    "thickness": 12,
    "lenmode": "pixels",
    "len": 200,
    "outlinewidth": 0,
    "y": 1,
    "yanchor": "top",
}
FORMATS = ("svg", "png", "pdf")
_SAVED_WIDTH = 1100


@dataclass(frozen=True)
class Variant:
    """One option of a figure's selector: overrides for every trace, and for the layout."""

    traces: Json = field(default_factory=dict)
    layout: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """A figure's values, as numbers, None or text that is not escaped."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Figure:
    """Traces and a layout. `shared` holds, once, the attributes that all traces have.

    The page fits a figure to its own width, so a `width` in `layout` applies only to saved images.
    It lists a figure's values: its `table` if it has one, or else a row for each point of its traces.
    `table_columns` maps that list's headers to trace attributes, such as `y` or `customdata.0`.
    """

    data: list[Json]
    layout: Json
    shared: Json = field(default_factory=dict)
    variants: dict[str, Variant] = field(default_factory=dict)
    table: Table | None = None
    table_columns: dict[str, str] | None = None

    def to_plotly(self, variant: str | None = None) -> go.Figure:
        """Build the figure in the named `variant`, by default the first."""
        import plotly.graph_objects as go

        overrides = self.variants[variant] if variant else next(iter(self.variants.values()), Variant())
        traces = [trace | self.shared | overrides.traces for trace in self.data]
        return go.Figure(traces, self.layout | {"template": STYLE}).update_layout(overrides.layout)


def escape_label(text: str) -> str:
    """Escape `text` for Plotly, which interprets tags, entities and TeX in any label."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def shorten_label(text: str, length: int = 36) -> str:
    """Escape `text`, eliding its middle beyond `length`: long names often differ only at one end."""
    half = length // 2
    return escape_label(text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}")


def round_values(values: Any, digits: int = 2) -> list[Any]:
    """Return nested lists of rounded numbers, with None for a non-finite one."""
    rounded = np.asarray(values, dtype=np.float64).round(digits)
    return np.where(np.isfinite(rounded), rounded.astype(object), np.array(None)).tolist()


def compute_panel_domains(
    count: int, columns: int, gap: tuple[float, float]
) -> list[tuple[str, list[float], list[float]]]:
    """Return the axis suffix, x domain and y domain of each panel in a row-major grid."""
    rows = math.ceil(count / columns)
    width, height = (1 + gap[0]) / columns, (1 + gap[1]) / rows
    domains = []
    for index in range(count):
        left, top = index % columns * width, 1 - index // columns * height
        x_domain, y_domain = [left, left + width - gap[0]], [top - height + gap[1], top]
        domains.append(
            (
                str(index + 1) if index else "",
                round_values(np.abs(x_domain), 4),
                round_values(np.abs(y_domain), 4),
            )
        )
    return domains


def save_figures(figures: Mapping[str, go.Figure], directory: str | Path, format: str = "svg") -> list[Path]:
    """Write each figure as `directory/<name>.<format>`. Kaleido renders them in Chrome or Chromium."""
    import asyncio

    import kaleido
    from kaleido.errors import ChromeNotFoundError

    if format not in FORMATS:
        raise SettingsError(f"Figures cannot be saved as {format!r}. Choose one of: {', '.join(FORMATS)}.")
    paths = [Path(directory) / f"{stem}.{format}" for stem in make_file_stems(figures)]
    options: Any = {"format": format, "scale": 3 if format == "png" else 1}

    async def render_images() -> list[bytes]:
        # By default, Kaleido fetches MathJax from the network.
        async with kaleido.Kaleido(mathjax=False) as browser:
            return [
                await browser.calc_fig(figure, opts=options | {"width": figure.layout.width or _SAVED_WIDTH})
                for figure in figures.values()
            ]

    try:
        # A notebook's own thread is running an event loop already.
        with ThreadPoolExecutor(1) as thread:
            images = thread.submit(asyncio.run, render_images()).result()
    except ChromeNotFoundError as error:
        raise OutputError(
            f"{directory}: saving figures from Python needs Chrome or Chromium, and neither was found. "
            "Install one, or use the SVG and PNG buttons in report.html."
        ) from error
    with open_output_directory(Path(directory), "save_figures", overwrite=True) as output:
        for path, image in zip(paths, images, strict=True):
            (output.staging_directory / path.name).write_bytes(image)
        output.commit(keep_existing=True)
    return paths
