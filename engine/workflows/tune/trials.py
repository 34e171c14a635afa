"""Scoring networks on held-out cells, on the workers, with a checkpoint of the scores for resuming."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from dgcytof.backends import select_backend
from dgcytof.conf.method import NetworkSettings
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.samples import Reference
from dgcytof.core.version import __version__
from dgcytof.execution.executors import Executor
from dgcytof.io.atomic_write import write_json
from dgcytof.stages import metrics
from dgcytof.stages.folds import select_cells
from dgcytof.workflows.fit import fit_network, select_held_out

TEST = -1
"""The fold of the cells that the search never sees."""
EXCESS = -2
"""The fold of cells beyond `tune.cells`, which only the winners train on."""
MEASURES = ("roc_auc", "log_loss", "weighted_f1", "macro_f1", "errors")


@dataclass(frozen=True)
class Fit:
    """One network to train, and the fold to score it on."""

    network: NetworkSettings
    fold: int
    seed: int

    @property
    def key(self) -> str:
        """The checkpoint key. It includes the version, since another release may train differently."""
        return json.dumps([__version__, asdict(self)])


def score_fit(reference: Reference, fold: np.ndarray, settings: Settings, fit: Fit) -> dict[str, float]:
    backend = select_backend(settings.device, thread_count=1)
    training, trained_codes = select_cells(reference, (fold != fit.fold) & ((fit.fold == TEST) | (fold >= 0)))
    settings = replace(settings, seed=fit.seed, method=replace(settings.method, network=fit.network))
    from dgcytof.network import compute_logits

    is_training = np.ones(len(training.label), bool)
    if fit.fold == TEST and not settings.method.refit:  # As `train` would.
        is_training = ~select_held_out(training, settings)
    network = fit_network(training, is_training, settings, backend)
    is_test = (fold == fit.fold) & (reference.label != NONE)
    class_count, truth = len(reference.populations), reference.label[is_test]
    log_odds = metrics.expand_log_odds(
        compute_logits(network, reference.values[is_test]), trained_codes, class_count
    )
    counts = metrics.compute_confusion_matrix(truth, log_odds.argmax(axis=1), class_count)
    scores = metrics.compute_class_scores(counts)
    return {
        "roc_auc": metrics.compute_mean_roc_area(truth, log_odds),
        "log_loss": metrics.compute_log_loss(truth, log_odds),
        "weighted_f1": scores.weighted_f1,
        "macro_f1": scores.macro_f1,
        "errors": int(len(truth) - np.trace(counts)),
    }


class Scorer:
    """Trains the fits that the checkpoint at `path` lacks, and saves each score on arrival."""

    def __init__(self, path: Path, workers: Executor, shared: tuple[Reference, np.ndarray, Settings]) -> None:
        self._path, self._workers, self._shared = path, workers, shared
        self.cached_scores: dict[str, dict[str, float]] = (
            json.loads(path.read_bytes()) if path.exists() else {}
        )

    def score(
        self, groups: Sequence[Sequence[Fit]], advance: Callable[[int], None]
    ) -> list[dict[str, float]]:
        """Return, per group of fits, each measure's mean and, as `<measure>_sd`, its standard deviation."""
        pending_fits = {
            fit.key: fit for group in groups for fit in group if fit.key not in self.cached_scores
        }
        advance(sum(map(len, groups)) - len(pending_fits))
        for fit, scores in self._workers.map_unordered(score_fit, pending_fits.values(), *self._shared):
            self.cached_scores[fit.key] = scores
            write_json(self._path, self.cached_scores)
            advance(1)
        summaries = []
        for group in groups:
            table = {name: [self.cached_scores[fit.key][name] for fit in group] for name in MEASURES}
            means = {name: float(np.mean(values)) for name, values in table.items()}
            summaries.append(means | {f"{name}_sd": float(np.std(values)) for name, values in table.items()})
        return summaries
