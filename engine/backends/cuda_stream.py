"""A CUDA stream for each thread, with pinned buffers, so that reading, copying and computing overlap."""

import threading
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np

from dgcytof.core.cells import Array
from dgcytof.core.samples import ReadInto
from dgcytof.kernels import gpu_runtime

STAGING_BYTES = 4 << 20
"""Small enough to be quick to pin, and large enough for PCIe's full rate."""
_BLOCKS_PER_MULTIPROCESSOR = 4
"""As many as the registers of `label_events` allow. More would only enlarge its scratch buffer."""


class _ThreadState(threading.local):
    """The stream is a blocking one, so it is ordered with cuDF's work on the default stream."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream()
        self.staging = [
            (cupyx.empty_pinned(STAGING_BYTES, np.uint8), cupy.cuda.Event(block=True, disable_timing=True))
            for _ in range(2)
        ]


_get_thread_state = cache(_ThreadState)


def get_thread_stream() -> Any:
    return _get_thread_state().stream


def read_to_device(read_into: ReadInto, byte_count: int) -> Array:
    """Return `byte_count` bytes on the device. One pinned buffer is filled while the other is copied."""
    staging, stream = _get_thread_state().staging, cupy.cuda.get_current_stream()
    destination = cupy.empty(byte_count, np.uint8)
    for offset in range(0, byte_count, STAGING_BYTES):
        staging.reverse()
        buffer, copied = staging[0]
        piece = buffer[: min(STAGING_BYTES, byte_count - offset)]
        copied.synchronize()
        read_into(offset, piece.data)
        destination[offset : offset + len(piece)].set(piece, stream=stream)
        copied.record(stream)
    return destination


def download_array(array: Array) -> np.ndarray:
    """Large arrays come back through CuPy's pool of pinned memory, which spares the host a copy."""
    if not isinstance(array, cupy.ndarray):
        return np.asarray(array)
    if array.nbytes < STAGING_BYTES or array.ndim > 1:
        return array.get()
    return array.get(out=cupyx.empty_pinned(array.shape, array.dtype))


def count_blocks(cell_count: int) -> int:
    """Return a grid that covers `cell_count` cells, but no larger than the GPU runs at once."""
    return min(-(-cell_count // gpu_runtime.THREADS_PER_BLOCK), _count_resident_blocks())


@cache
def _count_resident_blocks() -> int:
    return _BLOCKS_PER_MULTIPROCESSOR * cupy.cuda.Device().attributes["MultiProcessorCount"]


def launch_kernel(kernel: Any, cell_count: int, *arguments: Any) -> None:
    """Queue `kernel` on the current stream."""
    if cell_count:
        gpu_runtime.launch(kernel, count_blocks(cell_count), cupy.cuda.get_current_stream().ptr, *arguments)
