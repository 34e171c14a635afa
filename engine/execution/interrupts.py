"""Deferral of SIGINT and SIGTERM around code that is not safe to interrupt."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import resource_tracker
from types import FrameType

_SIGTERM_DELAY_SECONDS = 5


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver the first signal when the block exits. A second is delivered at once, in case the block hangs.

    A signal mask is not enough: another thread can receive the signal, and Python then raises it in this one.
    """
    deferred_signals: list[int] = []

    def defer_signal(handler: Callable[..., object], signal_number: int, frame: FrameType | None) -> None:
        if deferred_signals:
            deferred_signals.clear()
            handler(signal_number, frame)
        else:
            deferred_signals.append(signal_number)

    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # Handlers run only in that thread.
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(signal_number)):
                        stack.callback(signal.signal, signal_number, handler)
                        signal.signal(signal_number, partial(defer_signal, handler))
            yield
    finally:
        if deferred_signals:
            signal.raise_signal(deferred_signals.pop())


@contextmanager
def block_sigint_in_children() -> Iterator[None]:
    """Defer interrupts, and let processes started in the block inherit a mask that blocks SIGINT.

    A terminal sends Ctrl-C to the whole process group, but only the parent should handle it.
    """
    with defer_interrupts():
        resource_tracker.ensure_running()  # loky would start it inside the block, which unblocks SIGINT.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def delay_sigterm() -> None:
    """In a worker, let SIGTERM terminate the process only after a delay, by way of SIGALRM.

    A batch queue signals every process of a job. A worker that died in the middle of a message, before its
    parent had stopped it, would block a process pool or make Dask log tracebacks.
    """
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_SIGTERM_DELAY_SECONDS))
