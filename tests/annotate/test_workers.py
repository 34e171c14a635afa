"""The same results from threads, processes and Dask, whatever becomes of a worker."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from dgcytof.core.errors import DgcytofError, SettingsError
from dgcytof.execution import factory, partitions
from dgcytof.io.stored import read_stored_values
from tests.annotate.runs import assert_same_results, inject_fault, open_inputs, run_annotate


def test_threads_chunks_and_the_order_of_inputs_change_nothing(uneven_study, baseline, model, tmp_path):
    run_annotate(uneven_study.files[::-1], model, tmp_path, "workers=3", "chunk_size=7001")
    assert list(run_annotate(uneven_study.files, model, tmp_path).samples["sample"]) == list(
        uneven_study.truth
    )
    assert_same_results(tmp_path, baseline.directory)


def test_calibration_against_the_cohort_depends_on_no_executor_or_checkpoint(
    study, model, tmp_path, monkeypatch
):
    method = model.settings["method"] | {"calibration": {"against": "cohort", "rounds": 5}}
    thresholds = replace(model.thresholds, novelty=0.7)  # Enough cells are set aside for several rounds.
    paper = replace(model, thresholds=thresholds, settings=model.settings | {"method": method})
    expected = run_annotate(study.files, paper, tmp_path / "expected", "workers=1")
    assert len(expected.run["calibration"]["returned"]) > 1 and len(expected.clusters)
    monkeypatch.setattr(partitions, "_MIN_TASK_EVENTS", 1000)
    run_annotate(study.files[::2], paper, tmp_path / "extended", "workers=3", "chunk_size=777")
    run_annotate(study.files, paper, tmp_path / "extended", "workers=3", "chunk_size=777")
    run_annotate(study.files, paper, tmp_path / "dask", "workers=2", "scheduler=local")
    for name in ("extended", "dask"):
        assert_same_results(tmp_path / name, expected.directory)


def test_parquet_row_groups_change_nothing(uneven_study, baseline, model, tmp_path):
    table = tmp_path / "donor_02.parquet"
    read_stored_values(uneven_study.files[1]).to_parquet(table, row_group_size=520_000)
    actual = run_annotate([table], model, tmp_path / "out", "discovery.enabled=false")
    assert pq.read_metadata(actual.cells_path("donor_02")).row_group(0).num_rows == 520_000
    # The table lacks the label that marks the viability channel, so it keeps the dead cells.
    expected = baseline.cells("donor_02").query("reason != 'dead'")[["best_match", "confidence", "novelty"]]
    assert actual.cells("donor_02").loc[expected.index, list(expected)].equals(expected)


def test_a_killed_dask_worker_changes_nothing(uneven_study, baseline, model, tmp_path):
    killed = tmp_path / "killed"
    samples = inject_fault(
        open_inputs(uneven_study.files, model, tmp_path), 1, signal.SIGKILL, at=400_000, once=killed
    )
    actual = run_annotate(samples, model, tmp_path / "out", "scheduler=local", "workers=2")
    assert int(killed.read_text()) != os.getpid() and actual.run["devices"]["workers"] == "2 Dask workers"
    assert_same_results(actual.directory, baseline.directory)


def test_many_small_files_get_processes_and_survive_losing_one(
    uneven_study, baseline, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(factory, "_MIN_FILES_PER_PROCESS", 2)
    monkeypatch.setattr(factory, "_SMALL_FILE_EVENTS", 10**6)
    samples = inject_fault(
        open_inputs(uneven_study.files, model, tmp_path), 1, signal.SIGKILL, 400_000, tmp_path / "killed"
    )
    with pytest.raises(DgcytofError, match="worker process was killed"):
        run_annotate(samples, model, tmp_path / "out", "workers=2")
    assert (
        run_annotate(samples, model, tmp_path / "out", "workers=2").run["devices"]["workers"] == "2 processes"
    )
    assert_same_results(tmp_path / "out", baseline.directory)


def test_a_plain_run_loads_no_heavy_library(study, model_path, baseline, tmp_path):
    script = (
        "import sys, dgcytof; dgcytof.annotate(*sys.argv[1:], device='cpu', report={'enabled': False},"
        "discovery={'enabled': False}); print({'pandas', 'torch', 'dask', 'sklearn', 'scipy.stats', 'hydra'}"
        " & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, study.cohort, model_path, tmp_path]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).strip() == "set()"


def test_a_bad_address_names_the_fix(study, model, tmp_path):
    with pytest.raises(SettingsError, match="scheduler=local"):
        run_annotate(study.files, model, tmp_path / "out", "scheduler=nonsense://127.0.0.1")
    assert not (tmp_path / "out").exists()
