"""Directories of each format, from a simulated study, still open whole. Release 0.1.0 wrote format 1."""

import os
import shutil
import zipfile

import numpy as np
import pytest

import dgcytof
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.compose import compose
from dgcytof.io.model_file import compute_model_id
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.workflows.evaluate import Evaluation
from dgcytof.workflows.tune import Tuning


@pytest.fixture
def stored(request, tmp_path):
    with zipfile.ZipFile(request.path.parent / "format_1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_results_give_every_table_and_figure(stored):
    results = dgcytof.Results(stored / "results")
    assert results.clusters[["cluster", "cells"]].to_numpy().tolist() == [["novel_1", 165], ["novel_2", 42]]
    assert results.cluster_counts["cells"].sum() == 207
    assert results.samples["known"].tolist() == [418, 333]
    assert results.frequencies.groupby("condition")["cells"].sum().tolist() == [500, 500]
    assert (results.cells("donor_02")["status"] == "novel").sum() == 138
    assert results.sampled_cells[list(results.marker_columns)].shape == (1000, 13)
    assert results.correction("donor_01") is None
    assert results.correction("donor_02").curves.values.shape == (13, 64)
    assert {"umap_3d", "novel_1", "frequencies"} <= results.figures().keys()


def test_results_can_be_promoted(stored):
    model = dgcytof.promote(stored / "results", {"novel_1": "NKT"}, device="cpu")
    assert model.populations == (*dgcytof.Results(stored / "results").model.populations, "NKT")


def test_a_stored_run_takes_an_export_and_keeps_its_labels(stored):
    before = dgcytof.Results(stored / "results").cells("donor_01")
    results = dgcytof.annotate(
        stored / "cohort",
        stored / "results" / "model",
        stored / "results",
        samples=stored / "samples.csv",
        overrides=["export=fcs", "report.enabled=false", "device=cpu"],
    )
    assert results.cells("donor_01")["best_match"].equals(before["best_match"])
    np.testing.assert_allclose(results.cells("donor_01")["confidence"], before["confidence"], atol=1e-5)
    assert len(dgcytof.read(stored / "results" / "fcs" / "donor_01.fcs")) == 500


def test_an_evaluation_and_a_search_open(stored):
    evaluation = Evaluation(stored / "scores")
    assert evaluation.confusion.to_numpy().sum() == len(evaluation.cells) == 900
    assert evaluation.figures().keys() == {"confusion", "roc"}
    assert "weighted F1" in repr(evaluation) and "Weighted F1" in evaluation._repr_html_()
    assert evaluation.headline["macro_f1"] == evaluation["macro_f1"]
    tuning = Tuning(stored / "search")
    assert len(tuning.trials) == 3
    assert compose(config=tuning.config).method.network.dropout == tuning.headline["dropout"] == 0.47


def add_export(stored):
    settings = ["export=fcs", "report.enabled=false", "device=cpu"]
    results = stored / "results"
    dgcytof.annotate(
        stored / "cohort", results / "model", results, samples=stored / "samples.csv", overrides=settings
    )


def edit_clusters(stored, seconds_after_run):
    path = stored / "results" / "clusters.csv"
    path.write_text("edited")
    mtime = (stored / "results" / "run.json").stat().st_mtime + seconds_after_run
    os.utime(path, (mtime, mtime))
    return path


def test_a_file_newer_than_its_stored_run_is_not_replaced(stored):
    edited = edit_clusters(stored, seconds_after_run=60)
    with pytest.raises(dgcytof.OutputError, match=r"clusters\.csv: .*modified"):
        add_export(stored)
    assert edited.read_text() == "edited"


@pytest.mark.parametrize("has_state_directory", [True, False])
def test_an_edit_hidden_by_copying_a_stored_run_is_backed_up(stored, has_state_directory):
    if not has_state_directory:
        shutil.rmtree(stored / "results" / ".dgcytof")
    edit_clusters(stored, seconds_after_run=0)
    add_export(stored)
    assert [path.read_text() for path in stored.glob("results/backup-*/clusters.csv")] == ["edited"]


def test_overwrite_backs_up_a_stored_evaluation(stored, study):
    expected = (stored / "scores" / "metrics.json").read_bytes()
    settings = ["evaluate.folds=2", "method.network.batches=20", "discovery.enabled=false", "workers=1"]
    with pytest.raises(dgcytof.OutputError, match=r"another run.*overwrite=true"):
        dgcytof.evaluate(study.reference, stored / "scores", overrides=settings)
    dgcytof.evaluate(study.reference, stored / "scores", overrides=settings, overwrite=True)
    assert [path.read_bytes() for path in stored.glob("scores/backup-*/metrics.json")] == [expected]


def test_format_2_results_open_and_their_model_labels_as_it_did(request, tmp_path):
    shutil.unpack_archive(request.path.parent / "format_2.zip", tmp_path)
    stored = dgcytof.Results(tmp_path / "results")
    assert (
        stored.counts.sum().tolist() == [500, 500] and {"novel_1", "frequencies"} <= stored.figures().keys()
    )
    assert stored.correction("donor_02").curves.values.shape == (13, 64)
    cells = stored.sampled_cells.query("sample == 'donor_02'")
    values = stored.correction("donor_02").apply(CpuBackend(), cells[list(stored.marker_columns)].to_numpy())
    labels = Classifier(CpuBackend(), stored.model).label_values(values)
    assert [stored.populations[code] for code in labels.best_match] == list(cells["best_match"])
    np.testing.assert_allclose(labels.novelty, cells["novelty"], atol=1e-3)


def test_format_2_results_have_no_tree_and_gain_the_new_columns_when_extended(request, tmp_path):
    shutil.unpack_archive(request.path.parent / "format_2.zip", tmp_path)
    stored = dgcytof.Results(tmp_path / "results")
    assert stored.parents == {} and stored.parent_totals.empty and stored.frequencies["parent"].isna().all()
    assert stored.frequencies["fraction_of_parent"].equals(stored.frequencies["fraction"])
    assert compute_model_id(stored.model) == stored.run["recipe"]["model"]
    assert dgcytof.inspect(stored.directory / "model").populations["cells"].sum() == 1500

    before = stored.cells("donor_01")
    settings = ["export=csv", "batch=populations", "report.enabled=false", "device=cpu"]
    results = dgcytof.annotate(
        tmp_path / "cohort",
        stored.model,
        stored.directory,
        samples=tmp_path / "samples.csv",
        overrides=settings,
    )
    cells = results.cells("donor_01")
    assert cells["best_match"].equals(before["best_match"])
    assert cells["runner_up"].notna().all() and (cells["runner_up"] != cells["best_match"]).all()


def test_format_3_results_open_and_their_model_keeps_its_tree(request, tmp_path):
    shutil.unpack_archive(request.path.parent / "format_3.zip", tmp_path)
    stored = dgcytof.Results(tmp_path / "results")
    assert stored.model.enclosing_gates == ("T cells",) and "frequencies" in stored.figures()
    cells = stored.cells("donor_02")
    assert stored.parent_totals["cells"].iloc[1] == (cells["parent"] == "T cells").sum()
    sampled = stored.sampled_cells.query("sample == 'donor_02' and status == 'ungated'")
    values = stored.correction("donor_02").apply(
        CpuBackend(), sampled[list(stored.marker_columns)].to_numpy()
    )
    labels = Classifier(CpuBackend(), stored.model).label_values(values)
    assert [stored.populations[code] for code in labels.runner_up] == list(sampled["runner_up"])
    assert (labels.parent == 0).tolist() == cells["parent"][sampled["row"]].notna().tolist()
    assert 0 < np.count_nonzero(labels.parent == 0) < len(sampled)
