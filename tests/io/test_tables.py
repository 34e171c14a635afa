"""Tables of cells: delimited text, workbooks, Parquet, AnnData and frames."""

import gzip
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.stored import read_stored_values
from dgcytof.io.tables import delimited, parquet, staging, table
from tests.io.builders import get_block_values, make_counts, open_cohort, take_all_events, write_fcs

MARKERS = ["CD1", "CD2", "CD3"]
CLEAN = "CD3,CD19,label\n1200.5,0.25,Naïve T\n3.5,1500.125,B\n0,12.5,\n"
VALUES = [[1200.5, 0.25], [3.5, 1500.125], [0, 12.5]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200").replace("1500", "1.500"),
    "thousands spaces": EUROPEAN.replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "title": "Étude 7\nExported,2024\n\n" + CLEAN,
    "padded title": "Our cells;;\n;;\n" + EUROPEAN,
    "units": CLEAN.replace("label\n", "label\ncounts,counts,\n"),
    "empty rows": CLEAN.replace("B\n", "B\n\n,,\n  \n") + ",,\n# end\n",
    "other case": CLEAN.replace("CD3,CD19,label", "CD3 ,CD19, LABEL"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "pandas index": ",CD3,CD19,label\n0,1200.5,0.25,Naïve T\n1,3.5,1500.125,B\n2,0,12.5,\n",
    "R write.csv": '"","CD3","CD19","label"\n"1",1200.5,0.25,"Naïve T"\n'
    '"2",3.5,1500.125,"B"\n"3",0,12.5,NA\n',
    "R write.table": '"CD3" "CD19" "label"\n"1" 1200.5 0.25 "Naïve T"\n"2" 3.5 1500.125 "B"\n"3" 0 12.5 NA\n',
    "more columns": "note,CD3,cell_id,CD19,label,Batch\nx,1200.5,9,0.25,Naïve T,1\n"
    ",3.5,4,1500.125,B,1\n,0,5,12.5,,2\n",
}


def save_table(directory, content, name="cells.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def get_labels(reference):
    return [reference.populations[code] if code >= 0 else None for code in reference.label]


def make_frame(cells, **columns):
    return pd.DataFrame(make_counts(cells), columns=MARKERS).assign(**columns)


def as_anndata(frame, convert=np.asarray):
    with pd.option_context("future.infer_string", False):
        obs = frame.drop(columns=MARKERS).astype(object).set_axis(list(map(str, range(len(frame)))))
        obs.columns = list(obs.columns)
        return anndata.AnnData(convert(frame[MARKERS].to_numpy()), obs=obs, var=pd.DataFrame(index=MARKERS))


def convert_to_format(frame, table_format, directory):
    path = directory / f"cells.{table_format}"
    if table_format in ("csv", "tsv", "csv.gz"):
        frame.to_csv(path, sep="\t" if table_format == "tsv" else ",")
    elif table_format == "xlsx":
        frame.to_excel(path, startrow=2)
    elif table_format == "parquet":
        frame.to_parquet(path, row_group_size=70)
    elif table_format.endswith("h5ad"):
        convert = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix}.get(table_format[:3], np.asarray)
        with pd.option_context("future.infer_string", False):
            as_anndata(frame, convert).write_h5ad(path)
    else:
        return as_anndata(frame) if table_format == "AnnData" else frame
    return path


FORMATS = ["csv", "tsv", "csv.gz", "xlsx", "parquet", "h5ad", "csr.h5ad", "csc.h5ad", "AnnData", "pandas"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(table, "CHUNK_VALUES", 200)
    monkeypatch.setattr(staging, "_BUFFER_BYTES", 1500)
    monkeypatch.setattr(parquet, "_MIN_RUN_ROWS", 100)


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variants_parse_equally(tmp_path, variant):
    path = save_table(tmp_path, VARIANTS[variant])
    reference = read_reference([path], Settings())
    assert [marker.marker for marker in reference.markers] == ["CD3", "CD19"]
    np.testing.assert_allclose(reference.values, np.arcsinh(np.divide(VALUES, 5)), rtol=1e-6)
    assert get_labels(reference) == ["Naïve T", "B", None]
    assert read_stored_values(path)[["CD3", "CD19"]].to_numpy().tolist() == VALUES


@given(
    st.lists(st.tuples(*[st.floats(width=32, allow_nan=False)] * 2), max_size=20),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), (";", ".")]),
)
def test_what_pandas_writes_is_read_exactly(tmp_path_factory, rows, marks):
    frame = pd.DataFrame([(0.5, 2), *rows], columns=["CD3", "CD19"], dtype=float)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], index=False)
    np.testing.assert_array_equal(read_stored_values(path), frame)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("3.5", "3.5.1"), "line 3 has '3.5.1' in column CD3"),
        (CLEAN.replace("1200.5", "#DIV/0!"), "line 2 has '#DIV/0!' in column CD3"),
        (CLEAN.replace("0.25", "about 1"), "line 2 has 'about 1' in column CD19"),
        (EUROPEAN.replace("3,5", "3.5"), "line 3 has '3.5'"),
        (CLEAN + "7,8", "line 5 has 2 fields and the header 3"),
        (
            'CD3,CD19,label\n"1,200",4,T\n3,"2,500",B\n',
            "line 3 has '2,500', which may be a fraction or thousands",
        ),
        (CLEAN.replace("B", '"B'), "a quote in .* runs to the end"),
        (CLEAN + "1,2,B\n" * 2000 + '1,2,"B\n3,4,B\n', "a quote in .* runs to the end"),
        ("1,2,T\n3,4,B\n", "has no header"),
        ("", "is empty"),
        (CLEAN.replace("label", "type"), "has no column label; its text columns are type.*--label-column"),
        (CLEAN.replace("B\n", "Naïve T\n"), "needs 2 to 1,000 populations, and it has 1"),
        (",".join(f"m{n}" for n in range(10_001)), "limit is 10,000"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_table_names_the_line_and_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"cells\.csv: .*{cause}"):
        read_reference([save_table(tmp_path, content)], Settings())


