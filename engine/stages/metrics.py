"""Classification and clustering scores. The tests compare each with `sklearn.metrics`.

They are not calls to it because importing it takes 1.1 s, which would add a quarter to `train` and an eighth
to `evaluate`, and because its ROC curves take four times as long (5.1 s for 1 M cells of 24 populations).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


def compute_confusion_matrix(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Count cells by true (row) and predicted (column) class. NONE counts as the last class."""
    return count_pairs(truth % class_count, predicted % class_count, (class_count, class_count))


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the contingency table of two arrays of non-negative codes."""
    indices = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(indices, minlength=shape[0] * shape[1]).reshape(shape)


@dataclass(frozen=True)
class ClassScores:
    """Per class: the true cell count, and precision, recall and F1, which are 0 where undefined."""

    cells: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @property
    def weighted_f1(self) -> float:
        return float(np.average(self.f1, weights=self.cells))

    @property
    def macro_f1(self) -> float:
        """The mean over the classes that have true cells."""
        return float(self.f1[self.cells > 0].mean())


def compute_class_scores(confusion_matrix: np.ndarray) -> ClassScores:
    correct = np.diag(confusion_matrix)
    true, predicted = confusion_matrix.sum(axis=1), confusion_matrix.sum(axis=0)
    precision, recall = correct / np.maximum(predicted, 1), correct / np.maximum(true, 1)
    return ClassScores(true, precision, recall, 2 * correct / np.maximum(true + predicted, 1))


@dataclass(frozen=True)
class Agreement:
    """Similarity of two partitions: adjusted Rand index, Fowlkes-Mallows index, V-measure and pairwise F1."""

    ari: float
    fmi: float
    v_measure: float
    pair_f: float


def compute_agreement(contingency: np.ndarray) -> Agreement:
    tables = (contingency, contingency.sum(axis=1), contingency.sum(axis=0), contingency.sum())
    # Pair counts are Python integers, since their products overflow int64 from about 100,000 cells.
    shared, true, predicted, total = (int(np.sum(counts * (counts - 1) // 2)) for counts in tables)
    joint_entropy, true_entropy, predicted_entropy = map(_compute_entropy, tables[:3])
    ari_denominator = total * (true + predicted) - 2 * true * predicted
    entropy_sum = true_entropy + predicted_entropy
    return Agreement(
        ari=2 * (total * shared - true * predicted) / ari_denominator if ari_denominator else 1.0,
        fmi=shared / (true * predicted) ** 0.5 if shared else 0.0,
        v_measure=max(0.0, 2 * (entropy_sum - joint_entropy) / entropy_sum) if entropy_sum else 1.0,
        pair_f=2 * shared / (true + predicted) if shared else 0.0,
    )


def _compute_entropy(counts: np.ndarray) -> float:
    probabilities = counts[counts > 0] / counts.sum()
    return float(-np.sum(probabilities * np.log(probabilities)))


@dataclass(frozen=True)
class RocCurve:
    """False and true positive rates from (0, 0) to (1, 1), with a point for each distinct score."""

    fpr: np.ndarray
    tpr: np.ndarray

    @property
    def area(self) -> float:
        return float(np.trapezoid(self.tpr, self.fpr))

    def downsample(self, max_points: int) -> RocCurve:
        """Keep at most `max_points`, spaced for both linear and logarithmic axes."""
        error_rates = np.geomspace(1e-6, 1, (max_points - 2) // 3)
        indices = np.r_[
            0,
            np.searchsorted(self.fpr, error_rates, side="right") - 1,
            np.searchsorted(self.tpr, 1 - error_rates),
            np.searchsorted(self.fpr + self.tpr, np.linspace(0, 2, len(error_rates))),
            len(self.fpr) - 1,
        ]
        indices = np.unique(indices)
        return RocCurve(self.fpr[indices], self.tpr[indices])


def compute_roc_curve(is_positive: np.ndarray, scores: np.ndarray) -> RocCurve | None:
    """Return None unless there are both positive and negative cells."""
    if is_positive.all() or not is_positive.any():
        return None
    positive_scores, all_scores = np.sort(scores[is_positive]), np.sort(scores)
    starts = np.flatnonzero(np.r_[True, all_scores[1:] != all_scores[:-1]])[::-1]
    true_positives = len(positive_scores) - np.searchsorted(positive_scores, all_scores[starts])
    false_positives = len(all_scores) - starts - true_positives
    return RocCurve(
        np.r_[0, false_positives] / false_positives[-1], np.r_[0, true_positives] / true_positives[-1]
    )


def compute_log_odds(logits: np.ndarray) -> np.ndarray:
    """Return log(p / (1 - p)) of the softmax, which orders cells as p does without ties near p = 1."""
    rows, best = np.arange(len(logits)), logits.argmax(axis=1)
    shifted = logits.astype(np.float64) - logits[rows, best, None]
    exponentials = np.exp(shifted)
    exponentials[rows, best] = 0
    sum_without_best = exponentials.sum(axis=1)
    complements = 1 + sum_without_best[:, None] - exponentials
    complements[rows, best] = np.maximum(sum_without_best, np.finfo(np.float64).tiny)
    return shifted - np.log(complements)


def expand_log_odds(logits: np.ndarray, trained_classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return log odds for `class_count` classes, from a model whose first logits are `trained_classes`."""
    log_odds = np.full((len(logits), class_count), -np.inf, np.float32)
    log_odds[:, trained_classes] = compute_log_odds(logits[:, : len(trained_classes)])
    return log_odds


def compute_mean_roc_area(truth: np.ndarray, log_odds: np.ndarray) -> float:
    """Return the mean one-versus-rest ROC area over the classes in `truth`."""
    curves = (compute_roc_curve(truth == code, scores) for code, scores in enumerate(log_odds.T))
    return float(np.mean([curve.area for curve in curves if curve is not None]))


def compute_log_loss(truth: np.ndarray, log_odds: np.ndarray) -> float:
    """Return the mean -log p of the true class, with p clipped at 1e-15."""
    loss = np.logaddexp(0, -log_odds[np.arange(len(truth)), truth])
    return float(np.minimum(loss, -np.log(1e-15)).mean())


def find_best_cluster(is_member: np.ndarray, cluster: np.ndarray) -> tuple[int, float]:
    """Return the cluster with the highest F1 for `is_member`, and that F1. Negative codes mean no cluster."""
    is_clustered = cluster >= 0
    if not (is_clustered & is_member).any():
        return -1, 0.0
    sizes = np.bincount(cluster[is_clustered])
    f1 = 2 * np.bincount(cluster[is_clustered & is_member], minlength=len(sizes)) / (sizes + is_member.sum())
    return int(f1.argmax()), float(f1.max())
