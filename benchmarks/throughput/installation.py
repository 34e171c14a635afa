"""An installed dgcytof, whose commands are run and timed in new processes."""

from __future__ import annotations

import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import psutil

from benchmarks.common.source_digest import compute_source_digest, get_package_directories
from benchmarks.common.tables import Row
from benchmarks.common.timing import build_environment
from benchmarks.throughput.workspace import Workspace

LABELS_ONLY = ("discovery.enabled=false", "report.enabled=false")
_ROOT = Path(__file__).resolve().parents[2]
_MEMORY_POLL_SECONDS = 0.05


class Installation:
    """The dgcytof in the directory `pythonpath`, or else the importable one. Each trains its own models."""

    def __init__(self, workspace: Workspace, pythonpath: str | None = None) -> None:
        self.workspace, self.config = workspace, workspace.config
        directories, self._environment = get_package_directories(), {}
        if pythonpath:
            directories = [Path(pythonpath).resolve() / "dgcytof"]
            self._environment["PYTHONPATH"] = str(directories[0].parent)
            if not directories[0].is_dir():
                raise SystemExit(f"{pythonpath} has no directory dgcytof. Give pip's --target directory.")
        digest = compute_source_digest(directories)
        self._directory = workspace.directory / "-".join(["models", digest, *self.config.overrides])
        self._directory.mkdir(parents=True, exist_ok=True)

    def train(self, name: str, reference: Path, *overrides: str) -> Path:
        """Return the model called `name`, trained on the CPU on first use."""
        model = self._directory / name
        if not model.exists():
            arguments = "train", reference, "--out", model, *self.config.overrides, *overrides
            self.run_module("dgcytof", *arguments, "device=cpu")
        return model

    def get_model(self, marker_count: int | None = None, device: str | None = None) -> Path:
        """Return a model of the simulated panel, after a small run on `device` has filled the caches."""
        marker_count, device = marker_count or self.config.markers, device or self.config.device
        model = self.train(f"simulated{marker_count}", self.workspace.get_reference(marker_count))
        if not (stamp := self._directory / f"warm-{device}").exists():
            self.time_annotate(self.workspace.get_warm_up_cohort(marker_count), model, f"device={device}")
            stamp.touch()
        return model

    def annotate(self, cohort: Path, model: Path, out: Path, *arguments: Any, **options: Any) -> Row:
        """Run the `annotate` command. Return `run_module`'s measurements, with some of run.json."""
        command = "annotate", cohort, "--model", model, "--out", out, *self._get_settings(arguments)
        measurements = self.run_module("dgcytof", *command, **options)
        run = json.loads((out / "run.json").read_text())
        return {"Cells": run["events"], **measurements, "stages": run["seconds"], "devices": run["devices"]}

    def time_annotate(self, cohort: Path, model: Path, *arguments: Any, **options: Any) -> Row:
        """Like `annotate`, but delete the results."""
        with TemporaryDirectory(dir=self.workspace.directory) as directory:
            return self.annotate(cohort, model, Path(directory), *arguments, **options)

    def time_second_call(self, program: str, cohort: Path, model: Path, *overrides: str) -> Row:
        """Time labelling without start-up. `program` is `dgcytof` or a script of second_call.py."""
        settings = self._get_settings([*LABELS_ONLY, *overrides])
        with TemporaryDirectory(dir=self.workspace.directory) as directory:
            self.run_module("benchmarks.throughput.second_call", program, cohort, model, directory, *settings)
            return json.loads(Path(directory, "timing.json").read_text())

    def run_module(
        self, *arguments: Any, environment: Mapping[str, str] | None = None, measure_memory: bool = False
    ) -> Row:
        """Time `python -m` from its start to its exit. Polling the memory takes a little CPU time."""
        command = [sys.executable, "-m", *map(str, arguments)]
        environment = build_environment(**self._environment, **(environment or {}))
        with TemporaryFile("w+") as log:
            start, cpu_start = time.perf_counter(), _get_children_cpu_seconds()
            with subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=log) as process:
                memory = {"Peak GB": _poll_peak_bytes(process) / 1e9} if measure_memory else {}
            seconds, cpu_seconds = time.perf_counter() - start, _get_children_cpu_seconds() - cpu_start
            if process.returncode:
                log.seek(0)
                raise SystemExit(f"{' '.join(command)} exited with {process.returncode}:\n{log.read()}")
        return {"Seconds": seconds, "CPU seconds": cpu_seconds, **memory}

    def _get_settings(self, arguments: Sequence[Any]) -> list[Any]:
        has_device = any(str(argument).startswith("device=") for argument in arguments)
        return [*self.config.overrides, *arguments, *[f"device={self.config.device}"] * (not has_device)]


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _poll_peak_bytes(process: subprocess.Popen) -> int:
    """Wait for `process`. Return the sum of its own and its workers' peak resident memory."""
    root, peaks = psutil.Process(process.pid), {}
    while process.poll() is None:
        with suppress(psutil.Error, OSError):  # A process may exit at any point.
            for member in (root, *root.children(recursive=True)):
                if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text()):
                    peaks[member.pid] = 1024 * int(match[1])
        time.sleep(_MEMORY_POLL_SECONDS)
    return sum(peaks.values())
