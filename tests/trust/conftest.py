from dataclasses import replace

import pandas as pd
import pytest
from gated_panel import FAST_SETTINGS, HIERARCHY, MARKERS, REFERENCE_SIZES, simulate_table

import dgcytof


@pytest.fixture(scope="session")
def tree_reference():
    return simulate_table(REFERENCE_SIZES, seed=0).drop(columns="kind")


@pytest.fixture(scope="session")
def tree_model(tree_reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("tree") / "model"
    return dgcytof.train(tree_reference.assign(CD45=0.0), path, hierarchy=HIERARCHY, **FAST_SETTINGS)


@pytest.fixture(scope="session")
def exclusive_model(tree_model):
    """The CD4 T and CD8 T gates exclude each other's marker, so a double-positive cell is in neither."""
    bounds = tree_model.gate_bounds.copy()
    for population, marker in (("CD4 T", "CD8"), ("CD8 T", "CD4")):
        bounds[tree_model.populations.index(population), 1, MARKERS.index(marker)] = 1.3
    return replace(tree_model, gate_bounds=bounds)


@pytest.fixture(scope="session")
def tree_cohort():
    """Sample `a` is like the reference. Sample `b` also has a kind of T cell that the reference lacks."""
    sizes = {"a": REFERENCE_SIZES, "b": REFERENCE_SIZES | {"CD4 T": 300, "double-positive T": 150}}
    tables = [
        simulate_table(item, seed).assign(sample=name) for seed, (name, item) in enumerate(sizes.items(), 1)
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="session")
def tree_results(tree_cohort, exclusive_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("tree") / "results"
    return dgcytof.annotate(
        tree_cohort[[*MARKERS, "sample"]], exclusive_model, out, scale="arcsinh", device="cpu"
    )
