"""Garbage collector configuration for processes that dgcytof owns: the command line and its workers."""

import atexit
import gc


def configure_garbage_collector() -> None:
    """Raise the threshold, since imports allocate long-lived objects, and skip the collection at exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
