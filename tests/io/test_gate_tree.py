"""The gate tree from nested gate files, and from a hierarchy sheet."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.gate_tree import merge_gate_paths
from dgcytof.io.gates.reference import read_reference
from tests.io.builders import write_fcs
from tests.io.workspace_builders import (
    COUNTS,
    EXPECTED_COUNTS,
    MARKERS,
    count_enclosed_cells,
    count_labels,
    make_blood,
)

GATE_ROWS = {
    "Live": np.r_[:400],
    "T cells": np.r_[:240],
    "CD4 T": np.r_[:120],
    "CD8 T": np.r_[120:210],
    "B": np.r_[240:310],
    "NK": np.r_[310:360],
}
T_CELL_PARENTS = {"CD4 T": "T cells", "CD8 T": "T cells"}
PARENTS = T_CELL_PARENTS | dict.fromkeys(["T cells", "B", "NK"], "Live")


def write_gates(directory, rows, pattern="{}", seed=0):
    for name, selected_rows in rows.items():
        write_fcs(directory / f"{pattern.format(name)}.fcs", make_blood(seed=seed)[selected_rows], MARKERS)
    return directory


@pytest.mark.parametrize(
    "t_cell_rows",
    [np.r_[:240], np.r_[5:240], np.r_[5:200, 205:240], np.r_[:180, 210:240], np.r_[:240, 310:315]],
)
@pytest.mark.parametrize("pattern", ["{}", "export_d1_{}", "{}_d1"])
def test_a_child_keeps_its_cells_where_it_leaves_its_parent(tmp_path, t_cell_rows, pattern):
    reference = read_reference(
        [write_gates(tmp_path, GATE_ROWS | {"T cells": t_cell_rows}, pattern)], Settings()
    )
    assert (count_labels(reference), reference.parents) == (EXPECTED_COUNTS, PARENTS)
    assert count_enclosed_cells(reference) == {"T cells": 30, "Live": 40}


def test_an_only_child_with_a_few_cells_outside_its_parent(tmp_path):
    rows = {"T cells": np.r_[5:240], "CD4 T": np.r_[:120], "B": np.r_[240:310]}
    reference = read_reference([write_gates(tmp_path, rows)], Settings())
    assert (count_labels(reference), reference.parents) == (
        {"CD4 T": 120, "B": 70, None: 120},
        {"CD4 T": "T cells"},
    )


def test_a_downsampled_parent_takes_no_cells_from_its_children(tmp_path, caplog):
    rows = {name: GATE_ROWS[name] for name in ("CD4 T", "CD8 T", "B")} | {"T cells": np.r_[:240:2]}
    reference = read_reference([write_gates(tmp_path, rows)], Settings())
    assert count_labels(reference) == {"CD4 T": 120, "CD8 T": 90, "B": 70, None: 15}
    assert "T cells: lies mostly in CD4 T, CD8 T, so it is no population" in caplog.text


def test_samples_share_one_tree_and_whole_files_are_no_gates(tmp_path):
    write_gates(tmp_path, {name: rows for name, rows in GATE_ROWS.items() if name != "T cells"}, "d1_{}")
    write_gates(tmp_path, {name: rows for name, rows in GATE_ROWS.items()}, "d2_{}", seed=1)
    write_fcs(tmp_path / "d2.fcs", np.r_[make_blood(seed=1), make_blood(seed=2)[-10:]], MARKERS)
    reference = read_reference([tmp_path], Settings())
    assert (reference.parents, reference.samples) == (PARENTS, ("d1", "d2"))
    assert count_enclosed_cells(reference) == {"T cells": 30, "Live": 70 + 40}


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=4), max_size=8))
def test_merged_paths_form_no_cycle(paths):
    parents = merge_gate_paths(paths)
    assert all([parent, name] in [path[-2:] for path in paths] for name, parent in parents.items())
    for name in parents:
        for _ in range(len(parents) + 1):
            name = parents.get(name)
        assert name is None


def read_with_hierarchy(tmp_path, text, labels=tuple(COUNTS)):
    (tmp_path / "tree.csv").write_text(text, encoding="utf-8")
    table = pd.DataFrame(make_blood(), columns=MARKERS).assign(label=np.repeat(labels, list(COUNTS.values())))
    return read_reference([table], Settings(), hierarchy=tmp_path / "tree.csv")


@pytest.mark.parametrize(
    "text",
    [
        "population,parent\nCD4 T,T cells\nCD8 T,T cells\nT cells,Live\nB,Live\nNK,Live\n",
        "\ufeffOur gates\n\nParent;Population\nT cells;CD4 T\nt  CELLS ;cd8 t\n"
        "Live;T cells\nLive;B\nLive;NK\n;\n",
        "gate,parent\nLive,root\nmonocytes,NA\nungated,\nB,Live\nB,Live\nNK,Live\n"
        "T cells,Live\nCD4 T,T cells\nCD8 T,T cells",
    ],
)
def test_a_hierarchy_sheet(tmp_path, text):
    reference = read_with_hierarchy(tmp_path, text)
    assert (reference.parents, count_labels(reference)) == (PARENTS, COUNTS)


def test_a_label_may_also_be_a_parent(tmp_path):
    labels = ["CD4 T", "CD8 T", "T cells", "B", "NK", ""]
    reference = read_with_hierarchy(tmp_path, "population,parent\nCD4 T,T cells\nCD8 T,T cells", labels)
    assert (reference.parents, count_labels(reference)["T cells"]) == (T_CELL_PARENTS, 30)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("B,x\nx,y\ny,x", "cycle: (x > y > x|y > x > y)"),
        ("B,B", "cycle: B > B"),
        ("CD4T,T", r"line 2: 'CD4T' is not a population.*Did you mean CD4 T\?"),
        (",T", "line 2: '' is not a population"),
        ("B,x\nNK,x\nB,y", r"B has two parents: x \(line 2\) and y \(line 4\)"),
        ("", "has 0 rows"),
    ],
)
def test_an_invalid_hierarchy_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"tree\.csv: .*{message}"):
        read_with_hierarchy(tmp_path, f"population,parent\n{rows}\n")


def test_a_sheet_changes_only_the_parents_that_it_lists(tmp_path):
    (tmp_path / "tree.csv").write_text(
        "population,parent\nT cells,Lymphocytes\nB,Lymphocytes\nLymphocytes,Live\nNK,\n"
    )
    reference = read_reference(
        [write_gates(tmp_path, GATE_ROWS)], Settings(), hierarchy=tmp_path / "tree.csv"
    )
    assert reference.parents == T_CELL_PARENTS | {
        "T cells": "Lymphocytes",
        "B": "Lymphocytes",
        "Lymphocytes": "Live",
    }
    assert count_enclosed_cells(reference) == {"T cells": 30, "Live": 40}
