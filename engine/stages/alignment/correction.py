"""A batch correction: one increasing curve per marker, on the arcsinh scale."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.model import Curves
from dgcytof.kernels.segments import pack_curves
from dgcytof.stages.classification.classifier import make_segment


@dataclass(frozen=True)
class Correction:
    """Marker `m` goes from `x` to `x + curves[m](x)`. Beyond a curve's ends that is a constant shift."""

    curves: Curves

    @cached_property
    def table(self) -> np.ndarray:
        """The curves as `Segment.curves`."""
        return pack_curves(self.curves)

    def apply(self, backend: Backend, values: np.ndarray) -> np.ndarray:
        """Return corrected host cells (float32, cells x markers), as labelling sees them."""
        if values.shape[1] != len(self.table):
            raise ValueError(f"values has {values.shape[1]} markers, but the correction {len(self.table)}.")
        return backend.download(backend.load_batch([make_segment(values, curves=self.table)]).transform())

    def to_json(self) -> dict[str, Any]:
        return {name: array.tolist() for name, array in vars(self.curves).items()}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Correction:
        return Correction(Curves(**{name: np.array(array, np.float32) for name, array in data.items()}))
