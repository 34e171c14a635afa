"""One panel for each table that has been measured."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common.tables import Row

_RATE = "Million cells/s"
_COLUMN_COUNT = 3


def _draw_bars(name_key: str, value_key: str, axes: Axes, rows: Sequence[Row]) -> None:
    names = [textwrap.fill(str(row[name_key]), 30) for row in rows]
    axes.bar_label(axes.barh(names, [row[value_key] for row in rows], color="#0072b2"), fmt=" %.3g")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel(value_key)


def _draw_lines(keys: Sequence[str], y_scale: str, axes: Axes, rows: Sequence[Row]) -> None:
    """Draw a line for each of `keys`, and for each value of `device=`."""
    for device in dict.fromkeys(row.get("device=") for row in rows):
        for key in keys:
            points = [(row["Cells"], row[key]) for row in rows if key in row and row.get("device=") == device]
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=device or key)
    axes.set(xscale="log", yscale=y_scale, xlabel="Cells", ylabel=keys[0].rpartition(", ")[2])
    if y_scale == "linear":
        axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.legend()


def _draw_stages(axes: Axes, rows: Sequence[Row]) -> None:
    key = f"Seconds for {rows[-1]['Cells']:,} cells"
    stages = [{"Stage": name, key: value} for name, value in rows[-1]["stages"].items() if name != "total"]
    _draw_bars("Stage", key, axes, stages)


_PANELS = [
    (
        "ratios",
        "Time of the first over the second",
        partial(_draw_bars, "Time of the first over the second", "Ratio"),
    ),
    ("cells", "Default job: time", partial(_draw_lines, ["Seconds"], "log")),
    ("cells", "Default job: memory", partial(_draw_lines, ["Peak GB"], "linear")),
    ("cells", "Default job: stages", _draw_stages),
    ("devices", "Default job on each device", partial(_draw_lines, ["Seconds"], "log")),
    ("markers", "Markers, labels only", partial(_draw_bars, "Markers", _RATE)),
    ("workers", "Workers, labels only", partial(_draw_bars, "Workers", _RATE)),
    ("calibration", "Calibration", partial(_draw_lines, ["Linear, ms", "Pairwise, ms"], "log")),
]


def save_plot(tables: Mapping[str, Sequence[Row]], path: Path) -> None:
    panels = [panel for panel in _PANELS if tables.get(panel[0])]
    if not panels:
        return
    column_count, row_count = min(_COLUMN_COUNT, len(panels)), -(-len(panels) // _COLUMN_COUNT)
    figure = Figure(figsize=(6 * column_count, 4 * row_count), layout="constrained")
    for position, (name, title, draw) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, position, title=title)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, tables[name])
    figure.savefig(path, dpi=110)
