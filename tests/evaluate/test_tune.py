"""The swarm, and `tune` from a table to settings that `train` takes."""

from pathlib import Path

import numpy as np
import pytest

import dgcytof
from dgcytof.conf.compose import compose
from dgcytof.workflows.tune import trials
from dgcytof.workflows.tune.search import (
    RandomSearch,
    SwarmSearch,
    build_network_settings,
    compute_cost,
    is_improvement,
)

BUDGET = {"particles": 2, "rounds": 2, "folds": 2, "repeats": 1, "batches": 20}


def test_swarm_outperforms_random_search():
    def best(search):
        seen = []
        for _ in range(20):
            seen.append(np.sum((search.ask() - [0.2, 0.9, 0.5]) ** 2, axis=1))
            search.tell(seen[-1])
        return np.min(seen)

    assert best(SwarmSearch(10, 0)) < best(RandomSearch(10, 0)) / 10


def test_roc_area_decides_and_log_loss_breaks_ties():
    best_first = [(0.9999, 30.0), (0.99976, 0.01), (0.99984, 0.02), (0.9997, 0.0)]
    costs = [compute_cost({"roc_auc": area, "log_loss": loss}) for area, loss in best_first]
    assert costs == sorted(costs)


def test_improvement_requires_both_scores():
    defaults = {"roc_auc": 0.998, "log_loss": 0.01}
    assert is_improvement({"roc_auc": 0.999, "log_loss": 0.009}, defaults)
    assert not is_improvement({"roc_auc": 0.999, "log_loss": 0.02}, defaults)
    assert not is_improvement({"roc_auc": 0.997, "log_loss": 0.001}, defaults)


def test_the_space_spans_its_limits_and_holds_the_papers_layers():
    settings = compose(["method=paper"])
    low, middle, high = (build_network_settings(np.full(3, x), settings) for x in (0, 0.5, 1))
    assert (len(low.hidden), low.l2, low.dropout) == (1, 1e-8, 0)
    assert (len(high.hidden), high.l2, high.dropout) == (5, 1e-3, 0.5)
    assert middle.hidden == [128, 64, 32]
    assert [one.learning_rate for one in (low, middle, high)] == [0.001, 0.001, 0.0006]


def test_interrupted_search_resumes_to_the_same_result(gated, quick, trainings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = dgcytof.tune(gated, "whole", tune=BUDGET, **quick)
    needed, original = len(trainings), trials.fit_network
    assert whole.trials["search"].value_counts().to_dict() == {"swarm": 4, "random": 4, "defaults": 1}
    assert Path("whole/search.png").read_bytes().startswith(b"\x89PNG")
    cells = {row.tobytes() for values in trainings for row in values}
    assert len(cells) <= 0.75 * len(gated)  # One sample of the four was never trained on.

    def stop_in_the_second_round(*arguments):
        if len(trainings) == needed + 12:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials, "fit_network", stop_in_the_second_round)
        dgcytof.tune(gated, "broken", tune=BUDGET, **quick)
    assert not Path("broken/best.yaml").exists()
    resumed = dgcytof.tune(gated, "broken", tune=BUDGET, **quick)
    assert len(trainings) == 2 * needed
    assert resumed.summary == whole.summary and resumed.trials.equals(whole.trials)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "whole"]

    network = dgcytof.train(gated, config=whole.config).settings["method"]["network"]
    actual = {
        "hidden": "x".join(map(str, network["hidden"])),
        "penalty": network["l2"],
        "dropout": network["dropout"],
    }
    assert actual.items() <= whole.headline.items()
    assert network["batches"] == quick["method.network.batches"]
    assert compose(["method=paper"], config=whole.config).method.enrichment == 0


@pytest.mark.parametrize(("loss_in_full", "chosen"), [(0.05, "swarm"), (0.5, "defaults")])
def test_a_winner_that_fails_in_full_is_not_recommended(gated, quick, monkeypatch, loss_in_full, chosen):
    def fake_score_fit(reference, fold, settings, fit):
        loss = 0.1 if fit.network.l2 == 0 else loss_in_full if fit.fold == trials.TEST else 0.01
        return dict.fromkeys(trials.MEASURES, 1.0) | {"log_loss": loss}

    monkeypatch.setattr(trials, "score_fit", fake_score_fit)
    assert dgcytof.tune(gated, tune=BUDGET, **quick).summary["chosen"] == chosen
