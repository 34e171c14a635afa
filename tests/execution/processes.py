"""Helpers for tests that start processes."""

import time

import psutil

from dgcytof.backends import Workload, select_backend
from dgcytof.conf.settings import Settings
from dgcytof.execution.factory import open_executor


def open_cpu_executor(kind, worker_count=2):
    settings = Settings(workers=worker_count, scheduler="local" if kind == "dask" else None)
    return open_executor(settings, select_backend("cpu"), Workload(is_training=kind == "processes"))


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
