"""How our Numba functions are compiled and cached."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

# Kernels get their arrays from Python and allocate none, so they need no reference counts (`_nrt`).
# Of the fast-math flags only fused multiply-add is on: the others assume away NaN and infinity.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}


class _QuickCache(FunctionCache):
    """Before loading cached code, Numba imports its whole compiler and SciPy: 0.3 s of every run.

    Our kernels need only its runtime. If there is nothing to load, compiling does the imports itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh = partial(rtsys.initialize, target_context)  # Under Numba's compiler lock.
        try:
            return super().load_overload(sig, target_context)
        finally:
            del target_context.refresh


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: cached on disk, and run with the GIL released."""
    dispatcher = njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(add_source_digest(function))
    with suppress(RuntimeError):  # Numba found no writable cache directory, so each process compiles.
        dispatcher.enable_caching()
        dispatcher._cache = _QuickCache(function)
    return dispatcher


def needs_caching(dispatcher: Any) -> bool:
    """Return whether a `kernel` has a cache directory, but is neither there nor compiled yet."""
    directory, pattern = dispatcher.stats.cache_path, f"*.{dispatcher.py_func.__qualname__}-*.nbi"
    return bool(directory) and not dispatcher.signatures and not any(Path(directory).glob(pattern))


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only other CPU kernels call."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a small function into its CPU callers, whose loops can then be vectorised."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(function)


def portable(function: Callable[..., Any]) -> Any:
    """Mark a function that CPU kernels, CUDA kernels and the CUDA simulator all call."""
    return register_jitable(forceinline=True)(function)


def add_source_digest(function: Callable[..., Any]) -> Any:
    """Put a digest of the function's sources in its name, which names its cache file.

    Numba notices a change in a function's own file, but not in the files of those that it calls.
    """
    function.__qualname__ += "_" + compute_source_digest(function.__module__)
    return function


@cache
def compute_source_digest(module: str) -> str:
    """Return a digest of the source of `module` and of all that it imports from its package at the top."""
    spec = find_spec(module)
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text(encoding="utf-8")
    package = module.partition(".")[0]
    imported = re.findall(rf"^from ({package}\.[\w.]+) import", source, flags=re.MULTILINE)
    return hashlib.sha256("".join([source, *map(compute_source_digest, imported)]).encode()).hexdigest()[:8]
