"""Timing of functions and processes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

Clock = Callable[[], float]


def build_environment(**variables: str) -> dict[str, str]:
    """Return a child process's environment. It may cache bytecode, since `pip install` leaves it cached."""
    return {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}


def get_clock(device: str) -> Clock:
    """Return CPU time, which other processes disturb little, or for a GPU the elapsed time."""
    return time.process_time if device == "cpu" else time.perf_counter


def measure_min_seconds(
    functions: Mapping[str, Callable[[], Any]], repeat_count: int, clock: Clock = time.process_time
) -> dict[str, float]:
    """Return each function's shortest time. Calls are interleaved, so that load affects all of them alike."""
    seconds = dict.fromkeys(functions, float("inf"))
    for _ in range(repeat_count):
        for name, function in functions.items():
            start = clock()
            function()
            seconds[name] = min(seconds[name], clock() - start)
    return seconds
