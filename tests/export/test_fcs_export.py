import json
import re
import warnings
from datetime import datetime, timedelta

import FlowCal
import flowio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.core.model import Curves
from dgcytof.export.fcs import FcsFile, write_fcs
from dgcytof.export.labelled_fcs import write_labelled_fcs
from dgcytof.io.fcs.header import read_header
from dgcytof.io.fcs.source import open_fcs
from dgcytof.stages.alignment.correction import Correction

REWRITTEN = ("$BEGIN", "$END", "$NEXTDATA", "$PAR", "$ORIGINALITY", "$LAST_MODIFIE")


def read_with_flowio(path):
    # FlowIO takes the zero offsets of an empty file for a DATA segment of one byte.
    is_empty = flowio.FlowData(path, only_text=True).event_count == 0
    with warnings.catch_warnings(action="ignore" if is_empty else None):
        file = flowio.FlowData(path, ignore_offset_error=is_empty)
    return file, np.reshape(file.events, (-1, file.channel_count))


def read_with_flowcal(path):
    with warnings.catch_warnings(action="ignore"):
        return FlowCal.io.FCSFile(str(path)).data


def write_raw_fcs(path, data, channels, version="3.1", **keywords):
    """An FCS file of exactly these bytes and keywords, written without the product."""
    words = {"MODE": "L", "NEXTDATA": 0, "PAR": len(channels), "BEGINDATA": 2048, "ENDDATA": 2047 + len(data)}
    for number, (name, bits) in enumerate(channels, 1):
        words |= {f"P{number}N": name, f"P{number}B": bits, f"P{number}E": "0,0", f"P{number}R": 256}
    text = "/" + "".join(f"${key}/{value}/" for key, value in (words | keywords).items())
    offsets = (58, 57 + len(text), 2048, 2047 + len(data), 0, 0)
    header = f"FCS{version}    " + "".join(f"{offset:8}" for offset in offsets)
    path.write_bytes((header + text).encode().ljust(2048) + data)
    return path


def test_every_real_file_keeps_its_bytes_and_keywords(shared_data, labelled_file, tmp_path):
    out = tmp_path / "out.fcs"
    for name, expected in json.loads((shared_data / "fcs" / "expected.json").read_text()).items():
        labelled, codes = labelled_file(shared_data / "fcs" / name)
        write_labelled_fcs(out, labelled)

        old, new = labelled.sample.source, open_fcs(out)
        kept = new.read_records(0, new.events)[:, : old.layout.record_size]
        assert kept.tobytes() == old.path.read_bytes()[old.layout.start :][: kept.size], name
        before, after = read_header(old.path), read_header(out)
        same = {(key, value or " ") for key, value in before.pairs if not key.upper().startswith(REWRITTEN)}
        for key, value in same - set(after.pairs):
            numbers = [float(number) for number in after.get_value(key.upper()).split(",") if number]
            is_stale = old.layout.datatypes[0] == "F" and re.fullmatch(r"\$P\d+E", key)
            expected_numbers = [0, 0] if is_stale else [float(n) for n in value.split(",") if n.strip()]
            assert numbers == expected_numbers and " " not in after.get_value(key.upper()), (name, key)
        assert (after.version, new.warnings) == (before.version, ()), name

        if 3 in old.layout.widths:  # FlowIO reads no 24-bit file
            values = read_with_flowcal(out)
        else:
            file, values = read_with_flowio(out)
            assert [label.strip() for label in file.pnn_labels] == [*expected["pnn"], "population"], name
            np.testing.assert_array_equal(read_with_flowcal(out), values, name)
        np.testing.assert_array_equal(values[:, -1], codes, name)
        sums = values[:, :-1].sum(axis=0, dtype=np.float64)
        np.testing.assert_allclose(sums, expected["channel_sums"], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "kind", "order", "populations"),
    [
        (">f8", "D", "4,3,2,1", 3),
        ("<f8", "D", "1,2,3,4", 3),
        ("u1", "I", "1,2,3,4", 300),
        (">u2", "I", "2,1", 4),
    ],
)
def test_other_number_formats(labelled_file, tmp_path, dtype, kind, order, populations):
    events = np.random.default_rng(0).uniform(0, 255, (900, 2)).astype(dtype)
    channels = [("CD3", 8 * events.itemsize), ("CD4", 8 * events.itemsize)]
    path = write_raw_fcs(
        tmp_path / "in.fcs", events.tobytes(), channels, TOT=900, DATATYPE=kind, BYTEORD=order
    )
    labelled, codes = labelled_file(path, [f"type {number}" for number in range(populations)])
    write_labelled_fcs(tmp_path / "out.fcs", labelled)
    np.testing.assert_array_equal(read_with_flowio(tmp_path / "out.fcs")[1], np.column_stack([events, codes]))


