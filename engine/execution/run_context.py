"""The executors, the back end and the timer of one run over a cohort."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple

from dgcytof.backends import Backend, Workload, select_backend, select_client_backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.settings import Settings
from dgcytof.core.progress import StageTimer
from dgcytof.core.samples import Sample
from dgcytof.execution.executors import Executor
from dgcytof.execution.factory import open_executor

logger = logging.getLogger(__name__)


class Device(NamedTuple):
    """Where the per-cell stages run. `name` is what a worker gives `select_backend`."""

    name: str
    description: str
    task_events: int
    executor: Executor


class RunContext:
    """A GPU takes seconds to start, so it is selected in the background while the host stages run."""

    def __init__(
        self, settings: Settings, samples: Sequence[Sample], timer: StageTimer, stack: ExitStack
    ) -> None:
        self.settings, self.timer, self._stack = settings, timer, stack
        self._workload = Workload(len(samples), sum(sample.source.events for sample in samples))
        selector = stack.enter_context(ThreadPoolExecutor(1, "dgcytof-device"))
        self._selection = selector.submit(select_client_backend, settings, self._workload.event_count)

    @property
    def backend(self) -> Backend:
        """The back end of this process, which runs discovery and the report."""
        return self._selection.result()

    @cached_property
    def host_executor(self) -> Executor:
        """Runs the stages that need no GPU. With `scheduler=`, the cluster runs those too."""
        backend = self.backend if self.settings.scheduler else CpuBackend()
        return self._stack.enter_context(open_executor(self.settings, backend, self._workload))

    @cached_property
    def device(self) -> Device:
        backend, executor = self.backend, self.host_executor
        properties = backend.name, backend.description, backend.task_events
        if self.settings.scheduler_address:  # Its workers may have GPUs where this machine has none.
            [properties] = executor.map(_describe_device, [self._workload.event_count], self.settings.device)
        elif not (self.settings.scheduler or isinstance(backend, CpuBackend)):
            executor = self._stack.enter_context(open_executor(self.settings, backend, self._workload))
        event_count = f"{self._workload.event_count:,}"
        logger.info("Processing %s events on %s, with %s.", event_count, properties[1], executor.description)
        return Device(*properties, executor)


@contextmanager
def open_run_context(
    settings: Settings, samples: Sequence[Sample], timer: StageTimer
) -> Iterator[RunContext]:
    with ExitStack() as stack:
        yield RunContext(settings, samples, timer, stack)


def _describe_device(device: str, event_count: int) -> tuple[str, str, int]:
    backend = select_backend(device, event_count)
    return backend.name, backend.description, backend.task_events
