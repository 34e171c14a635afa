"""Labels that mean ungated, and labels that are not gates."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.label_check import compute_gate_separation
from dgcytof.io.gates.reference import read_reference
from dgcytof.simulate import POPULATIONS, simulate_cells
from tests.io.builders import make_counts, write_fcs

NOT_A_REFERENCE = "is not a gated reference"


def make_table(values, label):
    return pd.DataFrame(values).add_prefix("CD").assign(label=label)


@pytest.mark.parametrize(
    "label", [[0, -1, 1, 2], [0.0, -1.0, 1.0, 2.0], ["0", "-1", "1", "2"], ["0.0", "-1.0", "1.0", "2.0"]]
)
def test_labels_0_and_minus_1_are_ungated(label, caplog):
    reference = read_reference([make_table(make_counts(4), label)], Settings())
    assert (reference.populations, reference.label.tolist()) == (("1", "2"), [-1, -1, 0, 1])
    assert "label 0 or -1 is read as ungated in 2 cells" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "expected_populations"),
    [({}, ("1", "2")), ({"P4POPULATION1": "0", "P4POPULATION2": "T"}, ("0", "T"))],
)
def test_fcs_codes_keep_their_exported_names(tmp_path, keywords, expected_populations):
    values = np.c_[make_counts(4), [0, -1, 1, 2]]
    path = write_fcs(tmp_path / "a.fcs", values, ["CD1", "CD2", "CD3", "population"], keywords=keywords)
    reference = read_reference([path], Settings(), label_column="population")
    assert (reference.populations, reference.label.tolist()) == (expected_populations, [-1, -1, 0, 1])


def test_whole_samples_are_rejected_under_any_name(tmp_path):
    for seed, name in enumerate(["B cells", "T cells", "NK"]):
        write_fcs(tmp_path / f"d1_{name}.fcs", simulate_cells(600, seed=seed, variation=1)[0])
    with pytest.raises(
        InputError, match=f"{NOT_A_REFERENCE}. The labels B cells, NK, T cells look like whole"
    ):
        read_reference([tmp_path], Settings())


@pytest.mark.parametrize("gate", ["one marker", "diagonal", "one type against the rest"])
def test_two_heterogeneous_gates_are_accepted(gate):
    values, truth = simulate_cells(3000, variation=1)
    scaled = np.arcsinh(values / 5)
    inside = {
        "one marker": scaled[:, 20] > np.median(scaled[:, 20]),
        "diagonal": scaled[:, 20] > scaled[:, 21],
        "one type against the rest": truth == POPULATIONS.index("B"),
    }[gate]
    reference = read_reference([make_table(values, np.where(inside, "in", "out"))], Settings())
    assert reference.populations == ("in", "out")


def test_gate_separation_matches_scipy_with_ties():
    random = np.random.default_rng(0)
    first, second = (np.c_[random.poisson(mean, size), np.zeros(size)] for mean, size in [(2, 80), (4, 130)])
    expected = ks_2samp(first[:, 0], second[:, 0]).statistic
    assert compute_gate_separation(first, second, np.eye(2)) == pytest.approx(expected)


def test_real_cohort_is_rejected(shared_data, tmp_path):
    directory = shared_data / "cohort" / "bcrxl"
    for number, path in enumerate(sorted(directory.glob("*.fcs"))[:3], 1):
        shutil.copy(path, tmp_path / f"P{number}.fcs")
    for source in (directory, tmp_path):
        with pytest.raises(InputError, match=NOT_A_REFERENCE):
            read_reference([source], Settings())


@pytest.mark.parametrize(
    ("study", "column"), [("poised", "condition"), ("covid", "batch"), ("flowcyt", "sample")]
)
def test_real_table_trains_on_its_gates_only(shared_data, study, column):
    table = pd.read_parquet(shared_data / "donors" / f"{study}.parquet").iloc[::5]
    assert set(read_reference([table], Settings()).populations) == set(table["label"].dropna())
    with pytest.raises(InputError, match=NOT_A_REFERENCE):
        read_reference([table], Settings(), label_column=column)


def test_closely_related_real_gates_are_accepted(shared_data):
    table = pd.read_parquet(shared_data / "donors" / "poised.parquet")
    subsets = ("Classical_mono", "intermediate_mono")
    assert read_reference([table[table["label"].isin(subsets)]], Settings()).populations == subsets
