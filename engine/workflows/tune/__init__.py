"""The paper's particle-swarm search over layers, penalty and dropout, with a held-out test of the result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.backends import Workload, select_client_backend
from dgcytof.conf.method import NetworkSettings
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import InputError
from dgcytof.core.progress import track_progress
from dgcytof.core.samples import Reference
from dgcytof.execution.factory import open_executor
from dgcytof.io.output_directory import open_output_directory
from dgcytof.io.run_signature import (
    build_run_signature,
    compute_digest,
    compute_reference_digest,
    write_recipe,
)
from dgcytof.stages.folds import select_cells, split_reference
from dgcytof.workflows.tune.search import (
    RandomSearch,
    Search,
    SwarmSearch,
    build_network_settings,
    compute_cost,
    is_improvement,
)
from dgcytof.workflows.tune.trials import EXCESS, TEST, Fit, Scorer
from dgcytof.workflows.tune.tuning import FILES, SUMMARY, Tuning, write_tuning

__all__ = ["Tuning", "tune"]

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Trial:
    search: str
    round: int
    network: NetworkSettings
    scores: dict[str, float]


def tune(reference: Reference, out: Path, settings: Settings, input_paths: Sequence[Path] = ()) -> Tuning:
    """Run the search, resuming from the checkpoint in `out` if it has one."""
    backend, budget = select_client_backend(settings), settings.tune
    fold, fold_count, description = _split_cells(reference, settings)
    searches: dict[str, Search] = {"swarm": SwarmSearch(budget.particles, settings.seed)}
    if budget.random_search:
        searches["random"] = RandomSearch(budget.particles, settings.seed)
    fits_per_round = len(searches) * budget.particles * fold_count
    signature = build_run_signature(settings, command="tune", reference=compute_reference_digest(reference))
    with open_output_directory(out, "tune", settings.overwrite) as output, ExitStack() as stack:
        output.begin(signature, FILES, input_paths)
        write_recipe(output.staging_directory, signature)
        workers = stack.enter_context(
            open_executor(settings, backend, Workload(job_count=fits_per_round, is_training=True))
        )
        checkpoint = output.checkpoint_directory / f"scores-{compute_digest(signature.parameters)}.json"
        scorer = Scorer(checkpoint, workers, (reference, fold, settings))
        total = fold_count + budget.rounds * fits_per_round
        logger.info("%s", description)
        logger.info("Training %d networks on %s, with %s.", total, backend.description, workers.description)
        if scorer.cached_scores:
            logger.info("Resuming. Networks already scored: %d.", len(scorer.cached_scores))
        with track_progress("Searching", total) as advance:
            trials = _run_searches(searches, scorer, fold_count, settings, advance)
        winners = {
            name: min(
                (trial for trial in trials if trial.search == name),
                key=lambda trial: compute_cost(trial.scores),
            )
            for name in ("defaults", *searches)
        }
        seeds = range(settings.seed, settings.seed + budget.repeats)
        with track_progress("Testing the winners", len(winners) * len(seeds)) as advance:
            fits = [[Fit(trial.network, TEST, seed) for seed in seeds] for trial in winners.values()]
            tests = scorer.score(fits, advance)
        test_scores = dict(zip(winners, tests, strict=True))
        # Short trials can favour a network that fails in full training, so the test may reject the winner.
        # It never selects one, which would bias its scores.
        passes_test = test_scores["swarm"]["log_loss"] <= test_scores["defaults"]["log_loss"]
        is_improved = passes_test and is_improvement(winners["swarm"].scores, winners["defaults"].scores)
        chosen = "swarm" if is_improved else "defaults"
        summary = {
            "format_version": FORMAT_VERSION,
            "chosen": chosen,
            "split": description,
            "test_cells": int(np.count_nonzero((fold == TEST) & (reference.label != NONE))),
            "repeats": budget.repeats,
            "test": {
                name: _build_row(replace(trial, scores=test_scores[name]), settings)
                for name, trial in winners.items()
            },
        }
        method = replace(settings.method, network=winners[chosen].network)
        write_tuning(
            output.staging_directory, [_build_row(trial, settings) for trial in trials], summary, method
        )
        output.commit(markers=[SUMMARY])
    return Tuning(out)


def _split_cells(reference: Reference, settings: Settings) -> tuple[np.ndarray, int, str]:
    """Return each cell's fold (TEST for the first fold of `evaluate`), the fold count and a description."""
    seed, whole_samples = settings.seed, settings.evaluate.split == "auto"
    outer = split_reference(reference, settings.evaluate.folds, seed, whole_samples=whole_samples)
    fold = np.where(outer.fold == 0, TEST, EXCESS)
    rows = np.flatnonzero(fold == EXCESS)
    if len(rows) > settings.tune.cells:
        rows = np.sort(np.random.default_rng(seed).choice(rows, settings.tune.cells, replace=False))
    inner = split_reference(
        select_cells(reference, rows)[0], settings.tune.folds, seed, whole_samples=whole_samples
    )
    fold[rows] = inner.fold
    for fold_index in (TEST, *range(inner.fold_count)):
        if len(np.unique(reference.label[(fold == fold_index) & (reference.label != NONE)])) < 2:
            raise InputError(
                "A fold of this reference holds fewer than two populations, so it has no ROC area. "
                "Set evaluate.split=cells or a lower tune.folds, or gate more cells."
            )
    test_share = f"{np.mean(outer.fold == 0):.0%} of the cells" + ", as whole samples," * (
        outer.unit != "cell"
    )
    text = f"{test_share} are held out for the test. On the rest: {inner.description}"
    return fold, inner.fold_count, text


def _run_searches(
    searches: dict[str, Search],
    scorer: Scorer,
    fold_count: int,
    settings: Settings,
    advance: Callable[[int], None],
) -> list[_Trial]:
    """Score the defaults, then advance all searches one round at a time, each round in parallel."""
    trials = []
    for round_number in range(1, settings.tune.rounds + 1):
        candidates = [("defaults", settings.method.network)] if round_number == 1 else []
        for name, search in searches.items():
            candidates += [(name, build_network_settings(point, settings)) for point in search.ask()]
        truncated_networks = [
            replace(network, batches=min(network.batches, settings.tune.batches)) for _, network in candidates
        ]
        fits = [
            [Fit(network, fold, settings.seed) for fold in range(fold_count)]
            for network in truncated_networks
        ]
        round_trials = [
            _Trial(name, round_number, network, scores)
            for (name, network), scores in zip(candidates, scorer.score(fits, advance), strict=True)
        ]
        for name, search in searches.items():
            search.tell([compute_cost(trial.scores) for trial in round_trials if trial.search == name])
        trials += round_trials
    return trials


def _build_row(trial: _Trial, settings: Settings) -> dict[str, Any]:
    return {
        "search": trial.search,
        "round": trial.round,
        "layers": len(trial.network.hidden),
        "hidden": "x".join(map(str, trial.network.hidden)),
        "penalty": getattr(trial.network, settings.tune.penalty),
        "dropout": trial.network.dropout,
        **trial.scores,
    }
