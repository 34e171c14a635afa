"""A run's results, arranged for drawing: groups of cells, their counts per sample, and sampled cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dgcytof.core.cells import NONE, STATUSES
from dgcytof.core.message_formatting import get_natural_sort_key
from dgcytof.report.pages import strip_directories
from dgcytof.report.palette import (
    NOVEL_COLOURS,
    STATUS_COLOURS,
    assign_colours,
    compute_centres,
    compute_population_centres,
    extend_colours,
)
from dgcytof.report.sheet_columns import find_donor_column, select_columns

if TYPE_CHECKING:
    from dgcytof.core.model import Model
    from dgcytof.io.stored_results import StoredResults

CLUSTER_KINDS = ("novel", "subset", "dense")
NO_VALUE = "(none)"
_RESIDUAL_STATUSES = ("ungated", "unassigned", "withheld")


@dataclass(frozen=True)
class Group:
    """A population, a cluster, or the remaining cells of one status.

    A `dense` cluster lies among ungated cells. A `subset` lies in a population, which counts its cells too.
    """

    name: str
    kind: Literal["population", "novel", "subset", "dense", "rest"]
    colour: str


@dataclass(frozen=True)
class Factor:
    """A categorical variable. `codes` has each sample's index into `levels`."""

    levels: list[str]
    codes: np.ndarray


@dataclass(frozen=True)
class Cohort:
    """`groups` starts with the model's populations, in its order. `counts` is samples x groups, and exact.

    A count that `is_missing` in the tables is 0 here, and its cells are in the last group, the withheld.
    `labelled` is each sample's cell count, without removed cells; it is 0 if no count is given.
    `factors` are the sheet columns that may be shown. `batches` and `donors` may be named only if they
    are among them.
    The last six arrays describe the sampled cells. Each represents `weight` cells of the cohort.
    """

    model: Model
    markers: list[str]
    samples: list[str]
    factors: dict[str, Factor]
    batches: Factor | None
    donors: Factor | None
    groups: list[Group]
    counts: np.ndarray
    is_missing: np.ndarray
    labelled: np.ndarray
    values: np.ndarray
    group: np.ndarray
    population: np.ndarray
    status: np.ndarray
    sample: np.ndarray
    weight: np.ndarray

    @property
    def totals(self) -> np.ndarray:
        """The cell count of each group."""
        return self.counts.sum(axis=0)

    def count_comparable_cells(self, group: int) -> np.ndarray:
        """Return the denominators of a `group`'s frequency: `labelled`, or 0 where its count is missing."""
        return self.labelled * ~self.is_missing[:, group]

    def find_groups(self, *kinds: str) -> list[int]:
        """Return the indices of the non-empty groups of these `kinds`."""
        return [int(index) for index in np.flatnonzero(self.totals) if self.groups[index].kind in kinds]

    def sample_rows(self, group: int, count: int, seed: int) -> np.ndarray:
        """Return up to `count` rows of a `group`, sampled by weight without replacement."""
        rows = np.flatnonzero(self.group == group)
        sort_keys = np.random.default_rng([seed, group]).exponential(1 / self.weight[rows])
        return rows[np.argsort(sort_keys)[:count]]


def read_sheet_columns(results: StoredResults) -> dict[str, list[str | None]]:
    """Return each non-empty column of the sample sheet, with None for a missing value."""
    return {
        name: [value if isinstance(value, str) else None for value in results.samples[name]]
        for name in (*results.sheet_columns, "batch")
        if results.samples[name].notna().any()
    }


