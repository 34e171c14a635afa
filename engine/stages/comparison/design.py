"""The design of a comparison: its units, blocks and model matrix, and whether it can be estimated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.stages.comparison.linear_model import fit_linear_models, sum_blocks

MIN_GROUP_SIZE = 2


class Variable(NamedTuple):
    """A value per sample: an index into `levels`, of which the first is the baseline, or else a number."""

    name: str
    values: np.ndarray
    levels: tuple[str, ...] = ()

    def encode_columns(self) -> np.ndarray:
        """Return an indicator for each level but the baseline, or the standardized numbers."""
        if self.levels:
            return (self.values[:, None] == np.arange(1, len(self.levels))).astype(float)
        return ((self.values - self.values.mean()) / (self.values.std() or 1))[:, None]


@dataclass(frozen=True)
class Design:
    """A unit is a sample, or all samples that share both their pair and their value of `by`.

    `units` has each sample's unit. `matrix`, `blocks` and `unit_values` (of `by`) have a row per unit.
    The first columns of `matrix` are `contrasts`.
    """

    by: Variable
    pair: Variable | None
    covariates: tuple[Variable, ...]
    units: np.ndarray
    unit_values: np.ndarray
    blocks: np.ndarray
    matrix: np.ndarray

    @property
    def is_paired(self) -> bool:
        return bool(self.blocks.any())

    @property
    def contrasts(self) -> list[str]:
        levels = self.by.levels
        return [f"{level} vs {levels[0]}" for level in levels[1:]] or [f"per unit of {self.by.name}"]

    @property
    def effect_scale(self) -> float:
        """The factor from a contrast's coefficient to its effect."""
        return 1 if self.by.levels else float(1 / self.by.values.std())

    def sum_units(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis of `values` from samples to units."""
        order = np.argsort(self.units, kind="stable")
        return sum_blocks(values[..., order], self.units[order])

    def drop_unmatched(self, is_observed: np.ndarray) -> np.ndarray:
        """Clear each unit in `is_observed` (tests x units) that is the only one of its block."""
        return is_observed & (sum_blocks(is_observed.astype(int), self.blocks) > 1)[:, self.blocks]

    def find_replicated(self, is_observed: np.ndarray) -> np.ndarray:
        """Return tests x contrasts: whether both groups have MIN_GROUP_SIZE units in `is_observed`."""
        if not self.by.levels:
            return np.ones((len(is_observed), 1), bool)
        sizes = is_observed @ np.eye(len(self.by.levels))[self.unit_values]
        return np.minimum(sizes[:, 1:], sizes[:, :1]) >= MIN_GROUP_SIZE


def build_design(by: Variable, pair: Variable | None = None, covariates: Sequence[Variable] = ()) -> Design:
    """Raise InputError, with the cause, unless every contrast of `by` can be tested."""
    if len(np.unique(by.values)) < 2:
        value = f" ({by.levels[0]})" if by.levels else ""
        raise InputError(f"--by {by.name}: all samples have the same value{value}. Choose another column.")
    owners = np.arange(len(by.values)) if pair is None else pair.values
    keys, units = np.unique(np.column_stack([owners, by.values]), axis=0, return_inverse=True)
    blocks = np.unique(keys[:, 0], return_inverse=True)[1]
    if pair is not None and len(pair.levels) == len(units):
        raise InputError(
            f"--pair {pair.name}: no two samples have the same value, so nothing is paired. Omit --pair, or "
            "choose the column that names the donor."
        )
    if blocks[-1] + 1 == len(blocks):  # No pair spans two values of `by`, so the pairs are independent units.
        blocks = np.zeros_like(blocks)

    def average_columns(variable: Variable) -> np.ndarray:
        order = np.argsort(units, kind="stable")
        return (sum_blocks(variable.encode_columns()[order].T, units[order]) / np.bincount(units)).T

    terms = [average_columns(variable) for variable in (by, *covariates)]
    unit_values = keys[:, 1].astype(by.values.dtype)
    design = Design(by, pair, tuple(covariates), units, unit_values, blocks, np.hstack(terms))
    _check_group_sizes(design)
    _check_estimable(design, terms)
    return design


def _check_group_sizes(design: Design) -> None:
    by, pair = design.by, design.pair
    sizes = np.bincount(design.unit_values) if by.levels else ()
    if small := [level for level, size in zip(by.levels, sizes, strict=True) if size < MIN_GROUP_SIZE]:
        unit = f"{pair.name} (--pair)" if pair else "sample"
        raise InputError(
            f"--by {by.name}: there is only one {unit} in {format_list(small)}, so the variation within a "
            f"group cannot be estimated. Each group needs at least {MIN_GROUP_SIZE}."
        )


def _check_estimable(design: Design, terms: list[np.ndarray]) -> None:
    name, ones = design.by.name, np.ones((1, len(design.blocks)))

    def is_estimable(*other_terms: np.ndarray) -> bool:
        fit = fit_linear_models(np.hstack([terms[0], *other_terms]), design.blocks, ones, ones)
        return bool(np.isfinite(fit.unscaled_variances[0, : len(design.contrasts)]).all())

    if design.pair and not is_estimable():
        raise InputError(
            f"--pair {design.pair.name}: some groups of {name} share no {design.pair.name} with the baseline "
            "while others do, so they are confounded with it. Compare them separately, or omit --pair."
        )
    if not is_estimable(*terms[1:]):
        names = [variable.name for variable in design.covariates]
        causes = [other for other, term in zip(names, terms[1:], strict=True) if not is_estimable(term)]
        raise InputError(
            f"--by {name}: it is confounded with {' and '.join(causes or names)} (--covariate), so their "
            f"effects cannot be separated. That needs samples that differ in {name} and not in the covariate."
        )
    if fit_linear_models(design.matrix, design.blocks, ones, ones).degrees_of_freedom[0] < 1:
        raise InputError(
            f"--by {name}: {format_count(len(design.units), 'sample')} leave no residual degree of freedom "
            "to estimate the variance from. Add samples, or omit a --covariate or --pair."
        )