@pytest.mark.parametrize(
    ("data", "bits", "keywords"),
    [
        (b"001002003004005006", 3, {"DATATYPE": "A"}),
        (b"1 2 3 4 5 6", "*", {"DATATYPE": "A"}),
        ((np.arange(1, 7, dtype="<u4") << 16).tobytes(), 32, {"DATATYPE": "I", "BYTEORD": "3,4,1,2"}),
    ],
)
def test_ascii_and_pdp_formats(labelled_file, tmp_path, data, bits, keywords):
    path = write_raw_fcs(tmp_path / "in.fcs", data, [("CD3", bits), ("CD4", bits)], "3.0", TOT=3, **keywords)
    labelled, codes = labelled_file(path, list("abcdefghijkl"))
    write_labelled_fcs(tmp_path / "out.fcs", labelled)
    expected = np.column_stack([[1, 3, 5], [2, 4, 6], codes])
    np.testing.assert_array_equal(open_fcs(tmp_path / "out.fcs").read_stored(0, 3), expected)


def test_an_earlier_population_channel_and_unusable_keywords(labelled_file, tmp_path):
    events = np.array([[7.5, 2], [np.inf, 1]], "<f4")
    keywords = {"TOT": 2, "DATATYPE": "F", "BYTEORD": "1,2,3,4", "P1R": "Inf", "P3G": 10}
    path = write_raw_fcs(tmp_path / "in.fcs", events.tobytes(), [("CD3", 32), ("population", 32)], **keywords)
    labelled, codes = labelled_file(path, ["a|b/c", "|"])
    write_labelled_fcs(tmp_path / "out.fcs", labelled)
    file = flowio.FlowData(tmp_path / "out.fcs")
    assert file.pnn_labels == ["CD3", "population_previous", "population"]
    assert [file.text[key] for key in ("p1r", "p3population1", "p3population2")] == ["8", "a|b/c", "|"]
    np.testing.assert_array_equal(file.as_array(), np.column_stack([events, codes]))


def test_corrected_values_are_compensated_once_and_finite(labelled_file, tmp_path):
    true = np.array([[0, 10], [50, 20], [3e38, 0], [np.nan, np.nan]], "f4")
    spilled = true @ np.array([[1, 0], [0.5, 1]], "f4")
    keywords = {"$SPILLOVER": "2,CD3,CD4,1,0,0.5,1", "$CYT": "kept"}
    write_fcs(tmp_path / "in.fcs", spilled, ["CD3", "CD4"], keywords=keywords)
    plus_two = Correction(Curves(np.zeros(1, "f4"), np.ones(1, "f4"), np.full((1, 2), 2, "f4")))
    labelled, _ = labelled_file(tmp_path / "in.fcs", corrected=True, correction=plus_two)
    write_labelled_fcs(tmp_path / "out.fcs", labelled)
    file, values = read_with_flowio(tmp_path / "out.fcs")
    assert "spillover" not in file.text and file.text["cyt"] == "kept"
    np.testing.assert_allclose(values[:2, 0], 5 * np.sinh(np.arcsinh(true[:2, 0] / 5) + 2), rtol=1e-5)
    np.testing.assert_allclose(values[:2, 1], true[:2, 1], rtol=1e-5)
    ranges = np.array([file.text[f"p{number}r"] for number in (1, 2, 3)], np.float32)
    assert np.isfinite(values).all() and np.isfinite(ranges).all() and (values <= ranges).all()


def test_above_100_mb(labelled_file, tmp_path):
    chunk = np.arange(10_000 * 40, dtype="f4").reshape(-1, 40)
    write_fcs(tmp_path / "in.fcs", (chunk + step for step in range(63)), [f"CD{n}" for n in range(40)])
    labelled, codes = labelled_file(tmp_path / "in.fcs")
    write_labelled_fcs(tmp_path / "out.fcs", labelled)
    assert read_header(tmp_path / "in.fcs").data_span == read_header(tmp_path / "out.fcs").data_span == (0, 0)
    for read in (lambda path: read_with_flowio(path)[1], read_with_flowcal):
        values = read(tmp_path / "out.fcs")
        np.testing.assert_array_equal(values[:, -1], codes)
        np.testing.assert_array_equal(values[-10_000:, :-1], chunk + 62)
    for path in tmp_path.glob("*.fcs"):
        path.unlink()


@given(st.text("|/\\!~ aβ=\n", min_size=1), st.integers(0, 3))
def test_names_stay_text_in_keywords(tmp_path_factory, name, events):
    path, values = tmp_path_factory.getbasetemp() / "names.fcs", np.arange(2 * events).reshape(events, 2)
    write_fcs(path, values, ["a", "b"], [name, "CD4"])
    file, read = read_with_flowio(path)
    assert (file.text["p1s"], file.text["p2s"]) == (name, "CD4")
    np.testing.assert_array_equal(read, values)


