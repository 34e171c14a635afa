"""The files of a run, checked against the cells with pandas."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from dgcytof.backends import select_backend
from dgcytof.core.errors import InputError
from dgcytof.io.fcs.source import open_fcs
from dgcytof.io.model_file import compute_model_id
from dgcytof.kernels.segments import Segment
from dgcytof.results import Results
from dgcytof.stages.classification.classifier import Classifier
from tests.annotate.runs import NO_DISCOVERY, open_inputs, run_annotate, write_modified_fcs


def test_cells_keep_the_order_of_events_and_the_rules_of_each_status(uneven_study, baseline):
    for name, truth in uneven_study.truth.items():
        cells = baseline.cells(name)
        assert list(cells) == [
            "population",
            "status",
            "best_match",
            "runner_up",
            "confidence",
            "novelty",
            "cluster",
            "reason",
            "correlation",
        ]
        assert len(cells) == len(truth)
        removed, novel = cells.status == "removed", cells.status == "novel"
        assert (cells.population.notna() == cells.status.isin(["known", "calibrated", "novel"])).all()
        assert (cells.best_match.isna() == removed).all() and (cells.reason.notna() == removed).all()
        assert (cells.cluster[novel] == cells.population[novel]).all()
        statuses_by_kind = {"novel": {"novel"}, "subset": {"known", "calibrated"}, "ungated": {"ungated"}}
        for cluster, statuses in cells.groupby("cluster").status:
            assert set(statuses) <= statuses_by_kind[cluster.partition("_")[0]]
        assert (cells.correlation.notna() >= (cells.status == "calibrated")).all()
        assert cells.correlation[cells.status.isin(["known", "ungated", "removed"])].isna().all()
        assert cells.loc[~removed, ["confidence", "novelty"]].stack().between(0, 1).all()
        gated = (truth >= 0) & (truth != uneven_study.populations.index(uneven_study.planted)) & ~removed
        assert np.mean(cells.best_match[gated] == np.array(uneven_study.populations)[truth[gated]]) > 0.9


def test_every_table_is_a_count_of_the_cells(uneven_study, baseline):
    rows = [*baseline.populations, "ungated", "unassigned"]
    counts = pd.read_csv(baseline.directory / "counts.csv", index_col="population")
    samples, clusters = baseline.samples.set_index("sample"), baseline.clusters.set_index("cluster")
    for name in uneven_study.truth:
        everything = baseline.cells(name)
        cells = everything[everything.status != "removed"]
        expected = cells.population.fillna(cells.status).value_counts().reindex(rows, fill_value=0)
        table = baseline.frequencies.query("sample == @name")
        assert list(table.population) == rows
        assert list(table.cells) == list(expected) == list(counts[name])
        np.testing.assert_allclose(table.fraction, expected / len(cells))
        for status, count in everything.status.value_counts().items():
            assert samples.loc[name, status] == count
        for reason, count in everything.reason.value_counts().items():
            assert samples.loc[name, f"removed_{reason}"] == count
        in_clusters = cells.cluster.value_counts().reindex(clusters.index, fill_value=0)
        assert list(baseline.cluster_counts.query("sample == @name").cells) == list(in_clusters)
        np.testing.assert_allclose(clusters[f"share_{name}"], in_clusters / len(cells))
    assert samples.removed.sum() > 0
    assert list(samples.corrected) == [False, False, False, True]
    codes = pd.read_csv(baseline.directory / "populations.csv")
    assert dict(zip(codes.code, codes.population, strict=True)) == dict(enumerate(baseline.populations, 1))


def test_sampled_cells_are_real_rows_whose_weights_add_up(uneven_study, baseline, model):
    sampled = baseline.sampled_cells
    totals = baseline.frequencies.groupby("population").cells.sum()
    weights = sampled.groupby(sampled.population.fillna(sampled.status)).weight.sum()
    np.testing.assert_allclose(weights, totals[weights.index])
    assert sampled.groupby(["population", "status", "cluster"], dropna=False).size().max() < 2300

    own = sampled.query("sample == 'donor_02'")
    cells = baseline.cells("donor_02").drop(columns=["reason", "correlation"])
    pd.testing.assert_frame_equal(
        own[list(cells)].set_axis(own.row.to_numpy()), cells.loc[own.row.to_numpy()]
    )
    file = open_fcs(uneven_study.files[1])
    counts = file.read_stored(0, file.events)[:, -len(model.markers) :]
    np.testing.assert_allclose(own[list(baseline.marker_columns)], np.arcsinh(counts[own.row] / 5), atol=1e-5)

    members = np.arcsinh(counts[cells.cluster == "novel_1"] / 5)
    medians = baseline.clusters.filter(like="median_").iloc[0]
    np.testing.assert_allclose(medians, np.median(members, axis=0), atol=0.15)


def test_the_sheet_is_carried_and_the_run_is_described(results, model):
    assert list(results.frequencies) == [
        "sample",
        "population",
        "cells",
        "fraction",
        "parent",
        "fraction_of_parent",
        "condition",
    ]
    assert list(results.samples.condition) == ["control", "treated"] * 2
    assert compute_model_id(Results(results.directory).model) == compute_model_id(model)
    described = json.loads((results.directory / "run.json").read_text())
    assert described["format_version"] == 3 and described["devices"]["backend"] == "cpu"
    assert {"label", "discover", "write", "report", "total"} <= set(described["seconds"])
    assert all((results.directory / name).is_file() for name in [*described["files"], "report.html"])


def test_without_discovery_cells_get_the_classifiers_answer(study, model, backend, tmp_path):
    actual = run_annotate(
        study.files[:1], model, tmp_path / "out", *NO_DISCOVERY, "batch=none", f"device={backend.name}"
    )
    (sample,) = actual.inputs
    block = sample.source.read(0, sample.source.events, sample.columns, backend)
    classifier, cells = Classifier(backend, model), actual.cells(sample.name)
    labels = classifier.label_on_host(classifier.load_batch([Segment(block, 1 / model.cofactor)]))
    assert list(cells.best_match) == [model.populations[code] for code in labels.best_match]
    np.testing.assert_array_equal(cells.novelty, labels.novelty)
    assert actual.clusters.empty and actual.populations == model.populations


def test_far_empty_and_broken_samples_keep_their_rows(study, model, tmp_path):
    def add_non_finite_values(events):
        events[[3, 7], -1] = np.nan, np.inf
        return events

    def scramble(events):
        events[:, -32:] = events[:, -32:][:, np.random.default_rng(0).permutation(32)]
        return events

    changes = {
        "nan": add_non_finite_values,
        "far": scramble,
        "empty": lambda events: events[:0],
        "one": lambda events: events[:1],
    }
    files = [
        write_modified_fcs(study.files[0], tmp_path / f"{name}.fcs", change)
        for name, change in changes.items()
    ]
    actual = run_annotate(files, model, tmp_path / "out")
    table = actual.frequencies.set_index("sample")

    assert list(actual.cells("nan").query("reason == 'not finite'").index) == [3, 7]
    assert table.fraction["nan"].sum() == pytest.approx(1)
    far = actual.cells("far")
    assert set(far.status) == {"withheld"} and far.best_match.notna().all() and far.population.isna().all()
    assert table.loc["far", ["cells", "fraction"]].isna().all(axis=None)
    assert "far" not in pd.read_csv(actual.directory / "counts.csv")
    assert actual.cells("empty").empty and table.cells["empty"].sum() == 0
    assert table.cells["one"].sum() == 1


def test_names_stay_text_and_inside_the_output_directory(study, model, tmp_path):
    names = ["../../outside", "a/b", "a_b", "A_B", "=1+1", "007", "NA", "population"]
    (sample,) = open_inputs(
        [write_modified_fcs(study.files[0], tmp_path / "a.fcs", lambda events: events[:50])], model, tmp_path
    )
    samples = [replace(sample, name=name, details={"cells": "=2", "day": "01"}) for name in names]
    actual = run_annotate(samples, model, tmp_path / "deep" / "out", *NO_DISCOVERY)
    assert list(actual.samples["sample"]) == list(actual.frequencies["sample"].unique()) == names
    assert len({path.name.lower() for path in tmp_path.rglob("cells/*.parquet")}) == len(names)
    assert {actual.cells_path(name).resolve().parent for name in names} == {
        actual.directory.resolve() / "cells"
    }
    assert actual.sheet_columns == ("cells_", "day") and set(actual.frequencies.day) == {"01"}
    assert "\n=" not in (actual.directory / "frequencies.csv").read_text()
    assert pd.read_csv(actual.directory / "counts.csv").shape[1] == 1 + len(names)


def test_a_cells_scores_depend_on_neither_its_file_name_nor_the_cohort(
    uneven_study, baseline, model, tmp_path
):
    copy = shutil.copy(uneven_study.files[3], tmp_path / "other.fcs")
    alone = run_annotate([copy], model, tmp_path / "out", *NO_DISCOVERY, "seed=5").cells("other")
    columns = ["best_match", "confidence", "novelty"]
    pd.testing.assert_frame_equal(alone[columns], baseline.cells("donor_04")[columns])


def calibrate_pairwise(values, population):
    """Return the population, or -1, that one round of the paper's rule gives each cell that has none."""
    matrix = spearmanr(values, axis=1).statistic
    np.fill_diagonal(matrix, np.nan)
    scores = np.full((np.sum(population < 0), population.max() + 1), -np.inf)
    for code in np.flatnonzero(np.bincount(population[population >= 0]) > 1):
        to_members = matrix[:, population == code]
        correlation = to_members[population < 0].mean(axis=1)
        scores[:, code] = np.where(
            correlation > np.nanmean(to_members[population == code]), correlation, -np.inf
        )
    return np.where(np.isfinite(scores.max(axis=1)), scores.argmax(axis=1), -1)