def test_a_column_that_starts_empty_may_hold_text_or_numbers(tmp_path):
    frame = make_frame(300, note=[None] * 299 + ["clog"], late=[None] * 299 + [2.5], label=["T", "B"] * 150)
    frame.to_csv(path := tmp_path / "cells.csv", index=False)
    assert read_stored_values(path).iloc[-1][["note", "late"]].tolist() == ["clog", 2.5]
    frame.drop(columns="late").to_csv(path)
    assert read_reference([path], Settings()).values.shape == (300, 3)


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-16", "\r\n"), ("cp1252", "\r"), ("utf-8-sig", "\n")]
)
def test_no_row_is_lost_between_blocks(tmp_path, small_chunks, encoding, line_end):
    frame = make_frame(3000, label=["Naïve T", "B"] * 1500)
    frame.to_csv(path := tmp_path / "cells.csv", index=False, encoding=encoding, lineterminator=line_end)
    pd.testing.assert_frame_equal(read_stored_values(path), frame, check_dtype=False)


def test_invalid_number_raises_only_in_a_used_marker(tmp_path, small_chunks, caplog):
    frame = make_frame(400, label='two\nlines, "quoted"').astype({"CD3": object})
    frame.loc[333, "CD3"] = "1O.5"
    path = convert_to_format(frame, "csv", tmp_path)
    with pytest.raises(InputError, match=r"line 668 has '1O\.5' in column CD3"):
        open_cohort([path], tmp_path)
    with pytest.raises(InputError, match=r"row 334 has '1O\.5' in column CD3"):
        open_cohort([frame], tmp_path)
    np.testing.assert_array_equal(
        take_all_events(open_cohort([path], tmp_path, MARKERS[:2])[0]), frame[MARKERS[:2]]
    )
    assert "'1O.5' in column CD3" in caplog.text


def test_missing_values_are_counted_and_never_zero(tmp_path, caplog):
    path = save_table(tmp_path, CLEAN + "NA,1,B\n,2,B\nNA,NA,NA\n4,inf,B\n")
    assert len(read_reference([path], Settings()).label) == 3
    assert "4 cells with a missing or infinite value (CD3, CD19) are excluded" in caplog.text
    (sample,) = open_cohort([path], tmp_path, ["CD3", "CD19"])
    assert np.isfinite(take_all_events(sample)).all(axis=1).tolist() == [True] * 3 + [False] * 4


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([10, 2, None], ["10", "2", None]),
        (pd.Categorical(["T", "B", None], ["x", "T", "B"]), ["T", "B", None]),
        (["T ", "B", "Unassigned"], ["T", "B", None]),
        (["T", 2, "ungated"], ["T", "2", None]),
    ],
)
def test_labels_of_any_type(tmp_path, column, expected):
    frame = make_frame(3, Cell_Type=column, label=7)
    for source in (frame, convert_to_format(frame, "csv", tmp_path)):
        reference = read_reference([source], Settings(), label_column="cell_type")
        assert (get_labels(reference), len(reference.markers)) == (expected, 3)


