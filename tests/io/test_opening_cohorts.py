"""The up-front check of a cohort, samples' names, and the scale of each input."""

import logging

import numpy as np
import pandas as pd
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError, SettingsError
from dgcytof.io.cohort import open_samples
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.tables import parquet
from tests.io.builders import (
    build_fcs_bytes,
    make_counts,
    make_model_from_reference,
    open_cohort,
    take_all_events,
    write_fcs,
)

MARKERS = ["CD1", "CD2", "CD3"]
RAW = make_counts(600)
ARCSINH = np.arcsinh(RAW / 5)


def make_table(values):
    return pd.DataFrame(values, columns=MARKERS)


def test_every_problem_is_listed_at_once(tmp_path):
    directory = tmp_path / "cohort"
    write_fcs(directory / "good.fcs", RAW)
    write_fcs(directory / "lacks.fcs", RAW, ["CD1", "CD2", "CD33"])
    write_fcs(directory / "lacks_too.fcs", RAW, ["CD1", "CD2", "CD33"])
    (directory / "cut.fcs").write_bytes(build_fcs_bytes(RAW)[:-100])
    (directory / "not.parquet").write_bytes(b"x")
    make_table(RAW).to_csv(directory / "table.csv")
    with pytest.raises(InputError) as error:
        open_cohort([directory, tmp_path / "absent.fcs"], tmp_path, sheet=tmp_path / "no_sheet.csv")
    lines = str(error.value).splitlines()
    assert lines[0] == "5 problems with the input:"
    for words in (
        "cut.fcs: 1800 values expected",
        "lacks.fcs, lacks_too.fcs",
        "not.parquet",
        "absent.fcs",
        "no_sheet",
    ):
        assert sum(words in line for line in lines) == 1
    assert "good.fcs" not in str(error.value)
    assert not (tmp_path / "staging").exists()


def test_same_markers_in_different_channel_lists(tmp_path, caplog):
    write_fcs(tmp_path / "a.fcs", RAW[:, :2], ["CD3", "CD19"])
    write_fcs(tmp_path / "b.fcs", RAW[:, ::-1], ["Ba138Di", "144Nd_CD19", "CD3"])
    with caplog.at_level(logging.INFO):
        for sample in open_cohort([tmp_path], tmp_path, ["CD3", "CD19"]):
            np.testing.assert_array_equal(take_all_events(sample), RAW[:, :2])
    assert "b.fcs: has channels that other files lack: Ba138Di" in caplog.text


def test_directory_skips_files_without_cells(tmp_path):
    write_fcs(tmp_path / "a.FCS", RAW)
    write_fcs(tmp_path / "run.001", RAW)
    (tmp_path / "._a.FCS").write_bytes(b"\0\5")
    (tmp_path / "notes.txt").write_text("stained on Monday")
    (tmp_path / "panel.csv").write_text("fcs_colname,antigen\nNd144Di,CD19\n")
    (tmp_path / "beads.csv").write_text("minute,median\n1,2.5\n2,3.5\n")
    (tmp_path / "results").mkdir()
    assert [sample.name for sample in open_cohort([tmp_path, tmp_path / "a.FCS"], tmp_path)] == ["a", "run"]
    with pytest.raises(InputError, match="results: holds no FCS"):
        open_cohort([tmp_path / "results"], tmp_path)


def test_without_a_model_the_markers_are_those_of_all_inputs_or_of_the_panel(tmp_path):
    write_fcs(tmp_path / "a.fcs", np.c_[RAW, RAW[:, 0], range(600)], [*MARKERS, "CD7", "Time"])
    inputs = [tmp_path / "a.fcs", make_table(ARCSINH).iloc[:, ::-1]]
    raw, transformed = open_samples(inputs, None, Settings(), tmp_path / "staging")
    assert (raw.scale, transformed.scale) == ("counts", "arcsinh")
    np.testing.assert_array_equal(take_all_events(raw), RAW)
    np.testing.assert_array_equal(take_all_events(transformed), ARCSINH)
    panel = pd.DataFrame({"antigen": ["CD3", "CD1", "CD2"], "marker_class": ["type", "type", "state"]})
    for sample in open_samples(inputs, None, Settings(), tmp_path / "staging", panel):
        assert [sample.source.channels[column].marker for column in sample.columns] == ["CD3", "CD1"]


@pytest.mark.parametrize("expected_scale", ["counts", "arcsinh"])
def test_opening_parquet_decodes_only_its_first_rows(tmp_path, monkeypatch, expected_scale):
    values, row_counts, convert = make_counts(50_000), [], parquet.convert_arrow_chunk
    make_table(values if expected_scale == "counts" else np.arcsinh(values / 5)).to_parquet(
        tmp_path / "a.parquet"
    )
    monkeypatch.setattr(
        parquet, "convert_arrow_chunk", lambda *args: (row_counts.append(args[2]), convert(*args))[1]
    )
    assert open_cohort([tmp_path / "a.parquet"], tmp_path)[0].scale == expected_scale
    assert 0 < sum(row_counts) < 6000


def test_parquet_counts_that_start_with_debris(tmp_path):
    debris = np.random.default_rng(0).exponential(1, (5000, 3))
    make_table(np.r_[debris, make_counts(20_000)]).to_parquet(tmp_path / "a.parquet")
    assert open_cohort([tmp_path / "a.parquet"], tmp_path)[0].scale == "counts"


