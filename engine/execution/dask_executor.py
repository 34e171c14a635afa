"""The Dask executor, and the connection to a running scheduler.

A KeyboardInterrupt inside a call to Dask leaves its event loop with an incomplete request. So interrupts are
deferred during those calls, and delivered in the waits between them.
"""

from __future__ import annotations

import logging
import pkgutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker
from distributed.client import ClosedClientError, FutureCancelledError
from distributed.comm import CommClosedError

from dgcytof.core.errors import DgcytofError, SettingsError
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.core.version import __version__
from dgcytof.execution.executors import POLL_INTERVAL_SECONDS, Executor
from dgcytof.execution.interrupts import defer_interrupts

logger = logging.getLogger(__name__)

_WORKER_TIMEOUT_SECONDS = 600  # A batch queue may take minutes to start or replace a worker.
_SCHEDULER_TIMEOUT_SECONDS = 60
_VERSION_ATTRIBUTE = "dgcytof:__version__"


class _SharedObject(WorkerPlugin):
    """An object on every worker. Unlike scattered data, a plugin also reaches workers that join later."""

    def __init__(self, value: Any) -> None:
        self.value = value


class DaskExecutor(Executor):
    """`label` formats the description. The run fails after `worker_timeout` seconds without any worker."""

    def __init__(self, client: Client, label: str, worker_timeout: float) -> None:
        self.client = client
        self._label = label
        self._worker_timeout = worker_timeout
        self._worker_addresses: set[str] = set()
        self._max_worker_count = 0
        self._last_check_time = self._last_worker_time = time.monotonic()
        self._is_scheduler_lost = False
        self._plugins: dict[int, tuple[str, Any]] = {}  # The references keep each id unique.
        self._update_workers()

    def wait_for_worker(self) -> None:
        if not self._worker_addresses:
            logger.info("Waiting up to %g s for a Dask worker to connect.", self._worker_timeout)
        while not self._worker_addresses:
            time.sleep(POLL_INTERVAL_SECONDS)
            self._update_workers()

    def unregister_plugins(self) -> None:
        for name, _ in () if self._is_scheduler_lost else self._plugins.values():
            with defer_interrupts(), suppress(Exception):  # It fails on workers that never loaded the plugin.
                self.client.unregister_worker_plugin(name)

    def _check_workers(self) -> None:
        if time.monotonic() - self._last_check_time >= POLL_INTERVAL_SECONDS:
            self._update_workers()

    def _update_workers(self) -> None:
        with self._translate_connection_errors():
            thread_counts = self.client.nthreads(callback_timeout=_SCHEDULER_TIMEOUT_SECONDS)
        if lost_addresses := self._worker_addresses - thread_counts.keys():
            logger.warning(
                "Lost %s (%s); %d connected. Unfinished tasks will run again.",
                format_count(len(lost_addresses), "Dask worker"),
                format_list(sorted(lost_addresses)),
                len(thread_counts),
            )
        self._last_check_time = time.monotonic()
        if thread_counts or self._worker_addresses:
            self._last_worker_time = self._last_check_time
        elif self._last_check_time - self._last_worker_time > self._worker_timeout:
            raise DgcytofError(
                f"The Dask cluster has had no worker for {self._worker_timeout:g} s. Check the workers' logs "
                "and memory, then run the same command to resume."
            )
        self._worker_addresses = set(thread_counts)
        self._max_worker_count = max(self._max_worker_count, len(thread_counts))
        self.description = f"{self._max_worker_count} {self._label}"
        self.slot_count = max(1, sum(thread_counts.values()))

    def _submit(self, function: Callable[..., Any], shared: tuple[Any, ...], task: Any) -> Future:
        # Inside a partial, Dask does not search the task for keys and futures.
        call = partial(_run_task, __version__, function, [self._broadcast(value) for value in shared], task)
        with self._translate_connection_errors():
            return self.client.submit(call, key=f"dgcytof-{uuid.uuid4()}")

    def _broadcast(self, value: Any) -> str:
        """Return the name of the plugin that holds `value`, registering it on first use."""
        if id(value) not in self._plugins:
            # The scheduler keeps a plugin even if its registration fails, so record the name first.
            name, _ = self._plugins[id(value)] = f"dgcytof-{uuid.uuid4().hex}", value
            with self._translate_connection_errors():
                try:
                    self.client.register_plugin(_SharedObject(value), name=name)
                except OSError:
                    raise
                except Exception as error:
                    raise _create_installation_error(
                        f"a worker cannot load the run's data ({error})"
                    ) from error
        return self._plugins[id(value)][0]

    def _get_result(self, future: Future) -> Any:
        try:
            with defer_interrupts():
                return future.result()
        except KilledWorker as error:
            raise DgcytofError(
                "One task killed several Dask workers, possibly for lack of memory. Run the same command to "
                "resume, with fewer workers or a lower chunk_size= if it happens again."
            ) from error
        except (FutureCancelledError, CommClosedError):
            with self._translate_connection_errors():
                raise

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            with defer_interrupts():
                yield
        except (OSError, ClosedClientError, FutureCancelledError) as error:
            self._is_scheduler_lost = True
            raise DgcytofError(
                "Lost the connection to the Dask scheduler. Restart it, then run the same command to resume."
            ) from error


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[DaskExecutor]:
    """Yield an executor on the scheduler at `address`, once it has a worker."""
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"scheduler={address}: cannot connect to a Dask scheduler ({error}). Give the address that "
            "`dask scheduler` printed, or scheduler=local to start a cluster on this machine."
        ) from error
    with client:
        executor = DaskExecutor(client, "Dask workers of a running scheduler", _WORKER_TIMEOUT_SECONDS)
        executor.wait_for_worker()
        _check_cluster_versions(client)
        try:
            yield executor
        finally:
            executor.unregister_plugins()


@defer_interrupts()
def _check_cluster_versions(client: Client) -> None:
    """The scheduler unpickles every task, so it needs dgcytof too. `resolve_name` runs without it."""
    try:
        versions = {"the scheduler": client.run_on_scheduler(pkgutil.resolve_name, _VERSION_ATTRIBUTE)}
    except (ImportError, AttributeError) as error:
        versions = {"the scheduler": error}
    for address, version in client.run(pkgutil.resolve_name, _VERSION_ATTRIBUTE, on_error="return").items():
        if not isinstance(version, OSError):  # That worker has just left.
            versions[f"worker {address}"] = version
    problems = [
        f"{host} has dgcytof {version}"
        if isinstance(version, str)
        else f"{host} cannot import it ({version})"
        for host, version in versions.items()
        if version != __version__
    ]
    if problems:
        raise _create_installation_error(format_list(problems))


def _create_installation_error(problem: str, version: str = __version__) -> SettingsError:
    return SettingsError(
        f"The Dask scheduler and every worker need dgcytof {version}, but {problem}. "
        "Start them from the same Python environment as this run."
    )


def _run_task(client_version: str, function: Callable[..., Any], plugin_names: list[str], task: Any) -> Any:
    worker = get_worker()
    if client_version != __version__:  # This worker joined after the cluster's versions were checked.
        raise _create_installation_error(f"worker {worker.address} has dgcytof {__version__}", client_version)
    return function(*(worker.plugins[name].value for name in plugin_names), task)
