"""`cluster`: its stages on known mixtures, and one whole run on a study of two unstated batches."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, f1_score

import dgcytof
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.compose import compose
from dgcytof.core.errors import InputError
from dgcytof.core.progress import StageTimer
from dgcytof.execution.run_context import open_run_context
from dgcytof.io.cohort import open_samples
from dgcytof.simulate import write_study
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.clustering.agglomeration import cluster_cells
from dgcytof.stages.clustering.kmeans import compute_group_means
from dgcytof.workflows.unlabelled import pooling
from dgcytof.workflows.unlabelled.reading import choose_cofactor

MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD14", "CD56", "CD16", "CD34"]
BRIEF = {"overrides": ["method.network.batches=250"], "device": "cpu"}


def draw_mixture(sizes, seed=0):
    """Population `i` is positive for marker `i` alone."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(0.3, 0.4, (len(truth), len(MARKERS)))
    return (3.5 * np.eye(len(MARKERS))[truth] + noise).astype(np.float32), truth


def draw_pool(inputs, directory, *overrides):
    run_settings = compose(["device=cpu", "scale=arcsinh", *overrides])
    samples = open_samples(inputs, None, run_settings, directory)
    with open_run_context(run_settings, samples, StageTimer()) as context:
        return pooling.draw_pool(context, samples)[0]


def to_table(values, **columns):
    return pd.DataFrame(values, columns=MARKERS).assign(**columns)


@pytest.fixture(scope="module")
def batched_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batched")
    return write_study(
        directory, samples=4, cells=2000, reference_cells=200, markers=16, shifted=2, artifact_fraction=0.05
    )


@pytest.fixture(scope="module")
def clustered(batched_study, tmp_path_factory):
    return dgcytof.cluster(batched_study.cohort, tmp_path_factory.mktemp("clustered"), **BRIEF)


@pytest.fixture(scope="module")
def cells(batched_study, clustered):
    return pd.concat(
        clustered.cells(name).assign(truth=truth, is_shifted=index >= 2)
        for index, (name, truth) in enumerate(batched_study.truth.items())
    )


@pytest.mark.parametrize("count", [None, 4])
def test_clusters_are_the_populations_by_size(backend, count):
    values, truth = draw_mixture([2000, 900, 300, 25])
    np.testing.assert_array_equal(cluster_cells(backend, values, np.ones(len(truth)), count, 0), truth)


@settings(max_examples=10)
@given(st.integers(2, 20), st.integers(0, 1000))
def test_a_stated_count_is_met(count, seed):
    values, truth = draw_mixture([200, 100], seed)
    sizes = np.bincount(cluster_cells(CpuBackend(), values, np.ones(len(truth)), count, seed))
    assert len(sizes) == count and sizes.min() > 0 and (np.diff(sizes) <= 0).all()


def test_group_means_are_weighted():
    values, groups = draw_mixture([30, 20])
    weights = np.arange(1.0, 51)
    expected = [np.average(values[groups == group], 0, weights[groups == group]) for group in (0, 1)]
    np.testing.assert_allclose(compute_group_means(values, groups, weights), expected)


def test_a_small_pool_keeps_a_rare_population_on_any_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "POOL_CELLS", 3000)
    values, truth = draw_mixture([90_000, 60_000, 75])
    table = to_table(values, sample=np.arange(len(truth)) % 3)
    pool, other = (draw_pool([table], tmp_path, f"workers={count}") for count in (1, 2))
    np.testing.assert_array_equal(pool.values, other.values)
    assert len(pool.values) < 3300
    assert pool.weights.sum() == pytest.approx(len(truth), rel=0.1)
    is_rare = pool.values.argmax(axis=1) == 2
    assert is_rare.sum() > 40  # A uniform sample would hold 1.5 of them.
    clusters = cluster_cells(CpuBackend(), pool.values, pool.weights, None, 0)
    np.testing.assert_array_equal(clusters == 2, is_rare)


