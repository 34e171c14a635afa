"""Simulated counts and medians of two groups, with changes planted in the first tests."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dgcytof.stages.comparison.abundance import estimate_abundance_changes
from dgcytof.stages.comparison.design import Design, Variable, build_design
from dgcytof.stages.comparison.inference import Estimates
from dgcytof.stages.comparison.state import estimate_state_changes

POPULATION_COUNT = 40
MEDIAN_COUNT = 120
PLANTED_FRACTION = 0.25
MIN_CELLS = 10
_PLANTED_T = 2.8
"""A planted change in standard errors of a typical test, which gives a power of about two thirds."""


class Trial(NamedTuple):
    """`values` (tests x samples) are counts of `totals` cells, or else medians of `cells` cells."""

    values: np.ndarray
    group: np.ndarray
    pair: np.ndarray | None
    effects: np.ndarray
    totals: np.ndarray | None = None
    cells: np.ndarray | None = None

    def estimate_changes(self) -> Estimates:
        design = build_two_group_design(self.group, self.pair)
        if self.totals is not None:
            return estimate_abundance_changes(design, self.values, self.totals, MIN_CELLS)
        assert self.cells is not None
        return estimate_state_changes(design, self.values, self.cells, MIN_CELLS)

    def to_oracle_case(self) -> dict[str, Any]:
        return {"method": "limma" if self.totals is None else "edgeR", **self._asdict()}


def build_two_group_design(group: np.ndarray, pair: np.ndarray | None = None) -> Design:
    pairs = None if pair is None else Variable("pair", pair, tuple(map(str, np.unique(pair))))
    return build_design(Variable("group", group, ("control", "treated")), pairs)


def simulate_counts(
    rng: np.random.Generator,
    group_size: int,
    is_paired: bool,
    is_planted: bool,
    variation: str = "log-normal",
) -> Trial:
    """Populations of 0.03% to 5% in samples of about 20,000 cells, whose shares vary by about 50%.

    `variation` is log-normal, or gamma as edgeR assumes. `effects` are log2 fold changes.
    """
    group, pair, effects, offsets = _draw_design(
        rng, POPULATION_COUNT, group_size, is_paired, is_planted, 0.5
    )
    totals = rng.lognormal(np.log(20_000), 0.6, len(group)).round()
    shares = np.exp(rng.uniform(np.log(3e-4), np.log(0.05), (POPULATION_COUNT, 1)) + offsets)
    deviations = rng.lognormal(np.log(0.5), 0.3, (POPULATION_COUNT, 1))
    if variation == "gamma":
        shares *= rng.gamma(deviations**-2, deviations**2, shares.shape)
    else:
        shares *= rng.lognormal(0, deviations, shares.shape)
    return Trial(rng.poisson(shares * totals).astype(float), group, pair, effects / np.log(2), totals)


def simulate_medians(rng: np.random.Generator, group_size: int, is_paired: bool, is_planted: bool) -> Trial:
    """Medians of 20 to 5,000 cells, which vary by about 0.15 between samples, plus their sampling error."""
    group, pair, effects, offsets = _draw_design(rng, MEDIAN_COUNT, group_size, is_paired, is_planted, 0.18)
    log_sizes = rng.uniform(np.log(20), np.log(5000), (MEDIAN_COUNT, 1))
    cells = rng.lognormal(log_sizes, 0.8, offsets.shape).round() + MIN_CELLS
    deviations = np.sqrt(rng.lognormal(np.log(0.15), 0.4, (MEDIAN_COUNT, 1)) ** 2 + 0.8 / cells)
    values = rng.normal(rng.uniform(0.5, 5, (MEDIAN_COUNT, 1)) + offsets, deviations)
    return Trial(values, group, pair, effects, cells=cells)


def _draw_design(
    rng: np.random.Generator,
    test_count: int,
    group_size: int,
    is_paired: bool,
    is_planted: bool,
    deviation: float,
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
    """Return each sample's group and pair, each test's effect, and the offsets that those add up to."""
    pair, group = np.divmod(np.arange(2 * group_size), 2)
    is_changed = np.arange(test_count) < PLANTED_FRACTION * test_count * is_planted
    effects = is_changed * rng.choice([-1, 1], test_count) * _PLANTED_T * deviation * np.sqrt(2 / group_size)
    offsets = effects[:, None] * (group - 0.5)
    offsets += is_paired * rng.normal(0, deviation, (test_count, group_size))[:, pair]
    return group, pair if is_paired else None, effects, offsets
