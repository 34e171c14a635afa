"""The report's numbers against pandas and SciPy on all the cells."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from synthetic_run import MARKUP_NAME, build_synthetic_run

from dgcytof.backends import select_backend
from dgcytof.conf.settings import ReportSettings, Settings
from dgcytof.core.errors import InputError
from dgcytof.report import build_run_figures, render_run_summary, write_report
from dgcytof.report.cell_map import allocate_map_cells, build_cell_map
from dgcytof.report.cohort import read_cohort
from dgcytof.report.pages import format_percentage, strip_directories
from dgcytof.report.palette import (
    NOVEL_COLOURS,
    _convert_to_oklab,
    assign_colours,
    build_palette,
    extend_colours,
)
from dgcytof.report.profiles import compute_homologies, compute_medians
from dgcytof.report.summary import flag_sample, read_clusters

CPU = select_backend("cpu")


def read_page_data(path):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', path.read_text("utf-8"))[1])


def compute_mean_spearman(cells):
    return spearmanr(cells, axis=1).statistic[np.triu_indices(len(cells), 1)].mean()


# With every cell kept, the error is rounding. With 150 of about 1,500 kept, it is that of sampling.
@pytest.mark.parametrize(("kept", "tolerance"), [(10_000, 1e-6), (150, 0.02)])
def test_homology_is_the_mean_correlation_of_all_cells(tmp_path, backend, kept, tolerance):
    run = build_synthetic_run(tmp_path, cells=2500, kept=kept)
    before, after = compute_homologies(read_cohort(run), backend)
    cells = run.truth[run.truth["group"] == MARKUP_NAME]
    values = cells[list(run.marker_columns)]
    assert before[0] == pytest.approx(
        compute_mean_spearman(values[cells["status"] == "known"]), abs=tolerance
    )
    assert after[0] == pytest.approx(compute_mean_spearman(values), abs=tolerance)
    assert before[0] - after[0] > 0.03


def test_medians_and_map_are_weighted_for_stratified_sampling(tmp_path):
    run = build_synthetic_run(tmp_path, cells=60_000)
    cohort = read_cohort(run)
    expected = run.truth[run.truth["group"] == MARKUP_NAME][list(run.marker_columns)].median()
    np.testing.assert_allclose(compute_medians(cohort, [0])[0], expected, atol=0.04)
    # Half of the population's sampled cells are calibrated, but a tenth of its real ones.
    assert np.mean(cohort.status[cohort.sample_rows(0, 400, seed=0)] == 1) == pytest.approx(0.1, abs=0.05)


@given(st.lists(st.integers(1, 10**8), min_size=1, max_size=80), st.integers(100, 10_000))
def test_map_allocation_has_a_minimum_per_group(totals, budget):
    available = np.minimum(totals, 2000)
    sizes = allocate_map_cells(np.array(totals), available, budget)
    assert (sizes <= available).all()
    assert (sizes >= np.minimum(available, max(1, budget // (3 * len(totals))))).all()
    assert min(budget, available.sum()) <= sizes.sum() <= budget + len(totals)


def test_map_separates_populations_and_is_deterministic(tmp_path):
    cohort = read_cohort(build_synthetic_run(tmp_path))
    first, second = (build_cell_map(cohort, CPU, seed=0, budget=600) for _ in range(2))
    assert first.views == second.views
    assert [len(set(trace["z"])) for trace in first.views["umap_height"].data] == [1] * len(first.groups)
    points = np.concatenate([np.c_[t["x"], t["y"], t["z"]] for t in first.views["umap_3d"].data])
    group = cohort.group[first.rows]
    assert np.mean(group[CPU.find_neighbours(points, points, 2)[0][:, 1]] == group) > 0.9


def test_figures_have_exact_frequencies_and_consistent_colours(tmp_path):
    run = build_synthetic_run(tmp_path, cells=1500)
    figures = build_run_figures(run, group_by="day")
    expected = 100 * pd.crosstab(run.truth["sample"], run.truth["group"], normalize="index")
    for name in ("Population 2", "novel_1", "ungated_1", "other ungated"):
        (bars,) = figures["frequencies"].select_traces({"name": name})
        np.testing.assert_allclose(
            bars.y, expected[name.removeprefix("other ")][run.samples["sample"]], atol=1e-3
        )
        for other in ("umap_height", "umap_3d", "umap_2d", "frequencies_by_population"):
            assert next(figures[other].select_traces({"name": name})).marker.color == bars.marker.color
    assert bars.x == (0, 2, 4, 1, 3, 5)
    assert [label.text for label in figures["frequencies"].layout.annotations] == ["day 8", "day 9", "day 10"]
    with pytest.raises(InputError, match="condition, day, batch"):
        build_run_figures(run, group_by="dose")


def test_evidence_plots_the_clusters_own_cells_on_its_markers(tmp_path):
    run = build_synthetic_run(tmp_path, cells=1500)
    figure = build_run_figures(run)["novel_1"]
    cells = run.truth[run.truth["group"] == "novel_1"]
    assert figure.layout.xaxis.title.text == "CD1"
    np.testing.assert_allclose(sorted(figure.data[1].x), sorted(cells["CD1"]), atol=0.006)
    np.testing.assert_allclose(sorted(figure.data[1].y), sorted(cells[MARKUP_NAME]), atol=0.006)


def test_cluster_is_flagged_only_if_enriched_in_one_sample_or_batch(tmp_path):
    run = build_synthetic_run(tmp_path)
    cohort = read_cohort(run)
    assert [list(c.source_flags) for c in read_clusters(run, cohort)] == [[], ["one sample", "one batch"], []]
    cohort.counts[0] *= 1000
    cohort.labelled[0] *= 1000
    assert not read_clusters(run, cohort)[0].source_flags


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, []),
        ({"error": "/home/someone/trial 7/a.fcs: cut off"}, ["failed"]),
        ({"events": 0}, ["empty"]),
        ({"withheld": 4900}, ["withheld"]),
        ({"withheld": 500, "suspect_markers": "CD19"}, ["suspect marker"]),
        ({"shifted_markers": "CD4 +1.06"}, ["shifted"]),
        ({"suspect_markers": np.nan, "shifted_markers": np.nan}, []),
        ({"unassigned": 500}, ["much unassigned"]),
        ({"removed": 4500}, ["mostly removed", "few cells"]),
        ({"corrected": True}, ["corrected"]),
    ],
)
def test_sample_flags(changes, flags):
    default_row = {"events": 5000, "withheld": 0, "unassigned": 10, "removed": 100}
    actual_flags = flag_sample(
        default_row | {"error": None, "corrected": False, "correction": "CD3 +0.4"} | changes
    )
    assert list(actual_flags) == flags
    assert "someone" not in str(actual_flags)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/Jo Smith/a b.fcs: cut off. See /data/x/log.", "a b.fcs: cut off. See log."),
        (r"Cannot read 'C:\Users\jo\a.fcs'", "Cannot read 'a.fcs'"),
        ("CD4/CD8/NK, 1 / 2 / 3, " + MARKUP_NAME, "CD4/CD8/NK, 1 / 2 / 3, " + MARKUP_NAME),
    ],
)
def test_strip_directories(text, expected):
    assert strip_directories(text) == expected


def test_percentage_never_rounds_to_0_or_100():
    assert [format_percentage(share) for share in (0, 1e-7, 0.0012, 0.5, 0.99999, 1)] == [
        *("0%", "<0.01%", "0.12%", "50.0%", ">99.9%", "100%")
    ]


@pytest.mark.parametrize(("count", "min_distance"), [(10, 0.04), (40, 0.025)])
def test_colours_differ_for_colour_blind_readers(count, min_distance):
    """Oklab's just noticeable difference is about 0.02."""
    oklab = _convert_to_oklab(
        np.array([list(bytes.fromhex(code[1:])) for code in (*build_palette()[:count], *NOVEL_COLOURS)])
    )
    distances = np.linalg.norm(oklab[:, :, None] - oklab[:, None], axis=3)
    assert distances[:, *np.triu_indices(oklab.shape[1], 1)].min() > min_distance


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_one_cloud_get_distinct_colours(seed):
    """Five clouds, each of four populations and then one cluster."""
    rng = np.random.default_rng(seed)
    clouds = np.r_[rng.permutation(20) % 5, np.arange(5)]
    centres = rng.normal(0, 3, (5, 12))[clouds] + rng.normal(0, 0.4, (25, 12))
    colours = extend_colours(assign_colours(centres[:20]), centres)
    assert len(set(colours)) == 25 and set(colours[:20]) == set(build_palette()[:20])
    oklab = _convert_to_oklab(np.array([list(bytes.fromhex(code[1:])) for code in colours]))[0]
    distances = np.linalg.norm(oklab[:, None] - oklab, axis=2)
    assert distances[np.triu(clouds[:, None] == clouds, 1)].min() > 0.12


