"""SIGINT and SIGTERM: their deferral, and stopping a command that has workers."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import distributed.utils
import psutil
import pytest

from dgcytof import cli
from dgcytof.execution.interrupts import defer_interrupts
from tests.annotate.runs import assert_same_results
from tests.execution.processes import is_alive, open_cpu_executor, wait_until

SIGNAL_IN_FINALISER_SCRIPT = """
import signal, sys, time
from dgcytof import api, cli
class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
def train(**_):
    Interrupted()
    time.sleep(30)
api.train = train
sys.argv[1:] = ["train", "x", "--out", "m"]
cli.run()
"""


@pytest.fixture(autouse=True)
def install_interrupt_handlers():
    """A shell starts background jobs with SIGINT ignored."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    yield
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_is_deferred_to_the_outermost_block_from_any_thread(signal_number):
    reached = []
    with pytest.raises(KeyboardInterrupt), defer_interrupts():
        with defer_interrupts():
            thread = threading.Thread(target=signal.raise_signal, args=(signal_number,))
            thread.start()
            thread.join()
        reached.append("end of block")
    assert reached == ["end of block"]
    assert signal.getsignal(signal_number) is signal.default_int_handler


def test_second_interrupt_is_not_deferred():
    reached = []
    with pytest.raises(KeyboardInterrupt), defer_interrupts():
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [1]


def test_an_interrupt_in_a_finaliser_still_stops_the_command():
    completed = subprocess.run(
        [sys.executable, "-c", SIGNAL_IN_FINALISER_SCRIPT], capture_output=True, text=True
    )
    assert (completed.stderr, completed.returncode) == ("error: Stopped.\n", 130)


def test_calls_to_dask_are_never_interrupted(monkeypatch):
    sync, started_calls, finished_calls = distributed.utils.sync, [], []

    def sync_with_interrupt(*arguments, **options):
        started_calls.append(arguments[1])
        if len(started_calls) == interrupted_call:
            signal.raise_signal(signal.SIGINT)
        result = sync(*arguments, **options)
        finished_calls.append(arguments[1])
        return result

    with open_cpu_executor("dask", 1) as executor, monkeypatch.context() as patch:
        patch.setattr(distributed.utils, "sync", sync_with_interrupt)
        for interrupted_call in itertools.count(1):
            started_calls.clear()
            finished_calls.clear()
            try:
                powers = executor.map(pow, range(3), interrupted_call)
                break
            except KeyboardInterrupt:
                assert finished_calls == started_calls
    assert interrupted_call > len(started_calls) >= 4
    assert powers == [1, interrupted_call, interrupted_call**2]


def start_command(arguments, prelude=""):
    """Start the command in its own process group, as a shell or a batch queue does."""
    script = f"{prelude}\nfrom dgcytof import cli; cli.run()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([sys.executable, "-c", script, *arguments], start_new_session=True, **pipes)


def test_ctrl_c_stops_training_processes_with_one_line(study, tmp_path):
    arguments = ["evaluate", study.reference, "--out", tmp_path, "workers=2", "device=cpu", "method=paper"]
    with start_command(arguments) as command:
        assert any("2 processes" in line for line in command.stdout)
        wait_until(lambda: len(command.children()) >= 4)  # Two of them are resource trackers.
        os.killpg(command.pid, signal.SIGINT)
        assert (command.communicate(timeout=120)[1], command.returncode) == ("error: Stopped.\n", 130)


@pytest.mark.parametrize(
    ("description", "overrides", "prelude"),
    [
        ("2 threads", [], ""),
        ("2 processes", [], "from dgcytof.execution import factory; factory._MIN_FILES_PER_PROCESS = 1"),
        ("2 Dask workers", ["scheduler=local"], ""),
    ],
    ids=["threads", "processes", "dask"],
)
def test_sigterm_to_every_process_leaves_no_orphan_and_a_resumable_run(
    study, model_path, results, tmp_path, description, overrides, prelude
):
    arguments = ["annotate", study.cohort, "--model", model_path, "--samples", study.sheet, "--out", tmp_path]
    arguments += ["device=cpu", "workers=2"]
    with start_command([*arguments, *overrides], prelude) as command:
        assert any(description in line for line in command.stdout)
        wait_until(lambda: any(path.is_file() for path in tmp_path.glob(".dgcytof/checkpoints/**/*")))
        children = command.children(recursive=True)
        os.killpg(command.pid, signal.SIGTERM)
        stderr = command.communicate(timeout=120)[1]
    assert command.returncode == 130 and stderr.startswith("error: Stopped.") and stderr.count("\n") == 1
    wait_until(lambda: not any(map(is_alive, children)))
    assert not (tmp_path / "run.json").exists()
    assert cli.main([*map(str, arguments), "report.enabled=false"]) == 0
    assert_same_results(tmp_path, results.directory)
