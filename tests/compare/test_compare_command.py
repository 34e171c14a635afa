"""`compare` on finished runs: planted changes, the inputs that it reads again, and its output."""

import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.cli import main
from dgcytof.core.errors import InputError, OutputError
from dgcytof.export.fcs import write_fcs
from dgcytof.export.groups import list_groups
from dgcytof.export.median_table import build_median_table, read_median_table
from dgcytof.export.medians import compute_sample_medians
from dgcytof.simulate import POPULATIONS
from dgcytof.simulate.cells import Donor
from dgcytof.workflows.compare.reopening import reopen_samples

ANNOTATE = ["report.enabled=false", "discovery.enabled=false", "device=cpu", "batch=none"]
NO_PAGE = ["report.enabled=false"]
STATISTICS = ["ci_low", "ci_high", "p_value", "adjusted_p_value", "sample_count"]
MARKUP = "</script><b>stim"


@pytest.fixture(scope="module")
def samples(study):
    """Four donors' paired tables of counts. Stimulation raises pS6 in B cells, and adds NK cells."""
    rng, tables = np.random.default_rng(0), {}
    for number in range(4):
        donor = Donor(len(study.markers), rng, 0, 0, variation=0.3)
        for is_stimulated in (0, 1):
            labels = donor.draw_labels(1500)
            labels[: 300 * is_stimulated] = POPULATIONS.index("NK")
            ps6 = rng.normal(1 + 2 * is_stimulated * (labels == POPULATIONS.index("B")), 0.3)
            table = pd.DataFrame(donor.draw_counts(labels), columns=list(study.markers))
            tables[f"s{number}{is_stimulated}"] = table.assign(pS6=5 * np.sinh(ps6)).astype("f4")
    return tables


@pytest.fixture(scope="module")
def sheet(samples):
    columns = {"condition": ["control", MARKUP] * 4, "patient": np.repeat([f"Jo Doe{x}" for x in "abcd"], 2)}
    return pd.DataFrame({"file_name": [f"{name}.fcs" for name in samples], **columns})


@pytest.fixture(scope="module")
def project(samples, sheet, model, tmp_path_factory):
    """A cohort and its results. Only the panel knows the channels of CD3 and pS6."""
    directory, opaque_names = tmp_path_factory.mktemp("project"), {"CD3": "Er170Di", "pS6": "Yb172Di"}
    for name, table in samples.items():
        write_fcs(
            directory / "fcs" / f"{name}.fcs", table.to_numpy(), list(table.rename(columns=opaque_names))
        )
    panel = pd.DataFrame({"fcs_colname": opaque_names.values(), "antigen": opaque_names.keys()})
    dgcytof.annotate(
        directory / "fcs", model, directory / "results", samples=sheet, panel=panel, overrides=ANNOTATE
    )
    return directory


@pytest.fixture
def copy(project, tmp_path):
    """A copy of the project, whose record still names the original's directory."""
    return shutil.copytree(project, tmp_path / "copy")


@pytest.fixture(scope="module")
def expected(project):
    return compare(project)


def compare(directory, overrides=(), **options):
    return dgcytof.compare(
        directory / "results", "condition", pair="patient", overrides=[*NO_PAGE, *overrides], **options
    )


def test_the_command_finds_the_planted_changes(project, samples, tmp_path, capsys):
    out = tmp_path / "out"
    assert (
        main(["compare", str(project / "results"), "--by=condition", "--pair=patient", f"--out={out}"]) == 0
    )
    abundance, state = pd.read_csv(out / "abundance.csv"), pd.read_csv(out / "state.csv")
    assert list(abundance) == ["population", "contrast", "log2_fold_change", *STATISTICS]
    assert list(state) == ["population", "marker", "contrast", "difference", *STATISTICS]
    assert set(state["contrast"]) == {f"{MARKUP} vs control"}

    results = dgcytof.Results(project / "results")
    shares = np.log2(results.frequencies.query("population == 'NK'")["fraction"].to_numpy())
    assert abundance.loc[0, ["population", "sample_count"]].tolist() == ["NK", 8]
    assert abundance.loc[0, "log2_fold_change"] == pytest.approx(
        np.mean(shares[1::2] - shares[::2]), abs=0.05
    )
    medians = np.array(
        [
            np.median(np.arcsinh(table["pS6"][results.cells(name)["population"] == "B"] / 5))
            for name, table in samples.items()
        ]
    )
    assert state.loc[0, ["population", "marker"]].tolist() == ["B", "pS6"]
    assert state.loc[0, "difference"] == pytest.approx(np.mean(medians[1::2] - medians[::2]), abs=0.02)
    assert (state["adjusted_p_value"] < 0.05).sum() <= 2
    assert ["state", "Plasmablasts"] in pd.read_csv(out / "left_out.csv")[
        ["kind", "name"]
    ].to_numpy().tolist()

    page, sentence = (out / "report.html").read_text(), r"pS6 in B: (1\.9|2)[.\d]* arcsinh units higher in"
    assert re.search(sentence, capsys.readouterr().out) and re.search(sentence, page)
    assert page.index("NK: 2.") < page.index("<figure")
    assert MARKUP not in page and "Jo Doe" not in page and str(project) not in page


