"""Table 6 and Figure 2: what calibration returns, and the clusters among the cells that are left."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.paper import page, published
from benchmarks.paper.study import Study
from dgcytof.core.cells import NONE
from dgcytof.core.model import Model
from dgcytof.stages.classification.calibration import compute_homology, compute_rank_sums
from dgcytof.workflows.annotate import annotate

METHODS = ("paper", "default")
DRAWN_CELLS = 5000
MIN_PURITY = 0.5
CLUSTERS_LISTED = 10


def _annotate(study: Study, method: str) -> dict[str, Any]:
    """Train on one half of the gated cells, then annotate the other half and the ungated cells.

    The default method learns ungated cells as a class, so it is also trained on every second one of them.
    """
    train, test = study.split_rows(2, 1)
    if method == "default":
        train = np.concatenate([train, study.ungated[::2]])
    return label_rows(study, method, study.get_model(method, train), np.concatenate([test, study.ungated]))


def label_rows(study: Study, method: str, model: Model, rows: np.ndarray) -> dict[str, Any]:
    """Run `annotate` on some cells. `population` indexes the study's, and `cluster` the run's `clusters`."""
    reference = study.reference
    frame = pd.DataFrame(reference.values[rows], columns=[marker.marker for marker in reference.markers])
    settings = study.build_settings(method, "scale=arcsinh", "batch=none", "report.enabled=false")
    with TemporaryDirectory() as directory:
        results = annotate([frame], model, Path(directory) / "results", settings)
        cells, clusters = results.cells(results.inputs[0].name), results.clusters
    return {
        "rows": rows,
        "status": cells["status"].astype(str).tolist(),
        "population": pd.Index(reference.populations).get_indexer(cells["population"].astype(object)),
        "cluster": pd.Index(clusters["cluster"]).get_indexer(cells["cluster"].astype(object)),
        "clusters": clusters[["cluster", "description"]].to_numpy(),
    }


def _get_annotation(study: Study, method: str) -> dict[str, np.ndarray]:
    measured = study.get_cached(f"figure2-{method}", _annotate, method)
    return {name: np.array(column) for name, column in measured.items()}


def build_table6(study: Study) -> list[str]:
    measured, names, backend = _get_annotation(study, "paper"), study.reference.populations, study.backend
    columns = []
    for statuses in (["known"], ["known", "calibrated"]):
        selected = np.isin(measured["status"], statuses)
        values, population = (
            study.reference.values[measured["rows"][selected]],
            measured["population"][selected],
        )
        sums = compute_rank_sums(
            backend, backend.upload(values), backend.upload(population.astype(np.int16)), len(names)
        )
        columns.append(compute_homology(sums))
    measured_values, published_values = np.column_stack(columns), published.HOMOLOGY[study.name]
    is_finite = np.isfinite(measured_values).all(axis=1)

    def format_row(name: str, pair: np.ndarray, published_pair: Any) -> list[str]:
        return [
            name,
            *(
                page.format_comparison(a if np.isfinite(a) else None, b, 4)
                for a, b in zip(pair, published_pair, strict=True)
            ),
        ]

    rows = [
        format_row(name, pair, published_values.get(name, (None, None)))
        for name, pair in zip(names, measured_values, strict=True)
    ]
    rows.append(
        format_row(
            "Mean", measured_values[is_finite].mean(axis=0), np.mean(list(published_values.values()), axis=0)
        )
    )
    returned, rejected = (measured["status"] == "calibrated").sum(), (measured["status"] != "known").sum()
    return [
        f"Of {len(measured['rows']):,} cells, {rejected:,} were set aside, and calibration returned "
        f"{returned:,}.",
        page.format_table(["Population", "Before", "After"], rows),
    ]


def _embed(study: Study, rows: np.ndarray) -> np.ndarray:
    backend = study.backend
    return backend.download(
        backend.embed_umap(backend.upload(study.reference.values[rows]), 2, 15, 0.1, study.seed)
    )


def build_figure2(study: Study) -> list[str]:
    figure = Figure(figsize=(12, 6), layout="constrained")
    summary, details = [], []
    for axes, method in zip(figure.subplots(1, 2), METHODS, strict=True):
        measured = _get_annotation(study, method)
        cluster, ungated = measured["cluster"], study.reference.label[measured["rows"]] == NONE
        left = np.flatnonzero(measured["population"] == NONE)
        sizes = np.bincount(cluster[cluster != NONE], minlength=len(measured["clusters"]))
        shares = np.bincount(cluster[ungated & (cluster != NONE)], minlength=len(sizes)) / np.maximum(
            sizes, 1
        )
        count = f"{len(sizes)} ({published.NEW_CLUSTERS[study.name]})" if method == "paper" else len(sizes)
        summary.append(
            [method, f"{len(left):,}", f"{ungated[left].sum():,}", count, (shares > MIN_PURITY).sum()]
        )
        for code in np.argsort(-sizes, kind="stable")[:CLUSTERS_LISTED]:
            name, description = measured["clusters"][code]
            details.append([method, name, sizes[code], f"{shares[code]:.0%}", description])

        drawn = np.random.default_rng(study.seed).permutation(left)[:DRAWN_CELLS]
        title = f"{study.name}, method={method}: {len(left):,} cells left, by cluster"
        if len(drawn):
            points = study.get_cached(f"figure2-{method}-map", _embed, measured["rows"][drawn])
            page.draw_cells(axes, points, cluster[drawn], title)
    return [
        page.format_table(
            ["Method", "Cells left", "Of those, ungated", "Clusters", "Mostly of ungated cells"], summary
        ),
        f"The largest clusters, up to {CLUSTERS_LISTED} of each method:",
        page.format_table(["Method", "Cluster", "Cells", "Ungated", "Description"], details),
        page.save_figure(figure, study, "figure2"),
    ]
