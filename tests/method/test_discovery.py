"""The whole method on cells whose truth is known."""

import logging

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import dgcytof
from dgcytof.core.errors import InputError
from dgcytof.stages.discovery.description import describe_cluster

MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD14", "CD56", "CD45RA", "CD38"]
LEVELS = {
    "CD4 T": [4, 4, 0, 0, 0, 0, 2, 1],
    "CD8 T": [4, 0, 4, 0, 0, 0, 2, 1],
    "B": [0, 0, 0, 4, 0, 0, 4, 2],
    "NK": [0, 0, 0, 0, 0, 4, 4, 3],
    "CD8 NK": [0, 0, 4, 0, 0, 4, 4, 3],
    "Monocytes": [0, 2, 0, 0, 4, 0, 0, 3],
    "Plasma": [0, 0, 0, 2, 0, 0, 0, 7],
}
KNOWN = {"CD4 T": 3000, "CD8 T": 2000, "B": 1000, "NK": 400}
QUICK = ["method.network.batches=500", "scale=arcsinh"]


def draw(sizes, seed, shift=0.0, spread=0.45):
    label = np.repeat(list(sizes), list(sizes.values()))
    levels = np.array([LEVELS[name] for name in label], float)
    values = np.maximum(np.random.default_rng(seed).normal(levels + shift, spread), 0)
    return pd.DataFrame(values.astype(np.float32), columns=MARKERS).assign(label=label)


def annotate(cells, model, *overrides):
    settings = ["scale=arcsinh", "report.enabled=false", "batch=none", *overrides]
    results = dgcytof.annotate(cells.drop(columns="label"), model, overrides=settings)
    labels = pd.concat([results.cells(name) for name in results.samples["sample"]], ignore_index=True)
    return labels.astype(object).assign(label=cells["label"].to_numpy())


def cluster_f1(labels, population):
    members = labels["label"] == population
    name = labels["cluster"][members].mode()[0]
    return name, f1_score(members, labels["cluster"] == name)


@pytest.fixture(scope="module")
def known():
    return dgcytof.train(draw(KNOWN, 0), overrides=QUICK)


def test_novelty_is_a_tail_probability_on_fresh_cells(known):
    labels = annotate(draw(KNOWN, 1), known)
    assert labels["cluster"].isna().all()
    assert np.mean(labels["population"] == labels["label"]) > 0.99
    for level in (0.5, 0.9, 0.95):
        assert np.mean(labels["novelty"] > level) == pytest.approx(1 - level, rel=0.25)


def test_two_new_populations_are_found_apart_and_described(known, backend):
    cells = draw(KNOWN | {"CD8 NK": 100, "Monocytes": 800}, 1)
    labels = annotate(cells, known, f"device={backend.name}")
    assert set(labels["cluster"].dropna()) == {"novel_1", "novel_2"}
    for population, expected in (("Monocytes", "novel_1"), ("CD8 NK", "novel_2")):
        assert cluster_f1(labels, population) == (expected, pytest.approx(1, abs=0.1))
    members = cells[MARKERS][labels["cluster"] == "novel_2"].to_numpy()
    phenotype, contrast = describe_cluster(known, members).text.split("; ")
    assert phenotype.startswith("CD8+ CD56+") and contrast == "compared with NK: CD8 high"
    assert labels.equals(annotate(cells, known, f"device={backend.name}"))


def test_activated_cells_keep_their_population_and_form_a_subset(known):
    cells = draw(KNOWN, 1)
    is_activated = (cells["label"] == "CD4 T") & (np.arange(len(cells)) % 10 == 0)
    cells.loc[is_activated, "CD38"] += 5
    labels = annotate(cells, known)
    assert np.mean(labels["population"][is_activated] == "CD4 T") > 0.99
    assert set(labels["cluster"].dropna()) == {"subset_1"}
    assert f1_score(is_activated, labels["cluster"] == "subset_1") > 0.95
    assert labels["correlation"][labels["status"] == "calibrated"].notna().all()


