"""FCS bytes and keywords, against the standard, FlowIO and values that two other readers agree on."""

import json
import logging
import os
import pickle
import time
import tracemalloc

import flowio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dgcytof
from dgcytof.core.errors import InputError
from dgcytof.io.fcs.header import read_header
from dgcytof.io.fcs.source import open_fcs
from tests.io.builders import DATA_START, build_fcs_bytes, get_block_values, make_counts, write_fcs

VALUES = np.array([[1.5, -2, 3], [4, 5, 6e4]], np.float32)
START = DATA_START + 300


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.fcs"


def read_values(path):
    return dgcytof.read(path).to_numpy()


def test_every_real_file_equals_its_expected_values(shared_data):
    expected = json.loads((shared_data / "fcs" / "expected.json").read_text())
    assert len(expected) == 16
    for name, entry in expected.items():
        frame = dgcytof.read(shared_data / "fcs" / name)
        assert (len(frame), list(frame), frame.attrs["labels"]) == (
            entry["events"],
            entry["pnn"],
            entry["pns"],
        )
        values = frame.to_numpy(np.float64)
        assert values[0].tolist() == entry["first_event"], name
        np.testing.assert_allclose(values.sum(axis=0), entry["channel_sums"], rtol=1e-9, err_msg=name)


@given(
    dtype=st.sampled_from(["<f4", ">f4", "<f8", ">f8", "u1", "<u2", ">u2", "<u4", ">u4"]),
    version=st.sampled_from(["2.0", "3.0", "3.1"]),
    delimiter=st.sampled_from("/|\\\x0c"),
    shape=st.tuples(st.integers(2, 30), st.integers(1, 9)),
)
def test_agrees_with_flowio(tmp_path_factory, dtype, version, delimiter, shape):
    values = np.random.default_rng(0).uniform(0, 250, shape).astype(dtype)
    path = tmp_path_factory.getbasetemp() / "oracle.fcs"
    write_fcs(path, values, dtype=dtype, version=version, delimiter=delimiter)
    np.testing.assert_array_equal(read_values(path), flowio.FlowData(str(path)).as_array(preprocess=False))
    np.testing.assert_array_equal(read_values(path), values)


def test_end_offset_one_byte_too_far(path, caplog):
    write_fcs(path, VALUES, keywords={"$ENDDATA": START + 24})
    with caplog.at_level(logging.INFO):
        np.testing.assert_array_equal(read_values(path), VALUES)
    assert [record.levelname for record in caplog.records if "one byte too far" in record.message] == ["INFO"]


def test_data_beyond_byte_99_999_999(path):
    size = 700_000 * 40 * 4
    keywords = {"$TOT": 700_000, "$ENDDATA": DATA_START + 4000 + size - 1}
    write_fcs(path, np.zeros((0, 40)), keywords=keywords, span=(0, 0))
    with path.open("r+b") as file:
        file.seek(size - 160, os.SEEK_END)
        file.write(np.arange(40, dtype="<f4").tobytes())
    source = open_fcs(path)
    assert source.events == 700_000
    assert source.take(np.array([0, 699_999]), [39, 1]).tolist() == [[0, 0], [39, 1]]


@pytest.mark.parametrize("end", [START + 17 * 4 - 1, START + 30 * 4 - 1])
def test_less_data_than_declared(path, end):
    write_fcs(path, np.ones((10, 3)), data=bytes(17 * 4), keywords={"$ENDDATA": end})
    with pytest.raises(InputError, match=r"a\.fcs: 30 values expected .* 17 found\. Copy or export"):
        read_values(path)


def test_more_events_than_declared_is_a_contradiction_but_padding_is_not(path):
    write_fcs(path, VALUES, keywords={"$TOT": 1})
    with pytest.raises(InputError, match=r"3 values expected .* 6 found"):
        read_values(path)
    write_fcs(path, VALUES, data=VALUES.tobytes() + bytes(40))
    np.testing.assert_array_equal(read_values(path), VALUES)


def test_of_two_starts_only_one_may_fit(path):
    write_fcs(path, VALUES, span=(START - 10, START + 23))
    np.testing.assert_array_equal(read_values(path), VALUES)
    write_fcs(path, VALUES, span=(START - 12, START + 11))
    with pytest.raises(InputError, match="both fit"):
        read_values(path)


def test_doubled_delimiters(path):
    names = {"$P2N": None, "$P3S": "/a/"}
    write_fcs(path, VALUES, keywords=names, extra="$COM/a//b/$P1S//$P2N/Nd144Di/NOTE//LAB/x/LAST//")
    keywords = read_header(path).keywords
    expected = {
        "$COM": "a/b",
        "$P1S": "",
        "$P2N": "Nd144Di",
        "$P3S": "/a/",
        "NOTE": "",
        "LAB": "x",
        "LAST": "",
    }
    assert {key: keywords[key] for key in expected} == expected
    np.testing.assert_array_equal(read_values(path), VALUES)


