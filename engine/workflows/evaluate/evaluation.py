"""The files that `evaluate` writes, and the object that reads them."""

from __future__ import annotations

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgcytof.core.cells import STATUSES
from dgcytof.core.errors import InputError
from dgcytof.core.hierarchy import list_parent_gates
from dgcytof.io.atomic_write import write_json
from dgcytof.io.cells_file import encode_names, to_arrow, to_arrow_strings
from dgcytof.io.result_files import RECIPE
from dgcytof.io.safe_text import read_csv, transpose_rows, write_csv

if TYPE_CHECKING:
    import pandas as pd

    from dgcytof.core.samples import Reference
    from dgcytof.workflows.evaluate.scores import Predictions

METRICS, CURVES, SCORES, CELLS = "metrics.json", "curves.json", "scores.csv", "held_out.parquet"
FREQUENCY_ERRORS = "frequency_errors.csv"
FILES = (METRICS, CURVES, SCORES, CELLS, FREQUENCY_ERRORS, RECIPE)


class Evaluation:
    """Held-out scores. `metrics` is metrics.json, and `evaluation["macro_f1"]` one of its entries."""

    ok = True

    def __init__(self, directory: str | PathLike[str]) -> None:
        self.directory = Path(directory)
        self.metrics: dict[str, Any] = json.loads((self.directory / METRICS).read_bytes())

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    @property
    def headline(self) -> dict[str, Any]:
        """The scores by which a sweep compares its jobs."""
        scores = {}
        if "frequencies" in self.metrics:  # Absent before release 0.3.0.
            scores["error_rate"] = self["final"]["error_rate"]
            scores |= {
                f"frequency_{name}": error for name, error in self["frequencies"]["absolute_error"].items()
            }
        scores["gated_right"] = self["final"]["gated_right"]
        scores |= {name: self[name] for name in ("weighted_f1", "macro_f1", "ari", "errors")}
        if "hidden" in self.metrics:
            scores |= {"hidden": len(self["hidden"]), "found": sum(row["found"] for row in self["hidden"])}
        return scores

    @property
    def frequencies(self) -> pd.DataFrame:
        """Gated and predicted cell counts and fractions, per sample and population."""
        if "frequencies" not in self.metrics:
            raise InputError(f"{self.directory}: predates frequency errors. Run evaluate again to get them.")
        return read_csv(self.directory / FREQUENCY_ERRORS, text=("sample", "population"))

    @property
    def populations(self) -> pd.DataFrame:
        """Cells, precision, recall, F1 and ROC area per population."""
        import pandas as pd

        return pd.DataFrame(self["populations"])

    @property
    def levels(self) -> pd.DataFrame:
        """The error rate and F1 of the final labels at each level of the gate tree. Empty without a tree."""
        import pandas as pd

        return pd.DataFrame(self.metrics.get("hierarchy", {}).get("levels"))

    @property
    def gates(self) -> pd.DataFrame:
        """Cells, precision, recall and F1 of each gate of the tree, with all the cells inside it."""
        import pandas as pd

        return pd.DataFrame(self.metrics.get("hierarchy", {}).get("gates"))

    @property
    def confusion(self) -> pd.DataFrame:
        """Cells by gate (row) and best match."""
        import pandas as pd

        names = self["confusion"]["labels"]
        return pd.DataFrame(self["confusion"]["counts"], index=names, columns=names)

    @property
    def cells(self) -> pd.DataFrame:
        """Each cell of the reference, with its gate, its fold and that fold's labels."""
        import pandas as pd

        return pd.read_parquet(self.directory / CELLS)

    def figures(self) -> dict[str, Any]:
        """Return the page's figures by name."""
        from dgcytof.report import build_evaluation_figures

        return build_evaluation_figures(self.directory)

    def save_figures(self, directory: str | PathLike[str], format: str = "svg") -> list[Path]:
        from dgcytof.report import save_figures

        return save_figures(self.figures(), Path(directory), format)

    def _repr_html_(self) -> str:
        from dgcytof.report import render_evaluation_summary

        return render_evaluation_summary(self.directory)

    def __repr__(self) -> str:
        final, lines = self["final"], [self["split"]]
        if frequencies := self.metrics.get("frequencies"):
            worst = max(final["samples"], key=lambda sample: sample["error_rate"])
            absolute, relative = frequencies["absolute_error"], frequencies["relative_error"]
            lines += [
                f"population: wrong for {final['error_rate']:.2%} of a sample's cells (ungated is a class)"
                + "; at most {error_rate:.2%}, in {sample}".format(**worst) * (len(final["samples"]) > 1)
                + ".",
                "Frequency error: median {median:.3%} and 90th percentile {p90:.3%} of the sample".format(
                    **absolute
                )
                + (
                    "; {median:.1%} and {p90:.1%} of the gated count.".format(**relative) if relative else "."
                ),
            ]
        total = sum(final["status"].values())
        shares = (f"{cells / total:.1%} {status}" for status, cells in final["status"].items() if cells)
        lowest = sorted(self["populations"], key=lambda row: row["f1"])[:3]
        lines += [
            f"population: right for {final['gated_right']:.2%} of gated cells"
            + (f"; F1 of the ungated class {final['ungated']['f1']:.4f}." if final["ungated"] else "."),
            f"status: {', '.join(shares)}.",
            "best_match on {cells:,} gated cells: weighted F1 {weighted_f1:.4f}, macro F1 {macro_f1:.4f}, "
            "ARI {ari:.4f}, FMI {fmi:.4f}, V-measure {v_measure:.4f}.".format(**self.metrics),
            "Lowest F1: " + ", ".join(f"{row['population']} {row['f1']:.3f}" for row in lowest) + ".",
        ]
        lines += [
            "Gate level {level}: wrong for {error_rate:.2%} of cells; macro F1 {macro_f1:.4f}.".format(**row)
            for row in self.metrics.get("hierarchy", {}).get("levels", ())
        ]
        if hidden := self.metrics.get("hidden"):
            missed = [row["population"] for row in hidden if not row["found"]]
            lines.append(
                f"Hidden in turn, {len(hidden) - len(missed)} of {len(hidden)} populations were found"
                + (f"; not {', '.join(missed)}." if missed else ".")
            )
        lines += [f"Note: {note}" for note in self["notes"]]
        return "\n".join([*lines, f"Scores are in {self.directory / METRICS}."])


