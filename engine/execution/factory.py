"""The choice between threads, processes and Dask."""

from __future__ import annotations

from contextlib import AbstractContextManager

from dgcytof.backends import Backend, Workload
from dgcytof.conf.settings import Settings
from dgcytof.execution.executors import Executor, ThreadExecutor

_SMALL_FILE_EVENTS = 30_000
_MIN_FILES_PER_PROCESS = 300  # With fewer, a process takes longer to start than it saves.


def open_executor(
    settings: Settings, backend: Backend, workload: Workload
) -> AbstractContextManager[Executor]:
    """Return the executor for `workers=` and `scheduler=`. Dask and loky are imported only when chosen."""
    if settings.scheduler_address:
        from dgcytof.execution.dask_executor import connect_to_scheduler

        return connect_to_scheduler(settings.scheduler_address)
    plan = backend.plan_workers(settings, workload)
    if plan.create_cluster:
        from dgcytof.execution.local_cluster import start_local_cluster

        return start_local_cluster(plan)
    # Training holds the GIL, and so does most of the work on a small file.
    process_count = plan.worker_count if workload.is_training else 0
    if workload.event_count < workload.file_count * _SMALL_FILE_EVENTS:
        process_count = min(plan.worker_count, workload.file_count // _MIN_FILES_PER_PROCESS)
    if process_count > 1:
        from dgcytof.execution.process_executor import start_processes

        return start_processes(process_count)
    return ThreadExecutor(plan.worker_count * plan.threads_per_worker)
