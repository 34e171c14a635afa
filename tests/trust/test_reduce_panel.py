"""`dgcytof train MODEL --without MARKER`, and the options of train that exclude each other."""

from dataclasses import replace

import numpy as np
import pytest
from gated_panel import MARKERS, PARENTS

import dgcytof
from dgcytof.cli import main
from dgcytof.core.model import Boundaries
from dgcytof.stages.classification.confusion import find_lost_distinctions


def test_a_constant_marker_is_not_required(tree_model):
    assert [channel.marker for channel in tree_model.markers] == MARKERS


def test_a_model_without_a_marker_names_the_lost_pair_and_labels_the_rest(
    tree_model, tree_cohort, tmp_path, capsys
):
    assert (
        main(["train", str(tree_model.path), "--without", "igm", "CD56", "--out", str(tmp_path / "m")]) == 0
    )
    assert "Switched B and IgM+ B can no longer be told apart without IgM, CD56" in capsys.readouterr().err
    model = dgcytof.load_model(tmp_path / "m")
    assert model.summary["inseparable"] == [["Switched B", "IgM+ B"]] and model.parents == PARENTS

    cells = tree_cohort.query("sample == 'a'")[["CD3", "CD4", "CD8", "CD19", "CD14", "sample"]]
    results = dgcytof.annotate(
        cells, model, scale="arcsinh", overrides=["discovery.enabled=false", "report.enabled=false"]
    )
    np.testing.assert_allclose(results.counts["a"][["CD4 T", "CD8 T", "Monocytes"]], [700, 500, 400], atol=3)
    totals = results.parent_totals.set_index("population")["cells"]
    np.testing.assert_allclose(totals[["T cells", "B cells"]], [1400, 500], atol=3)


def test_overlapping_populations_are_decided_by_their_real_sizes(tree_model):
    """The synthetic cells have 100 switched and 400 IgM+ B cells; here the former stand for 40 each."""
    cells, switched = tree_model.reference, tree_model.populations.index("Switched B")
    weight = np.where(cells.label == switched, np.float32(40), cells.weight)
    markers = np.array([MARKERS.index("IgM"), MARKERS.index("CD14")], np.int32)
    grid, uncertainty = np.ones(2, np.float32), np.zeros((6, 2, 64), np.float32)
    boundaries = Boundaries(markers, grid, grid, uncertainty, np.float32([0.3, 1]), grid)
    model = dgcytof.train(
        replace(tree_model, reference=replace(cells, weight=weight), boundaries=boundaries), without="IgM"
    )
    assert model.summary["inseparable"] == [["IgM+ B", "Switched B"]]
    assert model.summary["populations"]["Switched B"]["cells"] == 4000
    assert [model.markers[index].marker for index in model.boundaries.markers] == ["CD14"]
    assert model.boundaries.penalty.tolist() == [1]


def test_only_a_new_confusion_of_several_cells_is_a_lost_distinction():
    previous = np.array([[70, 30, 0, 0], [0, 100, 0, 0], [0, 0, 10, 0]])
    current = np.array([[65, 35, 0, 0], [0, 60, 0, 40], [2, 0, 8, 0]])
    assert find_lost_distinctions(previous, current) == [(1, 3, 0.4, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"without": "CD199"}, "no such marker. Did you mean CD19"),
        ({"without": MARKERS[1:]}, "leaves 1 of the model's 7 markers"),
        ({"without": []}, "names no marker"),
        ({"without": "IgM", "panel": "panel.csv"}, "--panel cannot be combined with --without"),
        ({"without": "IgM", "table": "table.csv"}, "--table cannot be combined with --without"),
        ({"table": "table.csv", "label_column": "gate"}, "--label-column cannot be combined with --table"),
        ({"without": "IgM", "overrides": ["method=paper"]}, "contradicts the model"),
        ({}, "A model is not a reference"),
    ],
)
def test_invalid_options_are_refused(tree_model, options, message):
    with pytest.raises(dgcytof.DgcytofError, match=message):
        dgcytof.train(tree_model.path, **options)


def test_without_refuses_gated_cells_and_never_replaces_its_input(tree_model, tree_reference):
    with pytest.raises(dgcytof.InputError, match="takes one model"):
        dgcytof.train(tree_reference, without="IgM")
    with pytest.raises(dgcytof.OutputError, match="is the input model"):
        dgcytof.train(tree_model.path, tree_model.path, without="IgM", overwrite=True)
