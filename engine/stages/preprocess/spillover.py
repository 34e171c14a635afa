"""Spillover between metals (Chevrier et al. 2018): estimating the matrix, and laying it out for a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgcytof.kernels.preprocessing import SparseSpillover
from dgcytof.stages.preprocess import yield_curve_rule

MIN_STAINED_BEAD_COUNT = 10
OXIDE_SHIFT = 16

_NATURAL_ISOTOPES = {
    "Se": (74, 76, 77, 78, 80, 82),
    "Zr": (90, 91, 92, 94, 96),
    "Mo": (92, 94, 95, 96, 97, 98, 100),
    "Ru": (96, 98, 99, 100, 101, 102, 104),
    "Pd": (102, 104, 105, 106, 108, 110),
    "Ag": (107, 109),
    "Cd": (106, 108, 110, 111, 112, 113, 114, 116),
    "In": (113, 115),
    "Sn": (112, 114, 115, 116, 117, 118, 119, 120, 122, 124),
    "Sb": (121, 123),
    "Te": (120, 122, 123, 124, 125, 126, 128, 130),
    "Ba": (130, 132, 134, 135, 136, 137, 138),
    "La": (138, 139),
    "Ce": (136, 138, 140, 142),
    "Nd": (142, 143, 144, 145, 146, 148, 150),
    "Sm": (144, 147, 148, 149, 150, 152, 154),
    "Eu": (151, 153),
    "Gd": (152, 154, 155, 156, 157, 158, 160),
    "Dy": (156, 158, 160, 161, 162, 163, 164),
    "Er": (162, 164, 166, 167, 168, 170),
    "Yb": (168, 170, 171, 172, 173, 174, 176),
    "Lu": (175, 176),
    "Hf": (174, 176, 177, 178, 179, 180),
    "W": (180, 182, 183, 184, 186),
    "Re": (185, 187),
    "Os": (184, 186, 187, 188, 189, 190, 192),
    "Ir": (191, 193),
    "Pt": (190, 192, 194, 195, 196, 198),
    "Pb": (204, 206, 207, 208),
}
_MIN_STAIN_GAP = 1.5
_MIN_SHARE_OF_TYPICAL_STAIN = 0.1
_MIN_SINGLE_STAINED_SHARE = 0.5
_TRIMMED_SHARE = 0.1
_MIN_FRACTION = 1e-5
_MIN_EXPECTED_SPILL_COUNTS = 10
_MAX_SHARE_LACKING_SPILL = 0.1
_MIN_CHECKED_VALUE_COUNT = 50


class Metal(NamedTuple):
    """`element` is empty if `name` gives only the mass."""

    name: str
    element: str
    mass: int


class Spillover(NamedTuple):
    """`fractions[i, j]` is the signal of `emitters[i]` in `receivers[j]`, relative to its own channel."""

    emitters: tuple[Metal, ...]
    receivers: tuple[Metal, ...]
    fractions: np.ndarray

    def build_square_matrix(self, masses: Sequence[int]) -> np.ndarray:
        """Return the matrix over `masses`, with an identity row for each that is not an emitter."""
        matrix, indices = np.eye(len(masses)), {mass: index for index, mass in enumerate(masses)}
        rows, columns = (
            np.array([indices.get(metal.mass, -1) for metal in metals])
            for metals in (self.emitters, self.receivers)
        )
        matrix[np.ix_(rows[rows >= 0], columns[columns >= 0])] = self.fractions[
            np.ix_(rows >= 0, columns >= 0)
        ]
        return matrix


def compress_matrix(matrix: np.ndarray, columns: Sequence[int]) -> SparseSpillover:
    emitters, receivers = np.nonzero(matrix)
    return SparseSpillover(
        np.array(columns, np.uint32),
        emitters.searchsorted(np.arange(len(matrix) + 1)).astype(np.uint32),
        receivers.astype(np.uint32),
        matrix[emitters, receivers].astype(np.float32),
        (1 / (matrix**2).sum(axis=1)).astype(np.float32),
    )


def lacks_expected_spillover(counts: np.ndarray, matrix: np.ndarray) -> bool:
    """Return whether many values are far below what spillover alone would add, as after compensation."""
    expected = counts.clip(0) @ (matrix - np.eye(len(matrix)))
    is_checked = expected > _MIN_EXPECTED_SPILL_COUNTS
    is_lacking = counts[is_checked] < expected[is_checked] / 5
    return len(is_lacking) >= _MIN_CHECKED_VALUE_COUNT and is_lacking.mean() > _MAX_SHARE_LACKING_SPILL


def find_stained_columns(counts: np.ndarray) -> np.ndarray:
    """Return the channels that alone are bright in a group of beads; none if most events have several."""
    signals = np.arcsinh(counts / 5)
    second, first = np.sort(signals, axis=1)[:, -2:].T
    is_single = first - second > _MIN_STAIN_GAP
    sizes = np.bincount(signals.argmax(axis=1)[is_single], minlength=counts.shape[1])
    is_stained = sizes >= MIN_STAINED_BEAD_COUNT
    # Unstained beads and background events are dim in every channel, and count for neither side.
    if not is_stained.any() or is_single.sum() < _MIN_SINGLE_STAINED_SHARE * np.sum(
        first > np.arcsinh(50 / 5)
    ):
        return np.empty(0, np.intp)
    return np.flatnonzero(is_stained & (sizes >= _MIN_SHARE_OF_TYPICAL_STAIN * np.median(sizes[is_stained])))


def estimate_spillover(counts: np.ndarray, metals: Sequence[Metal], stained_columns: np.ndarray) -> Spillover:
    """Estimate from pooled single-stained beads: `counts` is events x `metals`, in float64."""
    labels = _identify_stains(counts, stained_columns)
    receivers = [_find_receivers(column, metals) for column in range(len(metals))]
    emitters = [column for column in stained_columns if np.any(labels == column)]
    fractions = np.zeros((len(emitters), len(metals)))
    for row, emitter in zip(fractions, emitters, strict=True):
        is_stained = labels == emitter
        is_negative = (labels >= 0) & ~np.isin(labels, [emitter, *receivers[emitter]])
        signal = _subtract_background(counts[:, emitter], is_stained, is_negative)
        for receiver in receivers[emitter]:
            is_background = is_negative & ~np.isin(labels, [receiver, *receivers[receiver]])
            spill = _subtract_background(counts[:, receiver], is_stained, is_background)
            row[receiver] = np.median(np.divide(spill, signal, out=np.zeros_like(spill), where=signal > 0))
        row[emitter] = 1
    fractions[fractions < _MIN_FRACTION] = 0
    return Spillover(tuple(metals[column] for column in emitters), tuple(metals), fractions)


def _identify_stains(counts: np.ndarray, stained_columns: np.ndarray) -> np.ndarray:
    """Return each bead's stained channel, or -1."""
    signals = np.arcsinh(counts[:, stained_columns] / 5)
    calls = yield_curve_rule.call_preliminary_codes(signals, np.eye(len(stained_columns), dtype=bool))
    cutoffs = yield_curve_rule.estimate_cutoffs(calls, len(stained_columns))
    for code, cutoff in enumerate(cutoffs):
        separations = calls.separations[calls.codes == code]
        if np.sum(separations >= cutoff) < MIN_STAINED_BEAD_COUNT:  # The yield curve could not be fitted.
            cutoffs[code] = np.median(separations) / 2
    labels = yield_curve_rule.apply_cutoffs(signals, calls, cutoffs)
    return np.where(labels >= 0, stained_columns[labels], -1)


def _find_receivers(emitter: int, metals: Sequence[Metal]) -> list[int]:
    """A metal spills into the neighbouring masses, its oxide, and its element's other isotopes."""
    _, element, mass = metals[emitter]
    masses = {mass - 1, mass + 1, mass + OXIDE_SHIFT, *_NATURAL_ISOTOPES.get(element, ())} - {mass}
    return [column for column, metal in enumerate(metals) if metal.mass in masses]


def _subtract_background(values: np.ndarray, is_stained: np.ndarray, is_negative: np.ndarray) -> np.ndarray:
    negatives = np.sort(values[is_negative])
    trimmed_count = int(_TRIMMED_SHARE * len(negatives))
    background = negatives[trimmed_count : len(negatives) - trimmed_count].mean() if len(negatives) else 0
    return (values[is_stained] - background).clip(0)