def test_figures_hold_the_tested_values(expected):
    figures = expected.figures()
    heat_map = figures["heat map"]
    row, column = heat_map.layout.yaxis.ticktext.index("B"), heat_map.layout.xaxis.ticktext.index("pS6")
    assert heat_map.data[0].z[row][column] == pytest.approx(expected.state["difference"][0], abs=0.005)
    _, control, stimulated = figures["similarity by abundance"].data
    assert max(control.x) < min(stimulated.x) or max(stimulated.x) < min(control.x)


def test_stored_medians_need_no_inputs_and_give_the_same_tables(samples, sheet, model, expected, tmp_path):
    cells = pd.concat([table.assign(sample=name) for name, table in samples.items()], ignore_index=True)
    dgcytof.annotate(cells, model, tmp_path / "results", overrides=[*ANNOTATE, "export=medians"])
    with pytest.raises(InputError, match=r"The run had none.*--samples"):
        compare(tmp_path)
    actual = compare(tmp_path, samples=sheet[::-1])
    pd.testing.assert_frame_equal(actual.abundance, expected.abundance)
    pd.testing.assert_frame_equal(actual.state, expected.state)

    (tmp_path / "results" / "medians.csv").unlink()
    assert "was a table in memory" in compare(tmp_path, samples=sheet).state_error
    pd.testing.assert_frame_equal(compare(tmp_path, samples=sheet, inputs=cells).state, expected.state)


def test_any_device_and_worker_count_give_the_same_tables(project, expected, backend):
    actual = compare(project, [f"device={backend.name}", "workers=1"])
    pd.testing.assert_frame_equal(actual.state, expected.state, check_exact=True)


def test_a_changed_input_is_named_and_abundance_is_still_tested(copy, samples, expected, tmp_path, capsys):
    table = samples["s10"].copy()
    table[100:] = table[100:].to_numpy()[::-1]  # The event count and the first events stay.
    write_fcs(copy / "fcs" / "s10.fcs", table.to_numpy(), list(table))
    out = tmp_path / "out"
    arguments = [
        "compare",
        str(copy / "results"),
        "--by=condition",
        "--pair=patient",
        f"--out={out}",
        *NO_PAGE,
    ]
    assert main(arguments) == 1
    assert re.search(r"s10\.fcs:\s+has\s+other\s+events", capsys.readouterr().err)
    np.testing.assert_allclose(pd.read_csv(out / "abundance.csv")["p_value"], expected.abundance["p_value"])
    assert not (out / "state.csv").exists()
    assert main([*arguments, "compare.state=false", "overwrite=true"]) == 0


def test_moved_inputs_are_found_nearby_or_given(samples, sheet, model, expected, tmp_path):
    for name, table in samples.items():
        write_fcs(tmp_path / "fcs" / f"{name}.fcs", table.to_numpy(), list(table))
    dgcytof.annotate(tmp_path / "fcs", model, tmp_path / "results", samples=sheet, overrides=ANNOTATE)
    (tmp_path / "fcs").rename(tmp_path / "renamed")
    pd.testing.assert_frame_equal(compare(tmp_path, out=tmp_path / "out").state, expected.state)
    (tmp_path / "far").mkdir()
    moved = (tmp_path / "renamed").rename(tmp_path / "far" / "away")
    with pytest.raises(InputError, match=r"earlier comparison .* is unchanged"):
        compare(tmp_path, out=tmp_path / "out")
    assert (tmp_path / "out" / "state.csv").exists()
    lost = compare(tmp_path)
    assert not lost.ok and re.search(
        r"s00\.fcs.*is missing or has moved.*--inputs", lost.state_error, re.DOTALL
    )
    pd.testing.assert_frame_equal(compare(tmp_path, inputs=moved).state, expected.state)


