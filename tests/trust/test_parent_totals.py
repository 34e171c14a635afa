"""Parents' totals, from a hierarchy sheet to the tables, the report and the scores."""

from dataclasses import replace

import numpy as np
import pytest
from gated_panel import FAST_SETTINGS, HIERARCHY, MARKERS, PARENTS, POPULATIONS
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import dgcytof
from dgcytof.core.cells import NONE
from dgcytof.core.hierarchy import list_parent_gates, sort_depth_first
from dgcytof.core.samples import Channel, Reference
from dgcytof.stages.classification.parent_gates import infer_enclosing_gates
from dgcytof.workflows.annotate.parent_totals import compute_parent_totals
from dgcytof.workflows.evaluate.levels import score_levels


def build_reference(table, parents):
    label = np.array([POPULATIONS.index(name) if name else NONE for name in table["label"]], np.int16)
    values, markers = table[MARKERS].to_numpy(np.float32), tuple(Channel(name, "", name) for name in MARKERS)
    sample = np.zeros(len(label), np.int32)
    return Reference(values, label, sample, markers, tuple(POPULATIONS), ("a",), 5.0, parents=parents)


def test_the_model_file_keeps_the_tree(tree_model):
    stored = dgcytof.load_model(tree_model.path)
    assert (stored.parents, stored.enclosing_gates) == (PARENTS, ("T cells",))
    assert set(stored.populations) == set(POPULATIONS)
    np.testing.assert_array_equal(stored.parent_bounds, tree_model.parent_bounds)
    assert np.count_nonzero(stored.reference.enclosing_gate == 0) == pytest.approx(200, abs=2)


def test_a_parent_counts_its_ungated_and_novel_cells(tree_results):
    totals = tree_results.parent_totals.pivot(index="population", columns="sample", values="cells")
    expected = {"Lymphocytes": [1900, 1650], "T cells": [1400, 1150], "B cells": [500, 500]}
    np.testing.assert_allclose(totals.loc[list(expected)], list(expected.values()), atol=5)
    rows = tree_results.frequencies.query("sample == 'b'").set_index("population")
    assert rows["cells"].sum() == 2250 and rows["fraction"].sum() == pytest.approx(1)
    expected_parents = {name: PARENTS[name] for name in POPULATIONS[:4]} | {"novel_1": "T cells"}
    assert rows["parent"].dropna().to_dict() == expected_parents
    assert rows.loc["CD4 T", "fraction_of_parent"] == rows.loc["CD4 T", "cells"] / totals.loc["T cells", "b"]
    assert rows.loc["Monocytes", "fraction_of_parent"] == rows.loc["Monocytes", "fraction"]
    t_cells = tree_results.parent_totals.query("sample == 'b' and population == 'T cells'").iloc[0]
    assert (t_cells["parent"], t_cells["fraction_of_parent"]) == (
        "Lymphocytes",
        pytest.approx(1150 / 1650, abs=0.005),
    )


def test_the_cells_files_add_up_to_the_totals(tree_results, tree_cohort):
    cells = tree_results.cells("b").assign(kind=tree_cohort.query("sample == 'b'")["kind"].to_numpy())
    total = tree_results.parent_totals.query("sample == 'b' and population == 'T cells'")["cells"].item()
    assert (cells["parent"] == "T cells").sum() == total
    assert set(cells.query("kind == 'double-negative T'")["status"]) == {"ungated"}
    assert cells.query("kind in ('unstained', 'Monocytes')")["parent"].isna().all()
    assert set(cells.query("kind == 'double-positive T'")[["best_match", "runner_up"]].stack()) == {
        "CD4 T",
        "CD8 T",
    }


def test_unassigned_cells_count_towards_the_gate_around_them(tree_cohort, exclusive_model):
    cells = tree_cohort.query("sample == 'b'")[[*MARKERS, "sample"]]
    results = dgcytof.annotate(
        cells, exclusive_model, scale="arcsinh", overrides=["discovery.enabled=false", "report.enabled=false"]
    )
    assert results.samples["unassigned"].item() > 50  # Calibration returns the other double-positive cells.
    assert results.parent_totals.set_index("population")["cells"]["T cells"] == pytest.approx(1150, abs=5)


def test_a_flat_model_has_no_parents(results):
    assert results.parents == {} and results.parent_totals.empty
    assert results.frequencies["parent"].isna().all()
    assert results.frequencies["fraction_of_parent"].equals(results.frequencies["fraction"])


def test_the_report_lists_each_gate_with_its_total(tree_results):
    page = (tree_results.directory / "report.html").read_text()
    table = page[page.index('id="gate-tree-table"') :].partition("</table>")[0]
    total = tree_results.parent_totals.query("population == 'T cells'")["cells"].sum()
    assert f'1em">T cells</td><td>{total:,}</td>' in table.replace("\n      ", "")


