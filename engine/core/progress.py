"""Progress reporting (a bar on a terminal, otherwise periodic log lines) and stage timing."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yield a callback that advances the progress by its argument, out of `total`."""
    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        yield _create_log_reporter(description, total)
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=5) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def _create_log_reporter(description: str, total: int) -> Callable[[float], None]:
    done, last_log_time = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last_log_time
        done += amount
        if time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info("%s: %d%%", description, 100 * done // max(total, 1))

    return advance


class StageTimer:
    """Wall-clock seconds per named stage. Repeated stages accumulate."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._start = time.perf_counter()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start

    @property
    def total(self) -> float:
        return time.perf_counter() - self._start
