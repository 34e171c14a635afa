"""Simulated instrument files with known drift, beads, barcodes and spillover."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.preprocess.pools import PoolDesign, simulate_pool
from dgcytof.core.bead_sets import BEAD_SETS
from dgcytof.export.fcs import write_fcs
from dgcytof.io.metadata.spillover_sheet import write_spillover_sheet
from dgcytof.io.safe_text import write_csv
from dgcytof.stages.preprocess.spillover import Metal, Spillover

BEAD, BEAD_DOUBLET = -4, -5
"""The truth of events with a bead, beside those in pools.py."""

BARCODE_MASSES = (102, 104, 105, 106, 108, 110)
_ELEMENTS = {
    "Y": (89,),
    "Pd": BARCODE_MASSES,
    "In": (115,),
    "La": (139,),
    "Ce": (140,),
    "Pr": (141,),
    "Nd": (142, 143, 144, 145, 146, 148, 150),
    "Sm": (147, 149, 152, 154),
    "Eu": (151, 153),
    "Gd": (155, 156, 158, 160),
    "Tb": (159,),
    "Dy": (161, 162, 163, 164),
    "Ho": (165,),
    "Er": (166, 167, 168, 170),
    "Tm": (169,),
    "Yb": (171, 172, 173, 174, 176),
    "Lu": (175,),
    "Ir": (191, 193),
    "Bi": (209,),
}
METALS = tuple(
    Metal(f"{element}{mass}Di", element, mass)
    for mass, element in sorted((mass, element) for element, masses in _ELEMENTS.items() for mass in masses)
)
MASSES = [metal.mass for metal in METALS]
NAMES = ["Time", "Event_length", *(metal.name for metal in METALS)]
_ANTIBODY_MASSES = [mass for mass in MASSES if mass not in (*BARCODE_MASSES, 140, 191, 193)]
LABELS = ["", "", *(f"M{mass}x" if mass in _ANTIBODY_MASSES else "" for mass in MASSES)]
_EVENTS_PER_MILLISECOND = 0.4


class Acquisition(NamedTuple):
    """`events` has the columns NAMES. `sensitivity` is what the instrument multiplied each event by."""

    events: np.ndarray
    truth: np.ndarray
    sensitivity: np.ndarray
    codes: np.ndarray


def create_spillover() -> Spillover:
    """Each antibody spills into its neighbours, its oxide and its element's other isotopes."""
    rng, emitters = np.random.default_rng(0), [metal for metal in METALS if metal.mass in _ANTIBODY_MASSES]
    limits = [
        [
            {1: 0.02, -1: 0.005, 16: 0.025}.get(
                other.mass - metal.mass, 0.01 * (other.element == metal.element)
            )
            for other in METALS
        ]
        for metal in emitters
    ]
    fractions = np.array(limits) * rng.random((len(emitters), len(METALS)))
    fractions[np.equal.outer(_ANTIBODY_MASSES, MASSES)] = 1
    return Spillover(tuple(emitters), METALS, fractions)


def simulate_acquisition(
    event_count: int,
    seed: int = 0,
    bead_masses: Sequence[int] = BEAD_SETS["eq4"],
    bead_fraction: float = 0.03,
    sensitivity_range: tuple[float, float] = (1.0, 0.7),
    design: PoolDesign | None = None,
) -> Acquisition:
    """Every mass but cerium carries an antibody or a barcode. A third of the beads are joined to a cell."""
    rng, pool = np.random.default_rng([seed, 1]), simulate_pool(design or PoolDesign(), event_count, seed)
    panel_rng, shape = np.random.default_rng(0), (12, len(MASSES))
    profiles = np.where(panel_rng.random(shape) < 0.3, panel_rng.lognormal(np.log(150), 1, shape), 0.3)
    profiles[:, MASSES.index(140)], profiles[:, [MASSES.index(191), MASSES.index(193)]] = 0.3, (600, 1000)
    means = profiles[rng.integers(len(profiles), size=event_count)] * rng.lognormal(0, 0.3, (event_count, 1))
    means *= rng.lognormal(0, 0.25, means.shape)
    means[:, [MASSES.index(mass) for mass in BARCODE_MASSES]] = pool.counts

    kind, truth = rng.random(event_count), pool.truth
    has_bead, is_bead = kind < bead_fraction, kind < bead_fraction * 2 / 3
    means[is_bead], truth[has_bead], truth[is_bead] = 0.1, BEAD_DOUBLET, BEAD
    bead_counts = np.linspace(1200, 2400, len(bead_masses)) * rng.lognormal(0, 0.1, (has_bead.sum(), 1))
    means[np.ix_(has_bead, [MASSES.index(mass) for mass in bead_masses])] += bead_counts

    sensitivity = np.linspace(*sensitivity_range, event_count)
    counts = rng.poisson(means @ create_spillover().build_square_matrix(MASSES) * sensitivity[:, None])
    times = np.cumsum(rng.exponential(1 / _EVENTS_PER_MILLISECOND, event_count))
    events = np.column_stack([times, rng.integers(15, 40, event_count), counts]).astype(np.float32)
    return Acquisition(events, truth, sensitivity, pool.codes)


def write_acquisition(path: Path, events: np.ndarray, repeat_count: int = 1, **keywords: str) -> Path:
    """Write `events` `repeat_count` times over, with a continuous clock."""

    def iter_repeats() -> Iterator[np.ndarray]:
        shifted = events.copy()
        for repeat in range(repeat_count):
            shifted[:, 0] = events[:, 0] + repeat * events[:, 0].max(initial=0) if repeat else events[:, 0]
            yield shifted

    write_fcs(
        path, iter_repeats(), NAMES, LABELS, {f"${key.upper()}": value for key, value in keywords.items()}
    )
    return path


def write_key(path: Path, codes: np.ndarray, masses: Sequence[int] = BARCODE_MASSES) -> Path:
    """Sample `S<n>` has row `n` of `codes`, from 0."""
    columns = dict(zip(map(str, masses), codes.T.astype(int).tolist(), strict=True))
    write_csv(path, {"sample": [f"S{index}" for index in range(len(codes))], **columns})
    return path


def write_matrix(path: Path) -> Path:
    write_spillover_sheet(path, create_spillover())
    return path