def test_a_total_is_unreliable_only_if_one_of_its_parts_is(tree_model):
    is_unreliable = np.eye(6, dtype=bool)[[0, 4, 5]]  # CD4 T, monocytes, and the ungated cells.
    counts, enclosed = np.tile([1, 2, 4, 8, 16], (3, 1)), np.tile([0, 32, 64], (3, 1))
    totals = compute_parent_totals(tree_model, PARENTS, POPULATIONS, counts, enclosed, is_unreliable)
    assert tree_model.parent_gates == ("B cells", "Lymphocytes", "T cells")
    assert totals.counts[0].tolist() == [12, 111, 67]
    assert totals.is_unreliable.tolist() == [[False, True, True], [False] * 3, [False, True, True]]


def test_no_cell_is_inferred_for_a_parent_without_a_marker_of_its_own(tree_reference):
    parents = {
        "CD4 T": "Lymphocytes",
        "IgM+ B": "Lymphocytes",
        "CD8 T": "Lymphocytes",
        "Switched B": "Lymphocytes",
    }
    assert infer_enclosing_gates(build_reference(tree_reference, parents)).enclosing_gate is None


def test_no_cell_is_inferred_for_a_parent_that_was_drawn(tree_reference):
    reference = build_reference(tree_reference, PARENTS)
    enclosing_gate = np.full(len(reference.label), NONE, np.int16)
    enclosing_gate[np.flatnonzero(reference.label == NONE)[0]] = 0
    drawn = replace(reference, enclosing_gates=("T cells",), enclosing_gate=enclosing_gate)
    np.testing.assert_array_equal(infer_enclosing_gates(drawn).enclosing_gate, enclosing_gate)


@given(st.lists(st.integers(-1, 20), min_size=1, max_size=12))
def test_depth_first_order_keeps_each_subtree_together(choices):
    parents = {f"g{index}": f"g{choice}" for index, choice in enumerate(choices) if 0 <= choice < index}
    names = [f"g{index}" for index in reversed(range(len(choices)))]
    order, stack = sort_depth_first(parents, names), []
    assert sorted(order) == sorted(names)
    for name in order:
        while stack and stack[-1] != parents.get(name):
            stack.pop()
        assert bool(stack) == (name in parents)
        stack.append(name)


def test_level_scores_equal_scikit_learns(tree_reference):
    reference, rng = infer_enclosing_gates(build_reference(tree_reference, PARENTS)), np.random.default_rng(0)
    gates, count = list_parent_gates(PARENTS), len(reference.label)
    population = np.where(rng.random(count) < 0.3, rng.integers(-1, 5, count), reference.label)
    parent = rng.integers(-1, 3, count)
    scores = score_levels(reference, population, parent)

    def list_names(label, gate, gate_names):
        return [
            POPULATIONS[a] if a >= 0 else gate_names[b] if b >= 0 else "none"
            for a, b in zip(label, gate, strict=True)
        ]

    columns = (
        list_names(reference.label, reference.enclosing_gate, reference.enclosing_gates),
        list_names(population, parent, gates),
    )
    merged_by_level = {3: [], 2: POPULATIONS[:4], 1: ["T cells", "B cells"]}
    for level, merged in merged_by_level.items():
        columns = truth, predicted = [
            [PARENTS[name] if name in merged else name for name in item] for item in columns
        ]
        row = scores["levels"][level - 1]
        assert row["error_rate"] == pytest.approx(np.mean(np.array(truth) != predicted))
        assert row["macro_f1"] == pytest.approx(
            f1_score(truth, predicted, labels=list(set(truth)), average="macro")
        )
        for gate in (gate for gate in scores["gates"] if gate["level"] == level):
            assert gate["f1"] == pytest.approx(
                f1_score(truth, predicted, labels=[gate["gate"]], average="macro")
            )
    assert len(scores["gates"]) == 8


def test_evaluate_scores_each_level(tree_reference, tmp_path):
    overrides = ["evaluate.folds=2", "discovery.enabled=false", "workers=1"]
    evaluation = dgcytof.evaluate(
        tree_reference, tmp_path, hierarchy=HIERARCHY, overrides=overrides, **FAST_SETTINGS
    )
    assert evaluation.levels["gates"].tolist() == [2, 2, 4] and evaluation.levels["error_rate"].max() < 0.01
    t_cells = evaluation.gates.set_index("gate").loc["T cells"]
    assert t_cells["cells"] == pytest.approx(1400, abs=2) and t_cells["f1"] > 0.99
    assert "Gate level 3" in repr(evaluation)
    assert "Levels of the gate tree" in (tmp_path / "report.html").read_text()


def test_a_promoted_cluster_joins_the_gate_around_it(tree_results):
    model = dgcytof.promote(tree_results, {"novel_1": "DP T"}, device="cpu")
    assert (model.parents, model.enclosing_gates) == (PARENTS | {"DP T": "T cells"}, ("T cells",))
