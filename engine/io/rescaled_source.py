"""A source whose values were stored under another transform than the model's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.samples import Block, BlockReader, Channel, Source


def rescale_values(values: Array, factor: float, is_linear: bool) -> Array:
    """Return `max(x, 0) * factor` if `is_linear`, else `arcsinh(sinh(x) * factor)`: another cofactor."""
    with np.errstate(over="ignore", invalid="ignore"):
        if is_linear:
            # Adding `0 * values` keeps an infinite value non-finite, so that its event is still removed.
            return (np.maximum(values, 0) + 0 * values) * np.float32(factor)
        return np.arcsinh(np.sinh(values) * np.float32(factor))


@dataclass(frozen=True)
class RescaledSource:
    """`source`, with `rescale_values` applied to the channels in `rescaled_columns`."""

    source: Source
    rescaled_columns: frozenset[int]
    factor: float
    is_linear: bool

    @property
    def path(self) -> Path | None:
        return self.source.path

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self.source.channels

    @property
    def events(self) -> int:
        return self.source.events

    @property
    def block_edges(self) -> list[int] | None:
        return self.source.block_edges

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        block = self.source.read(start, stop, columns, device)
        return Block(self._rescale(block.data[:, block.columns], columns), np.arange(len(columns)))

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        return self._rescale(self.source.take(rows, columns), columns)

    def table_rows(self) -> np.ndarray | None:
        return self.source.table_rows()

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}-{self.factor}-{self.is_linear}"

    def _rescale(self, stored: Array, columns: Sequence[int]) -> Array:
        values = stored.astype(np.float32)
        indices = [index for index, column in enumerate(columns) if column in self.rescaled_columns]
        values[:, indices] = rescale_values(values[:, indices], self.factor, self.is_linear)
        return values
