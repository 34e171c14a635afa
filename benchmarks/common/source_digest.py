"""A digest of dgcytof's source, so that cached results are never those of other code."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path


def get_package_directories() -> list[Path]:
    """Return the directories of the importable dgcytof. An editable install has three separate ones."""
    names = "dgcytof", "dgcytof.kernels", "dgcytof.conf"
    return [Path(find_spec(name).origin).parent for name in names]


def compute_source_digest(directories: Iterable[Path], excluded: tuple[str, ...] = ()) -> str:
    """Digest the Python and YAML files, except those whose relative path starts with one of `excluded`."""
    digest = hashlib.sha256()
    for directory in directories:
        for path in sorted([*directory.rglob("*.py"), *directory.rglob("*.yaml")]):
            if not path.relative_to(directory).as_posix().startswith(excluded):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
