"""Ranks, correlations and thresholds on each back end, against SciPy's pairwise ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from random_models import SIMULATED, random_counts
from scipy import stats

from dgcytof.core.cells import NONE
from dgcytof.stages.classification.calibration import (
    calibrate_cells,
    compute_homology,
    compute_rank_sums,
    compute_targets,
)


def spearman(cells):
    return stats.spearmanr(cells, axis=1).statistic


def calibrate(backend, values, sums):
    return backend.download(calibrate_cells(backend, values, sums)[0])


def make_populations(markers, each):
    """Three populations with ties, and cells to calibrate that resemble them. None is constant."""
    random = np.random.default_rng(markers)
    population = np.arange(4 * each, dtype=np.int16) % 3
    values = (random.normal(0, 1, (3, markers))[population] + random.normal(size=(4 * each, markers))).round(
        1
    )
    values[values.min(axis=1) == values.max(axis=1), 0] += 1
    return values.astype(np.float32)[each:], population[each:], values.astype(np.float32)[:each]


@pytest.mark.parametrize("markers", [2, 3, 13, 32, 33] + ([128] if SIMULATED else [64, 100, 128]))
def test_ranks_thresholds_and_correlations_equal_scipy(backend, markers):
    known, population, aside = make_populations(markers, each=3 if SIMULATED else 50)
    ranks = (backend.download(backend.compute_ranks(aside)[0]) + markers + 1) / 2
    np.testing.assert_array_equal(ranks, stats.rankdata(aside, axis=1))

    sums = compute_rank_sums(backend, known, population, 3)
    within = [spearman(known[population == index]) for index in range(3)]
    thresholds = np.array([pairs[np.triu_indices(len(pairs), 1)].mean() for pairs in within])
    np.testing.assert_allclose(compute_homology(sums), thresholds, rtol=0, atol=1e-6)

    across = spearman(np.vstack([aside, known]))[: len(aside), len(aside) :]
    means = np.column_stack([across[:, population == index].mean(axis=1) for index in range(3)])
    _, correlation = backend.correlate(aside, compute_targets(sums)[0], np.full(3, -2, np.float32))
    np.testing.assert_allclose(backend.download(correlation), means.max(axis=1), rtol=0, atol=1e-6)

    beaten = np.where(means > thresholds, means, -np.inf)
    expected = np.where(np.isfinite(beaten.max(axis=1)), beaten.argmax(axis=1), NONE)
    no_tie = (abs(means - thresholds).min(axis=1) > 1e-6) & (np.diff(np.sort(means)).min(axis=1) > 1e-6)
    np.testing.assert_array_equal(calibrate(backend, aside, sums)[no_tie], expected[no_tie])


@settings(max_examples=5 if SIMULATED else 100)
@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, max_side=8 if SIMULATED else 70),
        # A GPU may flush subnormal numbers to zero.
        elements=st.floats(width=32, allow_nan=False, allow_subnormal=False)
        | st.sampled_from([0.0, -0.0, 1.0]),
    )
)
def test_any_values_are_ranked_as_by_scipy(backend, values):
    ranks = (backend.download(backend.compute_ranks(values)[0]) + values.shape[1] + 1) / 2
    np.testing.assert_array_equal(ranks, stats.rankdata(values, axis=1))


def test_a_constant_cell_is_neither_summed_nor_returned(backend):
    values = np.float32([[1, 2, 3], [3, 2, 1], [0, 0, 0], [1, 3, 2], [5, 5, 5]])
    sums = compute_rank_sums(backend, values, np.int16([0, 0, 0, NONE, 0]), 1)
    assert sums.counts.tolist() == [2]
    assert compute_homology(sums) == pytest.approx([-1])
    assert calibrate(backend, values, sums).tolist() == [0, 0, NONE, 0, NONE]


def test_no_cell_is_returned_to_a_population_of_fewer_than_two(backend):
    values = np.float32([[1, 2, 3], [1, 2, 3]])
    sums = compute_rank_sums(backend, values, np.int16([0, NONE]), 2)
    assert np.isnan(compute_homology(sums)).all()
    assert calibrate(backend, values, sums).tolist() == [NONE, NONE]
    assert calibrate(backend, values[:0], sums).shape == (0,)


def test_sums_of_chunks_add_up_exactly(backend):
    cells = 40 if SIMULATED else 5000
    values, population = random_counts(cells, 7), np.arange(cells, dtype=np.int16) % 3
    whole = compute_rank_sums(backend, backend.upload(values), backend.upload(population), 3)
    chunks = np.split(np.random.default_rng(0).permutation(cells), [0, 1, 17])
    parts = [compute_rank_sums(backend, values[rows], population[rows], 3) for rows in chunks]
    np.testing.assert_array_equal(sum(part.sums for part in parts), whole.sums)
    np.testing.assert_array_equal(sum(part.counts for part in parts), whole.counts)
