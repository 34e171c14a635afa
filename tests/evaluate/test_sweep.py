"""`--multirun`: a directory per job, one table, and shared work done once."""

import json
import subprocess
import sys

import pandas as pd
import pytest

import dgcytof
from dgcytof.cli import main
from dgcytof.io.gates import reference as readers
from dgcytof.io.model_file import compute_model_id
from dgcytof.workflows import sweep


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *args, **keywords: calls.append(1) or original(*args, **keywords)
    )
    return calls


def test_train_reads_once_and_trains_each_different_model_once(
    gated, quick, trainings, tmp_path, monkeypatch
):
    single_run = dgcytof.train(gated, seed=1, **quick)
    networks_per_model, reads = len(trainings), count_calls(monkeypatch, readers, "read_reference")
    result = dgcytof.sweep("train", gated, tmp_path, overrides=["seed=0,1", "batch=auto,none"], **quick)
    assert (len(reads), len(trainings)) == (1, 3 * networks_per_model)
    ids = [compute_model_id(dgcytof.load_model(tmp_path / job / "model")) for job in result.table["job"]]
    assert ids[0] == ids[1] != ids[2] == ids[3] == compute_model_id(single_run)
    assert pd.read_csv(tmp_path / "sweep.csv")["seed"].tolist() == [0, 0, 1, 1]


def test_evaluate_shares_its_models_and_matches_a_single_run(gated, quick, trainings):
    result = dgcytof.sweep(
        "evaluate", gated, overrides=["batch=populations,none", "evaluate.folds=2"], **quick
    )
    assert len(trainings) == 2
    single_run = dgcytof.evaluate(gated, batch="none", evaluate={"folds": 2}, **quick)
    assert (
        result.table.set_index("batch").loc["none", list(single_run.headline)].to_dict()
        == single_run.headline
    )


def test_annotate_opens_its_inputs_once(study, model_path, results, quick, tmp_path, monkeypatch, capsys):
    quick["workers"] = 2
    opens = count_calls(monkeypatch, sweep, "open_samples")
    arguments = [
        "annotate",
        str(study.files[0]),
        "--model",
        str(model_path),
        "--out",
        str(tmp_path),
        "--multirun",
    ]
    assert (
        main(
            [*arguments, "batch=none,auto", *(f"{key}={quick[key]}" for key in quick if "method" not in key)]
        )
        == 0
    )
    assert len(opens) == 1
    for batch in ("none", "auto"):
        assert dgcytof.Results(tmp_path / f"batch={batch}").run["settings"]["batch"] == batch
    actual, single_run = (
        run.cells(study.files[0].stem) for run in (dgcytof.Results(tmp_path / "batch=auto"), results)
    )
    assert actual[["best_match", "novelty"]].equals(single_run[["best_match", "novelty"]])
    assert pd.read_csv(tmp_path / "sweep.csv")["events"].tolist() == [5000, 5000]
    assert "batch=none" in capsys.readouterr().out


def test_a_script_with_no_main_guard_gets_the_same_scores_from_worker_processes(gated, quick, tmp_path):
    quick["evaluate.folds"] = 2
    parallel_settings = quick | {"workers": 2}
    gated.to_parquet(tmp_path / "gated.parquet")
    (tmp_path / "script.py").write_text(
        "import dgcytof\nprint('started')\n"
        f"dgcytof.sweep('evaluate', 'gated.parquet', 'out', overrides=['seed=0,1'], **{parallel_settings})"
    )
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "started\n", "")
    parallel_metrics = json.loads((tmp_path / "out" / "seed=1" / "metrics.json").read_text())
    assert parallel_metrics == dgcytof.evaluate(tmp_path / "gated.parquet", seed=1, **quick).metrics


def test_a_job_that_fails_is_named_and_the_others_finish(gated, quick, tmp_path):
    (tmp_path / "cofactor=10").write_text("in the way")
    result = dgcytof.sweep("train", gated, tmp_path, overrides=["cofactor=10,5"], **quick)
    assert not result.ok
    assert "is a file" in result.table["error"][0]
    assert (tmp_path / "cofactor=5" / "model").exists()


def test_a_bad_value_stops_the_sweep_before_any_work(gated, tmp_path):
    with pytest.raises(dgcytof.SettingsError, match="batch=nope"):
        dgcytof.sweep("train", gated, tmp_path / "out", overrides=["batch=none,nope"])
    assert not (tmp_path / "out").exists()
