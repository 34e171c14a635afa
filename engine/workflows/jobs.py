"""Running one workflow as a task of another."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from dgcytof.conf.settings import Settings

T = TypeVar("T")


_saved_log_levels: list[int] = []
_lock = threading.Lock()


def get_task_settings(settings: Settings, workers: int = 1) -> Settings:
    """Return the settings for a task that already runs on a worker, so must not start a cluster."""
    return replace(settings, workers=workers, scheduler=None)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Suppress warnings, information and progress bars until every concurrent caller has exited."""
    logger = logging.getLogger("dgcytof")
    with _lock:
        _saved_log_levels.append(logger.level)
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        with _lock:
            logger.setLevel(_saved_log_levels.pop())


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the items grouped by `key`, in order of first occurrence."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
