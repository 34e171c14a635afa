"""`train --table`: reading the table, and labelling mixtures whose populations are known."""

import io
import logging

import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.cells import Status
from dgcytof.core.errors import InputError
from dgcytof.io.metadata.marker_table import read_marker_table
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.clustering.table_mixture import label_by_table

NAN = np.nan
MARKERS = ["CD3", "CD4", "CD8a", "CD19", "HLA-DR", "CD45"]
CENTRES = {
    "CD4 T": (4, 4, 0, 0, 0, 5),
    "CD8 T": (4, 0, 5, 0, 0, 5),
    "B": (0, 0, 0, 3, 4, 5),
    "monocytes": (0, 2, 0, 0, 4, 4.5),
}
TABLE = "population,CD3,CD4,CD8,CD19,hladr,CD45\nCD4 T,+,+,-,-,,+\nCD8 T,+,-,+,-,,+\nB,-,,-,+,+,+\n"


def draw_cells(sizes=(1000, 600, 60, 400), seed=0):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(0.2, 0.35, (len(truth), len(MARKERS)))
    return (np.array(list(CENTRES.values()))[truth] + noise).astype(np.float32), truth


def write_table(directory, text):
    (directory / "table.csv").write_text(text, encoding="utf-8")
    return directory / "table.csv"


@pytest.mark.parametrize(
    "text",
    [
        "Population,CD3,CD4\nT,1,\nother,-1,1\n",
        ",CD3,CD4\nT,1.0,NA\nother,-1.0,1.0\n",
        ",CD3,CD4\nT,1,0\nother,-1,1\n",
        "Cell type;CD3;CD4;notes\nT;+;+/-;see paper\nother;\N{MINUS SIGN};pos;\n",
        "population,CD3,CD4,CD99\nT,HI,,\nother,lo,'+,\n",
    ],
)
def test_spellings_of_one_table(text, tmp_path):
    table = read_marker_table(write_table(tmp_path, text))
    assert (table.populations, table.markers) == (("T", "other"), ("CD3", "CD4"))
    np.testing.assert_array_equal(table.levels, [[1, NAN], [-1, 1]])


def test_levels_between_and_a_data_frame():
    frame = pd.DataFrame({"CD3": [-1, 0, 0.5, NAN], "CD4": ["-", "lo", "+", "hi"]}, list("abcd"))
    levels = read_marker_table(frame).levels
    np.testing.assert_array_equal(levels[:, 0], frame["CD3"])
    assert levels[0, 1] == -1 < levels[1, 1] < levels[2, 1] < levels[3, 1] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("population,CD3\nT,2\nB,-1\n", "line 2 has '2' for CD3"),
        ("population,CD3\nT,yes\nB,-\n", "line 2 has 'yes' for CD3"),
        ("population,CD3\nT,1\nB,0\n", "has 0 but no negative level"),
        ("population,CD3\nT,+\nt,-\n", "t is on lines 2 and 3"),
        ("population,CD3\nT,+\nB,\n", "B has no marker level"),
        ("population,CD3\nT,+\nB,-\nNKT,1\n", "T and NKT have the same levels"),
        ("population,CD3\nT,+\nungated,-\n", "uses the name 'ungated' itself"),
        ("population,CD3\n" + "".join(f"p{row},+\n" for row in range(501)), "has 501 rows"),
        (TABLE.replace("CD19", "CD199x"), "CD199x is not among .* The closest is CD19"),
        ("population,CD45\nerythrocytes,-\n", "no row matches any cells .erythrocytes"),
        ("population,CD45\nleukocytes,+\n", "every cell fits leukocytes"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_table_is_refused_by_name(text, message, tmp_path):
    cells = pd.DataFrame(draw_cells((100, 100))[0], columns=MARKERS)
    with pytest.raises(InputError, match=message):
        dgcytof.train(cells, tmp_path / "model", table=write_table(tmp_path, text), device="cpu")
    assert not (tmp_path / "model").exists()


def test_a_middle_level_and_a_general_row(backend):
    values, truth = draw_cells()
    levels = np.full((3, len(MARKERS)), NAN)
    levels[0, 0], levels[1, :2], levels[2, :2] = 1, (1, 1), (-1, 0)
    label = label_by_table(backend, values, np.ones(len(truth)), levels, 0)
    assert np.mean(label == np.array([1, 0, -1, 2])[truth]) > 0.99


def test_a_model_from_a_table(tmp_path, caplog):
    text = TABLE + "doublets,+,+,+,+,,\nactivated CD8 T,+,-,+,-,+,+\n"
    hierarchy = pd.read_csv(io.StringIO("population,parent\nCD4 T,T\nCD8 T,T\ndoublets,other\n"))
    cells = pd.DataFrame(5 * np.sinh(draw_cells()[0]), columns=MARKERS)
    with caplog.at_level(logging.WARNING, "dgcytof"):
        model = dgcytof.train(
            cells,
            tmp_path / "model",
            table=write_table(tmp_path, text),
            hierarchy=hierarchy,
            overrides=["method.network.batches=200", "device=cpu"],
        )
    assert "match no cells, and are left out of the model: doublets, activated CD8 T." in caplog.text
    assert "tells these rows apart: CD8 T and activated CD8 T" in caplog.text
    assert model.populations == ("CD4 T", "CD8 T", "B") and model.path.exists()
    assert model.parents == {"CD4 T": "T", "CD8 T": "T"}
    values, truth = draw_cells(seed=1)
    labels = Classifier(CpuBackend(), model).label_values(values)
    assert np.mean(labels.population == np.where(truth == 3, -1, truth)) > 0.99
    assert np.mean(labels.status[truth == 3] == Status.UNGATED) > 0.99
