"""The commit protocol, against a dictionary model of who owns each file."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgcytof import OutputError
from dgcytof.io.output_directory import open_output_directory
from tests.annotate.runs import read_visible_files

NAMES = st.sampled_from(["a", "b", "cells/c", "marker"])
FILES = st.dictionaries(NAMES, st.sampled_from([b"0", b"1", b"2"]))
COMMITS = st.tuples(FILES, st.none() | st.integers(0, 4))


class SimulatedKill(BaseException):
    pass


def commit_files(directory, files, kill_at_rename=None):
    replace, rename_count = os.replace, 0

    def replace_or_kill(source, target):
        nonlocal rename_count
        if rename_count == kill_at_rename:
            raise SimulatedKill
        rename_count += 1
        replace(source, target)

    with open_output_directory(directory, "test", overwrite=True) as output:
        for name, content in files.items():
            (output.staging_directory / name).parent.mkdir(exist_ok=True)
            (output.staging_directory / name).write_bytes(content)
        with mock.patch("os.replace", replace_or_kill):
            output.commit(markers=["marker"])


def read_files(directory):
    return {path.as_posix(): content for path, content in read_visible_files(directory).items()}


@settings(max_examples=150)
@given(st.lists(COMMITS | NAMES, max_size=8))
def test_user_files_survive_any_sequence_of_commits_and_kills(steps):
    with TemporaryDirectory() as temporary:
        directory, user_files = Path(temporary), {}
        for step in steps:
            if isinstance(step, str):
                (directory / step).parent.mkdir(exist_ok=True)
                (directory / step).write_bytes(user_files.setdefault(step, b"U"))
                continue
            (files, kill_at_rename), before = step, read_files(directory)
            try:
                with suppress(SimulatedKill):
                    commit_files(directory, files, kill_at_rename)
                    assert read_files(directory) == files | user_files
            except OutputError:
                assert files.keys() & user_files.keys() and read_files(directory) == before
            assert user_files.items() <= read_files(directory).items()


@pytest.mark.parametrize("kill_at_rename", range(5))
def test_the_marker_exists_only_beside_a_complete_version(kill_at_rename, tmp_path):
    old, new = (dict.fromkeys(["a", "marker", "z"], content) for content in (b"old", b"new"))
    commit_files(tmp_path, old)
    with pytest.raises(SimulatedKill):
        commit_files(tmp_path, new, kill_at_rename)
    assert read_files(tmp_path) in (old, new) or not (tmp_path / "marker").exists()


def test_a_large_file_is_hashed_only_if_its_modification_time_changed(tmp_path):
    path, content = tmp_path / "large", bytes(2**22)
    commit_files(tmp_path, {"large": content})
    with open_output_directory(tmp_path, "test", overwrite=True) as output:
        with mock.patch("xxhash.xxh3_64", side_effect=AssertionError):
            assert output.is_unmodified("large")
        os.utime(path, (0, 0))
        assert output.is_unmodified("large")
        path.write_bytes(content[:-1] + b"1")
        os.utime(path, (1, 1))
        assert not output.is_unmodified("large")


def test_manifest_entries_outside_the_directory_are_ignored(tmp_path):
    directory = tmp_path / "out"
    commit_files(directory, {"a": b"0", "b": b"1"})
    (directory / "a").rename(tmp_path / "a")
    manifest = directory / ".dgcytof" / "test.json"
    manifest.write_text(manifest.read_text().replace('"a"', '"../a"'))
    commit_files(directory, {"b": b"2"})
    assert (tmp_path / "a").read_bytes() == b"0"
