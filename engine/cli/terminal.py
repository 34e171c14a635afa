"""Terminal output: log messages and the table of settings."""

from __future__ import annotations

import io
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dgcytof.conf.compose import compose, format_override
from dgcytof.conf.fields import iter_settings
from dgcytof.core.message_formatting import format_table

# Escaped, so that a name from a file cannot inject terminal escape sequences.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LEVEL_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}


def print_escaped(text: str, *, is_error: bool = False) -> None:
    # The stream is looked up each time, because a progress bar redirects it.
    stream = sys.stderr if is_error else sys.stdout
    print(_CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text), file=stream, flush=True)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_escaped(
                _LEVEL_PREFIXES.get(record.levelno, "") + record.getMessage(),
                is_error=record.levelno > logging.INFO,
            )
        except OSError:
            self.setLevel(logging.WARNING)  # A closed standard output must not stop the run.


@contextmanager
def log_to_terminal(*, quiet: bool) -> Iterator[None]:
    """Print information on standard output, and warnings and errors on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("dgcytof"), _TerminalHandler()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def format_settings_table(overrides: Sequence[str], config: Path | None) -> str:
    """List each setting's value after `overrides`, with its description and constraints."""
    rows = [
        (
            format_override(key, value),
            constraint.description + (f" ({constraint})" if str(constraint) else ""),
        )
        for key, value, constraint in iter_settings(compose(overrides, config=config))
    ]
    return format_table(rows)
