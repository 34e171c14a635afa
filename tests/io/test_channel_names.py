"""Channels' markers, masses and roles, and finding a model's markers among them."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.io.fcs.source import open_fcs
from dgcytof.io.marker_selection import select_markers
from dgcytof.io.metadata.channel_names import get_marker_key
from dgcytof.io.metadata.matching import MarkerMatcher
from dgcytof.io.metadata.panel import read_panel
from dgcytof.io.validation_report import ValidationReport
from tests.io.builders import make_channels


def make_panel(*rows):
    return read_panel(
        pd.DataFrame([row.split(",") for row in rows], columns=["fcs_colname", "antigen", "marker_class"])
    )


def match_markers(markers, names, sheet=None):
    markers = make_channels(*markers) if isinstance(markers[0], str) else markers
    return MarkerMatcher(markers, sheet).match(make_channels(*names))


@pytest.mark.parametrize(
    ("raw", "marker", "mass"),
    [
        ("Nd144Di|144Nd_CD19", "CD19", 144),
        ("(Pr141)Di|CD56", "CD56", 141),
        ("pAkt(Sm152)Dd", "pAkt", 152),
        ("Nd(144.912)-Dual|145-CD4", "CD4", 145),
        ("Nd144Di", "Nd144Di", 144),
        ("Nd144Di|Nd144_CD19", "CD19", 144),
        ("Nd144Di|CD19_144Nd", "CD19", 144),
        ("Nd144Di|CD19 (Nd144)", "CD19", 144),
        ("Nd144Di|144Nd_CD19 (v)", "CD19", 144),
        ("Nd144Di|144NdCD19", "CD19", 144),
        ("ND144DI|144ND_CD19", "CD19", 144),
        ("Nd144Di|CD19(Nd144)Di", "CD19", 144),
        ("Nd144Di :: 144Nd_CD19", "CD19", 144),
        ("Nd144Di<CD19>", "CD19", 144),
        ("Nd144Di_CD19", "CD19", 144),
        ("X144Nd_CD19", "CD19", 144),
        ("CD45.In115.Dd", "CD45", 115),
        ("CD3.110.114.Dd", "CD3", None),
        ("Cd(110,111,112,114)|110_114-CD3", "CD3", None),
        ("Y89Di|89Y_CD45", "CD45", 89),
        ("Cd111Di|111Cd_CD112", "CD112", 111),
        ("Cd112Di|CD112", "CD112", 112),
        ("CD110", "CD110", None),
        ("Cd115", "Cd115", None),
        ("Nd150Di|120g8", "120g8", 150),
        ("Eu153Di|pSTAT1 (Y701)", "pSTAT1 (Y701)", 153),
        ("Yb173Di|173Yb_CD137 (4-1BB)", "CD137 (4-1BB)", 173),
        ("4-1BB", "4-1BB", None),
        ("Comp-PerCP-Cy5-5-A :: CD4", "CD4", None),
        ("FL1-A|CD8 APC-Cy7-A", "CD8", None),
    ],
)
def test_marker_and_mass(raw, marker, mass):
    (channel,) = make_channels(raw)
    assert (channel.marker, channel.mass, channel.role) == (marker, mass, "marker")
    assert "|".join(filter(None, [channel.name, channel.label])) == raw


ROLES = {
    "time": ["Time", "TIME", "Time|Time (102.40 sec.)"],
    "length": ["Event_length", "Cell Length", "cell.length"],
    "dna": [
        "Ir191Di",
        "(Ir193)Di|193",
        "DNA-1(Ir191)Dd",
        "DNA2",
        "Ir191Di|Cell-ID Intercalator",
        "Ir191Di|Ir",
    ],
    "viability": [
        "Pt195Di|195Pt_Cisplatin",
        "Rh103Di|Live/Dead",
        "Viability",
        "Pt198Di|L_D",
        "V2-A|Zombie Aqua",
    ],
    "bead": ["Ce140Di", "Ho165Di|165Ho_Bead", "Lu175Di|EQ Beads", "Ce140Di|EQ4_beads"],
    "barcode": [
        "Pd102Di|BC1",
        "Pd104Di|104Pd_barcode",
        "Cd106Di|106Cd_CD45_BC",
        "BC7(Lu175)Dd",
        "Pd105Di|MCB3",
    ],
    "gaussian": ["Center", "Offset", "Width", "Residual"],
    "empty": [
        "Ba138Di",
        "Dy161Di|161Dy",
        "BCKG190Di|190BCKG",
        "Pt195Di",
        "Xe131Di|131Xe_Environ",
        "ArAr80Di|80ArAr",
    ],
    "other": [
        "",
        "Unnamed: 0",
        "X",
        "...1",
        "__index_level_0__",
        "Event #",
        "EventNum",
        "beadDist",
        "tSNE1",
        "UMAP_2",
    ],
    "marker": [
        "DNAM-1",
        "Nd142Di|CD19_Dead",
        "TIM3",
        "Bcl-2",
        "BCMA",
        "IgD",
        "pAkt",
        "Ce140Di|CD5",
        "PD-1",
        "Ki67",
    ],
}


@pytest.mark.parametrize("role", ROLES)
def test_roles(role):
    resolved = make_channels("Er170Di|CD3", *ROLES[role])[1:]
    assert {channel.name: channel.role for channel in resolved if channel.role != role} == {}


@pytest.mark.parametrize(
    ("name", "markers", "others"),
    [
        (
            "fcs/raw_cytof.fcs",
            32,
            {"dna": 2, "viability": 1, "bead": 4, "gaussian": 4, "empty": 10, "length": 1},
        ),
        ("fcs/raw_01.fcs", 36, {"dna": 2, "bead": 1}),
        ("fcs/Gates_PTLG021_Unstim_Control_1.fcs", 37, {"dna": 2, "barcode": 6, "empty": 6, "other": 1}),
        ("fcs/130515_C2_stim_CD19-.fcs", 41, {"dna": 2, "viability": 1, "barcode": 5, "empty": 2}),
        ("fcs/SPL_a_cells.fcs", 39, {"dna": 2, "viability": 1, "barcode": 6}),
        ("fcs/Data23_Panel3_base_NR4_Patient9.fcs", 25, {"dna": 2, "viability": 1, "empty": 2}),
        ("fcs/data1.fcs", 4, {"scatter": 2, "time": 1, "empty": 1}),
        ("fcs/B01 KC-A-W---91-US.fcs", 4, {"scatter": 4, "other": 5}),
        (
            "cohort/bcrxl/PBMC8_30min_patient1_BCR-XL.fcs",
            24,
            {"dna": 2, "barcode": 7, "time": 1, "length": 1},
        ),
        (
            "gates/bendall_basal/Marrow1_01_Basal1_Marrow1_Basal1_NK.fcs",
            35,
            {"dna": 2, "viability": 1, "other": 1},
        ),
    ],
)
def test_roles_in_real_files(shared_data, name, markers, others):
    roles = [channel.role for channel in open_fcs(shared_data / name).channels]
    assert {role: roles.count(role) for role in ("marker", *others)} == {"marker": markers, **others}


@pytest.mark.parametrize(
    "names",
    [
        ["HLA-DR", "HLADR", "hla_dr", "HLA.DR", "HLA DR"],
        ["TCRgd", "TCR\u03b3\u03b4", "TCR gamma/delta", "gdTCR"],
        ["CCR7", "CD197", "CD197_CCR7", "CCR7 (CD197)"],
        ["CD127", "CD127_IL-7Ra"],
        ["CD8", "CD8a"],
        ["F4/80", "F480"],
    ],
)
def test_spellings_of_one_marker(names):
    assert len(set(map(get_marker_key, names))) == 1


def test_different_markers_are_never_one():
    names = "CD3 CD33 CD45 CD45RA CD45RO CD45.1 CD45.2 CD4.1 CD41 CD8 CD8b "
    names += "CD11b CD11c CD16 CD16_32 CD61 CD235ab_CD61 CD3_CD19 STAT5 pSTAT5 PD-1 PD-L1"
    assert len(set(map(get_marker_key, names.split()))) == len(names.split())


@given(st.permutations(["Ba138Di", "144Nd_CD19", "Er170Di|cd3", "HLADR(Yb174)Dd", "CD33", "Time"]))
def test_markers_are_found_by_name_in_any_order(names):
    match = match_markers(["CD3", "Nd142Di|CD19", "HLA-DR"], names)
    assert [names[column] for column in match.columns] == ["Er170Di|cd3", "144Nd_CD19", "HLADR(Yb174)Dd"]
    assert match.unused_markers == ["CD33"]


@given(st.text("NdCi14()_-. :<>X|", max_size=14))
def test_a_file_always_matches_itself(name):
    file_channels = make_channels(name, "Er170Di|CD3")
    assert MarkerMatcher(file_channels[:1]).match(file_channels).columns == (0,)


def test_a_missing_marker_names_the_closest_and_the_fix():
    (problem,) = match_markers(["CD19", "CD3"], ["Nd144Di|CD19_v2", "CD3"]).problems
    assert 'no channel for CD19; the closest is Nd144Di "CD19_v2"' in problem
    assert "fcs_colname Nd144Di" in problem
    assert match_markers(
        ["CD19", "CD3"], ["Nd144Di|CD19_v2", "CD3"], make_panel("Nd144Di,CD19,type")
    ).columns == (0, 1)


def test_one_marker_name_on_two_channels():
    names = ["Y89Di|CD45", "Cd106Di|CD45", "CD3"]
    (problem,) = match_markers(["CD45"], names).problems
    assert all(word in problem for word in ("Y89Di", "Cd106Di", "fcs_colname"))
    assert match_markers(["CD45"], names, make_panel("Cd106Di,CD45,type")).columns == (1,)
    markers = select_markers(make_channels(*names), None, "a.fcs", ValidationReport())
    assert [marker.marker for marker in markers] == ["CD45 (Y89Di)", "CD45 (Cd106Di)", "CD3"]
    assert match_markers(markers, ["cd3", "(Cd106)Di|106Cd_CD45", "(Y89)Di|89Y_CD45"]).columns == (2, 1, 0)
    assert match_markers(markers, ["CD3", "Y89Di|CD45"]).problems


def test_without_labels_the_marker_comes_from_the_panel_or_the_channel():
    bare = make_channels("Time", "Nd144Di", "Nd145Di", "Ir191Di")
    assert [marker.marker for marker in select_markers(bare, None, "", ValidationReport())] == [
        "Nd144Di",
        "Nd145Di",
    ]
    sheet = make_panel("(Nd145)Di,CD4,type", "Nd144Di,CD19,type")
    markers = select_markers(bare, sheet, "", ValidationReport())
    assert [(marker.marker, marker.name) for marker in markers] == [("CD4", "Nd145Di"), ("CD19", "Nd144Di")]
    for later in (
        ["Nd144Di", "Nd145Di"],
        ["(Nd144)Di", "(Nd145)Di"],
        ["CD19", "CD4"],
        ["Er170Di|CD19", "Y89Di|CD4"],
    ):
        assert match_markers(markers, later).columns == match_markers(markers, later, sheet).columns == (1, 0)
    assert match_markers(
        markers, ["Nd144Di", "Nd145Di"], make_panel("Nd144Di,CD4,type", "Nd145Di,CD19,type")
    ).columns == (
        0,
        1,
    )
    assert match_markers(
        markers, ["Nd144Di", "Nd145Di"], make_panel("Nd144Di,CD20,type", "Nd145Di,CD4,type")
    ).problems


@pytest.mark.parametrize(
    "sheet", [None, make_panel("Nd144Di,CD19,type", "Nd145Di,CD4,type")], ids=["alone", "old panel"]
)
def test_a_channel_that_now_carries_another_antibody(sheet):
    markers = ["Nd144Di|CD19", "Nd145Di|CD4"]
    (problem,) = match_markers(markers, ["Nd144Di|CD20", "Nd145Di|CD4"], sheet).problems
    assert 'Nd144Di "CD20" carries another antibody' in problem
    assert match_markers(markers, ["Nd144Di|CD4", "Nd145Di|CD19"], sheet).columns == (1, 0)
    assert match_markers(markers, ["Nd144Di|144Nd", "Nd145Di|CD4", "Er170Di|CD19"], sheet).columns == (2, 1)


def test_a_panel_can_overrule_a_label_by_naming_it():
    assert match_markers(["Nd144Di|CD19"], ["Nd144Di|CD20"], make_panel("CD20,CD19,type")).columns == (0,)


def test_a_channel_left_empty_is_not_taken_for_its_old_antibody():
    assert match_markers(
        ["Nd144Di|CD19", "Nd145Di|CD4"], ["Nd144Di|144Nd", "Nd145Di|CD4"]
    ).missing_markers == ("CD19",)


def test_a_panel_gives_bare_channels_their_roles():
    sheet = make_panel("Pt195Di,Cisplatin,none", "Ce140Di,CD3,type", "Ir191Di,Ir191,none")
    match = match_markers(["CD3"], ["Pt195Di", "Ce140Di", "Ir191Di"], sheet)
    assert [channel.role for channel in match.channels] == ["viability", "marker", "dna"]
