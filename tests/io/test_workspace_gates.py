"""A FlowJo workspace's gates: Boolean logic, shapes, axes, time, and the counts that it stores."""

import flowkit
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as PolygonPath

from benchmarks import workspaces as workspace_benchmark
from dgcytof.core.errors import InputError
from dgcytof.io.gates.workspace.transforms import create_transform
from tests.io.workspace_builders import (
    COUNTS,
    EXPECTED_COUNTS,
    MARKERS,
    build_boolean,
    build_dimension,
    build_lineages,
    build_node,
    build_range,
    build_shape,
    build_vertices,
    count_enclosed_cells,
    count_labels,
    make_blood,
    read_gated_file,
)

T_CELL_PARENTS = {"CD4 T": "T cells", "CD8 T": "T cells"}
AXES = {
    "linear": {"minRange": -20, "maxRange": 200},
    "log": {"offset": 1, "decades": np.log10(200)},
    "fasinh": {"T": 200, "M": 2, "A": 0.5},
    "logicle": {"T": 200, "M": 2.5, "W": 0.5, "A": 0},
    "biex": {"neg": 0, "width": -10, "pos": 4.41854, "maxRange": 200},
}
FLOWKIT_TRANSFORMS = {
    "linear": flowkit.transforms.LinearTransform(200, 20).apply,
    "log": flowkit.transforms.WSPLogTransform(1, np.log10(200)).apply,
    "fasinh": flowkit.transforms.AsinhTransform(200, 2, 0.5).apply,
    "logicle": flowkit.transforms.LogicleTransform(200, 0.5, 2.5, 0).apply,
    "biex": lambda x: flowkit.transforms.WSPBiexTransform(0, -10, 4.41854, 200).apply(x) / 4096,
}


def test_the_tree_is_kept_and_ungated_cells_keep_their_gate(tmp_path):
    gates = [build_range("Cells", 400, "CD3", *build_lineages(), minimum=-1)]
    reference = read_gated_file(tmp_path, gates)
    assert count_labels(reference) == EXPECTED_COUNTS
    assert reference.parents == T_CELL_PARENTS | dict.fromkeys(["T cells", "B", "NK"], "Cells")
    assert count_enclosed_cells(reference) == {"T cells": 30, "Cells": 40}
    assert (reference.enclosing_gate[210:240] == reference.enclosing_gates.index("T cells")).all()


@pytest.mark.parametrize(
    ("root_gates", "t_cell_gates"),
    [
        ([build_boolean("B-", 330, "Not", ["B"])], []),
        ([build_range("B-", 330, "CD19", is_inside=False)], []),
        ([build_boolean("B-", 330, "Not", ["B"]), build_boolean("NK-", 354 - 4, "Not", ["NK"])], []),
        ([build_boolean("B or NK", 124, "Or", ["B", "NK"])], []),
        ([], [build_boolean("CD4-", 120, "Not", ["T cells/CD4 T"])]),
        ([], [build_boolean("single positive", 210, "Or", ["T cells/CD4 T", "T cells/CD8 T"])]),
        (
            [
                build_boolean("B-", 330, "Not", ["B"]),
                build_boolean("T-", 164, "Not", ["T cells"]),
                build_boolean("B- and T-", 90, "And", ["B-", "T-"]),
            ],
            [],
        ),
    ],
)
def test_boolean_gates_beside_populations_erase_none(tmp_path, caplog, root_gates, t_cell_gates):
    gates = [*build_lineages(*t_cell_gates, doublet_count=4), *root_gates]
    reference = read_gated_file(tmp_path, gates, make_blood(COUNTS | {"doublets": 4}))
    assert (count_labels(reference), reference.parents) == (EXPECTED_COUNTS, T_CELL_PARENTS)
    assert "4 cells lie in gates that overlap" in caplog.text
    assert "is no population, since it holds" in caplog.text


def test_a_small_and_gate_does_not_erase_its_operands(tmp_path):
    gates = [*build_lineages(doublet_count=4), build_boolean("B+NK+", 4, "And", ["B", "NK"])]
    reference = read_gated_file(tmp_path, gates, make_blood(COUNTS | {"doublets": 4}))
    assert count_labels(reference) == EXPECTED_COUNTS | {"B+NK+": 4}


