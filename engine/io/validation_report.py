"""Collects problems, warnings and notes about many inputs, and reports each message once."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list

logger = logging.getLogger(__name__)


def format_file_list(paths: list[str], max_items: int) -> str:
    """Format `paths` as a list, naming their directory once if they share it."""
    directories = {path.rpartition(os.sep)[0] for path in paths}
    if len(paths) == 1 or len(directories) > 1 or directories == {""}:
        return format_list(paths, max_items)
    return (
        f"{format_list((path.rpartition(os.sep)[2] for path in paths), max_items)} (in {directories.pop()})"
    )


class ValidationReport:
    """Maps each message to the inputs (`origin`) that it applies to, so that one run lists every problem."""

    def __init__(self) -> None:
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._fixes: list[str] = []
        self._notes: dict[tuple[int, str], list[str]] = defaultdict(list)

    def add_problem(self, origin: str, message: str) -> None:
        self._problems[message].append(origin)

    def add_fix(self, message: str) -> None:
        """Add advice that applies to several problems, and follows them."""
        self._fixes.append(message)

    def add_warning(self, origin: str, message: str) -> None:
        self._notes[logging.WARNING, message].append(origin)

    def add_note(self, origin: str, message: str) -> None:
        self._notes[logging.INFO, message].append(origin)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an InputError as a problem, and continue after the block."""
        try:
            yield
        except InputError as error:
            self._problems.setdefault(str(error), [])

    @property
    def problems(self) -> list[str]:
        """The formatted problems. Inputs that share several problems are named once."""
        messages_by_origins: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for message, origins in self._problems.items():
            messages_by_origins[tuple(origins)].append(message)
        lines = messages_by_origins.pop((), [])
        for shared_origins, messages in messages_by_origins.items():
            separator = "\n    " if len(messages) > 1 else " "
            lines.append(
                f"{format_file_list(list(shared_origins), 50)}:{separator}{separator.join(messages)}"
            )
        return lines + self._fixes

    @property
    def notes(self) -> list[str]:
        return [f"{format_file_list(origins, 2)}: {message}" for (_, message), origins in self._notes.items()]

    def raise_problems(self) -> None:
        """Raise one InputError that lists every problem, if there is any."""
        if problems := self.problems:
            heading = (
                [f"{len(self._problems)} problems with the input:"]
                if len(problems) > 1 + len(self._fixes)
                else []
            )
            raise InputError("\n- ".join([*heading, *problems]))

    def log_notes(self) -> None:
        for (level, message), origins in self._notes.items():
            logger.log(
                level, "%s: %s", format_file_list(origins, 2 if level < logging.WARNING else 20), message
            )
        self._notes.clear()
