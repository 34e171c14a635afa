"""The import contracts that `make lint` checks do fail on a violation, in any of the source directories."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("path", "statement", "contract"),
    [
        ("conf/settings.py", "import dgcytof.kernels.cell", "Imports point down the layers"),
        ("kernels/cell.py", "import dgcytof.kernels.label", "No import cycles"),
        ("stages/sampling.py", "from numba import cuda", "Only back ends and kernels import GPU libraries"),
    ],
)
def test_a_deferred_import_breaks_its_contract(path, statement, contract, tmp_path):
    for source, target in (("engine", ""), ("kernels", "kernels"), ("conf", "conf")):
        shutil.copytree(
            ROOT / source, tmp_path / "dgcytof" / target, ignore=shutil.ignore_patterns("__pycache__")
        )
    with (tmp_path / "dgcytof" / path).open("a") as file:
        file.write(f"def violate_contract():\n    {statement}\n")
    command = [Path(sysconfig.get_path("scripts"), "lint-imports"), "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and f"{contract} BROKEN" in process.stdout
