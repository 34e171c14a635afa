"""The contract that threads, processes and a local Dask cluster share."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from pathlib import Path

import psutil
import pytest

from dgcytof.conf.settings import Settings, get_thread_count
from dgcytof.core.errors import InputError
from dgcytof.execution.executors import ThreadExecutor
from tests.execution.processes import is_alive, open_cpu_executor, wait_until

UNGUARDED_SCRIPT = """
import sys, time
from tests.execution.processes import open_cpu_executor
print("script started", flush=True)
with open_cpu_executor(sys.argv[1]) as executor:
    print(executor.map(pow, range(4), 3), flush=True)
    executor.map(time.sleep, [600, 600])
"""


def record_task(directory, index):
    Path(directory, str(index)).touch()
    return index**2


@pytest.mark.parametrize("kind", ["threads", "processes", "dask"])
def test_results_match_tasks_and_submission_is_bounded(kind, tmp_path):
    with open_cpu_executor(kind) as executor:
        assert executor.slot_count == 2 and kind in executor.description.lower()
        assert executor.map(pow, range(30), 2) == [2**exponent for exponent in range(30)]
        assert executor.map(pow, [], 2) == []
        results = executor.map_unordered(record_task, range(40), tmp_path)
        first_result = next(results)
        time.sleep(0.3)
        assert len(list(tmp_path.iterdir())) <= 4 * executor.slot_count
        assert sorted([first_result, *results]) == [(index, index**2) for index in range(40)]


def raise_or_hang(directory, task):
    if task != "raise":
        Path(directory, str(os.getpid())).touch()
        time.sleep(600)
    wait_until(lambda: os.listdir(directory))
    Path(directory, str(os.getpid())).touch()
    raise InputError("a.fcs: truncated")


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_task_error_kills_the_workers_and_prints_nothing(kind, tmp_path, capfd):
    with pytest.raises(InputError, match="truncated"), open_cpu_executor(kind) as executor:
        # The large tasks fill the pipe to the process pool, whose workers never read them.
        backlog = [bytes(2**20)] * 4 if kind == "processes" else []
        executor.map(raise_or_hang, ["hang", "raise", *backlog], tmp_path)
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False, False]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_workers_skip_the_main_script_and_exit_with_a_killed_parent(kind, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": search_path, "TMPDIR": str(tmp_path)}
    with psutil.Popen(
        [sys.executable, script, kind], env=environment, stdout=subprocess.PIPE, text=True
    ) as parent:
        lines = [parent.stdout.readline(), parent.stdout.readline()]
        children = parent.children(recursive=True)
        parent.kill()
    assert lines == ["script started\n", "[1, 3, 9, 27]\n"] and len(children) >= 2
    wait_until(lambda: not any(map(is_alive, children)))
    assert not list(tmp_path.glob("dgcytof-*"))


def terminate_own_process(task):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)
    return signal.alarm(0)


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_sigterm_to_a_worker_is_delayed(kind):
    with open_cpu_executor(kind) as executor:
        assert executor.map(terminate_own_process, [None])[0] > 0


@pytest.mark.parametrize("inner_thread_count", [1, 2])
def test_shutdown_cancels_executors_that_tasks_have_opened(inner_thread_count):
    events = []

    def run_job(task):
        if task == "raise":
            wait_until(lambda: events)
            raise KeyboardInterrupt
        with ThreadExecutor(inner_thread_count) as inner, pytest.raises(CancelledError):
            events.append("started")
            inner.map(time.sleep, [0.01] * 3000)
        events.append("cancelled")

    with pytest.raises(KeyboardInterrupt), ThreadExecutor(2) as executor:
        executor.map(run_job, ["run", "raise"])
    assert events == ["started", "cancelled"]


def test_thread_count_is_workers_or_the_affinity_mask(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {4, 5, 6}, raising=False)
    assert [get_thread_count(Settings(workers=count)) for count in (None, 1, 8)] == [3, 1, 8]
