"""From a pool of cells whose labels an algorithm gave, to an ordinary model."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from dgcytof.conf.method import NetworkSettings
from dgcytof.conf.settings import Settings
from dgcytof.core.samples import Channel, Reference
from dgcytof.stages.alignment.correction import Correction

BRIEF_TRAINING: dict[str, Any] = {
    "batches": 500,
    "steps": 0,
    "synthetic": 0.0,
    "marker_penalty": 0.0,
    "keep_weights": 1.0,
}
"""Such labels are a smooth function of all markers, so the network needs no teacher, cuts or pruning."""


@dataclass(frozen=True)
class CellPool:
    """Cleaned, batch-corrected arcsinh `values` in random order. Each represents `weights` cells."""

    values: np.ndarray
    weights: np.ndarray
    markers: tuple[Channel, ...]
    cofactor: float
    corrections: dict[str, Correction | None] = field(default_factory=dict)
    """By sample name."""

    def build_reference(self, label: np.ndarray, populations: tuple[str, ...]) -> Reference:
        sample = np.zeros(len(label), np.int32)
        return Reference(
            self.values, label.astype(np.int16), sample, self.markers, populations, ("pool",), self.cofactor
        )


def shorten_training(settings: Settings, **changes: Any) -> Settings:
    """Apply BRIEF_TRAINING and `changes` to those of the network's settings that are at their default."""
    network, defaults = settings.method.network, asdict(NetworkSettings())
    changes = {
        name: value
        for name, value in (BRIEF_TRAINING | changes).items()
        if getattr(network, name) == defaults[name]
    }
    return replace(settings, method=replace(settings.method, network=replace(network, **changes)))
