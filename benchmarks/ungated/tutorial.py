"""The tutorial's paths without gates, run as written, beside the shares of Nowicka et al.'s workflow."""

from __future__ import annotations

import re
import subprocess
import sys
from argparse import Namespace
from contextlib import chdir
from pathlib import Path
from typing import Any

import pandas as pd

import dgcytof
from benchmarks.common.tables import Row

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def read_published_shares(data: Path) -> pd.DataFrame:
    """Return samples x populations, in percent."""
    table = pd.read_csv(data / "cohort" / "bcrxl_published" / "percentages.csv", index_col="file")
    return table.drop(columns=["donor", "condition", "cells"])


def compute_shares(results: dgcytof.Results, published: pd.DataFrame) -> pd.DataFrame:
    """Return the percentages of `results`, laid out as `published`."""
    fractions = results.frequencies.pivot(index="sample", columns="population", values="fraction")
    files = results.samples.set_index("sample")["file"]
    return 100 * fractions.rename(index=files).reindex_like(published).fillna(0)


def run_tutorial_section(heading: str) -> None:
    text, variables = TUTORIAL.read_text().partition(f"\n## {heading}")[2], dict[str, Any](pd=pd)
    for language, code in re.findall(r"^```(bash|python) run\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(code, variables)
        else:
            script = f'dgcytof() {{ "$0" -m dgcytof "$@"; }}\n{code}'
            subprocess.run(["bash", "-euc", script, sys.executable], check=True, stdout=subprocess.DEVNULL)


def compare_with_published(options: Namespace, directory: Path) -> list[Row]:
    published = read_published_shares(options.data)
    (directory / "bcrxl").symlink_to((options.data / "cohort" / "bcrxl").resolve())
    columns = {"Published %": published.mean()}
    with chdir(directory):
        run_tutorial_section("Without gates")
        runs = {"Clusters": dgcytof.Results("labelled"), "Table": dgcytof.annotate("bcrxl", "table_model")}
        for route, results in runs.items():
            shares = compute_shares(results, published)
            columns[f"{route} %"] = shares.mean()
            columns[f"{route}: mean difference"] = (shares - published).abs().mean()
            columns[f"{route}: r"] = shares.corrwith(published)
    return pd.DataFrame(columns).rename_axis("Population").reset_index().to_dict("records")
