"""No command deletes or replaces an input, a file that it did not write, or a file that was modified."""

import os
import shutil

import pytest

import dgcytof
from dgcytof import OutputError
from dgcytof.workflows.annotate import run as annotate_module
from tests.annotate.runs import NO_DISCOVERY, assert_same_results, read_visible_files, run_annotate
from tests.evaluate.conftest import gated, quick  # noqa: F401

TUNE_BUDGET = {"particles": 2, "rounds": 1, "folds": 2, "repeats": 1, "batches": 10, "random_search": False}


def modify_in_place(path):
    """Change one byte, keeping the file's size and modification time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return bytes(content)


@pytest.fixture
def annotated(study, model, tmp_path):
    return run_annotate(study.files[:2], model, tmp_path / "out", *NO_DISCOVERY).directory


@pytest.fixture
def run_command(gated, quick, study, model):  # noqa: F811
    """Run a command, with small inputs and settings, into an output directory."""
    settings = quick | {
        "evaluate.folds": 2,
        "method.network.batches": 5,
    }  # So that scores depend on the seed.
    commands = {
        "annotate": lambda out, **changes: dgcytof.annotate(
            study.files[0], model, out, **{k: v for k, v in quick.items() if "method" not in k}, **changes
        ),
        "evaluate": lambda out, **changes: dgcytof.evaluate(gated, out, **settings, **changes),
        "tune": lambda out, **changes: dgcytof.tune(gated, out, tune=TUNE_BUDGET, **settings, **changes),
        "sweep": lambda out, **changes: dgcytof.sweep(
            "train", gated, out, overrides=["batch=auto,none"], **settings, **changes
        ),
        "demo": lambda out, **changes: dgcytof.demo(
            out, demo={"samples": 2, "cells": 2000}, **settings, **changes
        ),
        "train": lambda out, **changes: dgcytof.train(gated, out / "model", **settings, **changes),
    }
    return lambda command, out, **changes: commands[command](out, **changes)


OUTPUTS = [
    ("annotate", "counts.csv"),
    ("evaluate", "scores.csv"),
    ("tune", "best.yaml"),
    ("sweep", "sweep.csv"),
    ("demo", "study/samples.csv"),
    ("train", "model"),
]


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_overwrite_refuses_a_foreign_file(run_command, command, name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user data")
    expected = read_visible_files(tmp_path)
    with pytest.raises(OutputError, match=name):
        run_command(command, tmp_path, overwrite=True)
    assert read_visible_files(tmp_path) == expected


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_overwrite_refuses_a_modified_file_and_accepts_a_copy(run_command, command, name, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    run_command(command, original)
    shutil.copytree(original, copy, copy_function=shutil.copy)
    modify_in_place(original / name)
    expected = read_visible_files(original)
    with pytest.raises(OutputError, match=name):
        run_command(command, original, seed=1, overwrite=True)
    assert read_visible_files(original) == expected

    previous = read_visible_files(copy)
    run_command(command, copy, seed=1, overwrite=True)
    assert read_visible_files(copy).keys() == previous.keys() and read_visible_files(copy) != previous


@pytest.mark.parametrize("command", [command for command, _ in OUTPUTS])
def test_an_unwritable_directory_raises_output_error(run_command, command, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="cannot be written"):
        run_command(command, tmp_path / "file" / "out")


def test_demo_never_replaces_a_users_sample_sheet(run_command, tmp_path):
    run_command("demo", tmp_path)
    shutil.copy(tmp_path / "study/cohort/donor_01.fcs", tmp_path / "study/cohort/patient.fcs")
    assert list(run_command("demo", tmp_path).results.run["samples"]) == ["donor_01", "donor_02"]
    (tmp_path / "study/samples.csv").write_text("file_name,sample_id\npatient.fcs,patient\n")
    expected = read_visible_files(tmp_path)
    with pytest.raises(OutputError, match=r"samples\.csv"):
        run_command("demo", tmp_path)
    assert read_visible_files(tmp_path) == expected


def test_demo_keeps_a_users_study_and_results(run_command, study, model, tmp_path):
    patient = tmp_path / "study" / "patient.fcs"
    patient.parent.mkdir()
    shutil.copy(study.files[0], patient)
    run_annotate([patient], model, tmp_path / "results", *NO_DISCOVERY)
    expected = read_visible_files(tmp_path)
    with pytest.raises(OutputError, match="results"):
        run_command("demo", tmp_path, overwrite=True)
    assert read_visible_files(tmp_path) == expected

    shutil.rmtree(tmp_path / "results")
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "notes.txt").write_text("user data")
    expected = read_visible_files(tmp_path)
    run_command("demo", tmp_path, overwrite=True)
    assert expected.items() < read_visible_files(tmp_path).items()


def test_evaluate_never_replaces_its_reference(gated, quick, tmp_path):  # noqa: F811
    gated.to_csv(tmp_path / "scores.csv", index=False)
    expected = read_visible_files(tmp_path)
    with pytest.raises(OutputError, match=r"scores\.csv"):
        dgcytof.evaluate(tmp_path / "scores.csv", tmp_path, overwrite=True, **quick)
    assert read_visible_files(tmp_path) == expected


def test_tune_never_replaces_its_config(run_command, tmp_path):
    config = run_command("tune", tmp_path / "out").config
    (tmp_path / "link.yaml").symlink_to(config)
    expected = read_visible_files(tmp_path)
    with pytest.raises(OutputError, match=r"link\.yaml: this input"):
        run_command("tune", tmp_path / "out", config=tmp_path / "link.yaml", seed=1, overwrite=True)
    assert read_visible_files(tmp_path) == expected


def test_one_command_never_removes_the_output_of_another(run_command, annotated):
    expected = read_visible_files(annotated)
    run_command("evaluate", annotated, overwrite=True)
    assert expected.items() < read_visible_files(annotated).items()


@pytest.mark.parametrize("name", ["clusters.csv", "frequencies.csv"])
def test_an_edited_table_survives_adding_exports(name, study, model, annotated, caplog):
    expected = modify_in_place(annotated / name)
    for export in ("fcs", "csv"):
        run_annotate(study.files[:2], model, annotated, *NO_DISCOVERY, f"export=[{export}]")
        assert (annotated / name).read_bytes() == expected
    assert len([*annotated.glob("fcs/*"), *annotated.glob("csv/*")]) == 4 and name in caplog.text


@pytest.mark.parametrize("overwrite", ["false", "true"])
def test_an_edited_table_blocks_added_files_until_it_is_moved(overwrite, study, model, annotated, tmp_path):
    modify_in_place(annotated / "counts.csv")
    expected = read_visible_files(annotated)
    with pytest.raises(OutputError, match=r"counts\.csv: .*modified"):
        run_annotate(study.files, model, annotated, *NO_DISCOVERY, f"overwrite={overwrite}")
    assert read_visible_files(annotated) == expected
    (annotated / "counts.csv").rename(tmp_path / "counts.csv")
    run_annotate(study.files, model, annotated, *NO_DISCOVERY, f"overwrite={overwrite}")
    assert_same_results(
        annotated, run_annotate(study.files, model, tmp_path / "expected", *NO_DISCOVERY).directory
    )


def test_an_edited_cells_file_is_neither_exported_nor_adopted(study, model, annotated, tmp_path):
    edited = annotated / "cells" / "donor_01.parquet"
    shutil.copy(annotated / "cells" / "donor_02.parquet", edited)
    expected = edited.read_bytes()
    exported = run_annotate(study.files[:2], model, annotated, *NO_DISCOVERY, "export=[medians]").medians
    assert exported.equals(
        run_annotate(study.files[:2], model, tmp_path / "new", *NO_DISCOVERY, "export=[medians]").medians
    )
    run_annotate(study.files[2:], model, annotated, *NO_DISCOVERY, "overwrite=true")
    assert edited.read_bytes() == expected and not (annotated / "cells" / "donor_02.parquet").exists()


def test_files_edited_during_a_run_survive(study, model, annotated, monkeypatch):
    annotate_cohort, expected = annotate_module.annotate_cohort, {}

    def annotate_then_edit(*arguments):
        staged = annotate_cohort(*arguments)
        name = "cells/donor_01.parquet" if expected else "counts.csv"
        expected[name] = modify_in_place(annotated / name)
        return staged

    with monkeypatch.context() as patch:
        patch.setattr(annotate_module, "annotate_cohort", annotate_then_edit)
        with pytest.raises(OutputError, match=r"counts\.csv"):
            run_annotate(study.files, model, annotated, *NO_DISCOVERY)
        (annotated / "counts.csv").rename(annotated / "edited.csv")
        run_annotate(study.files, model, annotated, *NO_DISCOVERY)
    run_annotate(study.files[2:], model, annotated, *NO_DISCOVERY, "overwrite=true")
    assert (annotated / "edited.csv").read_bytes() == expected["counts.csv"]
    assert (annotated / "cells/donor_01.parquet").read_bytes() == expected["cells/donor_01.parquet"]


def test_links_to_results_keep_their_content(study, model, annotated, tmp_path):
    os.link(annotated / "frequencies.csv", tmp_path / "hard_link.csv")
    expected = (tmp_path / "hard_link.csv").read_bytes()
    (annotated / "counts.csv").rename(tmp_path / "counts.csv")
    (annotated / "counts.csv").symlink_to(tmp_path / "counts.csv")
    with pytest.raises(OutputError, match=r"counts\.csv"):
        run_annotate(study.files, model, annotated, *NO_DISCOVERY, "overwrite=true")
    assert (annotated / "counts.csv").is_symlink()
    (annotated / "counts.csv").unlink()
    run_annotate(study.files, model, annotated, *NO_DISCOVERY)
    assert (
        (tmp_path / "hard_link.csv").read_bytes() == expected != (annotated / "frequencies.csv").read_bytes()
    )


def test_a_model_that_was_an_input_is_never_replaced(run_command, study, model, tmp_path):
    trained = run_command("train", tmp_path)
    expected = (tmp_path / "model").stat()
    run_annotate(study.files[:1], trained, tmp_path, *NO_DISCOVERY, "overwrite=true")
    with pytest.raises(OutputError, match="model: "):
        run_annotate(study.files[:1], model, tmp_path, *NO_DISCOVERY, "overwrite=true")
    actual = (tmp_path / "model").stat()
    assert (actual.st_ino, actual.st_mtime_ns) == (expected.st_ino, expected.st_mtime_ns)


@pytest.mark.parametrize("target_exists", [True, False])
def test_save_model_never_replaces_a_symbolic_link(target_exists, model, model_path, tmp_path):
    (tmp_path / "link").symlink_to(model_path if target_exists else tmp_path / "missing")
    with pytest.raises(OutputError, match="link: "):
        dgcytof.save_model(model, tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink()


def test_write_panel_never_replaces_an_edited_panel(study, tmp_path):
    path = tmp_path / "panel.csv"
    for _ in range(2):
        dgcytof.inspect(study.files[0], write_panel=path, overwrite=True)
    expected = modify_in_place(path)
    with pytest.raises(OutputError, match=r"panel\.csv"):
        dgcytof.inspect(study.files[0], write_panel=path, overwrite=True)
    assert path.read_bytes() == expected
