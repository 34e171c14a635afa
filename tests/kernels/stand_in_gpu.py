"""A pytest plugin under which `select_backend("cuda")` works without a GPU, with NumPy standing in for CuPy.

It replaces modules for good, so it runs in processes of its own: see test_without_a_gpu.py. Like CuPy, the
stand-in refuses to mix host and device arrays, and it offers only the names that the installed CuPy has.
"""

import os
import sys
import tempfile
import threading
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"

if IS_SIMULATED:
    sys.modules.update(cudf=None, cuml=None)  # They cannot be imported under the simulator.
elif find_spec("cuml"):
    import cuml  # noqa: F401  It needs the real CuPy to be imported.
if find_spec("cupy"):
    import cupy as real_cupy
else:
    real_cupy = np

uploads, downloads = [], []
"""Every host array that was copied to the device, and every one that came back."""


def is_host_array(value):
    return isinstance(value, np.ndarray) and value.ndim > 0


def unwrap(value, allow_host=False):
    if isinstance(value, list | tuple):
        items = [unwrap(item, allow_host) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    assert allow_host or not is_host_array(value), "a host array in an operation on the device"
    return value._array if isinstance(value, DeviceArray) else value


def wrap(value):
    if isinstance(value, tuple):
        return tuple(map(wrap, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def run_on_device(function):
    def call(*arguments, **options):
        return wrap(function(*unwrap(arguments), **{key: unwrap(value) for key, value in options.items()}))

    return call


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, array):
        self._array = array

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return run_on_device(getattr(ufunc, method))(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        return run_on_device(function)(*arguments, **options)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real_cupy.ndarray, name):
            raise AttributeError(name)
        value = getattr(self._array, name)
        return run_on_device(value) if callable(value) else wrap(value)

    def __getitem__(self, key):
        return wrap(self._array[unwrap(key)])

    def __setitem__(self, key, value):
        self._array[unwrap(key)] = unwrap(value)

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        return bool(self._array)

    def __int__(self):
        return int(self._array)

    def get(self, out=None):
        if out is None:
            out = np.empty(self.shape, self.dtype)
        assert out.flags.c_contiguous and (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._array
        downloads.append(out)
        return out

    def set(self, arr, stream=None):
        assert is_host_array(arr) and (arr.shape, arr.dtype) == (self.shape, self.dtype)
        uploads.append(arr.copy())
        self._array[:] = arr


def allocate_garbage(shape, dtype, order="C"):
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 113, dtype, order)


class Stream:
    ptr = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def synchronize(self):
        pass


class CuPy(ModuleType):
    __version__ = "stand-in"
    ndarray = DeviceArray
    get_default_memory_pool = mock.Mock()
    cuda = SimpleNamespace(
        Stream=Stream,
        get_current_stream=Stream,
        Event=lambda block, disable_timing: mock.Mock(["record", "synchronize"]),
        Device=lambda: SimpleNamespace(id=0, mem_info=(2**30, 2**31), attributes={"MultiProcessorCount": 1}),
        runtime=SimpleNamespace(getDeviceProperties=lambda _: {"name": b"Stand-in", "totalGlobalMem": 2**31}),
        get_allocator=mock.Mock(),
        set_allocator=mock.Mock(),
    )

    def empty(self, *arguments, **options):
        return wrap(allocate_garbage(*arguments, **options))

    def array(self, array, order="K"):
        uploads.append(
            np.array(array, array.dtype.newbyteorder("=") if is_host_array(array) else None, order=order)
        )
        return wrap(uploads[-1].copy("K"))

    def asarray(self, array, dtype=None):
        on_device = array if isinstance(array, DeviceArray) else self.array(array)
        return on_device.astype(dtype or on_device.dtype, copy=False)

    def bincount(self, array, minlength):
        assert len(array), "cupy.bincount takes the maximum of its input, which must not be empty"
        return wrap(np.bincount(unwrap(array), minlength=minlength))

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real_cupy, name):
            raise AttributeError(name)
        return run_on_device(getattr(np, name))


def install():
    sys.modules.update(cupy=CuPy("cupy"), cupyx=SimpleNamespace(empty_pinned=allocate_garbage))
    cache_directory = install.cache_directory = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = cache_directory.name

    from dgcytof.backends import check_inputs, cuda_driver, cuda_requirements, cuda_stream, selection
    from dgcytof.kernels import gpu_runtime

    driver = cuda_driver.Driver((13, 0), (cuda_driver.Gpu("GPU-0", "Simulator", (9, 0)),))
    cuda_driver.query_driver = lambda: driver
    selection.find_gpu_unavailable_reason, cuda_requirements.check_gpu = lambda: None, lambda gpu: None
    gpu_runtime.wrap_arrays = lambda argument: argument
    cuda_stream.STAGING_BYTES, cuda_stream._BLOCKS_PER_MULTIPROCESSOR = 1000, 2
    lock = threading.Lock()

    class Unwrapped(gpu_runtime.cuda.In):
        """The simulator's own wrappers around arrays make it ten times as slow."""

        def to_device(self, *_, **__):
            return self.value

    def simulate(kernel, block_count, stream_pointer, *arguments):
        with lock:
            kernel[block_count, gpu_runtime.THREADS_PER_BLOCK](*map(Unwrapped, unwrap(arguments)))

    if IS_SIMULATED:
        gpu_runtime.launch, gpu_runtime.THREADS_PER_BLOCK, check_inputs.CELL_COUNT = simulate, 2, 19


install()
