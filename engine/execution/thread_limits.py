"""Limits on the thread pools that numerical libraries own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np  # noqa: F401 - Only a BLAS that is already loaded can be limited.
from threadpoolctl import threadpool_limits


@contextmanager
def limit_library_threads(worker_count: int | None) -> Iterator[None]:
    """Give BLAS and OpenMP one thread, as in a worker process, and Arrow at most `worker_count`.

    Our own workers call BLAS in parallel, and its number of threads can change the last bit of a sum.
    """
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        if worker_count is not None:
            import pyarrow as pa

            stack.callback(pa.set_cpu_count, pa.cpu_count())
            pa.set_cpu_count(min(worker_count, pa.cpu_count()))
        yield
