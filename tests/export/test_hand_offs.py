"""The scripts of docs/exports.md, run by Scanpy and by R on a cohort with awkward names."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dgcytof
from benchmarks.comparison.oracles import find_missing_r_packages

MANUAL = (Path(__file__).parents[2] / "docs" / "exports.md").read_text()
SAMPLES = ["007", "=1+1", "Zoë a/b", "T"]
RENAMED = {"B": "NA", "NK": "-CD3 NK", "Naive CD4 T": 'Naïve "CD4+", T'}
R_CHECKS = """
design <- model.matrix(~ experiment_info[["dose (mg)"]])
counts <- edgeR::DGEList(assay(d_counts))
abundance <- edgeR::glmLRT(edgeR::glmFit(counts, design, dispersion = 0.1))$table
state <- limma::lmFit(assays(d_medians)[["HLA-DR"]], design, weights = assay(d_counts) + 1)
jsonlite::write_json(digits = NA, path = "answer.json", list(
  markers = rownames(sce), classes = rowData(sce)$marker_class, first_cell = assay(sce, "exprs")[, 1],
  samples = sce$sample_id, labels = sce$cluster_id, doses = sce[["dose (mg)"]],
  tested = rownames(abundance), counts = assay(d_counts), changes = state$coefficients["NA", 2],
  medians = assays(d_medians)[["HLA-DR"]]["NA", ]))
"""


def extract_script(language):
    (script,) = re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
    return script


@pytest.fixture(scope="module")
def exported(study, model, tmp_path_factory):
    """The results, and a table of all events with their labels and arcsinh values."""
    counts = dgcytof.read(study.files[1]).iloc[:2000, -len(study.markers) :].set_axis(study.markers, axis=1)
    counts["p-S6"] = np.random.default_rng(0).lognormal(2, 1, len(counts)).astype("f4")
    counts.loc[5, "CD3"] = np.nan
    names = np.repeat(SAMPLES, 500)
    results = dgcytof.annotate(
        counts.assign(sample=names),
        replace(model, populations=tuple(RENAMED.get(name, name) for name in model.populations)),
        tmp_path_factory.mktemp("hand_offs") / "results",
        samples=pd.DataFrame({"sample_id": SAMPLES, "dose (mg)": ["01", "01", "10", "10"]}),
        overrides=["export=[h5ad,csv]", "report.enabled=false", "discovery.enabled=false", "device=cpu"],
    )
    cells = pd.concat(map(results.cells, SAMPLES), ignore_index=True)
    return results, np.arcsinh(counts / 5).assign(
        sample=names, label=cells["population"].fillna(cells["status"])
    )


def test_scanpy_plots_and_aggregates_by_population(exported, monkeypatch):
    results, events = exported
    monkeypatch.chdir(results.directory.parent)
    monkeypatch.setenv("MPLBACKEND", "agg")
    scanpy, scope = pytest.importorskip("scanpy"), {}
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    exec(extract_script("python"), scope)
    expected = events.query("label != 'removed'").drop(columns="sample").groupby("label").median()
    actual = scope["medians"].to_df("median")
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, atol=1e-5)

    adata = scanpy.read_h5ad("results/cohort.h5ad")
    assert adata.obs["population"].tolist() == events["label"].tolist()
    assert set(adata.obs["population"].cat.categories) == set(events["label"]) >= {"removed"}
    scanpy.pl.heatmap(adata, ["CD3", "CD19"], groupby="population")
    points = pd.DataFrame(adata.obsm["X_umap"])
    within = (points - points.groupby(events["label"]).transform("median")).abs().mean()
    assert np.isfinite(points).all(axis=None) and (within > 0).all() and (within < 0.3 * points.std()).all()


def test_r_builds_a_single_cell_experiment_and_diffcyts_inputs(exported):
    if missing := find_missing_r_packages("SingleCellExperiment", "jsonlite", "edgeR", "limma"):
        pytest.skip(f"needs {', '.join(missing)}")
    results, events = exported
    directory, cells = results.directory.parent, events.query("label != 'removed'")
    (directory / "script.R").write_text(extract_script("r") + R_CHECKS)
    subprocess.run(["Rscript", "script.R"], cwd=directory, env=os.environ | {"LC_ALL": "C.UTF-8"}, check=True)
    answer = json.loads((directory / "answer.json").read_text())

    assert answer["markers"] == list(events)[:-2] and answer["classes"][-2:] == ["type", "state"]
    np.testing.assert_allclose(answer["first_cell"], events.iloc[0, :-2].astype(float), atol=1e-5)
    assert (answer["samples"], answer["labels"]) == (cells["sample"].tolist(), cells["label"].tolist())
    assert (answer["doses"][0], answer["doses"][-1]) == ("01", "10")
    assert answer["tested"] == list(results.populations)
    assert answer["counts"] == results.counts.loc[list(results.populations), SAMPLES].to_numpy().tolist()
    medians = cells.query("label == 'NA'").groupby("sample")["HLA-DR"].median()[SAMPLES]
    np.testing.assert_allclose(answer["medians"], medians, atol=1e-5)
    assert abs(answer["changes"][0]) <= np.ptp(medians)
