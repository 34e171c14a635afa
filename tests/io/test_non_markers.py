"""Which channels and columns are markers, by how the file names them and by their values."""

import logging

import numpy as np
import pandas as pd
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.io.cohort import open_samples
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.inputs import open_file, open_inputs
from dgcytof.io.metadata.value_traits import find_non_markers
from dgcytof.io.tables import table as table_module
from dgcytof.io.validation_report import ValidationReport
from tests.io.builders import make_channels, make_counts, open_cohort, write_fcs

ROW_COUNT = 1200
MARKERS = ["CD3", "CD4", "Vimentin", "PanCK", "aSMA"]
COUNTS = make_counts(ROW_COUNT, len(MARKERS))
RANDOM = np.random.default_rng(0)
DONOR = RANDOM.integers(0, 12, ROW_COUNT)
NON_MARKERS = {
    "a value per donor": RANDOM.normal(25, 4, 12).round(1)[DONOR],
    "a dose per donor": np.array([0, 2.5, 0.5])[DONOR % 3],
    "one value": np.full(ROW_COUNT, 23.4),
    "a cluster number": RANDOM.geometric(0.2, ROW_COUNT).clip(max=15) - 1,
    "no values": np.full(ROW_COUNT, np.nan),
    "a flag": RANDOM.integers(0, 2, ROW_COUNT),
    "a pixel count": RANDOM.lognormal(4, 0.5, ROW_COUNT).round(),
    "a position": RANDOM.uniform(0, 900, ROW_COUNT),
    "an embedding": RANDOM.normal(0, 3, ROW_COUNT),
    "a shape factor": RANDOM.beta(5, 2, ROW_COUNT),
    "a length": RANDOM.normal(60, 12, ROW_COUNT),
}


def get_marker_names(channels):
    return [channel.marker for channel in channels if channel.role == "marker"]


def make_table(values=COUNTS, **columns):
    return pd.DataFrame(values, columns=MARKERS).assign(**columns)


