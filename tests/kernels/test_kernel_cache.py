"""Compiled kernels are kept between processes, and not once a file that they call into has changed."""

import os
import subprocess
import sys

CALLEE = """
from dgcytof.kernels.jit import routine
@routine
def number():
    return {}
"""
CALLER = """
from dgcytof.kernels.jit import kernel
from two_kernels.callee import number
@kernel
def twice():
    return 2 * number()
"""
PROGRAM = """
import sys
from two_kernels.caller import twice
print(twice(), sum(twice.stats.cache_hits.values()), "scipy.linalg" in sys.modules)
"""


def test_the_cache_is_used_until_a_callee_in_another_file_changes(tmp_path):
    package = tmp_path / "two_kernels"
    package.mkdir()
    (package / "caller.py").write_text(CALLER)

    def answer_and_hits(number):
        (package / "callee.py").write_text(CALLEE.format(number))
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", PROGRAM]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert answer_and_hits(1)[:2] == ["2", "0"]
    assert answer_and_hits(1) == ["2", "1", "False"]
    assert answer_and_hits(50)[:2] == ["100", "0"]


def test_precompilation_caches_the_kernels_of_discovery(tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "dgcytof.backends.precompile"], env=environment, check=True)
    program = """
from dgcytof.kernels import hdbscan, jit, label, neighbours, ranks, umap
print(*map(jit.needs_caching, (umap._run_epoch, hdbscan._run_prim, neighbours._search, ranks.add_ranks)))
print(jit.needs_caching(label.label_events))
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["False"] * 4 + ["True"]
