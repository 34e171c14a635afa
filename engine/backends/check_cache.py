"""Remember which checks against the CPU have passed, for each card, driver and set of versions."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from dgcytof.backends import cuda_driver
from dgcytof.backends.protocol import Backend
from dgcytof.kernels.jit import compute_source_digest

_VERSIONED_MODULES = ("dgcytof", "numpy", "numba", "numba_cuda", "cupy")
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")


def require_agreement_once(
    backend: Backend, part: str, check: Callable[[Backend], str] | None = None
) -> None:
    """Call `checks.require_agreement`, unless `part` has passed in this configuration before."""
    stamp = user_cache_path("dgcytof") / "gpu_checks" / _compute_configuration_digest(part)
    if not stamp.exists():
        from dgcytof.backends.checks import require_agreement

        require_agreement(backend, part, check)
        with suppress(OSError):  # With no writable cache directory, every run checks.
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()


def _compute_configuration_digest(part: str) -> str:
    driver, modules = cuda_driver.query_driver(), (*_VERSIONED_MODULES, part.lower())
    configuration = (
        part,
        driver.gpus[0].uuid,
        driver.cuda_version,
        _DRIVER_VERSION_FILE.exists() and _DRIVER_VERSION_FILE.read_text(),
        [getattr(sys.modules.get(name), "__version__", None) for name in modules],
        [compute_source_digest(f"dgcytof.kernels.{name}") for name in ("gpu", "preprocessing_gpu")],
    )
    return hashlib.sha256(repr(configuration).encode()).hexdigest()