def test_names_are_unique(tmp_path):
    paths = [write_fcs(tmp_path / name, RAW) for name in ("d1/a.fcs", "d2/a.fcs", "b.fcs", "b.lmd", "c.fcs")]
    tables = [make_table(RAW).assign(sample="s"), make_table(RAW).assign(sample="s")]
    names = [sample.name for sample in open_cohort([*paths, *tables], tmp_path)]
    assert names == ["d1_a", "d2_a", "b_fcs", "b_lmd", "c", "cells_6_s", "cells_7_s"]


def test_empty_and_tiny_files_keep_their_ids_and_follow_the_others_scale(tmp_path, caplog):
    for name, values in {"a": RAW[:0], "b": RAW, "c": np.full((4, 3), 1.5)}.items():
        write_fcs(tmp_path / f"{name}.fcs", values)
    samples = open_cohort([tmp_path], tmp_path)
    assert [(s.name, s.source.events, s.scale) for s in samples] == [
        ("a", 0, "counts"),
        ("b", 600, "counts"),
        ("c", 4, "counts"),
    ]
    assert "a (0 events), c (4 events)" in caplog.text


def test_each_input_has_its_own_scale_and_says_so(tmp_path, caplog):
    write_fcs(tmp_path / "raw.fcs", RAW)
    write_fcs(tmp_path / "transformed.fcs", ARCSINH)
    make_table(ARCSINH).to_csv(tmp_path / "table.csv")
    with caplog.at_level(logging.INFO):
        assert [sample.scale for sample in open_cohort([tmp_path], tmp_path)] == [
            "counts",
            "arcsinh",
            "arcsinh",
        ]
    assert caplog.text.count("on the arcsinh scale already") == 1


def test_a_reference_is_transformed_exactly_once():
    label = ["T", "B"] * 300
    reference = read_reference(
        [make_table(RAW).assign(label=label), make_table(ARCSINH).assign(label=label)], Settings()
    )
    np.testing.assert_allclose(reference.values, np.tile(ARCSINH, (2, 1)), rtol=1e-6)
    reference = read_reference([make_table(RAW).assign(label=label)], Settings(cofactor=150))
    np.testing.assert_allclose(reference.values, np.arcsinh(RAW / 150), rtol=1e-6)


AMBIGUOUS = {
    "z-scored arcsinh": (ARCSINH - ARCSINH.mean(axis=0)) / ARCSINH.std(axis=0),
    "z-scored counts": (RAW - RAW.mean(axis=0)) / RAW.std(axis=0),
    "scaled to a range": ARCSINH / ARCSINH.max(axis=0),
    "small whole numbers": np.round(ARCSINH),
    "in between": ARCSINH * 4,
    "one marker raw": np.column_stack([ARCSINH[:, :2], RAW[:, 2]]),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_ambiguous_values_stop_and_name_the_setting(tmp_path, kind):
    data = make_table(AMBIGUOUS[kind]).assign(label=["T", "B"] * 300)
    with pytest.raises(InputError, match="scale="):
        open_cohort([data], tmp_path)
    with pytest.raises(InputError, match="scale="):
        read_reference([data], Settings())
    assert open_cohort([data], tmp_path, scale="counts")[0].scale == "counts"


def test_scale_ignores_non_finite_values(tmp_path):
    values = ARCSINH.copy()
    values[::2, 0], values[1::4] = np.nan, np.inf
    assert open_cohort([make_table(values)], tmp_path)[0].scale == "arcsinh"


def test_counts_that_start_with_debris_or_are_bright_in_one_marker(tmp_path):
    dim = np.random.default_rng(0).exponential(1, RAW.shape)
    flat = np.random.default_rng(0).uniform(0, 6, RAW.shape)
    for values in (np.r_[dim, RAW], np.c_[dim[:, :2], RAW[:, 2]], np.c_[flat[:, :2], RAW[:, 2]]):
        assert open_cohort([make_table(values)], tmp_path)[0].scale == "counts"


def test_stated_scale_or_cofactor_that_contradicts_the_values_raises(tmp_path):
    with pytest.raises(InputError, match="with scale=arcsinh a typical cell reaches"):
        open_cohort([make_table(RAW)], tmp_path, scale="arcsinh")
    with pytest.raises(SettingsError, match="trained with 5"):
        open_cohort([make_table(RAW)], tmp_path, cofactor=150)
    with pytest.raises(InputError, match="has no values for CD2"):
        open_cohort([make_table(RAW).assign(CD2=np.nan)], tmp_path)


def test_real_data_get_their_known_scales(shared_data, tmp_path):
    directory, settings = shared_data / "labelled", Settings()
    for name, scale in {"levine13": "arcsinh", "levine32": "arcsinh", "multicenter": "counts"}.items():
        samples = open_cohort(
            [directory / f"{name}.parquet"], tmp_path, ["CD3", "CD4", "CD8", "CD20", "CD45"]
        )
        assert {sample.scale for sample in samples} == {scale}

    reference = read_reference([directory / "levine13.parquet"], settings)
    model = make_model_from_reference(reference)
    gates = shared_data / "gates"
    with pytest.raises(InputError, match=r"CD3 is on 5 channels.*fcs_colname"):
        open_samples([gates / "bendall_basal"], model, settings, tmp_path)
    samples = open_samples(
        [gates / "bendall_basal"], model, settings, tmp_path, gates / "bendall_basal_panel.csv"
    )
    assert {sample.scale for sample in samples} == {"counts"}
    # The two are the same marrow, so they meet on the model's scale.
    values = np.arcsinh(np.concatenate(list(map(take_all_events, samples))) / 5)
    np.testing.assert_allclose(*(np.quantile(v, 0.99, axis=0) for v in (values, reference.values)), atol=0.5)
