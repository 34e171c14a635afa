"""Starting and stopping a Dask or Dask-CUDA cluster on this machine."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
import loky  # noqa: F401 - Importing it registers the "loky" start method.
from distributed import Client, LocalCluster, Nanny

from dgcytof.backends.worker_plan import WorkerPlan
from dgcytof.core.errors import DgcytofError
from dgcytof.core.garbage_collection import configure_garbage_collector
from dgcytof.execution.dask_executor import DaskExecutor
from dgcytof.execution.interrupts import block_sigint_in_children, defer_interrupts, delay_sigterm

CLUSTER_OPTIONS: dict[str, Any] = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    # Dask opens an HTTP port even without a dashboard: keep it on loopback, and off the shared 8787.
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    # Tasks are bounded and leave nothing to spill, so a limit could only pause a worker indefinitely.
    "memory_limit": 0,
    # We report failures ourselves. Dask would repeat them with tracebacks, and log errors on shutdown.
    "silence_logs": logging.CRITICAL,
}
_DASK_CONFIG: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask's default returns freed memory to the system at once, so each chunk would page-fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # Unlike "spawn", this does not run the user's script again in each worker.
    "distributed.worker.multiprocessing-method": "loky",
}
_NANNY_VARIABLES = ("PYTHONHASHSEED", "__DASK_PARENT_PID")
_WORKER_RESTART_TIMEOUT_SECONDS = 60
_WORKER_CLOSE_TIMEOUT_SECONDS = 0.5


@contextmanager
def start_local_cluster(plan: WorkerPlan) -> Iterator[DaskExecutor]:
    """Yield an executor on a new cluster, which listens on loopback only."""
    assert plan.create_cluster
    with dask.config.set(_DASK_CONFIG), ExitStack() as stack:
        # A nanny writes these to our own environment whenever it starts or restarts its worker.
        nanny_variables = [*dask.config.get("distributed.nanny.pre-spawn-environ"), *_NANNY_VARIABLES]
        stack.enter_context(_restore_environment([*nanny_variables, "RAPIDS_NO_INITIALIZE"]))
        with block_sigint_in_children(), _restore_environment(nanny_variables):
            try:
                cluster = plan.create_cluster(
                    n_workers=plan.worker_count, threads_per_worker=plan.threads_per_worker, **CLUSTER_OPTIONS
                )
            except (RuntimeError, OSError) as error:
                raise DgcytofError(
                    f"scheduler=local: the Dask cluster failed to start ({error.__cause__ or error}). "
                    "Remove scheduler= to run without a cluster."
                ) from error
            stack.callback(_close_cluster, cluster)
            client = Client(cluster, set_as_default=False)
            stack.callback(defer_interrupts()(client.close))
            client.run(_initialize_worker, on_error="ignore")
        yield DaskExecutor(client, f"{plan.cluster_name} workers", _WORKER_RESTART_TIMEOUT_SECONDS)


@contextmanager
def _restore_environment(names: Iterable[str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _initialize_worker() -> None:
    delay_sigterm()
    configure_garbage_collector()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # silence_logs ends before the worker does.


@defer_interrupts()
def _close_cluster(cluster: LocalCluster) -> None:
    async def close_workers() -> None:
        await asyncio.gather(*map(_close_worker, cluster.workers.values()))

    cluster.sync(close_workers)
    cluster.close()


async def _close_worker(nanny: Nanny) -> None:
    """Kill a worker that is still running a task, which its nanny would wait seconds for.

    A short timeout on `Nanny.close` would also shorten its wait for the killed process, and then raise.
    """
    closing = asyncio.ensure_future(nanny.close())
    await asyncio.wait([closing], timeout=_WORKER_CLOSE_TIMEOUT_SECONDS)
    if pid := nanny.pid:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    await closing