def test_a_samples_group_is_not_lost_among_drifted_samples(known):
    shifts = np.random.default_rng(0).normal(0, 0.35, (20, len(MARKERS)))
    samples = [
        draw(KNOWN, seed, shift, 0.55).assign(sample=f"s{seed:02}") for seed, shift in enumerate(shifts)
    ]
    own = draw({name: size // 4 for name, size in KNOWN.items()} | {"Plasma": 40}, 99).assign(sample="own")
    labels = annotate(pd.concat([own, *samples]), known, "discovery.pool=4000")
    assert cluster_f1(labels, "Plasma") == ("novel_1", pytest.approx(1, abs=0.2))


def test_a_larger_population_is_not_novel(known):
    labels = annotate(draw(KNOWN | {"NK": 9000}, 1), known)
    assert labels["cluster"].isna().all()
    assert np.sum(labels["population"] == "NK") == pytest.approx(9000, rel=0.03)


def test_a_drifted_and_noisier_sample_is_not_novel(known):
    labels = annotate(draw(KNOWN, 1, shift=np.array([0.4, 0, 0, 0, 0.3, 0, -0.5, 0.5]), spread=0.55), known)
    assert np.mean(labels["novelty"] > 0.95) > 0.25
    assert labels["cluster"].isna().all()


def test_one_samples_population_is_not_averaged_away(known):
    sizes = {name: size // 4 for name, size in KNOWN.items()}
    samples = [
        draw(sizes | {"Plasma": 35 * (seed == 7)}, seed).assign(sample=f"s{seed:02}") for seed in range(60)
    ]
    assert cluster_f1(annotate(pd.concat(samples), known), "Plasma") == ("novel_1", pytest.approx(1, abs=0.2))


def test_ungated_groups_stay_ungated_unless_the_reference_lacks_them():
    reference = draw(KNOWN | {"Monocytes": 700, "CD8 NK": 300}, 0)
    model = dgcytof.train(
        reference.assign(label=reference["label"].where(reference["label"].isin(KNOWN))), overrides=QUICK
    )
    labels = annotate(draw(KNOWN | {"Monocytes": 700, "CD8 NK": 300, "Plasma": 200}, 1), model)
    for population, expected in (("Monocytes", "ungated_1"), ("CD8 NK", "ungated_2"), ("Plasma", "novel_1")):
        assert cluster_f1(labels, population) == (expected, pytest.approx(1, abs=0.1))
    grouped = labels[labels["cluster"].isin(["ungated_1", "ungated_2"])]
    assert (grouped["status"] == "ungated").all() and grouped["population"].isna().all()


def test_identical_cells_share_an_answer(known):
    cells = draw(KNOWN | {"Plasma": 500}, 1)
    cells.loc[cells["label"] == "Plasma", MARKERS] = 0
    labels = annotate(cells, known)
    assert len(labels[labels["label"] == "Plasma"].drop_duplicates()) == 1


def test_an_awkward_reference_trains_with_notes(caplog):
    reference = draw({"CD4 T": 300, "B": 1, "NK": 2}, 0).assign(CD14=0.0)
    with caplog.at_level(logging.WARNING):
        model = dgcytof.train(reference, overrides=QUICK)
    assert "B (1), NK (2)" in caplog.text and "CD14" in caplog.text
    labels = annotate(draw({"CD4 T": 200, "B": 20}, 1), model)
    assert np.isfinite(labels[["confidence", "novelty"]].to_numpy(float)).all()
    assert np.mean(labels["best_match"] == labels["label"]) > 0.95


def test_one_population_alone_is_refused():
    with pytest.raises(InputError, match="population"):
        dgcytof.train(draw({"B": 100}, 0), overrides=QUICK)


@pytest.mark.parametrize(
    ("name", "method", "least"), [("levine13", "default", 0.996), ("levine32", "paper", 0.995)]
)
def test_half_of_a_public_set_labels_the_other(shared_data, name, method, least):
    cells = (
        pd.read_parquet(shared_data / "labelled" / f"{name}.parquet").dropna().sample(frac=1, random_state=0)
    )
    cells = cells.drop(columns="sample", errors="ignore")
    model = dgcytof.train(cells.iloc[::2], method=method)
    labels = annotate(cells.iloc[1::2], model)
    assert f1_score(labels["label"].astype(str), labels["best_match"].astype(str), average="weighted") > least
