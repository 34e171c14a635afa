"""`dgcytof inspect MODEL`."""

from dataclasses import replace

import numpy as np
import pytest
from gated_panel import POPULATIONS, POSITIVE_MARKERS, REFERENCE_SIZES

import dgcytof
from dgcytof.cli import main


def test_each_population_has_its_markers_levels_and_size(tree_model, tree_reference):
    inspection = dgcytof.inspect(tree_model)
    sizes = inspection.populations.set_index("population")["cells"].to_dict()
    assert sizes == {name: REFERENCE_SIZES[name] for name in POPULATIONS}
    for name, rows in inspection.markers.groupby("population"):
        assert set(rows.query("level == '+'")["marker"]) == set(POSITIVE_MARKERS[name])
        cells = tree_reference.query("label == @name")[rows["marker"]]
        np.testing.assert_allclose(
            rows[["p05", "median", "p95"]].T, cells.quantile([0.05, 0.5, 0.95]), atol=0.1
        )
    switched = inspection.markers.query("population == 'Switched B' and marker == 'IgM'").iloc[0]
    assert switched["level"] == "-" and 0.5 < switched["upper_bound"] < 2


def test_the_command_prints_the_tree_and_the_phenotypes(tree_model, capsys):
    assert main(["inspect", str(tree_model.path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"B cells 500", "CD4 T: CD3+ CD4+ CD8-", "confused with: nothing"} <= set(lines)
    assert "700 reference cells, in T cells, held-out F1 1.000" in lines


def test_a_model_without_stored_confusion_is_scored_on_its_synthetic_cells(tree_model):
    cells, (cd4, cd8) = tree_model.reference, map(tree_model.populations.index, ("CD4 T", "CD8 T"))
    label = cells.label.copy()
    label[np.flatnonzero(label == cd4)[:125]] = cd8
    inspection = dgcytof.inspect(replace(tree_model, summary={}, reference=replace(cells, label=label)))
    assert inspection.populations["confused_with"][cd8] == {"CD4 T": pytest.approx(0.2)}


def test_a_format_1_model_is_described(request):
    inspection = dgcytof.inspect(request.path.parent.parent / "method" / "format_1.model")
    phenotypes = inspection.populations.set_index("population")["phenotype"]
    assert "CD3+" in phenotypes["T"] and "CD19+" in phenotypes["B"]


def test_a_truncated_model_and_a_model_among_files_are_refused(tree_model, tmp_path):
    (tmp_path / "model").write_bytes(tree_model.path.read_bytes()[:500])
    with pytest.raises(dgcytof.InputError, match="cut off"):
        dgcytof.inspect(tmp_path / "model")
    with pytest.raises(dgcytof.InputError, match="--model MODEL"):
        dgcytof.inspect([tree_model.path, tmp_path])
