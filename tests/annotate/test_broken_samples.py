"""A sample with a dead or swapped marker gets only the counts that are still right, and says why."""

import logging

import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.report import render_run_summary
from dgcytof.simulate import POPULATIONS, marker_channels, shift_batch, simulate_cells

MARKERS = [channel.marker for channel in marker_channels(32)]
FAST = {"device": "cpu", "report": {"enabled": False}, "discovery": {"enabled": False}}
SUSPECT_MARKERS = {"no CD19": {"CD19"}, "no CD20": {"CD20"}, "swapped": {"CD4", "CD8a"}}


def simulate_sample(seed, **options):
    counts, truth = simulate_cells(6000, seed=seed, variation=1, **options)
    return pd.DataFrame(counts, columns=MARKERS), np.array([*POPULATIONS, "ungated"])[truth]


def swap_markers(table, first, second):
    return table.assign(**{first: table[second], second: table[first]})


def join_samples(tables):
    return pd.concat([table.assign(sample=name) for name, table in tables.items()], ignore_index=True)


def get_suspect_markers(results):
    markers = results.samples.set_index("sample")["suspect_markers"].dropna()
    return markers.str.split("; ").map(set).to_dict()


def assert_given_counts_are_right(counts, broken, sound):
    """A class is withheld only if a fault moves 3% of it, and a few cells lie on any gate's edge."""
    given = counts[broken].notna()
    np.testing.assert_allclose(
        counts[broken][given].astype(int), counts[sound][given].astype(int), rtol=0.05, atol=10
    )


@pytest.fixture(scope="module")
def broken_run(model, tmp_path_factory):
    """The results and the warnings of a cohort with broken copies of its sample `sound`."""
    sound, truth = simulate_sample(1, planted=0.03)
    tables = {
        "sound": sound,
        "other": simulate_sample(2, planted=0.03)[0],
        "no B cells": sound[~np.isin(truth, ["B", "Plasmablasts"])],
        "no CD19": sound.assign(CD19=np.float32(0)),
        "no CD20": sound.assign(CD20=np.float32(0)),
        "swapped": swap_markers(sound, "CD4", "CD8a"),
    }
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("dgcytof").addHandler(handler)
    try:
        out = tmp_path_factory.mktemp("broken")
        return dgcytof.annotate(join_samples(tables), model, out, device="cpu", export=["csv"]), warnings
    finally:
        logging.getLogger("dgcytof").removeHandler(handler)


def test_the_markers_are_named_in_the_table_the_log_and_the_report(broken_run):
    results, warnings = broken_run
    assert get_suspect_markers(results) == SUSPECT_MARKERS
    for expected in ("no CD19: CD19 has no signal", "swapped: CD4 and CD8a look swapped"):
        assert any(expected in message for message in warnings)
    page = (results.directory / "report.html").read_text("utf-8")
    assert "<b>3 samples</b> need a look" in page and "too unlike" not in page.partition("<script")[0]
    assert "Dead or swapped: CD19." in page and "Dead or swapped: CD4, CD8a." in page


def test_given_counts_are_right_and_a_missing_population_is_zero(broken_run):
    counts = broken_run[0].counts
    for name in SUSPECT_MARKERS:
        assert_given_counts_are_right(counts, name, "sound")
        assert counts[name][["Basophils", "Classical monocytes"]].notna().all()
    assert counts["swapped"][["Memory CD4 T", "Memory CD8 T"]].isna().all()
    assert counts["no B cells"]["B"] == 0 and counts[["sound", "other", "no B cells"]].notna().all(axis=None)


def test_the_same_counts_are_empty_in_every_table_and_figure(broken_run):
    results, _ = broken_run
    counts, clusters = results.counts, results.clusters.set_index("cluster")
    is_empty = counts.isna()

    def assert_empty_alike(table, column, row="population"):
        actual = table.pivot(index=row, columns="sample", values=column).isna()
        rows = actual.index.intersection(is_empty.index)
        assert len(rows) and (actual.loc[rows, is_empty.columns] == is_empty.loc[rows]).all(axis=None)

    assert_empty_alike(results.frequencies, "cells")
    assert_empty_alike(results.frequencies, "fraction")
    assert_empty_alike(results.medians, "cells")
    assert_empty_alike(results.cluster_counts, "cells", "cluster")
    medians = results.medians.set_index(["sample", "population"])
    assert (
        medians.loc[("swapped", "Memory CD4 T")].isna().all() and medians.loc["no CD19", "CD19"].isna().all()
    )
    assert medians.loc[("swapped", "B"), "CD19"] == pytest.approx(
        medians.loc[("sound", "B"), "CD19"], abs=0.02
    )
    assert is_empty["swapped"]["novel_1"] and np.isnan(clusters["share_swapped"]["novel_1"])
    assert clusters["cells"]["novel_1"] == counts.loc["novel_1"].sum()
    exported = pd.read_csv(results.directory / "csv" / "swapped.csv")
    assert not (exported["population"] == "Memory CD4 T").any() and (exported["status"] == "withheld").any()

    figures, names = results.figures(), list(results.samples["sample"])
    fractions = results.frequencies.pivot(index="population", columns="sample", values="fraction")[names]
    for figure in ("frequencies", "frequencies_by_population"):
        drawn = {trace.name: np.array(trace.y, float) / 100 for trace in figures[figure].data}
        for population in results.populations:
            np.testing.assert_allclose(drawn[population], fractions.loc[population], atol=1e-5)
    heights = np.array([trace.y for trace in figures["frequencies"].data], float)
    np.testing.assert_allclose(np.nansum(heights, axis=0), 100, atol=0.02)
    assert "swapped " not in figures["novel_1"].layout.yaxis4.ticktext


