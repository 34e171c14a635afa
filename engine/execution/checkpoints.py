"""Work that is kept on disk, so that a run can resume and a cohort can grow.

A checkpoint is raw bytes followed by their hash. `numpy.savez` is not used: with its CRC-32 and zip framing,
saving and loading a cell's labels takes about a tenth as long as computing them, and half as long on a GPU.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from dgcytof.io.run_signature import compute_digest

_HASH_BYTES = 8
_RECORDS_PREFIX = "records-"


@dataclass(frozen=True)
class CheckpointStore:
    """A name must be a digest of all that decides the content, so a stale checkpoint is never found."""

    directory: Path

    def save(self, name: str, arrays: Iterable[np.ndarray]) -> None:
        """Write contiguous `arrays` end to end.

        The file is not truncated, so a worker that was given up for lost does no harm by writing it too.
        """
        digest = xxhash.xxh3_64()
        with open(os.open(f"{self.directory}/{name}", os.O_WRONLY | os.O_CREAT, 0o666), "wb", 2**17) as file:
            for array in arrays:
                digest.update(array.data)
                file.write(array.data)
            file.write(digest.digest())
            file.truncate()

    def load(self, name: str) -> np.ndarray | None:
        """Return the saved bytes, or None if they are missing or corrupt, as after a power cut."""
        try:
            with open(f"{self.directory}/{name}", "rb", buffering=0) as file:
                content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
                file.readinto(content.data)
        except FileNotFoundError:
            return None
        payload = content[:-_HASH_BYTES]
        return payload if xxhash.xxh3_64_digest(payload.data) == content[-_HASH_BYTES:].tobytes() else None

    def save_records(self, records: dict[str, Any]) -> None:
        """Save small JSON values by key, many in one checkpoint."""
        content = np.frombuffer(json.dumps(records).encode(), np.uint8)
        self.save(_RECORDS_PREFIX + compute_digest(list(records)), [content])

    def load_records(self) -> dict[str, Any]:
        records: dict[str, Any] = {}
        for name in os.listdir(self.directory):
            if name.startswith(_RECORDS_PREFIX) and (content := self.load(name)) is not None:
                records |= json.loads(content.tobytes())
        return records

    def prune(self, kept_names: Collection[str]) -> None:
        """Delete all checkpoints but the records and `kept_names`."""
        for name in set(os.listdir(self.directory)) - set(kept_names):
            if not name.startswith(_RECORDS_PREFIX):
                (self.directory / name).unlink(missing_ok=True)
