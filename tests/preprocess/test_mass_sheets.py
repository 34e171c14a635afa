import numpy as np
import pytest

from dgcytof.core.errors import InputError
from dgcytof.io.metadata.barcode_key import read_barcode_key
from dgcytof.io.metadata.channel_roles import resolve_channels
from dgcytof.io.metadata.spillover_sheet import read_spillover_sheet


@pytest.fixture
def write_sheet(tmp_path):
    def write_text(text):
        (tmp_path / "sheet.csv").write_bytes(text.encode())
        return tmp_path / "sheet.csv"

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        "sample,1.02E+02,104.0,105\nA1,1,1,0\n007,0,1,1\n",
        "Mass ->,102,104,105\rA1,1,1,0\r007,0,1,1",
        '"","X102","X104","X105"\n"A1",1,1,0\n"007",0,1,1\n',
        '"","name","102","104","105"\n"1","A1",1,1,0\n"2","007",0,1,1\n',
        "102\t104\t105\nA1\t1\t1\t0\n007\t0\t1\t1\n",
        "\ufeffPool 3;;;\r\n\r\ncode;Pd102Di;104Pd;(Pd105)Di\r\nA1;x;x;\r\n007;;x;x\r\n;;;\r\n",
        "sample,102,104,105\nA1,1,1,0\n007,0,1,1\n\nTotal,1,2,1\n",
        "BC1,BC2,BC3,Sample ID\nTRUE,TRUE,FALSE,A1\n0.0,1.0,1.0,007\n",
    ],
)
def test_keys_as_people_save_them_read_alike(write_sheet, text):
    channels = resolve_channels(("Pd102Di", "Pd104Di", "Pd105Di"), ("BC1", "BC2", "BC3"))
    key = read_barcode_key(write_sheet(text), channels)
    assert (key.samples, key.masses, key.details) == (["A1", "007"], [102, 104, 105], {})
    assert key.codes.tolist() == [[True, True, False], [False, True, True]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,102,104\nA,1,0\nB,1,0\n", "lines 2 and 3 have the same barcode"),
        ("sample,102,104\nA,1,0\nA,0,1\n", "same name A"),
        ("sample,102,104\nA,1,2\n", "line 2 has '2' under 104"),
        ("sample,102,104\nA,1,0\nB,0\n", "line 3 has 2 fields"),
        ("sample,102,104\nA,1,0\nB,,\n", "line 3 has no barcode"),
        ("sample,102,104\n,1,0\nB,0,1\n", "line 2 has no sample name"),
        ("sample,102,104,Pd102\nA,1,0,1\n", "two columns for mass 102"),
        ("sample,102,104,cutoff\nA,1,0,30\n", "has cutoff '30'"),
        ("mass,A,B\n102,1,0\n104,0,1\n", "no header that names masses"),
        ("102,104\n1,0\n0,1\n", "no column of sample names"),
        ("sample,102,104\n", "has no rows"),
        ("sample,1O2,104,105\nA,1,1,0\nB,0,1,1\n", "header '1O2' names no mass"),
        ("sample,102,104,\nA,1,1,0\nB,0,1,1\n", "column 4 looks like part of the barcodes"),
    ],
)
def test_an_invalid_key_is_refused_with_its_line(write_sheet, text, message):
    with pytest.raises(InputError, match=message):
        read_barcode_key(write_sheet(text))


@pytest.mark.parametrize(
    "text",
    [
        "from,Nd142Di,Nd143Di\nNd142Di,1,0.02\nNd143Di,0,1\n",
        ";142Nd;143Nd\n142Nd;100;2,0\n143Nd;;100\n",
        ",142,143\n142,,2%\n143,0%,\n",
        ",142,143\n142,1,0.02\n143,0,1\nSum,1,1.02\n",
        "Nd142Di,Nd143Di\n1,2e-2\nNA,1\n",
    ],
)
def test_matrices_as_people_save_them_read_alike(write_sheet, text):
    matrix = read_spillover_sheet(write_sheet(text)).build_square_matrix([142, 143, 150])
    np.testing.assert_allclose(matrix, [[1, 0.02, 0], [0, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",142,143\n142,1,-0.02\n143,0,1\n", "a compensation matrix"),
        (",142,143\n142,,0.5\n143,0,\n", "fractions or percentages"),
        (",142,143,Nd\n142,1,0,0.01\n", "header 'Nd' names no metal"),
        (",142,143\n142,1,high\n", "line 2 has 'high' under 143"),
        (",142,143\n142,1,0\nNd142,1,0\n", "line 3 repeats mass 142"),
        (",142,143,144,158\n158,.02,0,0,1\n159,0,.02,0,0\n160,0,0,.02,0\n", "transposed"),
    ],
)
def test_an_invalid_matrix_is_refused_with_the_cause(write_sheet, text, message):
    with pytest.raises(InputError, match=message):
        read_spillover_sheet(write_sheet(text))
