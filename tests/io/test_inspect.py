"""`inspect`: headers alone, differences between files, and a starting panel sheet."""

import pandas as pd
import pytest

import dgcytof
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import OutputError
from dgcytof.io.fcs import source as fcs
from dgcytof.io.gates.reference import read_reference
from dgcytof.workflows.inspect import inspect_inputs
from tests.io.builders import make_counts, make_model_stub, write_fcs

NAMES = ["Time", "Nd144Di", "Er170Di", "Y89Di", "Cd106Di"]
LABELS = ["", "144Nd_CD19", "=CD3", "CD45", "CD45"]


@pytest.fixture
def directory(tmp_path):
    write_fcs(tmp_path / "data" / "B.fcs", make_counts(1200, 5), NAMES, LABELS)
    write_fcs(tmp_path / "data" / "T.fcs", make_counts(30, 5, seed=1), NAMES, LABELS)
    return tmp_path / "data"


def test_shows_events_markers_and_differences_without_reading_events(directory, monkeypatch):
    write_fcs(
        directory / "odd.fcs",
        make_counts(7),
        ["Nd142Di", "Er170Di", "Nd145Di"],
        ["CD19", "CD3", "CD4\x1b[2J"],
    )
    pd.DataFrame({"CD3": [1.5], "CD19": [2.5]}).to_csv(directory / "small.csv")
    monkeypatch.delattr(fcs, "read_records")
    monkeypatch.delattr(fcs, "take_records")
    result = dgcytof.inspect(directory)
    rows = [line.split() for line in str(result).splitlines()]
    assert result.ok
    assert [file.events for file in result.files] == [1200, 30, 7, 1]
    assert [str(directory / "B.fcs"), "1,200", "5", "1"] in rows
    assert ["Nd144Di", "144Nd_CD19", "CD19", "144", "marker"] in rows
    assert "panel 1 has CD45 on 2 channels" in str(result)
    assert (
        "odd.fcs: against panel 1, panel 2 lacks CD45; adds CD4?[2J; has CD19 on Nd142Di, not Nd144Di"
        in str(result)
    )


def test_against_a_model_and_with_a_broken_file(directory):
    assert "Every file has the 2 markers of the model" in str(
        inspect_inputs([directory], Settings(), make_model_stub("CD3", "CD19"))
    )
    (directory / "cut.fcs").write_bytes(b"FCS")
    result = inspect_inputs([directory], Settings(), make_model_stub("CD3", "CD20"))
    assert (result.ok, len(result.files), len(result.problems)) == (False, 2, 2)
    assert "no channel for CD20" in str(result)


def test_the_starting_panel_trains_as_no_panel_does_and_overwrites_nothing(directory, tmp_path, caplog):
    path = tmp_path / "panel.csv"
    dgcytof.inspect(directory, write_panel=path)
    assert path.read_text().splitlines()[:4] == [
        "fcs_colname,antigen,marker_class",
        "Time,Time,none",
        "Nd144Di,CD19,type",
        "Er170Di,'=CD3,type",
    ]
    assert (
        read_reference([directory], Settings(), path).markers
        == read_reference([directory], Settings()).markers
    )
    assert not caplog.records
    with pytest.raises(OutputError, match="exists already"):
        dgcytof.inspect(directory, write_panel=path)
    with pytest.raises(OutputError, match="one of the inputs"):
        dgcytof.inspect(directory, write_panel=directory / "B.fcs", overwrite=True)
