"""Tables 4 and 5 and Figure 4: clustering the gated cells without their labels."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from benchmarks.paper import page, published, reduction
from benchmarks.paper.study import Study, score_partition

MIN_SAMPLES = 11
"""The paper's 10, of the hdbscan package, does not count the cell itself."""
MIN_CLUSTER_SIZE = {"CyTOF1": 200, "CyTOF2": 500}
"""On all of a set's gated cells. Fewer cells get the same share."""
WARM_UP_CELLS = 300


def cluster_with_hdbscan(study: Study, points: np.ndarray) -> np.ndarray:
    size = round(MIN_CLUSTER_SIZE[study.name] * len(points) / published.GATED_CELLS[study.name])
    backend, points = study.backend, np.ascontiguousarray(points, np.float32)
    return backend.download(backend.cluster_hdbscan(backend.upload(points), max(size, 2), MIN_SAMPLES))


def _measure(study: Study, reducer: str) -> dict[str, Any]:
    rows = study.gated[: study.cells]
    values, label = study.reference.values[rows], study.reference.label[rows]
    if reducer == "UMAP":  # compiling is not timed
        reduction.reduce_dimensions(study, reducer, values[:WARM_UP_CELLS], study.seed)
    started = study.read_clock()
    points = reduction.reduce_dimensions(study, reducer, values, study.seed)
    seconds = study.read_clock() - started

    populations = len(study.reference.populations)
    clusters = {
        "k-means": KMeans(populations, n_init=3, random_state=study.seed).fit_predict(points),
        "Gaussian mixture": GaussianMixture(populations, random_state=study.seed).fit_predict(
            points.astype(float)
        ),
        "HDBSCAN": cluster_with_hdbscan(study, points),
    }
    measured: dict[str, Any] = {name: score_partition(label, codes) for name, codes in clusters.items()}
    if reducer == "none":
        return measured
    return measured | {
        "seconds": seconds,
        "NPE": reduction.compute_neighbourhood_error(values, points, label),
        "residual variance": reduction.compute_residual_variance(reducer, values, points),
        "retained variance": reduction.compute_retained_variance(study, reducer, values),
        "points": points,
    }


def build_tables45(study: Study) -> list[str]:
    measured = [study.get_cached(f"tables45-{reducer}", _measure, reducer) for reducer in published.REDUCERS]
    rows = []
    for measure in ("seconds", "NPE", "residual variance", "retained variance"):
        published_values = published.EMBEDDING[study.name].get(measure, [None] * len(measured))
        rows.append(
            [
                measure,
                *map(page.format_comparison, (result.get(measure) for result in measured), published_values),
            ]
        )
    for method, scores in published.CLUSTERING[study.name].items():
        for score, published_values in scores.items():
            rows.append(
                [
                    f"{method}, {score}",
                    *map(
                        page.format_comparison,
                        (result[method][score] for result in measured),
                        published_values,
                    ),
                ]
            )

    figure = Figure(figsize=(13, 7.5), layout="constrained")
    label = study.reference.label[study.gated[: study.cells]]
    for axes, reducer, result in zip(figure.subplots(2, 3).flat, published.REDUCERS, measured, strict=False):
        page.draw_cells(axes, result["points"], label, reducer)
    page.draw_legend(figure, study.reference.populations)
    return [
        f"On {len(label):,} of the gated cells.",
        page.format_table(["Measure", *published.REDUCERS], rows),
        page.save_figure(figure, study, "figure4"),
    ]
