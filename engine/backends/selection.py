"""Device selection. GPU libraries are imported only after the driver has listed a GPU."""

from functools import cache

from dgcytof.backends import cuda_driver
from dgcytof.backends.cpu import CpuBackend
from dgcytof.backends.cuda_requirements import (
    GpuUnavailableReason,
    check_gpu,
    check_hardware,
    get_install_advice,
)
from dgcytof.backends.protocol import Backend
from dgcytof.conf.settings import Settings, count_usable_cores, get_thread_count
from dgcytof.core.errors import DeviceError, SettingsError

MIN_GPU_EVENTS_PER_CORE = 10_000_000
"""One core labels this many events in about the time that CuPy, Numba and a CUDA context take to start."""
MIN_AUTO_CUML_POINTS = 100_000
"""Below this many points, the CPU finishes UMAP and HDBSCAN before cuML has been imported."""

_NO_GPU = "no NVIDIA GPU is visible"


def select_backend(device: str = "auto", event_count: int = 0, thread_count: int | None = None) -> Backend:
    """Return the back end for `device=auto|cpu|cuda`. Its `description` gives the device and the reason.

    `auto` takes the GPU only if labelling `event_count` events on `thread_count` cores would repay its start.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise SettingsError(f"device={device} is not a device. Use auto, cpu or cuda.")
    thread_count = thread_count or count_usable_cores()
    cause = None
    if device == "auto" and event_count < MIN_GPU_EVENTS_PER_CORE * thread_count:
        # Even listing the GPUs can take a second, so only the driver's presence is tested.
        cause = "too little work to repay a GPU's start" if cuda_driver.is_installed() else _NO_GPU
    elif device != "cpu" and (reason := find_gpu_unavailable_reason()):
        if device == "cuda":
            raise DeviceError(f"device=cuda, but {reason.cause}. {reason.fix}, or use device=cpu.")
        cause = reason.cause
    if device == "cpu" or cause:
        return CpuBackend(cause, thread_count)
    return _create_gpu_backend(thread_count, MIN_AUTO_CUML_POINTS if device == "auto" else 0)


def select_client_backend(settings: Settings, event_count: int = 0) -> Backend:
    """Return the back end of the process that submits tasks. It may differ from that of remote workers."""
    device = settings.device
    if settings.scheduler_address and device != "cpu":
        # This machine may have no GPU, or an exclusive one that belongs to one of the scheduler's workers.
        is_exclusive = any(gpu.is_exclusive for gpu in cuda_driver.query_driver().gpus[:1])
        device = "cpu" if is_exclusive or find_gpu_unavailable_reason() else device
    return select_backend(device, event_count, get_thread_count(settings))


@cache
def find_gpu_unavailable_reason() -> GpuUnavailableReason | None:
    """Return why the first visible GPU cannot be used, or None if it can."""
    gpus = cuda_driver.query_driver().gpus
    if not gpus:
        fix = "Check that `nvidia-smi` lists one and that CUDA_VISIBLE_DEVICES does not hide it"
        return GpuUnavailableReason(_NO_GPU, fix)
    if reason := check_hardware(gpus[0]):
        return reason
    cuda_driver.start_context()
    try:
        import cupy
    except ImportError:
        return GpuUnavailableReason("the GPU needs CuPy, which cannot be imported", get_install_advice())
    if reason := check_gpu(gpus[0]):
        return GpuUnavailableReason(reason.cause, get_install_advice())
    if not cupy.cuda.is_available():
        return GpuUnavailableReason("CuPy cannot use the GPU", "Update the NVIDIA driver")
    from dgcytof.kernels.gpu_runtime import cuda

    if not cuda.is_available():
        return GpuUnavailableReason("Numba cannot compile for the GPU", get_install_advice())
    return None


@cache
def _create_gpu_backend(thread_count: int, min_cuml_points: int) -> Backend:
    from dgcytof.backends.check_cache import require_agreement_once
    from dgcytof.backends.cuda import CudaBackend

    backend = CudaBackend(CpuBackend(None, thread_count), min_cuml_points)
    for part in ("kernels", "network"):
        require_agreement_once(backend, part)
    return backend
