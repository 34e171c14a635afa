"""How many workers a device gives a workload, and whether they need a Dask cluster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dgcytof.conf.settings import Settings, get_thread_count


@dataclass(frozen=True)
class Workload:
    """Either a cohort of `file_count` files and `event_count` events, or `job_count` independent jobs.

    A job is one task that keeps a worker busy, such as a training run or one run of a sweep.
    """

    file_count: int = 0
    event_count: int = 0
    job_count: int | None = None
    is_training: bool = False


@dataclass(frozen=True)
class WorkerPlan:
    """`create_cluster` takes LocalCluster's keywords. It is None if the workers need no cluster."""

    worker_count: int
    threads_per_worker: int = 1
    create_cluster: Callable[..., Any] | None = None
    cluster_name: str = "Dask"


def plan_cpu_workers(settings: Settings, workload: Workload) -> WorkerPlan:
    """Plan one worker per core, and a cluster only for `scheduler=local`."""
    worker_count = get_thread_count(settings)
    if workload.job_count is not None:
        worker_count = max(1, min(worker_count, workload.job_count))
    return WorkerPlan(worker_count, create_cluster=_create_cpu_cluster if settings.scheduler else None)


def _create_cpu_cluster(**options: Any) -> Any:
    from distributed import LocalCluster

    return LocalCluster(**options)
