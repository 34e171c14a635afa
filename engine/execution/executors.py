"""The executor interface, its submission window, and the thread executor."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dgcytof.core.message_formatting import format_count

Result = TypeVar("Result")

_PENDING_TASKS_PER_SLOT = 4
POLL_INTERVAL_SECONDS = 0.5

_cancellation: ContextVar[threading.Event] = ContextVar("cancellation")
"""In a ThreadExecutor's threads, its shutdown event. Executors that a task opens stop when it is set."""


class Executor(ABC):
    """Runs `function(*shared, task)` for each task, `slot_count` tasks at a time.

    `function` must be importable, and may run twice if a worker is lost. Each `shared` object is sent to a
    worker once, so it must not be mutated afterwards.
    """

    description: str
    slot_count: int

    def map_unordered(
        self, function: Callable[..., Result], tasks: Iterable[Any], *shared: Any
    ) -> Iterator[tuple[Any, Result]]:
        """Yield `(task, result)` in order of completion."""
        tasks = list(tasks)
        return ((tasks[index], result) for index, result in self._run_tasks(function, tasks, shared))

    def map(self, function: Callable[..., Result], tasks: Iterable[Any], *shared: Any) -> list[Result]:
        """Return the results in the order of `tasks`."""
        results = dict(self._run_tasks(function, tasks, shared))
        return [results[index] for index in range(len(results))]

    def _run_tasks(
        self, function: Callable[..., Result], tasks: Iterable[Any], shared: tuple[Any, ...]
    ) -> Iterator[tuple[int, Result]]:
        """Yield `(index, result)`. Few tasks are pending at a time, which bounds the results in memory."""
        unsubmitted = enumerate(tasks)
        pending: dict[Any, int] = {}
        completed: SimpleQueue[Any] = SimpleQueue()
        while True:
            _raise_if_cancelled()
            self._check_workers()
            free_count = max(0, _PENDING_TASKS_PER_SLOT * self.slot_count - len(pending))
            for index, task in islice(unsubmitted, free_count):
                future = self._submit(function, shared, task)
                pending[future] = index
                future.add_done_callback(completed.put)
            if not pending:
                return
            try:
                future = completed.get(timeout=POLL_INTERVAL_SECONDS)
            except Empty:
                continue
            yield pending.pop(future), self._get_result(future)

    @abstractmethod
    def _submit(self, function: Callable[..., Any], shared: tuple[Any, ...], task: Any) -> Any:
        """Return a future of the task."""

    def _get_result(self, future: Any) -> Any:
        return future.result()

    def _check_workers(self) -> None:  # noqa: B027 - A pool's workers are fixed.
        """Update `slot_count`, and raise if no worker can run the pending tasks."""


class ThreadExecutor(Executor):
    """A context manager. With one thread, tasks run in the calling thread."""

    def __init__(self, thread_count: int) -> None:
        self.slot_count = thread_count
        self.description = format_count(thread_count, "thread")
        self._shutdown = threading.Event()
        self._pool = ThreadPoolExecutor(thread_count, "dgcytof", _cancellation.set, (self._shutdown,))

    def __enter__(self) -> ThreadExecutor:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._shutdown.set()
        self._pool.shutdown(cancel_futures=True)

    def _run_tasks(
        self, function: Callable[..., Result], tasks: Iterable[Any], shared: tuple[Any, ...]
    ) -> Iterator[tuple[int, Result]]:
        if self.slot_count > 1:
            yield from super()._run_tasks(function, tasks, shared)
            return
        for index, task in enumerate(tasks):
            _raise_if_cancelled()
            yield index, function(*shared, task)

    def _submit(self, function: Callable[..., Any], shared: tuple[Any, ...], task: Any) -> Future[Any]:
        return self._pool.submit(function, *shared, task)


def _raise_if_cancelled() -> None:
    if (shutdown := _cancellation.get(None)) and shutdown.is_set():
        raise CancelledError
