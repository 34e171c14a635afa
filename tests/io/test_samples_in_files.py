"""Files that hold several samples: FCS data sets, concatenated FCS files, and tables with a file column."""

import anndata
import flowio
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dgcytof
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.cohort import open_samples
from dgcytof.io.gates.reference import read_reference
from dgcytof.simulate import marker_channels, simulate_cells
from tests.io.builders import (
    build_fcs_bytes,
    get_block_values,
    make_counts,
    open_cohort,
    take_all_events,
    write_fcs,
)

MARKERS = ["CD1", "CD2", "CD3"]
PARTS = [make_counts(size, seed=size) for size in (150, 230, 120)]
EVENTS = np.concatenate(PARTS)
PART_INDEX = np.repeat([0, 1, 2], list(map(len, PARTS)))
RESTARTING_TIME = np.concatenate([np.arange(len(part)) for part in PARTS])


def write_data_sets(path, parts, names=None, wells=("A01", "A02", "B01"), is_absolute=False):
    content, size = b"", 1 << 18
    for index, (part, well) in enumerate(zip(parts, wells, strict=False)):
        next_offset = (index + 1 < len(parts)) * size * (index + 1 if is_absolute else 1)
        keywords = {"$NEXTDATA": next_offset, "$WELLID": well}
        content += build_fcs_bytes(part, names, keywords=keywords).ljust(size)
    path.write_bytes(content)
    return path


def write_concatenated(path, name, ids, time=RESTARTING_TIME, order=slice(None)):
    return write_fcs(path, np.c_[EVENTS, time, ids][order], [*MARKERS, "Time", name])


def check_samples(samples, expected_names, expected_parts=PARTS):
    assert [sample.name for sample in samples] == expected_names
    for sample, part in zip(samples, expected_parts, strict=True):
        np.testing.assert_array_equal(take_all_events(sample), part)
    assert len({sample.source.fingerprint() for sample in samples}) == len(samples)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_each_data_set_is_a_sample(tmp_path, is_absolute):
    path = write_data_sets(tmp_path / "plate.fcs", PARTS, is_absolute=is_absolute)
    if not is_absolute:
        oracle = [np.reshape(data_set.events, (-1, 3)) for data_set in flowio.read_multiple_data_sets(path)]
        np.testing.assert_array_equal(np.concatenate(oracle), EVENTS)
    check_samples(open_cohort([path], tmp_path), ["plate_A01", "plate_A02", "plate_B01"])


def test_data_sets_without_distinct_wells_are_numbered_and_match_a_sheet(tmp_path):
    path = write_data_sets(tmp_path / "plate.fcs", PARTS, wells=["A01"] * 3)
    check_samples(open_cohort([path], tmp_path), ["plate_1", "plate_2", "plate_3"])
    sheet = pd.DataFrame({"file_name": "plate.fcs", "sample_id": ["3", "plate_1", "2"], "day": list("cab")})
    assert [sample.details["day"] for sample in open_cohort([path], tmp_path, sheet=sheet)] == list("abc")


def test_a_reference_with_several_data_sets_is_refused(tmp_path):
    write_data_sets(tmp_path / "T.fcs", PARTS)
    write_fcs(tmp_path / "B.fcs", PARTS[0])
    with pytest.raises(InputError, match=r"T\.fcs: holds 3 data sets \(A01, A02, B01\)"):
        read_reference([tmp_path], Settings())


def test_a_link_to_no_data_set_is_reported(tmp_path, caplog):
    path = write_fcs(tmp_path / "a.fcs", PARTS[0], keywords={"$NEXTDATA": 10**6})
    check_samples(open_cohort([path], tmp_path), ["a"], PARTS[:1])
    assert "points to no further data set" in caplog.text


def test_the_two_encodings_of_an_lmd_file_are_one_sample(shared_data, tmp_path, caplog):
    (sample,) = open_cohort([shared_data / "fcs" / "coulter.lmd"], tmp_path, ["FL1 Log", "FL2 Log"])
    assert (sample.name, sample.source.events) == ("coulter", 18_110)
    assert "data set" not in caplog.text


@pytest.mark.parametrize("name", ["FileNum", "File Number", "SampleID", "InFile", "OmiqFileIndex", "Qx7"])
def test_a_concatenated_file_is_split_by_its_channel(tmp_path, name):
    path = write_concatenated(tmp_path / "all.fcs", name, np.array([4, 2, 9])[PART_INDEX])
    check_samples(open_cohort([path], tmp_path), ["all_4", "all_2", "all_9"])


@given(st.integers(0, 10**6), st.booleans())
def test_ids_with_display_noise(tmp_path_factory, seed, is_rounded):
    directory = tmp_path_factory.getbasetemp()
    ids = np.random.default_rng(seed).normal(30_000 * (PART_INDEX + 1), 1500)
    path = write_concatenated(directory / "all.fcs", "SampleID", ids.round() if is_rounded else ids)
    check_samples(open_cohort([path], directory), ["all_1", "all_2", "all_3"])


