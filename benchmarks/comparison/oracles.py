"""edgeR, limma and lme4 on many cases, in one R process."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np


def find_missing_r_packages(*packages: str) -> list[str]:
    """Return those of `packages` that R lacks, or `R` itself."""
    if not shutil.which("Rscript"):
        return ["R"]
    command = ["Rscript", "--default-packages=NULL", "-e", "cat(.packages(all.available = TRUE))"]
    installed = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    return [name for name in packages if name not in installed]


def run_oracles(cases: Sequence[dict[str, Any]]) -> list[dict[str, np.ndarray]]:
    """See oracles.R for the keys of a case and of its answer."""
    with TemporaryDirectory() as directory:
        request, response = Path(directory, "cases.json"), Path(directory, "outputs.json")
        present = [{key: value for key, value in case.items() if value is not None} for case in cases]
        request.write_text(json.dumps(present, default=lambda array: array.tolist()))
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), request, response], check=True)
        outputs = json.loads(response.read_text())
    return [{key: np.array(values, float) for key, values in output.items()} for output in outputs]
