"""A whole annotate run on the GPU gives the CPU's results."""

import numpy as np
import pandas as pd
import pytest
from small_study import CELLS_PER_FILE, annotate_cohort, train_model, write_cohort

from dgcytof.backends import selection

if selection.find_gpu_unavailable_reason():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

pytestmark = pytest.mark.gpu
SET_ASIDE = ["novel", "unassigned"]


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        ("default", []),
        ("default", ["batch=populations", f"chunk_size={CELLS_PER_FILE * 3 // 2}"]),
        ("paper", []),
    ],
)
def test_the_gpu_gives_the_cpus_labels_and_clusters(tmp_path, method, overrides):
    model, paths = train_model(method), write_cohort(tmp_path / "cohort")
    (results, cells), (expected_results, expected) = (
        annotate_cohort(paths, model, tmp_path / device, device, *overrides) for device in ("cuda", "cpu")
    )
    assert results.run["devices"]["backend"] == "cuda"
    assert len(results.clusters) and (cells["status"] == "removed").sum() == 1
    np.testing.assert_allclose(
        cells[["confidence", "novelty"]], expected[["confidence", "novelty"]], atol=1e-3
    )
    columns = ["best_match", "status", "population", "cluster"]
    actual_labels, expected_labels = (table[columns].astype(object).fillna("") for table in (cells, expected))
    is_different = (actual_labels != expected_labels).any(axis=1)
    if method == "paper":
        # It tears one population into arbitrary clusters and noise, which the last bit of a value can change.
        is_different &= ~(cells["status"].isin(SET_ASIDE) & expected["status"].isin(SET_ASIDE))
    assert is_different.mean() < 0.002
    pd.testing.assert_series_equal(results.samples["events"], expected_results.samples["events"])
