"""Panel and sample sheets, as people save them."""

import shutil

import openpyxl
import pandas as pd
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.metadata.panel import read_panel
from dgcytof.io.metadata.sample_sheet import read_sample_sheet
from tests.io.builders import make_counts, open_cohort, write_fcs

PANEL = (
    "fcs_colname,antigen,marker_class\nNd144Di,CD19,type\nEr170Di,CD3,type\nSm152Di,pAkté,state\nTime,,none\n"
)
SAMPLES = "file_name,sample_id,condition,patient_id\nb.fcs,s2,ref,008\na.fcs,s1,stimulé,007\n"
VARIANTS = {
    "clean": str.encode,
    "debris": lambda text: (text.replace(",", ";").replace("CD19", '"CD19 "') + ";;\n\n").encode("utf-8-sig"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "Unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "old Mac lines": lambda text: text.replace("\n", "\r").encode(),
    "accents apart": lambda text: text.replace("é", "e\u0301").encode(),
    "title": lambda text: ("sep=,\nOur study, 2024\n,,\n" + text).encode(),
    "header in words": lambda text: (
        text.split("\n")[0].upper().replace("_", " ") + text[text.index("\n") :]
    ).encode(),
    "index": lambda text: "".join(f"{n or ''},{line}\n" for n, line in enumerate(text.splitlines())).encode(),
    "R": lambda text: "".join(
        f"{f'{n},' * bool(n)}{line}\n" for n, line in enumerate(text.splitlines())
    ).encode(),
}


def save_sheet(directory, text, variant="clean"):
    path = directory / ("sheet.xlsx" if variant == "xlsx" else "sheet.csv")
    if variant == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Notes on the panel"])
        sheet = book.create_sheet()
        for line in ["Our study", "", *text.splitlines()]:
            sheet.append([int(cell) if cell == "12" else cell for cell in line.split(",")])
        book.save(path)
    else:
        path.write_bytes(VARIANTS[variant](text))
    return path


@pytest.fixture
def cohort(tmp_path):
    for name in "ab":
        write_fcs(tmp_path / "cohort" / f"{name}.fcs", make_counts(120))
    return tmp_path / "cohort"


@pytest.mark.parametrize("variant", [*VARIANTS, "xlsx"])
def test_sheet_variants_parse_equally(tmp_path, cohort, variant):
    assert [
        (row.column, row.antigen, row.marker_class)
        for row in read_panel(save_sheet(tmp_path, PANEL, variant)).rows
    ] == [
        ("Nd144Di", "CD19", "type"),
        ("Er170Di", "CD3", "type"),
        ("Sm152Di", "pAkté", "state"),
        ("Time", "", "none"),
    ]
    samples = open_cohort([cohort], tmp_path, sheet=save_sheet(tmp_path, SAMPLES, variant))
    assert [(sample.source.path.name, sample.name, sample.details) for sample in samples] == [
        ("a.fcs", "s1", {"condition": "stimulé", "patient_id": "007"}),
        ("b.fcs", "s2", {"condition": "ref", "patient_id": "008"}),
    ]


@pytest.mark.parametrize("word", ["TCR\u03b3\u03b4", "Контроль", "对照", "5 µl, 37 °C", "Ã", "ï»¿x é"])
def test_utf8_is_never_taken_for_another_encoding(tmp_path, word):
    assert read_sample_sheet(save_sheet(tmp_path, f'file_name,x\na,"{word}"\n')).rows[0].details == {
        "x": word
    }


@pytest.mark.parametrize("variant", ["clean", "xlsx"])
def test_type_markers_alone_are_the_features(tmp_path, variant):
    for seed, name in enumerate("BT"):
        write_fcs(
            tmp_path / "gates" / f"{name}.fcs",
            make_counts(50, 5, seed),
            ["Time", "Er170Di", "Sm152Di", "Nd144Di", "CD7"],
        )
    reference = read_reference([tmp_path / "gates"], Settings(), save_sheet(tmp_path, PANEL, variant))
    assert [marker.marker for marker in reference.markers] == ["CD19", "CD3"]


def test_other_factors_batches_and_anchors(tmp_path, cohort):
    text = "file_name,sample_id,condition,day,Batch,anchor\na,s1,stim,12,12,yes\nC:\\data\\B.FCS,s2,ref,3,,\n"
    first, second = open_cohort([cohort], tmp_path, sheet=save_sheet(tmp_path, text, "xlsx"))
    assert (first.details, first.batch, first.anchor) == ({"condition": "stim", "day": "12"}, "12", True)
    assert (second.name, second.batch, second.anchor) == ("s2", None, False)


def test_a_cell_merged_down_holds_for_all_its_rows(tmp_path):
    path = save_sheet(tmp_path, "file_name,batch\na,day1\nb,\nc,day2\n", "xlsx")
    book = openpyxl.load_workbook(path)
    book.worksheets[1].merge_cells("B4:B5")
    book.save(path)
    assert [row.batch for row in read_sample_sheet(path).rows] == ["day1", "day1", "day2"]


def test_a_data_frame_is_a_sheet(tmp_path, cohort):
    sheet = pd.DataFrame({"file_name": ["a.fcs", "b.fcs"], "day": [1, None]}).set_index("file_name")
    assert [sample.details for sample in open_cohort([cohort], tmp_path, sheet=sheet)] == [
        {"day": "1"},
        {"day": ""},
    ]


def test_mismatch_lists_rows_and_files(tmp_path):
    write_fcs(tmp_path / "cohort" / "wk12_01.fcs", make_counts(120))
    with pytest.raises(InputError) as error:
        open_cohort(
            [tmp_path / "cohort"],
            tmp_path,
            sheet=save_sheet(tmp_path, "file_name,sample_id\nwk12_1.fcs,s1\n"),
        )
    assert "Rows with no file: wk12_1.fcs (nearest: wk12_01.fcs)" in str(error.value)
    assert "with no row: wk12_01.fcs (nearest: wk12_1.fcs)" in str(error.value)


def test_unused_row_raises_for_a_directory_only(tmp_path, cohort):
    sheet = save_sheet(tmp_path, SAMPLES + "c.fcs,s3,ref,009\n")
    with pytest.raises(InputError, match=r"Rows with no file: c\.fcs"):
        open_cohort([cohort], tmp_path, sheet=sheet)
    assert [sample.name for sample in open_cohort([cohort / "b.fcs"], tmp_path, sheet=sheet)] == ["s2"]


def test_files_of_one_name_are_matched_by_directory(tmp_path, cohort):
    other = shutil.copytree(cohort, tmp_path / "day2")
    paths = [cohort / "a.fcs", other / "a.fcs"]
    sheet = save_sheet(tmp_path, "file_name,sample_id\nday2/a.fcs,late\ncohort/a.fcs,early\n")
    assert [sample.name for sample in open_cohort(paths, tmp_path, sheet=sheet)] == ["early", "late"]
    with pytest.raises(InputError, match="line 2 fits both"):
        open_cohort(paths, tmp_path, sheet=save_sheet(tmp_path, "file_name,sample_id\na.fcs,s\n"))


def test_rows_describe_the_samples_of_a_table(tmp_path):
    table = pd.DataFrame(make_counts(200), columns=["CD1", "CD2", "CD3"]).assign(sample=["007", "x"] * 100)
    samples = open_cohort(
        [table], tmp_path, sheet=save_sheet(tmp_path, "sample_id,condition\nx,ref\n007,stim\n")
    )
    assert [(sample.name, sample.details["condition"]) for sample in samples] == [
        ("007", "stim"),
        ("x", "ref"),
    ]


@pytest.mark.parametrize(
    ("reader", "text", "cause"),
    [
        (read_panel, "", "is empty"),
        (read_panel, "a,b\n1,2\n", "no column fcs_colname"),
        (read_panel, PANEL.replace("state", "stat"), "line 4 has marker_class 'stat'"),
        (read_panel, PANEL + "Nd144Di,CD20,type\n", "lines 2 and 6 both describe Nd144Di"),
        (read_panel, PANEL + "Cd(110,111),CD3,type\n", "line 6 has 4 fields"),
        (read_sample_sheet, "condition\nref\n", "no column file_name"),
        (read_sample_sheet, SAMPLES.replace("s2", "s1"), "lines 2 and 3 both have sample_id s1"),
        (read_sample_sheet, "file_name,day,Day\na,1,2\n", "two columns called day"),
        (read_sample_sheet, "file_name,batch,anchor\na,1,maybe\n", "line 2 has anchor 'maybe'"),
        (read_sample_sheet, "file_name,anchor\na,yes\n", "has no batch"),
        (read_sample_sheet, 'file_name,day\na,"1\nb,2\n', "quote"),
    ],
)
def test_a_bad_sheet_names_the_line_and_the_cause(tmp_path, reader, text, cause):
    with pytest.raises(InputError, match=rf"sheet\.csv: .*{cause}"):
        reader(save_sheet(tmp_path, text))


def test_the_real_sample_sheet_works_unedited(shared_data, tmp_path):
    directory = shared_data / "cohort" / "bcrxl"
    samples = open_cohort(
        [directory], tmp_path, ["CD3", "CD20", "HLADR"], sheet=directory / "sample_table_bodenmiller_2012.csv"
    )
    assert sum(sample.source.events for sample in samples) == 172_791
    assert samples[0].name == "PBMC8_30min_patient1_BCR-XL"
    assert samples[0].details == {"condition": "BCRXL", "patient": "1", "shortname": "p1_BCR-XL"}
    assert len(open_cohort([directory], tmp_path, ["CD3", "CD20"])) == 16
