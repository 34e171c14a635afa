"""Reads input files, and raises InputError for one that is missing, unreadable or modified."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.samples import ReadInto

_WINDOW_BYTES = 4 << 20
# Copying this many bytes costs about as much as one more system call.
_GAP_BYTES = 6 << 10


class FileSignature(NamedTuple):
    """The file system metadata that changes with a file's content."""

    size: int
    modified_ns: int
    changed_ns: int

    @staticmethod
    def from_file(file: FileIO) -> FileSignature:
        status = os.fstat(file.fileno())
        return FileSignature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def __str__(self) -> str:
        return f"{self.size}-{self.modified_ns}-{self.changed_ns}"


@contextmanager
def open_input_file(path: Path, expected: FileSignature | None = None) -> Iterator[FileIO]:
    """Open `path` unbuffered. Its size and modification time must equal those of `expected`, if given."""
    try:
        with FileIO(path) as file:
            if expected is not None and FileSignature.from_file(file)[:2] != expected[:2]:
                raise _create_modified_error(path)
            yield file
    except OSError as error:
        cause = error.strerror or str(error)
        raise InputError(f"{path}: cannot be read ({cause}). Check the file and its permissions.") from error


def get_file_signature(path: Path) -> FileSignature:
    with open_input_file(path) as file:
        return FileSignature.from_file(file)


def read_records(file: FileIO, offset: int, count: int, record_size: int) -> np.ndarray:
    """Return `count` consecutive records (count x record_size bytes).

    The file is not memory-mapped: accessing the map of a truncated file kills the process, and few FCS
    files align their events to four bytes.
    """
    records = np.empty((count, record_size), np.uint8)
    _read_into(file, offset, records.reshape(-1).data)
    return records


def bind_reader(file: FileIO, origin: int) -> ReadInto:
    """Return a function that fills a buffer from `file`, at an offset from byte `origin`."""
    return lambda offset, buffer: _read_into(file, origin + offset, buffer)


def take_records(file: FileIO, offset: int, rows: np.ndarray, record_size: int) -> np.ndarray:
    """Return the records at the ascending `rows`, with bounded extra memory."""
    records = np.empty((len(rows), record_size), np.uint8)
    if not len(rows):
        return records
    run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
    skipped_bytes = (int(rows[-1] - rows[0]) + 1 - len(rows)) * record_size
    if skipped_bytes >= _GAP_BYTES * (len(run_starts) - 1):
        buffer = records.reshape(-1).data
        for row, start, stop in zip(
            rows[run_starts].tolist(), run_starts, [*run_starts[1:], len(rows)], strict=True
        ):
            _read_into(file, offset + row * record_size, buffer[start * record_size : stop * record_size])
        return records
    start = 0
    while start < len(rows):
        row = int(rows[start])
        stop = int(np.searchsorted(rows, row + _WINDOW_BYTES // record_size, side="right"))
        window = read_records(file, offset + row * record_size, int(rows[stop - 1]) - row + 1, record_size)
        window.take(rows[start:stop] - row, axis=0, out=records[start:stop], mode="clip")
        start = stop
    return records


def _read_into(file: FileIO, offset: int, buffer: memoryview) -> None:
    while (byte_count := os.preadv(file.fileno(), [buffer], offset)) < len(buffer):
        if not byte_count:
            raise _create_modified_error(file.name)
        buffer, offset = buffer[byte_count:], offset + byte_count


def _create_modified_error(path: object) -> InputError:
    return InputError(
        f"{path}: was truncated or modified after it was checked. Run again once it is complete."
    )
