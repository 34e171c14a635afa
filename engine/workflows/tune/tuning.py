"""The files that `tune` writes, and the object that reads them."""

from __future__ import annotations

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.conf.compose import build_settings
from dgcytof.core.message_formatting import format_table
from dgcytof.io import safe_text as text
from dgcytof.io.atomic_write import write_json
from dgcytof.io.result_files import RECIPE

if TYPE_CHECKING:
    import pandas as pd

    from dgcytof.conf.method import MethodSettings

SUMMARY, BEST, TRIALS, PLOT = "tune.json", "best.yaml", "trials.csv", "search.png"
FILES = (SUMMARY, BEST, TRIALS, PLOT, RECIPE)
COLOURS = {"defaults": "#000000", "swarm": "#0072B2", "random": "#E69F00"}


class Tuning:
    """A finished search. `config` is the settings file to train with, and `summary` is tune.json."""

    ok = True

    def __init__(self, directory: str | PathLike[str]) -> None:
        self.directory = Path(directory)
        self.config = self.directory / BEST
        self.summary: dict[str, Any] = json.loads((self.directory / SUMMARY).read_bytes())

    @property
    def headline(self) -> dict[str, Any]:
        """The chosen network and its test scores, by which a sweep compares its jobs."""
        chosen = self.summary["test"][self.summary["chosen"]]
        return {
            name: chosen[name] for name in ("hidden", "penalty", "dropout", "roc_auc", "log_loss", "errors")
        }

    @property
    def trials(self) -> pd.DataFrame:
        """Each trial's network and cross-validated scores."""
        return text.read_csv(self.directory / TRIALS, text=("search", "hidden"))

    def __repr__(self) -> str:
        summary = self.summary
        rows = [
            ["", "layers", "penalty", "dropout", "ROC area", "log loss", "weighted F1", "macro F1", "errors"]
        ]
        for name, test in summary["test"].items():
            scores = (f"{test[key]:.5f}" for key in ("roc_auc", "log_loss", "weighted_f1", "macro_f1"))
            network = (test["hidden"], f"{test['penalty']:g}", test["dropout"])
            rows.append([name, *network, *scores, f"{test['errors']:.1f}"])
        lines = [
            f"On {summary['test_cells']:,} gated cells that the search never saw "
            f"(seeds averaged: {summary['repeats']}):",
            format_table(rows),
        ]
        if summary["chosen"] == "swarm":
            verdict = (
                "The swarm's best beat the defaults in cross-validation, and passed the test on these cells"
            )
        else:
            verdict = "The swarm's best was not better throughout, so the defaults are kept"
        lines.append(f"{verdict}. For `dgcytof train --config`, the settings are in {self.config}.")
        return "\n".join(lines)


def write_tuning(
    directory: Path, trials: list[dict[str, Any]], summary: dict[str, Any], method: MethodSettings
) -> None:
    import yaml

    text.write_csv(directory / TRIALS, text.transpose_rows(trials))
    (directory / BEST).write_text(yaml.safe_dump({"method": _get_method_overrides(method)}, sort_keys=False))
    _plot_trials(directory / PLOT, trials)
    write_json(directory / SUMMARY, summary)


def _get_method_overrides(method: MethodSettings) -> dict[str, Any]:
    """Return only what differs from the named method, so as not to override a later `method=`."""
    defaults, chosen = asdict(build_settings({"method.name": method.name}).method), asdict(method)
    overrides: dict[str, Any] = {"name": method.name}
    for key, value in chosen.items():
        if value != defaults[key]:
            is_section = isinstance(value, dict)
            overrides[key] = (
                {k: v for k, v in value.items() if v != defaults[key][k]} if is_section else value
            )
    return overrides


def _plot_trials(path: Path, trials: list[dict[str, Any]]) -> None:
    """Plot each trial's ROC area and log loss against its round and each searched parameter."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    grid = figure.subplots(2, 4, sharex="col", sharey="row")
    for axes, (measure, title) in zip(grid, (("roc_auc", "ROC area"), ("log_loss", "log loss")), strict=True):
        axes[0].set_ylabel(f"cross-validated {title}")
        axes[0].ticklabel_format(axis="y", useOffset=False)
        for axis, parameter in zip(axes, ("round", "layers", "penalty", "dropout"), strict=True):
            axis.spines[["top", "right"]].set_visible(False)
            axis.axhline(trials[0][measure], color=COLOURS["defaults"], lw=1, ls="--", label="defaults")
            for search, marker in (("swarm", "o"), ("random", "^")):
                points = np.array(
                    [(row[parameter], row[measure]) for row in trials if row["search"] == search]
                )
                if len(points):
                    axis.scatter(*points.T, color=COLOURS[search], marker=marker, alpha=0.75, label=search)
            if measure == "log_loss":
                axis.set_xlabel(parameter)
    grid[1, 2].set_xscale("log")
    for axis in grid[1, :2]:
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
