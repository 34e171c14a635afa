"""Dead and swapped markers in another donor's sample, and false flags on sound samples.

One test sample of each split is copied many times, and each copy gets one fault: each marker in turn is set
to zero, or to background noise, and some pairs are swapped. A count is wrong if it is given, and differs from
the sound copy's by more than 10% and 5 cells. Sound samples include patients who lack populations, and
shifted, dim, sorted and small samples.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.batches import shift_values
from benchmarks.common.datasets import FURTHER_SPLITS, MAIN_SPLITS, get_markers
from benchmarks.common.tables import Row
from benchmarks.common.trials import (
    NO_DISCOVERY,
    Tables,
    Trial,
    TrialContext,
    TrialRunner,
    average_rows,
    run_benchmark,
)

WRONG_COUNT, FLAGGED = "A wrong count, %", "Flagged, %"
_SAMPLE_SIZE = 5000
_RANDOM_SWAP_COUNT = 10
_SHIFTED_SWAP_COUNT = 4
_VARIANT_COUNT = 6
_MIN_LINEAGE_RANGE = 2.0
_MIN_REMAINING_CELLS = 500


class Case(NamedTuple):
    """A broken case's counts are compared with those of the case at `sound_index`."""

    kind: str
    cells: pd.DataFrame
    broken_markers: tuple[str, ...] = ()
    sound_index: int = 0


