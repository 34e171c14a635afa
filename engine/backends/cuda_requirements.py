"""What RAPIDS requires of a GPU and its driver."""

from typing import NamedTuple

from dgcytof.backends import cuda_driver


class GpuUnavailableReason(NamedTuple):
    cause: str
    fix: str


class _CudaRelease(NamedTuple):
    """What RAPIDS requires on one major release of CUDA, and the extra that installs it."""

    min_driver: int
    min_cuda_version: tuple[int, int]  # As that driver reports it.
    min_compute_capability: tuple[int, int]
    extra: str


_CUDA_RELEASES = {
    13: _CudaRelease(580, (13, 0), (7, 5), "cuda"),
    12: _CudaRelease(535, (12, 2), (7, 0), "cuda12"),
}
_CHOOSE_GPU = "Choose another GPU with CUDA_VISIBLE_DEVICES"


def check_gpu(gpu: cuda_driver.Gpu) -> GpuUnavailableReason | None:
    """Return why the installed CuPy's release of CUDA cannot use `gpu`, or None if it can."""
    import cupy

    return check_hardware(gpu, 13 if cupy.cuda.runtime.runtimeGetVersion() >= 13_000 else 12)


def get_install_advice() -> str:
    """Name the extra for the newest release of CUDA that the driver and the first GPU support."""
    needs_cuda_12 = any(check_hardware(gpu, 13) for gpu in cuda_driver.query_driver().gpus[:1])
    extra = _CUDA_RELEASES[12 if needs_cuda_12 else 13].extra
    return f'Install the `{extra}` extra (`pip install ".[{extra}]"` in the checkout; see docs/gpu.md)'


def check_hardware(
    gpu: cuda_driver.Gpu, cuda_major: int = min(_CUDA_RELEASES)
) -> GpuUnavailableReason | None:
    release, cuda_version = _CUDA_RELEASES[cuda_major], cuda_driver.query_driver().cuda_version
    if gpu.is_prohibited:
        return GpuUnavailableReason(f"{gpu.name} is in compute mode PROHIBITED", _CHOOSE_GPU)
    if gpu.compute_capability < release.min_compute_capability:
        cause = (
            f"{gpu.name} has compute capability {_format_version(gpu.compute_capability)}, and RAPIDS on "
            f"CUDA {cuda_major} needs {_format_version(release.min_compute_capability)}"
        )
        return GpuUnavailableReason(cause, _CHOOSE_GPU)
    if cuda_version < release.min_cuda_version:
        cause = (
            f"the NVIDIA driver supports only CUDA {_format_version(cuda_version)}, and RAPIDS on "
            f"CUDA {cuda_major} needs driver {release.min_driver}"
        )
        return GpuUnavailableReason(cause, "Update the NVIDIA driver")
    return None


def _format_version(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
