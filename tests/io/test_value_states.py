"""Values that are compensated already, binned, or raw but as low as transformed ones."""

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.cohort import open_samples
from dgcytof.io.fcs.linearization import create_spillover
from dgcytof.io.fcs.source import open_fcs
from dgcytof.io.gates.reference import read_reference
from tests.io.builders import make_counts, make_model_from_reference, open_cohort, take_all_events, write_fcs

MARKERS, DETECTORS = ["CD1", "CD2", "CD3"], ["FITC-A", "PE-A", "APC-A"]
MATRIX = np.array([[1, 0.3, 0.02], [0.05, 1, 0.2], [0, 0.1, 1]])
MATRIX_TEXT = ",".join(["3", *DETECTORS, *map(str, MATRIX.ravel())])
TRUE = make_counts(600)
LABEL = np.repeat(np.arange(4), 150)
IS_POSITIVE = np.eye(6)[LABEL] + np.eye(6)[4 + LABEL % 2]


def make_anndata(values, matrix):
    var = pd.DataFrame({"channel": DETECTORS, "marker": MARKERS}, index=pd.Index(MARKERS, dtype=object))
    return anndata.AnnData(values.astype("f4"), var=var, uns={"meta": {"spill": matrix}})


def make_table(values):
    return pd.DataFrame(values, columns=[f"CD{number}" for number in range(1, 7)])


def test_each_file_is_compensated_exactly_once(tmp_path):
    debris = np.random.default_rng(0).normal(0, 1, (200, 3))
    expected = np.r_[debris, TRUE]
    for name, values in {"raw": expected @ MATRIX, "compensated": expected}.items():
        write_fcs(tmp_path / f"{name}.fcs", values, DETECTORS, MARKERS, keywords={"$SPILLOVER": MATRIX_TEXT})
    for sample in open_cohort([tmp_path], tmp_path):
        np.testing.assert_allclose(take_all_events(sample), expected, atol=1e-3)


def test_compensated_gate_files_that_keep_their_matrix(tmp_path):
    random = np.random.default_rng(0)
    for index, name in enumerate(["T", "B", "NK"]):
        values = random.normal(np.eye(3)[index] * 100, 1 + np.eye(3)[index] * 14, (200, 3))
        write_fcs(tmp_path / f"{name}.fcs", values, DETECTORS, MARKERS, keywords={"$SPILLOVER": MATRIX_TEXT})
    actual, expected = (read_reference([tmp_path], Settings(compensate=state)) for state in (True, False))
    np.testing.assert_array_equal(actual.values, expected.values)


@given(st.integers(0, 10**6), st.floats(0.05, 0.5), st.floats(0.8, 1.3))
def test_the_state_is_found_with_noise_and_an_inexact_matrix(seed, strength, error):
    random = np.random.default_rng(seed)
    spill = strength * random.random((8, 8)) * np.eye(8, k=1) + strength / 2 * np.eye(8, k=-1)
    true = random.lognormal(9, 0.7, (2000, 8)) * (random.random((2000, 8)) < 0.3)
    raw = true @ (np.eye(8) + spill) + random.normal(50, 60, true.shape)
    spillover = create_spillover(np.eye(8) + error * spill, range(8))
    assert (spillover.is_applied(raw), spillover.is_applied(raw @ spillover.inverse)) == (False, True)


def test_the_state_of_real_values(shared_data):
    table = pd.read_parquet(shared_data / "donors" / "covid.parquet").iloc[:2048].select_dtypes("float32")
    for strength in (0.05, 0.2, 0.5):
        matrix = np.eye(24) + strength * np.eye(24, k=1) + strength / 4 * np.eye(24, k=-1)
        is_applied = create_spillover(matrix, range(24)).is_applied
        assert (is_applied(table.to_numpy()), is_applied(table.to_numpy() @ matrix)) == (True, False)
    for name in ("B01 KC-A-W---91-US.fcs", "fake_large_fcs.fcs"):
        source = open_fcs(shared_data / "fcs" / name)
        values = source.as_stored().take(np.arange(source.events), range(len(source.channels)))
        assert not source.spillover.is_applied(values), name


@pytest.mark.parametrize("is_compensated", [False, True])
@pytest.mark.parametrize(
    "matrix",
    [pd.DataFrame(MATRIX, MARKERS, MARKERS), pd.DataFrame(MATRIX, columns=DETECTORS), MATRIX, MATRIX_TEXT],
    ids=["markers", "channels", "array", "text"],
)
def test_anndata_is_compensated_exactly_once(tmp_path, matrix, is_compensated):
    stored = TRUE if is_compensated else TRUE @ MATRIX
    data = make_anndata(stored, matrix)
    np.testing.assert_allclose(take_all_events(open_cohort([data], tmp_path)[0]), TRUE, atol=1e-3)
    np.testing.assert_array_equal(data.X, stored.astype("f4"))
    np.testing.assert_array_equal(take_all_events(open_cohort([data], tmp_path, compensate=False)[0]), data.X)


def test_anndata_that_can_no_longer_be_compensated(tmp_path, caplog):
    with pytest.raises(InputError, match=r"lacks APC-A, which its spillover matrix needs.*compensate=false"):
        open_cohort([make_anndata(TRUE @ MATRIX, MATRIX_TEXT)[:, :2]], tmp_path, MARKERS[:2])
    open_cohort([make_anndata(np.arcsinh(TRUE / 5), MATRIX)], tmp_path)
    assert "spillover" not in caplog.text
    open_cohort([make_anndata(np.arcsinh(TRUE @ MATRIX / 5), MATRIX)], tmp_path)
    assert "transformed before its spillover matrix was applied" in caplog.text


def test_an_fcs_file_of_bins_is_read_as_its_table_is(tmp_path):
    bins = np.random.default_rng(0).normal(250 + 500 * IS_POSITIVE, 40).round()
    model = make_model_from_reference(read_reference([make_table(bins).assign(label=LABEL + 1)], Settings()))
    keywords = {f"$P{number}R": 1024 for number in range(1, 7)}
    path = write_fcs(tmp_path / "a.fcs", bins, dtype="<u2", keywords=keywords)
    (sample,) = open_samples([path], model, Settings(), tmp_path)
    assert sample.scale == "arcsinh"
    np.testing.assert_allclose(take_all_events(sample), bins / 150, rtol=1e-6)


def test_low_counts_need_their_scale_in_training_alone(tmp_path):
    random = np.random.default_rng(0)
    counts = np.where(IS_POSITIVE, random.lognormal(2.1, 0.15, (600, 6)), random.exponential(0.1, (600, 6)))
    table = make_table(counts.clip(max=13.5))
    with pytest.raises(InputError, match=r"mean counts per pixel.*scale=counts"):
        read_reference([table.assign(label=LABEL + 1)], Settings())
    model = make_model_from_reference(
        read_reference([table.assign(label=LABEL + 1)], Settings(scale="counts"))
    )
    inputs = [0.7 * table, table, 1.8 * table, 2.5 * table, np.arcsinh(table / 5)]
    scales = [sample.scale for sample in open_samples(inputs, model, Settings(), tmp_path)]
    assert scales == ["counts"] * 4 + ["arcsinh"]
