"""Speed and memory of `preprocess`, on a simulated 20-plex pool with beads."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.common.timing import build_environment
from benchmarks.preprocess import acquisitions, plain_script

BLOCK_EVENTS = 100_000
"""Larger inputs repeat a block of this many simulated events."""

# A child's peak starts at its parent's size, so a small process must launch the command.
_PRINT_PEAK_KIB = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Workspace:
    """The pool's inputs in `directory`."""

    def __init__(self, directory: Path, block_events: int = BLOCK_EVENTS) -> None:
        self.directory, self.out, self.block_events = directory, directory / "out", block_events
        self.acquisition = acquisitions.simulate_acquisition(block_events)
        self.key = acquisitions.write_key(directory / "key.csv", self.acquisition.codes)
        self.matrix = acquisitions.write_matrix(directory / "spillover.csv")

    def write_pool(self, event_count: int, file_count: int = 1) -> Path:
        raw, events = self.directory / "raw", self.acquisition.events[: event_count // file_count]
        shutil.rmtree(raw, ignore_errors=True)
        for index in range(file_count):
            acquisitions.write_acquisition(
                raw / f"{index}.fcs", events, event_count // file_count // len(events)
            )
        return raw

    def measure_seconds(self, function: Callable[[], Any]) -> float:
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()  # Or the kernel would write the new input to disk during the run.
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    def run_command(self, *arguments: object, launcher: Sequence[str] = ()) -> str:
        """Run `dgcytof preprocess` as the arguments of `launcher`, and return the standard output."""
        command = [*launcher, sys.executable, "-m", "dgcytof", "preprocess", "--out", self.out, *arguments]
        options = {"env": build_environment(), "check": True, "capture_output": True, "text": True}
        return subprocess.run(list(map(str, command)), **options).stdout


def measure_speed(
    workspace: Workspace, event_count: int, plain_event_count: int, repeat_count: int
) -> list[Row]:
    """Return the median rates, with the page, from files in the page cache."""
    raw, key, out = workspace.write_pool(plain_event_count), workspace.key, workspace.out
    matrix = acquisitions.create_spillover().build_square_matrix(acquisitions.MASSES)

    def measure(name: str, count: int, function: Callable[[], Any], repeats: int = repeat_count) -> Row:
        seconds = statistics.median(workspace.measure_seconds(function) for _ in range(repeats))
        return {"Job": name, "Events": count, "Seconds": seconds, "M events/s": count / seconds / 1e6}

    def run_all_steps() -> None:
        dgcytof.preprocess(raw, out, key=key, spillover=workspace.matrix)

    def run_plain_script() -> None:
        plain_script.preprocess_file(raw / "0.fcs", out, workspace.acquisition.codes, matrix)

    workspace.measure_seconds(run_all_steps)  # Compiles and imports.
    rows = [
        measure("all steps, plain script", plain_event_count, run_plain_script, 1),
        measure("all steps, Python", plain_event_count, run_all_steps),
        measure(
            "beads and barcodes, command", plain_event_count, lambda: workspace.run_command(raw, "--key", key)
        ),
    ]
    workspace.write_pool(event_count)
    rows += [
        measure("beads and barcodes, Python", event_count, lambda: dgcytof.preprocess(raw, out, key=key)),
        measure("beads and barcodes, command", event_count, lambda: workspace.run_command(raw, "--key", key)),
        measure("all steps, Python", event_count, run_all_steps),
    ]
    file_count = max(1, event_count // 10_000)
    workspace.write_pool(event_count // 2, file_count)
    name = f"beads, {file_count:,} files, command"
    return [*rows, measure(name, event_count // 2, lambda: workspace.run_command(raw), 1)]


def measure_memory(workspace: Workspace, event_counts: Sequence[int]) -> Iterator[Row]:
    """Each size is one file, the hardest case, through all three steps."""
    for event_count in sorted(event_counts):
        shutil.rmtree(workspace.out, ignore_errors=True)
        raw = workspace.write_pool(event_count)
        arguments = raw, "--key", workspace.key, "--spillover", workspace.matrix
        output = workspace.run_command(*arguments, launcher=[sys.executable, "-c", _PRINT_PEAK_KIB])
        yield {"Events": event_count, "Peak memory, MiB": int(output.split()[-1]) / 1024}