@pytest.mark.parametrize(
    ("extra", "keyword"),
    [
        ("DET//SPILL/1,CD1,2/", "DET"),
        ("$P1S/CD16/32/$P2S/CD4/", r"\$P1S"),
        ("$P1S/CD3/$P1S/CD4/", r"\$P1S"),
        ("$TOT/1/", r"\$TOT"),
    ],
)
def test_a_keyword_with_two_readings_is_named(path, extra, keyword):
    write_fcs(path, VALUES, extra=extra)
    with pytest.raises(
        InputError, match=rf"a\.fcs: keyword '?{keyword}'? (can be read two ways|is given twice)"
    ):
        read_values(path)


@given(st.lists(st.text("ab/ é$", max_size=6), min_size=1, max_size=6))
def test_escaped_values_round_trip(tmp_path_factory, values):
    keywords = {f"KEY{index}": value for index, value in enumerate(values)}
    path = write_fcs(tmp_path_factory.getbasetemp() / "escaped.fcs", VALUES, keywords=keywords)
    assert read_header(path).keywords.items() >= keywords.items()


def test_supplemental_text_lower_case_keywords_and_bytes_that_are_not_utf8(path):
    more = b"/$p2s/CD19/$COM/5 \xb5l/"
    keywords = {"$BEGINSTEXT": START + 24, "$ENDSTEXT": START + 23 + len(more)}
    path.write_bytes(build_fcs_bytes(VALUES, keywords=keywords) + more)
    assert open_fcs(path).channels[1].label == "CD19"
    assert read_header(path).keywords["$COM"].encode("utf-8", "surrogateescape") == b"5 \xb5l"


def test_version_2_needs_no_tot_and_no_names(path):
    missing = dict.fromkeys(["$TOT", "$BEGINDATA", "$ENDDATA", "$P1N", "$P2N", "$P3N"])
    frame = dgcytof.read(write_fcs(path, VALUES, version="2.0", keywords=missing))
    assert list(frame) == ["P1", "P2", "P3"]
    np.testing.assert_array_equal(frame, VALUES)


def test_version_3_2_mixes_types(path):
    rows = np.array([(2**31 + 1, 0.5, 1e100), (7, -2, 0.1)], "<u4,<f4,<f8")
    keywords = {"$P1DATATYPE": "I", "$P3DATATYPE": "D", "$P3B": 64, "$MODE": None}
    write_fcs(path, VALUES, data=rows.tobytes(), version="3.2", keywords=keywords)
    assert list(map(tuple, read_values(path))) == rows.tolist()


@pytest.mark.parametrize(
    ("data", "keywords", "expected"),
    [
        (b"012 34509 70", {"$DATATYPE": "A", "$P1B": 3, "$P2B": 3}, [[12, 34], [509, 70]]),
        (b"1,22\r\n333\t 4 ", {"$DATATYPE": "A", "$P1B": "*", "$P2B": "*"}, [[1, 22], [333, 4]]),
        (bytes([1, 0, 2, 3] * 2), {"$P1B": 24, "$P2B": 8, "$BYTEORD": "4,3,2,1"}, [[65538, 3]] * 2),
        (bytes([1, 0, 2, 0, 3, 0] * 2), {"$P2B": 16, "$BYTEORD": "3,4,1,2"}, [[65538, 3]] * 2),
        (b"\xff" * 16, {"$P1R": 1024, "$P2R": 1025}, [[1023, 2047]] * 2),
    ],
    ids=["fixed ASCII", "delimited ASCII", "24 and 8 bits", "PDP order", "masked"],
)
def test_rare_encodings(path, data, keywords, expected):
    write_fcs(path, np.zeros((2, 2)), dtype="<u4", data=data, keywords=keywords)
    assert read_values(path).tolist() == expected
    assert open_fcs(path).take(np.array([1]), [1]).tolist() == [expected[1][1:]]


@pytest.mark.parametrize("dtype", ["<f4", "<u2"])
def test_an_infinite_range_does_not_block_reading(path, dtype):
    write_fcs(path, [[1, 60000]], dtype=dtype, keywords={"$P1R": "Inf", "$P2R": "inf"})
    assert read_values(path).tolist() == [[1, 60000]]


def test_a_file_with_no_events(path):
    write_fcs(path, np.zeros((0, 3)), keywords={"$BEGINDATA": 0, "$ENDDATA": 0}, span=(0, 0))
    assert read_values(path).shape == (0, 3)


