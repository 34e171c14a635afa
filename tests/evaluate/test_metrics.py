"""Every score against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as oracle
from sklearn.metrics.cluster import contingency_matrix

from dgcytof.stages import metrics

labellings = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40).map(
    lambda pairs: np.array(pairs).T
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


@given(labellings)
def test_class_scores(pair):
    truth, predicted = pair
    counts = metrics.compute_confusion_matrix(truth, predicted, 5)
    scores = metrics.compute_class_scores(counts)
    assert np.array_equal(counts, oracle.confusion_matrix(truth, predicted, labels=range(5)))
    expected = oracle.precision_recall_fscore_support(truth, predicted, labels=range(5), zero_division=0)
    np.testing.assert_allclose([scores.precision, scores.recall, scores.f1, scores.cells], expected)
    for average, actual in (("weighted", scores.weighted_f1), ("macro", scores.macro_f1)):
        expected = oracle.f1_score(
            truth, predicted, labels=np.unique(truth), average=average, zero_division=0
        )
        assert actual == pytest.approx(expected)


def test_no_population_is_the_last_class_and_int16_does_not_overflow():
    counts = metrics.compute_confusion_matrix(
        np.array([-1, 299], np.int16), np.array([299, -1], np.int16), 301
    )
    assert (counts[300, 299], counts[299, 300], counts.sum()) == (1, 1, 2)


def check_agreement(truth, clusters):
    actual = metrics.compute_agreement(contingency_matrix(truth, clusters))
    (_, false), (missed, both) = oracle.pair_confusion_matrix(truth, clusters)
    assert actual.ari == pytest.approx(oracle.adjusted_rand_score(truth, clusters), abs=1e-12)
    assert actual.fmi == pytest.approx(oracle.fowlkes_mallows_score(truth, clusters), abs=1e-12)
    assert actual.v_measure == pytest.approx(oracle.v_measure_score(truth, clusters), abs=1e-12)
    assert actual.pair_f == pytest.approx(2 * both / max(1, 2 * both + false + missed))


@given(labellings)
def test_agreement(pair):
    check_agreement(pair[0], pair[1] - 1)


def test_agreement_where_products_of_pair_counts_pass_64_bits():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=300_000)
    check_agreement(truth, np.where(rng.random(len(truth)) < 0.2, 0, truth))


@given(labellings)
def test_roc_curve_with_ties(pair):
    positive, score = pair[0] > 2, pair[1].astype(float)
    curve = metrics.compute_roc_curve(positive, score)
    if len(set(positive)) == 1:
        assert curve is None
        return
    fpr, tpr, _ = oracle.roc_curve(positive, score, drop_intermediate=False)
    np.testing.assert_allclose([curve.fpr, curve.tpr], [fpr, tpr])
    assert curve.area == pytest.approx(oracle.roc_auc_score(positive, score))


def test_downsampled_curve_keeps_its_area():
    rng = np.random.default_rng(0)
    positive = rng.random(50_000) < 0.1
    curve = metrics.compute_roc_curve(positive, rng.normal(2 * positive))
    thin = curve.downsample(300)
    assert len(thin.fpr) <= 300
    assert thin.area == pytest.approx(curve.area, abs=1e-3)


def test_roc_area_and_log_loss_of_a_softmax():
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=500)
    logits = rng.normal(2 * np.eye(4)[truth], 2)
    odds, probability = metrics.compute_log_odds(logits), softmax(logits, axis=1)
    area = oracle.roc_auc_score(truth, probability, multi_class="ovr")
    assert metrics.compute_mean_roc_area(truth, odds) == pytest.approx(area)
    assert metrics.compute_log_loss(truth, odds) == pytest.approx(oracle.log_loss(truth, probability))


def test_log_odds_do_not_saturate():
    odds = metrics.compute_log_odds(np.array([[60, 0], [50, 0]], np.float32))
    np.testing.assert_allclose(odds, [[60, -60], [50, -50]])


@given(labellings)
def test_best_cluster_f1(pair):
    member, cluster = pair[0] > 2, pair[1] - 1
    expected = max(oracle.f1_score(member, cluster == code, zero_division=0) for code in range(4))
    assert metrics.find_best_cluster(member, cluster)[1] == pytest.approx(expected)
