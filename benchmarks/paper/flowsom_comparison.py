"""FlowSOM, the field's usual choice: beside UMAP + HDBSCAN, and beside discovery of a hidden population."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.paper import annotation, clustering, page, published, reduction
from benchmarks.paper.study import Study, score_partition
from dgcytof.core.cells import NONE
from dgcytof.stages.discovery.dense_groups import assign_noise_points
from dgcytof.stages.metrics import find_best_cluster
from dgcytof.workflows.evaluate.scores import FOUND_F1

Clusterer = Callable[[np.ndarray, int], np.ndarray]

MANY_METACLUSTERS = 40
MIN_CELLS = 100
SEEDS = 10


def _run_flowsom(metaclusters: int, values: np.ndarray, seed: int) -> np.ndarray:
    from flowsom.models import FlowSOMEstimator

    return FlowSOMEstimator(n_clusters=metaclusters, seed=seed).fit_predict(values)


def _list_flowsom_clusterers(study: Study) -> dict[str, Clusterer]:
    counts = (len(study.reference.populations), MANY_METACLUSTERS) if find_spec("flowsom") else ()
    return {f"FlowSOM, {count} metaclusters": partial(_run_flowsom, count) for count in counts}


def _list_notes(first: str) -> list[str]:
    return [first] if find_spec("flowsom") else [first, "FlowSOM was not run: `pip install flowsom`."]


def _cluster_as_published(study: Study, values: np.ndarray, seed: int) -> np.ndarray:
    return clustering.cluster_with_hdbscan(study, reduction.reduce_dimensions(study, "UMAP", values, seed))


def _cluster_as_in_discovery(study: Study, values: np.ndarray, seed: int) -> np.ndarray:
    """The default method's own UMAP, and the paper's cluster size as it stands."""
    backend, size = study.backend, clustering.MIN_CLUSTER_SIZE[study.name]
    method = study.build_settings("default").method
    points = backend.embed_umap(backend.upload(values), 2, method.neighbours, method.min_dist, seed)
    return backend.download(backend.cluster_hdbscan(points, size, clustering.MIN_SAMPLES))


def _cluster_twice(study: Study, values: np.ndarray, seed: int) -> np.ndarray:
    """Each cluster is mapped again by itself, and split if that leaves under 5% of it as noise."""
    first = _cluster_as_in_discovery(study, values, seed).astype(np.int64)
    clusters = first.copy()
    for cluster in range(first.max() + 1):
        rows = np.flatnonzero(first == cluster)
        parts = _cluster_as_in_discovery(study, values[rows], seed)
        if np.mean(parts == NONE) < 0.05:
            clusters[rows] = (
                clusters.max() + 1 + assign_noise_points(study.backend, values[rows], parts, min_vote=0)
            )
    return clusters


def _measure(study: Study, clusterer: Clusterer, rows: np.ndarray, seed: int) -> dict[str, Any]:
    values, label = study.reference.values[rows], study.reference.label[rows]
    clusterer(values[: clustering.WARM_UP_CELLS], seed)  # compiling is not timed
    started = study.read_clock()
    clusters = clusterer(values, seed)
    seconds = study.read_clock() - started
    f1 = [find_best_cluster(label == code, clusters)[1] for code in range(len(study.reference.populations))]
    return score_partition(label, clusters) | {"F1": f1, "seconds": seconds}


def compare_clusterings(study: Study) -> list[str]:
    table = published.CLUSTERING[study.name]["HDBSCAN"]
    published_values = {score: values[published.REDUCERS.index("UMAP")] for score, values in table.items()}
    own_methods = {
        "UMAP + HDBSCAN, as published": partial(_cluster_as_published, study),
        "UMAP + HDBSCAN, as in discovery": partial(_cluster_as_in_discovery, study),
        "UMAP + HDBSCAN, twice": partial(_cluster_twice, study),
    }
    rows = []
    for method, clusterer in (own_methods | _list_flowsom_clusterers(study)).items():
        seeds = range(study.seed, study.seed + SEEDS)
        runs = [
            study.get_cached(f"flowsom-{method}-{seed}", _measure, clusterer, study.gated, seed)
            for seed in seeds
        ]
        mean = {name: float(np.mean([run[name] for run in runs])) for name in (*published_values, "seconds")}
        scores = (
            page.format_comparison(mean[name], published_values[name] if method in own_methods else None)
            for name in published_values
        )
        spread = ", ".join(f"{ari:.3f}" for ari in np.quantile([run["ARI"] for run in runs], [0, 0.5, 1]))
        rows.append([method, *scores, spread, f"{mean['seconds']:.1f}"])
    notes = _list_notes(f"On all {len(study.gated):,} gated cells, as the mean of {SEEDS} seeds.")
    return [
        *notes,
        page.format_table(["Method", *published_values, "ARI: least, median, most", "Seconds"], rows),
    ]


def _hide_population(study: Study, code: int) -> dict[str, float]:
    train, test = study.split_rows(2, 1)
    started = study.read_clock()
    measured = annotation.label_rows(study, "default", study.get_model("default", train, without=code), test)
    f1 = find_best_cluster(study.reference.label[test] == code, measured["cluster"])[1]
    return {"F1": f1, "seconds": study.read_clock() - started}


def compare_discovery(study: Study) -> list[str]:
    test = study.split_rows(2, 1)[1]
    large = np.flatnonzero(np.bincount(study.reference.label[test]) >= MIN_CELLS)
    trials = [study.get_cached(f"hidden-{code}", _hide_population, code) for code in large]
    measured = {
        "default": ([trial["F1"] for trial in trials], np.median([trial["seconds"] for trial in trials]))
    }
    for method, clusterer in _list_flowsom_clusterers(study).items():
        run = study.get_cached(f"hidden-{method}", _measure, clusterer, test, study.seed)
        measured[method] = [run["F1"][code] for code in large], run["seconds"]
    rows = [
        [method, f"{np.sum(np.array(f1) > FOUND_F1)} of {len(large)}", f"{np.mean(f1):.2f}", f"{seconds:.1f}"]
        for method, (f1, seconds) in measured.items()
    ]
    notes = _list_notes(
        f"Each population with {MIN_CELLS} or more of the {len(test):,} test cells is hidden in turn. The "
        "default method is scored on its best cluster of any kind, and FlowSOM on its best metacluster."
    )
    return [
        *notes,
        page.format_table(["Method", f"Found (F1 over {FOUND_F1})", "Mean F1", "Seconds a run"], rows),
    ]
