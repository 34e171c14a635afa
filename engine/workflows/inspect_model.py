"""`dgcytof inspect MODEL`: what defines each population, its size, and what it is confused with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.core.hierarchy import sort_depth_first, trace_path
from dgcytof.core.message_formatting import format_count, format_table, replace_unprintable
from dgcytof.core.model import Model
from dgcytof.stages.classification.confusion import count_synthetic_confusion, get_row_fractions
from dgcytof.stages.classification.reference_summary import count_class_cells
from dgcytof.stages.definitions import Definition, define_populations, format_bounds

if TYPE_CHECKING:
    import pandas as pd

MIN_CONFUSED_FRACTION = 0.005
MAX_CONFUSED_CLASSES = 3
_QUANTILES = {"p05": 0.05, "median": 0.5, "p95": 0.95}


@dataclass(frozen=True, repr=False)
class ModelInspection:
    """A printable summary of `model`. `populations` and `markers` have its rows as tables."""

    model: Model
    population_rows: list[dict[str, Any]]
    marker_rows: list[dict[str, Any]]

    ok = True

    @property
    def populations(self) -> pd.DataFrame:
        """`population, parent, cells, phenotype, f1, confused_with`; the last maps classes to fractions."""
        import pandas as pd

        return pd.DataFrame(self.population_rows)

    @property
    def markers(self) -> pd.DataFrame:
        """`population, marker, level, p05, median, p95, lower_bound, upper_bound`, on the arcsinh scale."""
        import pandas as pd

        return pd.DataFrame(self.marker_rows)

    def __repr__(self) -> str:
        model, sizes = self.model, count_class_cells(self.model)
        names = ", ".join(channel.marker for channel in model.markers)
        lines = [
            f"{format_count(len(model.populations), 'population')}, from "
            f"{format_count(sizes[:-1].sum(), 'gated cell')} and {format_count(sizes[-1], 'ungated cell')}.",
            f"{format_count(len(model.markers), 'marker')}: {names}.",
        ]
        if removed := model.summary.get("without"):
            lines.append(f"Retrained without {', '.join(removed)}.")
        scored = "held-out cells" if "confusion" in model.summary else "the model's synthetic reference cells"
        lines.append(f"Levels are arcsinh(x / {model.cofactor:g}). Confusion is measured on {scored}.")
        sections = ["\n".join(map(replace_unprintable, lines))]
        if model.parents:
            sections.append(self._format_tree())
        return "\n\n".join([*sections, *map(self._format_population, self.population_rows)])

    def _format_tree(self) -> str:
        model, rows = self.model, [["gate", "reference cells"]]
        cells, totals = model.reference, dict.fromkeys(sort_depth_first(model.parents, model.populations), 0)
        own_counts = list(zip(model.populations, count_class_cells(model), strict=False))
        for index, gate in enumerate(model.enclosing_gates):
            own_counts.append((gate, round(cells.weight[cells.enclosing_gate == index].sum(dtype=float))))
        for name, count in own_counts:
            for gate in trace_path(model.parents, name):
                totals[gate] = totals.get(gate, 0) + count
        for name, total in totals.items():
            rows.append(["  " * (len(trace_path(model.parents, name)) - 1) + name, f"{total:,}"])
        return format_table(rows)

    def _format_population(self, row: dict[str, Any]) -> str:
        facts = [format_count(row["cells"], "reference cell")]
        facts += [f"in {row['parent']}"] if row["parent"] else []
        facts += [] if row["f1"] is None else [f"held-out F1 {row['f1']:.3f}"]
        confused = ", ".join(f"{name} ({fraction:.1%})" for name, fraction in row["confused_with"].items())
        table = [["marker", "level", "median", "5% to 95%", "gate"]] + [
            [
                item["marker"],
                item["level"],
                f"{item['median']:.1f}",
                f"{item['p05']:.1f} to {item['p95']:.1f}",
                format_bounds(item["lower_bound"], item["upper_bound"]),
            ]
            for item in self.marker_rows
            if item["population"] == row["population"]
        ]
        lines = [
            f"{row['population']}: {row['phenotype']}",
            ", ".join(facts),
            f"confused with: {confused or 'nothing'}",
            *format_table(table).split("\n"),
        ]
        return "\n  ".join(map(replace_unprintable, lines))


def inspect_model(model: Model) -> ModelInspection:
    confusion = np.array(model.summary["confusion"]) if "confusion" in model.summary else None
    fractions = get_row_fractions(count_synthetic_confusion(model) if confusion is None else confusion)
    np.fill_diagonal(fractions, 0)
    class_names, sizes = [*model.populations, "ungated"], count_class_cells(model)
    population_rows, marker_rows = [], []
    for index, definition in enumerate(define_populations(model)):
        name, rows = model.populations[index], _describe_markers(model, index, definition)
        commonest = np.argsort(-fractions[index], kind="stable")[:MAX_CONFUSED_CLASSES]
        population_rows.append(
            {
                "population": name,
                "parent": model.parents.get(name),
                "cells": int(sizes[index]),
                "phenotype": " ".join(row["marker"] + row["level"] for row in rows),
                "f1": model.summary.get("populations", {}).get(name, {}).get("f1"),
                "confused_with": {
                    class_names[other]: float(fractions[index, other])
                    for other in commonest
                    if fractions[index, other] >= MIN_CONFUSED_FRACTION
                },
            }
        )
        marker_rows += rows
    return ModelInspection(model, population_rows, marker_rows)


def _describe_markers(model: Model, population: int, definition: Definition) -> list[dict[str, Any]]:
    rows = []
    for marker, sign in zip(definition.markers, definition.signs, strict=True):
        levels = np.quantile(definition.values[:, marker], list(_QUANTILES.values())).tolist()
        lower, upper = model.gate_bounds[population, :, marker].tolist()
        rows.append(
            {
                "population": model.populations[population],
                "marker": model.markers[marker].marker,
                "level": sign,
                **dict(zip(_QUANTILES, levels, strict=True)),
                "lower_bound": lower,
                "upper_bound": upper,
            }
        )
    return rows