def write_evaluation(
    directory: Path,
    reference: Reference,
    fold: np.ndarray,
    predictions: Predictions,
    summary: dict[str, Any],
    curves: dict[str, Any],
) -> None:
    populations = to_arrow_strings(reference.populations)
    columns = {
        "sample": encode_names(reference.sample, to_arrow_strings(reference.samples)),
        "fold": to_arrow(fold),
        "label": encode_names(reference.label, populations),
        "best_match": encode_names(predictions.best_match, populations),
        "population": encode_names(predictions.population, populations),
        "status": encode_names(predictions.status, to_arrow_strings(STATUSES)),
    }
    if predictions.parent is not None:
        columns["parent"] = encode_names(
            predictions.parent, to_arrow_strings(list_parent_gates(reference.parents))
        )
    pq.write_table(pa.table(columns), directory / CELLS)
    frequency_rows = [
        {
            "sample": sample["sample"],
            "population": row["population"],
            "gated_cells": row["gated"][index],
            "predicted_cells": row["predicted"][index],
            "gated_fraction": row["gated"][index] / sample["cells"],
            "predicted_fraction": row["predicted"][index] / sample["cells"],
            "error": (row["predicted"][index] - row["gated"][index]) / sample["cells"],
        }
        for index, sample in enumerate(summary["final"]["samples"])
        for row in summary["frequencies"]["populations"]
    ]
    write_csv(directory / FREQUENCY_ERRORS, transpose_rows(frequency_rows))
    write_csv(directory / SCORES, transpose_rows(summary["populations"]))
    write_json(directory / CURVES, curves)
    write_json(directory / METRICS, summary)
