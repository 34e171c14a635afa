"""A comparison's tables, and its findings as sentences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dgcytof.core.message_formatting import format_count
from dgcytof.stages.comparison.design import Design

if TYPE_CHECKING:
    import pandas as pd


class Measurements(NamedTuple):
    """`fractions` are samples x populations, and `medians` samples x populations x markers. NaN is unused."""

    samples: list[str]
    populations: list[str]
    markers: list[str]
    fractions: np.ndarray
    medians: np.ndarray


class Summary(NamedTuple):
    """One table's findings: a sentence that counts them, then one for each, the largest change first."""

    heading: str
    sentences: list[str]


@dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """`abundance`, `state` and `left_out` are the CSV tables of those names.

    `state` has no rows if it was not tested, and `state_error` is the cause unless a setting turned it off.
    `phenotypes` are those of the clusters, whose names say nothing.
    """

    design: Design
    measurements: Measurements
    abundance: pd.DataFrame
    state: pd.DataFrame
    left_out: pd.DataFrame
    state_error: str | None
    fdr: float
    min_cells: int
    phenotypes: dict[str, str]

    @property
    def abundance_changes(self) -> pd.DataFrame:
        """The significant rows of `abundance`, the largest change first."""
        return self._select_changes(self.abundance, "log2_fold_change")

    @property
    def state_changes(self) -> pd.DataFrame:
        """The significant rows of `state`, the largest change first."""
        return self._select_changes(self.state, "difference")

    def describe_population(self, name: str) -> str:
        return f"{name} ({self.phenotypes[name]})" if name in self.phenotypes else name

    def describe_design(self) -> str:
        design, by = self.design, self.design.by
        sizes = np.bincount(by.values) if by.levels else ()
        groups = ", ".join(f"{level} ({size})" for level, size in zip(by.levels, sizes, strict=True))
        parts = [f"{format_count(len(design.units), 'sample')} by {by.name}: {groups or 'a linear trend'}"]
        if design.pair:
            relation = "paired by" if design.is_paired else "averaged within"
            parts.append(f"{relation} {design.pair.name} ({len(design.pair.levels)})")
        parts += [
            f"adjusted for {name} ({format_count(len(levels), 'group') if levels else 'as a number'})"
            for name, _, levels in design.covariates
        ]
        return "; ".join(parts) + "."

    def summarise_findings(self, max_count: int) -> list[Summary]:
        """Return the summary of abundance and, if it was tested, of state."""
        tables = [("Abundance", self.abundance, self.abundance_changes, self._describe_abundance_change)]
        if len(self.state):
            tables.append(("State", self.state, self.state_changes, self._describe_state_change))
        return [
            Summary(
                f"{name}: {len(changes):,} of {format_count(len(table), 'test')} significant at adjusted "
                f"p < {self.fdr:g}" + (f"; the {max_count} largest:" if len(changes) > max_count else "."),
                [describe(row) for row in changes.head(max_count).itertuples()],
            )
            for name, table, changes, describe in tables
        ]

    def _select_changes(self, table: pd.DataFrame, effect: str) -> pd.DataFrame:
        significant = table[table["adjusted_p_value"] < self.fdr]
        return significant.sort_values(effect, key=abs, ascending=False, kind="stable")

    def _describe_abundance_change(self, row: Any) -> str:
        change = row.log2_fold_change
        ratio, *bounds = np.exp2(np.sign(change) * np.array([change, row.ci_low, row.ci_high]).clip(-99, 99))
        # A ratio such as 1.0004 per unit of a numeric column needs more than two decimals.
        digits = int(np.clip(1 - np.floor(np.log10(max(ratio - 1, 1e-9))), 0, 10))
        return (
            f"{self.describe_population(row.population)}: {ratio:.{digits}f}-fold "
            f"{'more' if change > 0 else 'less'} frequent "
            f"{self._describe_contrast(row.contrast)} (95% interval {min(bounds):.{digits}f} to "
            f"{max(bounds):.{digits}f}; adjusted p = {row.adjusted_p_value:.2g})."
        )

    def _describe_state_change(self, row: Any) -> str:
        low, high = sorted(np.sign(row.difference) * np.array([row.ci_low, row.ci_high]))
        return (
            f"{row.marker} in {self.describe_population(row.population)}: {abs(row.difference):.3g} "
            f"arcsinh units {'higher' if row.difference > 0 else 'lower'} "
            f"{self._describe_contrast(row.contrast)} "
            f"(95% interval {low:.3g} to {high:.3g}; adjusted p = {row.adjusted_p_value:.2g})."
        )

    def _describe_contrast(self, contrast: str) -> str:
        if not (levels := self.design.by.levels):
            return contrast
        return f"in {levels[self.design.contrasts.index(contrast) + 1]} than in {levels[0]}"