def test_boolean_gates_define_populations_and_parents(tmp_path):
    gates = [
        build_range("CD3+", 240, "CD3"),
        build_range("CD4/a+", 120, "CD4"),
        build_range("CD8+", 90, "CD8"),
        build_boolean("CD4 T", 120, "And", ["CD3+", "CD4/a+"]),
        build_boolean("CD8 T", 90, "And", ["CD3+", "CD8+"]),
        build_boolean("CD3-", 160, "Not", ["CD3+"], *build_lineages()[1:]),
    ]
    reference = read_gated_file(tmp_path, gates)
    assert (count_labels(reference), reference.parents) == (EXPECTED_COUNTS, {"B": "CD3-", "NK": "CD3-"})


def test_a_not_gate_that_holds_no_other_is_a_population(tmp_path):
    subsets = build_range("CD4 T", 120, "CD4"), build_boolean("other T", 120, "Not", ["T/CD4 T"])
    reference = read_gated_file(tmp_path, [build_range("T", 240, "CD3", *subsets)])
    assert count_labels(reference) == {"CD4 T": 120, "other T": 120, None: 160}


def test_a_gate_across_several_populations_takes_no_cells_from_them(tmp_path, caplog):
    events = make_blood()
    events[:360:3, 5] = 100
    reference = read_gated_file(tmp_path, [build_range("Ki-67+", 160, "CD14"), *build_lineages()], events)
    assert count_labels(reference) == EXPECTED_COUNTS
    assert "Ki-67+ is no population, since it lies mostly in CD4 T, CD8 T" in caplog.text


@pytest.mark.parametrize("axis", AXES)
@given(st.lists(st.floats(1, 200), min_size=1, max_size=5))
def test_transforms_agree_with_flowkit(axis, values):
    expected = FLOWKIT_TRANSFORMS[axis](np.array(values)[:, None])[:, 0]
    np.testing.assert_allclose(create_transform(axis, AXES[axis])(np.array(values)), expected, atol=1e-7)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("stored_count", [70, -1])
@pytest.mark.parametrize("shape", ["RectangleGate", "PolygonGate"])
def test_events_beyond_an_axis_lie_on_its_end(tmp_path, axis, stored_count, shape):
    events = make_blood()
    events[240:280, 3], events[260:310, 0] = 5000, -300
    bottom = {"linear": -20, "log": 1}.get(axis, -200)
    content = build_dimension("CD19", 30, 200) + build_dimension("CD3", bottom, 10)
    if shape == "PolygonGate":
        content += build_vertices([(30, bottom), (200, bottom), (200, 10), (30, 10)])
    t_cells, _, nk_cells = build_lineages()
    gates = [t_cells, build_shape("B", stored_count, shape, content), nk_cells]
    axes = dict.fromkeys(["CD19", "CD3"], (axis, AXES[axis]))
    assert count_labels(read_gated_file(tmp_path, gates, events, axes=axes)) == EXPECTED_COUNTS


def test_a_count_can_show_that_events_beyond_the_axis_are_outside(tmp_path):
    events = make_blood()
    events[240:280, 3] = 5000
    gates = [build_range("B", 30, "CD19", maximum=200), build_range("NK", 50, "CD56")]
    assert (
        count_labels(read_gated_file(tmp_path, gates, events, axes={"CD19": ("biex", AXES["biex"])}))["B"]
        == 30
    )


