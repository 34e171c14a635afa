"""As much of the CUDA back end as can run without a GPU. Each test is a pytest run of its own."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run_with_stand_in(*arguments, **environment):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "stand_in_gpu",
        "-p",
        "no:cacheprovider",
        *arguments,
    ]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment}
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout.splitlines()[-1]


def test_the_gpu_tests_pass_in_the_cuda_simulator():
    files = "test_classifier.py", "test_spearman.py", "test_gpu_backend.py", "../export/test_medians.py"
    run_with_stand_in(*files, "-m", "gpu", "-Wignore::RuntimeWarning", NUMBA_ENABLE_CUDASIM="1")


def test_a_whole_run_in_the_cuda_simulator_gives_the_cpus_labels_with_few_transfers():
    files = (
        "test_gpu_annotate.py",
        "test_gpu_preprocess.py",
        "test_gpu_ungated.py",
        "with_counted_transfers.py",
    )
    run_with_stand_in(*files, "-Wignore::RuntimeWarning", NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.skipif(not all(map(find_spec, ["numba_cuda", "cudf", "cuml"])), reason="needs the cuda extra")
def test_the_kernels_compile_and_rapids_takes_our_calls():
    run_with_stand_in("with_real_libraries.py")