def test_a_cluster_of_withheld_ungated_cells_is_empty(tmp_path):
    reference, truth = simulate_sample(0, ungated=0.2)
    model = dgcytof.train(reference.assign(label=truth), device="cpu", method={"network": {"batches": 600}})
    sound, _ = simulate_sample(1, ungated=0.2)
    cohort = join_samples({"sound": sound, "broken": sound.assign(CD45=np.float32(0))})
    results = dgcytof.annotate(cohort, model, device="cpu", report={"enabled": False})
    counts = results.cluster_counts.pivot(index="cluster", columns="sample", values="cells")
    assert pd.isna(results.counts["broken"]["ungated"]) and counts["sound"]["ungated_1"] > 0
    assert counts["broken"].filter(like="ungated").isna().all()
    assert "Dead or swapped: CD45." in render_run_summary(results)


@pytest.mark.parametrize("anchor", ["no", "yes"])
def test_a_broken_sample_in_a_shifted_batch_leaves_the_others_right(model, anchor):
    sound, truth = simulate_sample(1)
    sound[:] = shift_batch(sound.to_numpy())
    tables = {
        "sound": sound,
        "dead": sound.assign(CD4=np.float32(0)),
        "alone": swap_markers(sound, "CD4", "CD8a"),
    }
    sheet = pd.DataFrame(
        {"sample_id": list(tables), "batch": ["a", "a", "b"], "anchor": ["no", anchor, "no"]}
    )
    results = dgcytof.annotate(join_samples(tables), model, samples=sheet, **FAST)
    assert get_suspect_markers(results) == {"dead": {"CD4"}, "alone": {"CD4", "CD8a"}}
    counts = results.counts.assign(truth=pd.Series(truth).value_counts()).fillna({"truth": 0})
    for name in tables:
        assert_given_counts_are_right(counts, name, "truth")


@pytest.fixture(scope="module")
def covid(shared_data):
    """A model of three donors, and the other donors' cells."""
    table = pd.read_parquet(shared_data / "donors" / "covid.parquet")
    is_reference = table["sample"].isin(["donor02", "donor06", "donor10"])
    model = dgcytof.train(
        table[is_reference], device="cpu", cofactor=150, method={"network": {"batches": 1000}}
    )
    return model, table[~is_reference].drop(columns="label")


def test_real_samples_are_flagged_only_if_broken(covid, caplog):
    model, table = covid
    tables = {name: cells for name, cells in table.groupby("sample", observed=True)}
    sound = tables["donor01"]
    tables |= {"no CD19": sound.assign(CD19=np.float32(0)), "swapped": swap_markers(sound, "CD4", "CD8")}
    results = dgcytof.annotate(join_samples(tables), model, **FAST)
    assert get_suspect_markers(results) == {"no CD19": {"CD19"}, "swapped": {"CD4", "CD8"}}
    assert "no CD19: CD19 has no signal" in caplog.text
    assert "<b>2 samples</b> need a look" in render_run_summary(results)
    for name in ("no CD19", "swapped"):
        assert_given_counts_are_right(results.counts, name, "donor01")
        assert 2 <= results.counts[name].count() <= len(results.counts) - 2


def test_stimulation_and_other_donors_are_not_flagged_as_shifted(shared_data):
    panel = pd.read_csv(shared_data / "cohort" / "bcrxl_panel.csv").query("marker_class == 'type'")
    files = sorted((shared_data / "cohort" / "bcrxl").glob("*.fcs"))
    reference = dgcytof.read(files[3])[panel["fcs_colname"]].set_axis(panel["antigen"], axis=1)
    high = reference > 5 * np.sinh(1.5)
    gates = [high["CD3"] & high["CD4"], high["CD3"], high["CD20"], high["CD33"] | high["CD14"], high["CD7"]]
    reference["label"] = np.select(gates, ["CD4 T", "CD8 T", "B", "Monocytes", "NK"], "")
    model = dgcytof.train(reference, device="cpu", method={"network": {"batches": 1000}})
    results = dgcytof.annotate(files, model, panel=panel, **FAST)
    assert len(results.samples) == 16 and (results.samples["distance"] > 0.3).sum() > 8
    assert "None. Each was checked" in render_run_summary(results)


def test_a_shift_that_biases_counts_is_flagged_with_its_markers(covid, caplog):
    model, table = covid
    sound = table[table["sample"] == "donor01"]
    cohort = join_samples({"sound": sound, "dim": sound.assign(CD4=sound["CD4"] * np.float32(0.2))})
    results = dgcytof.annotate(cohort, model, batch="none", **FAST)
    assert (abs(results.counts["dim"] - results.counts["sound"]) > 0.03 * len(sound)).any()
    assert results.samples["shifted_markers"].fillna("").str[:5].tolist() == ["", "CD4 -"]
    assert "dim (CD4 -" in caplog.text and "Shifted from the reference: CD4 -" in render_run_summary(results)
