"""On the first run, compile the kernels of discovery and the report beside the labelling kernel.

Numba compiles one function at a time in a process, so a second process, running this module, fills its cache.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dgcytof.backends.cpu import CpuBackend


@contextmanager
def precompile_kernels() -> Iterator[None]:
    """Run the second process until the block exits, unless the labelling kernel is cached already."""
    from dgcytof.kernels.jit import needs_caching
    from dgcytof.kernels.label import label_events

    if not needs_caching(label_events):
        yield
        return
    # -P keeps the working directory's modules from shadowing ours. A failure only leaves the cache empty.
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    backend, points = CpuBackend(), np.random.default_rng(0).random((64, 2), np.float32)
    backend.cluster_hdbscan(backend.embed_umap(points, 2, 5, 0.1, seed=0, epochs=1), 5, 5)
    backend.sum_ranks(points, np.zeros(len(points), np.int16), 1)