def test_empty_counts_and_suspect_markers_are_missing_not_zero(copy, caplog):
    path = copy / "results" / "frequencies.csv"
    table = pd.read_csv(path)
    is_empty = (table["sample"] == "s00") | ((table["sample"] == "s11") & (table["population"] == "B"))
    table.loc[is_empty, ["cells", "fraction"]] = np.nan
    table.to_csv(path, index=False)
    table = pd.read_csv(path := copy / "results" / "samples.csv", dtype={"suspect_markers": object})
    table.loc[0, "withheld"], table.loc[3, "suspect_markers"] = 1500, "CD19"
    table.to_csv(path, index=False)
    with caplog.at_level(logging.WARNING):
        comparison = compare(copy)
    assert "s00 is withheld, s01 is the only sample of its patient" in caplog.text
    assert comparison.abundance.set_index("population")["sample_count"][["B", "NK"]].tolist() == [4, 6]
    counts = comparison.state.set_index(["population", "marker"])["sample_count"]
    assert counts[[("B", "pS6"), ("NK", "CD19"), ("NK", "pS6")]].tolist() == [4, 4, 6]


def test_it_replaces_neither_another_comparison_nor_a_foreign_file(project, tmp_path):
    compare(project, ["compare.state=false"], out=tmp_path / "out")
    with pytest.raises(OutputError, match="another run"):
        compare(project, ["compare.state=false"], out=tmp_path / "out", baseline=MARKUP)
    (tmp_path / "abundance.csv").write_text("mine")
    with pytest.raises(OutputError, match="did not write"):
        compare(project, ["overwrite=true"], out=tmp_path)
    assert (tmp_path / "abundance.csv").read_text() == "mine"


def test_a_design_without_any_testable_population_gives_empty_tables(project, tmp_path):
    comparison = dgcytof.compare(
        project / "results", "condition", tmp_path, overrides=["compare.min_cells=9999"]
    )
    assert comparison.abundance.empty and comparison.state.empty and "0 of 0 tests" in str(comparison)


@pytest.mark.parametrize("version", [1, 2])
def test_inputs_of_earlier_formats_are_found_beside_their_results(version, tmp_path, backend):
    shutil.unpack_archive(Path(__file__).parents[1] / "project" / f"format_{version}.zip", tmp_path)
    results = dgcytof.Results(tmp_path / "results")
    with pytest.raises(InputError, match="only one sample in control, treated"):
        dgcytof.compare(results, "condition")
    groups, names = list_groups(results), ["donor_01", "donor_02"]
    cohort = reopen_samples(results, names, [], lambda: tmp_path)
    medians = {item.sample.name: compute_sample_medians(item, groups, tmp_path, backend) for item in cohort}
    table = build_median_table(results, groups.names, medians)
    for actual, sample in zip(table.values, (item.sample for item in cohort), strict=True):
        values = np.arcsinh(dgcytof.read(sample.source.path).iloc[:, sample.columns[1]] / 5)
        expected = values.groupby(results.cells(sample.name)["population"]).median()
        np.testing.assert_allclose(
            actual[: len(results.populations), 1], expected.reindex(results.populations), atol=1e-6
        )
    if version == 1:  # Only that archive has a medians.csv.
        np.testing.assert_allclose(read_median_table(results, names).values, table.values, atol=1e-6)


def test_parent_gates_are_tested_with_all_the_cells_inside(samples, sheet, model, tmp_path):
    parents = {"CD56bright NK": "NK", "NK": "Lymphocytes", "B": "Lymphocytes"}
    cells = pd.concat([table.assign(sample=name) for name, table in samples.items()], ignore_index=True)
    results = dgcytof.annotate(
        cells, replace(model, parents=parents), tmp_path / "results", overrides=ANNOTATE
    )
    comparison = compare(tmp_path, samples=sheet, inputs=cells)
    data, labels = comparison.measurements, results.cells("s01")["population"]
    for name, members in (("NK (total)", ["NK", "CD56bright NK"]), ("Lymphocytes", list(parents))):
        is_inside, index = labels.isin(members), data.populations.index(name)
        assert data.fractions[1, index] == pytest.approx(is_inside.mean())
        expected = np.median(np.arcsinh(samples["s01"]["pS6"][is_inside] / 5))
        assert data.medians[1, index, data.markers.index("pS6")] == pytest.approx(expected)
        assert name in comparison.abundance_changes["population"].tolist()


@pytest.mark.parametrize(
    ("baseline", "changes"), [(None, {"per unit of dose": 0.2}), (0, {"9 vs 0": 2, "11 vs 0": 2})]
)
def test_a_numeric_column_and_three_groups_with_a_covariate(project, sheet, tmp_path, baseline, changes):
    columns = sheet.assign(dose=[0, 9, 0, 9, 0, 11, 0, 11], age=[31, 31, 64, 64, 47, 47, 52, 52])
    options = {"baseline": baseline, "covariate": "age", "samples": columns}
    state = dgcytof.compare(project / "results", "dose", tmp_path, **options).state_changes
    actual = state.query("population == 'B' and marker == 'pS6'").set_index("contrast")["difference"]
    assert actual.to_dict() == pytest.approx(changes, rel=0.1)
    assert "adjusted for age (as a number)" in (tmp_path / "report.html").read_text()
