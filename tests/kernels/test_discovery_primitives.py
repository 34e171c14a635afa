"""Neighbours, UMAP and HDBSCAN on each back end, against SciPy, scikit-learn and umap-learn."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import HDBSCAN
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score

from dgcytof.backends import cpu, select_backend
from dgcytof.kernels.umap import build_fuzzy_graph, fit_similarity_curve


def make_blobs(sizes, dimensions, spread=8, seed=0):
    random = np.random.default_rng(seed)
    group = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = random.normal(0, spread, (len(sizes), dimensions))[group] + random.normal(
        size=(len(group), dimensions)
    )
    return points.astype(np.float32), group


@pytest.mark.parametrize(
    ("count", "dimensions", "k"), [(1, 3, 4), (65, 1, 65), (2500, 2, 10), (700, 40, 100)]
)
def test_neighbours_equal_brute_force(backend, count, dimensions, k):
    points, queries = np.split(make_blobs([count, 150, 150], dimensions)[0], [count])
    index, distance = backend.find_neighbours(points, queries, k)
    exact = cdist(queries, points)
    np.testing.assert_allclose(distance, np.sort(exact, axis=1)[:, :k], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(exact, index, axis=1), distance, rtol=1e-5, atol=1e-6)
    assert (np.diff(np.sort(index, axis=1), axis=1) > 0).all()


@given(st.integers(0, 300), st.integers(0, 40), st.integers(1, 5), st.integers(1, 20), st.integers(0, 99))
def test_neighbour_ties_are_broken_by_index(count, query_count, dimensions, k, seed):
    lattice = np.random.default_rng(seed).integers(0, 4, (count + query_count, dimensions)).astype(np.float32)
    points, queries = lattice[:count], lattice[count:]
    index, _ = select_backend("cpu").find_neighbours(points, queries, k)
    np.testing.assert_array_equal(index, np.argsort(cdist(queries, points), axis=1, kind="stable")[:, :k])


def test_neighbours_reject_non_finite_points(backend):
    points = make_blobs([100], 2)[0]
    points[7, 1] = np.nan
    with pytest.raises(ValueError, match="finite"):
        backend.find_neighbours(points, points, 3)


@pytest.mark.parametrize("selection", ["eom", "leaf"])
@pytest.mark.parametrize(("min_cluster_size", "min_samples"), [(10, 1), (10, 2), (25, 8)])
def test_hdbscan_matches_scikit_learn(backend, selection, min_cluster_size, min_samples):
    points, _ = make_blobs([300, 200, 100, 60, 30, 8], 2, spread=6)
    labels = backend.cluster_hdbscan(points, min_cluster_size, min_samples, selection)
    oracle = HDBSCAN(min_cluster_size, min_samples, cluster_selection_method=selection, copy=True)
    expected = oracle.fit_predict(points)
    assert labels.max() == expected.max() > 1
    # Core distances make ties. A point tied between two clusters goes to either, or to neither.
    assert adjusted_rand_score(labels, expected) >= (1 if min_samples <= 2 else 0.97)


def test_hdbscan_finds_clusters_of_the_minimum_size(backend):
    points = np.float32([[0, 0], [1, 0], [0, 1], [10, 10], [11, 10], [10, 11]])
    assert backend.cluster_hdbscan(points, 3, 3).tolist() in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])


def test_identical_points_share_a_label(backend):
    points = np.vstack([np.zeros((500, 4), np.float32), make_blobs([100, 100], 4)[0]])
    labels = backend.cluster_hdbscan(points, 20, 10)
    assert labels[0] >= 0 and (labels[:500] == labels[0]).all() and labels.max() == 2
    assert (backend.cluster_hdbscan(points[:500], 20, 10) == -1).all()
    assert np.isfinite(backend.embed_umap(points, 2, 15, 0.1, 0, epochs=50)).all()


def test_hdbscan_is_invariant_to_point_order():
    backend, random = select_backend("cpu"), np.random.default_rng(0)
    points, order = make_blobs([200, 150, 80], 2, spread=4)[0].round(1), random.permutation(430)
    labels = backend.cluster_hdbscan(points, 8, 6, "leaf")
    assert labels.max() > 2
    assert adjusted_rand_score(labels[order], backend.cluster_hdbscan(points[order], 8, 6, "leaf")) == 1


@pytest.mark.parametrize("count", [0, 1, 2, 4])
def test_fewer_points_than_neighbours(backend, count):
    points = make_blobs([count], 2)[0]
    embedding = backend.embed_umap(points, 3, 15, 0.1, 0)
    assert embedding.shape == (count, 3) and np.isfinite(embedding).all()
    assert backend.cluster_hdbscan(embedding, 10, 5).tolist() == [-1] * count


# In 2 dimensions, umap-learn's trustworthiness on these points is 0.89.
@pytest.mark.parametrize(("dimensions", "min_trustworthiness"), [(2, 0.88), (3, 0.9)])
def test_umap_preserves_clusters_and_neighbourhoods(backend, dimensions, min_trustworthiness):
    points, group = make_blobs([500, 300, 150, 50], 20, spread=1.5)
    embedding = backend.download(backend.embed_umap(backend.upload(points), dimensions, 15, 0.1, 0))
    assert adjusted_rand_score(group, backend.cluster_hdbscan(embedding, 30, 5)) > 0.99
    assert trustworthiness(points, embedding, n_neighbors=10) > min_trustworthiness


@pytest.mark.parametrize("seed", range(5))
def test_umap_unrolls_a_curve(backend, seed):
    angle = np.linspace(0, 6 * np.pi, 800)
    helix = np.column_stack([np.cos(angle), np.sin(angle), angle / 20]).astype(np.float32)
    assert trustworthiness(helix, backend.embed_umap(helix, 2, 10, 0.1, seed), n_neighbors=5) > 0.995


def test_umap_is_deterministic_for_any_thread_count(monkeypatch):
    backend, points = select_backend("cpu"), make_blobs([3000, 2000], 8)[0]
    monkeypatch.setattr(cpu, "count_usable_cores", lambda: 3)
    expected = backend.embed_umap(points, 2, 15, 0.1, 7, epochs=20)
    with ThreadPoolExecutor(2) as threads:
        same_seed, other_seed = threads.map(
            lambda seed: backend.embed_umap(points, 2, 15, 0.1, seed, epochs=20), (7, 8)
        )
    np.testing.assert_array_equal(same_seed, expected)
    assert not np.allclose(other_seed, expected)


UMAP_LEARN = """
import sys, numpy as np
from umap.umap_ import find_ab_params, fuzzy_simplicial_set
arrays = np.load(sys.argv[1])
index, distance = arrays["index"], arrays["distance"]
graph = fuzzy_simplicial_set(index, index.shape[1], 0, "euclidean", knn_indices=index, knn_dists=distance)[0]
np.savez(sys.argv[1], graph=graph.toarray(), curves=[find_ab_params(1, d) for d in (0, 0.01, 0.1, 0.5, 1)])
"""


@pytest.mark.skipif(not find_spec("umap"), reason="needs umap-learn")
def test_fuzzy_graph_and_curve_match_umap_learn(tmp_path):
    points = make_blobs([90, 60], 6)[0]
    points[:4] = points[4]
    index, distance = select_backend("cpu").find_neighbours(points, points, 12)
    np.savez(tmp_path / "data.npz", index=index, distance=distance)
    # As plain Python it takes seconds; compiling it takes half a minute.
    uncompiled = {**os.environ, "NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", UMAP_LEARN, tmp_path / "data.npz"], env=uncompiled, check=True)
    expected = np.load(tmp_path / "data.npz")
    head, tail, weight = build_fuzzy_graph(index, distance)
    graph = np.zeros_like(expected["graph"])
    graph[head, tail] = graph[tail, head] = weight
    np.testing.assert_allclose(graph, expected["graph"], atol=1e-3)  # Both stop their bisection early.
    curves = [fit_similarity_curve(min_dist) for min_dist in (0, 0.01, 0.1, 0.5, 1)]
    np.testing.assert_allclose(curves, expected["curves"], rtol=1e-3)
