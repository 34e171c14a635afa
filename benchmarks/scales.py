"""How often the scale check stops sound inputs, and how often it misses inputs on another scale.

    python -m benchmarks.scales [--data ../shared/data] [--labels]

Each study's first and last sample is the reference in turn, and every other sample is an input.
--labels trains the models, and reports how many labels change in the inputs that pass.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

import dgcytof
from benchmarks.common.datasets import add_data_option
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.cohort import open_samples
from dgcytof.io.gates.reference import read_reference
from dgcytof.simulate import shift_batch

STUDIES = ["labelled/levine13", "labelled/levine32", "labelled/multicenter"]
STUDIES += [f"donors/{name}" for name in ("poised", "covid", "flowcyt", "hipc")]
CELL_COUNT = 3000
OTHER_SCALES: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    **{
        f"cofactor x {factor:.3g}": lambda x, cofactor, factor=factor: np.arcsinh(np.sinh(x) / factor)
        for factor in (1 / 30, 1 / 5, 3, 10, 30, 100)
    },
    "log10": lambda x, cofactor: np.log10(1 + cofactor * np.sinh(x).clip(0)),
    "log1p": lambda x, cofactor: np.log1p(cofactor * np.sinh(x).clip(0)),
    "log2": lambda x, cofactor: np.log2(1 + cofactor * np.sinh(x).clip(0)),
    "4.5 decades": lambda x, cofactor: (x + 1) / 2.3,
    "1,024 channels": lambda x, cofactor: (x + 1) * 110,
    "arcsinh x 0.5": lambda x, cofactor: x * 0.5,
    "arcsinh x 1.5": lambda x, cofactor: x * 1.5,
    "arcsinh x 100": lambda x, cofactor: x * 100,
    "arcsinh twice": lambda x, cofactor: np.arcsinh(x / 5),
}


def generate_sound_inputs(
    values: np.ndarray, label: np.ndarray, seed: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield arcsinh-scale inputs that must not stop."""
    head = values[:CELL_COUNT]
    yield "another sample", head
    for size in (1, 2):
        offsets = np.random.default_rng(seed).normal(0, 0.2 * size, head.shape[1])
        yield f"batch shift x {size}", np.arcsinh(shift_batch(5 * np.sinh(head), size, seed) / 5) + offsets
    yield "one dead marker", head * (np.arange(head.shape[1]) != np.argsort(-head.mean(axis=0))[seed % 4])
    yield "every marker + 2", head + 2
    yield "0.7 x - 0.5", 0.7 * head - 0.5
    for code in np.flatnonzero(np.bincount(label + 1)[1:] >= 100):
        yield "one sorted population", values[label == code][:CELL_COUNT]


def create_model_stub(study: Any, reference: Any) -> Any:
    """Return the fields of a model that the readers use."""
    return SimpleNamespace(
        markers=study.markers, cofactor=study.cofactor, reference=reference, spillover_overrides={}, path=None
    )


def is_stopped(table: pd.DataFrame, model: Any) -> bool:
    with tempfile.TemporaryDirectory() as staging:
        try:
            open_samples([table], model, Settings(), Path(staging))
        except InputError:
            return True
    return False


def predict_labels(table: pd.DataFrame, model: Any) -> np.ndarray:
    results = dgcytof.annotate(table, model, overrides=["report.enabled=false", "discovery.enabled=false"])
    cells = results.cells(results.samples["sample"][0])
    return cells["best_match"].to_numpy(object) if (cells["status"] != "withheld").any() else np.array([])


def measure_study(path: Path, with_labels: bool) -> Iterator[dict[str, Any]]:
    study = read_reference([path], Settings())
    order = np.random.default_rng(0).permutation(len(study.label))
    values, label, cofactor = study.values[order], study.label[order], study.cofactor
    sample = study.sample[order] if len(study.samples) > 1 else order % 2
    names = [channel.name for channel in study.markers]
    for reference_sample in (0, sample.max()):
        rows = np.flatnonzero(sample == reference_sample)[:25_000]
        reference = SimpleNamespace(values=values[rows], label=label[rows])
        model = create_model_stub(study, reference)
        if with_labels:
            gated = pd.DataFrame(values[rows], columns=names).assign(label=label[rows] + 1)
            model = dgcytof.train(gated, overrides=[f"cofactor={cofactor}", "method.network.batches=1000"])
        for index in np.setdiff1d(sample, [reference_sample]).tolist():
            own_values = values[sample == index]
            for name, inputs in generate_sound_inputs(own_values, label[sample == index], index):
                yield {
                    "kind": "sound",
                    "input": name,
                    "stopped": is_stopped(pd.DataFrame(inputs, columns=names), model),
                }
                if name in ("another sample", "one sorted population", "batch shift x 2"):
                    raw = pd.DataFrame(cofactor * np.sinh(inputs), columns=names)
                    yield {"kind": "sound", "input": f"{name}, counts", "stopped": is_stopped(raw, model)}
            head = pd.DataFrame(own_values[:CELL_COUNT], columns=names)
            expected = predict_labels(head, model) if with_labels else np.array([])
            for name, transform in OTHER_SCALES.items():
                table = pd.DataFrame(transform(head.to_numpy(), cofactor), columns=names)
                row = {"kind": "other scale", "input": name, "stopped": is_stopped(table, model)}
                if with_labels and not row["stopped"]:
                    actual = predict_labels(table, model)
                    row["withheld"] = not len(actual)
                    row["same_labels"] = (
                        np.mean(actual == expected) if len(actual) == len(expected) > 0 else np.nan
                    )
                yield row
            for factor in (1 / 30, 30):
                transformed = SimpleNamespace(
                    values=np.arcsinh(np.sinh(reference.values) / factor), label=reference.label
                )
                other_model = create_model_stub(study, transformed)
                stopped = is_stopped(cofactor * np.sinh(head), other_model)
                yield {
                    "kind": "other scale",
                    "input": f"counts; reference's cofactor x {factor:.2g}",
                    "stopped": stopped,
                }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_data_option(parser)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--labels", action="store_true")
    options = parser.parse_args(arguments)
    trials = pd.DataFrame(
        row
        for name in options.studies
        for row in measure_study(options.data / f"{name}.parquet", options.labels)
    )
    statistics = {"stopped": ["size", "sum"]} | (
        {"withheld": ["sum"], "same_labels": ["median", "min"]} if options.labels else {}
    )
    print(trials.groupby(["kind", "input"], sort=False).agg(statistics).round(3).to_string())


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
