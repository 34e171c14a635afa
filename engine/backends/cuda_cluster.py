"""Which GPUs get a worker, and the Dask-CUDA cluster that gives each one process and one memory pool."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from dgcytof.backends import cuda_driver, cuda_requirements
from dgcytof.backends.cuda_driver import Gpu
from dgcytof.backends.worker_plan import WorkerPlan, Workload
from dgcytof.conf.settings import Settings, count_usable_cores
from dgcytof.core.errors import DeviceError, SettingsError
from dgcytof.core.message_formatting import format_count, format_list

logger = logging.getLogger(__name__)

_MAX_THREADS_PER_GPU = 8  # While one thread's chunk is on the GPU, the others read and write files.
_EVENTS_PER_GPU = 25_000_000  # With fewer, a worker takes longer to start than it saves.
_INITIAL_POOL_SIZE = "1GiB"
_SINGLE_GPU_FIX = "Set workers=1 and no scheduler= to use one GPU without a cluster."


def plan_cuda_workers(settings: Settings, workload: Workload) -> WorkerPlan:
    """Plan one worker per GPU, and a cluster for several GPUs or `scheduler=local`."""
    gpus = list_worker_gpus()
    if settings.workers and settings.workers > max(1, len(gpus)):
        logger.warning(
            "workers=%d, but only %s can have a worker.", settings.workers, format_count(len(gpus), "GPU")
        )
    gpus = gpus[: settings.workers][: workload.job_count]
    if workload.file_count and not (settings.workers or settings.scheduler):
        gpus = gpus[: -(-workload.event_count // _EVENTS_PER_GPU)]
    needs_cluster = len(gpus) > 1 or bool(settings.scheduler)
    if needs_cluster and not gpus:
        raise DeviceError(
            "scheduler=local, but the only GPU is in compute mode EXCLUSIVE_PROCESS, and this process holds "
            f"it. {_SINGLE_GPU_FIX}"
        )
    if needs_cluster and not find_spec("dask_cuda"):
        if settings.workers or settings.scheduler:
            raise SettingsError(
                f"GPU workers need Dask-CUDA. {cuda_requirements.get_install_advice()}. {_SINGLE_GPU_FIX}"
            )
        logger.warning(
            "Using 1 of %d GPUs: Dask-CUDA is missing. %s.", len(gpus), cuda_requirements.get_install_advice()
        )
        needs_cluster = False
    worker_count = len(gpus) if needs_cluster else 1
    thread_count = (
        1 if workload.job_count else min(_MAX_THREADS_PER_GPU, count_usable_cores() // worker_count)
    )
    create_cluster = partial(create_cuda_cluster, gpus, workload.is_training) if needs_cluster else None
    return WorkerPlan(worker_count, max(1, thread_count), create_cluster, "Dask-CUDA")


def list_worker_gpus() -> list[Gpu]:
    """Return the supported GPUs in visible order, less the first if this process holds it exclusively."""
    gpus = cuda_driver.query_driver().gpus
    return [
        gpu
        for index, gpu in enumerate(gpus)
        if not (index == 0 and gpu.is_exclusive) and not cuda_requirements.check_gpu(gpu)
    ]


def create_cuda_cluster(gpus: Sequence[Gpu], uses_torch: bool, **options: Any) -> Any:
    """Start a worker on each of `gpus`. Warn of those that fail, and raise DeviceError if all do."""
    # Dask-CUDA leaves a worker's start-up error in a callback, whose traceback Tornado would log.
    tornado_logger, log_filter = logging.getLogger("tornado.application"), lambda record: False
    tornado_logger.addFilter(log_filter)
    try:
        cluster = _define_cluster_class(uses_torch)(
            CUDA_VISIBLE_DEVICES=[gpu.uuid for gpu in gpus], device_memory_limit=None, **options
        )
        errors = cluster.sync(_remove_failed_workers, cluster)
    except Exception as error:
        raise DeviceError(
            f"Dask-CUDA failed to start: {_describe_root_cause(error)}. {_SINGLE_GPU_FIX}"
        ) from error
    finally:
        tornado_logger.removeFilter(log_filter)
    failures = format_list(
        f"{gpu.name} {gpu.uuid} ({errors[gpu.uuid]})" for gpu in gpus if gpu.uuid in errors
    )
    if len(errors) == len(gpus):
        cluster.close()
        raise DeviceError(f"No Dask-CUDA worker could start: {failures}. {_SINGLE_GPU_FIX}")
    if errors:
        logger.warning(
            "Using %d of %d GPUs. No worker could start on %s.", len(gpus) - len(errors), len(gpus), failures
        )
    return cluster


def _define_cluster_class(uses_torch: bool) -> type:
    from dask_cuda import LocalCUDACluster

    class Cluster(LocalCUDACluster):
        def new_worker_spec(self) -> dict[str, Any]:
            """Dask-CUDA's own spec imports cuDF, which takes seconds, and ignores the affinity mask.

            Its preload is not needed, since a worker that sees one GPU cannot create a context on another.
            """
            uuid = next(uuid for uuid in self.cuda_visible_devices if uuid not in self.worker_spec)
            options: dict[str, Any] = {
                "env": {"CUDA_VISIBLE_DEVICES": uuid},
                "plugins": _create_plugins(uuid, uses_torch),
            }
            options |= {"preload": None, "preload_argv": None}
            return {uuid: self.new_spec | {"options": self.new_spec["options"] | options}}

    return Cluster


def _create_plugins(uuid: str, uses_torch: bool) -> list[Any]:
    from dask_cuda.plugins import CPUAffinity, RMMSetup
    from dask_cuda.utils import get_cpu_affinity

    cores = os.sched_getaffinity(0)
    with suppress(TypeError):  # Dask-CUDA raises it for a UUID when NVML reports no affinity.
        cores = cores & set(get_cpu_affinity(uuid)) or cores
    if not find_spec("rmm"):
        return [CPUAffinity(cores)]
    memory_pool = RMMSetup(
        initial_pool_size=_INITIAL_POOL_SIZE,
        maximum_pool_size=None,
        managed_memory=False,
        async_alloc=False,
        release_threshold=None,
        log_directory=None,
        track_allocations=False,
        external_lib_list=["cupy", "torch"] if uses_torch else ["cupy"],
    )
    return [CPUAffinity(cores), memory_pool]


async def _remove_failed_workers(cluster: Any) -> dict[str, str]:
    """Return the cause of each failure by UUID."""
    errors = {}
    for uuid, nanny in list(cluster.workers.items()):
        try:
            await nanny  # This raises its start-up error again.
        except Exception as error:
            errors[uuid] = _describe_root_cause(error)
            del cluster.workers[uuid], cluster.worker_spec[uuid]
    return errors


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
