"""How annotate checks, extends and overwrites its output directory."""

import shutil
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from dgcytof.core.errors import InputError, OutputError
from dgcytof.io.model_file import compute_model_id, load_model, save_model
from dgcytof.io.output_directory import open_output_directory
from tests.annotate.runs import NO_DISCOVERY, assert_same_results, read_visible_files, run_annotate


@pytest.fixture
def out(study, model, tmp_path):
    return run_annotate(study.files[:2], model, tmp_path / "out", *NO_DISCOVERY, "export=[fcs]").directory


def test_another_run_is_refused_with_the_cause(study, model, out, tmp_path):
    other_model = replace(model, thresholds=replace(model.thresholds, far=0.5))
    swapped = shutil.copy(study.files[3], tmp_path / study.files[1].name)
    before = read_visible_files(out)
    for cause, files, used, overrides in [
        ("another model", study.files[:2], other_model, NO_DISCOVERY),
        ("batch=auto, not none", study.files[:2], model, (*NO_DISCOVERY, "batch=none")),
        ("discovery.enabled=false, not true", study.files[:2], model, ()),
        (r"not among these inputs \(donor_01\)", study.files[1:], model, NO_DISCOVERY),
        ("of donor_02 have changed", [study.files[0], swapped], model, NO_DISCOVERY),
    ]:
        with pytest.raises(OutputError, match=f"{cause}.*overwrite=true"):
            run_annotate(files, used, out, *overrides)
    assert read_visible_files(out) == before


def test_overwrite_removes_only_owned_files_and_only_after_validation(study, model, out, tmp_path):
    user_files = [out / "notes.txt", out / "cells" / "mine.parquet"]
    for path in user_files:
        path.write_text("mine")
    before = read_visible_files(out)
    (tmp_path / "cut.fcs").write_bytes(study.files[3].read_bytes()[:9000])
    with pytest.raises(InputError, match=r"cut\.fcs"):
        run_annotate([study.files[2], tmp_path / "cut.fcs"], model, out, *NO_DISCOVERY, "overwrite=true")
    assert read_visible_files(out) == before

    run_annotate(study.files[2:], load_model(out / "model"), out, *NO_DISCOVERY, "overwrite=true")
    assert [path.read_text() for path in user_files] == ["mine", "mine"]
    assert not (out / "fcs").exists() and compute_model_id(load_model(out / "model")) == compute_model_id(
        model
    )
    user_files[1].unlink()
    assert_same_results(
        out, run_annotate(study.files[2:], model, tmp_path / "fresh", *NO_DISCOVERY).directory
    )


def test_an_input_is_never_replaced(study, model, out):
    before = read_visible_files(out)
    with pytest.raises(OutputError, match="this input lies where results are written"):
        run_annotate([out / "fcs"], model, out, *NO_DISCOVERY, "overwrite=true")
    assert read_visible_files(out) == before
    sheet = shutil.copy(study.sheet, out / "samples.csv")
    with pytest.raises(OutputError, match=r"samples\.csv: this input lies"):
        run_annotate(study.files, model, out, *NO_DISCOVERY, "overwrite=true", sheet=sheet)


def test_foreign_files_are_refused_and_unchanged(study, model, out, tmp_path):
    with pytest.raises(OutputError, match="holds other files, such as out"):
        run_annotate(study.files, model, tmp_path, *NO_DISCOVERY)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]

    (out / "cells" / "donor_03.parquet").write_text("mine")
    before = read_visible_files(out)
    with pytest.raises(OutputError, match="did not write that file"):
        run_annotate(study.files, model, out, *NO_DISCOVERY)
    assert read_visible_files(out) == before
    with pytest.raises(OutputError, match="cannot be written"):
        run_annotate(study.files, model, out / "run.json", *NO_DISCOVERY)


def test_a_refused_run_leaves_no_directory(model, tmp_path):
    with pytest.raises(InputError, match=r"missing\.fcs"):
        run_annotate([tmp_path / "missing.fcs"], model, tmp_path / "new" / "out", *NO_DISCOVERY)
    assert list(tmp_path.iterdir()) == []


def test_an_emptied_directory_accepts_any_run(study, model, out):
    for path in out.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert list(run_annotate(study.files[3:], model, out, *NO_DISCOVERY, "seed=3").run["samples"]) == [
        "donor_04"
    ]


def test_the_lock_excludes_a_second_run(study, model, out):
    with open_output_directory(out, "annotate", overwrite=False) as held:
        in_use = held.create_scratch_directory()
        with pytest.raises(OutputError, match="another run is writing"):
            run_annotate(study.files, model, out, *NO_DISCOVERY, "overwrite=true")
        assert in_use.is_dir()
    assert len(run_annotate(study.files, model, out, *NO_DISCOVERY).samples) == 4


def test_overwrite_keeps_a_foreign_file(study, model, tmp_path):
    (tmp_path / "samples.csv").write_text("mine")
    with pytest.raises(OutputError, match=r"samples\.csv: a result goes here"):
        run_annotate(study.files[:1], model, tmp_path, *NO_DISCOVERY, "overwrite=true")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_results_may_lie_beside_their_inputs_and_model(study, model, tmp_path):
    shutil.copy(study.files[0], tmp_path)
    save_model(model, tmp_path / "model")
    for overrides in (["overwrite=true"], [], ["overwrite=true"]):
        assert list(run_annotate([tmp_path], model, tmp_path, *NO_DISCOVERY, *overrides).run["samples"]) == [
            "donor_01"
        ]


def test_existing_exports_are_updated_when_the_cohort_changes(study, model, out, tmp_path, monkeypatch):
    # A fixed $LAST_MODIFIED lets the exports be compared byte for byte.
    monkeypatch.setattr(
        "dgcytof.export.fcs_keywords.datetime", SimpleNamespace(now=lambda: datetime(2027, 1, 1))
    )
    results = run_annotate(study.files, model, out, *NO_DISCOVERY, sheet=study.sheet)
    fresh = run_annotate(
        study.files, model, tmp_path / "fresh", *NO_DISCOVERY, "export=[fcs]", sheet=study.sheet
    )
    assert (
        read_visible_files(out / "fcs") == read_visible_files(fresh.directory / "fcs")
        and len(read_visible_files(out / "fcs")) == 4
    )
    assert results.medians.equals(fresh.medians)
    assert results.counts.sum().tolist() == [5000] * 4
