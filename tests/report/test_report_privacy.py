"""What a mailed report contains of the sample sheet and of file paths."""

import html
import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest

import dgcytof
from dgcytof.report.sheet_columns import select_columns
from tests.annotate.runs import NO_DISCOVERY, inject_fault, open_inputs, run_annotate

NAMES = ["Zofia Quill", "Ümit Orlov"]
PERSONAL_COLUMNS = {
    "patient": ["quillz", "orlovu"],
    "wer": NAMES,
    "geboren": ["1961-03-27", "1974-11-09"],
    "alias": ["kestrel", "marmot"],
}


def contains(page, text):
    return any(form in page for form in (text, html.escape(text), json.dumps(text)[1:-1]))


def read_page(results):
    return (results.directory / "report.html").read_text("utf-8")


@pytest.fixture
def paired_cohort(study, tmp_path):
    """Two donors with three visits each, in a directory and in files that are named after a person."""
    directory = tmp_path / "ward: Nkemelu"
    directory.mkdir()
    files = [shutil.copy(study.files[index % 4], directory / f"Vasquez_{index}.fcs") for index in range(6)]
    sheet = pd.DataFrame(
        {
            "file_name": [file.name for file in files],
            "sample_id": [f"s{index}" for index in range(6)],
            "visit": ["baseline", "week_4", "week_8"] * 2,
            "remark": [f"phoned Mrs Yarrow {index}" for index in range(6)],
            **{name: [value for value in pair for _ in range(3)] for name, pair in PERSONAL_COLUMNS.items()},
        }
    )
    return files, sheet


def test_the_page_has_personal_columns_only_on_request(paired_cohort, model, tmp_path):
    files, sheet = paired_cohort
    results = run_annotate(files, model, tmp_path / "out", *NO_DISCOVERY, "report.enabled=true", sheet=sheet)
    page = read_page(results) + results._repr_html_()
    secrets = [
        "Nkemelu",
        "Vasquez",
        "Yarrow",
        *(value for pair in PERSONAL_COLUMNS.values() for value in pair),
    ]
    assert [text for text in secrets if contains(page, text)] == []
    assert contains(page, "week_4") and set(results.samples["wer"]) == set(NAMES)
    assert NAMES[0] in results.figures(group_by="wer")["frequencies"].to_json()

    settings = (*NO_DISCOVERY, "report.enabled=true", "report.columns=[wer]")
    page = read_page(run_annotate(files, model, tmp_path / "out", *settings, sheet=sheet))
    assert [text for text in (*secrets, "week_4") if contains(page, text)] == NAMES


def test_an_unknown_column_is_refused_before_labelling(paired_cohort, model, tmp_path):
    files, sheet = paired_cohort
    with pytest.raises(dgcytof.SettingsError, match=r"report\.columns.*'vist'.*visit"):
        dgcytof.annotate(files, model, tmp_path / "out", samples=sheet, report={"columns": ["auto", "vist"]})
    assert not (tmp_path / "out").exists()


def test_a_failure_names_neither_file_nor_directory(paired_cohort, model, tmp_path):
    samples = open_inputs(paired_cohort[0][:2], model, tmp_path)
    samples = [replace(sample, name=f"s{index}") for index, sample in enumerate(samples)]
    results = run_annotate(
        inject_fault(samples, 0, "truncated"), model, tmp_path / "out", *NO_DISCOVERY, "report.enabled=true"
    )
    page = read_page(results)
    assert "Nkemelu" in results.failed["s0"] and "It could not be read" in page
    assert not contains(page, "Nkemelu") and not contains(page, "Vasquez")


@pytest.mark.parametrize(
    ("header", "values", "is_selected"),
    [
        ("condition", ["Healthy Control", "Severe Disease"] * 2, True),
        ("sex", ["F", "M"] * 3, True),
        ("day", ["day 1", "day 8", "day 15"] * 2, True),
        ("patient_group", ["case", "control", None] * 2, True),
        ("drug", ["PMA/iono", "10 ng/ml"] * 2, True),
        ("batch", ["2024-01-05", "2024-02-09"] * 2, True),
        ("x", list("abcdefgh") * 2, False),
        ("x", list("abcd") * 2, False),
        ("x", ["a", "b"], False),
        ("x", ["same"] * 6, False),
        ("x", ["ok"] * 5 + ["free text"], False),
        ("x", [None] * 4 + ["free text"] * 2, False),
        ("x", [str(index % 13) for index in range(1300)], False),
        ("donorID", ["a", "b"] * 3, False),
        ("Nachname", ["a", "b"] * 3, False),
        ("DOB", ["1961", "1974"] * 3, False),
        ("x", ["Quill, Zofia", "Orlov, Ümit"] * 3, False),
        ("x", ["27 March 1961", "9 November 1974"] * 3, False),
        ("x", ["March 27, 1961", "November 9, 1974"] * 3, False),
        ("visit", ["27.03.61", "09.11.74"] * 3, False),
        ("x", ["quill/a.fcs", "orlov/a.fcs"] * 3, False),
        ("batch", [r"D:\quill", r"D:\orlov"] * 3, False),
    ],
)
def test_default_columns(header, values, is_selected):
    assert select_columns({header: values}, ["auto"]) == [header] * is_selected
    assert select_columns({header: values}, ["auto", header]) == [header]
    assert select_columns({header: values}, []) == []
