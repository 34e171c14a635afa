"""Colours that remain distinguishable with protanopia and deuteranopia."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dgcytof.core.model import Model

TEXT_COLOUR = "#1c2530"
MUTED_COLOUR = "#5b6673"
GRID_COLOUR = "#e3e7ec"
BLUE = "#0072b2"

STATUS_COLOURS = {
    "known": BLUE,
    "calibrated": "#56b4e9",
    "novel": "#d55e00",
    "ungated": "#c3c8cf",
    "unassigned": "#e69f00",
    "withheld": "#4b4f57",
    "removed": "#8a9099",
}

NOVEL_COLOURS = ("#d55e00", "#111111", "#e8189b")
"""Reserved for the first novel clusters, so that they stand out."""

# From the schemes of Okabe and Ito, and of Paul Tol.
_BASE_COLOURS = (BLUE, "#009e73", "#56b4e9", "#882255", "#ddcc77", "#332288", "#cc79a7")
_PALETTE_SIZE = 64
_SIMILAR_DISTANCE = 0.06
"""In Oklab, whose just noticeable difference is about 0.02. Small dots need several times that."""

# Machado, Oliveira and Fernandes (2009), on linear RGB: normal vision, protanopia and deuteranopia.
_VISION_MATRICES = np.array(
    [
        np.eye(3),
        [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
        [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
    ]
)
# Ottosson's Oklab, in which distance follows perceived difference.
_RGB_TO_LMS = np.array(
    [[0.41222, 0.53633, 0.05145], [0.21190, 0.68070, 0.10740], [0.08830, 0.28172, 0.62998]]
)
_LMS_TO_OKLAB = np.array(
    [[0.21045, 0.79362, -0.00407], [1.97800, -2.42859, 0.45059], [0.02590, 0.78277, -0.80868]]
)


def get_population_colour(index: int) -> str:
    """Return the colour of population `index`. Colours repeat after 64."""
    return build_palette()[index % _PALETTE_SIZE]


def compute_population_centres(model: Model) -> np.ndarray:
    return compute_centres(model.reference.values, model.reference.label, len(model.populations))


def compute_centres(values: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of `values` for each label below `count`, or zeros for a label with no cells."""
    centres = np.zeros((count, values.shape[1]))
    for label in range(count):
        if len(rows := np.flatnonzero(labels == label)):
            centres[label] = values[rows].mean(axis=0, dtype=np.float64)
    return centres


def assign_colours(centres: np.ndarray) -> list[str]:
    """Permute the palette's first colours by pairwise swaps, so that close `centres` get unlike colours."""
    colours = [get_population_colour(index) for index in range(len(centres))]
    closeness, similarity = _compute_closeness(centres), _compute_similarity(colours, colours)
    np.fill_diagonal(similarity, 0)
    order = np.arange(len(centres))
    for _ in range(2 * len(centres)):
        permuted = similarity[np.ix_(order, order)]
        costs = closeness @ permuted  # Of each group, if it had each other group's colour.
        changes = costs - np.diag(costs)[:, None] + closeness * permuted
        changes = (changes + changes.T).round(9)
        if changes.min() >= 0:
            break
        pair = list(np.unravel_index(changes.argmin(), changes.shape))
        order[pair] = order[pair[::-1]]
    return [colours[index] for index in order]


def extend_colours(colours: Sequence[str], centres: np.ndarray) -> list[str]:
    """Extend `colours` to all `centres`, each time by the unused colour least like the neighbours'."""
    result, palette, closeness = list(colours), build_palette(), _compute_closeness(centres)
    candidates = [*palette, *colours]
    similarity = _compute_similarity(palette, candidates)
    indices = [candidates.index(colour) for colour in colours]
    while (count := len(result)) < len(centres):
        use_counts = np.bincount(indices, minlength=len(candidates))[: len(palette)]
        costs = similarity[:, indices] @ closeness[count, :count]
        indices.append(int(np.lexsort((costs.round(9), use_counts))[0]))
        result.append(palette[indices[-1]])
    return result


def get_level_colour(index: int) -> str:
    """Return the colour of a sample or factor level. Cells overlap, so the first two contrast most."""
    return (BLUE, "#e69f00")[index] if index < 2 else get_population_colour(index - 1)


@cache
def build_palette() -> tuple[str, ...]:
    """Extend `_BASE_COLOURS` by farthest-point sampling, with the minimum distance over vision types."""
    candidates = 17 * np.indices((16, 16, 16)).reshape(3, -1).T
    oklab = _convert_to_oklab(candidates)
    lightness, chroma = oklab[0, :, 0], np.hypot(oklab[0, :, 1], oklab[0, :, 2])
    usable = (lightness > 0.36) & (lightness < 0.85) & (chroma > 0.055) & (chroma < 0.19)
    candidates, oklab = candidates[usable], oklab[:, usable]

    def compute_distances(code: str) -> np.ndarray:
        distances = np.linalg.norm(oklab - _convert_to_oklab(_parse_colours([code])), axis=2)
        # The distance in normal vision breaks near ties.
        return distances.min(axis=0) + 0.08 * distances[0]

    palette = list(_BASE_COLOURS)
    reserved = [*NOVEL_COLOURS, *(STATUS_COLOURS[name] for name in ("ungated", "unassigned", "withheld"))]
    min_distances = np.min([compute_distances(code) for code in palette + reserved], axis=0)
    while len(palette) < _PALETTE_SIZE:
        palette.append("#" + bytes(candidates[min_distances.argmax()].tolist()).hex())
        min_distances = np.minimum(min_distances, compute_distances(palette[-1]))
    return tuple(palette)


def _compute_closeness(centres: np.ndarray) -> np.ndarray:
    """Return a weight for each pair: near 1 for typical nearest neighbours, and 0.01 for distant groups."""
    distances = np.linalg.norm(centres[:, None] - centres, axis=2)
    np.fill_diagonal(distances, np.inf)
    scale = np.clip(np.median(distances.min(axis=1)), 1e-6, 1e6)
    return (np.exp(-0.5 * np.square(distances / scale)) + 0.01) * np.isfinite(distances)


def _compute_similarity(colours: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Return how easily each pair is confused, in normal vision and in the worst type of vision."""
    first, second = (_convert_to_oklab(_parse_colours(codes)) for codes in (colours, others))
    distances = np.linalg.norm(first[:, :, None] - second[:, None], axis=3) / _SIMILAR_DISTANCE
    return np.exp(-distances[0]) + 0.3 * np.exp(-distances.min(axis=0))


def _parse_colours(codes: Sequence[str]) -> np.ndarray:
    return np.array([list(bytes.fromhex(code[1:])) for code in codes])


def _convert_to_oklab(rgb: np.ndarray) -> np.ndarray:
    """Return the Oklab coordinates (vision types x colours x 3) of 8-bit sRGB colours."""
    encoded = rgb / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return (
        np.cbrt(np.clip(linear @ _VISION_MATRICES.transpose(0, 2, 1), 0, 1) @ _RGB_TO_LMS.T) @ _LMS_TO_OKLAB.T
    )