def test_second_data_set_logs_a_warning(path, caplog):
    read_values(write_fcs(path, VALUES, keywords={"$NEXTDATA": 5000}))
    assert "only the first is read" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"$PAR": 10**9}, "limit is 10,000"),
        ({"$TOT": 10**17}, "values expected"),
        ({"$TOT": 10**12, "$DATATYPE": "A", "$P1B": "*", "$P2B": "*", "$P3B": "*"}, "values expected"),
        ({"$TOT": -1}, r"\$TOT"),
        ({"$MODE": "U"}, "histograms"),
        ({"$BYTEORD": "2,4,1,3"}, r"\$BYTEORD"),
        ({"$DATATYPE": "I", "$P2B": 10}, r"\$P2B"),
        ({"$P3B": None}, r"\$P3B"),
    ],
)
def test_invalid_keyword_error_names_it(path, keywords, cause):
    with pytest.raises(InputError, match=rf"a\.fcs: .*{cause}"):
        read_values(write_fcs(path, VALUES, keywords=keywords))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"CD3,CD4\n", "not an FCS"), (b"FCS3.1          5899999999", "limit is 16,777,216")],
)
def test_a_bad_header_is_refused(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_values(path)


@pytest.mark.parametrize("rows", [[], [3], [0, 1, 2, 50_000], list(range(0, 120_000, 7))], ids=len)
def test_read_and_take_give_the_same_events(path, backend, rows):
    values = make_counts(120_000, 10)
    source = pickle.loads(pickle.dumps(open_fcs(write_fcs(path, values, dtype=">f4"))))
    taken = source.take(np.array(rows, np.int64), [4, 0])
    assert taken.dtype == np.float32
    np.testing.assert_array_equal(taken, values[rows][:, [4, 0]])
    np.testing.assert_array_equal(
        get_block_values(source.read(5, 90, [4, 0], backend), backend), values[5:90, [4, 0]]
    )


def test_file_truncated_after_opening_raises(path, backend):
    source = open_fcs(write_fcs(path, make_counts(5000)))
    before = source.fingerprint()
    os.truncate(path, 6000)
    with pytest.raises(InputError, match=r"a\.fcs: was truncated or modified"):
        source.read(0, 5000, [0], backend)
    with pytest.raises(InputError, match="truncated or modified"):
        source.take(np.array([4999]), [0])
    assert open_fcs(write_fcs(path, make_counts(5001))).fingerprint() != before
    path.unlink()
    with pytest.raises(InputError, match="cannot be read"):
        source.take(np.array([0]), [0])


def mutate_bytes(content, random):
    data = bytearray(content)
    text_end = int(content[18:26])
    words = [
        b"/",
        b"//",
        b"-1",
        b"0",
        b"9" * 12,
        b"9" * 5000,
        b"*",
        b"nan",
        b"\xff",
        b"$P1N",
        b",",
        b"A",
        b"1e999",
    ]
    for _ in range(random.integers(1, 4)):
        offset = int(random.integers(text_end))
        kind = random.integers(5)
        if kind == 0:
            data[offset : offset + 1] = bytes([random.integers(256)])
        elif kind == 1:
            data[offset : offset + 1] = str(random.integers(10)).encode()
        elif kind == 2:
            del data[int(random.integers(len(data) + 1)) :]
        else:
            fields = bytes(data[58 : text_end + 1]).split(b"/")
            fields[random.integers(len(fields))] = words[random.integers(len(words))]
            text = b"/".join(fields)
            data[18:26], data[58 : 58 + len(text)] = b"%8d" % (57 + len(text)), text
    return bytes(data)


def test_fuzzed_files_read_or_are_refused_in_bounded_time_and_memory(path):
    flow = {"SPILL": "2,CD1,CD2,1,0.1,0.2,1", "$P1E": "4,1", "$P1R": 1024, "$P2G": 2, "$COM": "a/b"}
    seeds = [
        build_fcs_bytes(VALUES, labels=["144Nd_CD19", "", "x"]),
        build_fcs_bytes(abs(VALUES), dtype=">u2", keywords=flow, version="2.0"),
        build_fcs_bytes(
            VALUES, data=b"1 2 3 4 5 6", keywords={"$DATATYPE": "A", "$P1B": "*", "$P2B": "*", "$P3B": "*"}
        ),
    ]
    random, outcomes = np.random.default_rng(0), {"read": 0, "refused": 0}
    rounds = int(os.environ.get("DGCYTOF_FUZZ_ROUNDS", 900))
    tracemalloc.start()
    try:
        for number in range(rounds):
            path.write_bytes(mutate_bytes(seeds[number % 3], random))
            start_time = time.process_time()
            try:
                source = open_fcs(path)
                values = source.take(np.arange(source.events), range(len(source.channels)))
                assert values.size <= path.stat().st_size
                outcomes["read"] += 1
            except InputError as error:
                assert "a.fcs" in str(error)
                outcomes["refused"] += 1
            assert time.process_time() - start_time < 5, number
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert min(outcomes.values()) > rounds // 10


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"$P1R": 4}, [3, 2]),
        ({"$P2G": 2}, [7, 1]),
        ({"$BYTEORD": "2,1"}, [7 << 8, 2 << 8]),
        ({"SPILL": "2,CD1,CD2,1,0,1,1"}, [5, 2]),
    ],
)
def test_cached_panel_is_not_reused_when_one_of_its_keywords_differs(path, keywords, expected):
    defaults = {"$P2G": 1, "SPILL": "0"}
    for changes, values in (({}, [7, 2]), (keywords, expected)):
        source = open_fcs(write_fcs(path, [[7, 2]], dtype="<u2", keywords=defaults | changes))
        assert source.take(np.arange(1), [0, 1]).tolist() == [values]
