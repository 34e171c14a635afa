"""Stopped, failed and growing runs end with the results of an uninterrupted one."""

import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dgcytof.core.errors import InputError, OutputError
from dgcytof.results import Results
from tests.annotate.runs import (
    NO_DISCOVERY,
    assert_same_results,
    inject_fault,
    open_inputs,
    read_visible_files,
    run_annotate,
)

SCRIPT = """
import os, pickle, signal, sys
from tests.annotate.runs import run_annotate
samples, model, out = pickle.load(sys.stdin.buffer)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
{prelude}
run_annotate(samples, model, out, "workers=1")
"""
KILL_WHILE_PUBLISHING = """
move = os.replace
def move_then_die(source, target):
    move(source, target)
    if str(target).startswith(str(out / "cells")):
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = move_then_die
"""


def run_in_new_process(samples, model, out, prelude=""):
    return subprocess.run(
        [sys.executable, "-c", SCRIPT.format(prelude=prelude)],
        input=pickle.dumps((samples, model, out)),
        capture_output=True,
        cwd=Path(__file__).parents[2],
    )


def assert_unfinished(out):
    assert not (out / "run.json").exists() and not (out / "frequencies.csv").exists()
    with pytest.raises(InputError, match="has not finished"):
        Results(out)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_process_resumes(stop, uneven_study, baseline, model, tmp_path, labelled_sizes):
    out = tmp_path / "out"
    samples = inject_fault(open_inputs(uneven_study.files, model, tmp_path), 1, stop, at=400_000)
    assert run_in_new_process(samples, model, out).returncode == -stop
    assert_unfinished(out)
    run_annotate(uneven_study.files, model, out, "overwrite=true")
    assert_same_results(out, baseline.directory)
    assert sum(labelled_sizes) == 265_000 + 800 + 6000
    assert sorted(os.listdir(out / ".dgcytof")) == ["annotate.json", "checkpoints", "inputs.json", "lock"]


def test_a_kill_while_publishing_leaves_nothing_that_looks_finished(
    uneven_study, baseline, model, tmp_path, labelled_sizes
):
    out = tmp_path / "out"
    run_annotate(uneven_study.files[2:], model, out)
    assert (
        run_in_new_process(uneven_study.files, model, out, KILL_WHILE_PUBLISHING).returncode
        == -signal.SIGKILL
    )
    assert_unfinished(out)
    labelled_sizes.clear()
    run_annotate(uneven_study.files, model, out)
    assert_same_results(out, baseline.directory)
    assert labelled_sizes == []


