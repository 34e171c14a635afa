"""The driver queries, on a mock of libcuda, and the hardware limits that depend on them."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from dgcytof.backends import cuda_driver, select_backend, selection
from dgcytof.backends.cuda_driver import Driver, Gpu
from dgcytof.core.errors import DeviceError


def test_driver_query_decodes_uuids_capabilities_and_modes(monkeypatch):
    bindings = pytest.importorskip("cuda.bindings.driver")  # NVIDIA's own values of the constants.
    attribute, mode = bindings.CUdevice_attribute, bindings.CUcomputemode
    modes = [
        mode.CU_COMPUTEMODE_DEFAULT,
        mode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
        mode.CU_COMPUTEMODE_PROHIBITED,
    ]
    attributes = {
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: modes,
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: [9, 8, 7],
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: [0, 6, 5],
    }

    def write_integer(compute):
        return lambda pointer, *arguments: setattr(pointer.contents, "value", int(compute(*arguments)))

    libcuda = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=write_integer(lambda: 12_040),
        cuDeviceGetCount=write_integer(lambda: 3),
        cuDeviceGet=write_integer(lambda index: index),
        cuDeviceGetAttribute=write_integer(lambda name, device: attributes[name][device]),
        cuDeviceGetName=lambda buffer, size, device: setattr(buffer, "value", b"Card %d" % device),
        cuDeviceGetUuid=lambda buffer, device: setattr(buffer, "raw", bytes(range(16))),
        cuDeviceGetUuid_v2=lambda buffer, device: setattr(buffer, "raw", bytes(range(device, device + 16))),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libcuda)
    assert cuda_driver.query_driver.__wrapped__() == Driver(
        (12, 4),
        (
            Gpu("GPU-00010203-0405-0607-0809-0a0b0c0d0e0f", "Card 0", (9, 0)),
            Gpu("MIG-01020304-0506-0708-090a-0b0c0d0e0f10", "Card 1", (8, 6), is_exclusive=True),
            Gpu("MIG-02030405-0607-0809-0a0b-0c0d0e0f1011", "Card 2", (7, 5), is_prohibited=True),
        ),
    )
    libcuda.cuInit = lambda flags: int(bindings.CUresult.CUDA_ERROR_NO_DEVICE)
    assert cuda_driver.query_driver.__wrapped__().gpus == ()


def mock_library(is_available, runtime_version=13_000):
    runtime = SimpleNamespace(runtimeGetVersion=lambda: runtime_version)
    cuda = SimpleNamespace(is_available=lambda: is_available, runtime=runtime)
    return SimpleNamespace(cuda=cuda)


H100, V100, P100 = Gpu("GPU-0", "H100", (9, 0)), Gpu("GPU-0", "V100", (7, 0)), Gpu("GPU-0", "P100", (6, 0))


@pytest.mark.parametrize(
    ("cuda_version", "gpus", "cupy", "cause", "fix"),
    [
        ((0, 0), (), None, "no NVIDIA GPU", "nvidia-smi"),
        ((13, 0), (H100,), None, "needs CuPy", r"pip install .*\[cuda\]"),
        ((12, 4), (H100,), None, "needs CuPy", r"pip install .*\[cuda12\]"),
        ((13, 0), (H100,), mock_library(False), "CuPy cannot use the GPU", "driver"),
        ((13, 0), (H100,), mock_library(True), "Numba cannot compile", r"pip install .*\[cuda\]"),
        ((12, 2), (V100,), mock_library(False, 12_090), "CuPy cannot use the GPU", "driver"),
        ((13, 0), (V100,), mock_library(True), "capability 7.0, and RAPIDS on CUDA 13 needs 7.5", "cuda12"),
        ((13, 0), (P100, H100), mock_library(True), "capability 6.0", "CUDA_VISIBLE_DEVICES"),
        ((12, 8), (H100,), mock_library(True), "CUDA 13 needs driver 580", "cuda12"),
        ((12, 1), (H100,), mock_library(True, 12_090), "CUDA 12 needs driver 535", "Update"),
        ((13, 0), (Gpu("GPU-0", "H100", (9, 0), is_prohibited=True),), None, "PROHIBITED", "another GPU"),
    ],
)
def test_unusable_gpu_selects_the_cpu_or_raises_with_cause_and_fix(
    monkeypatch, cuda_version, gpus, cupy, cause, fix
):
    monkeypatch.setattr(cuda_driver, "query_driver", lambda: Driver(cuda_version, gpus))
    uncached = selection.find_gpu_unavailable_reason.__wrapped__
    monkeypatch.setattr(selection, "find_gpu_unavailable_reason", uncached)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "dgcytof.kernels.gpu_runtime", mock_library(False))
    monkeypatch.setattr(cuda_driver, "is_installed", lambda: bool(gpus))
    backend = select_backend("auto", event_count=10**12)
    assert backend.name == "cpu" and cause in backend.description
    with pytest.raises(DeviceError, match=f"{cause}.*{fix}.*device=cpu"):
        select_backend("cuda")
