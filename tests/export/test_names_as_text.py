import csv
import errno
import unicodedata
from pathlib import PureWindowsPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.core.errors import OutputError
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.safe_text import escape_formula, make_file_stems, read_csv, unescape_formula, write_csv

ORDINARY = ["CD11b- Monocyte", "PBMC8_30min_patient1_BCR-XL", "Naive CD4+ T", "007", "NA", "Zoë's 1.5"]
NUMBERS = ["-1.5", "+2", "-.5", "-1e-3", "-1,5", "-20%"]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "'=1", "-1+A1", "-1\n", "'-1.5", "-e1"]
SPECIAL_NAMES = st.text("aA1=+-@'\"\t\r\n ,;./\\:eé\u0301É", min_size=1, max_size=5)


def test_ordinary_names_are_unchanged_and_formulas_are_text(tmp_path):
    names = ORDINARY + NUMBERS + FORMULAS
    write_csv(tmp_path / "t.csv", {"name": names, "=x": -np.arange(1.0, len(names) + 1)})
    with open(tmp_path / "t.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["name", "'=x"]
    assert [row[0] for row in rows] == ORDINARY + NUMBERS + [f"'{name}" for name in FORMULAS]
    assert rows[0][1] == "-1.0"
    assert make_file_stems(ORDINARY) == ORDINARY


@given(st.lists(SPECIAL_NAMES, min_size=1, max_size=6))
def test_tables_read_back(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "read_back.csv"
    write_csv(path, {"name": [*names, None], "-x": [*range(len(names)), np.nan]})
    table = read_csv(path, text=["name"])
    assert table["name"][:-1].tolist() == names == [unescape_formula(escape_formula(name)) for name in names]
    assert table["-x"][:-1].tolist() == list(range(len(names)))
    assert table.iloc[-1].isna().all()


@given(
    st.lists(SPECIAL_NAMES | st.sampled_from(["", "CON", "nul.txt", "..", "é" * 300, "com1"]), max_size=12)
)
def test_stems_are_distinct_and_valid_on_windows(names):
    stems = make_file_stems(names)
    assert len({unicodedata.normalize("NFC", stem).lower() for stem in stems}) == len(names)
    for stem in stems:
        path = PureWindowsPath(f"{stem}.parquet")
        assert (path.name, path.is_reserved()) == (f"{stem}.parquet", False)
        assert stem.isprintable() and stem[0] != "." and not set(stem) & set('<>:"|?*')
        assert len(path.name.encode()) <= 255


def test_a_changed_name_never_takes_an_ordinary_one():
    changed, ordinary = make_file_stems(["a/b", "a_b"])
    assert ordinary == "a_b"
    assert changed == make_file_stems(["a_b", "x", "a/b"])[2] != ordinary


def test_a_full_disk_keeps_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(OutputError, match=r"kept\.txt.*no space.*Free"), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise OSError(errno.ENOSPC, "full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.txt", "old")]
