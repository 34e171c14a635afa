"""The browser and the pages that the tests of the report share."""

import json

import numpy as np
import pandas as pd
import pytest
from browsers import launch_chromium
from synthetic_run import MARKUP_NAME, build_synthetic_run

import dgcytof
from dgcytof.backends import select_backend
from dgcytof.conf.settings import Settings
from dgcytof.report import write_report
from dgcytof.simulate import simulate_cells


@pytest.fixture(scope="module")
def chromium():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def crowded_run(tmp_path_factory):
    """A synthetic run of 20 populations and 3 clusters, with its page."""
    run = build_synthetic_run(tmp_path_factory.mktemp("crowded"), populations=20, cells=2000)
    write_report(run, select_backend("cpu"), Settings())
    return run


@pytest.fixture(scope="session")
def faulty_samples(study):
    """Tables of counts, by name."""
    table = pd.DataFrame(simulate_cells(2000)[0], columns=list(study.markers))
    return {
        "sound": table,
        "dead": table.assign(CD19=np.float32(0)),
        "swapped": table.assign(CD4=table["CD8a"], CD8a=table["CD4"]),
        "bright": table.assign(CD45=table["CD45"] * np.float32(np.e)),
        "scrambled": pd.DataFrame(np.random.default_rng(0).permuted(table, axis=0), columns=table.columns),
    }


@pytest.fixture(scope="session")
def faulty_results(faulty_samples, model, tmp_path_factory):
    cells = pd.concat(
        [table.assign(sample=name) for name, table in faulty_samples.items()], ignore_index=True
    )
    out = tmp_path_factory.mktemp("faulty") / "results"
    return dgcytof.annotate(cells, model, out, device="cpu", scale="counts", discovery={"enabled": False})


@pytest.fixture(scope="session")
def large_evaluation(tmp_path_factory):
    """An evaluation of 40 gates. Gate 31 loses 40 of its 100 cells to gate 7, and 5 to gate 2."""
    directory, names = (
        tmp_path_factory.mktemp("scores"),
        [MARKUP_NAME, *(f"Gate {index}" for index in range(1, 40))],
    )
    counts = 100 * np.eye(len(names), dtype=int)
    counts[31, [31, 7, 2]] = 55, 40, 5
    precisions, recalls = np.diag(counts) / counts.sum(axis=0), np.diag(counts) / 100
    rows = [
        {"population": name, "cells": 100, "precision": precision, "recall": recall, "roc_auc": 0.9}
        | {"f1": 2 / (1 / precision + 1 / recall)}
        for name, precision, recall in zip(names, precisions, recalls, strict=True)
    ]
    metrics = dict.fromkeys(["weighted_f1", "macro_f1", "ari", "fmi", "v_measure"], 0.9) | {
        "cells": 4000,
        "split": "Split by sample.",
        "notes": [],
        "populations": rows,
        "confusion": {"labels": names, "counts": counts.tolist()},
    }
    (directory / "metrics.json").write_text(json.dumps(metrics))
    curves = {name: {"fpr": [0, 0.1, 1], "tpr": [0, 0.9, 1]} for name in names}
    (directory / "curves.json").write_text(json.dumps(curves))
    return directory
