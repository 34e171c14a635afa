"""The quality section: its table, its bounds and its page."""

import base64
import json
import re

import numpy as np
import pandas as pd
import pytest
from browsers import locate_figure, open_page, requires_chromium, wait_until_drawn
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from synthetic_run import build_synthetic_run

from dgcytof.io.result_files import MARKER_QUALITY
from dgcytof.report.cohort import read_cohort
from dgcytof.report.quality import build_quality_figure, read_marker_quality, serialize_densities
from dgcytof.stages.alignment.aligner import Alignment
from dgcytof.stages.alignment.marker_faults import MarkerFaults
from dgcytof.stages.alignment.marker_profiles import BIN_COUNT, choose_bins, compute_histograms
from dgcytof.workflows.annotate.marker_quality import write_marker_quality


@given(arrays(np.float32, (50, 3), elements=st.integers(-30, 120).map(lambda value: value / 8)))
def test_histograms_match_numpy(values):
    bins = choose_bins(np.array([0, -1.13, 0.5]), np.array([6.07, 4.01, 1.03]))
    for column, start, width, actual in zip(values.T, *bins, compute_histograms(values, bins), strict=True):
        edges = np.r_[-np.inf, start + width * np.arange(1, BIN_COUNT), np.inf]
        np.testing.assert_array_equal(actual, np.histogram(column, edges)[0])


def test_table_has_the_planted_faults_and_shift(faulty_results):
    table = pd.read_parquet(faulty_results.directory / MARKER_QUALITY).set_index(["sample", "marker"])
    assert table.loc["sound", "state"].isna().all()
    assert table.loc["dead", "state"].dropna().to_dict() == {"CD19": "dead"}
    assert table.loc["swapped", "swapped_with"].dropna().to_dict() == {"CD4": "CD8a", "CD8a": "CD4"}
    # A gain of e adds 1 to the arcsinh of a bright marker.
    changes = table.loc["bright", "shift"] - table.loc["sound", "shift"]
    assert table.loc[("bright", "CD45"), "shift"] == pytest.approx(1, abs=0.25)
    assert changes.drop("CD45").abs().median() < 0.05
    assert "quality" in faulty_results.figures()


def test_large_cohort_is_bounded_and_lists_the_worst_first(tmp_path):
    run = build_synthetic_run(tmp_path, samples=2000, markers=32, cells=30_000, kept=20)
    run.model.reference.weight = np.ones(len(run.model.reference.label))

    def build_alignment(shift, **fields):
        data = np.full(32, shift, "<f4").tobytes() + np.ones((32, BIN_COUNT), "<u2").tobytes()
        return Alignment(marker_profile=base64.b64encode(data).decode(), **fields)

    alignments = [build_alignment(0.1)] * 2000
    alignments[1700] = build_alignment(0.1, faults=MarkerFaults(dead=(3,)))
    alignments[1900], alignments[5] = build_alignment(-0.9), Alignment()
    write_marker_quality(tmp_path / MARKER_QUALITY, run.model, list(run.samples["sample"]), alignments)
    cohort = read_cohort(run)
    quality = read_marker_quality(run, cohort)
    assert quality.names[:2] == ["donor 1700", "donor 1900"] and quality.sample_count == 1999
    figure = build_quality_figure(cohort, quality)
    assert (figure.data[1]["name"], figure.data[1]["x"], figure.data[1]["y"]) == ("dead", [3], [0])
    assert len(json.dumps([figure.data, figure.layout, serialize_densities(cohort, quality)])) < 1.2e6


@requires_chromium
def test_click_shows_the_markers_density(chromium, faulty_results, faulty_samples):
    with open_page(chromium, faulty_results.directory / "report.html", size=(390, 800)) as page:
        marks = locate_figure(page, "quality").locator(".scatterlayer .trace", has=page.locator(".point"))
        names = page.locator("[data-figure=quality] .legendtext").all_text_contents()
        row = list(faulty_results.samples["sample"]).index("swapped")
        points = page.evaluate(
            f"document.querySelector('[data-figure=quality] .plot').data[{names.index('swapped') + 1}].y"
        )
        point = marks.nth(names.index("swapped")).locator(".point").nth(points.index(row))
        point.scroll_into_view_if_needed()
        point.hover(force=True)
        page.locator("[data-figure=quality] .hovertext").wait_for()
        point.click(force=True)
        page.wait_for_function("() => document.getElementById('density-sample').value === 'swapped'")
        marker = page.input_value("#density-marker")
        partner = {"CD4": "CD8a", "CD8a": "CD4"}[marker]
        legend = wait_until_drawn(page, "#density").locator(".legendtext").all_text_contents()
        assert legend == ["Reference", f"swapped: swapped with {partner}", f"Reference's {partner}"]
        curves = page.evaluate(
            "document.querySelector('#density .plot').data.map(({ x, customdata }) => [x, customdata])"
        )
        reference, sample, _ = (np.average(x, weights=shares) for x, shares in curves)
        # The tolerances are those of sampling 750 cells, and of the donors' different compositions.
        assert sample == pytest.approx(np.arcsinh(faulty_samples["swapped"][marker] / 5).mean(), abs=0.15)
        assert reference == pytest.approx(np.arcsinh(faulty_samples["sound"][marker] / 5).mean(), abs=0.4)

        count = page.inner_text("#backgating-count")
        page.select_option("#backgating-population", label="NK")
        page.select_option("#backgating-sample", label="sound")
        drawn = (
            wait_until_drawn(page, "#backgating-figure")
            .locator(".scatterlayer .trace")
            .nth(2)
            .locator(".point")
        )
        expected = faulty_results.counts.loc["NK", "sound"]
        assert count != page.inner_text("#backgating-count")
        assert re.fullmatch(
            rf"{drawn.count()} of {expected} cells drawn", page.inner_text("#backgating-count")
        )
