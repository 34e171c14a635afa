"""Run doctor, the GPU tests and the GPU benchmarks on a machine with no network and no RAPIDS.

    python -m benchmarks.gpu_machine fetch   # with a network; then copy the checkout and WORK/wheels
    python -m benchmarks.gpu_machine run     # on the GPU machine

Nothing is installed: the wheels are unpacked in WORK. Steps run in order of value, each in its own process
and with its own timeout, and every result is saved at once. A second run reuses the first's files and caches.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.tables import format_table, format_tables, load_tables, save_tables
from benchmarks.common.timing import build_environment
from benchmarks.gpu_machine.bundle import MAX_BUNDLE_MIB, ROOT, fetch_wheels, unpack_packages

STEP_TIMEOUTS = {
    "doctor": 150,
    "tests": 200,
    "agreement": 90,
    "on_device": 45,
    "devices": 240,
    "small_files": 90,
    "host": 30,
    "ranks": 45,
}
_PREPARE_TIMEOUT = 200
_CHECKS = ("doctor", "tests")
_TEST_PROCESSES = 4
_GRACE_SECONDS = 5
_LOG_TAIL_LINES = 25
_REHEARSAL = ["scale=0.02", "files.devices=[20]", "small_files=100", "devices=[cpu,cpu,auto]", "pairs=1"]


class Step(NamedTuple):
    name: str
    process: subprocess.Popen
    start_time: float
    log_path: Path


class Runner:
    """Runs steps until `options.minutes` have passed, and records their outcomes in summary.json."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out.resolve()
        self.deadline = time.monotonic() + 60 * options.minutes - 2 * _GRACE_SECONDS
        self.site_directory, self.outcomes = options.work / "site", []
        self.out.mkdir(parents=True, exist_ok=True)

    def build_arguments(self, name: str) -> list[str]:
        options, device = self.options, "cpu" if self.options.rehearse else "cuda"
        if name == "doctor":
            return ["dgcytof", "doctor", f"device={device}"]
        if name == "tests":
            plugin = ["-p", "benchmarks.gpu_machine.skip_missing_modules", "-o", "faulthandler_timeout=60"]
            output = ["-v", "--tb=short", "-rfE", "--durations=10", "--continue-on-collection-errors"]
            processes = [f"--numprocesses={_TEST_PROCESSES}", "--dist=loadfile"] if find_spec("xdist") else []
            return ["pytest", "-m", "gpu", *plugin, *output, *processes, *options.tests]
        if name == "ranks":
            sizes = ["--cells=10000"] * options.rehearse
            return [
                "benchmarks.kernel_speed",
                "ranks",
                f"--device={device}",
                f"--out={self.out / 'throughput'}",
                *sizes,
            ]
        paths = [f"out='{self.out}'", f"work='{options.work / 'throughput'}'"]
        overrides = [*_REHEARSAL * options.rehearse, *options.overrides]
        return ["benchmarks.throughput", f"studies=[{name}]", *paths, *overrides]

    def start_step(self, name: str) -> Step:
        log_path = self.out / f"{name if name in _CHECKS else 'benchmarks'}.log"
        environment = build_environment(PYTHONPATH=str(self.site_directory), PYTHONUNBUFFERED="1")
        with log_path.open("a") as log:
            print(f"== {name}", file=log, flush=True)
            command = [sys.executable, "-m", *self.build_arguments(name)]
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
            )
        return Step(name, process, time.monotonic(), log_path)

    def finish_step(self, step: Step) -> None:
        """Wait for `step`. After its timeout, SIGINT precedes SIGKILL, so that pytest prints its failures."""
        timeout = STEP_TIMEOUTS.get(step.name, _PREPARE_TIMEOUT) * self.options.timeout_factor
        try:
            status = step.process.wait(min(step.start_time + timeout, self.deadline) - time.monotonic())
            outcome = f"exit status {status}" if status else "ok"
        except subprocess.TimeoutExpired:
            outcome = "timeout"
            for signal_number in (signal.SIGINT, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(step.process.pid, signal_number)
                    step.process.wait(_GRACE_SECONDS)
        self.record_outcome(step.name, outcome, time.monotonic() - step.start_time)
        if outcome != "ok" or step.name in _CHECKS:
            print(*step.log_path.read_text().splitlines()[-_LOG_TAIL_LINES:], sep="\n", flush=True)

    def record_outcome(self, name: str, outcome: str, seconds: float | None) -> None:
        self.outcomes.append({"Step": name, "Outcome": outcome, "Seconds": seconds})
        save_tables(self.out / "summary", {"steps": self.outcomes})
        print(f"== {name}: {outcome}", flush=True)

    def run_steps(self, names: list[str]) -> bool:
        """Return whether all succeeded. Untimed steps run together, and then each benchmark runs alone."""
        unpack_packages(self.options.work / "wheels", self.site_directory)
        untimed = [name for name in names if name in _CHECKS]
        benchmarks = [name for name in names if name not in _CHECKS]
        if set(benchmarks) - {"ranks"}:
            untimed.append("prepare")
        for step in [self.start_step(name) for name in untimed]:
            self.finish_step(step)
        for name in benchmarks:
            if time.monotonic() < self.deadline:
                self.finish_step(self.start_step(name))
            else:
                self.record_outcome(name, "not started", None)
        print(format_tables(load_tables(self.out / "throughput")), format_table(self.outcomes), sep="\n")
        return all(row["Outcome"] == "ok" for row in self.outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), default=ROOT / "build/gpu_machine")
    actions = parser.add_subparsers(dest="action", required=True)
    fetch, run = actions.add_parser("fetch"), actions.add_parser("run")
    fetch.add_argument("--python", default="3.12", help="the GPU machine's version")
    fetch.add_argument("--extra", nargs="+", default=[], help="further distributions that the machine lacks")
    run.add_argument("--steps", nargs="+", choices=STEP_TIMEOUTS, default=list(STEP_TIMEOUTS))
    run.add_argument("--minutes", type=float, default=8, help="the limit for the whole run")
    run.add_argument("--timeout-factor", type=float, default=1, help="multiplies each step's own timeout")
    run.add_argument("--rehearse", action="store_true", help="use the CPU, and small cohorts")
    run.add_argument("--out", type=Path, default=ROOT / "build/gpu_results")
    run.add_argument("--tests", nargs="+", default=["tests"], help="test files or node IDs")
    run.add_argument("--overrides", nargs="+", default=[], help="key=value for benchmarks.throughput")
    options = parser.parse_args()
    if options.action == "run":
        return 0 if Runner(options).run_steps(options.steps) else 1
    size = fetch_wheels(options.work / "wheels", options.python, options.extra)
    print(f"{size:.1f} MiB of wheels in {options.work / 'wheels'}; the limit is {MAX_BUNDLE_MIB}.")
    return 0 if size < MAX_BUNDLE_MIB else 1


if __name__ == "__main__":
    sys.exit(main())
