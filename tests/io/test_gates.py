"""References from gate files, workspaces and Gating-ML."""

import logging

import flowkit
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.fcs.source import open_fcs
from dgcytof.io.gates import nesting
from dgcytof.io.gates.gate_names import split_names
from dgcytof.io.gates.reference import read_reference
from tests.io.builders import make_counts, write_fcs

EVENTS = make_counts(40)


def write_gate_files(directory, **rows):
    for name, selected_rows in rows.items():
        write_fcs(directory / f"{name}.fcs", EVENTS[list(selected_rows)])
    return directory


def get_labels_by_row(reference, events=EVENTS):
    """Each cell's row among the events, and its population."""
    distance = np.abs(reference.values[:, None] - np.arcsinh(events / 5)).sum(axis=2)
    assert distance.min(axis=1).max() < 1e-5
    rows = distance.argmin(axis=1).tolist()
    assert len(set(rows)) == len(rows)
    names = [reference.populations[code] if code >= 0 else None for code in reference.label]
    return dict(zip(rows, names, strict=True))


def build_expected_labels(**rows):
    return {
        row: None if name == "ungated" else name
        for name, selected_rows in rows.items()
        for row in selected_rows
    }


@pytest.mark.parametrize(
    "cut",
    [
        "d1|B cells, d1|NK",
        "|B_cells, |T_cells, |NK",
        "|B_cells, |T_cells",
        "d1|CD4_T, d1|CD8_T, d1|NK",
        "d1|CD4_naive, d1|CD4_memory",
        "|CD4_naive, |CD4_memory, |CD8_naive, |CD8_memory",
        "|Naive_B, |Memory_B, |Naive_T, |Memory_T",
        "d1|B, d1|NK, d2|B, d2|NK, d2|Mono",
        "d1|B, d2|NK",
        "anna|CD4_T, anna|CD8_T, ben|CD4_T, ben|CD8_T",
        "d1_stim|B, d1_stim|NK, d1_ref|B, d1_ref|NK, d2_ref|B, d2_ref|NK",
        "ctrl|B, ctrl|NK, pt_1|B, pt_1|NK",
        "export_Tube 1|Tregs, export_Tube 1|pDC",
        "x|pop_1, x|pop_2",
        "Marrow1_01_Basal1|Pre-B I, Marrow1_01_Basal1|CD11b- Monocyte",
        "d1|CD4_T",
        "Pre_treatment_d1|NK, Pre_treatment_d1|B, Pre_treatment_d2|NK, Pre_treatment_d2|B",
        "anna|P1, anna|P2, ben|P1, ben|P2",
    ],
)
def test_file_names_give_sample_and_population(cut):
    expected = [tuple(name.split("|")) for name in cut.split(", ")]
    stems = ["_".join(filter(None, pair)) for pair in expected]
    assert split_names(stems, [""] * len(stems)) == expected


def test_the_sample_may_come_last_and_one_acquisition_is_one_sample():
    assert split_names(["B_d1", "NK_d1", "B_d2"], [""] * 3) == [("d1", "B"), ("d1", "NK"), ("d2", "B")]
    assert split_names(["d1 B cells", "d2-B cells", "d2 NK"], [""] * 3)[1:] == [
        ("d2", "B cells"),
        ("d2", "NK"),
    ]
    stems = ["early_hi", "early_lo", "late_hi", "late_lo"]
    assert split_names(stems, ["10:00"] * 4) == [("", stem) for stem in stems]


