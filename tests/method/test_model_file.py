import json
import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.metrics import pairwise_distances

import dgcytof
from dgcytof.backends import select_backend
from dgcytof.conf.compose import compose
from dgcytof.core.errors import InputError, OutputError
from dgcytof.io import model_file
from dgcytof.io.model_file import compute_model_id, load_model, save_model
from dgcytof.simulate import POPULATIONS, marker_channels, simulate_cells
from dgcytof.stages.classification.classifier import Classifier


def test_a_model_comes_back_whole(model, tmp_path):
    save_model(model, tmp_path / "copy")
    copy = load_model(tmp_path / "copy")
    assert compute_model_id(copy) == compute_model_id(model)
    assert (copy.markers, copy.populations, copy.summary) == (model.markers, model.populations, model.summary)
    assert np.array_equal(copy.reference.values, model.reference.values)


def test_the_file_is_json_and_arrays(model_path):
    content = model_path.read_bytes()
    header = json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]])
    assert json.loads(header.pop("__metadata__")["dgcytof"])["format_version"] == 3
    assert {array["dtype"] for array in header.values()} <= {"F32", "F64", "I16", "I32", "I64"}


def test_a_format_1_model_still_labels_as_it_did(request):
    model = load_model(request.path.parent / "format_1.model")
    cells = np.array([[4, 0.2, 0.2], [0.2, 4, 0.2], [4, 0.2, 5]], np.float32)
    labels = Classifier(select_backend("cpu"), model).label_values(cells)
    assert [model.populations[index] for index in labels.best_match] == ["T", "B", "T"]
    assert (labels.novelty > 0.99).tolist() == [False, False, True]
    assert [marker.marker for marker in model.markers] == ["CD3", "CD19", "CD56"]
    assert len(model.reference.values) == 200


def test_a_paper_model_of_release_0_2_labels_as_it_did_and_keeps_the_papers_settings(request):
    model = load_model(request.path.parent / "format_1_paper.model")
    cells = pd.DataFrame([[4, 0.2, 0.2], [0.2, 4, 0.2], [2.2, 1.8, 0.2]], columns=["CD3", "CD19", "CD56"])
    results = dgcytof.annotate(cells.assign(sample="a"), model, scale="arcsinh", report={"enabled": False})
    assert results.cells("a")["best_match"].tolist() == ["T", "B", "T"]
    assert results.cells("a")["status"].tolist() == ["known", "known", "unassigned"]
    np.testing.assert_allclose(results.cells("a")["confidence"], [0.999608, 0.999719, 0.93197], atol=1e-5)
    migrated, paper = compose(keywords=model.settings).method, compose(["method=paper"]).method
    assert (migrated.network.jitter, migrated.network.synthetic) == (
        paper.network.jitter,
        paper.network.synthetic,
    )
    assert replace(migrated, network=paper.network) == paper


def find_nearest_stored_row(path, cells):
    """Return the least Chebyshev distance from any of `cells` to a row of any stored array of their width."""
    arrays = safetensors.numpy.load_file(path).values()
    rows = np.concatenate(
        [array.reshape(-1, cells.shape[1]) for array in arrays if array.shape[-1] == cells.shape[1]]
    )
    return pairwise_distances(cells, rows[np.isfinite(rows).all(axis=1)], "chebyshev").min()


def test_a_saved_model_holds_no_real_cell_even_of_a_tiny_population(tmp_path):
    counts, codes = simulate_cells(2000)
    table = pd.DataFrame(counts, columns=[channel.marker for channel in marker_channels(32)])
    table["label"] = ["single", "pair", "pair", *np.array(POPULATIONS)[codes[3:]]]
    dgcytof.train(table, tmp_path / "model", device="cpu", method={"network": {"batches": 20}})
    assert find_nearest_stored_row(tmp_path / "model", np.arcsinh(counts / 5)) > 0.1


def test_a_migrated_model_is_saved_without_its_real_cells_and_keeps_its_id(request, tmp_path):
    path = request.path.parent / "format_1.model"
    real_cells = safetensors.numpy.load_file(path)["reference.values"]
    save_model(load_model(path), tmp_path / "model")
    assert find_nearest_stored_row(path, real_cells) == 0
    # With three markers, two of them often 0, a synthetic cell can lie very near a real one by chance.
    assert find_nearest_stored_row(tmp_path / "model", real_cells) > 1e-6
    assert compute_model_id(load_model(tmp_path / "model")) == compute_model_id(load_model(path))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: content[:-100], "cut off"),
        (lambda content: b"sample,label\n", "not a dgcytof model"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
    ],
)
def test_a_corrupt_file_is_named(model_path, tmp_path, corrupt, cause):
    (tmp_path / "corrupt").write_bytes(corrupt(model_path.read_bytes()))
    with pytest.raises(InputError, match=f"corrupt: .*{cause}"):
        load_model(tmp_path / "corrupt")


def test_a_later_format_asks_for_an_upgrade(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        save_model(model, tmp_path / "later")
    with pytest.raises(InputError, match="Upgrade"):
        load_model(tmp_path / "later")


def test_only_a_model_is_overwritten_and_only_if_asked(model, tmp_path):
    save_model(model, tmp_path / "model")
    with pytest.raises(OutputError, match="overwrite=true"):
        save_model(model, tmp_path / "model")
    save_model(model, tmp_path / "model", overwrite=True)
    (tmp_path / "cells.csv").write_text("CD3\n1\n")
    with pytest.raises(OutputError, match="not a dgcytof model"):
        save_model(model, tmp_path / "cells.csv", overwrite=True)
    assert (tmp_path / "cells.csv").read_text() == "CD3\n1\n"


def test_a_closing_slash_names_a_directory(model, tmp_path):
    with pytest.raises(OutputError, match="is a directory"):
        save_model(model, f"{tmp_path}/models/")
    assert not list(tmp_path.iterdir())