def test_channel_names_are_unique_and_have_no_commas(tmp_path):
    names = ["Cd(110,111,112,114)", "CD4,CD8", "CD4_CD8"]
    write_fcs(tmp_path / "out.fcs", np.ones((2, 3)), names, ["110_114-CD3", "", "CD5"])
    file, _ = read_with_flowio(tmp_path / "out.fcs")
    assert file.pnn_labels == ["Cd(110_111_112_114)", "CD4_CD8", "CD4_CD8_"]
    assert file.pns_labels == ["110_114-CD3", "CD4,CD8", "CD5"]
    assert [channel.marker for channel in open_fcs(tmp_path / "out.fcs").channels] == [
        "CD3",
        "CD4,CD8",
        "CD5",
    ]


@pytest.mark.parametrize("corrected", [False, True])
def test_an_empty_file_has_zero_data_offsets(labelled_file, tmp_path, corrected):
    path = write_raw_fcs(tmp_path / "in.fcs", b"", [("CD3", 32)], TOT=0, DATATYPE="F", BYTEORD="1,2,3,4")
    write_labelled_fcs(tmp_path / "out.fcs", labelled_file(path, corrected=corrected)[0])
    file, values = read_with_flowio(tmp_path / "out.fcs")
    assert (file.text["begindata"], file.text["enddata"], values.shape) == ("0", "0", (0, 2))
    assert (file.header["data_start"], file.header["data_stop"]) == (0, 0)
    assert open_fcs(tmp_path / "out.fcs").events == 0


def test_an_infinite_corrected_value_becomes_the_finite_extreme(labelled_file, tmp_path):
    events = np.array([[0, -3], [50, 20], [np.inf, -np.inf], [7, np.inf]], "f4")
    write_fcs(tmp_path / "in.fcs", events, ["CD3", "CD4"])
    plus_two = Correction(Curves(np.zeros(1, "f4"), np.ones(1, "f4"), np.full((1, 2), 2, "f4")))
    labelled, _ = labelled_file(tmp_path / "in.fcs", corrected=True, correction=plus_two)
    write_labelled_fcs(tmp_path / "out.fcs", labelled)
    file, values = read_with_flowio(tmp_path / "out.fcs")
    assert file.pnr_values[:2] == [int(5 * np.sinh(np.arcsinh(10) + 2)) + 1, 21]
    assert values[:, 1].tolist() == [-3, 20, -3, 20] and values[2, 0] == values[1, 0]


@pytest.mark.parametrize(
    ("stated", "corrected", "expected"),
    [
        ("Original", False, "Appended"),
        ("DataModified", False, "DataModified"),
        ("Original", True, "DataModified"),
    ],
)
def test_an_export_states_its_modification_and_conforms(labelled_file, tmp_path, stated, corrected, expected):
    events = np.array([[7.5, 2], [3, 1]], "<f4")
    keywords = {
        "TOT": "2    ",
        "DATATYPE": "F",
        "BYTEORD": "1,2,3,4",
        "P1E": "4,0",
        "P2R": " 1024",
        "P1V": " ",
    }
    keywords |= {"ORIGINALITY": stated, "LAST_MODIFIED": "01-JAN-2001 00:00:00"}
    path = write_raw_fcs(tmp_path / "in.fcs", events.tobytes(), [("a,b", 32), ("CD4", 32)], **keywords)
    write_labelled_fcs(tmp_path / "out.fcs", labelled_file(path, corrected=corrected)[0])
    file = flowio.FlowData(tmp_path / "out.fcs")
    assert [file.text[key] for key in ("originality", "tot", "p1e", "p1n")] == [expected, "2", "0,0", "a_b"]
    assert file.text["p2r"].isdecimal() and "p1v" not in file.text
    modified = datetime.strptime(file.text["last_modified"], "%d-%b-%Y %H:%M:%S")
    assert abs(datetime.now() - modified) < timedelta(hours=2)
    np.testing.assert_array_equal(file.as_array()[:, :2], events)  # FlowIO would apply a `$PnE` of 4,0.


def test_partitions_written_in_any_order_give_the_same_file(tmp_path):
    events = np.random.default_rng(0).normal(0, 100, (50, 3))
    write_fcs(tmp_path / "whole.fcs", events, list("abc"))
    file = FcsFile.create(tmp_path / "parts.fcs", list("abc"))
    for row in (40, 0, 20, 0):
        file.write_events(row, events[row : row + 20])
    file.finish(50, events.astype("f4").max(axis=0))
    assert file.path.read_bytes() == (tmp_path / "whole.fcs").read_bytes()
    np.testing.assert_array_equal(read_with_flowcal(file.path), events.astype("f4"))