def test_sorted_populations_are_not_taken_for_batches(tmp_path):
    values, truth = draw_mixture([900, 800, 700])
    values[truth == 1, 1] -= 1.5
    pool = draw_pool([to_table(values, sample=truth, batch=truth)], tmp_path)
    assert list(pool.corrections.values()) == [None] * 3


def test_every_cell_gets_a_cluster(clustered, cells):
    assert clustered.populations == tuple(f"cluster_{n + 1}" for n in range(len(clustered.populations)))
    assert (cells["population"].isna() == (cells["status"] == "removed")).all()
    assert (cells["status"][cells["truth"] < -1] == "removed").mean() > 0.8
    live = cells[(cells["truth"] >= 0) & cells["population"].notna()]
    assert adjusted_rand_score(live["truth"], live["population"]) > 0.95


def test_no_cluster_is_one_batch(clustered, cells):
    by_cluster = cells.groupby("population", observed=True)["is_shifted"].agg(["mean", "size"])
    assert by_cluster.query("size > 100")["mean"].between(0.2, 0.8).all()
    assert clustered.samples["corrected"].sum() == 2


def test_the_table_and_the_report_give_each_phenotype(batched_study, clustered, cells):
    table = pd.read_csv(clustered.directory / "phenotypes.csv", index_col="cluster")
    assert table["cells"].to_dict() == cells["population"].value_counts().to_dict()
    b_cells = cells["population"][cells["truth"] == batched_study.populations.index("B")].mode()[0]
    assert "CD19+" in table["phenotype"][b_cells].split()
    page = (clustered.directory / "report.html").read_text()
    assert re.findall(r'<input[^>]* data-cluster="(\w+)"', page) == list(table.index)
    assert table["phenotype"][b_cells] in page


def test_promote_merges_the_named_clusters_and_ungates_the_rest(clustered, tmp_path):
    sheet = pd.read_csv(clustered.directory / "phenotypes.csv")
    names = {"cluster_1": "A", "cluster_2": "B", "cluster_4": "a"}
    sheet.assign(name=sheet["cluster"].map(names)).to_csv(tmp_path / "names.csv", index=False)
    model = dgcytof.promote(clustered, tmp_path / "names.csv", device="cpu")
    assert model.populations == ("A", "B")
    assert model.thresholds.far < 1 < clustered.model.thresholds.far
    sampled = clustered.sampled_cells.query("status != 'removed'")
    sampled = sampled[sampled["sample"].isin(clustered.samples.query("not corrected")["sample"])]
    labels = Classifier(CpuBackend(), model).label_values(sampled[list(clustered.marker_columns)].to_numpy())
    expected = sampled["population"].astype(object).map({"cluster_1": 0, "cluster_4": 0, "cluster_2": 1})
    assert f1_score(expected.fillna(-1), labels.population, average=None).min() > 0.98


def test_order_and_workers_change_nothing(batched_study, clustered, tmp_path):
    out = shutil.copytree(clustered.directory, tmp_path / "again")
    before = json.loads((out / "run.json").read_text())
    again = dgcytof.cluster(batched_study.files[::-1], out, workers=1, report={"enabled": False}, **BRIEF)
    assert again.run["run_id"] == before["run_id"]


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.ones((500, 8)), "too few or too alike"), (draw_mixture([20, 20])[0], "at least 100 are needed")],
)
def test_cells_that_cannot_be_clustered_are_refused(values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        dgcytof.cluster(to_table(values), tmp_path / "out", scale="arcsinh", device="cpu")
    assert not (tmp_path / "out").exists()


def test_fluorescence_gets_a_fitted_cofactor(tmp_path):
    values, _ = draw_mixture([500, 500])
    run_settings = compose(["scale=counts"])
    samples = open_samples([to_table(400 * np.sinh(values - 0.3))], None, run_settings, tmp_path)
    assert 200 < choose_cofactor(samples, run_settings) < 500
    assert choose_cofactor(samples, replace(run_settings, cofactor=150)) == 150