@pytest.mark.parametrize("axis", AXES)
def test_polygons_and_ellipses_are_drawn_on_the_transformed_axes(tmp_path, axis):
    events = make_blood()
    events[:, :2] = 200 ** np.random.default_rng(1).random((400, 2))
    points = FLOWKIT_TRANSFORMS[axis](events[:, :2].astype(float))
    dimensions = build_dimension("CD3") + build_dimension("CD4")
    vertices = np.array([(1.5, 1.5), (190, 2), (2, 190)])
    foci, edge = np.array([(120, 120), (200, 180)]), [(100, 105), (220, 195), (126, 195), (194, 105)]
    shapes = {
        "PolygonGate": (
            build_vertices(vertices),
            PolygonPath(FLOWKIT_TRANSFORMS[axis](vertices)).contains_points(points),
        ),
        "EllipsoidGate": (
            f"<gating:foci>{build_vertices(foci)}</gating:foci><gating:edge>{build_vertices(edge)}</gating:edge>",
            sum(np.hypot(*(256 * points - focus).T) for focus in foci) <= 150,
        ),
    }
    for shape, (content, is_inside) in shapes.items():
        assert 10 < is_inside.sum() < 390
        gates = [
            build_shape(name, -1, shape, dimensions + content, is_inside=name == "in")
            for name in ("in", "out")
        ]
        reference = read_gated_file(tmp_path, gates, events, axes=dict.fromkeys(MARKERS, (axis, AXES[axis])))
        np.testing.assert_array_equal(reference.label == reference.populations.index("in"), is_inside)


def test_an_unknown_transform_matters_only_to_slanted_edges(tmp_path, caplog):
    polygon = (
        build_dimension("CD14") + build_dimension("CD3") + build_vertices([(30, -5), (300, -5), (99, 20)])
    )
    gates = [*build_lineages(), build_shape("monocytes", 40, "PolygonGate", polygon)]
    assert count_labels(read_gated_file(tmp_path, gates, axes={"CD3": ("miltenyi", {})})) == EXPECTED_COUNTS
    assert "left out (monocytes): the transform miltenyi is not supported" in caplog.text


@pytest.mark.parametrize(
    ("gain", "keywords"),
    [
        (0.1, {"$TIMESTEP": "1"}),
        (0.1, {}),
        (1, {"$TIMESTEP": "0.1"}),
        (1, {"$TIMESTEP": "5", "$BTIM": "23:59:30", "$ETIM": "00:00:50.20"}),
    ],
)
@pytest.mark.parametrize("is_negated", [False, True])
def test_a_time_gate_keeps_its_cells_and_makes_no_others_ungated(tmp_path, gain, keywords, is_negated):
    events = np.c_[np.r_[make_blood(), make_blood(seed=1)], np.arange(800)]
    gates = [build_range("Steady", 400, "Time", *build_lineages(), minimum=-1, maximum=39.99)]
    if is_negated:
        clog = build_range("Clog", 400, "Time", minimum=39.99, maximum=99)
        gates = [clog, build_boolean("Steady", 400, "Not", ["Clog"], *build_lineages())]
    axes = {"Time": ("linear", {"minRange": 0, "maxRange": 80, "gain": gain})}
    reference = read_gated_file(tmp_path, gates, events, [*MARKERS, "Time"], keywords, axes=axes)
    assert count_labels(reference) == EXPECTED_COUNTS | {None: 2 * 70}


def test_a_clog_that_its_markers_reveal_is_learnt_as_ungated(tmp_path):
    cut_events = np.r_[make_blood(seed=1), make_blood({"doublets": 60})]
    events = np.c_[np.r_[make_blood(), cut_events], np.arange(860)]
    gates = [build_range("Steady", 400, "Time", *build_lineages(), minimum=-1, maximum=399.5)]
    counts = count_labels(read_gated_file(tmp_path, gates, events, [*MARKERS, "Time"]))
    # Of the 390 events that only time keeps out of a gate, as many are examined as are gated: 330.
    assert counts == EXPECTED_COUNTS | {None: pytest.approx(2 * 70 + 60 * 330 / 390, abs=3)}


@pytest.mark.parametrize("bounds", [{"minimum": 30, "maximum": 250}, {"minimum": 7, "maximum": 45}])
def test_a_gate_may_be_in_units_before_or_after_the_gain(tmp_path, bounds):
    gates = [build_range("B", 70, "CD19", **bounds), build_range("NK", 50, "CD56")]
    assert count_labels(read_gated_file(tmp_path, gates, fcs_keywords={"$P4G": "4"}))["B"] == 70


def test_a_count_that_is_not_reproduced_names_the_sample_and_the_topmost_gate(tmp_path):
    subsets = (
        build_range("CD4 T", 110, "CD4", build_range("naive", 5, "CD3")),
        build_range("CD8 T", 90, "CD8"),
    )
    with pytest.raises(
        InputError, match=r"donor\.fcs: gate T/CD4 T holds 120 events here, and 110 in study"
    ) as error:
        read_gated_file(tmp_path, [build_range("T", 240, "CD3", *subsets)])
    assert "naive" not in str(error.value)