def test_the_papers_calibration_matches_the_pairwise_rule(study, model, tmp_path):
    method = model.settings["method"] | {"calibration": {"against": "cohort", "rounds": 50}}
    paper = replace(
        model,
        settings=model.settings | {"method": method},
        thresholds=replace(model.thresholds, novelty=0.75),
    )
    files = [
        write_modified_fcs(file, tmp_path / file.name, lambda events: events[:400])
        for file in study.files[:2]
    ]
    actual = run_annotate(
        files, paper, tmp_path / "out", *NO_DISCOVERY, "batch=none", "clean=false", "chunk_size=97"
    )

    values = np.arcsinh(np.vstack([open_fcs(file).read_stored(0, 400)[:, -32:] for file in files]) / 5)
    first = Classifier(select_backend("cpu"), paper).label_values(values).population
    expected, returned = first.copy(), []
    while True:
        aside = expected < 0
        moves = calibrate_pairwise(values, expected)
        if (moves < 0).all():
            break
        expected[aside] = moves
        returned.append(int((moves >= 0).sum()))
    cells = pd.concat([actual.cells(file.stem) for file in files])
    assert len(returned) > 1 and actual.run["calibration"]["returned"] == returned
    assert list(cells.population.fillna("")) == [(*model.populations, "")[code] for code in expected]
    assert list(cells.status == "calibrated") == list(first != expected)


def test_a_directory_without_results_is_named(tmp_path, results):
    with pytest.raises(InputError, match="no results here"):
        Results(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(results.run | {"format_version": 99}))
    with pytest.raises(InputError, match="later dgcytof"):
        Results(tmp_path)
    with pytest.raises(InputError, match="no results for a sample 'nobody'"):
        results.cells("nobody")
