"""Output of every command. It never deletes or replaces an input, a foreign file or a modified file.

A command locks its directory, writes into a staging directory, and commits:

    with open_output_directory(path, "evaluate", overwrite) as output:
        output.begin(signature, names, input_paths)
        ...  # Write files under output.staging_directory.
        output.commit()

Each command has its own manifest, so the files of another command are foreign to it.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dgcytof.core.errors import OutputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.atomic_write import translate_write_errors
from dgcytof.io.manifest import (
    FileRecord,
    Manifest,
    read_file_record,
    read_manifest,
    write_manifest,
)
from dgcytof.io.result_files import STATE
from dgcytof.io.run_signature import RunSignature

logger = logging.getLogger(__name__)


class OutputDirectory:
    """A locked output directory. File names are relative POSIX paths.

    `staging_directory` is where `commit` finds the new files. `checkpoint_directory` persists between runs,
    and exists once `begin` has returned. `signature` is the one that `commit` records.
    """

    def __init__(self, path: Path, command: str, overwrite: bool) -> None:
        self.path = path
        self.checkpoint_directory = path / STATE / "checkpoints"
        self.manifest = read_manifest(path, command)
        self.staging_directory = self.create_scratch_directory()
        self.signature = RunSignature({})
        self._command = command
        self._overwrite = overwrite

    def create_scratch_directory(self) -> Path:
        """Create a directory that is deleted on unlocking, and unknown to the workers of a killed run."""
        directory = self.path / STATE / "scratch" / os.urandom(6).hex()
        directory.mkdir(parents=True)
        return directory

    def begin(
        self, signature: RunSignature, names: Collection[str], input_paths: Iterable[Path] = ()
    ) -> None:
        """Check that this run may write the files and directories `names`, and record it as pending.

        Another run's output requires `overwrite`, and stays intact until `commit`. `overwrite` also
        discards the checkpoints, unless they are those of this run, so the same command still resumes.
        """
        self._check_inputs(names, input_paths)
        committed, pending = self.manifest.committed, self.manifest.pending
        if not any(self.checkpoint_directory.glob("*")):
            pending = None
        pending_conflict = pending and signature.find_conflict(pending, is_committed=False)
        conflict = signature.find_conflict(committed, is_committed=True) if committed else pending_conflict
        # The same run may regenerate what a modified file held, and then `commit` keeps the modification.
        self.check_replaceable(name for name in names if conflict or name not in self.manifest.files)
        if conflict and not self._overwrite:
            raise OutputError(
                f"{self.path}: this directory belongs to another run: {conflict}. Choose another --out, or "
                "add overwrite=true to replace that run."
            )
        if self._overwrite and (pending is None or pending_conflict):
            shutil.rmtree(self.checkpoint_directory, ignore_errors=True)
        self.checkpoint_directory.mkdir(exist_ok=True)
        self.signature = signature
        self._save_manifest(replace(self.manifest, pending=signature))

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise OutputError if one of `names` is a foreign or modified file."""
        for name in names:
            if not (self.path / name).is_dir() and (record := self._read_record(name)):
                self._require_owned(name, record)

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file `name` exists and has the checksum that it was committed with."""
        record = self._read_record(name)
        return record is not None and self._has_checksum(name, record)

    def commit(
        self,
        staging: Path | None = None,
        markers: Sequence[str] = (),
        keep_existing: bool = False,
        thread_count: int = 1,
    ) -> None:
        """Move the files under `staging` into place and, unless `keep_existing`, delete the obsolete ones.

        `staging` defaults to `staging_directory`, and may be any scratch directory.
        `markers` are the files whose presence means completion: they are deleted first and moved last, in
        order. A conflict raises OutputError before any change. After a kill, the next commit recovers.
        `thread_count` threads compute the checksums, which pays for gigabytes of output.
        """
        staging, previous = staging or self.staging_directory, self.manifest.files
        names = list_files(staging)
        with ThreadPoolExecutor(thread_count) as pool:
            records = (pool.map if thread_count > 1 else map)(
                partial(self._read_staged_record, staging), names
            )
            staged = {name: record for name, record in zip(names, records, strict=True) if record}
        obsolete = [] if keep_existing else [name for name in previous if name not in staged]
        current = {name: record for name in (*staged, *obsolete) if (record := self._read_record(name))}

        files = dict(previous) if keep_existing else {}
        to_move, preserved = [], []
        for name, record in staged.items():
            existing = current.get(name)
            if existing and existing.checksum == record.checksum:
                if name in previous:  # An identical foreign file, such as the input model, stays foreign.
                    files[name] = [existing]
            elif existing and not self._is_owned(name, existing) and self._has_checksum(name, record):
                files[name] = [record]
                preserved.append(name)
            else:
                if existing:
                    self._require_owned(name, existing)
                files[name] = [record]
                to_move.append(name)
        to_delete = [name for name in obsolete if name in current and self._is_owned(name, current[name])]
        preserved += sorted(current.keys() - staged.keys() - set(to_delete))

        both_versions = {name: [*previous.get(name, ()), *files.get(name, ())] for name in previous | files}
        self._save_manifest(Manifest(self.signature, self.signature, both_versions))
        to_move.sort(key=lambda name: markers.index(name) if name in markers else -1)
        outgoing = [name for name in (*reversed(to_move), *to_delete) if name in current]
        self._back_up([name for name in outgoing if not self._has_checksum(name, current[name])])
        self._delete_files([name for name in reversed(to_move) if name in markers] + to_delete)
        for directory in {os.path.dirname(name) for name in to_move}:
            (self.path / directory).mkdir(parents=True, exist_ok=True)
        for name in to_move:
            os.replace(f"{staging}/{name}", f"{self.path}/{name}")
        self._save_manifest(Manifest(self.signature, None, files))
        if preserved:
            logger.warning(
                "Kept in %s, as modified since they were written: %s.", self.path, format_list(preserved)
            )

    def _check_inputs(self, names: Iterable[str], input_paths: Iterable[Path]) -> None:
        """Compare inodes, which covers links and case-insensitive file systems."""
        outputs = {_get_inode(f"{self.path}/{name}") for name in (*names, *self.manifest.files)} - {None}
        for path in input_paths if outputs else ():
            if _get_inode(path) in outputs or _get_inode(path.parent) in outputs:
                raise OutputError(
                    f"{path}: this input lies where results are written in {self.path}. Move it, or choose "
                    "another --out."
                )

    def _has_checksum(self, name: str, record: FileRecord) -> bool:
        return any(known.checksum == record.checksum for known in self.manifest.files.get(name, ()))

    def _is_owned(self, name: str, record: FileRecord) -> bool:
        inferred_record = record._replace(checksum=None)
        return self._has_checksum(name, record) or inferred_record in self.manifest.files.get(name, ())

    def _require_owned(self, name: str, record: FileRecord) -> None:
        if not self._is_owned(name, record):
            cause = f"dgcytof {self._command} did not write that file"
            if name in self.manifest.files:
                cause = "that file was modified after dgcytof wrote it"
            raise OutputError(
                f"{self.path / name}: a result goes here, but {cause}, so not even overwrite=true replaces "
                "it. Move it, or choose another output directory."
            )

    def _read_record(self, name: str) -> FileRecord | None:
        return read_file_record(f"{self.path}/{name}", self.manifest.files.get(name, ()))

    def _read_staged_record(self, staging: Path, name: str) -> FileRecord | None:
        """A hard link to a committed file keeps its record, so that no modification is adopted."""
        path, records = f"{staging}/{name}", self.manifest.files.get(name)
        if records and _get_inode(path) == _get_inode(f"{self.path}/{name}"):
            return self._read_record(name) if self.is_unmodified(name) else records[-1]
        return read_file_record(path)

    def _delete_files(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        for directory in {os.path.dirname(name) for name in names} - {""}:
            with suppress(OSError):  # It still holds files.
                (self.path / directory).rmdir()

    def _back_up(self, names: Sequence[str]) -> None:
        """Move aside files that are owned by modification time alone, which cannot prove them unmodified."""
        backup_directory = self.path / f"backup-{os.urandom(4).hex()}"
        for name in names:
            (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(backup_directory / name)
        if names:
            logger.warning(
                "The earlier results had no checksums, so the replaced files are in %s. Delete that "
                "directory unless you had edited them.",
                backup_directory,
            )

    def _save_manifest(self, manifest: Manifest) -> None:
        write_manifest(self.path, self._command, manifest)
        self.manifest = manifest


@contextmanager
def open_output_directory(path: Path, command: str, overwrite: bool) -> Iterator[OutputDirectory]:
    """Lock `path` for one run of `command`. File system errors in the block become OutputError.

    The operating system releases the lock if the process dies. A run that saves no file or checkpoint
    leaves no new directory behind.
    """
    from filelock import FileLock, Timeout

    path = path.absolute()
    state_directory = path / STATE
    with translate_write_errors(path):
        created = [
            directory for directory in (state_directory, path, *path.parents) if not directory.exists()
        ]
        state_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(state_directory / "lock", blocking=False).acquire()
        except Timeout:
            raise OutputError(
                f"{path}: another run is writing to this directory. Wait for it, or choose another --out."
            ) from None
        with lock:
            shutil.rmtree(state_directory / "scratch", ignore_errors=True)
            output = OutputDirectory(path, command, overwrite)
            try:
                yield output
            finally:
                shutil.rmtree(state_directory / "scratch", ignore_errors=True)
                if created and not (output.manifest.files or any(output.checkpoint_directory.glob("*"))):
                    with suppress(OSError):
                        shutil.rmtree(state_directory)
                        for directory in created[1:]:
                            directory.rmdir()


def check_output_file(path: Path, overwrite: bool, kind: str, is_unmodified: Callable[[Path], bool]) -> None:
    """Raise OutputError unless a single-file output, described as `kind`, may be written to `path`.

    Such a file has no manifest, so `is_unmodified` must recognize it by its content.
    """
    with translate_write_errors(path):
        if path.is_symlink() or (path.exists() and not (path.is_file() and is_unmodified(path))):
            raise OutputError(
                f"{path}: exists already and is not {kind}, so not even overwrite=true replaces it. Move "
                "it, or choose another name."
            )
        if path.exists() and not overwrite:
            raise OutputError(f"{path}: exists already. Choose another name, or add overwrite=true.")


def list_files(directory: Path) -> list[str]:
    """List every file under `directory`, as sorted relative POSIX paths."""
    names = []
    for parent, _, file_names in os.walk(directory):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        names += [prefix + name for name in file_names]
    return sorted(names)


def _get_inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
