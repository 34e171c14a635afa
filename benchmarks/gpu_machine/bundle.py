"""The wheels that a GPU machine lacks, and their installation there beside a copy of dgcytof."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAX_BUNDLE_MIB = 40

# Of dgcytof's dependencies, a machine for Torch, CuPy and Numba has the first, and no step needs the second.
_PREINSTALLED = {
    *(
        "charset-normalizer",
        "filelock",
        "h5py",
        "jinja2",
        "matplotlib",
        "numba",
        "numpy",
        "pandas",
        "pyarrow",
    ),
    *("pyyaml", "rich", "safetensors", "scipy", "threadpoolctl", "torch", "xxhash"),
}
_NOT_NEEDED = {"anndata", "kaleido", "pymoo"}
# Indirect dependencies that it lacks, and those of tests.
_EXTRA_WHEELS = [
    "dask-cuda",
    "distributed",
    "locket",
    "partd",
    "tblib",
    "tornado",
    "zict",
    "openpyxl",
    "et-xmlfile",
]
_PURE_PYTHON = ["antlr4-python3-runtime", "flowio"]  # An index may have only their source.
_PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014", "manylinux1"]
_PACKAGES = {"engine": "dgcytof", "kernels": "dgcytof/kernels", "conf": "dgcytof/conf"}


def list_wheels() -> list[str]:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.split(r"[^\w-]", requirement)[0] for requirement in requirements}
    return [*sorted(names - _PREINSTALLED - _NOT_NEEDED), *_EXTRA_WHEELS]


def fetch_wheels(directory: Path, python_version: str, extra: Sequence[str]) -> float:
    """Fill `directory` with the x86-64 wheels of constraints.txt's versions. Return their size in MiB."""
    for wheel in directory.glob("*.whl"):
        wheel.unlink()
    pip, options = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "-c", ROOT / "constraints.txt"]
    subprocess.run([*pip, "wheel", *options, "--wheel-dir", directory, *_PURE_PYTHON], check=True)
    options += ["--python-version", python_version, "--only-binary", ":all:"]
    options += [f"--platform={name}_x86_64" for name in _PLATFORMS]
    subprocess.run([*pip, "download", *options, "--dest", directory, *list_wheels(), *extra], check=True)
    return sum(wheel.stat().st_size for wheel in directory.glob("*.whl")) / 2**20


def unpack_packages(wheel_directory: Path, site_directory: Path) -> None:
    """Put dgcytof, and each wheel whose distribution is not installed, in `site_directory`."""
    present = {
        _normalize_name(item.name) for item in metadata.distributions(path=[*sys.path, site_directory])
    }
    for wheel in wheel_directory.glob("*.whl"):
        if _normalize_name(wheel.name.partition("-")[0]) not in present:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site_directory)
    # Some wheels install a package `tests`, which would hide our directory of that name.
    (site_directory / "tests").mkdir(parents=True, exist_ok=True)
    (site_directory / "tests/__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!r}]\n")
    for source, package in _PACKAGES.items():
        for path in (ROOT / source).rglob("*"):
            target = site_directory / package / path.relative_to(ROOT / source)
            # An unchanged file keeps its modification time, which validates Numba's cache.
            is_source = path.is_file() and "__pycache__" not in path.parts
            if is_source and not (target.exists() and target.read_bytes() == path.read_bytes()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)


def _normalize_name(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()
