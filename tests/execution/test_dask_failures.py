"""Each failure of a Dask cluster ends in a message. The tests start their own clusters, on loopback."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from distributed import Client

from dgcytof import __version__
from dgcytof.core.errors import DgcytofError, SettingsError
from dgcytof.execution import dask_executor
from dgcytof.execution.dask_executor import connect_to_scheduler
from tests.execution.processes import open_cpu_executor, wait_until

SERVER_SCRIPT = """
import asyncio, sys
from distributed import Scheduler, Worker
{prelude}
async def serve():
    options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", dashboard=False)
    async with {constructor} as server:
        print(server.address, flush=True)
        await server.finished()
asyncio.run(serve())
"""
WITHOUT_DGCYTOF = "sys.modules['dgcytof'] = None"
OTHER_VERSION = "import dgcytof; dgcytof.__version__ = dgcytof.core.version.__version__ = '0.0.1'"


@pytest.fixture
def start_server():
    """Starts a scheduler or, given a scheduler, a worker. The process has an `address`."""
    processes = []

    def start(scheduler=None, prelude="", thread_count=1):
        constructor = "Scheduler(port=0, **options)"
        if scheduler:
            constructor = f"Worker({scheduler.address!r}, nthreads={thread_count}, **options)"
        command = [sys.executable, "-c", SERVER_SCRIPT.format(prelude=prelude, constructor=constructor)]
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
        processes.append(process)
        process.address = process.stdout.readline().strip()
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def kill_after_first_result(executor, process):
    for _ in executor.map_unordered(time.sleep, [0.05] * 40):
        process.kill()


def test_lost_workers_are_logged_and_losing_the_last_times_out(start_server, monkeypatch, caplog):
    monkeypatch.setattr(dask_executor, "_WORKER_TIMEOUT_SECONDS", 1)
    scheduler = start_server()
    with pytest.raises(DgcytofError, match="no worker for 1 s"), connect_to_scheduler(scheduler.address):
        pass
    first_worker, second_worker = start_server(scheduler), start_server(scheduler)
    with connect_to_scheduler(scheduler.address) as executor:
        kill_after_first_result(executor, first_worker)
        assert f"Lost 1 Dask worker ({first_worker.address}); 1 connected" in caplog.text
        with pytest.raises(DgcytofError, match=r"no worker for 1 s.*resume"):
            kill_after_first_result(executor, second_worker)


def test_lost_scheduler_is_reported(start_server):
    scheduler = start_server()
    start_server(scheduler)
    with (
        pytest.raises(DgcytofError, match="connection to the Dask scheduler"),
        connect_to_scheduler(scheduler.address) as executor,
    ):
        kill_after_first_result(executor, scheduler)


def test_scheduler_and_workers_need_this_version(start_server):
    scheduler = start_server(prelude=WITHOUT_DGCYTOF)
    without_dgcytof, other_version = (
        start_server(scheduler, code) for code in (WITHOUT_DGCYTOF, OTHER_VERSION)
    )
    with pytest.raises(SettingsError) as raised, connect_to_scheduler(scheduler.address):
        pass
    for expected in (
        f"need dgcytof {__version__}",
        "the scheduler cannot import",
        f"{without_dgcytof.address} cannot import",
        f"{other_version.address} has dgcytof 0.0.1",
    ):
        assert expected in str(raised.value)


def test_failed_broadcast_leaves_no_plugin_on_the_scheduler(start_server):
    scheduler = start_server()
    start_server(scheduler)
    with (
        pytest.raises(SettingsError, match="cannot load"),
        connect_to_scheduler(scheduler.address) as executor,
    ):
        start_server(scheduler, WITHOUT_DGCYTOF)
        executor.map(pow, range(3), 2)
    with Client(scheduler.address, set_as_default=False) as client:
        plugin_names = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.worker_plugins))
    assert not [name for name in plugin_names if name.startswith("dgcytof")]


def test_late_workers_widen_the_window_and_their_version_is_checked(start_server):
    scheduler = start_server()
    start_server(scheduler)
    with connect_to_scheduler(scheduler.address) as executor:
        results = executor.map_unordered(time.sleep, [0.05] * 60)
        next(results)
        start_server(scheduler, thread_count=7)
        assert len(list(results)) == 59
        assert (executor.slot_count, executor.description) == (8, "2 Dask workers of a running scheduler")
        start_server(scheduler, OTHER_VERSION, thread_count=8)
        with pytest.raises(SettingsError, match=r"has dgcytof 0\.0\.1"):
            executor.map(time.sleep, [0.05] * 60)


def test_local_cluster_leaves_the_environment_unchanged(monkeypatch):
    for name in ("OMP_NUM_THREADS", "PYTHONHASHSEED", "__DASK_PARENT_PID"):
        monkeypatch.delenv(name, raising=False)
    expected = dict(os.environ)
    with open_cpu_executor("dask", 1) as executor:
        assert os.environ == expected
        assert executor.map(os.getenv, ["OMP_NUM_THREADS"]) == ["1"]
        [worker_pid] = executor.client.run(os.getpid).values()
        os.kill(worker_pid, 9)
        wait_until(lambda: os.environ != expected)  # The nanny restarts its worker.
    assert os.environ == expected