def test_label_is_in_the_file_name(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        reference = read_reference(
            [write_gate_files(tmp_path, **{"d1_B cells": range(5), "d1_NK": range(5, 9)})], Settings()
        )
    assert reference.samples == ("d1",)
    assert get_labels_by_row(reference) == build_expected_labels(**{"B cells": range(5), "NK": range(5, 9)})
    assert "d1_B cells.fcs -> B cells (5 events, sample d1)" in caplog.text


def test_parent_and_child_gates_both_exported(tmp_path):
    directory = write_gate_files(
        tmp_path, **{"CD4 T": [4, 0, 2], "T": range(5), "B": [10, 11], "all": range(13)}
    )
    expected = build_expected_labels(
        **{"CD4 T": [0, 2, 4], "B": [10, 11], "ungated": [1, 3, 5, 6, 7, 8, 9, 12]}
    )
    assert get_labels_by_row(read_reference([directory], Settings())) == expected


def test_cells_in_gates_that_merely_overlap_are_left_out(tmp_path, caplog):
    reference = read_reference([write_gate_files(tmp_path, NK=range(6), DC=range(4, 9), B=[])], Settings())
    assert get_labels_by_row(reference) == build_expected_labels(NK=range(4), DC=range(6, 9))
    assert "2 cells lie in gates that overlap" in caplog.text
    assert "B.fcs: has 0 events" in caplog.text


def test_a_gate_that_is_outer_in_one_sample_is_no_population_in_another(tmp_path):
    directory = write_gate_files(
        tmp_path, d1_T=range(5), d1_CD4=range(3), d1_B=[5, 6], d2_T=range(10, 15), d2_B=[20, 21]
    )
    reference = read_reference([directory], Settings())
    assert get_labels_by_row(reference) == build_expected_labels(
        CD4=range(3), ungated=[3, 4], B=[5, 6, 20, 21]
    )
    assert np.bincount(reference.sample).tolist() == [7, 2]


def test_parent_files_supply_each_samples_ungated_cells(tmp_path):
    directory = write_gate_files(
        tmp_path / "gates", d1_T=[0, 1], d1_B=[2, 3], d2_T=[20, 21], d2_B=[22], first=range(6)
    )
    second = write_fcs(
        tmp_path / "second.fcs", np.c_[EVENTS[20:25, ::-1], range(5)], ["CD3", "CD2", "CD1", "Event #"]
    )
    reference = read_reference([directory], Settings(), parents=[directory / "first.fcs", second])
    rows = get_labels_by_row(reference)
    assert rows == build_expected_labels(T=[0, 1, 20, 21], B=[2, 3, 22], ungated=[4, 5, 23, 24])
    assert [reference.samples[code] for code in reference.sample] == [
        "d1" if row < 20 else "d2" for row in rows
    ]
    with pytest.raises(InputError, match=r"other\.fcs: holds none of the gates' events"):
        read_reference([directory], Settings(), parents=write_fcs(tmp_path / "other.fcs", EVENTS[30:]))


def test_a_sheet_can_name_the_gate_files(tmp_path):
    directory = write_gate_files(tmp_path / "gates", a=[0, 1], b=[2], c=[3], d=[4])
    (directory / "names.csv").write_text("file_name,population\na.fcs,T\nb.fcs,B\nc.fcs,T\nd.fcs,\n")
    reference = read_reference([directory, directory / "names.csv"], Settings())
    assert get_labels_by_row(reference) == build_expected_labels(T=[0, 1, 3], B=[2], ungated=[4])


def test_gate_files_that_cannot_be_told_apart_or_differ_in_scale(tmp_path):
    with pytest.raises(InputError, match="hold identical events"):
        read_reference([write_gate_files(tmp_path / "same", T=[0, 1], CD4=[1, 0], B=[2])], Settings())
    write_fcs(tmp_path / "T.fcs", make_counts(300))
    write_fcs(tmp_path / "B.fcs", np.arcsinh(make_counts(300, seed=1) / 5))
    with pytest.raises(InputError, match=r"B\.fcs: looks transformed, but the other files are counts"):
        read_reference([tmp_path], Settings())


def test_gate_files_with_different_channels_are_joined_by_name(tmp_path, caplog):
    write_fcs(tmp_path / "B.fcs", np.c_[EVENTS[:5], range(5)], ["CD1", "CD2", "CD3", "CD7"])
    write_fcs(tmp_path / "T.fcs", np.c_[range(5), EVENTS[5:10, ::-1]], ["Ba138Di", "170Er_CD3", "cd2", "CD1"])
    assert get_labels_by_row(read_reference([tmp_path], Settings())) == build_expected_labels(
        B=range(5), T=range(5, 10)
    )
    assert "T.fcs: has no CD7" in caplog.text


def test_an_fcs_file_with_a_channel_of_labels(tmp_path):
    path = write_fcs(
        tmp_path / "a.fcs", np.c_[EVENTS[:4], [2, 10, np.nan, 0]], ["CD1", "CD2", "CD3", "label"]
    )
    assert get_labels_by_row(read_reference([path], Settings())) == {0: "2", 1: "10", 2: None, 3: None}


def test_a_concatenated_reference_keeps_its_samples(tmp_path):
    columns = np.c_[make_counts(400), np.tile([1, 2], 200), np.repeat([1, 2], [150, 250])]
    names = ["CD1", "CD2", "CD3", "label", "FileNum"]
    pd.DataFrame(columns, columns=names).to_parquet(tmp_path / "all.parquet")
    for path in tmp_path / "all.parquet", write_fcs(tmp_path / "all.fcs", columns, names):
        reference = read_reference([path], Settings())
        assert (reference.samples, np.bincount(reference.sample).tolist()) == (("all_1", "all_2"), [150, 250])


def test_two_spellings_of_a_references_batch_are_refused():
    table = pd.DataFrame(EVENTS, columns=["CD1", "CD2", "CD3"]).assign(
        label=["T", "B"] * 20, sample=np.repeat(["a", "b"], 20), batch=np.repeat(["Day1", "day1"], 20)
    )
    with pytest.raises(InputError, match="'Day1' and 'day1'"):
        read_reference([table], Settings())


def test_equal_events_in_one_file_stay_distinct_cells():
    members, first = nesting.number_events(
        [np.array(members_of_gate, np.uint64) for members_of_gate in ([7, 7, 3], [3, 7, 7, 7])]
    )
    assert ([members_of_gate.tolist() for members_of_gate in members], first.tolist()) == (
        [[0, 1, 2], [2, 0, 1, 3]],
        [0, 1, 2, 6],
    )


@given(st.lists(st.frozensets(st.integers(0, 11), min_size=1), min_size=1, max_size=5, unique=True))
def test_nesting_agrees_with_sets(sets):
    members = [np.array(sorted(cells)) for cells in sets]
    inner, identical_pairs = nesting.find_inner_gates(nesting.count_shared_cells(members))
    assert not identical_pairs
    assert inner == [
        [
            index
            for index, cells in enumerate(sets)
            if len(cells) < len(outer) and 10 * len(cells - outer) <= len(cells)
        ]
        for outer in sets
    ]
    label = nesting.assign_populations(members, 12)
    for cell in range(12):
        gates = [index for index, cells in enumerate(sets) if cell in cells] or [-1]
        assert label[cell] == (gates[0] if len(gates) == 1 else nesting.OVERLAP)


def test_the_real_gates(shared_data, caplog):
    directory = shared_data / "gates"
    reference = read_reference(
        [directory / "bendall_basal"], Settings(), directory / "bendall_basal_panel.csv"
    )
    assert reference.values.shape == (103_372 - 385, 13)
    assert (len(reference.populations), len(reference.samples), reference.cofactor) == (20, 1, 5)
    assert np.count_nonzero(reference.label == reference.populations.index("Plasmacytoid DC")) == 489 - 275
    assert reference.markers[-1].label == "110_114-CD3"
    assert "385 cells lie in gates that overlap" in caplog.text


def test_a_real_gate_with_five_events_outside_its_parent(shared_data, tmp_path):
    paths = {
        path.stem.rpartition("_")[2]: path for path in (shared_data / "gates" / "bendall_basal").iterdir()
    }
    sources = {
        name: open_fcs(paths[name]) for name in ("Naive CD4+ T", "Mature CD4+ T", "Naive CD8+ T", "NK")
    }
    events = {name: source.read_stored(0, source.events) for name, source in sources.items()}
    events["CD4 T"] = np.r_[events["Naive CD4+ T"][5:], events["Mature CD4+ T"]]
    names, labels = zip(*((channel.name, channel.label) for channel in sources["NK"].channels), strict=True)
    for name, values in events.items():
        write_fcs(tmp_path / f"{name}.fcs", values, names, labels)
    reference = read_reference([tmp_path], Settings())
    counts = dict(zip(reference.populations, np.bincount(reference.label).tolist(), strict=True))
    assert counts == {name: source.events for name, source in sources.items()}
    assert reference.parents == {"Naive CD4+ T": "CD4 T", "Mature CD4+ T": "CD4 T"}


@pytest.fixture
def gated_files(tmp_path):
    """Two files, and gates: CD1+ holds a `hi` and a `lo`, and CD1- holds another `hi`."""
    events = make_counts(400)
    paths = [
        write_fcs(tmp_path / "fcs" / f"d{n}.fcs", events[200 * n :][:200], keywords={"$FIL": f"d{n}.fcs"})
        for n in (0, 1)
    ]
    strategy = flowkit.GatingStrategy()
    for name, above, channel, low, high in [
        ("pos", (), "CD1", 20, 1e6),
        ("neg", (), "CD1", -1, 20),
        ("hi", ("pos",), "CD2", 20, 1e6),
        ("lo", ("pos",), "CD2", -1, 20),
        ("other", ("neg",), "CD3", 20, 1e6),
    ]:
        dimension = flowkit.Dimension(channel, range_min=low, range_max=high)
        strategy.add_gate(flowkit.gates.RectangleGate(name, [dimension]), ("root", *above))
    first, second, third = (events >= 20).T
    rows = {"hi": first & second, "lo": first & ~second, "other": ~first & third, "ungated": ~first & ~third}
    return (
        paths,
        strategy,
        events,
        build_expected_labels(**{name: np.flatnonzero(mask) for name, mask in rows.items()}),
    )


def test_gating_ml(tmp_path, gated_files):
    paths, strategy, events, expected = gated_files
    with (tmp_path / "gates.xml").open("wb") as file:
        flowkit.export_gatingml(strategy, file)
    reference = read_reference([tmp_path / "gates.xml", *paths], Settings())
    assert (get_labels_by_row(reference, events), reference.samples) == (expected, ("d0", "d1"))


def test_quadrants_are_populations(tmp_path, gated_files):
    paths, _, events, _ = gated_files
    dividers = [flowkit.QuadrantDivider(name, name, "uncompensated", [20]) for name in ("CD1", "CD2")]
    sides = {"n": (None, 20), "p": (20, None)}
    quadrants = [
        flowkit.gates.Quadrant(a + b, ["CD1", "CD2"], [sides[a], sides[b]]) for a in sides for b in sides
    ]
    strategy = flowkit.GatingStrategy()
    strategy.add_gate(flowkit.gates.QuadrantGate("cross", dividers, quadrants), ("root",))
    third = flowkit.gates.RectangleGate("third", [flowkit.Dimension("CD3", range_min=20)])
    strategy.add_gate(third, ("root", "cross", "pp"))
    with (tmp_path / "gates.xml").open("wb") as file:
        flowkit.export_gatingml(strategy, file)
    names = {"ppp": "third", "ppn": None}
    signs = ["".join(row) for row in np.where(events >= 20, "p", "n")]
    reference = read_reference([tmp_path / "gates.xml", *paths], Settings())
    assert get_labels_by_row(reference, events) == {
        row: names.get(members_of_gate, members_of_gate[:2]) for row, members_of_gate in enumerate(signs)
    }


def build_rectangle_xml(name, channel, low, high, inside=""):
    return f"""<Population name="{name}" owningGroup=""><Gate>
        <gating:RectangleGate gating:id="{name}{channel}" eventsInside="1">
        <gating:dimension gating:min="{low}" gating:max="{high}">
        <data-type:fcs-dimension data-type:name="{channel}"/></gating:dimension></gating:RectangleGate></Gate>
        {inside and f"<Subpopulations>{inside}</Subpopulations>"}</Population>"""


def test_a_flowjo_workspace(tmp_path, gated_files, caplog):
    paths, _, events, expected = gated_files
    tree = build_rectangle_xml(
        "pos",
        "CD1",
        20,
        1e5,
        build_rectangle_xml("hi", "CD2", 20, 1e5) + build_rectangle_xml("lo", "CD2", -1, 20),
    )
    tree += build_rectangle_xml("neg", "CD1", -1, 20, build_rectangle_xml("hi", "CD3", 20, 1e5))
    scales = "".join(
        f'<transforms:linear transforms:minRange="0" transforms:maxRange="1000" gain="1">'
        f'<data-type:parameter data-type:name="CD{n}"/></transforms:linear>'
        for n in (1, 2, 3)
    )
    samples = "".join(
        f"""<Sample><DataSet uri="file:/Users/lab/d{n}.fcs" sampleID="{n}"/>
        <Transformations>{scales}</Transformations>
        <Keywords/><SampleNode name="d{n}.fcs" sampleID="{n}">
        <Subpopulations>{tree}</Subpopulations></SampleNode></Sample>"""
        for n in (0, 1)
    )
    spaces = {"gating": "gating", "transforms": "transformations", "data-type": "datatypes"}
    declared = " ".join(
        f'xmlns:{a}="http://www.isac-net.org/std/Gating-ML/v2.0/{b}"' for a, b in spaces.items()
    )
    path = tmp_path / "fcs" / "study.wsp"
    path.write_text(
        f'<Workspace flowJoVersion="10.9" {declared}><Groups/><SampleList>{samples}</SampleList></Workspace>'
    )
    paths[1].rename(paths[1].with_name("renamed.fcs"))
    write_fcs(tmp_path / "fcs" / "stranger.fcs", EVENTS)

    reference = read_reference([path], Settings())
    names = {"hi": "pos/hi", "lo": "lo", "other": "neg/hi", None: None}
    assert get_labels_by_row(reference, events) == {row: names[name] for row, name in expected.items()}
    assert "stranger.fcs: has no gates in study.wsp" in caplog.text


@pytest.mark.parametrize("name", ["a.wsp", "a.xml"])
def test_a_broken_workspace_is_named(tmp_path, gated_files, name):
    (tmp_path / name).write_text("<Workspace")
    with pytest.raises(InputError, match=f"{name}: is not a FlowJo 10 workspace"):
        read_reference([tmp_path / name, tmp_path / "fcs"], Settings())
