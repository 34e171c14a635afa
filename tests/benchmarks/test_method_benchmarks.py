"""The scores agree with cases worked by hand, and each benchmark runs on simulated data."""

import re
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import ablation, batches, broken_samples, derived_labels, promote
from benchmarks.accuracy import __main__ as accuracy
from benchmarks.accuracy import discovery, donors, single_sample
from benchmarks.common import datasets
from benchmarks.common.tables import load_tables
from benchmarks.common.trials import TrialContext
from benchmarks.paper import __main__ as paper
from benchmarks.paper import flowsom_comparison

SPLIT = "levine32: H1"
SETTINGS = ("method.network.batches=150", "discovery.pool=500")


@pytest.fixture
def run_parts(simulated_data, tmp_path, monkeypatch):
    """Return a function that runs a benchmark's parts, with one large population and small cohorts."""
    monkeypatch.setattr(datasets, "MIN_TEST_CELLS", 900)
    monkeypatch.setattr(batches, "_MIN_POPULATION_CELLS", 600)
    monkeypatch.setattr(single_sample, "BASELINES", ("LDA",))
    monkeypatch.setattr(broken_samples, "_RANDOM_SWAP_COUNT", 1)
    monkeypatch.setattr(broken_samples, "_VARIANT_COUNT", 1)
    monkeypatch.setattr(donors, "_LIGHTGBM_ROUNDS", 30)
    for cohort, sizes in zip(discovery.RARE_COHORTS, [(100, 1, 3000), (100, 3, 1000)], strict=True):
        monkeypatch.setitem(discovery.RARE_COHORTS, cohort, sizes)

    def run(benchmark, only, *parts):
        paths = [f"--data={simulated_data}", f"--work={simulated_data / 'work'}", f"--out={tmp_path / 'out'}"]
        options = ["--seeds=1", "--processes=1", "--only", only, "--overrides", *SETTINGS]
        benchmark.main([*paths, *options, "--parts", *parts])
        return load_tables(tmp_path / "out")

    return run


def test_error_rate_and_frequency_errors():
    labels = pd.DataFrame(
        {
            "sample": ["a", "a", "a", "a", "b", "b"],
            "expected": ["T", "T", "B", "ungated", "T", "ungated"],
            "predicted": ["T", "novel", "withheld", "ungated", "T", "ungated"],
        }
    )
    assert donors.compute_error_rate(labels) == (50 + 0) / 2
    assert donors.compute_frequency_errors(labels) == {"absolute": [25, 25, 0], "relative": [100, 50, 0]}


def test_best_cluster_must_exceed_an_f1_of_one_half():
    labels = pd.DataFrame(
        {"label": list("AAAABB"), "cluster": [*["subset_1"] * 3, None, "subset_1", "novel_1"]}
    )
    row = discovery.score_best_cluster(labels, "A")
    assert (row["Found, %"], row["As subset, %"], row["As novel, %"], row["Cluster F1"]) == (
        100,
        100,
        0,
        0.75,
    )
    assert discovery.score_best_cluster(labels[1:5].assign(label=list("ABBB")), "A")["Found, %"] == 0


def test_cached_file_is_written_once_per_key(tmp_path):
    context, writes = TrialContext(tmp_path, tmp_path, "key"), []
    for key in (1, 2, 1):
        path = context.get_cached_file("cache", key, lambda path: writes.append(path.write_text("content")))
    assert (len(writes), path.read_text()) == (2, "content")


def test_accuracy_on_other_donors(run_parts):
    tables = run_parts(accuracy, SPLIT, "donors", "hidden_donors")
    row, mean = tables["donors"]
    assert row["Wrong, %"] < 5 and 0 < row["LightGBM wrong, %"] < 5
    assert mean["Ratio"] == pytest.approx(row["Wrong, %"] / row["LightGBM wrong, %"])
    assert tables["hidden_donors"][0]["Found, %"] == 100


def test_accuracy_on_one_sample(run_parts):
    tables = run_parts(accuracy, "levine13", "classify", "hide", "blank", "inflate")
    assert [row["Method"] for row in tables["classify"]] == ["default", "paper", "LDA"]
    assert tables["classify"][0]["Weighted F1"] > 0.95
    assert len(tables["hide"]) == 4 and tables["hide"][0]["Found, %"] == tables["blank"][0]["Found, %"] == 100
    assert tables["inflate"][0]["Worst error, %"] < 5


