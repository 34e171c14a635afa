import shutil

import anndata
import flowio
import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.core.errors import OutputError
from dgcytof.export.fcs import write_fcs
from dgcytof.io.safe_text import read_csv
from dgcytof.simulate import shift_batch

QUICK = ["report.enabled=false", "discovery.enabled=false", "device=cpu"]
ALL_EXPORTS = "export=[fcs,h5ad,csv]"


def to_strings(column):
    return column.astype(object).fillna("").tolist()


@pytest.fixture(scope="module")
def counts(study):
    """The first sample's markers, and a state marker that the model does not know."""
    file = flowio.FlowData(study.files[0])
    frame = pd.DataFrame(file.as_array(preprocess=False), dtype="f4")
    frame.columns = [label.split("_", 1)[-1] for label in file.pns_labels]
    return frame[list(study.markers)].assign(
        pSTAT9=np.random.default_rng(0).lognormal(2, 1, len(frame)).astype("f4")
    )


def test_every_format_agrees_with_the_inputs_and_the_results(study, model_path, tmp_path):
    out = tmp_path / "out"
    overrides = ["report.enabled=false", "device=cpu", ALL_EXPORTS]
    results = dgcytof.annotate(
        study.cohort, model=model_path, out=out, samples=study.sheet, overrides=overrides
    )
    names = pd.read_csv(out / "populations.csv").set_index("code")["population"]
    cohort, medians = anndata.read_h5ad(out / "cohort.h5ad"), pd.read_csv(out / "medians.csv")
    assert "novel_1" in names.to_numpy() and cohort.obs_names.is_unique
    assert list(cohort.var_names) == list(study.markers)

    for sample in results.inputs:
        cells = results.cells(sample.name)
        original = flowio.FlowData(sample.source.path).as_array(preprocess=False)
        markers = original[:, sample.columns]

        exported = flowio.FlowData(out / "fcs" / f"{sample.name}.fcs").as_array(preprocess=False)
        np.testing.assert_array_equal(exported[:, :-1], original)
        assert to_strings(names.reindex(exported[:, -1])) == to_strings(cells["population"])

        table, sample_rows = (
            pd.read_csv(out / "csv" / f"{sample.name}.csv"),
            cohort[cohort.obs["sample"] == sample.name],
        )
        np.testing.assert_array_equal(table[list(study.markers)].to_numpy("f4"), markers)
        np.testing.assert_array_equal(sample_rows.layers["counts"], markers)
        np.testing.assert_allclose(sample_rows.X, np.arcsinh(markers / 5), atol=1e-6)
        assert set(sample_rows.obs["condition"]) == {sample.details["condition"]}
        assert to_strings(table["population"]) == to_strings(cells["population"])
        assert (
            to_strings(sample_rows.obs["population"]) == cells["population"].fillna(cells["status"]).tolist()
        )
        for name in ("status", "best_match", "runner_up", "cluster", "reason"):
            assert to_strings(table[name]) == to_strings(sample_rows.obs[name]) == to_strings(cells[name])
        np.testing.assert_array_equal(sample_rows.obs["novelty"], cells["novelty"])

        values = pd.DataFrame(np.arcsinh(markers / 5))
        clusters = results.clusters.query("status != 'novel'")["cluster"]
        expected = pd.concat(
            [
                values.groupby(cells["population"]).median().reindex(names),
                values.groupby(cells["cluster"]).median().reindex(clusters),
            ]
        )
        actual = medians[medians["sample"] == sample.name]
        assert actual["population"].tolist() == [*names, *clusters]
        assert set(actual["condition"]) == {sample.details["condition"]}
        np.testing.assert_allclose(actual[list(study.markers)], expected, atol=1e-6)


