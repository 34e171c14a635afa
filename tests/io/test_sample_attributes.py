"""Groups and batches of a reference's samples."""

import pandas as pd
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.reference import read_reference
from tests.io.builders import make_counts, write_fcs


def make_table(**columns):
    table = pd.DataFrame(make_counts(6), columns=["CD1", "CD2", "CD3"])
    return table.assign(label=["B", "T"] * 3, sample=["a", "a", "b", "b", "c", "c"], **columns)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_numeric_group_column_gives_groups_and_is_no_marker(tmp_path, suffix):
    table = make_table(litter=[70, 70, 8, 8, 70, 70], batch=["x", "x", None, None, "x", "y"])
    path = tmp_path / f"cells.{suffix}"
    getattr(table, f"to_{suffix}")(path, index=False)
    reference = read_reference([path], Settings(), group_column="litter")
    assert (reference.groups, reference.batches) == (("70", "8", "70"), ("x", None, None))
    assert [channel.marker for channel in reference.markers] == ["CD1", "CD2", "CD3"]


@pytest.mark.parametrize(
    ("columns", "expected_groups"),
    [
        ({}, None),
        ({"Donor": ["p", "p", "p", "p", None, None]}, ("p", "p", "c")),
        ({"donor": ["p", "q"] * 3}, None),
    ],
)
def test_donor_column_is_the_default_group_column(columns, expected_groups):
    reference = read_reference([make_table(**columns)], Settings())
    assert (reference.groups, reference.batches) == (expected_groups, None)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "has no column litter"),
        ({"litter": ["p", "q"] * 3}, r"sample a has 2 values in column litter \(p, q\)"),
        ({"litter": ["p"] * 4 + [None] * 2}, "sample c has 0 values in column litter"),
    ],
)
def test_invalid_group_column_raises(columns, message):
    with pytest.raises(InputError, match=message):
        read_reference([make_table(**columns)], Settings(), group_column="litter")


def test_gate_sheet_gives_groups_and_batches(tmp_path):
    for seed, name in enumerate(["d1_B", "d1_T", "d2_B", "d2_T"]):
        write_fcs(tmp_path / "gates" / f"{name}.fcs", make_counts(5, seed=seed))
    with pytest.raises(InputError, match="a sheet with the columns file_name and litter"):
        read_reference([tmp_path / "gates"], Settings(), group_column="litter")
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("file_name,litter,batch\nd1_B,p,1\nd1_T,p,1\nd2_B,q,2\nd2_T,q,2\n")
    reference = read_reference([tmp_path / "gates", sheet], Settings(), group_column="litter")
    assert (reference.samples, reference.groups, reference.batches) == (("d1", "d2"), ("p", "q"), ("1", "2"))
