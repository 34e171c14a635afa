"""`cluster` and `train --table` on the GPU recover simulated populations."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from small_study import CELLS_PER_FILE, LEVELS, MARKERS, draw_counts

import dgcytof
from dgcytof.backends import selection

if selection.find_gpu_unavailable_reason():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

pytestmark = pytest.mark.gpu
COUNTS, TRUTH = draw_counts(CELLS_PER_FILE, 1)
CELLS = pd.DataFrame(COUNTS, columns=MARKERS)
SETTINGS = [
    "scale=counts",
    "report.enabled=false",
    "method.network.hidden=[16]",
    "method.network.batches=200",
]


def test_cluster_labels_on_the_gpu_that_auto_chooses_even_if_torch_cannot_use_it(monkeypatch):
    monkeypatch.setattr(selection, "MIN_GPU_EVENTS_PER_CORE", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results = dgcytof.cluster(CELLS, overrides=[*SETTINGS, f"cluster.count={len(LEVELS)}"])
    assert results.run["devices"]["backend"] == "cuda"
    assert adjusted_rand_score(TRUTH, results.cells(results.samples["sample"][0])["population"]) > 0.99


def test_a_marker_table_gives_the_populations(monkeypatch):
    if not torch.cuda.is_available():  # The simulator has no Torch device.
        monkeypatch.setattr(type(selection.select_backend("cuda")), "torch_device", "cpu")
    levels = np.array(list(LEVELS.values()))
    table = pd.DataFrame(np.select([levels > 3, levels == 0], ["+", "-"], ""), list(LEVELS), MARKERS)
    model = dgcytof.train(CELLS, table=table.rename_axis("population"), device="cuda", overrides=SETTINGS)
    results = dgcytof.annotate(CELLS, model, device="cpu", overrides=SETTINGS)
    assert np.mean(results.cells(results.samples["sample"][0])["best_match"] == TRUTH) > 0.99
