"""Batch correction through the whole pipeline, as the mean of several seeds.

multicenter  train on two samples of batch1, and label the rest of it and batch2
shifted      hide a population, then give the other half of the cells a simulated batch effect
decisions    what batch=auto does with shifted, unusual and meaningless samples
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

import dgcytof
from benchmarks.accuracy.discovery import CLUSTER_F1, FOUND, score_best_cluster
from benchmarks.common.datasets import DISCOVERY_SETS, SIMULATED_SET, get_markers, split_in_half
from benchmarks.common.tables import Row
from benchmarks.common.trials import (
    NO_DISCOVERY,
    Tables,
    TrialContext,
    TrialRunner,
    average_rows,
    run_benchmark,
)
from dgcytof.backends import select_backend
from dgcytof.simulate import shift_batch

MULTICENTER_RUNS = {
    **{f"batch={method}": method for method in ("auto", "none", "populations", "cca")},
    "auto, no batch stated": "auto",
    "auto, trained on gated cells alone": "auto",
}
SHIFTED_SAMPLES = (
    "shifted half as far",
    "shifted",
    "shifted twice as far",
    "every marker 2 higher",
    "markers of no gate 0.7 higher",
)
MEANINGLESS_SAMPLES = ("markers shuffled", "each marker shuffled among cells", "noise", "all zero")
_MARKER_INCREASE = 1.5
_MIN_POPULATION_CELLS = 2000
_SAMPLE_SIZE = 5000


def compute_f1(labels: pd.DataFrame, average: str) -> float:
    """Score the final `population`. A cell with no known population counts as ungated."""
    predicted = labels["predicted"].where(labels["status"].isin(["known", "calibrated"]), "ungated")
    return f1_score(labels["expected"], predicted, labels=labels["expected"].unique(), average=average)


def label_multicenter(context: TrialContext, seed: int, run: str) -> list[Row]:
    cells = pd.read_parquet(context.data / "labelled/multicenter.parquet")
    cells[get_markers(cells)] = np.arcsinh(cells[get_markers(cells)] / 5)
    is_reference = cells["sample"].isin(["sample01", "sample02"])
    reference, cohort = cells[is_reference], cells[~is_reference]
    model = context.train(reference.dropna() if "gated cells alone" in run else reference, seed)
    inputs = cohort.drop(columns="batch") if "no batch stated" in run else cohort
    results, labels = context.annotate(inputs, model, seed, f"batch={MULTICENTER_RUNS[run]}")
    row, is_corrected = {}, results.samples.set_index("sample")["corrected"]
    for batch, part in labels.groupby(cohort["batch"].to_numpy(str)):
        row[f"{batch.title()} F1"] = compute_f1(part, "macro")
        row[f"{batch.title()} novel, %"] = 100 * (part["status"] == "novel").mean()
        row[f"{batch.title()} corrected, %"] = 100 * is_corrected[part["sample"].unique()].mean()
    return [row]


def train_without_population(
    context: TrialContext, name: str, seed: int
) -> tuple[dgcytof.Model, pd.DataFrame, list[str]]:
    """Return one half's model, the other half, and three populations. The model lacks the first."""
    reference, cohort, _ = split_in_half(context.data, name, seed)
    sizes = pd.concat([reference, cohort])["label"].value_counts().sort_index()
    chosen = np.random.default_rng(seed).permutation(sizes.index[sizes >= _MIN_POPULATION_CELLS])[:3].tolist()
    return context.train(reference[reference["label"] != chosen[0]], seed), cohort, chosen


def shift_values(values: np.ndarray, seed: int, size: float = 1) -> np.ndarray:
    """Give each marker its own gain and background in counts, and then an offset on the arcsinh scale."""
    offset = np.random.default_rng([seed, 1]).normal(0, 0.2 * size, values.shape[1])
    return (np.arcsinh(shift_batch(5 * np.sinh(values), size, seed) / 5) + offset).astype(np.float32)


def label_shifted(context: TrialContext, name: str, seed: int) -> list[Row]:
    """One population is hidden, a second is removed from the cohort, and a third has a dim marker raised."""
    model, cells, (hidden, removed, raised) = train_without_population(context, name, seed)
    cells = cells[cells["label"] != removed].reset_index(drop=True)
    markers, is_raised = get_markers(cells), (cells["label"] == raised).to_numpy()
    levels, original = cells[is_raised][markers].median(), cells[markers].to_numpy()
    marker_index = markers.index(np.random.default_rng(seed).choice(levels.index[levels < 2]))
    changed = original.copy()
    changed[is_raised, marker_index] += _MARKER_INCREASE
    runs = {"not shifted": (changed, "auto")}
    runs |= {f"batch={method}": (shift_values(changed, seed), method) for method in ("none", "auto", "cca")}
    rows = []
    for run, (values, method) in runs.items():
        inputs = pd.DataFrame(values, columns=markers).assign(label=cells["label"])
        results, labels = context.annotate(inputs, model, seed, f"batch={method}")
        if correction := results.correction(results.samples["sample"][0]):
            values = correction.apply(select_backend("cpu"), values)
        change, cluster = (values - original)[:, marker_index], score_best_cluster(labels, hidden)
        difference = np.median(change[is_raised]) - np.median(change[~is_raised])
        row = {
            "run": run,
            "Others' weighted F1": compute_f1(labels[(labels["label"] != hidden) & ~is_raised], "weighted"),
            "Hidden: found, %": cluster[FOUND],
            "Hidden: cluster F1": cluster[CLUSTER_F1],
            "Removed: cells given it, %": 100 * (labels["predicted"] == removed).mean(),
            "Raised: difference kept, %": 100 * difference / _MARKER_INCREASE,
        }
        rows.append(row)
    return rows


