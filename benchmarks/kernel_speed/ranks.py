"""Ranks with ties averaged: by counting, beside the libraries, which sort."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata

from benchmarks.common.tables import Row
from benchmarks.common.timing import get_clock, measure_min_seconds
from dgcytof.backends import Backend
from dgcytof.core.cells import Array
from dgcytof.simulate import simulate_cells


def rank_with_torch(values: Array) -> Array:
    x = torch.from_dlpack(values)
    ordered = x.sort(dim=1).values
    below, through = (torch.searchsorted(ordered, x, right=right, out_int32=True) for right in (False, True))
    return (below + through + 1) / 2


def rank_with_arrays(xp: Any, values: Array) -> Array:
    """Each run of equal values in a sorted row gets the mean of its positions."""
    order = xp.argsort(values, axis=1)
    ordered = xp.take_along_axis(values, order, axis=1)
    starts = xp.ones(values.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = xp.flatnonzero(starts)
    length = xp.diff(xp.append(first, values.size))
    mean = (first % values.shape[1] + (length + 1) / 2).astype(np.float32)
    ranks = xp.empty_like(values)
    ranks[xp.arange(len(values))[:, None], order] = mean[xp.cumsum(starts) - 1].reshape(values.shape)
    return ranks


def measure_ranks(backend: Backend, options: Namespace) -> Iterator[Row]:
    """Million cells/s on one core, or with the cells on the GPU. Each result is checked against SciPy's."""
    is_gpu = backend.name == "cuda"
    cell_count = options.cells or (4_000_000 if is_gpu else 100_000)
    libraries = {
        "Torch": rank_with_torch,
        "CuPy" if is_gpu else "NumPy": partial(rank_with_arrays, backend.xp),
    }
    if not is_gpu:
        libraries["SciPy"] = partial(rankdata, axis=1)
    for marker_count in (13, 32, 64):
        distinct = np.arcsinh(simulate_cells(min(cell_count, 100_000), marker_count)[0] / np.float32(5))
        values = backend.upload(np.resize(distinct, (cell_count, marker_count)))
        expected = rankdata(distinct[:500], axis=1)
        centred = backend.download(backend.compute_ranks(values[:500])[0])
        np.testing.assert_equal((centred + marker_count + 1) / 2, expected)
        for method in libraries.values():
            np.testing.assert_equal(backend.download(backend.xp.from_dlpack(method(values[:500]))), expected)
        methods = {"dgcytof": backend.compute_ranks, **libraries}
        calls = {
            name: partial(_run_synchronously, backend, method, values) for name, method in methods.items()
        }
        seconds = measure_min_seconds(calls, 3, get_clock(backend.name))
        rates = {name: cell_count / value / 1e6 for name, value in seconds.items()}
        ratio = rates["dgcytof"] / max(rates[name] for name in libraries)
        yield {"Markers": marker_count, **rates, "Times the best library": ratio}


def _run_synchronously(backend: Backend, method: Callable[[Array], Any], values: Array) -> None:
    method(values)
    if backend.name == "cuda":  # Torch has a stream of its own.
        backend.xp.cuda.runtime.deviceSynchronize()