def test_special_sample_names_and_an_empty_file(counts, model_path, tmp_path):
    names, out = ["=1+1", "a/b", "A_b"], tmp_path / "out"
    table = counts.assign(sample=np.resize(names, len(counts)))
    table.to_parquet(tmp_path / "cells.parquet")
    respelled = [name.replace("pSTAT9", "p-Stat9") for name in counts]
    write_fcs(tmp_path / "empty.fcs", counts[:0].to_numpy(), respelled)
    inputs = [tmp_path / "cells.parquet", tmp_path / "empty.fcs"]
    results = dgcytof.annotate(inputs, model=model_path, out=out, overrides=[*QUICK, ALL_EXPORTS])

    assert len({path.name.lower() for path in (out / "fcs").iterdir()}) == 4
    assert flowio.FlowData(out / "fcs" / "empty.fcs", only_text=True).event_count == 0
    assert pd.read_csv(out / "csv" / "empty.csv").columns[-2:].tolist() == ["reason", "correlation"]
    assert "'=1+1" in pd.read_csv(out / "medians.csv")["sample"].to_numpy()
    medians = read_csv(out / "medians.csv", text=["sample", "population"]).set_index(["sample", "population"])
    assert list(medians) == ["cells", *counts]
    assert (medians.loc["empty", "cells"] == 0).all() and medians.loc["empty", "pSTAT9"].isna().all()
    cohort = anndata.read_h5ad(out / "cohort.h5ad")
    assert cohort.var["marker_class"]["pSTAT9"] == "state"
    for name in names:
        sample_rows = counts[table["sample"] == name].reset_index(drop=True)
        exported = flowio.FlowData(out / "fcs" / f"{results.cells_path(name).stem}.fcs")
        assert exported.pnn_labels == [*counts, "population"]
        np.testing.assert_array_equal(exported.as_array()[:, :-1], sample_rows)
        expected = np.arcsinh(sample_rows["pSTAT9"] / 5).groupby(results.cells(name)["population"]).median()
        np.testing.assert_allclose(medians.loc[name, "pSTAT9"][expected.index], expected, rtol=1e-6)


def test_values_are_corrected_only_on_request(counts, model_path, tmp_path):
    markers = list(counts)[:-1]
    shifted = counts.copy()
    shifted[markers] = shift_batch(counts[markers].to_numpy(), 1.0, 0)
    errors = {}
    for is_corrected in (False, True):
        overrides = [*QUICK, "batch=populations", "export=[csv]", f"export_corrected={is_corrected}"]
        dgcytof.annotate(shifted, model=model_path, out=tmp_path / str(is_corrected), overrides=overrides)
        values = pd.read_csv(next((tmp_path / str(is_corrected) / "csv").iterdir()))[list(counts)].astype(
            "f4"
        )
        assert values.equals(shifted) != is_corrected and values["pSTAT9"].equals(shifted["pSTAT9"])
        errors[is_corrected] = np.abs((np.arcsinh(values / 5) - np.arcsinh(counts / 5)).mean()).mean()
    assert errors[True] < 0.7 * errors[False]


def test_anndata_is_returned_as_an_annotated_copy_in_input_order(counts, model_path, tmp_path):
    with pd.option_context("future.infer_string", False):
        obs = pd.DataFrame({"sample": np.resize(list("bab"), len(counts)), "status": "ill"})
        var = pd.DataFrame(index=counts.columns.astype(object))
        adata = anndata.AnnData(counts.to_numpy(), obs.rename(index=str), var)
        adata.strings_to_categoricals()
    overrides = [*QUICK, "batch=none"]
    annotated = dgcytof.annotate(adata, model=model_path, out=tmp_path / "parts", overrides=overrides)
    whole = dgcytof.annotate(counts, model=model_path, out=tmp_path / "whole", overrides=overrides)
    cells = whole.cells(whole.inputs[0].name)

    assert list(adata.obs) == ["sample", "status"] and not np.shares_memory(adata.X, annotated.X)
    annotated.write_h5ad(tmp_path / "annotated.h5ad")
    obs = anndata.read_h5ad(tmp_path / "annotated.h5ad").obs
    assert list(obs.index) == list(adata.obs_names) and set(obs["status_previous"]) == {"ill"}
    assert to_strings(obs["best_match"]) == to_strings(cells["best_match"])
    np.testing.assert_array_equal(obs["confidence"], cells["confidence"])


def test_an_input_is_never_overwritten(study, model_path, tmp_path):
    (tmp_path / "fcs").mkdir()
    path = shutil.copy(study.files[0], tmp_path / "fcs")
    with pytest.raises(OutputError, match="input"):
        dgcytof.annotate(
            path, model=model_path, out=tmp_path, overrides=[*QUICK, ALL_EXPORTS, "overwrite=true"]
        )
    assert (tmp_path / "fcs" / study.files[0].name).read_bytes() == study.files[0].read_bytes()
