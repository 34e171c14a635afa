"""Queries of the NVIDIA driver through ctypes. They load no GPU library."""

import ctypes
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import UUID

# Values of CUdevice_attribute and CUcomputemode in cuda.h.
_COMPUTE_MODE, _COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 20, 75, 76
_COMPUTE_MODE_PROHIBITED, _COMPUTE_MODE_EXCLUSIVE_PROCESS = 2, 3


@dataclass(frozen=True)
class Gpu:
    """`uuid` is formatted for CUDA_VISIBLE_DEVICES. An exclusive GPU admits one process at a time."""

    uuid: str
    name: str
    compute_capability: tuple[int, int]
    is_exclusive: bool = False
    is_prohibited: bool = False


@dataclass(frozen=True)
class Driver:
    """`cuda_version` is the newest that the driver supports. `gpus` are the visible ones, in CUDA's order."""

    cuda_version: tuple[int, int] = (0, 0)
    gpus: tuple[Gpu, ...] = ()


@cache
def query_driver() -> Driver:
    """Return a Driver with no GPUs if libcuda is missing or fails."""
    try:
        libcuda = ctypes.CDLL("libcuda.so.1")
        _call(libcuda.cuInit, 0)
        major, minor = divmod(_query_integer(libcuda.cuDriverGetVersion), 1000)
        gpu_count = _query_integer(libcuda.cuDeviceGetCount)
        return Driver((major, minor // 10), tuple(_query_gpu(libcuda, index) for index in range(gpu_count)))
    except OSError:
        return Driver()


@cache
def is_installed() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def start_context() -> None:
    """Create the first GPU's primary context in the background, while Python imports CuPy."""

    def retain_context() -> None:
        with suppress(OSError):  # The libraries meet the same failure, and report it.
            libcuda = ctypes.CDLL("libcuda.so.1")
            device = _query_integer(libcuda.cuDeviceGet, 0)
            _call(libcuda.cuDevicePrimaryCtxRetain, ctypes.pointer(ctypes.c_void_p()), device)

    threading.Thread(target=retain_context, name="dgcytof-context").start()


def _query_gpu(libcuda: Any, index: int) -> Gpu:
    device = _query_integer(libcuda.cuDeviceGet, index)
    name, card_uuid, uuid = (ctypes.create_string_buffer(size) for size in (256, 16, 16))
    _call(libcuda.cuDeviceGetName, name, len(name), device)
    _call(libcuda.cuDeviceGetUuid, card_uuid, device)
    # For a MIG instance, only the second version returns the instance's own UUID. It came with CUDA 11.4.
    _call(getattr(libcuda, "cuDeviceGetUuid_v2", libcuda.cuDeviceGetUuid), uuid, device)
    mode, major, minor = (
        _query_integer(libcuda.cuDeviceGetAttribute, attribute, device)
        for attribute in (_COMPUTE_MODE, _COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR)
    )
    return Gpu(
        f"{'GPU' if uuid.raw == card_uuid.raw else 'MIG'}-{UUID(bytes=uuid.raw)}",
        name.value.decode(errors="replace"),
        (major, minor),
        is_exclusive=mode == _COMPUTE_MODE_EXCLUSIVE_PROCESS,
        is_prohibited=mode == _COMPUTE_MODE_PROHIBITED,
    )


def _query_integer(function: Any, *arguments: int) -> int:
    result = ctypes.c_int()
    _call(function, ctypes.pointer(result), *arguments)
    return result.value


def _call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise OSError(f"{function.__name__} returned CUresult {status}")
