"""A study that is small enough for the CUDA simulator, with files that need every kind of decoding."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dgcytof

sys.path.append(str(Path(__file__).parents[1] / "io"))
from builders import write_fcs

CELLS_PER_FILE = 240 if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1" else 60_000
MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD14", "CD56"]
LEVELS = {
    "CD4 T": [4, 4, 0, 0, 0, 0],
    "CD8 T": [4, 0, 4, 0, 0, 0],
    "B": [0, 0, 0, 4, 0, 0],
    "NK": [0, 0, 0, 0, 0, 4],
    "Monocytes": [0, 2, 0, 0, 5, 0],
}
"""The reference lacks the last population."""


def draw_counts(cell_count, seed, population_count=5):
    rng = np.random.default_rng(seed)
    classes = rng.choice(population_count, cell_count)
    values = np.abs(rng.normal(np.array(list(LEVELS.values()))[classes], 0.4))
    return (5 * np.sinh(values)).astype(np.float32), np.array(list(LEVELS))[classes]


def train_model(method):
    counts, labels = draw_counts(3000, 0, population_count=4)
    overrides = ["method.network.batches=300", "method.network.hidden=[16]", "scale=counts"]
    overrides += ["method.network.steps=4"] if method == "default" else ["method.network.learning_rate=0.02"]
    reference = pd.DataFrame(counts, columns=MARKERS).assign(label=labels)
    return dgcytof.train(reference, method=method, device="cpu", overrides=overrides)


def write_cohort(directory):
    """Write a big-endian file with an event that is not finite, an integer one, and two others."""
    counts = [draw_counts(CELLS_PER_FILE, seed)[0] for seed in range(1, 5)]
    counts[0][5, 2] = np.nan
    write_fcs(directory / "big_endian.fcs", counts[0], MARKERS, dtype=">f4")
    write_fcs(directory / "integers.fcs", counts[1].round(), MARKERS, dtype="<u2")
    spilled = counts[2].copy()
    spilled[:, 1] += 0.2 * spilled[:, 0]
    write_fcs(directory / "spilled.fcs", spilled, MARKERS, keywords={"$SPILLOVER": "2,CD3,CD4,1,0.2,0,1"})
    pd.DataFrame(counts[3] * 2, columns=MARKERS).to_parquet(directory / "table.parquet")
    return sorted(directory.iterdir())


def annotate_cohort(paths, model, output_directory, device, *overrides):
    """Return the results, and all samples' cells as one table."""
    settings = ["scale=counts", "cofactor=5", "report.enabled=false", *overrides]
    results = dgcytof.annotate(paths, model, out=output_directory, device=device, overrides=settings)
    return results, pd.concat([results.cells(name) for name in results.samples["sample"]], ignore_index=True)
