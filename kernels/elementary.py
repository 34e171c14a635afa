"""Float32 logarithm, exponential and arcsinh with no branch or call, so that loops over them vectorise.

Numba calls the C library for these, a value at a time. Ours are within a few units in the last place.
"""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32

from dgcytof.kernels.jit import inlined

_ROOT_HALF = 0x3F3504F3  # The bits of sqrt(1/2).
_LOG_2 = f32(math.log(2))
_LOG_2_HIGH = f32(355 / 512)  # Few bits, so that its product with an exponent is exact.
_LOG_2_LOW = f32(math.log(2) - 355 / 512)


@inlined
def log(x: Any) -> Any:
    """For positive normal `x = 2^e m`, by the series of `log m = 2 artanh((m - 1) / (m + 1))`."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(bits - _ROOT_HALF) >> 23
    m = np.int32(bits - (exponent << 23)).view(f32)
    t = (m - f32(1)) / (m + f32(1))
    s = t * t
    series = f32(2) + s * (f32(2 / 3) + s * (f32(2 / 5) + s * (f32(2 / 7) + s * f32(2 / 9))))
    return f32(np.int32(exponent)) * _LOG_2 + t * series


@inlined
def exp(x: Any) -> Any:
    """For `x` up to 88. Below -60 it gives exp(-60), which keeps slow subnormal numbers away."""
    x = x if x > f32(-60) else f32(-60)
    exponent = np.floor(x * f32(1 / math.log(2)) + f32(0.5))
    r = x - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * tail))
    return series * np.int32((np.int32(exponent) + 127) << 23).view(f32)


@inlined
def arcsinh(x: Any) -> Any:
    """NaN if `x` is not finite."""
    a = abs(x)
    s = a * a
    tail = f32(-15 / 336) + s * (f32(105 / 3456) + s * f32(-945 / 42240))
    near_zero = a + a * s * (f32(-1 / 6) + s * (f32(3 / 40) + s * tail))
    root = np.sqrt(s + f32(1))
    beyond = log(a + (root if a < f32(4096) else a))
    return math.copysign(near_zero if a < f32(0.3) else beyond, x) + x * f32(0)
