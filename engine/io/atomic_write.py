"""Atomic file writes, and the translation of write errors into OutputError."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dgcytof.core.errors import OutputError

_DEFAULT_FIX = "Choose a writable directory, or correct the cause and run the same command again."
_FIXES = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Free some of your quota, then run the same command again.",
    errno.EFBIG: "Choose a file system that supports files of this size.",
    errno.EACCES: "Choose a writable directory, and close any program that has the file open.",
    errno.EISDIR: "Move the directory of that name, or choose another name.",
    errno.ENOTDIR: "A component of that path is a file: choose another path.",
    errno.EEXIST: "A component of that path is a file: choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise a file system error as an OutputError that names `path`, unless it arose elsewhere."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, ConnectionError):
            raise
        cause, fix = os.strerror(error.errno).lower(), _FIXES.get(error.errno, _DEFAULT_FIX)
        location = Path(error.filename) if isinstance(error.filename, str) else path
        location = path if location.is_relative_to(path.parent) else location
        raise OutputError(f"{location}: cannot be written ({cause}). {fix}") from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted otherwise.

    Parent directories are created. Ownership of `path` is not checked, so use this only in a staging or
    checkpoint directory, or after `check_output_file`.
    """
    temporary = path.with_name(f".{os.urandom(8).hex()}.partial")
    with translate_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            temporary.replace(path)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise


def write_json(path: Path, data: Any, indent: int | None = 1) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(data, indent=indent, allow_nan=False) + "\n")
