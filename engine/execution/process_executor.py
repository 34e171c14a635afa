"""The process executor, on loky, whose workers do not import the user's main module."""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from dgcytof.core.errors import DgcytofError
from dgcytof.core.garbage_collection import configure_garbage_collector
from dgcytof.execution.executors import POLL_INTERVAL_SECONDS, Executor
from dgcytof.execution.interrupts import block_sigint_in_children, defer_interrupts, delay_sigterm
from dgcytof.io.atomic_write import translate_write_errors

_WORKER_ENVIRONMENT = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    # By default loky restarts a worker that grows by 300 MB, which training on a large reference does.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize),
}


class ProcessExecutor(Executor):
    """Shared objects reach the workers as pickles in `directory`, which only this user can access."""

    def __init__(self, pool: ProcessPoolExecutor, process_count: int, directory: Path) -> None:
        self.slot_count = process_count
        self.description = f"{process_count} processes"
        self._pool = pool
        self._directory = directory
        self._shared_objects: dict[int, Any] = {}  # The references keep each id unique.

    def _submit(self, function: Callable[..., Any], shared: tuple[Any, ...], task: Any) -> Future[Any]:
        paths = [self._directory / str(id(value)) for value in shared]
        for path, value in zip(paths, shared, strict=True):
            if id(value) not in self._shared_objects:
                with translate_write_errors(path):
                    path.write_bytes(pickle.dumps(value))
                self._shared_objects[id(value)] = value
        with block_sigint_in_children():  # The first submission starts the workers.
            return self._pool.submit(_run_task, function, paths, task)


@contextmanager
def start_processes(process_count: int) -> Iterator[ProcessExecutor]:
    """Yield an executor whose workers are killed when the block exits, or when this process dies."""
    with TemporaryDirectory(prefix="dgcytof-") as directory:
        pool = ProcessPoolExecutor(
            process_count,
            initializer=_initialize_worker,
            initargs=(os.getpid(), directory),
            env=_WORKER_ENVIRONMENT,
        )
        try:
            yield ProcessExecutor(pool, process_count, Path(directory))
        except BrokenProcessPool as error:
            raise DgcytofError(
                "A worker process was killed, possibly for lack of memory. Run the same command to resume, "
                f"with fewer than workers={process_count} if it happens again."
            ) from error
        finally:
            with defer_interrupts():
                pool.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int, directory: str) -> None:
    delay_sigterm()
    configure_garbage_collector()
    threading.Thread(target=_exit_with_parent, args=(parent_pid, directory), daemon=True).start()


def _exit_with_parent(parent_pid: int, directory: str) -> None:
    while os.getppid() == parent_pid:
        time.sleep(POLL_INTERVAL_SECONDS)
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def _run_task(function: Callable[..., Any], shared_paths: list[Path], task: Any) -> Any:
    return function(*map(_load_shared_object, shared_paths), task)


@cache
def _load_shared_object(path: Path) -> Any:
    return pickle.loads(path.read_bytes())