def test_page_of_a_large_cohort_is_under_15_mb(tmp_path):
    run = build_synthetic_run(
        tmp_path, populations=60, samples=5000, novel=30, cells=60_000, kept=20, columns=40
    )
    page = write_report(run, CPU, Settings(report=ReportSettings(columns=list(run.sheet_columns))))
    assert page.stat().st_size < 15e6
    assert "a random choice, to keep the page small" in page.read_text("utf-8")
    assert {f"novel_{index + 1}" for index in range(30)} <= set(read_page_data(page)["figures"])


def test_the_notebook_summary_escapes_names_and_holds_no_script(tmp_path):
    summary = render_run_summary(build_synthetic_run(tmp_path))
    assert "like &lt;/script&gt;&lt;b&gt;, but CD1 high" in summary
    assert "script>" not in summary
    assert "6,000 cells in 6 samples" in summary


def test_a_subset_is_drawn_apart_and_counted_in_its_population(tmp_path):
    run = build_synthetic_run(tmp_path, cells=1500)
    without_subset = read_cohort(run)
    cells = run.sampled_cells
    is_subset = (cells["population"] == MARKUP_NAME) & (
        cells["CD1"] > cells["CD1"][cells["population"] == MARKUP_NAME].median()
    )
    run.sampled_cells = cells.assign(cluster=cells["cluster"].mask(is_subset, "subset_1"))
    counts = cells[is_subset].groupby("sample").size().reset_index(name="cells").assign(cluster="subset_1")
    run.cluster_counts = pd.concat([run.cluster_counts, counts])
    run.clusters = pd.concat([run.clusters, run.clusters[:1].assign(cluster="subset_1", status="subset")])

    cohort, figures = read_cohort(run), build_run_figures(run)
    np.testing.assert_array_equal(cohort.labelled, run.samples["events"])
    np.testing.assert_array_equal(compute_medians(cohort, [0]), compute_medians(without_subset, [0]))
    np.testing.assert_allclose(
        np.sum([trace.y for trace in figures["frequencies"].data], axis=0), 100, atol=0.01
    )
    assert len(next(figures["umap_2d"].select_traces({"name": "subset_1"})).x) == is_subset.sum()
    assert "subset_1" in figures and "<b>1 subset</b>" in render_run_summary(run)