def test_a_column_that_counts_rows_or_is_empty_is_no_marker(tmp_path, caplog):
    caplog.set_level("INFO")
    frame = np.arcsinh(make_frame(200) / 5).assign(V1=range(200), remark=None, label=["T", "B"] * 100)
    reference = read_reference([convert_to_format(frame, "csv", tmp_path)], Settings())
    np.testing.assert_array_equal(reference.values, frame[MARKERS])
    assert "V1 (whole numbers, unlike the markers)" in caplog.text


@pytest.mark.parametrize("table_format", FORMATS)
def test_every_format_splits_into_the_same_samples(tmp_path, small_chunks, backend, table_format):
    names = np.array(["007"] * 100 + ["b", "c"] * 100)
    frame = make_frame(
        300, label=["T", "B", None] * 100, Sample=names, batch=np.where(names == "c", "2", "1")
    )
    source = convert_to_format(frame, table_format, tmp_path)
    samples = pickle.loads(pickle.dumps(open_cohort([source], tmp_path, MARKERS[::-1])))
    assert [(sample.name, sample.batch) for sample in samples] == [("007", "1"), ("b", "1"), ("c", "2")]
    for sample in samples:
        rows = np.flatnonzero(names == sample.name)
        expected = frame[MARKERS[::-1]].to_numpy()[rows]
        np.testing.assert_array_equal(sample.source.table_rows(), rows)
        np.testing.assert_array_equal(take_all_events(sample), expected)
        block = sample.source.read(10, 95, sample.columns, backend)
        np.testing.assert_array_equal(get_block_values(block, backend), expected[10:95])
    reference = read_reference([source], Settings())
    np.testing.assert_allclose(reference.values, np.arcsinh(frame[MARKERS] / 5), rtol=1e-6)
    assert get_labels(reference) == ["T", "B", None] * 100
    assert [reference.samples[code] for code in reference.sample] == list(names)
    if table_format not in ("AnnData", "pandas"):
        np.testing.assert_allclose(read_stored_values(source)[MARKERS], frame[MARKERS], rtol=1e-6)


@pytest.mark.parametrize("table_format", ["csv", "parquet", "h5ad", "pandas"])
def test_a_table_with_no_rows_is_an_empty_sample(tmp_path, table_format):
    (sample,) = open_cohort([convert_to_format(make_frame(0, sample="s"), table_format, tmp_path)], tmp_path)
    assert (sample.name, take_all_events(sample).shape) == ("cells", (0, 3))


def test_parquet_of_one_sample_is_read_in_place_and_each_group_once(
    tmp_path, small_chunks, backend, monkeypatch
):
    frame = make_frame(500, sample="s", batch=3).astype({"CD2": "int32", "CD3": float})
    (sample,) = open_cohort([convert_to_format(frame, "parquet", tmp_path)], tmp_path)
    assert (sample.name, sample.batch, sample.source.table_rows()) == ("s", "3", None)
    assert not (tmp_path / "staging").exists()
    groups, decode = [], backend.read_parquet
    monkeypatch.setattr(backend, "read_parquet", lambda *given: (groups.extend(given[1]), decode(*given))[1])
    blocks = [sample.source.read(start, start + 33, sample.columns, backend) for start in range(0, 500, 33)]
    expected = frame[MARKERS].to_numpy(np.float32)
    np.testing.assert_array_equal(np.concatenate([get_block_values(b, backend) for b in blocks]), expected)
    assert groups == list(range(8))
    rows = np.array([0, 69, 70, 300, 499])
    np.testing.assert_array_equal(sample.source.take(rows, [2, 0]), expected[rows][:, [2, 0]])


@pytest.mark.parametrize("table_format", ["parquet", "h5ad", "xlsx", "csv.gz"])
def test_truncated_file_error_names_it(tmp_path, table_format):
    path = convert_to_format(make_frame(300), table_format, tmp_path)
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(InputError, match=rf"cells\.{table_format}: "):
        open_cohort([path], tmp_path)


