"""UMAP and HDBSCAN beside umap-learn and fast-hdbscan, each in a new process, as a run would use them.

The first call in a process pays for imports and for compiling, or for loading Numba's cache. Each program
has a cache directory of its own. Times are those of UMAP + HDBSCAN.
"""

import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common.tables import Row
from benchmarks.common.timing import build_environment, get_clock
from dgcytof.backends import Backend, select_backend

NEIGHBOURS, MIN_DIST, MIN_CLUSTER_SIZE, MIN_SAMPLES = 15, 0.1, 100, 10


def embed_points(program: str, device: str, points: np.ndarray) -> np.ndarray:
    if program == "dgcytof":
        return select_backend(device).embed_umap(points, 2, NEIGHBOURS, MIN_DIST, 0)
    from umap import UMAP

    # Our neighbours are quicker than its own, so it is given them. A seed keeps it to one thread.
    neighbours = select_backend("cpu").find_neighbours(points, points, NEIGHBOURS)
    return UMAP(NEIGHBOURS, min_dist=MIN_DIST, random_state=0, precomputed_knn=neighbours).fit_transform(
        points
    )


def cluster_points(program: str, device: str, points: np.ndarray) -> np.ndarray:
    if program == "dgcytof":
        return select_backend(device).cluster_hdbscan(points, MIN_CLUSTER_SIZE, MIN_SAMPLES)
    from fast_hdbscan import HDBSCAN

    return HDBSCAN(min_cluster_size=MIN_CLUSTER_SIZE, min_samples=MIN_SAMPLES - 1).fit_predict(points)


def measure_discovery(backend: Backend, options: Namespace) -> Iterator[Row]:
    from sklearn.manifold import trustworthiness
    from sklearn.metrics import adjusted_rand_score

    from dgcytof.conf.settings import Settings
    from dgcytof.io.gates.reference import read_reference
    from dgcytof.simulate import simulate_reference

    cell_count = options.cells or 20_000
    reference = (
        read_reference([options.table], Settings()) if options.table else simulate_reference(cell_count)
    )
    rows = np.random.default_rng(0).permutation(np.flatnonzero(reference.label >= 0))[:cell_count]
    for program in ("dgcytof", "libraries"):
        row = {"Program": program}
        with TemporaryDirectory() as directory:
            np.save(f"{directory}/points.npy", reference.values[rows])
            command = [sys.executable, "-W", "ignore", "-m", __name__, program, backend.name, directory]
            environment = build_environment(NUMBA_CACHE_DIR=directory)
            for calls in (["Cold cache"], ["Warm cache", "Second call"]):
                output = subprocess.check_output([*command, *calls], env=environment)
                row |= json.loads(output.splitlines()[-1])
            layout, labels = np.load(f"{directory}/layout.npy"), np.load(f"{directory}/labels.npy")
        yield row | {
            "ARI with the gates": adjusted_rand_score(reference.label[rows], labels),
            "Trustworthiness": trustworthiness(reference.values[rows[:4000]], layout[:4000]),
        }


def _time_calls(program: str, device: str, directory: str, *call_names: str) -> dict[str, str]:
    clock, seconds, points = get_clock(device), {}, np.load(f"{directory}/points.npy")
    for name in call_names:
        start = clock()
        layout = embed_points(program, device, points)
        embedded = clock()
        labels = cluster_points(program, device, layout)
        seconds[f"{name}, s"] = f"{embedded - start:.2f} + {clock() - embedded:.2f}"
    np.save(f"{directory}/layout.npy", layout)
    np.save(f"{directory}/labels.npy", labels)
    return seconds


if __name__ == "__main__":
    print(json.dumps(_time_calls(*sys.argv[1:])))
