"""Sampled cells as discovery sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class WeightedCells:
    """`values` are corrected, and `weight` is the number of its sample's cells that each row represents."""

    values: np.ndarray
    classes: np.ndarray
    novelty: np.ndarray
    sample: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: Any) -> WeightedCells:
        return WeightedCells(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: WeightedCells) -> WeightedCells:
        return WeightedCells(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )
