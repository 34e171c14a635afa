"""`evaluate`, from a table to metrics.json."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as oracle

import dgcytof
from dgcytof.cli import main


def test_scores_are_scikit_learns_of_the_held_out_cells(gated, quick, tmp_path, capsys):
    gated.to_parquet(tmp_path / "gated.parquet")
    arguments = ["evaluate", str(tmp_path / "gated.parquet"), "--out", str(tmp_path / "out")]
    assert main([*arguments, *(f"{key}={value}" for key, value in quick.items()), "report.enabled=true"]) == 0
    assert "holding out whole samples" in capsys.readouterr().out
    assert (tmp_path / "out" / "report.html").exists()

    scores = json.loads((tmp_path / "out" / "metrics.json").read_text())
    cells = dgcytof.workflows.evaluate.Evaluation(tmp_path / "out").cells.astype(object).fillna("none")
    assert sorted(cells["label"]) == sorted(gated["label"].fillna("none"))
    assert cells.groupby("sample")["fold"].nunique().max() == 1
    truth, predicted = (cells.loc[cells["label"] != "none", name] for name in ("label", "best_match"))
    for name, expected in {
        "weighted_f1": oracle.f1_score(truth, predicted, average="weighted"),
        "macro_f1": oracle.f1_score(truth, predicted, average="macro"),
        "ari": oracle.adjusted_rand_score(truth, predicted),
        "fmi": oracle.fowlkes_mallows_score(truth, predicted),
        "v_measure": oracle.v_measure_score(truth, predicted),
    }.items():
        assert scores[name] == pytest.approx(expected)
    assert (
        scores["confusion"]["counts"]
        == oracle.confusion_matrix(truth, predicted, labels=scores["confusion"]["labels"]).tolist()
    )
    assert scores["final"]["macro_f1"] == pytest.approx(
        oracle.f1_score(cells["label"], cells["population"], average="macro")
    )
    ungated = oracle.f1_score(cells["label"] == "none", cells["population"] == "none")
    assert scores["final"]["ungated"]["f1"] == pytest.approx(ungated)
    assert scores["weighted_f1"] > 0.85
    assert np.median([row["roc_auc"] for row in scores["populations"]]) > 0.98


def test_labels_that_mean_something_else_in_each_sample_score_badly(gated, quick):
    """A split by cell would score these well, because a marker gives the sample away."""
    marker, first = gated.columns[0], gated["sample"] < "s2"
    table = gated.assign(
        sample=first.astype(str), label=((gated[marker] > gated[marker].median()) == first).astype(str)
    )
    table[gated.columns[1]] = 500 * first
    assert dgcytof.evaluate(table, batch="none", **quick)["weighted_f1"] < 0.3
    assert dgcytof.evaluate(table, batch="none", evaluate={"split": "cells"}, **quick)["weighted_f1"] > 0.8


def test_degenerate_populations_and_a_constant_marker_get_notes(gated, quick):
    table = gated.copy()
    table.loc[0, "label"], table.loc[[1, 2], "label"], table.loc[range(4, 124, 4), "label"] = (
        "one",
        "two",
        "local",
    )
    table[table.columns[0]] = 0.0
    result = dgcytof.evaluate(table, **quick)
    unseen, few, constant = result["notes"][:3]
    assert (
        "one (1)" in unseen and "local (30)" in unseen and "two (2)" in few and table.columns[0] in constant
    )
    assert result.populations.set_index("population").loc[["one", "local"], "recall"].tolist() == [0, 0]


@pytest.mark.parametrize("second", [1, 200])
def test_two_populations_of_one_sample(gated, quick, second):
    common, other = gated["label"].value_counts().index[:2]
    rows = [*gated.index[gated["label"] == common], *gated.index[gated["label"] == other][:second]]
    result = dgcytof.evaluate(gated.loc[rows].drop(columns="sample"), **quick)
    assert "over cells" in result["split"] and "two populations" in result["notes"][-1]
    assert result["weighted_f1"] > 0.95


def test_hidden_populations_are_excluded_from_training_and_recovered(study, trainings):
    from dgcytof.conf.settings import Settings
    from dgcytof.io.gates.reference import read_reference

    sizes = np.sort(np.bincount(read_reference([study.reference], Settings()).label))
    options = {"hide": True, "folds": 2, "hide_min_cells": int(sizes[-1] // 2 - 1)}
    result = dgcytof.evaluate(
        study.reference,
        evaluate=options,
        report={"enabled": False},
        workers=1,
        overrides=["method.network.batches=300"],
    )
    (hidden,) = result["hidden"]
    assert hidden["found"] and hidden["cluster"].startswith("novel")
    assert len(trainings[-1]) == pytest.approx(sizes[:-1].sum() / 2, abs=len(sizes))


def test_another_run_requires_overwrite(gated, quick, tmp_path):
    quick["evaluate.folds"] = 2
    (tmp_path / "notes.txt").write_text("mine")
    first = dgcytof.evaluate(gated, tmp_path, **quick).metrics
    assert dgcytof.evaluate(gated, tmp_path, **quick).metrics == first
    for table, seed, differs in ((gated, 1, "seed=0, not 1"), (gated[1:], 0, "another reference")):
        with pytest.raises(dgcytof.OutputError, match=f"it used {differs}.*overwrite=true"):
            dgcytof.evaluate(table, tmp_path, seed=seed, **quick)
    assert json.loads((tmp_path / "metrics.json").read_text()) == first
    assert dgcytof.evaluate(gated, tmp_path, seed=1, overwrite=True, **quick).metrics != first
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_summary_leads_with_final_labels_and_frequencies(gated, quick, tmp_path):
    table = gated.drop(index=range(0, 2000, 4))  # Unequal samples tell a mean over samples from a pooled one.
    evaluation = dgcytof.evaluate(
        table, tmp_path, **quick | {"method.network.batches": 10, "report.enabled": True}
    )
    cells = evaluation.cells.astype(object).fillna("none")
    error_rate = (cells["label"] != cells["population"]).groupby(cells["sample"]).mean().mean()
    assert evaluation["final"]["error_rate"] == pytest.approx(error_rate) and error_rate > 0.01

    names = evaluation["confusion"]["labels"]
    expected, predicted = (
        pd.crosstab(cells["sample"], cells[column]).reindex(columns=names, fill_value=0).stack()
        for column in ("label", "population")
    )
    error = (predicted - expected).div(cells["sample"].value_counts(), level=0)
    rows = evaluation.frequencies.set_index(["sample", "population"]).loc[expected.index]
    np.testing.assert_allclose(
        rows[["gated_cells", "predicted_cells", "error"]].T, [expected, predicted, error]
    )
    for key, errors in {
        "absolute_error": error[expected + predicted > 0].abs(),
        "relative_error": (predicted / expected - 1)[expected >= 20].abs(),
    }.items():
        assert evaluation["frequencies"][key] == pytest.approx(
            {"median": errors.median(), "p90": errors.quantile(0.9)}
        )

    assert list(evaluation.headline)[:3] == ["error_rate", "frequency_median", "frequency_p90"]
    assert f"{error_rate:.2%}" in repr(evaluation).splitlines()[1]
    assert f"<b>{error_rate:.2%}</b>" in (tmp_path / "report.html").read_text("utf-8")
    (trace,) = evaluation.figures()["frequencies"].select_traces({"name": names[0]})
    np.testing.assert_allclose(
        trace.x, 100 * rows["gated_fraction"].xs(names[0], level=1)[list(trace.hovertext)], atol=1e-6
    )


def test_a_group_stays_in_one_fold(gated, quick, tmp_path):
    gated.assign(centre=gated["sample"].map({"s0": "a", "s1": "b", "s2": "b", "s3": "a"})).to_parquet(
        tmp_path / "gated.parquet"
    )
    arguments = [
        "evaluate",
        str(tmp_path / "gated.parquet"),
        "--out",
        str(tmp_path / "out"),
        "--group",
        "centre",
    ]
    assert main([*arguments, *(f"{key}={value}" for key, value in quick.items())]) == 0
    folds = json.loads((tmp_path / "out" / "metrics.json").read_text())["folds"]
    assert sorted(fold["samples"] for fold in folds) == [["s0", "s3"], ["s1", "s2"]]
    with pytest.raises(dgcytof.OutputError, match="another reference"):
        dgcytof.evaluate(gated, tmp_path / "out", **quick)


def test_a_group_that_cannot_be_held_out_is_refused(gated, quick):
    with pytest.raises(dgcytof.SettingsError, match=r"--group centre .* has 1"):
        dgcytof.evaluate(gated.assign(centre="a"), group="centre", **quick)
    with pytest.raises(dgcytof.SettingsError, match=r"evaluate\.split=auto"):
        dgcytof.sweep("evaluate", gated, group="sample", overrides=["evaluate.split=cells"], **quick)
