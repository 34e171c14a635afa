"""The baselines do the work that they claim to, and the speed benchmarks measure what they name."""

import json
import zipfile
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from scipy.stats import rankdata
from threadpoolctl import threadpool_limits

import dgcytof
from benchmarks import backgating, cleaning, commands, exports, plain_script, readers, scales, tuned_script
from benchmarks.common.tables import format_table, load_tables
from benchmarks.gpu_machine.__main__ import STEP_TIMEOUTS, Runner
from benchmarks.gpu_machine.bundle import unpack_packages
from benchmarks.kernel_speed import __main__ as kernel_speed
from benchmarks.throughput import __main__ as throughput
from benchmarks.throughput.ratios import compare_runs
from benchmarks.throughput.workspace import Workspace
from dgcytof.conf.settings import Settings
from dgcytof.io.gates.reference import read_reference
from dgcytof.simulate import write_study


@threadpool_limits.wrap(limits=1)  # Torch's threads wait for each other on a busy machine.
def test_plain_and_tuned_scripts_give_the_same_correct_labels(study, tmp_path):
    gated = read_reference([study.reference], Settings())
    channels = [channel.name for channel in gated.markers]
    model = plain_script.train(gated.values, gated.label, channels, list(gated.populations), batch_count=200)
    plain_script.annotate(study.files[:1], model, tmp_path)
    expected = pd.read_parquet(tmp_path / "donor_01.parquet")
    populations = expected.population.astype(object)
    assert np.mean(populations == np.array(study.populations)[study.truth["donor_01"]]) > 0.85
    assert 0 < populations.isna().mean() <= 0.05
    for use_log in (False, True):
        tuned_script.annotate_file(study.files[0], model, tmp_path / "tuned.parquet", use_log)
        actual = pd.read_parquet(tmp_path / "tuned.parquet")
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)
        assert np.mean(actual.population.astype(object).fillna("") == populations.fillna("")) > 0.999


def test_ranks_by_sorting_equal_scipys():
    cells = np.random.default_rng(0).poisson(1, (50, 13)).astype(np.float32)
    actual = plain_script.compute_ranks_by_sorting(torch.from_numpy(cells))
    np.testing.assert_array_equal(actual, rankdata(cells, axis=1))


def test_ratio_is_the_median_over_pairs_in_alternating_order():
    calls, seconds = [], {"a": iter([2, 9, 6]), "b": iter([1, 1, 2])}

    def run(name):
        calls.append(name)
        return {"Cells": 1, "Seconds": next(seconds[name]), "CPU seconds": 1}

    row = compare_runs("a, b", "", lambda: run("a"), lambda: run("b"), 3)
    assert (row["Ratio"], row["Range"], "".join(calls)) == (3, "2.00 to 9.00", "abbaab")


def test_tables_round_numbers_and_omit_details():
    rows = [{"Cells": 12345, "Macro F1": 0.99701, "pairs": []}, {"Cells": 7, "Seconds": 0.012345}]
    assert format_table(rows).splitlines()[2:] == ["| 12,345 | 0.9970 |  |", "| 7 |  | 0.0123 |"]


def test_split_and_parquet_cohorts_hold_the_same_cells(tmp_path):
    config = {"work": str(tmp_path), "file_size": 300, "scale": 1, "distinct_files": 2, "markers": 13}
    workspace = Workspace(OmegaConf.create(config))
    cohort = workspace.get_cohort(3)
    assert len({path.stat().st_ino for path in cohort.iterdir()}) == 2
    cohorts = cohort, workspace.get_split_cohort(cohort, 7), workspace.get_parquet_cohort(cohort)
    assert [len(list(directory.iterdir())) for directory in cohorts] == [3, 7, 3]
    expected, *others = (
        np.vstack([dgcytof.read(path) for path in sorted(item.iterdir())]) for item in cohorts
    )
    for actual in others:
        np.testing.assert_array_equal(actual, expected)


