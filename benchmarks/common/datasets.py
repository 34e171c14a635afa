"""The public gated data sets and their splits, as tables of markers on the arcsinh scale.

After its markers a table has `label`, which is null for an ungated cell, and may have `sample`.
"""

from __future__ import annotations

import os
from argparse import ArgumentParser
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

MIN_TEST_CELLS = 100
"""A population is hidden or enlarged only if the test cells include this many of it."""
METADATA_COLUMNS = ("label", "sample", "batch", "donor")

SINGLE_SAMPLE_SETS = {
    "levine13": ("labelled/levine13.parquet", None),
    "levine32": ("labelled/levine32.parquet", None),
    "bendall_basal": ("gates/bendall_basal", "gates/bendall_basal_panel.csv"),
    "multicenter": ("labelled/multicenter.parquet", None),
}
"""Each set's path and panel. All of a set's cells are treated as one sample."""
SIMULATED_SET = "simulated"
"""A single-sample set whose populations lie so far apart that a shift changes almost no label."""
DISCOVERY_SETS = ("levine13", "levine32", "bendall_basal")


class Study(NamedTuple):
    """Without a `transform`, values become arcsinh(x / cofactor). `fraction` of the cells are used."""

    path: str
    cofactor: float = 5
    transform: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    fraction: float = 1


STUDIES = {
    "levine32": Study("labelled/levine32.parquet", transform=lambda values: values),
    "poised": Study("donors/poised.parquet"),
    "covid": Study("donors/covid.parquet", 150),
    "hipc": Study("donors/hipc.parquet", transform=lambda values: values.clip(lower=0) / 600),
    "flowcyt": Study("donors/flowcyt.parquet", 500),
    "multicenter": Study("labelled/multicenter.parquet", fraction=0.25),
}

# A split is named by its study and the samples of its reference. The study's other samples are its cohort.
MAIN_SPLITS = (
    "levine32: H1",
    "levine32: H2",
    "poised: P015_Pea, P015_Un",
    "covid: donor02, donor06, donor10",
    "hipc: Stanford_1A",
    "hipc: Stanford_1A, Stanford_2A, UCLA_1A",
    "flowcyt: Case_1, Case_2, Case_3",
)
FURTHER_SPLITS = (
    "poised: P042_Pea, P042_Un",
    "covid: donor03, donor09",
    "covid: donor05",
    "hipc: Yale_1A, Yale_2A",
    "hipc: UCLA_1A",
    "flowcyt: Case_4, Case_5",
    "multicenter: sample01, sample02",
)


class Split(NamedTuple):
    reference: pd.DataFrame
    cohort: pd.DataFrame
    cofactor: float = 5


def add_data_option(parser: ArgumentParser) -> None:
    default = os.environ.get("DGCYTOF_DATA", "../shared/data")
    parser.add_argument("--data", type=Path, default=default, help="the directory of public data sets")


def get_markers(cells: pd.DataFrame) -> list[str]:
    return list(cells.select_dtypes(np.float32))


@cache
def load_single_sample(data: Path, name: str) -> pd.DataFrame:
    from dgcytof.conf.settings import Settings
    from dgcytof.io.gates.reference import read_reference
    from dgcytof.simulate import simulate_reference

    if name == SIMULATED_SET:
        reference = simulate_reference(40_000)
    else:
        path, panel = SINGLE_SAMPLE_SETS[name]
        reference = read_reference([data / path], Settings(), data / panel if panel else None)
    cells = pd.DataFrame(reference.values, columns=[channel.marker for channel in reference.markers])
    return cells.assign(label=np.array([*reference.populations, None])[reference.label])


def split_in_half(data: Path, name: str, seed: int, with_ungated: bool = False) -> Split:
    cells = load_single_sample(data, name)
    cells = (cells if with_ungated else cells.dropna()).sample(frac=1, random_state=seed)
    return Split(cells.iloc[::2], cells.iloc[1::2])


@cache
def load_study(data: Path, name: str) -> pd.DataFrame:
    """Return the markers and METADATA_COLUMNS, with each sample's cells adjacent."""
    study = STUDIES[name]
    cells = pd.read_parquet(data / study.path)
    if study.fraction < 1:
        cells = cells.sample(frac=study.fraction, random_state=0)
    markers = get_markers(cells)
    values = (
        study.transform(cells[markers]) if study.transform else np.arcsinh(cells[markers] / study.cofactor)
    )
    cells = pd.concat([values.astype(np.float32), cells.filter(METADATA_COLUMNS).astype(object)], axis=1)
    return cells.sort_values("sample", kind="stable", ignore_index=True)


def split_by_sample(data: Path, split: str, with_batches: bool = False) -> Split:
    """The cohort has only the reference's classes. `with_batches` keeps any `batch` and `donor` columns."""
    name, samples = split.split(": ")
    cells = load_study(data, name)
    if not with_batches:
        cells = cells.drop(columns=["batch", "donor"], errors="ignore")
    is_reference, classes = cells["sample"].isin(samples.split(", ")), cells["label"].fillna("")
    cohort = cells[~is_reference & classes.isin(classes[is_reference].unique())]
    return Split(cells[is_reference], cohort, STUDIES[name].cofactor)


def load_split(data: Path, name: str, seed: int, with_batches: bool = False) -> Split:
    """`name` is a split by sample, or a single-sample set, whose gated cells are split in half."""
    if name in SINGLE_SAMPLE_SETS:
        return split_in_half(data, name, seed)
    return split_by_sample(data, name, with_batches)


def list_large_populations(cohort: pd.DataFrame) -> list[str]:
    sizes = cohort["label"].value_counts()
    return sorted(sizes.index[sizes >= MIN_TEST_CELLS])
