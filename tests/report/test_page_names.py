"""Naming clusters in the page, and what the page says about them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from browsers import open_page, requires_chromium
from synthetic_run import build_synthetic_run

import dgcytof
from dgcytof.backends import select_backend
from dgcytof.cli import main
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.report import render_run_summary, write_report
from dgcytof.report.cluster_sources import flag_sources
from dgcytof.report.cohort import read_cohort
from dgcytof.report.naming import parse_name_arguments


@requires_chromium
def test_copied_command_runs_as_pasted(chromium, results, model, tmp_path, monkeypatch):
    directory = shutil.copytree(results.directory, tmp_path / "Jo's 100% $tudy é" / "results")
    name = 'γδ T, "new" `$HOME` it\'s=1'
    with open_page(chromium, directory / "report.html") as page:
        assert page.is_disabled("#copy-command")
        page.fill("#novel_1 .naming input", name)
        page.click("#copy-command")
        page.locator("#novel_1 .naming input").select_text()
        page.evaluate(
            "addEventListener('paste', (event) => (window.pasted = event.clipboardData.getData('text')))"
        )
        page.keyboard.press("Control+V")
        command = page.evaluate("pasted")
    script = f'dgcytof() {{ printf "%s\\0" "$@"; }}; {command}'
    arguments = subprocess.run(["sh", "-c", script], check=True, capture_output=True, encoding="utf-8").stdout
    arguments = arguments.split("\0")[:-1]

    references = []  # Training itself is tested in test_promote.py.
    monkeypatch.setattr(
        "dgcytof.workflows.promote.train", lambda reference, *_: references.append(reference) or model
    )
    assert main(arguments) == 0
    assert references[0].populations == (*model.populations, name)
    assert Path(arguments[-1]).is_file() and Path(arguments[-1]).parent == directory.parent
    with pytest.raises(InputError, match="different run"):
        dgcytof.promote(directory, ["novel_1=NKT", "run=run-0123456789ab"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["names.csv"], "names.csv"),
        (["dose=5.csv"], "dose=5.csv"),
        (["novel_1=A=B", "subset_12=", "run=run-1"], {"novel_1": "A=B", "subset_12": "", "run": "run-1"}),
    ],
)
def test_name_arguments(arguments, expected):
    assert parse_name_arguments(arguments) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["a.csv", "novel_1=A"], "either one sheet"), (["novel_1=A", "novel_1=B"], "both")],
)
def test_conflicting_name_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_name_arguments(arguments)


@pytest.mark.parametrize(
    ("sheet", "counts", "expected"),
    [
        (
            {"patientID": list("ppqq")},
            [2, 2, 553, 857],
            {"one donor": "99.7% of its cells are from one donor (2 samples)."},
        ),
        (
            {},
            [2, 2, 553, 857],
            {"few samples": "99.7% of its cells are from 2 of 4 samples: donor 3, donor 2."},
        ),
        ({"patientID": list("pqpq")}, [2, 2, 553, 857], {"few samples": "2 of 4 samples"}),
        ({"patientID": list("ppqq")}, [2, 2, 3, 857], {"one sample": "from sample donor 3."}),
        ({"patientID": list("ppqq")}, [200, 300, 553, 857], {}),
    ],
)
def test_cluster_from_one_donor_is_flagged_without_the_donors_name(tmp_path, sheet, counts, expected):
    run = build_synthetic_run(tmp_path, samples=4, cells=400)
    run.samples, run.sheet_columns = run.samples.assign(batch=None, **sheet), tuple(sheet)
    cohort = read_cohort(run)
    (group, _) = cohort.find_groups("novel")
    cohort.counts[:, group], cohort.labelled[:] = counts, 10_000
    flags = flag_sources(cohort, group)
    assert list(flags) == list(expected)
    assert all(expected[flag] in message for flag, message in flags.items())


def test_a_share_is_one_figure_with_its_base_when_a_sample_is_withheld(tmp_path):
    run = build_synthetic_run(tmp_path, cells=600)
    is_withheld = run.samples["sample"] == "donor 1"
    run.samples.loc[is_withheld, ["known", "calibrated", "novel", "ungated", "unassigned"]] = 0
    run.samples.loc[is_withheld, "withheld"] = run.samples["events"]
    run.frequencies = run.frequencies.assign(
        cells=run.frequencies["cells"].mask(run.frequencies["sample"] == "donor 1")
    )
    run.cluster_counts = run.cluster_counts.query("sample != 'donor 1'")
    counted = run.truth.query("sample != 'donor 1'")
    share = f"{(counted['group'] == 'novel_1').mean():.1%}"
    page = (
        write_report(run, select_backend("cpu"), Settings())
        .read_text("utf-8")
        .partition('<script id="data"')[0]
    )
    text = " ".join(re.sub(r"<[^>]*>", " ", page).split())
    assert re.findall(r"novel_1(?: \d+ cells,|: [^:]*:)? ([\d.]+%)", text) == [share] * 3
    assert f"{share} of the {len(counted)} cells in the 5 samples where it is counted" in text
    assert f"Events by status of all {len(run.truth)}" in text


def test_discovery_is_not_reported_as_run_when_every_sample_is_withheld(
    faulty_samples, model, tmp_path, caplog
):
    caplog.set_level("INFO", "dgcytof")
    results = dgcytof.annotate(
        5 * faulty_samples["scrambled"],  # At the reference's scale, so that it is not refused as an input.
        model,
        tmp_path,
        device="cpu",
        scale="counts",
        report={"enabled": False},
    )
    assert results.samples["withheld"].sum() == len(faulty_samples["scrambled"])
    for text in (caplog.text, render_run_summary(results)):
        assert "Discovery did not run" in text and "was found" not in text
