"""The command as a user types it."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dgcytof import api
from dgcytof.cli import main
from dgcytof.cli.arguments import parse_arguments
from dgcytof.cli.commands import COMMANDS
from dgcytof.core.errors import InputError

FAST = ["discovery.enabled=false", "report.enabled=false", "device=cpu"]


def test_help_loads_no_heavy_library():
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dgcytof", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(name in completed.stdout for name in COMMANDS)
    loaded = {line.rsplit("|", 1)[-1].strip() for line in completed.stderr.splitlines()}
    assert "dgcytof.api" in loaded
    assert not loaded & {"numpy", "hydra", "omegaconf", "yaml", "rich", "numba", "torch", "pandas"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    example = capsys.readouterr().out.split("example:")[1].split("\n")[1].split()
    assert parse_arguments(example[1:]).command == name


@pytest.mark.parametrize(
    "line",
    [
        "a.fcs b.fcs --model m --out o seed=1 batch=none",
        "seed=1 --out o a.fcs --model=m batch=none b.fcs",
        "--model m a.fcs seed=1 b.fcs --out o batch=none",
    ],
)
def test_arguments_and_settings_come_in_any_order(line):
    invocation = parse_arguments(["annotate", *line.split()])
    assert invocation.arguments["inputs"] == [Path("a.fcs"), Path("b.fcs")]
    assert (invocation.arguments["model"], invocation.arguments["out"]) == ("m", "o")
    assert invocation.overrides == ["seed=1", "batch=none"]


def test_paths_that_look_like_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = ["seed=0", "batch=1", "day=2,é (copy)"]
    for name in directories:
        Path(name).mkdir()
    invocation = parse_arguments(
        ["inspect", *directories, "dose=missing.fcs", "seed=0", "scheduler=tcp://127.0.0.1:1", "sede=1"]
    )
    assert list(map(str, invocation.arguments["inputs"])) == [*directories, "dose=missing.fcs"]
    assert invocation.overrides == ["seed=0", "scheduler=tcp://127.0.0.1:1", "sede=1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("anotate x", "Did you mean annotate?"),
        ("", "commands:"),
        ("train --out m seed=1", "required: REFERENCE"),
        ("train gates", "required: --out"),
        ("doctor cuda", "key=value"),
        ("train gates --out m --seed 1", "written seed=VALUE"),
        ("train gates --out m --overwrite", "written overwrite=true"),
        ("annotate a --model m --out o samples=sheet.csv", "written --samples VALUE"),
    ],
)
def test_malformed_command_line_prints_usage(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("a\x1b[2J.fcs: cut off"), 1, r"error: a\x1b[2J.fcs: cut off"),
        (OSError(errno.ENOSPC, "No space left on device", "out/x"), 1, "out/x: No space left on device"),
        (MemoryError(), 1, "Out of memory"),
        (KeyboardInterrupt(), 130, "same command to resume"),
    ],
)
def test_error_prints_one_line(error, status, message, monkeypatch, capsys):
    def fail(**_):
        raise error

    monkeypatch.setattr(api, "annotate", fail)
    assert main(["annotate", "x", "--model", "m", "--out", "o"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("directory_exists", [False, True])
def test_model_path_with_a_trailing_slash_is_rejected(directory_exists, study, tmp_path, capsys):
    if directory_exists:
        (tmp_path / "models").mkdir()
    assert main(["train", str(study.reference), "--out", f"{tmp_path}/models/"]) == 1
    assert f"Try --out {tmp_path}/models/model" in capsys.readouterr().err
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_settings_are_listed_as_they_would_be_used(capsys):
    assert main(["settings", "method=paper", "seed=7"]) == 0
    overrides = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"method=paper", "method.calibration.against=cohort", "seed=7"} <= set(overrides)


def test_annotate_accepts_special_characters_and_keeps_another_runs_results(
    study, model_path, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(study.files[0], "dose=5,é [1].fcs")
    line = ["annotate", "dose=5,é [1].fcs", "--model", str(model_path), "--out", "out=1,ü", *FAST]
    assert main([*line, "--quiet"]) == 0
    assert capsys.readouterr().out == ""
    run = Path("out=1,ü/run.json").read_bytes()
    assert list(json.loads(run)["samples"]) == ["dose=5,é [1]"]
    assert main([*line, "batch=none"]) == 1
    assert "overwrite=true" in capsys.readouterr().err
    assert Path("out=1,ü/run.json").read_bytes() == run


def test_a_sample_that_fails_late_sets_the_status(study, model_path, tmp_path, monkeypatch, capsys):
    from dgcytof.workflows.annotate import run

    cohort, open_samples = shutil.copytree(study.cohort, tmp_path / "cohort"), run.open_samples

    def open_then_delete_one(*arguments, **keywords):
        samples = open_samples(*arguments, **keywords)
        monkeypatch.setattr("dgcytof.io.run_signature.compute_sample_identity", lambda sample: sample.name)
        (cohort / study.files[1].name).unlink()
        return samples

    monkeypatch.setattr(run, "open_samples", open_then_delete_one)
    assert (
        main(["annotate", str(cohort), "--model", str(model_path), "--out", str(tmp_path / "o"), *FAST]) == 1
    )
    assert study.files[1].stem in capsys.readouterr().err
    assert len(list((tmp_path / "o" / "cells").iterdir())) == len(study.files) - 1


def test_a_list_option_keeps_a_path_that_resembles_a_setting():
    tokens = ["compare", "results", "--by", "dose", "--out", "out", "--inputs", "dose=5.fcs", "seed=1"]
    invocation = parse_arguments(tokens)
    assert invocation.arguments["inputs"] == ["dose=5.fcs"] and invocation.overrides == ["seed=1"]