def test_shuffled_samples(tmp_path, backend):
    order = np.random.default_rng(0).permutation(len(EVENTS))
    path = write_concatenated(tmp_path / "all.fcs", "FileNum", PART_INDEX, order=order)
    samples, expected = (
        open_cohort([path], tmp_path),
        [EVENTS[order][PART_INDEX[order] == i] for i in range(3)],
    )
    check_samples(samples, ["all_0", "all_1", "all_2"], expected)
    block = samples[1].source.read(5, 60, samples[1].columns, backend)
    np.testing.assert_array_equal(get_block_values(block, backend), expected[1][5:60])


@pytest.mark.parametrize(
    ("name", "ids", "time"),
    [
        ("FileNum", np.ones(len(EVENTS)), RESTARTING_TIME),
        ("Qx7", PART_INDEX, np.arange(len(EVENTS))),
        ("population", PART_INDEX, RESTARTING_TIME),
        ("SampleID", np.arange(len(EVENTS)), RESTARTING_TIME),
    ],
)
def test_other_channels_do_not_split_a_file(tmp_path, name, ids, time):
    check_samples(
        open_cohort([write_concatenated(tmp_path / "all.fcs", name, ids, time)], tmp_path), ["all"], [EVENTS]
    )


def test_a_sheet_names_a_concatenated_file_whole_or_by_its_parts(tmp_path, caplog):
    path = write_concatenated(tmp_path / "all.fcs", "FileNum", PART_INDEX)
    whole = pd.DataFrame({"file_name": ["all.fcs"], "sample_id": ["donor"]})
    check_samples(open_cohort([path], tmp_path, sheet=whole), ["donor"], [EVENTS])
    assert "3 parts by channel FileNum are one sample" in caplog.text
    parts = pd.DataFrame({"sample_id": ["all_0", "all_1", "all_2"], "batch": list("xxy")})
    assert [sample.batch for sample in open_cohort([path], tmp_path, sheet=parts)] == list("xxy")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "ids", "expected"),
    [("sample_id", list("abc"), list("abc")), ("FileNum", [1, 2, 3], ["all_1", "all_2", "all_3"])],
)
def test_a_table_is_split_by_a_column_of_files(tmp_path, suffix, column, ids, expected):
    table = pd.DataFrame(EVENTS, columns=MARKERS).assign(**{column: np.array(ids)[PART_INDEX]})
    getattr(table, f"to_{suffix}")(tmp_path / f"all.{suffix}", index=False)
    check_samples(open_cohort([tmp_path / f"all.{suffix}"], tmp_path), expected)


def test_concatenated_inputs_can_be_opened_whole(tmp_path):
    table = pd.DataFrame(EVENTS, columns=MARKERS).assign(FileNum=PART_INDEX)
    inputs = [write_concatenated(tmp_path / "all.fcs", "FileNum", PART_INDEX), table]
    samples = open_samples(inputs, None, Settings(), tmp_path / "staging", split_concatenated=False)
    check_samples(samples, ["all", "cells_2"], [EVENTS, EVENTS])


def test_anndata_with_a_file_number_in_x(tmp_path):
    data = anndata.AnnData(np.c_[EVENTS, PART_INDEX], var=pd.DataFrame(index=[*MARKERS, "FileNum"]))
    check_samples(open_cohort([data], tmp_path), ["cells_0", "cells_1", "cells_2"])


@pytest.mark.parametrize("ids", [7, range(len(EVENTS))])
def test_one_id_or_an_id_per_row_leaves_a_table_whole(tmp_path, ids):
    table = pd.DataFrame(EVENTS, columns=MARKERS).assign(sample_id=ids)
    check_samples(open_cohort([table], tmp_path), ["cells"], [EVENTS])


def test_each_part_is_labelled_and_exported_as_its_own_file_is(tmp_path, model):
    names = [channel.marker for channel in marker_channels(32)]
    parts = [simulate_cells(size, seed=size)[0] for size in (700, 900)]
    directory = tmp_path / "cohort"
    for number, part in enumerate(parts, 1):
        write_fcs(directory / f"single_{number}.fcs", part, names)
    write_data_sets(directory / "plate.fcs", parts, names, wells="12")
    merged = np.c_[np.concatenate(parts), np.repeat([1, 2], [700, 900])]
    write_fcs(directory / "merged.fcs", merged, [*names, "FileNum"])
    alternating = np.argsort(np.r_[:700, :900], kind="stable")
    write_fcs(directory / "mixed.fcs", merged[alternating], [*names, "FileNum"])
    overrides = ["discovery.enabled=false", "report.enabled=false", "export=[fcs]", "batch=none"]
    results = dgcytof.annotate(directory, model, out=tmp_path / "out", overrides=overrides)
    for number, part in enumerate(parts, 1):
        expected = results.cells(f"single_{number}")["best_match"].tolist()
        for name in (f"{stem}_{number}" for stem in ("plate", "merged", "mixed")):
            assert results.cells(name)["best_match"].tolist() == expected
            exported = flowio.FlowData(tmp_path / "out" / "fcs" / f"{name}.fcs")
            np.testing.assert_array_equal(exported.as_array(preprocess=False)[:, :32], part)