@pytest.mark.parametrize("is_transformed", [False, True])
@pytest.mark.parametrize("kind", NON_MARKERS)
def test_a_column_of_any_name_is_judged_by_its_values(kind, is_transformed):
    values = np.arcsinh(COUNTS / 5) if is_transformed else COUNTS
    table = make_table(values, Qx7=NON_MARKERS[kind], sample=DONOR, label=["T", "B"] * (ROW_COUNT // 2))
    assert get_marker_names(read_reference([table], Settings()).markers) == MARKERS


def test_all_such_columns_together_in_a_cohort_and_the_note(tmp_path, caplog):
    columns = {f"Q{index}": values for index, values in enumerate(NON_MARKERS.values())}
    make_table(**columns, sample=DONOR).to_csv(tmp_path / "cells.csv", index=False)
    with caplog.at_level(logging.INFO):
        without_model = open_samples([tmp_path / "cells.csv"], None, Settings(), tmp_path / "staging")[0]
    assert [without_model.source.channels[column].marker for column in without_model.columns] == MARKERS
    assert "Q0 (constant within a sample)" in caplog.text
    with_model = open_cohort([tmp_path / "cells.csv"], tmp_path, ["CD3", "CD4"])[0]
    assert get_marker_names(with_model.source.channels) == MARKERS


def test_a_panel_overrules_the_values():
    table = make_table(Qx7=NON_MARKERS["a length"], label=["T", "B"] * (ROW_COUNT // 2))
    panel = pd.DataFrame({"antigen": ["CD3", "Qx7"], "marker_class": "type"})
    assert get_marker_names(read_reference([table], Settings(), panel).markers) == ["CD3", "Qx7"]


@pytest.mark.parametrize(
    "values",
    [
        np.zeros(ROW_COUNT),
        np.where(np.arange(ROW_COUNT) < 8, COUNTS[:, 0] + 90, 0),
        RANDOM.lognormal(6, 0.5, ROW_COUNT),
        np.where(np.arange(ROW_COUNT) < 20, 0.5, RANDOM.lognormal(5, 0.15, ROW_COUNT)),
        RANDOM.exponential(0.1, ROW_COUNT),
        RANDOM.poisson(RANDOM.exponential(20, ROW_COUNT) * (DONOR < 5)),
    ],
    ids=["dead", "rare", "on all cells", "rarely absent", "dim", "spot counts"],
)
def test_an_unusual_marker_is_kept(values):
    (item,) = open_inputs([make_table(Qx7=values)], ValidationReport())
    assert get_marker_names(item.data.channels) == [*MARKERS, "Qx7"]


def test_a_marker_is_not_judged_by_the_first_population_of_a_sorted_table(monkeypatch):
    monkeypatch.setattr(table_module, "CHUNK_VALUES", 1200)
    values = np.where(np.arange(ROW_COUNT) < 400, RANDOM.normal(100, 10, ROW_COUNT), COUNTS[:, 0] / 500)
    (item,) = open_inputs([make_table(Qx7=values)], ValidationReport())
    assert get_marker_names(item.data.channels) == [*MARKERS, "Qx7"]


def test_a_code_that_is_constant_in_each_gate_file(tmp_path):
    for code, name in enumerate(["T", "B", "NK"]):
        values = np.c_[make_counts(200, 5, code), np.full(200, code)]
        write_fcs(tmp_path / f"{name}.fcs", values, [*MARKERS, "Qx7"])
    assert get_marker_names(read_reference([tmp_path], Settings()).markers) == MARKERS


FLOW = ["FSC-A", "FITC-A|CD3", "PE-A|CD4", "APC-A|CD8"]
MASS = ["Er170Di|CD3", "Nd145Di|CD4", "Nd146Di|CD8"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([*MASS, "isomap_1", "Qx7|a score", "Nd142Di|Qx8"], ["CD3", "CD4", "CD8", "Qx8"]),
        ([*MASS, "CD19", "Vimentin"], ["CD3", "CD4", "CD8", "CD19", "Vimentin"]),
        ([*FLOW, "AF-A", "APC-R700-A", "NewDye 99-A", "NewDye 98-A|NewDye 98", "Qx7"], ["CD3", "CD4", "CD8"]),
        ([*FLOW, "NewDye 99-A|Qx8", "Dye|Qx9", "GFP-A"], ["CD3", "CD4", "CD8", "Qx8", "Qx9", "GFP-A"]),
        (["FITC-A :: CD3", "PE-A :: CD4", "APC-A :: CD8", "NewDye-A", "Qx7"], ["CD3", "CD4", "CD8"]),
        (["FSC-A", "FITC-A", "PE-A", "NewDye-A", "AF-A"], ["FITC-A", "PE-A", "NewDye-A"]),
        ([*FLOW, *(f"V{number}-A" for number in range(1, 65))], ["CD3", "CD4", "CD8"]),
        ([*FLOW, "LightLoss-A", *(f"Qx{number} (Imaging)" for number in range(9))], ["CD3", "CD4", "CD8"]),
        (["CD3 FITC-A", "Vimentin PE-A", "APC-A"], ["CD3", "Vimentin"]),
        (["CD3", "AreaShape_Area", "MajorAxisLength", "Xc", "cell x", "cell y", "Y", "BMI"], ["CD3", "Xc"]),
        (["CD3 Area", "CD4 Area", "Vimentin Area"], ["CD3 Area", "CD4 Area", "Vimentin Area"]),
    ],
)
def test_how_a_file_names_its_channels(names, expected):
    assert get_marker_names(make_channels(*names)) == expected


def test_a_stated_channel_type_rules_out_a_marker(tmp_path):
    keywords = {"$P3TYPE": "Side_Scatter", "$P4TYPE": "Classification", "$P5TYPE": "Unmixed Fluorescence"}
    source = open_file(write_fcs(tmp_path / "a.fcs", COUNTS, MARKERS, keywords=keywords), ".fcs")
    assert [channel.role for channel in source.channels] == ["marker", "marker", "scatter", "other", "marker"]


def test_antigens_that_resemble_other_names():
    names = [
        "Somatostatin",
        "Clusterin",
        "Cyclin A",
        "Factor H",
        "H2A.X",
        "Lewis X",
        "Lewis Y",
        "Id2",
        "RAGE",
    ]
    assert get_marker_names(make_channels(*names)) == names


@pytest.mark.parametrize(
    "pattern",
    ["labelled/*.parquet", "donors/*.parquet", "fcs/*.fcs", "raw/*/*.fcs", "cohort/*/*1_*.fcs", "gates/*/"],
)
def test_no_marker_of_a_public_data_set_is_dropped_even_without_its_name(shared_data, pattern):
    paths = sorted(shared_data.glob(pattern))
    assert paths
    for path in paths:
        inputs = [
            open_file(file, file.suffix) for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        ]
        markers = {column: c.marker for column, c in enumerate(inputs[0].channels) if c.role == "marker"}
        probes = [
            data.as_stored().take(np.arange(min(data.events, 2048)), [*markers])
            if isinstance(data, FcsSource)
            else data.take_probe([*markers], 2048, is_head_only=True)
            for data in inputs
        ]
        reasons = find_non_markers(np.concatenate(probes), [False] * len(markers))
        assert {[*markers.values()][index]: reason for index, reason in reasons.items()} == {}, path