def generate_broken_cases(sample: pd.DataFrame, shifted: pd.DataFrame, seed: int) -> Iterator[Case]:
    rng, markers = np.random.default_rng(seed), get_markers(sample)
    for marker in markers:
        background = rng.choice(np.sort(sample[marker])[: len(sample) // 4], len(sample))
        yield Case("zero", sample.assign(**{marker: np.float32(0)}), (marker,))
        yield Case("background only", sample.assign(**{marker: background}), (marker,))
    pairs = [
        ("random pair swapped", rng.choice(markers, 2, replace=False).tolist())
        for _ in range(_RANDOM_SWAP_COUNT)
    ]
    pairs += [
        ("CD4 and CD8 swapped", ["CD4", name]) for name in ("CD8", "CD8a") if {"CD4", name} <= set(markers)
    ]
    for kind, pair in pairs:
        yield Case(kind, _swap_markers(sample, *pair), tuple(pair))
    for _, pair in pairs[-_SHIFTED_SWAP_COUNT:]:
        yield Case("swapped, in a shifted sample", _swap_markers(shifted, *pair), tuple(pair), sound_index=1)


def _swap_markers(cells: pd.DataFrame, first: str, second: str) -> pd.DataFrame:
    return cells.assign(**{first: cells[second], second: cells[first]})


def generate_unusual_cases(sample: pd.DataFrame) -> Iterator[Case]:
    medians = sample.groupby("label")[get_markers(sample)].median()
    for marker in medians.max().nlargest(_VARIANT_COUNT).index:
        yield Case(
            "one marker 4 times dimmer", sample.assign(**{marker: np.arcsinh(np.sinh(sample[marker]) / 4)})
        )
    for population in sample["label"].value_counts().index[:_VARIANT_COUNT]:
        yield Case("one sorted population", sample[sample["label"] == population])
    for index in range(_VARIANT_COUNT):
        yield Case("150 cells", sample[150 * index : 150 * (index + 1)])


def generate_lacking_cases(sample: pd.DataFrame) -> Iterator[Case]:
    """Remove each of the largest populations, and then all the populations that carry one marker."""
    medians = sample.groupby("label")[get_markers(sample)].median()
    is_positive = (medians > (medians.min() + medians.max()) / 2).loc[
        :, medians.max() - medians.min() > _MIN_LINEAGE_RANGE
    ]
    lineages = dict.fromkeys(tuple(medians.index[is_positive[marker]]) for marker in is_positive)
    groups = [
        ("lacks a population", (name,)) for name in sample["label"].value_counts().index[:_VARIANT_COUNT]
    ]
    for kind, populations in groups + [
        ("lacks every population with some marker", names) for names in lineages
    ]:
        if len(remaining := sample[~sample["label"].isin(populations)]) >= _MIN_REMAINING_CELLS:
            yield Case(kind, remaining)


def label_cases(context: TrialContext, name: str, seed: int) -> list[Row]:
    reference, cohort, cofactor = context.load_split(name, seed)
    model = context.train(reference, seed, cofactor=cofactor)
    marker_names = {channel.name: channel.marker for channel in model.markers}
    cohort = cohort[[*marker_names, "label", "sample"]].sample(frac=1, random_state=seed)
    samples = [cells.head(_SAMPLE_SIZE) for _, cells in cohort.groupby("sample")]
    sample = samples.pop(seed % len(samples))
    shifted = sample.copy()
    shifted[list(marker_names)] = shift_values(sample[list(marker_names)].to_numpy(), seed)
    cases = [
        Case("as measured", sample),
        Case("shifted", shifted),
        *(Case("as measured", item) for item in samples),
    ]
    cases += [
        *generate_lacking_cases(sample),
        *generate_unusual_cases(sample),
        *generate_broken_cases(sample, shifted, seed),
    ]
    table = pd.concat([case.cells.assign(sample=f"case{index}") for index, case in enumerate(cases)])
    results = context.annotate(table, model, seed, NO_DISCOVERY, f"cofactor={cofactor}")[0]
    counts = results.frequencies.pivot(index="sample", columns="population", values="cells").astype(float)
    counts, facts = counts.drop(columns=["ungated", "unassigned"]), results.samples.set_index("sample")
    rows = []
    for index, case in enumerate(cases):
        own_counts, suspects = counts.loc[f"case{index}"], facts["suspect_markers"][f"case{index}"]
        suspects = set() if pd.isna(suspects) else set(suspects.split("; "))
        is_flagged = bool(suspects) or own_counts.isna().any()
        row = {"kind": case.kind, "markers": "/".join(case.broken_markers), FLAGGED: 100 * is_flagged}
        if case.broken_markers:
            sound_counts = counts.loc[f"case{case.sound_index}"]
            has_wrong_count = (abs(own_counts - sound_counts) > 0.1 * sound_counts + 5).any()
            expected = {marker_names[column] for column in case.broken_markers}
            row |= {
                "Its markers named, %": 100 * (expected <= suspects),
                "Another marker named, %": 100 * bool(suspects - expected),
                WRONG_COUNT: 100 * has_wrong_count,
                "A wrong count and no flag, %": 100 * (has_wrong_count and not is_flagged),
            }
        rows.append(row | {"Counts left empty, %": 100 * own_counts.isna().mean()})
    return rows


def plan_trials(runner: TrialRunner) -> list[Trial]:
    names = runner.select(MAIN_SPLITS + FURTHER_SPLITS)
    return [partial(label_cases, name=name, seed=seed) for seed in runner.seeds for name in names]


def measure_faults(runner: TrialRunner) -> Tables:
    trials = runner.run(plan_trials(runner))
    is_broken = trials["markers"] != ""
    broken, sound = trials[is_broken], trials[~is_broken].dropna(axis=1)
    misses = broken[broken[WRONG_COUNT] > 0].groupby(["name", "kind"], sort=False)["markers"].unique()
    return {
        "broken samples": average_rows(broken, {"kind": "Fault"}, "Samples"),
        "broken samples by reference": average_rows(broken, {"name": "Reference"}, "Samples"),
        "sound samples": average_rows(sound, {"kind": "Sample"}, "Samples"),
        "false flags": average_rows(
            sound[sound[FLAGGED] > 0].drop(columns=FLAGGED),
            {"name": "Reference", "kind": "Sample"},
            "Samples",
        ),
        "wrong counts": [
            {"Reference": name, "Fault": kind, "Markers": ", ".join(markers)}
            for (name, kind), markers in misses.items()
        ],
    }


def main(arguments: Sequence[str] | None = None) -> None:
    run_benchmark("broken_samples", __doc__, {"faults": measure_faults}, arguments, seed_count=1)


if __name__ == "__main__":
    main()
