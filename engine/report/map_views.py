"""The cell map's three views, from UMAP coordinates that run from -1 to 1."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dgcytof.report.cohort import Group
from dgcytof.report.figure import Figure, Json, round_values, shorten_label
from dgcytof.report.palette import GRID_COLOUR, MUTED_COLOUR, TEXT_COLOUR

_HEIGHT = 700
_EYE = (1.3, 1.0, 0.5)
_BOX_SIZE = 1.35
_LABEL_PRIORITY = ("population", "novel", "subset", "dense", "rest")
_NEIGHBOURHOOD_CELLS = 9
_LABEL_HEIGHT = 17
_LABEL_OFFSETS = np.outer(np.arange(1, 8), [-_LABEL_HEIGHT, _LABEL_HEIGHT]).ravel()
_LABEL_STYLE: Json = {
    "font": {"size": 11, "color": TEXT_COLOUR},
    "bgcolor": "rgba(255,255,255,0.85)",
    "borderpad": 0,
    "arrowhead": 0,
    "arrowwidth": 0.8,
    "arrowcolor": TEXT_COLOUR,
}
_AXIS_LIMIT = 1.06
_AXIS: Json = {"range": [-_AXIS_LIMIT, _AXIS_LIMIT], "showticklabels": False, "zeroline": False}
_LAYOUT: Json = {"height": _HEIGHT, "showlegend": True, "legend": {"traceorder": "reversed"}}


@dataclass(frozen=True)
class PointCloud:
    """A group's embedded cells. Later clouds are drawn on top of earlier ones, and at a larger z."""

    group: Group
    points: np.ndarray


def build_2d_view(clouds: list[PointCloud]) -> Figure:
    axis = _AXIS | {"showgrid": False, "showline": True, "automargin": False}
    layout = _LAYOUT | {
        "margin": {"l": 30, "b": 30},
        "annotations": _build_labels(clouds, np.diag([400.0, -310.0])),
        "xaxis": axis | {"title": {"text": "UMAP 1"}},
        "yaxis": axis | {"title": {"text": "UMAP 2"}},
    }
    return _build_figure("scatter", clouds, 4, layout)


def build_height_view(clouds: list[PointCloud]) -> Figure:
    """Build the paper's view: 2-D UMAP with one z level per group."""
    clouds_3d = [
        replace(cloud, points=np.c_[cloud.points, np.full(len(cloud.points), z_level)])
        for cloud, z_level in zip(clouds, np.linspace(-1, 1, len(clouds)), strict=True)
    ]
    return _build_figure("scatter3d", clouds_3d, 2.4, _build_scene_layout(clouds_3d, ""))


def build_3d_view(clouds: list[PointCloud]) -> Figure:
    return _build_figure("scatter3d", clouds, 2.2, _build_scene_layout(clouds, "UMAP 3"))


def _build_figure(kind: str, clouds: list[PointCloud], size: float, layout: Json) -> Figure:
    traces = [
        {
            "name": shorten_label(cloud.group.name, 60),
            "marker": {"color": cloud.group.colour, "size": size, "line": {"width": 0}},
            **dict(zip("xyz", round_values(cloud.points.T, 3), strict=False)),
        }
        for cloud in clouds
    ]
    return Figure(traces, layout, {"type": kind, "mode": "markers", "hoverinfo": "name"})


