"""The search space of networks, and two strategies: pymoo's particle swarm, and random search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from dgcytof.conf.method import NetworkSettings
from dgcytof.conf.settings import Settings

PENALTY_EXPONENTS = (-8, -3)
MAX_DROPOUT = 0.5
AREA_DIGITS = 4
"""ROC areas that agree to this many decimals tie, and log loss decides between them."""
_DIMENSIONS = 3


def build_network_settings(point: np.ndarray, settings: Settings) -> NetworkSettings:
    """Return the network at a `point` of the unit cube: layers, penalty and dropout.

    Layers narrow evenly from the first width of `method.network.hidden` to its last. The learning rate is
    inversely proportional to the added depth, since a deep network diverges at a shallow one's rate.
    """
    base, max_layers = settings.method.network, settings.tune.max_layers
    widths = np.geomspace(base.hidden[0], base.hidden[-1], min(max_layers, 1 + int(point[0] * max_layers)))
    penalty: dict[str, Any] = {
        settings.tune.penalty: float(f"{10 ** np.interp(point[1], (0, 1), PENALTY_EXPONENTS):.1e}")
    }
    hidden = [max(1, round(width / 8)) * 8 for width in widths]
    learning_rate = float(f"{base.learning_rate * min(1, len(base.hidden) / len(hidden)):.3g}")
    return replace(
        base,
        hidden=hidden,
        learning_rate=learning_rate,
        dropout=round(float(point[2]) * MAX_DROPOUT, 2),
        **penalty,
    )


def compute_cost(scores: dict[str, float]) -> float:
    """Lower is better. Log loss is mapped to less than one step of the rounded ROC area."""
    loss = scores["log_loss"]
    return round((1 - scores["roc_auc"]) * 10**AREA_DIGITS) + loss / (1 + loss)


def is_improvement(scores: dict[str, float], defaults: dict[str, float]) -> bool:
    """A few cells of a tiny population can raise a worse network's ROC area, so log loss must agree."""
    return compute_cost(scores) < compute_cost(defaults) and scores["log_loss"] <= defaults["log_loss"]


class Search(Protocol):
    """An ask-and-tell optimizer. It is seeded, so the same costs reproduce the same points."""

    def ask(self) -> np.ndarray: ...

    def tell(self, costs: Sequence[float]) -> None: ...


class SwarmSearch:
    def __init__(self, particles: int, seed: int) -> None:
        from pymoo.algorithms.soo.nonconvex.pso import PSO
        from pymoo.core.problem import Problem
        from pymoo.core.termination import NoTermination

        self._problem = Problem(n_var=_DIMENSIONS, n_obj=1, xl=0.0, xu=1.0)
        # Standard fixed weights, since pymoo's adaptive ones overflow in small swarms; a high velocity,
        # since there are few rounds.
        swarm = PSO(pop_size=particles, adaptive=False, w=0.73, c1=1.5, c2=1.5, max_velocity_rate=0.5)
        self._swarm = swarm.setup(self._problem, termination=NoTermination(), seed=seed)

    def ask(self) -> np.ndarray:
        self._population = self._swarm.ask()
        return self._population.get("X")

    def tell(self, costs: Sequence[float]) -> None:
        from pymoo.problems.static import StaticProblem

        self._swarm.evaluator.eval(StaticProblem(self._problem, F=np.c_[costs]), self._population)
        self._swarm.tell(infills=self._population)


class RandomSearch:
    def __init__(self, particles: int, seed: int) -> None:
        self._particles, self._rng = particles, np.random.default_rng([seed, 1])

    def ask(self) -> np.ndarray:
        return self._rng.random((self._particles, _DIMENSIONS))

    def tell(self, costs: Sequence[float]) -> None:
        """Random search ignores the costs."""