@pytest.mark.parametrize(("edge_value", "is_accepted"), [(29.9, True), (25, False)])
def test_only_events_at_the_edge_can_explain_a_difference(tmp_path, edge_value, is_accepted):
    events = make_blood()
    events[-8:, 3] = edge_value
    gates = [build_range("B", 78, "CD19"), build_range("NK", 51, "CD56")]
    if is_accepted:
        assert count_labels(read_gated_file(tmp_path, gates, events)) == {"B": 70, "NK": 50, None: 280}
    else:
        with pytest.raises(InputError, match="gate B holds 70 events here, and 78"):
            read_gated_file(tmp_path, gates, events)


@pytest.mark.parametrize("cell_count", [800, 4000])
def test_counts_from_a_grid_are_accepted_and_labels_agree_with_flowkit(tmp_path, cell_count):
    assert workspace_benchmark.measure_workspace(tmp_path, cell_count)["Labels that differ"] == 0


def test_zero_counts_at_the_edge_follow_the_stored_count(tmp_path):
    events = make_blood()
    events[240:290, 0] = 0
    content = build_dimension("CD19", 30, 250) + build_dimension("CD3", 1e-7, 10)
    gates = [build_shape("B", 70, "RectangleGate", content), build_range("NK", 50, "CD56")]
    assert count_labels(read_gated_file(tmp_path, gates, events))["B"] == 70


@pytest.mark.parametrize(
    ("gate", "warning"),
    [
        (build_range("good", 400, "flowClean"), "(good): it depends on flowClean"),
        (build_range("island", 50, "tSNE1", build_range("x", 9, "CD3")), "(island, x): it depends on tSNE1"),
        (build_node("FlowSOM", 50, "", tag="ExternalPopNode"), "(FlowSOM): a plug-in computed it"),
        (build_boolean("x", 9, "And", ["B", "deleted"]), "(x): its operands (B, deleted)"),
        (build_boolean("x", 9, "Not", ["x"]), "(x): it refers to itself"),
        (build_shape("Q1", 9, "CurlyQuad", build_dimension("CD3", 5)), "(Q1): a gate of the type CurlyQuad"),
        (build_range("x", 9, "CD3", minimum="low"), "(x): could not convert"),
    ],
)
def test_gates_that_cannot_be_applied_are_left_out_by_name(tmp_path, caplog, gate, warning):
    assert count_labels(read_gated_file(tmp_path, [*build_lineages(), gate])) == EXPECTED_COUNTS
    assert warning in caplog.text


def test_gates_below_a_plugin_are_learnt_only_if_it_kept_every_event(tmp_path, caplog):
    reference = read_gated_file(tmp_path, [build_range("good", 400, "flowClean", *build_lineages())])
    assert count_labels(reference) == EXPECTED_COUNTS
    assert "flowClean" in caplog.text
    with pytest.raises(InputError, match=r"cannot be applied \(good, T cells.*flowClean"):
        read_gated_file(tmp_path, [build_range("good", 390, "flowClean", *build_lineages())])


def test_a_channel_that_the_gated_file_had_must_be_there(tmp_path):
    gates = [*build_lineages(), build_range("pDC", 5, "CD123")]
    with pytest.raises(InputError, match=r"donor\.fcs: has no channel CD123, which it had"):
        read_gated_file(tmp_path, gates, keywords={"$P7N": "CD123"})


def test_repeated_and_unusual_names(tmp_path):
    subsets = build_range("T", 120, "CD4"), build_range("a/b & <c>.", 90, "CD8")
    gates = [build_range("T", 240, "CD3", *subsets), build_range("root", 70, "CD19_Nd142")]
    reference = read_gated_file(tmp_path, gates, names=[*MARKERS[:3], "CD19/Nd142", *MARKERS[4:]])
    assert count_labels(reference) == {"T/T": 120, "a/b & <c>.": 90, "root": 70, None: 120}
    assert reference.parents == {"T/T": "T", "a/b & <c>.": "T"}
