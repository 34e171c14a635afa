"""Each measurement and rule of discovery by itself."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from dgcytof.backends import select_backend
from dgcytof.core.cells import NONE, Status, allocate_labels
from dgcytof.core.model import SyntheticReference, Thresholds
from dgcytof.stages.cell_groups import CellGroups
from dgcytof.stages.discovery import outlier_groups
from dgcytof.stages.discovery.contrast import ContrastMeter
from dgcytof.stages.discovery.dense_groups import (
    assign_noise_points,
    merge_touching_groups,
    split_wide_groups,
)
from dgcytof.stages.discovery.enrichment import CONTROL_SAMPLE, EnrichmentTest
from dgcytof.stages.discovery.policy import DiscoveryPolicy
from dgcytof.stages.discovery.prototypes import fit_prototypes
from dgcytof.stages.discovery.weighted_cells import WeightedCells

CPU, POLICY = select_backend("cpu"), DiscoveryPolicy()
T_CELL, B_CELL = np.array([4, 4, 0, 1]), np.array([0, 0, 4, 1])
"""Levels of CD3, CD4, CD19 and CD38. The T cells' gate is a lower bound on CD3."""


def draw_values(levels, count, seed=0):
    return np.random.default_rng(seed).normal(levels, 0.3, (count, len(levels))).astype(np.float32)


def make_cells(values, sample=0, novelty=0.999, classes=0):
    columns = (np.full(len(values), value) for value in (classes, novelty, sample, 1.0))
    return WeightedCells(values, *columns)


@pytest.fixture(scope="module")
def model():
    values, label = np.r_[draw_values(T_CELL, 2000), draw_values(B_CELL, 2000)], np.repeat([0, 1], 2000)
    bounds = np.tile([[-np.inf], [np.inf]], (2, 1, 4))
    bounds[0, 0, 0] = 3
    reference = SyntheticReference(values, label, np.ones(4000), np.tile(np.linspace(0, 1, 2000), 2))
    thresholds = Thresholds(0, 0.95, 0.9, 0.996)
    return SimpleNamespace(
        populations=("T", "B"), reference=reference, gate_bounds=bounds, thresholds=thresholds
    )


def measure_group(model, group, others):
    reference = EnrichmentTest(model, np.ones((1, 3)), 3.5, POLICY).reference
    cohort = make_cells(np.r_[group, others])
    return ContrastMeter(model, reference, cohort).measure_contrast(make_cells(group))


@pytest.mark.parametrize(
    ("change", "kind"),
    [([0, 0, 0, 3], "subset"), ([-2, 0, 0, 0], "novel"), ([0, -4, 0, 0], "novel"), ([0, 2, 0, 2], "subset")],
    ids=["gains a marker", "breaks the gate", "loses a marker", "is brighter"],
)
def test_a_group_is_novel_only_where_it_leaves_its_gate(model, change, kind):
    contrast = measure_group(model, draw_values(T_CELL + change, 200, 1), draw_values(T_CELL, 2000, 2))
    assert contrast.range_excess == pytest.approx(np.abs(change).max() - stats.norm.ppf(0.995) * 0.3, abs=0.1)
    assert contrast.valley_ratio < 0.1
    assert POLICY.is_distinct(contrast) and POLICY.get_kind(contrast) == kind


def test_the_tail_of_a_drifted_population_is_not_distinct(model):
    values = draw_values(T_CELL + np.array([0, 0, 0, 0.5]), 3000, 1)
    is_tail = values[:, 3] > 1.7
    contrast = measure_group(model, values[is_tail], values[~is_tail])
    assert contrast.valley_ratio > 0.9 and not POLICY.is_distinct(contrast)


@pytest.mark.parametrize(("count", "control_count"), [(20, 0), (40, 10), (30, 1), (300, 60), (300, 100)])
def test_enrichment_is_a_binomial_test_with_a_minimum_ratio(model, count, control_count):
    test = EnrichmentTest(model, np.array([[1900, 1900, 0]]), 3.5, POLICY)
    group = make_cells(np.zeros((count, 4)), novelty=0.951)
    group += make_cells(np.zeros((control_count, 4)), CONTROL_SAMPLE, 0.951)
    p_value = stats.binomtest(count, count + control_count, alternative="greater").pvalue
    assert test.find_enriched(group)[-1] == (p_value < POLICY.significance and count >= 3.5 * control_count)


def test_a_larger_population_is_expected_to_have_more_outliers(model):
    group = make_cells(np.zeros((500, 4))) + make_cells(np.zeros((50, 4)), CONTROL_SAMPLE)
    is_enriched = [
        EnrichmentTest(model, np.array([[size, 1900, 0]]), 3.5, POLICY).find_enriched(group).any()
        for size in (1900, 19_000)
    ]
    assert is_enriched == [True, False]


def test_one_samples_group_is_enriched_though_the_cohorts_is_not(model):
    group = make_cells(np.zeros((60, 4)), sample=7) + make_cells(np.zeros((3, 4)), CONTROL_SAMPLE)
    test = EnrichmentTest(model, np.tile([1900, 1900, 0], (100, 1)), 3.5, POLICY)
    assert np.flatnonzero(test.find_enriched(group)).tolist() == [7]


