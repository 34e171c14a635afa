"""`dgcytof doctor`: devices, versions, and each GPU part compared with the CPU."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from dgcytof.backends import Backend, Workload, checks, cuda_driver, select_backend, selection
from dgcytof.backends.cpu import CpuBackend
from dgcytof.backends.cuda_cluster import list_worker_gpus
from dgcytof.core.cells import Labels
from dgcytof.core.errors import DeviceError
from dgcytof.core.version import __version__
from dgcytof.execution.factory import open_executor

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings

_DISTRIBUTIONS = {
    "NumPy": ["numpy"],
    "Numba": ["numba"],
    "PyArrow": ["pyarrow"],
    "Torch": ["torch"],
    "Dask": ["dask"],
    "CuPy": ["cupy-cuda13x", "cupy-cuda12x", "cupy"],
    "numba-cuda": ["numba-cuda"],
    "cuDF": ["cudf-cu13", "cudf-cu12", "cudf"],
    "cuML": ["cuml-cu13", "cuml-cu12", "cuml"],
    "Dask-CUDA": ["dask-cuda"],
}
_GPU_PARTS = (*checks.CHECKS, "preprocess", "Dask-CUDA")
_NOT_INSTALLED = "it cannot be imported, so runs do without it"


class _Skipped(Exception):
    """A check does not apply on this machine. The message says why."""


@dataclass(frozen=True)
class Finding:
    part: str
    outcome: Literal["ok", "FAILED", "skipped"]
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """`str()` gives the report. `versions` holds None for a library that is not installed."""

    devices: dict[str, str]
    versions: dict[str, str | None]
    findings: tuple[Finding, ...]
    verdict: str

    @property
    def ok(self) -> bool:
        return all(finding.outcome != "FAILED" for finding in self.findings)

    def __str__(self) -> str:
        sections = {
            "Devices": self.devices,
            "Versions": {name: version or "not installed" for name, version in self.versions.items()},
            "Checks": {finding.part: f"{finding.outcome:<8} {finding.detail}" for finding in self.findings},
        }
        blocks = (
            "\n".join([title, *(f"  {name:<12} {text}" for name, text in rows.items())])
            for title, rows in sections.items()
        )
        return "\n\n".join([*blocks, self.verdict])

    __repr__ = __str__


def doctor(settings: Settings) -> Diagnosis:
    """Check this machine. A missing GPU is a failure only with `device=cuda`."""
    cpu = CpuBackend()
    devices = {"CPU": f"{platform.machine()}, {cpu.description.removeprefix('CPU, ')}"}
    findings = [_run_check("CPU", checks.check_processor)]
    reason = None if settings.device == "cpu" else selection.find_gpu_unavailable_reason()
    if settings.device == "cpu" or reason:
        cause = reason.cause if reason else "device=cpu"
        devices["GPU"] = f"not used: {cause}"
        outcome: Literal["FAILED", "skipped"] = "FAILED" if settings.device == "cuda" else "skipped"
        findings += [Finding(part, outcome, cause) for part in _GPU_PARTS]
        verdict = "Runs will use the CPU." + (f" To use a GPU: {reason.fix}." if reason else "")
    else:
        devices["GPU"], gpu_findings = _check_gpu(settings)
        findings += gpu_findings
        verdict = "Runs will use the GPU where the cohort is large enough to repay its start."
    if failed := [finding.part for finding in findings if finding.outcome == "FAILED"]:
        fix = reason.fix if reason else selection.get_install_advice()
        verdict = f"Failed: {', '.join(failed)}. {fix}{'' if 'CPU' in failed else ', or use device=cpu'}."
    versions = {"dgcytof": __version__, "Python": platform.python_version()}
    installed = {name: _get_version(names) for name, names in _DISTRIBUTIONS.items()}
    return Diagnosis(devices, {**versions, **installed}, tuple(findings), verdict)


def _check_gpu(settings: Settings) -> tuple[str, list[Finding]]:
    from dgcytof.backends.cuda import CudaBackend
    from dgcytof.stages.preprocess.device_check import check_preprocessing

    backend = CudaBackend(checked=False)

    def check(part: str) -> str:
        if part == "Dask-CUDA":
            if not find_spec("dask_cuda"):
                raise _Skipped(_NOT_INSTALLED)
            if not (settings.scheduler_address or list_worker_gpus()):
                raise _Skipped("the only GPU is in compute mode EXCLUSIVE_PROCESS, so runs start no cluster")
            return _check_workers(settings, backend)
        if part in ("cuDF", "cuML") and backend.load_library(part.lower()) is None:
            raise _Skipped(_NOT_INSTALLED)
        return check_preprocessing(backend) if part == "preprocess" else checks.CHECKS[part](backend)

    findings = [_run_check(part, partial(check, part)) for part in _GPU_PARTS]
    return f"{len(cuda_driver.query_driver().gpus)} visible; the first is {backend.description}", findings


def _run_check(part: str, check: Callable[[], str]) -> Finding:
    start = time.perf_counter()
    try:
        detail = check()
    except _Skipped as reason:
        return Finding(part, "skipped", str(reason))
    except Exception as error:  # Any error is this part's finding, and the other parts are still checked.
        return Finding(part, "FAILED", checks.describe_error(error))
    return Finding(part, "ok", f"{detail} ({time.perf_counter() - start:.1f} s)")


def _check_workers(settings: Settings, backend: Backend) -> str:
    expected = checks.compute_labels(CpuBackend())[0]
    settings = replace(settings, scheduler=settings.scheduler or "local")
    with open_executor(settings, backend, Workload()) as executor:
        if not settings.scheduler_address:
            plan = backend.plan_workers(settings, Workload())
            if executor.slot_count < plan.worker_count * plan.threads_per_worker:
                raise DeviceError(
                    f"{plan.worker_count} workers were planned, but only {executor.description} started"
                )
        for labels in executor.map(_compute_labels, [backend.name] * (2 * executor.slot_count)):
            checks.require_same_labels(labels, expected)
        return f"labels agree on {executor.description}"


def _compute_labels(device: str) -> Labels:
    return checks.compute_labels(select_backend(device))[0]


def _get_version(distributions: list[str]) -> str | None:
    matches = (match for name in distributions for match in metadata.distributions(name=name))
    return next((match.version for match in matches), None)