def generate_unusual_samples(
    cells: pd.DataFrame, hidden: str | None, seed: int, gate_markers: Sequence[str]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield named variants of one sample's `cells`. `hidden` is any population that the model lacks."""
    rng, markers = np.random.default_rng(seed), get_markers(cells)
    cells = cells[[*markers, "label"]].sample(frac=1, random_state=seed)
    is_hidden = cells["label"] == hidden
    known, unknown = cells[~is_hidden], cells[is_hidden]
    sample = known.head(_SAMPLE_SIZE)
    is_chosen = known["label"] == rng.choice(sample["label"].dropna().to_numpy(str))
    yield "unchanged", sample
    yield "50 cells", sample.head(50)
    yield (
        "one population 10 times as common",
        known.sample(_SAMPLE_SIZE, replace=True, weights=1 + 9 * is_chosen, random_state=seed),
    )
    yield "one sorted population", known[is_chosen].head(_SAMPLE_SIZE)
    if hidden:
        yield (
            "half unknown cells",
            pd.concat([unknown[:1000], known[:1000]]).sample(frac=1, random_state=seed),
        )
        yield "one unknown population alone", unknown.head(_SAMPLE_SIZE)
    values = sample[markers].to_numpy()
    variants = {
        "shifted half as far": shift_values(values, seed, 0.5),
        "shifted": shift_values(values, seed),
        "shifted twice as far": shift_values(values, seed, 2),
        "every marker 2 higher": values + 2,
        "markers of no gate 0.7 higher": values + 0.7 * ~np.isin(markers, gate_markers),
        "markers shuffled": values[:, rng.permutation(len(markers))],
        "each marker shuffled among cells": rng.permuted(values, axis=0),
        "noise": rng.uniform(0, 6, values.shape),
        "all zero": 0 * values,
    }
    for name, variant in variants.items():
        yield name, pd.DataFrame(variant, sample.index, markers, np.float32).assign(label=sample["label"])


def label_unusual_samples(
    context: TrialContext, name: str, seed: int, with_baseline: bool = True, marker_count: int | None = None
) -> list[Row]:
    """`name` is a single-sample set, or a split whose first test sample is used. Each variant is a run.

    `marker_count` cuts a split's panel down to its first markers.
    """
    if name in (*DISCOVERY_SETS, SIMULATED_SET):
        model, cells, (hidden, *_) = train_without_population(context, name, seed)
    else:
        (reference, cells, cofactor), hidden = context.load_split(name, seed), None
        reference = reference.drop(columns=get_markers(reference)[marker_count:] if marker_count else [])
        model, cells = (
            context.train(reference, seed, cofactor=cofactor),
            cells[cells["sample"] == min(cells["sample"])],
        )
    runs = {"Right, %": ()}
    if with_baseline:
        runs["Right with batch=none, %"] = "batch=none", "alignment.withhold=false"
    rows = []
    is_gate_marker = np.isfinite(model.gate_bounds).any(axis=(0, 1))
    gate_markers = [
        channel.name for channel, is_used in zip(model.markers, is_gate_marker, strict=True) if is_used
    ]
    for variant, sample in generate_unusual_samples(cells, hidden, seed, gate_markers):
        row = {
            "variant": variant,
            "Corrected, %": 0,
            "Suspect marker, %": 0,
            "Withheld, %": 0,
            "Stopped, %": 0,
        }
        rows.append(row)
        try:
            outputs = {key: context.annotate(sample, model, seed, NO_DISCOVERY, *runs[key]) for key in runs}
        except dgcytof.InputError:
            row["Stopped, %"] = 100
            continue
        results, labels = outputs["Right, %"]
        facts = results.samples.iloc[0]
        row["Outliers, %"] = 100 * (labels["novelty"].dropna() > model.thresholds.novelty).mean()
        row["Corrected, %"], row["Suspect marker, %"] = (
            100 * facts["corrected"],
            100 * pd.notna(facts["suspect_markers"]),
        )
        row["Withheld, %"] = 100 * (facts["withheld"] == len(sample))
        for heading, (_, labels) in outputs.items():
            row[heading] = (
                100 * (labels["predicted"] == labels["expected"])[labels["expected"] != hidden].mean()
            )
    return rows


def measure_multicenter(runner: TrialRunner) -> Tables:
    trials = [
        partial(label_multicenter, seed=seed, run=run) for run in MULTICENTER_RUNS for seed in runner.seeds
    ]
    return {"multicenter": average_rows(runner.run(trials), {"run": "Run"})}


def measure_shifted(runner: TrialRunner) -> Tables:
    names = runner.select(DISCOVERY_SETS)
    trials = [partial(label_shifted, name=name, seed=seed) for name in names for seed in runner.seeds]
    return {"shifted": average_rows(runner.run(trials), {"name": "Set", "run": "Run"})}


def measure_decisions(runner: TrialRunner) -> Tables:
    names = runner.select(DISCOVERY_SETS)
    trials = [partial(label_unusual_samples, name=name, seed=seed) for name in names for seed in runner.seeds]
    return {"decisions": average_rows(runner.run(trials), {"variant": "Sample"})}


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {"multicenter": measure_multicenter, "shifted": measure_shifted, "decisions": measure_decisions}
    run_benchmark("batches", __doc__, parts, arguments)


if __name__ == "__main__":
    main()