def test_throughput_command_writes_tables_and_a_plot(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- files -->\nkept\n<!-- end -->\n<!-- ratios -->\nstale\n<!-- end -->\n")
    sizes = ["file_size=2000", "pairs=1", "distinct_files=2", "files.parquet=2", "files.cells=[3]"]
    settings = "overrides=['method.network.batches=200','report.enabled=false','discovery.enabled=false']"
    arguments = [
        f"out='{tmp_path}'",
        f"page='{page}'",
        *sizes,
        settings,
        "devices=[cpu]",
        "pairwise_cells=[600]",
    ]
    throughput.main([*arguments, "studies=[parquet,cells,devices]", "files.devices=[5]"])
    throughput.main([*arguments, "studies=[calibration,host,on_device]"])
    tables = load_tables(tmp_path / "throughput")
    assert [tables[name][0]["Cells"] for name in ("parquet", "cells", "devices")] == [4000, 6000, 10_000]
    assert 0.05 < tables["cells"][0]["Peak GB"] < 2 and tables["devices"][0]["stages"]["label"] > 0
    assert tables["calibration"][0]["Same result, %"] == 100
    *steps, total = (row["Million cells per CPU second"] for row in tables["host"])
    assert 1 / total == pytest.approx(sum(1 / rate for rate in steps))
    assert "kept" in page.read_text() and "stale" not in page.read_text() and "Parquet" in page.read_text()
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")


def test_kernel_benchmark_runs(model_path, tmp_path):
    kernel_speed.main(["--cells=2048", f"--model={model_path}", f"--out={tmp_path / 'kernels'}"])
    tables = load_tables(tmp_path / "kernels")
    assert tables["labelling"][0]["Nanoseconds a cell"] > 0
    assert [row["Markers"] for row in tables["ranks"]] == [13, 32, 64]


def test_bundle_unpacks_only_missing_distributions(tmp_path):
    for name in ("numpy", "absent_package"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    unpack_packages(tmp_path, tmp_path / "site")
    assert sorted(path.name for path in (tmp_path / "site").iterdir()) == [
        "absent_package",
        "dgcytof",
        "tests",
    ]
    assert (tmp_path / "site/dgcytof/conf/method/paper.yaml").is_file()


def test_gpu_runner_continues_after_a_timeout_and_a_failure(tmp_path, monkeypatch):
    commands = {
        "doctor": ["timeit", "import time; time.sleep(60)"],
        "tests": ["absent_module"],
        "ranks": ["this"],
    }
    monkeypatch.setattr(Runner, "build_arguments", lambda self, name: commands[name])
    monkeypatch.setitem(STEP_TIMEOUTS, "doctor", 0.5)
    runner = Runner(Namespace(work=tmp_path, out=tmp_path / "out", minutes=2, timeout_factor=1))
    assert not runner.run_steps(list(commands))
    steps = json.loads((tmp_path / "out/summary.json").read_text())["steps"]
    assert [row["Outcome"] for row in steps] == ["timeout", "exit status 1", "ok"]


def read_printed_rows(capsys):
    """Return the cells of each row of the printed Markdown tables."""
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|"]


def test_reader_benchmark_covers_every_format(capsys):
    readers.main(["--cells=200", "--files=3"])
    assert [row[0] for row in read_printed_rows(capsys)[2:]] == [
        "fcs",
        "parquet",
        "csv",
        "h5ad",
        "3 FCS headers",
    ]


def test_export_benchmark_covers_every_export(capsys):
    exports.main(["--events=300"])
    expected = ["FCS", "CSV", "h5ad", "h5ad with UMAP", "medians"]
    assert [row[0] for row in read_printed_rows(capsys)[2:]] == expected


def test_command_benchmark_times_the_selected_steps(capsys):
    assert not commands.main(["--sizes=small", "--cold", "--only", "preprocess", "read"])
    rows = read_printed_rows(capsys)[2:]
    assert [row[0] for row in rows] == ["`preprocess`, all three steps", "`read(one file)`"]
    assert all(float(cell) > 0 for cell in [*rows[0][1:], rows[1][-1]])


def test_backgating_benchmark_times_each_part(study, model):
    assert all(value > 0 for value in backgating.measure_cohort(study.cohort, model).values())


def test_cleaning_benchmark_counts_simulated_artifacts(tmp_path):
    classifier = cleaning.create_classifier()
    study = write_study(tmp_path, cells=[5000], reference_cells=100, artifact_fraction=0.2)
    batch = classifier.load_batch([cleaning.read_with_rules(study.files[0], classifier)])
    is_removed = classifier.label_on_host(batch).reason > 0
    assert np.mean(is_removed == (study.truth["donor_01"] < -1)) > 0.97


def test_scale_benchmark_stops_other_scales_only(simulated_data):
    rows = scales.measure_study(simulated_data / "labelled/levine32.parquet", with_labels=False)
    stopped = pd.DataFrame(rows).groupby("input")["stopped"].mean()
    assert (stopped["another sample"], stopped["cofactor x 100"]) == (0, 1)
