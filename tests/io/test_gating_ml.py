"""Gating-ML 2.0 files, with FlowKit as the oracle, and Cytobank's dialect."""

import json

import flowkit
import numpy as np
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.gates.workspace.document import Workspace
from dgcytof.io.gates.workspace.event_values import EventValues
from dgcytof.io.gates.workspace.gating import GateEvaluator
from dgcytof.io.inputs import open_inputs
from dgcytof.io.validation_report import ValidationReport
from tests.io.builders import write_fcs
from tests.io.workspace_builders import (
    EXPECTED_COUNTS,
    MARKERS,
    NAMESPACES,
    build_dimension,
    count_enclosed_cells,
    count_labels,
    make_blood,
)


def build_strategy():
    strategy, transforms, gates = flowkit.GatingStrategy(), flowkit.transforms, flowkit.gates
    strategy.add_comp_matrix(
        "own", flowkit.Matrix(np.array([[1, 0.3], [0.1, 1]]), ["A", "B"], ["FITC", "PE"])
    )
    strategy.add_transform("ratio", transforms.RatioTransform(["A", "C"], 2, 1, -3))
    ratio = flowkit.RatioDimension("ratio", "uncompensated", range_min=0.5, range_max=9)
    strategy.add_gate(gates.RectangleGate("by_ratio", [ratio]), ("root",))
    scales = {
        "lin": transforms.LinearTransform(1000, 50),
        "log": transforms.LogTransform(1000, 3),
        "asinh": transforms.AsinhTransform(1000, 3, 0.5),
        "logicle": transforms.LogicleTransform(1000, 0.5, 3, 0.2),
        "hyperlog": transforms.HyperlogTransform(1000, 0.5, 3, 0.2),
    }
    compensations = [("uncompensated", "AB"), ("FCS", "BC"), ("own", ["FITC", "PE"])] * 2
    for (name, scale), (compensation, channels) in zip(scales.items(), compensations, strict=False):
        strategy.add_transform(name, scale)
        axes = [flowkit.Dimension(channel, compensation, name) for channel in channels]
        strategy.add_gate(
            gates.PolygonGate(f"polygon_{name}", axes, [[0.05, 0.05], [0.9, 0.3], [0.4, 0.95]]), ("root",)
        )
        ellipse = gates.EllipsoidGate(f"ellipse_{name}", axes, [0.4, 0.4], [[0.05, 0.02], [0.02, 0.04]], 2)
        strategy.add_gate(ellipse, ("root", f"polygon_{name}"))
    operands = [
        {"ref": "polygon_log", "path": ("root",), "complement": False},
        {"ref": "ellipse_asinh", "path": ("root", "polygon_asinh"), "complement": True},
    ]
    for operator in "and", "or", "not":
        strategy.add_gate(
            gates.BooleanGate(operator, operator, operands[: 1 if operator == "not" else 2]),
            ("root", "by_ratio"),
        )
    return strategy


@pytest.mark.filterwarnings("ignore:invalid value encountered in log10")
def test_every_gate_agrees_with_flowkit(tmp_path):
    events = 1000 ** np.random.default_rng(0).random((500, 3))
    fcs_path = write_fcs(
        tmp_path / "a.fcs", events, list("ABC"), keywords={"$SPILLOVER": "3,A,B,C,1,0,0,0,1,0.2,0,0,1"}
    )
    strategy, report = build_strategy(), ValidationReport()
    with (tmp_path / "gates.xml").open("wb") as file:
        flowkit.export_gatingml(strategy, file)
    ((item, sample),) = Workspace(tmp_path / "gates.xml").match_files(open_inputs(fcs_path, report), report)
    members = GateEvaluator(sample, EventValues(item.data)).members
    results = strategy.gate_sample(flowkit.Sample(str(fcs_path), sample_id="a"))
    assert len(members) == 14
    for path, mask in members.items():
        assert 0 < mask.sum() < 500
        np.testing.assert_array_equal(mask, results.get_gate_membership(path[-1]), str(path))


def build_cytobank_info(**fields):
    text = "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())
    return f"<data-type:custom_info><cytobank>{text}</cytobank></data-type:custom_info>"


def build_cytobank_gate(channel, minimum=30, file_name=""):
    definition = json.dumps({"scale": {"min": -5, "max": 9000}})
    info = build_cytobank_info(
        name=f"{channel}+", gate_id=channel, fcs_file_filename=file_name, definition=definition
    )
    dimension = build_dimension(channel, minimum, 9001, 'gating:compensation-ref="FCS"')
    gate_id = f"Gate_{channel}{file_name}"
    return f'<gating:RectangleGate gating:id="{gate_id}">{info}{dimension}</gating:RectangleGate>'


def build_gate_set(number, name, *channels):
    references = "".join(
        f'<gating:gateReference gating:ref="Gate_{channel.rstrip("-")}" '
        f'gating:use-as-complement="{str(channel[-1] == "-").lower()}"/>'
        for channel in channels
    )
    content = build_cytobank_info(name=name, gate_set_id=number) + f"<gating:and>{references}</gating:and>"
    return f'<gating:BooleanGate gating:id="GateSet_{number}">{content}</gating:BooleanGate>'


def write_gating_ml(directory, *gates):
    path = directory / "gates.xml"
    path.write_text(f"<gating:Gating-ML {NAMESPACES}>{''.join(gates)}</gating:Gating-ML>")
    return path


def test_cytobank_gate_sets_with_negated_tailored_and_off_scale_gates(tmp_path):
    write_fcs(tmp_path / "a.fcs", make_blood(), MARKERS)
    write_fcs(tmp_path / "b.fcs", make_blood() * [1, 1, 1, 100, 1, 1], MARKERS)
    path = write_gating_ml(
        tmp_path,
        *map(build_cytobank_gate, MARKERS),
        build_cytobank_gate("CD19", 3000, "b.fcs"),
        build_gate_set(1, "CD4 T", "CD3", "CD4"),
        build_gate_set(2, "CD8 T", "CD8", "CD3", "CD4-"),
        build_gate_set(3, "T cells", "CD3", "CD3"),
        build_gate_set(4, "B", "CD3-", "CD19"),
        build_gate_set(5, "NK", "CD56", "CD56"),
    )
    reference = read_reference([path], Settings())
    assert count_labels(reference) == {name: 2 * count for name, count in EXPECTED_COUNTS.items()}
    assert reference.parents == {"CD4 T": "T cells", "CD8 T": "T cells"}
    assert count_enclosed_cells(reference) == {"T cells": 60}


@pytest.mark.parametrize(
    ("parent_id", "message"), [("x", "gate x is its own ancestor"), ("y", "'y' is missing")]
)
def test_an_invalid_tree_is_refused(tmp_path, parent_id, message):
    gate = f'<gating:RectangleGate gating:id="x" gating:parent_id="{parent_id}"/>'
    with pytest.raises(InputError, match=rf"gates\.xml: is not .*{message}"):
        read_reference([write_gating_ml(tmp_path, gate)], Settings())
