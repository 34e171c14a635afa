"""The report's table of the gate tree: each gate's cells, and its share of its parent across samples."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dgcytof.core.hierarchy import sort_depth_first, trace_path

if TYPE_CHECKING:
    from dgcytof.io.stored_results import StoredResults


class GateRow(NamedTuple):
    """`quantiles` are the minimum, median and maximum of `fraction_of_parent`, or None if all are empty."""

    name: str
    depth: int
    cells: int
    quantiles: list[float] | None


def build_gate_rows(results: StoredResults) -> list[GateRow]:
    """Return the gates depth first, each with all the cells inside it. A flat model has no rows."""
    parents, rows = results.parents, []
    if not parents:
        return []
    # A parent that is also a population is shown with its total.
    tables = {
        name: table
        for source in (results.frequencies, results.parent_totals)
        for name, table in source[["population", "cells", "fraction_of_parent"]].groupby("population")
    }
    for name in sort_depth_first(parents, results.populations):
        fractions = tables[name]["fraction_of_parent"].dropna()
        quantiles = np.quantile(fractions, [0, 0.5, 1]).tolist() if len(fractions) else None
        rows.append(
            GateRow(name, len(trace_path(parents, name)) - 1, int(tables[name]["cells"].sum()), quantiles)
        )
    return rows
