"""Compilation, caching and launching of the CUDA kernels."""

from typing import Any

import numpy as np

from dgcytof.core.cells import Array
from dgcytof.kernels.jit import add_source_digest

# numba-cuda 0.30 looks up this alias, which NumPy 2.5 removed. It can go when numba-cuda stops doing so.
vars(np).setdefault("row_stack", np.vstack)

from llvmlite import ir  # noqa: E402
from numba import cuda, types  # noqa: E402
from numba.extending import intrinsic, overload  # noqa: E402

THREADS_PER_BLOCK = 128


def gpu_kernel(function: Any) -> Any:
    try:
        return cuda.jit(add_source_digest(function), cache=True)
    except RuntimeError:  # Numba found no writable cache directory, so each process compiles.
        return cuda.jit(function)


def wrap_arrays(argument: Any) -> Any:
    """Wrap the CuPy arrays of an argument or named tuple for Numba, with no copy and no synchronisation."""
    if isinstance(argument, tuple):
        return type(argument)(*map(wrap_arrays, argument))
    if cuda.is_cuda_array(argument) and not cuda.devicearray.is_cuda_ndarray(argument):
        return cuda.as_cuda_array(argument, sync=False)
    return argument


def launch(kernel: Any, block_count: int, stream_pointer: int, *arguments: Any) -> None:
    """Queue `kernel` on a CUDA stream. Kernels loop over their cells, so any `block_count` serves."""
    stream = cuda.external_stream(stream_pointer)
    kernel[block_count, THREADS_PER_BLOCK, stream](*map(wrap_arrays, arguments))


def load_vector(array: Array, index: Any) -> Any:
    """Return `array[index : index + 4]` of a flat float32 array, in one load. `index` is a multiple of 4."""
    return tuple(array[index : index + 4])


@intrinsic(target="generic")
def _load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.bitcast(
            builder.gep(data, [arguments[1]]), ir.VectorType(ir.FloatType(), 4).as_pointer()
        )
        vector = builder.load(pointer, align=16)
        lanes = [builder.extract_element(vector, ir.IntType(32)(lane)) for lane in range(4)]
        return context.make_tuple(builder, signature.return_type, lanes)

    return types.UniTuple(types.float32, 4)(array, types.intp), generate


@overload(load_vector, target="generic")
def _compile_load_vector(array, index):  # type: ignore[no-untyped-def]  # Numba compares the annotations.
    return lambda array, index: _load_vector(array, index)