def test_anndata_keeps_channel_and_marker_names(tmp_path):
    data = as_anndata(make_frame(150))
    data.var_names = ["Nd144Di", "Nd145Di", "Ir191Di"]
    data.var["channel"], data.var["marker"] = data.var_names, ["144Nd_CD19", "CD4", None]
    (sample,) = open_cohort([data], tmp_path, ["CD4", "CD19"])
    assert (sample.columns, sample.source.channels[2].role) == ((1, 0), "dna")


def test_in_memory_table_rows_outlive_the_staging_directory(tmp_path):
    samples = open_cohort([make_frame(300, sample=["a", "b"] * 150)], tmp_path)
    shutil.rmtree(tmp_path / "staging")
    assert samples[1].source.table_rows().tolist() == list(range(1, 300, 2))


def test_in_memory_fingerprint_depends_on_content(tmp_path):
    frame = make_frame(150)
    fingerprints = [
        open_cohort([data], tmp_path)[0].source.fingerprint() for data in (frame, frame.copy(), frame + 1)
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_cudf_frame_stays_on_the_device(tmp_path, backend):
    if backend.name != "cuda":
        pytest.skip("needs a CUDA GPU")
    frame = make_frame(300, sample=["a", "b"] * 150)
    samples = open_cohort([pytest.importorskip("cudf").from_pandas(frame)], tmp_path)
    assert isinstance(samples[1].source.read(0, 9, [0], backend).data, backend.xp.ndarray)
    np.testing.assert_array_equal(take_all_events(samples[1]), frame[MARKERS][1::2])


def test_the_device_path_splits_samples_without_staging(tmp_path):
    class Column(pd.Series):
        _constructor = property(lambda self: Column)

        def to_arrow(self):
            return pytest.importorskip("pyarrow").array(self.tolist())

    class Frame(pd.DataFrame):
        """Has cuDF's two calls, on the host."""

        _constructor, _constructor_sliced = property(lambda self: Frame), Column

        def to_cupy(self, dtype, na_value):
            return self.to_numpy(dtype, na_value=na_value)

    frame = Frame(make_frame(300, sample=["a", "b"] * 150))
    first, second = open_cohort([frame], tmp_path)
    np.testing.assert_array_equal(take_all_events(second), frame[MARKERS][1::2])
    assert second.source.table_rows().tolist() == list(range(1, 300, 2))
    assert first.source.fingerprint() != second.source.fingerprint()
    assert not (tmp_path / "staging").exists()


def test_memory_does_not_grow_with_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(staging, "_BUFFER_BYTES", 1 << 17)
    rows = make_frame(1000, sample=["a", "b"] * 500).to_csv(index=False, header=False)
    peaks = []
    for repeats in (60, 600):
        path = save_table(
            tmp_path, gzip.compress(("CD1,CD2,CD3,sample\n" + rows * repeats).encode(), 0), "cells.csv.gz"
        )
        tracemalloc.start()
        samples = open_cohort([path], tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert samples[0].source.events == 500 * repeats
    assert peaks[1] < 1.2 * peaks[0]


def test_fcs_parquet_and_csv_are_opened_without_pandas(tmp_path):
    write_fcs(tmp_path / "a.fcs", make_counts(200))
    for table_format in ("parquet", "csv"):
        convert_to_format(
            make_frame(200, sample=[f"{table_format}1", f"{table_format}2"] * 100), table_format, tmp_path
        )
    make_frame(200).to_parquet(tmp_path / "one.parquet")
    code = (
        "import sys, pathlib; from tests.io.builders import open_cohort, take_all_events;"
        f"directory = pathlib.Path({str(tmp_path)!r});"
        "samples = open_cohort([directory], directory);"
        "print(sum(len(take_all_events(s)) for s in samples), 'pandas' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "800 False\n"
    )


def test_fuzzed_text_reads_or_is_refused(tmp_path):
    random, refused = np.random.default_rng(0), 0
    seeds = [content if isinstance(content, bytes) else content.encode() for content in VARIANTS.values()]
    for number in range(400):
        data = bytearray(seeds[number % len(seeds)])
        for _ in range(2):
            at = random.integers(len(data))
            data[at : at + random.integers(3)] = random.choice(
                list(b',;"\n\r\t .#e-\x00\x81\xe9'), 1
            ).tolist()
        try:
            read_reference([save_table(tmp_path, bytes(data))], Settings())
        except InputError as error:
            assert "cells.csv" in str(error)
            refused += 1
    assert 40 < refused < 360