def _build_scene_layout(clouds: list[PointCloud], z_title: str) -> Json:
    """All text is in annotations. Text that WebGL draws cannot be escaped, and is slow to prepare."""
    axis = _AXIS | {
        "showspikes": False,
        "showbackground": True,
        "backgroundcolor": "#f8f9fb",
        "gridcolor": GRID_COLOUR,
    }
    axis |= {"title": {"text": ""}, "tickvals": [-0.5, 0, 0.5], "ticktext": [""] * 3}
    scene: Json = dict.fromkeys(("xaxis", "yaxis", "zaxis"), axis)
    titles = [
        {"text": "UMAP 1", "x": 0, "y": _AXIS_LIMIT, "z": -_AXIS_LIMIT, "xanchor": "left", "yanchor": "top"},
        {"text": "UMAP 2", "x": _AXIS_LIMIT, "y": 0, "z": -_AXIS_LIMIT, "xanchor": "right", "yanchor": "top"},
        {"text": z_title, "x": _AXIS_LIMIT, "y": -_AXIS_LIMIT, "z": 0, "xanchor": "right"},
    ]
    style = {"showarrow": False, "borderpad": 5, "font": {"color": MUTED_COLOUR}}
    right = np.cross([0, 0, 1], _EYE)
    directions = np.array([axis / np.linalg.norm(axis) for axis in (right, np.cross(right, _EYE))])
    labels = _build_labels(clouds, directions * _HEIGHT * _BOX_SIZE / (4 * _AXIS_LIMIT))
    vectors = {"eye": _EYE, "center": (0, 0, 0), "up": (0, 0, 1)}
    scene |= {
        # Without perspective, the z levels stay evenly spaced, and page/map_scene.js can project the cells.
        "camera": {name: dict(zip("xyz", vector, strict=True)) for name, vector in vectors.items()}
        | {"projection": {"type": "orthographic"}},
        "annotations": labels + [title | style for title in titles if title["text"]],
        "aspectmode": "manual",
        "aspectratio": dict.fromkeys("xyz", _BOX_SIZE),
    }
    return _LAYOUT | {"margin": dict.fromkeys("lrtb", 0), "scene": scene}


def _build_labels(clouds: list[PointCloud], projection: np.ndarray) -> list[Json]:
    """Label the clouds in order of priority, each above or below its centre and clear of those before it.

    `projection` maps coordinates to pixels. page/map.js moves the labels for its own size and zoom, and finds
    a label's cloud by the index in its `name`.
    """
    indices = sorted(
        range(len(clouds)),
        key=lambda index: (_LABEL_PRIORITY.index(clouds[index].group.kind), -len(clouds[index].points)),
    )
    labels, boxes = [], np.empty((0, 3))
    for index in indices:
        group, points = clouds[index].group, clouds[index].points
        # The median of a cloud in two parts may lie in neither, so the label goes to the cell nearest it.
        centre = points[abs(points - np.median(points, axis=0)).sum(axis=1).argmin()]
        if group.kind == "rest" and not _is_own_cloud(clouds, index, centre):
            continue
        (x, y), text, half_width = (
            projection @ centre,
            shorten_label(group.name),
            3.3 * min(len(group.name), 36),
        )
        taken = boxes[abs(boxes[:, 0] - x) < boxes[:, 2] + half_width, 1]
        is_clear = (abs(y + _LABEL_OFFSETS[:, None] - taken) >= _LABEL_HEIGHT).all(axis=1)
        offset = int(_LABEL_OFFSETS[is_clear.argmax()])
        boxes = np.r_[boxes, [[x, y + offset, half_width]]]
        labels.append(
            _LABEL_STYLE
            | {"name": str(index), "text": f"<b>{text}</b>" if group.kind == "novel" else text}
            | {"bordercolor": group.colour, "ax": 0, "ay": offset, "visible": bool(is_clear.any())}
            | dict(zip("xyz", round_values(centre, 3), strict=False))
        )
    return labels


def _is_own_cloud(clouds: list[PointCloud], index: int, centre: np.ndarray) -> bool:
    """Whether most cells around `centre` are of cloud `index`. Unlabelled cells often lie in other clouds."""
    distances = np.concatenate([np.square(cloud.points - centre).sum(axis=1) for cloud in clouds])
    owners = np.repeat(range(len(clouds)), [len(cloud.points) for cloud in clouds])
    return bool(np.mean(owners[distances.argsort()[:_NEIGHBOURHOOD_CELLS]] == index) > 0.5)