def test_a_group_is_cut_at_the_novelty_where_the_references_tail_ends(model):
    tail = replace(make_cells(np.zeros((200, 4))), novelty=np.linspace(0.95, 0.99, 200))
    group = tail + replace(tail, sample=np.full(200, CONTROL_SAMPLE)) + make_cells(np.zeros((100, 4)))
    levels = EnrichmentTest(model, np.array([[1900, 1900, 0]]), 3.5, POLICY).list_min_novelties(group)
    assert 0.987 < levels[0] < 0.995 and (np.diff(levels) > 0).all()


@pytest.mark.parametrize(("changed_markers", "cluster_count"), [([3] * 6, 1), ([0, 1, 2, 3], 0)])
def test_small_groups_are_tested_together_only_if_they_deviate_alike(
    model, monkeypatch, changed_markers, cluster_count
):
    pieces = [
        draw_values(T_CELL + 3 * np.eye(4)[marker], 10, seed) for seed, marker in enumerate(changed_markers)
    ]
    groups = np.r_[np.arange(1, len(pieces) + 1).repeat(10), np.zeros(200, int)]
    monkeypatch.setattr(outlier_groups, "find_dense_groups", lambda *_: [groups])
    method = {"enrichment": 3.5, "min_cluster_size": 10}
    model = SimpleNamespace(**vars(model), settings={"method": method})
    outliers, inliers = make_cells(np.concatenate(pieces)), make_cells(draw_values(T_CELL, 1900), novelty=0.5)
    found = outlier_groups.find_enriched_groups(
        CPU, model, outliers, inliers, np.array([[1900, 1900, 0]]), 0, POLICY
    )
    assert len(found.kinds if found else []) == cluster_count
    if found:
        assert found.assignment.cluster.tolist() == [NONE, *[0] * len(pieces), NONE]


@pytest.mark.parametrize(
    ("kind", "expected"), [("novel", [0, 0, 0]), ("subset", [0, 0, NONE]), ("ungated", [NONE, NONE, 0])]
)
def test_a_cluster_takes_only_cells_that_its_kind_counts(kind, expected):
    labels = allocate_labels(3)._replace(
        status=np.array([Status.CALIBRATED, Status.UNASSIGNED, Status.UNGATED], np.uint8),
        population=np.array([0, NONE, NONE], np.int16),
        best_match=np.zeros(3, np.int16),
    )
    groups = CellGroups(("T", "B"), (f"{kind}_1",), (kind,))
    assert groups.apply_clusters(np, labels, np.zeros(3, np.int16))[1].tolist() == expected


def test_the_halves_of_a_smear_are_merged_and_a_separate_group_is_not():
    smear = np.random.default_rng(0).uniform([0, 0], [4, 0.5], (600, 2))
    values = np.r_[smear, draw_values([2, 4], 100)]
    merged = merge_touching_groups(values, np.r_[(smear[:, 0] > 2).astype(int), np.full(100, 2)])
    assert merged.tolist() == [0] * 600 + [2] * 100


def test_a_distant_leaf_is_split_from_its_group():
    values = np.r_[draw_values([0, 0], 200), draw_values([0.5, 0], 200), draw_values([5, 0], 50)]
    groups = split_wide_groups(values, np.zeros(450, int), np.repeat([0, 1, 2], [200, 200, 50]), 3)
    assert len(set(groups[:400])) == len(set(groups[400:])) == 1 and groups[0] != groups[-1]


def test_noise_points_join_the_group_around_them_only():
    values = np.r_[draw_values([0, 0], 100), draw_values([9, 9], 30)]
    groups = np.r_[np.full(95, 3), np.full(35, NONE)]
    assert assign_noise_points(CPU, values, groups, 0.4).tolist() == [3] * 100 + [NONE] * 30


def test_prototypes_extend_groups_to_new_cells_within_their_radius():
    levels = [[0, 0], [4, 0], [0, 20]]
    fitted = np.concatenate([draw_values(level, 500) for level in levels[:2]])
    prototypes = fit_prototypes(fitted, np.repeat([0, 1], 500))
    for level, expected in zip(levels, [0, 1, NONE], strict=True):
        assert np.mean(prototypes.find_groups(CPU, draw_values(level, 500, 1)) == expected) > 0.98


@pytest.mark.parametrize(
    ("change", "home", "expected"),
    [
        ([0, 2.5, 0, 0], 0, False),
        ([0, 2, 0, 1.5], 0, True),
        ([0, 0, 0, 2], 0, True),
        ([0, 0, 0, 2], 1, False),
    ],
)
def test_groups_of_one_population_are_separate_if_they_leave_it_on_other_markers(
    model, change, home, expected
):
    drifted, other = make_cells(draw_values([4, 6, 0, 1], 100)), draw_values(T_CELL + change, 100)
    meter = ContrastMeter(model, EnrichmentTest(model, np.ones((1, 3)), 3.5, POLICY).reference, drifted)
    deviations = [meter.measure_deviation(group) for group in (drifted, make_cells(other, classes=home))]
    assert POLICY.are_separate(*deviations) == POLICY.are_separate(*deviations[::-1]) == expected


def test_separate_groups_do_not_merge_though_they_touch():
    values = draw_values(T_CELL, 200)
    groups = (values[:, 0] > 4).astype(int)
    assert not merge_touching_groups(values, groups).any()
    np.testing.assert_array_equal(merge_touching_groups(values, groups, lambda *_: True), groups)
