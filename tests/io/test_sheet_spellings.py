"""Missing values, variant spellings and summary rows in sheets and tables."""

import pandas as pd
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.metadata.sample_sheet import read_sample_sheet
from tests.io.builders import make_counts, open_cohort, write_fcs

TABLE = pd.DataFrame(make_counts(200), columns=["CD1", "CD2", "CD3"])


def open_with_columns(directory, **columns):
    paths = [write_fcs(directory / f"{name}.fcs", TABLE) for name in "ab"]
    return open_cohort(paths, directory, sheet=pd.DataFrame({"file_name": ["a.fcs", "b.fcs"], **columns}))


@pytest.mark.parametrize("text", ["n/a", "N/A", "NA", "#N/A", "n.a.", "NaN", "None", "null", "-", "?"])
def test_a_placeholder_is_no_batch(tmp_path, text):
    samples = open_with_columns(tmp_path, batch=["day1", text], anchor=["yes", text], stimulus=["LPS", text])
    assert [(s.batch, s.anchor, s.details["stimulus"]) for s in samples] == [
        ("day1", True, "LPS"),
        (None, False, text),
    ]
    assert open_cohort([TABLE.assign(batch=text)], tmp_path)[0].batch is None


@pytest.mark.parametrize("variant", ["day1", "Day 1", "DAY_1", "Day1."])
def test_spellings_of_one_value_stop_for_a_batch_and_warn_otherwise(tmp_path, caplog, variant):
    with pytest.raises(InputError, match=f"column batch .* 'Day1' and '{variant}'"):
        open_with_columns(tmp_path, batch=["Day1", variant])
    with pytest.raises(InputError, match="column batch"):
        open_cohort([TABLE.assign(batch="Day1"), TABLE.assign(batch=variant)], tmp_path)
    open_with_columns(tmp_path, visit=["Day1", variant])
    assert "column visit has values that differ only in letter case" in caplog.text


@pytest.mark.parametrize("batches", [["1-11", "11-1"], ["1.5", "15"], ["CD4+", "CD4-"], ["A-", "A"]])
def test_different_batches_are_not_spellings(tmp_path, batches):
    assert [sample.batch for sample in open_with_columns(tmp_path, batch=batches)] == batches


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_lone_symbol_is_not_taken_for_windows_1252(tmp_path, encoding):
    (tmp_path / "sheet.csv").write_text(
        "file_name,condition,dose\na.fcs,ctrl,\u22121.5\nb.fcs,stim,2\n", encoding
    )
    assert read_sample_sheet(tmp_path / "sheet.csv").rows[0].details["dose"] == "\u22121.5"


def test_summary_rows_of_a_sheet_are_skipped(tmp_path):
    (tmp_path / "sheet.csv").write_text("file_name,cells\ntotal.fcs,10\nb.fcs,30\n\nTotal,40\nMean:,20\n")
    assert [row.file for row in read_sample_sheet(tmp_path / "sheet.csv").rows] == ["total.fcs", "b.fcs"]


@pytest.mark.parametrize(
    ("label_index", "last_rows"),
    [(0, "Total,9e4,9e4,9e4\n"), (3, "TOTAL,9e4,9e4,\r\n\r\n"), (3, '9e4,9e4,9e4,"Sum"\n70,70,70,Mean')],
)
def test_a_summary_row_is_no_cell_and_no_population(tmp_path, caplog, label_index, last_rows):
    table = TABLE.copy()
    table.insert(label_index, "label", ["T", "B"] * 100)
    (tmp_path / "cells.csv").write_text(table.to_csv(index=False) + last_rows)
    reference = read_reference([tmp_path / "cells.csv"], Settings())
    assert (reference.populations, len(reference.label)) == (("B", "T"), 200)
    assert "summarises the others, and is skipped" in caplog.text


def test_a_population_named_total_keeps_its_last_cell(tmp_path):
    TABLE.assign(label=["B", "Total"] * 100).to_csv(tmp_path / "cells.csv", index=False)
    assert len(read_reference([tmp_path / "cells.csv"], Settings()).label) == 200
