import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import zscore

from dgcytof.backends import select_backend
from dgcytof.core.model import Curves
from dgcytof.stages.alignment.cca import NEIGHBOURS, compute_canonical_vectors, find_anchors
from dgcytof.stages.alignment.correction import Correction
from dgcytof.stages.alignment.landmarks import QUANTILES, LandmarkRegression, compute_landmarks

CPU = select_backend("cpu")
seeds = st.integers(0, 2**32 - 1)


def draw_populations(rng, cells=3000, count=6, markers=4):
    label = rng.integers(count, size=cells)
    values = rng.uniform(0.5, 5, (count, markers))[label] + rng.normal(0, 0.3, (cells, markers))
    return values.astype(np.float32), label


@given(seeds, st.integers(0, 200))
def test_landmarks_are_each_populations_quantiles(seed, cells):
    values, label = draw_populations(np.random.default_rng(seed), cells)
    landmarks = compute_landmarks(values, label - 1, 5)
    assert landmarks.sizes.tolist() == [np.sum(label == index) for index in range(1, 6)]
    for index in np.flatnonzero(landmarks.sizes):
        expected = np.quantile(values[label == index + 1], QUANTILES + 1e-9, axis=0, method="inverted_cdf")
        # Lifting a population clear of the others costs a few bits of float32.
        np.testing.assert_allclose(landmarks.levels[:, index], expected.T, atol=1e-4)


def test_apply_interpolates_and_then_shifts_by_a_constant(backend):
    rng = np.random.default_rng(0)
    curves = Curves(np.float32([0, -1]), np.float32([0.5, 1]), rng.normal(size=(2, 7)).astype(np.float32))
    values = rng.uniform(-5, 12, (500, 2)).astype(np.float32)
    moved = Correction(curves).apply(backend, values)
    for marker, column in enumerate(values.T):
        knots = curves.start[marker] + curves.step[marker] * np.arange(7)
        np.testing.assert_allclose(
            moved[:, marker], column + np.interp(column, knots, curves.values[marker]), atol=1e-5
        )


@given(seeds)
def test_a_fit_to_any_landmarks_is_finite_and_keeps_order(seed):
    rng = np.random.default_rng(seed)
    regression = LandmarkRegression(compute_landmarks(*draw_populations(rng), 6), np.zeros(4))
    values, label = draw_populations(rng, int(rng.integers(0, 300)))
    correction = regression.fit_correction(
        compute_landmarks(values * 10 ** rng.uniform(-2, 3), label, 6), rng.random(6)
    )
    moved = correction.apply(CPU, np.linspace([-40] * 4, [40] * 4, 500))
    assert np.isfinite(moved).all()
    assert np.diff(moved, axis=0).min() > -1e-4


def test_a_fit_undoes_gains_and_outvotes_a_changed_population():
    values, label = draw_populations(np.random.default_rng(0), 20_000, count=20)
    regression = LandmarkRegression(compute_landmarks(values, label, 20), values.min(axis=0))
    changed = values + 1.5 * (label == 0)[:, None]
    seen = np.arcsinh(np.sinh(changed) * [0.5, 1, 2, 3]).astype(np.float32)
    left = (
        regression.fit_correction(compute_landmarks(seen, label, 20), np.ones(20)).apply(CPU, seen) - values
    )
    assert np.abs(left[label > 0]).mean() < 0.03
    assert left[label == 0].mean(axis=0) == pytest.approx([1.5] * 4, abs=0.1)


def test_canonical_vectors_equal_the_svd_of_the_whole_matrix():
    rng = np.random.default_rng(0)
    first, second = draw_populations(rng, 150)[0], draw_populations(rng, 120)[0]
    left, _, right = np.linalg.svd(zscore(first.astype(float)) @ zscore(second.astype(float)).T)
    ours = compute_canonical_vectors(first, second)
    cosines = 1 - cdist(left[:, :4], right[:4].T, "cosine")
    np.testing.assert_allclose(ours[0] @ ours[1].T, cosines, atol=1e-5)


def test_anchors_are_the_mutual_nearest_neighbours(backend):
    values = draw_populations(np.random.default_rng(0), 400)[0]
    first, second = values[:250], values[250:] + 1
    distance = cdist(*compute_canonical_vectors(first, second))
    near = [distance.argsort(axis).argsort(axis) < NEIGHBOURS for axis in (0, 1)]
    expected = set(zip(*np.nonzero(near[0] & near[1]), strict=True))
    assert len(expected) > 100
    assert set(zip(*find_anchors(backend, first, second), strict=True)) == expected