def read_cohort(results: StoredResults, columns: Sequence[str] | None = None) -> Cohort:
    """`columns` has the meaning of the setting `report.columns`, and defaults to the run's."""
    import pandas as pd

    model, samples, cells = results.model, results.samples, results.sampled_cells
    groups = _build_groups(results)
    rows = pd.Index(samples["sample"])

    def find_group_indices(names: pd.Series, *kinds: str) -> np.ndarray:
        """Return each name's group among `kinds`, or NONE. A population may be called "withheld"."""
        candidates = [index for index, group in enumerate(groups) if group.kind in kinds]
        indices = pd.Index([groups[index].name for index in candidates], dtype=object).get_indexer(
            names.astype(object)
        )
        return np.array([*candidates, NONE])[indices]

    counts = np.zeros((len(rows), len(groups)))
    for table, group in (
        (results.frequencies, find_group_indices(results.frequencies["population"], "population")),
        (results.cluster_counts, find_group_indices(results.cluster_counts["cluster"], *CLUSTER_KINDS)),
    ):
        table = table[group != NONE]
        counts[rows.get_indexer(table["sample"]), group[group != NONE]] = table["cells"]
    counts[:, -3:-1] = samples[["ungated", "unassigned"]].fillna(0)
    empty_rows = results.frequencies[results.frequencies["cells"].isna()]
    for column, name in ((-3, "ungated"), (-2, "unassigned")):
        counts[rows.get_indexer(empty_rows["sample"][empty_rows["population"] == name]), column] = np.nan
    counts[:, -3] -= counts[:, [group.kind == "dense" for group in groups]].sum(axis=1)
    is_missing, counts = np.isnan(counts), np.nan_to_num(counts).astype(np.int64)
    given_counts = counts[:, [group.kind != "subset" for group in groups]].sum(axis=1)
    cell_counts = (samples["events"] - samples["removed"]).fillna(0).to_numpy(np.int64)
    counts[:, -1], labelled = cell_counts - given_counts, cell_counts * (given_counts > 0)

    cells = cells[cells["status"] != "removed"]
    choices = [
        find_group_indices(cells["cluster"], *CLUSTER_KINDS),
        find_group_indices(cells["population"], "population"),
        len(groups)
        - len(_RESIDUAL_STATUSES)
        + pd.Index(_RESIDUAL_STATUSES).get_indexer(cells["status"].astype(object)),
    ]
    if columns is None:
        columns = results.run["settings"].get("report", {}).get("columns", ["auto"])
    sheet = read_sheet_columns(results)
    shown_columns, donor_column = select_columns(sheet, columns), find_donor_column(sheet)
    factors = {
        name: _build_factor(sheet[name]) for name in sheet if name in (*shown_columns, "batch", donor_column)
    }
    return Cohort(
        model=model,
        markers=list(results.marker_columns),
        samples=[strip_directories(name) for name in rows],
        factors={name: factors[name] for name in shown_columns},
        batches=factors.get("batch"),
        donors=factors[donor_column] if donor_column else None,
        groups=groups,
        counts=counts,
        is_missing=is_missing,
        labelled=labelled,
        values=cells[list(results.marker_columns)].to_numpy(np.float32),
        group=np.select([choice != NONE for choice in choices], choices),
        population=choices[1],
        status=pd.Index(STATUSES).get_indexer(cells["status"].astype(object)),
        sample=rows.get_indexer(cells["sample"].astype(object)),
        weight=cells["weight"].to_numpy(np.float64),
    )


def _build_groups(results: StoredResults) -> list[Group]:
    """A population's colour depends only on the model, so it is the same in every run."""
    model, clusters, cells = results.model, results.clusters, results.sampled_cells
    names, statuses = [*model.populations, *clusters["cluster"]], clusters["status"].tolist()
    kinds: list[Any] = ["population"] * len(model.populations)
    kinds += ["dense" if status == "ungated" else status for status in statuses]
    cells = cells[cells["cluster"].notna()]
    labels = (
        cells["cluster"].astype(object).map({name: index for index, name in enumerate(clusters["cluster"])})
    )
    cluster_centres = compute_centres(
        cells[list(results.marker_columns)].to_numpy(), labels.to_numpy(), len(statuses)
    )
    centres = compute_population_centres(model)
    colours = [*assign_colours(centres), *NOVEL_COLOURS[: statuses.count("novel")]]  # The novel come first.
    colours = extend_colours(colours, np.r_[centres, cluster_centres])
    groups = list(map(Group, names, kinds, colours))
    display_names = {"ungated": "other ungated"} if any(group.kind == "dense" for group in groups) else {}
    return groups + [
        Group(display_names.get(name, name), "rest", STATUS_COLOURS[name]) for name in _RESIDUAL_STATUSES
    ]


def _build_factor(column: Sequence[str | None]) -> Factor:
    values = [NO_VALUE if value is None else value for value in column]
    levels = sorted(
        set(values), key=lambda level: (level == NO_VALUE, get_natural_sort_key(level.casefold()), level)
    )
    level_codes = {level: index for index, level in enumerate(levels)}
    return Factor(
        [strip_directories(level) for level in level_codes],
        np.array([level_codes[value] for value in values]),
    )
