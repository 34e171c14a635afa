"""The manifest of an output directory: which run it holds, and a checksum of each file that the run wrote."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dgcytof.io.atomic_write import write_json
from dgcytof.io.result_files import RECIPE, RUN, STATE
from dgcytof.io.run_signature import RunSignature

_LARGE_FILE_BYTES = 2**22
"""From this size, an unchanged size and modification time stand in for the checksum."""

_READ_BYTES = 2**18
_NOT_A_REGULAR_FILE = "not a regular file"
_MTIME_TOLERANCE_NS = 2 * 10**9  # The resolution of FAT, and enough to copy a small directory.
_LEGACY_OUTPUTS = {
    "evaluate": (
        "held_out.parquet",
        "frequency_errors.csv",
        "scores.csv",
        "curves.json",
        "metrics.json",
        "report.html",
    ),
    "tune": ("scores.json", "trials.csv", "best.yaml", "search.png", "tune.json"),
    "demo": ("study/**/*.*", "model"),
    "train": ("model",),
    "sweep": ("sweep.csv",),
}
"""Glob patterns of what each command writes after recipe.json, in order of writing."""


class FileRecord(NamedTuple):
    """`checksum` is None in a manifest that was inferred from modification times."""

    size: int
    mtime_ns: int
    checksum: str | None


@dataclass(frozen=True)
class Manifest:
    """`committed` describes the files, and `pending` a run that has begun and not finished.

    `files` maps a relative POSIX path to each version that dgcytof may have left there: one, or two
    during a commit.
    """

    committed: RunSignature | None = None
    pending: RunSignature | None = None
    files: dict[str, list[FileRecord]] = field(default_factory=dict)


def get_manifest_path(directory: Path, command: str) -> Path:
    return directory / STATE / f"{command}.json"


def write_manifest(directory: Path, command: str, manifest: Manifest) -> None:
    runs = [run and vars(run) for run in (manifest.committed, manifest.pending)]
    content = {"committed": runs[0], "pending": runs[1], "files": manifest.files}
    write_json(get_manifest_path(directory, command), content, indent=None)


def read_manifest(directory: Path, command: str) -> Manifest:
    """Read the manifest of `command`, or infer it if it is absent or corrupt."""
    if stored := _read_object(get_manifest_path(directory, command)):
        committed, pending = (stored[key] and RunSignature(**stored[key]) for key in ("committed", "pending"))
        files = {name: [FileRecord(*row) for row in rows] for name, rows in stored["files"].items()}
        manifest = Manifest(committed, pending, files)
    else:
        manifest = _infer_annotate(directory) if command == "annotate" else _infer_other(directory, command)
    files = {
        name: records
        for name, records in manifest.files.items()
        if not (Path(name).anchor or ".." in Path(name).parts)
    }
    if any(os.path.lexists(directory / name) for name in files):
        return Manifest(manifest.committed, manifest.pending, files)
    return Manifest(pending=manifest.pending)


def read_file_record(path: str, known_records: Sequence[FileRecord] = ()) -> FileRecord | None:
    """Describe the file at `path` without following a symbolic link, or return None if there is none."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    metadata = status.st_size, status.st_mtime_ns
    if not stat.S_ISREG(status.st_mode):
        return FileRecord(*metadata, _NOT_A_REGULAR_FILE)
    for record in known_records:
        if record.checksum and record[:2] == metadata and record.size >= _LARGE_FILE_BYTES:
            return record
    digest = xxhash.xxh3_64()  # Ten times the throughput of SHA-256, for gigabytes of output.
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return FileRecord(*metadata, digest.hexdigest())


def _infer_annotate(directory: Path) -> Manifest:
    """Release 0.2.0 listed its files in record.json and in run.json, which it wrote last."""
    record_path = directory / STATE / "record.json"
    run, record = _read_object(directory / RUN), _read_object(record_path)
    pending = RunSignature(record["recipe"], record["inputs"], record.get("states", {})) if record else None
    if not {"recipe", "samples", "files"} <= run.keys():
        return Manifest(pending, pending, _infer_records(directory, record.get("files", ()), record_path))
    identities = {name: sample["input"] for name, sample in run["samples"].items()}
    committed = RunSignature(run["recipe"], identities, record.get("states", {}))
    return Manifest(committed, None, _infer_records(directory, run["files"], directory / RUN))


def _infer_other(directory: Path, command: str) -> Manifest:
    recipe = _read_object(directory / RECIPE)
    stored_command = str(recipe.get("command"))
    if ("sweep" if stored_command.endswith("--multirun") else stored_command) != command:
        return Manifest()
    first = directory / RECIPE
    paths = [first, *(path for pattern in _LEGACY_OUTPUTS[command] for path in directory.glob(pattern))]
    names = [path.relative_to(directory).as_posix() for path in paths]
    return Manifest(RunSignature(recipe), None, _infer_records(directory, names, paths[-1], first))


def _infer_records(
    directory: Path, names: Iterable[str], last: Path, first: Path | None = None
) -> dict[str, list[FileRecord]]:
    """Record, without a checksum, the files last modified between the files `first` and `last`."""
    files: dict[str, list[FileRecord]] = {}
    for name in names:
        files[name] = []
        with suppress(FileNotFoundError):
            status = (directory / name).lstat()
            is_late = status.st_mtime_ns > last.stat().st_mtime_ns + _MTIME_TOLERANCE_NS
            is_early = first and status.st_mtime_ns < first.stat().st_mtime_ns - _MTIME_TOLERANCE_NS
            if stat.S_ISREG(status.st_mode) and not (is_late or is_early):
                files[name].append(FileRecord(status.st_size, status.st_mtime_ns, None))
    return files


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