def test_batches(run_parts):
    tables = run_parts(batches, "levine13", "shifted", "decisions", "multicenter")
    decisions = {row["Sample"]: row for row in tables["decisions"]}
    assert decisions["unchanged"]["Corrected, %"] == 0
    assert decisions["noise"]["Withheld, %"] + decisions["noise"]["Stopped, %"] == 100
    assert tables["shifted"][0]["Raised: difference kept, %"] == pytest.approx(100, abs=0.1)
    runs = {row["Run"]: row for row in tables["multicenter"]}
    assert (runs["batch=none"]["Batch2 corrected, %"], runs["batch=populations"]["Batch2 corrected, %"]) == (
        0,
        100,
    )


def test_broken_samples(run_parts):
    tables = run_parts(broken_samples, SPLIT, "faults")
    faults = {row["Fault"]: row for row in tables["broken samples"]}
    assert faults["zero"]["Samples"] == 13 and faults["CD4 and CD8 swapped"]["Its markers named, %"] == 100
    assert tables["sound samples"][0]["Flagged, %"] == 0


def test_promote(run_parts, monkeypatch):
    monkeypatch.setattr(promote, "_MIN_POPULATION_CELLS", 1500)
    (row,) = run_parts(promote, "levine13", "hidden")["hidden"]
    assert row["Its F1"] > 0.9


def test_derived_labels(run_parts, monkeypatch):
    monkeypatch.setitem(derived_labels.T_CELL_PATTERNS, "levine13", ("CD[48] T", "Naive CD8"))
    tables = run_parts(derived_labels, "levine13", "without", "parents")
    (without,), (parents,) = tables["without"], tables["parents"]
    assert without["Wrong, full panel (%)"] < without["Wrong, --without (%)"] < 2
    assert parents["Sum of the children"] < parents["Parent's total"] and parents["Its F1"] > 0.9


@pytest.mark.parametrize("name", ablation.STAGES)
def test_ablation_lists_every_rule_and_disables_it(name, tmp_path):
    stage, context = ablation.STAGES[name], TrialContext(tmp_path, tmp_path, "key")
    if hasattr(stage.module, "POLICY"):
        assert set(stage.rules) == {field.name for field in fields(stage.module.POLICY)}
    for rule, value in stage.rules.items():
        with ablation.disable_rule(stage, rule, context) as rule_context:
            if stage.module:
                assert getattr(getattr(stage.module, "POLICY", stage.module), rule) == value
            else:
                assert rule_context == replace(context, overrides=(f"{rule}={value}",))


@pytest.mark.parametrize(
    ("name", "rule", "expected"),
    [
        ("alignment", "min_pattern_similarity", "NOTHING|Meaningless"),
        ("faults", "MAX_COUNT_ERROR", "Broken: counts left empty"),
        ("discovery", "max_valley_ratio", "NOTHING|Nothing hidden"),
        ("training", "method.adapt_gates", "NOTHING"),
    ],
)
def test_ablation_runs(run_parts, monkeypatch, name, rule, expected):
    stage = ablation.STAGES[name]
    monkeypatch.setitem(ablation.STAGES, name, stage._replace(rules={rule: stage.rules[rule]}))
    tables = run_parts(ablation, SPLIT, name)
    assert [row["Disabled"] for row in tables[name]] == ["none", rule]
    assert np.isfinite(list(tables[name][0].values())[1])
    assert re.search(expected, tables[f"{name}: changes"][0]["Worse"])


def test_paper(simulated_data, tmp_path, monkeypatch):
    monkeypatch.setattr(flowsom_comparison, "SEEDS", 1)
    monkeypatch.setattr(flowsom_comparison, "MIN_CELLS", 250)
    monkeypatch.setattr(flowsom_comparison, "find_spec", lambda name: None)
    cells = pd.read_parquet(simulated_data / "labelled/levine32.parquet")[:2000]
    cells.to_parquet(tmp_path / "cells.parquet")
    paths = [f"--cytof2={tmp_path / 'cells.parquet'}", f"--out={tmp_path}"]
    paper.main([*SETTINGS, *paths, "--sets=CyTOF2", "--cells=300"])
    page = (tmp_path / "paper.md").read_text()
    assert all(title in page for title, _ in paper.PARTS.values())
    assert len(list(tmp_path.glob("*.png"))) == 3
