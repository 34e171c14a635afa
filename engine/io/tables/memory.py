"""A source for events that are in host or GPU memory."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.samples import Block, BlockReader, Channel


@dataclass(frozen=True)
class ArraySource:
    """Float32 `values` (events x channels), as a NumPy or CuPy array. `rows` are theirs in a larger table."""

    values: Array
    channels: tuple[Channel, ...]
    rows: np.ndarray | None = None
    path: None = None

    @property
    def events(self) -> int:
        return len(self.values)

    @property
    def block_edges(self) -> None:
        return None

    def read(self, start: int, stop: int, columns: Sequence[int], device: BlockReader) -> Block:
        return Block(device.upload(self.values[start:stop]), np.array(columns, np.intp))

    def take(self, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        return _to_host(self.values[rows]).take(columns, axis=1)

    def table_rows(self) -> np.ndarray | None:
        return self.rows

    def fingerprint(self) -> str:
        """Hash each event to one word first, so that only 4 bytes per event are copied from a GPU."""
        digest = hashlib.blake2b(repr(self.channels).encode(), digest_size=16)
        for start in range(0, self.events, 1 << 20):
            bits = self.values[start : start + (1 << 20)]
            hashes = bits[:, 0].copy().view(np.uint32)
            for column in range(1, bits.shape[1]):
                hashes = (hashes ^ (hashes >> np.uint32(15))) * np.uint32(0x9E3779B1) + bits[:, column].view(
                    np.uint32
                )
            digest.update(_to_host(hashes).tobytes())
        return digest.hexdigest()


def _to_host(values: Array) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.get()
