"""The reductions to two dimensions of Tables 4 and 5, and how faithful each is."""

from __future__ import annotations

import numpy as np
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA, FactorAnalysis, FastICA
from sklearn.linear_model import LinearRegression
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors, kneighbors_graph
from sklearn.preprocessing import StandardScaler

from benchmarks.paper.published import GATED_CELLS
from benchmarks.paper.study import Study

NEIGHBOURS = 20
LANDMARKS = 500
"""Distances are measured from this many cells, which come first in a shuffled sample, to all the others."""
UMAP_NEIGHBOURS = {"CyTOF1": 200, "CyTOF2": 15}
UMAP_MIN_DIST = 0.1


def reduce_dimensions(study: Study, reducer: str, values: np.ndarray, seed: int) -> np.ndarray:
    if reducer == "none":
        return values
    if reducer == "UMAP":
        backend = study.backend
        points = backend.embed_umap(
            backend.upload(values), 2, UMAP_NEIGHBOURS[study.name], UMAP_MIN_DIST, seed
        )
        return backend.download(points)
    if reducer == "Isomap":
        return embed_isomap(compute_geodesics(values))
    estimator = {"PCA": PCA, "FA": FactorAnalysis, "ICA": FastICA, "t-SNE": TSNE}[reducer]
    points = estimator(n_components=2, random_state=seed).fit_transform(values)
    # Before scikit-learn 1.3, each source had length 1 over the whole set. A mixture feels that scale.
    return points / np.sqrt(GATED_CELLS[study.name]) if reducer == "ICA" else points


def compute_geodesics(values: np.ndarray) -> np.ndarray:
    """Shortest paths (landmarks x cells) through the graph of nearest neighbours."""
    graph = kneighbors_graph(values, NEIGHBOURS, mode="distance")
    paths = dijkstra(graph, directed=False, indices=np.arange(min(LANDMARKS, len(values))))
    reached = np.isfinite(paths)
    return np.where(reached, paths, paths[reached].max())


def embed_isomap(paths: np.ndarray) -> np.ndarray:
    """Classical scaling of the landmarks, and every cell placed by its distances to them."""
    squares = paths**2
    among = squares[:, : len(paths)]
    centred = among - among.mean(axis=0) - among.mean(axis=1, keepdims=True) + among.mean()
    sizes, axes = np.linalg.eigh(-0.5 * centred)
    return -0.5 * (squares.T - among.mean(axis=1)) @ (axes[:, :-3:-1] / np.sqrt(sizes[:-3:-1]))


def compute_neighbourhood_error(values: np.ndarray, points: np.ndarray, label: np.ndarray) -> float:
    """NPE, Eq. 9. Count each cell's neighbours of its own population, before and after the reduction.

    Each population then has two distributions of that count. This is the mean total variation between them.
    """
    histograms = []
    for space in (values, points):
        neighbours = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(space).kneighbors(return_distance=False)
        counts = np.zeros((label.max() + 1, NEIGHBOURS + 1))
        np.add.at(counts, (label, (label[neighbours] == label[:, None]).sum(axis=1)), 1)
        counts = counts[counts.any(axis=1)]
        histograms.append(counts / counts.sum(axis=1, keepdims=True))
    return float(np.abs(histograms[0] - histograms[1]).sum(axis=1).mean() / 2)


def compute_residual_variance(reducer: str, values: np.ndarray, points: np.ndarray) -> float:
    """Eq. 10. Isomap is judged against its geodesic distances, and the others against straight ones."""
    before = compute_geodesics(values) if reducer == "Isomap" else cdist(values[:LANDMARKS], values)
    pairs = ~np.eye(*before.shape, dtype=bool)
    return float(1 - np.corrcoef(before[pairs], cdist(points[:LANDMARKS], points)[pairs])[0, 1] ** 2)


def compute_retained_variance(study: Study, reducer: str, values: np.ndarray) -> float | None:
    """The share of the variance that a linear method keeps. The paper's figures are of z-scores."""
    if reducer not in ("PCA", "FA", "ICA"):
        return None
    scores = StandardScaler().fit_transform(values)
    points = reduce_dimensions(study, reducer, scores, study.seed)
    return float(LinearRegression().fit(points, scores).score(points, scores))
