"""The report on an annotate run: its page, its figures and its notebook summary."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.backends import select_backend
from dgcytof.core.errors import InputError
from dgcytof.report.backgating import serialize_backgating
from dgcytof.report.cell_map import MAP_CELLS, build_cell_map, serialize_cell_map
from dgcytof.report.cohort import Cohort, read_cohort, read_sheet_columns
from dgcytof.report.evidence import PLOT_CELLS, build_cluster_figure
from dgcytof.report.figure import Figure
from dgcytof.report.frequencies import MAX_PLOTTED_SAMPLES, build_frequency_figures
from dgcytof.report.gate_tree import build_gate_rows
from dgcytof.report.naming import RESERVED, get_run_tag
from dgcytof.report.pages import render_standalone_page, render_template, write_page
from dgcytof.report.profiles import build_homology_figure, build_median_figure
from dgcytof.report.quality import (
    MAX_HISTOGRAMS,
    build_quality_figure,
    read_marker_quality,
    serialize_densities,
)
from dgcytof.report.summary import Cluster, build_summary_context, read_clusters

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from dgcytof.backends import Backend
    from dgcytof.conf.settings import Settings
    from dgcytof.io.stored_results import StoredResults
    from dgcytof.stages.backgating import BackgatingCells

MAX_PAGE_BYTES = 14_000_000
_MAX_PLOTTED_CLUSTERS = 200
_EVIDENCE_CELLS = 16_000


def write_report(
    results: StoredResults,
    backend: Backend,
    settings: Settings,
    backgating_cells: Mapping[str, BackgatingCells] | None = None,
) -> Path:
    """Write report.html into `results.directory`, reducing detail until it fits `MAX_PAGE_BYTES`.

    `backgating_cells` are by sample name. Without them, the page has no back-gating.
    """
    indices = {name: index for index, name in enumerate(results.samples["sample"])}
    cells = {indices[name]: item for name, item in (backgating_cells or {}).items()}
    cohort = read_cohort(results, settings.report.columns)
    for detail in (1, 1 / 3, 1 / 10, 1 / 50):
        page = _render_page(results, cohort, cells, backend, settings.seed, detail)
        if len(page) <= MAX_PAGE_BYTES:
            break
    return write_page(results.directory, page)


def build_run_figures(results: StoredResults, group_by: str | None = None) -> dict[str, go.Figure]:
    """Return the page's figures by name, with frequencies grouped by the sheet column `group_by`."""
    cohort = read_cohort(results, None if group_by is None else [group_by])
    settings = results.run["settings"]
    backend, seed = select_backend("cpu", thread_count=settings.get("workers")), settings["seed"]
    if group_by is not None and group_by not in cohort.factors:
        raise InputError(
            f"Cannot group by {group_by!r}: the run's sample sheet has no such column. "
            f"It has: {', '.join(read_sheet_columns(results)) or 'none; give annotate a sample sheet'}."
        )
    cell_map = build_cell_map(cohort, backend, seed)
    figures = (cell_map.views if cell_map else {}) | _build_figures(
        cohort, read_clusters(results, cohort), backend, seed, 1
    )
    if quality := read_marker_quality(results, cohort):
        figures["quality"] = build_quality_figure(cohort, quality)
    return {
        name: figure.to_plotly(group_by if name.startswith("frequencies") else None)
        for name, figure in figures.items()
    }


def render_run_summary(results: StoredResults) -> str:
    """Render the top of the page, as HTML for a notebook."""
    cohort = read_cohort(results)
    return render_template(
        "notebook.html",
        part="summary.html",
        **build_summary_context(results, cohort, read_clusters(results, cohort)),
    )


def _build_figures(
    cohort: Cohort, clusters: list[Cluster], backend: Backend, seed: int, detail: float
) -> dict[str, Figure]:
    plotted = clusters[: int(_MAX_PLOTTED_CLUSTERS * detail)]
    cells = min(PLOT_CELLS, _EVIDENCE_CELLS // max(len(plotted), 1))
    figures = {cluster.name: build_cluster_figure(cohort, cluster, seed, cells) for cluster in plotted}
    if groups := list(dict.fromkeys([*cohort.find_groups("population"), *(item.group for item in plotted)])):
        figures["medians"] = build_median_figure(cohort, groups)
        figures["homology"] = build_homology_figure(cohort, groups, backend)
    return figures | build_frequency_figures(cohort, seed, int(MAX_PLOTTED_SAMPLES * detail))


def _render_page(
    results: StoredResults,
    cohort: Cohort,
    backgating_cells: Mapping[int, BackgatingCells],
    backend: Backend,
    seed: int,
    detail: float,
) -> bytes:
    clusters = read_clusters(results, cohort)
    figures = _build_figures(cohort, clusters, backend, seed, detail)
    naming = {
        "run": get_run_tag(results),
        "populations": cohort.model.populations,
        "reserved": RESERVED.pattern,
    }
    data: dict[str, Any] = {"figures": figures, "naming": naming}
    cell_map = build_cell_map(cohort, backend, seed, int(MAP_CELLS * detail))
    if cell_map:
        data["map"] = serialize_cell_map(cohort, cell_map)
    if quality := read_marker_quality(results, cohort, int(MAX_HISTOGRAMS * detail)):
        figures["quality"] = build_quality_figure(cohort, quality)
        data["densities"] = serialize_densities(cohort, quality)
    context = build_summary_context(results, cohort, clusters) | {"run": results.run, "tag": naming["run"]}
    data["backgating"] = serialize_backgating(cohort, clusters, backgating_cells, detail)
    context |= {"backgating": data["backgating"], "gate_rows": build_gate_rows(results), "quality": quality}
    return render_standalone_page("run.html", data, figures=figures, cohort=cohort, map=cell_map, **context)
