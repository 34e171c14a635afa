"""Dead and swapped markers are named, and a patient who lacks a population is not taken for one."""

import numpy as np
import pytest

from dgcytof.backends import select_backend
from dgcytof.simulate import POPULATIONS, simulate_cells
from dgcytof.stages.alignment.diagnostics import ReferenceStatistics
from dgcytof.stages.alignment.marker_faults import FaultDetector
from dgcytof.stages.classification.classifier import Classifier

COUNTS, TRUTH = simulate_cells(1500, seed=3, planted=0, variation=1)
VALUES, NAMES = np.arcsinh(COUNTS / 5).astype(np.float32), np.array(POPULATIONS)[TRUTH]


@pytest.fixture(scope="module")
def reference(model):
    return ReferenceStatistics(Classifier(select_backend("cpu"), model))


def find_faults(reference, values):
    return FaultDetector(reference).find_faults(reference.measure_fit(values, None))[0]


def assert_reliable_counts_hold(reference, faults, values):
    """Every class that is not withheld has the count that it has in the sound sample."""
    expected, actual = (
        np.bincount(
            reference.classifier.label_values(cells).population + 1, minlength=len(reference.fractions)
        )[1:]
        for cells in (VALUES, values)
    )
    is_reliable = ~np.isin(np.arange(len(actual)), faults.unreliable_classes)
    assert is_reliable.sum() > 3
    np.testing.assert_allclose(actual[is_reliable], expected[is_reliable], rtol=0.05, atol=1)


@pytest.mark.parametrize("marker", ["CD19", "CD3", "CD14", "CD45RA"])
def test_a_zeroed_marker_is_dead(reference, study, marker):
    values, index = VALUES.copy(), study.markers.index(marker)
    values[:, index] = 0
    faults = find_faults(reference, values)
    assert (faults.dead, faults.swapped) == ((index,), ())
    assert_reliable_counts_hold(reference, faults, values)


def test_a_marker_that_shows_only_background_is_dead_if_counts_depend_on_it(reference, study):
    dead = []
    for marker, negative in {
        "CD3": "B",
        "CD19": "NK",
        "CD14": "B",
        "CD4": "B",
        "CD45RA": "Memory CD4 T",
    }.items():
        values, index = VALUES.copy(), study.markers.index(marker)
        values[:, index] = np.random.default_rng(0).choice(values[negative == NAMES, index], len(values))
        faults = find_faults(reference, values)
        assert faults.markers in ([], [index])
        assert_reliable_counts_hold(reference, faults, values)
        dead += faults.dead
    assert dead


@pytest.mark.parametrize("pair", [("CD4", "CD8a"), ("CD3", "CD19"), ("CD45RA", "CD45RO")])
def test_swapped_markers_are_named(reference, study, pair):
    values, indices = VALUES.copy(), sorted(map(study.markers.index, pair))
    values[:, indices] = VALUES[:, indices[::-1]]
    faults = find_faults(reference, values)
    assert (faults.dead, faults.swapped) == ((), (tuple(indices),))
    assert_reliable_counts_hold(reference, faults, values)


@pytest.mark.parametrize("lacking", [(), ("B", "Plasmablasts"), ("NK",), ("Naive CD4 T", "Memory CD4 T")])
def test_a_patient_who_lacks_populations_has_no_fault(reference, lacking):
    assert set(lacking) <= set(NAMES)
    assert not find_faults(reference, VALUES[~np.isin(NAMES, lacking)]).markers