@pytest.mark.parametrize(
    "writer", ["dgcytof.execution.checkpoints.CheckpointStore.save", "pyarrow.output_stream", "os.link"]
)
def test_a_full_disk_is_named_and_the_run_resumes(writer, study, model, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    out, expected = (
        tmp_path / "out",
        run_annotate(study.files, model, tmp_path / "expected", *NO_DISCOVERY).directory,
    )
    run_annotate(study.files[:1], model, out, *NO_DISCOVERY)
    before = read_visible_files(out)
    with monkeypatch.context() as patch:
        patch.setattr(writer, raise_disk_full)
        if writer == "os.link":  # A file that cannot be linked is written again.
            run_annotate(study.files, model, out, *NO_DISCOVERY)
        else:
            with pytest.raises(OutputError, match=r"no space left.*same command"):
                run_annotate(study.files, model, out, *NO_DISCOVERY)
            assert read_visible_files(out) == before
    run_annotate(study.files, model, out, *NO_DISCOVERY)
    assert_same_results(out, expected)


def test_added_files_are_the_only_ones_classified(uneven_study, baseline, model, tmp_path, labelled_sizes):
    run_annotate(uneven_study.files[:2], model, tmp_path)
    labelled_sizes.clear()
    run_annotate(uneven_study.files, model, tmp_path)
    assert_same_results(tmp_path, baseline.directory)
    assert sum(labelled_sizes) == 6800


def test_an_added_file_relabels_its_batch_alone(uneven_study, model, tmp_path):
    first, _, _, shifted = open_inputs(uneven_study.files, model, tmp_path)
    samples = [
        replace(first, batch="a"),
        replace(shifted, batch="b"),
        replace(shifted, name="again", batch="b"),
        replace(first, name="late", batch="b"),
    ]
    before = run_annotate(samples[:3], model, tmp_path / "out", *NO_DISCOVERY)
    untouched, scores = before.cells_path("donor_01").stat(), before.cells("again").confidence
    after = run_annotate(samples, model, tmp_path / "out", *NO_DISCOVERY)
    assert_same_results(
        after.directory, run_annotate(samples, model, tmp_path / "at_once", *NO_DISCOVERY).directory
    )
    assert after.cells_path("donor_01").stat().st_mtime_ns == untouched.st_mtime_ns
    assert not after.cells("again").confidence.equals(scores)


def test_an_anchor_alone_decides_its_batchs_correction(uneven_study, baseline, model, tmp_path):
    first, _, _, shifted = open_inputs(uneven_study.files, model, tmp_path)
    samples = [replace(first, batch="b"), replace(shifted, batch="b", anchor=True)]
    actual = run_annotate(samples, model, tmp_path / "out", *NO_DISCOVERY)
    assert actual.correction("donor_01").to_json() == baseline.correction("donor_04").to_json()


def test_a_finished_run_is_unchanged_or_repaired(study, model, tmp_path, labelled_sizes):
    actual = run_annotate(study.files, model, tmp_path, *NO_DISCOVERY, "export=[fcs]")
    before = read_visible_files(tmp_path)
    labelled_sizes.clear()
    run_annotate(study.files, model, tmp_path, *NO_DISCOVERY, "export=[fcs]", "workers=1")
    assert read_visible_files(tmp_path) == before and labelled_sizes == []

    actual.cells_path("donor_02").unlink()
    for index, checkpoint in enumerate(sorted((tmp_path / ".dgcytof" / "checkpoints").iterdir())):
        data = checkpoint.read_bytes()
        checkpoint.write_bytes(data[:-5] if index % 2 else bytes(len(data)))
    run_annotate(study.files, model, tmp_path, *NO_DISCOVERY)
    assert {**read_visible_files(tmp_path), Path("run.json"): None} == {**before, Path("run.json"): None}

    shutil.rmtree(tmp_path / ".dgcytof")
    with pytest.raises(OutputError, match="seed=0, not 1"):
        run_annotate(study.files, model, tmp_path, *NO_DISCOVERY, "seed=1")


def test_an_edit_anywhere_in_a_file_is_noticed(study, model, tmp_path, caplog):
    file = Path(shutil.copy(study.files[0], tmp_path))
    before = run_annotate([file], model, tmp_path / "out", *NO_DISCOVERY).cells(file.stem)
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 1000] = bytes(1000)
    file.write_bytes(data)
    after = run_annotate([file], model, tmp_path / "out", *NO_DISCOVERY)
    assert not after.cells(file.stem).equals(before) and "labelled afresh: donor_01" in caplog.text
    assert_same_results(
        after.directory, run_annotate([file], model, tmp_path / "fresh", *NO_DISCOVERY).directory
    )


def test_a_file_that_fails_late_costs_the_others_nothing(uneven_study, baseline, model, tmp_path):
    out, samples = tmp_path / "out", open_inputs(uneven_study.files, model, tmp_path)
    actual = run_annotate(inject_fault(samples, 1, "the disk is gone", at=400_000), model, out)
    assert (
        list(actual.failed) == ["donor_02"] and "donor_02.fcs: the disk is gone" in actual.failed["donor_02"]
    )
    assert actual.samples.set_index("sample").error.dropna().to_dict() == {
        "donor_02": "donor_02.fcs: the disk is gone"
    }
    assert_same_results(out, run_annotate(samples[:1] + samples[2:], model, tmp_path / "others").directory)
    assert run_annotate(samples, model, out).failed == {}
    assert_same_results(out, baseline.directory)


def test_failures_never_cost_earlier_results(study, model, tmp_path):
    out, samples = tmp_path / "out", open_inputs(study.files, model, tmp_path)
    with pytest.raises(InputError, match=r"No sample could be read(.|\n)*donor_01.*\n.*donor_02"):
        run_annotate(inject_fault(inject_fault(samples[:2], 0, "gone"), 1, "gone"), model, out, *NO_DISCOVERY)
    run_annotate(samples[:2], model, out, *NO_DISCOVERY)
    before = read_visible_files(out)
    shutil.rmtree(out / ".dgcytof" / "checkpoints")
    with pytest.raises(InputError, match=r"earlier results in .* are unchanged"):
        run_annotate(inject_fault(samples, 0, "gone"), model, out, *NO_DISCOVERY)
    assert read_visible_files(out) == before
