"""Training batches: gated cells, and synthetic cells that the teacher labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from dgcytof.conf.method import NetworkSettings

MAX_SYNTHETIC_CELLS = 60_000
SYNTHETIC_NOISE_LEVELS = (0.0, 0.2, 0.4)
JITTER_FADE = (0.65, 0.8)
"""Fractions of the training between which jitter falls to 0, so that gates which touch can sharpen."""
ABSENT_LOGIT = -1e4

_BATCHES_PER_DRAW = 50


class BatchSampler:
    """Draws batches of real cells with their own class, followed by `synthetic_count` synthetic cells."""

    def __init__(
        self,
        values: np.ndarray,
        classes: np.ndarray,
        class_count: int,
        settings: NetworkSettings,
        rng: np.random.Generator,
    ) -> None:
        self._settings, self._rng = settings, rng
        self._values = values[np.argsort(classes, kind="stable")]
        self.sizes = np.bincount(classes, minlength=class_count)
        shares = np.where(self.sizes > 0, self.sizes ** (1.0 - settings.balance), 0)
        self._shares = shares / shares.sum()
        self.synthetic_count = int(settings.batch_size * settings.synthetic)
        self.real_count = settings.batch_size - self.synthetic_count
        self._synthetic_values = np.empty((1, values.shape[1]), np.float32)
        self._synthetic_targets = np.empty((1, class_count), np.float32)
        # Adding the log sampling rates to the real cells' logits keeps the outputs from learning them.
        self.logit_offsets = np.zeros((settings.batch_size, class_count), np.float32)
        log_rates = -settings.balance * np.log(np.maximum(self.sizes, 1))
        self.logit_offsets[: self.real_count] = settings.prior * (log_rates - log_rates.mean())
        self.logit_offsets[:, self.sizes == 0] = ABSENT_LOGIT

    def add_synthetic_cells(self, predict: Callable[[np.ndarray], np.ndarray], batch_count: int) -> None:
        """Make cells with noise and with some markers from another cell, and label them with `predict`."""
        count = max(1, min(MAX_SYNTHETIC_CELLS, batch_count * self.synthetic_count // 4))
        values, donors = (self._draw_real_cells(count)[0] for _ in range(2))
        swap_rates = self._settings.swap * self._rng.integers(3, size=(count, 1))
        values = np.where(self._rng.random(values.shape) < swap_rates, donors, values)
        noise_levels = self._rng.choice(SYNTHETIC_NOISE_LEVELS, (count, 1)).astype(np.float32)
        self._synthetic_values = values + noise_levels * self._rng.standard_normal(values.shape, np.float32)
        self._synthetic_targets = predict(self._synthetic_values)

    def iter_batch_groups(self, batch_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield values (batches x cells x markers) and target probabilities (batches x cells x classes)."""
        identity = np.eye(len(self.sizes), dtype=np.float32)
        for first in range(0, batch_count, _BATCHES_PER_DRAW):
            count = min(_BATCHES_PER_DRAW, batch_count - first)
            values, classes = self._draw_real_cells((count, self.real_count))
            if self._settings.jitter:
                # Uniform noise is several times faster to draw. The factor gives it a deviation of 1.
                noise = (self._rng.random(values.shape, np.float32) - 0.5) * math.sqrt(12)
                # Most cells get almost none, so an edge that the gated cells touch stays where it was drawn.
                amplitude = self._settings.jitter * float(np.interp(first / batch_count, JITTER_FADE, (1, 0)))
                deviations = amplitude * self._rng.random((*classes.shape, 1), np.float32) ** 4
                values += noise * deviations
            rows = self._rng.integers(len(self._synthetic_values), size=(count, self.synthetic_count))
            values = np.concatenate([values, self._synthetic_values[rows]], axis=1)
            targets = np.concatenate([identity[classes], self._synthetic_targets[rows]], axis=1)
            yield values, targets

    def _draw_real_cells(self, shape: int | tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        classes = self._rng.choice(len(self.sizes), shape, p=self._shares)
        first_rows = np.cumsum(self.sizes) - self.sizes
        rows = first_rows[classes] + (self._rng.random(shape) * self.sizes[classes]).astype(np.int64)
        return self._values.take(rows, axis=0), classes
