"""The API functions on objects in memory."""

import gc

import numpy as np
import pandas as pd
import pytest

import dgcytof

FAST = {"discovery": {"enabled": False}, "report": {"enabled": False}, "device": "cpu"}


@pytest.fixture(scope="module")
def frame(study, model):
    from flowio import FlowData

    file = FlowData(study.files[0])
    table = pd.DataFrame(file.as_array(preprocess=False), columns=file.pnn_labels)
    return table[[channel.name for channel in model.markers]].set_axis(study.markers, axis=1)


def test_read_gives_the_stored_values(study, frame):
    assert np.array_equal(dgcytof.read(str(study.files[0])).iloc[:, -len(study.markers) :], frame)


def test_frame_matches_its_file_and_the_temporary_directory_is_deleted(frame, model, results, study):
    actual = dgcytof.annotate(frame, model, **FAST)
    (name,) = actual.samples["sample"]
    assert actual.cells(name)["best_match"].equals(results.cells(study.files[0].stem)["best_match"])
    directory = actual.directory
    del actual
    gc.collect()
    assert not directory.exists()


def test_anndata_input_returns_an_annotated_copy(frame, model_path, results, study):
    import anndata

    with pd.option_context("future.infer_string", False):
        cells = anndata.AnnData(frame.to_numpy(np.float32), var=pd.DataFrame(index=list(study.markers)))
    annotated = dgcytof.annotate(cells, model_path, overrides=["discovery.enabled=false", "device=cpu"])
    assert list(annotated.obs["best_match"]) == list(results.cells(study.files[0].stem)["best_match"])
    assert np.array_equal(annotated.X, cells.X)
    assert "best_match" not in cells.obs


def test_train_on_a_frame_writes_nothing_without_out(frame, study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gates = np.array(study.populations)[study.truth[study.files[0].stem]]
    model = dgcytof.train(frame.assign(gate=gates), label_column="gate", method={"network": {"batches": 50}})
    assert isinstance(model, dgcytof.Model)
    assert set(model.populations) == set(gates)
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_raise_dgcytof_errors(frame, model):
    with pytest.raises(dgcytof.SettingsError, match="nearest is seed"):
        dgcytof.annotate(frame, model, sead=1)
    with pytest.raises(dgcytof.SettingsError, match="fixed in training"):
        dgcytof.annotate(frame, model, method="paper")
    with pytest.raises(dgcytof.InputError, match="No input"):
        dgcytof.annotate([], model)
    with pytest.raises(dgcytof.InputError, match="DataFrame was given instead of a path"):
        dgcytof.annotate(model, frame)
    with pytest.raises(dgcytof.InputError, match=r"(?s)lacks 22 of the 32 markers.*belong together") as error:
        dgcytof.annotate(frame.iloc[:, :10], model)
    assert len(str(error.value).splitlines()) < 8


def test_sheets_may_be_frames(study, model):
    sheets = {"samples": pd.read_csv(study.sheet), "panel": pd.read_csv(study.panel)}
    results = dgcytof.annotate(study.cohort, model, **sheets, **FAST)
    assert results.samples["condition"].tolist() == ["control", "treated"] * 2


def test_an_exported_file_trains_under_its_populations_names(study, model):
    results = dgcytof.annotate(study.files[0], model, export="fcs", **FAST)
    exported = results.directory / "fcs" / study.files[0].name
    retrained = dgcytof.train(exported, label_column="population", method={"network": {"batches": 50}})
    assert set(retrained.populations) == set(results.cells(study.files[0].stem)["population"].dropna())
    assert repr(retrained).startswith("Model(13 populations: B, ")
