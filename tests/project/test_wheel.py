"""The wheel is the three source directories, whole."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import dgcytof

ROOT = Path(__file__).parents[2]
PACKAGES = {"engine": "dgcytof", "kernels": "dgcytof/kernels", "conf": "dgcytof/conf"}


def test_the_wheel_holds_every_source_and_data_file(tmp_path):
    expected = set()
    for directory, package in PACKAGES.items():
        copy = shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        expected |= {
            f"{package}/{path.relative_to(copy).as_posix()}" for path in copy.rglob("*") if path.is_file()
        }
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(tmp_path / "dist" / f"dgcytof-{dgcytof.__version__}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_installed_command_runs():
    command = Path(sysconfig.get_path("scripts")) / "dgcytof"
    ran = subprocess.run([command, "--version"], capture_output=True, text=True, check=True)
    assert ran.stdout == f"dgcytof {dgcytof.__version__}\n"
