"""What a model keeps of its reference's gates and cells, and how gates follow a sample."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dgcytof
from dgcytof.stages.classification.gates import MARGIN, find_gate_bounds
from dgcytof.stages.classification.synthesis import synthesise_cells

MARKERS = ["CD3", "CD4", "CD45RA", "CCR7", "CD38"]


def test_a_gate_has_bounds_only_on_the_markers_that_set_it_apart():
    values = np.random.default_rng(0).uniform(0, 5, (6000, 4)).astype(np.float32)
    classes = np.where(values[:, 0] < 2, 0, np.where(values[:, 2] > 3, 1, 2))
    bounds = find_gate_bounds(values, classes, 3)
    actual = {tuple(index): bounds[tuple(index)] for index in np.argwhere(np.isfinite(bounds))}
    lower, upper = {(1, 0, 0): 2, (1, 0, 2): 3, (2, 0, 0): 2}, {(0, 1, 0): 2, (2, 1, 2): 3}
    expected = {key: level - MARGIN for key, level in lower.items()}
    assert actual == pytest.approx(expected | {key: level + MARGIN for key, level in upper.items()}, abs=0.06)


@given(st.integers(0, 2**32 - 1), st.integers(16, 400))
def test_synthetic_cells_copy_no_value_and_stay_in_their_stratums_range(seed, count):
    rng = np.random.default_rng(seed)
    strata = np.arange(2 * count) % 2
    values = rng.normal(10 * strata[:, None], 1, (2 * count, 3))
    synthetic = synthesise_cells(values, strata, rng)
    assert not np.isin(synthetic, values).any()
    for rows in (strata == 0, strata == 1):
        assert (synthetic[rows].min(0) >= values[rows].min(0)).all()
        assert (synthetic[rows].max(0) <= values[rows].max(0)).all()


def test_synthetic_cells_keep_the_distribution():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5000, 6)) @ rng.normal(size=(6, 6)) + 4 * (rng.random((5000, 1)) < 0.3)
    synthetic = synthesise_cells(values, np.zeros(5000, int), rng)
    assert stats.ks_2samp(values, synthetic, method="asymp").statistic.max() < 0.02
    np.testing.assert_allclose(np.corrcoef(synthetic.T), np.corrcoef(values.T), atol=0.03)


def draw_sample(name, shift, gates_follow, seed):
    """CD45RA has two modes with a shallow valley, which `shift` moves. The lab's cut may move with it."""
    rng = np.random.default_rng(seed)
    is_t, is_bright = rng.random((2, 6000)) < [[0.7], [0.5]]
    values = rng.normal(2, 0.4, (6000, len(MARKERS)))
    values[:, 0] += 3 * is_t
    values[:, 2] += 1.8 * is_bright + shift
    is_naive = values[:, 2] > 2.9 + shift * gates_follow
    label = np.where(is_t, np.where(is_naive, "Naive", "Memory"), "Other")
    return pd.DataFrame(values, columns=MARKERS).assign(sample=name, label=label)


@pytest.mark.parametrize("gates_follow", [True, False])
def test_gates_follow_a_sample_only_if_they_did_in_the_reference(gates_follow):
    shifts = [-0.2, 0, 0.2]
    reference = pd.concat(
        draw_sample(f"s{seed}", shift, gates_follow, seed) for seed, shift in enumerate(shifts)
    )
    cells, errors = draw_sample("new", 0.35, gates_follow, 9), []
    for adapts in (True, False):
        overrides = ["scale=arcsinh", "method.network.batches=600", f"method.adapt_gates={adapts}"]
        model = dgcytof.train(reference, overrides=overrides)
        results = dgcytof.annotate(cells[MARKERS], model, overrides=["scale=arcsinh", "report.enabled=false"])
        labels = results.cells(results.samples["sample"][0])["population"].astype(object)
        errors.append(np.mean(labels.to_numpy() != cells["label"].to_numpy()))
    assert errors[0] < errors[1] / 2 if gates_follow else errors[0] <= errors[1] < 0.01
