"""Random choices of cells that do not depend on how a cohort is partitioned."""

from __future__ import annotations

import hashlib
from functools import lru_cache

import numpy as np

from dgcytof.core.cells import Array

KEY_RANGE = 2.0**32
_RUN_LENGTH = 32


def compute_sample_seed(seed: int, sample_name: str) -> int:
    """Return a uint32 that makes a sample's keys independent of those of any other sample or seed."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{sample_name}".encode(errors="surrogatepass")).digest()[:4])


def compute_cell_keys(sample_seeds: Array, rows: Array) -> Array:
    """Hash uint32 `rows` to uniform uint32 keys, on either device. `sample_seeds` is a scalar or an array."""
    keys = rows * np.uint32(0x9E3779B1)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser, keyed twice.
        keys ^= sample_seeds
        keys ^= keys >> np.uint32(shift)
        keys *= np.uint32(multiplier)
    keys ^= keys >> np.uint32(16)
    return keys


def spread_rows(event_count: int, count: int) -> np.ndarray:
    """Return up to `count` ascending rows, one from each equal interval of an acquisition.

    They depend on neither seed nor name, so a copy of a file is treated exactly as the file is.
    """
    if event_count <= count:
        return np.arange(event_count)
    edges = np.arange(count + 1) * event_count // count
    return edges[:-1] + (_draw_uniform(count) * np.diff(edges)).astype(np.int64)


def spread_runs(event_count: int, count: int) -> np.ndarray:
    """Like `spread_rows`, but in a large file return short runs of rows, which are faster to read."""
    if event_count < 4 * count or count < 64 * _RUN_LENGTH:
        return spread_rows(event_count, count)
    starts = spread_rows(event_count // _RUN_LENGTH, -(-count // _RUN_LENGTH)) * _RUN_LENGTH
    return (starts[:, None] + np.arange(_RUN_LENGTH)).ravel()[:count]


def allocate_quotas(sizes: np.ndarray, total: int) -> np.ndarray:
    """Cap all `sizes` at the one limit at which they sum to about `total`, so small groups stay whole."""
    ordered = np.sort(sizes)
    limits = (total - (np.cumsum(ordered) - ordered)) // np.arange(len(sizes), 0, -1)
    binding = limits[limits < ordered]
    return np.minimum(sizes, max(binding[0], 1)) if len(binding) else sizes


def rank_within_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each item's rank, from 0, among the items of its group, by ascending key."""
    order = np.lexsort((keys, groups))
    ordered = groups[order]
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return ranks


def sample_by_class(
    classes: np.ndarray, total: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return about `total` shuffled rows with small classes whole, and the cells that each row represents."""
    sizes = np.bincount(classes)
    quotas = allocate_quotas(sizes, total)
    rows = np.flatnonzero(rank_within_groups(classes, rng.random(len(classes))) < quotas[classes])
    rng.shuffle(rows)
    return rows, sizes[classes[rows]] / quotas[classes[rows]]


@lru_cache(maxsize=16)
def _draw_uniform(count: int) -> np.ndarray:
    return np.random.default_rng(0).random(count)
