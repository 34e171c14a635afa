"""Phenotypes against the levels that the cells were drawn from."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.stages.discovery.phenotype import PhenotypeDescriber

MARKERS = ["CD45", "CD57", "CD8a", "CD4", "CD3", "CD14", "CD123", "CD99"]
LEVELS = {
    "CD4 T": [5, 0, 0, 4, 4, 0, 0, 0],
    "CD8 T": [5, 0, 4, 0, 4, 0, 0, 0],
    "senescent CD8 T": [5, 4, 4, 0, 4, 0, 0, 0],
    "monocytes": [4.5, 0, 0, 1.8, 0, 4, 0, 0],
    "basophils": [4.2, 0, 0, 0, 0, 0, 4, 0],
}
CELL_COUNTS = [50_000, 20_000, 5000, 20_000, 300]


def describe_populations(seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(LEVELS), size=2000)
    values = np.maximum(rng.normal(np.array(list(LEVELS.values()))[labels], 0.4), 0)
    describer = PhenotypeDescriber(MARKERS, values, np.array(CELL_COUNTS)[labels] / 400)
    return {
        name: describer.describe_phenotype(np.median(values[labels == index], axis=0))
        for index, name in enumerate(LEVELS)
    }


def test_phenotypes_follow_the_conventional_order_and_distinguish_subsets():
    phenotypes = describe_populations()
    assert phenotypes["senescent CD8 T"] == "CD3+ CD4- CD8a+ CD57+"
    assert phenotypes["CD8 T"] == "CD3+ CD4- CD8a+ CD57-"
    assert phenotypes["CD4 T"] == "CD3+ CD4+ CD8a-"
    assert "CD14+" in phenotypes["monocytes"].split() and "CD123+" in phenotypes["basophils"].split()


@given(st.integers(0, 1000))
def test_every_sign_agrees_with_the_true_level(seed):
    for name, phenotype in describe_populations(seed).items():
        expected = {
            marker + ("-" if level == 0 else "lo" if level < 3 else "+")
            for marker, level in zip(MARKERS, LEVELS[name], strict=True)
        }
        assert set(phenotype.split()) <= expected


def test_a_single_cell_has_a_phenotype():
    values = np.array([[4.0, 0.0]])
    assert PhenotypeDescriber(["A", "B"], values, np.ones(1)).describe_phenotype(values[0]) == "A+ B-"
