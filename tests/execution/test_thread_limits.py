"""Every pool of threads obeys `workers=`."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import dgcytof
from dgcytof.backends import cpu, selection
from dgcytof.conf import settings
from dgcytof.simulate import study as simulated_study

SMALL_JOB = [
    "device=cpu",
    "method.network.batches=200",
    "method.network.synthetic=0",
    "demo.samples=2",
    "demo.cells=5000",
]


def get_library_thread_counts():
    blas_counts = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    return pa.cpu_count(), max(blas_counts)


@pytest.fixture
def pool_sizes(monkeypatch, caplog):
    """With 8 cores, the sizes of the pools that get tasks, and the libraries' at each log message."""
    sizes, submit, arrow_count = (
        {"ours": [], "libraries": []},
        ThreadPoolExecutor.submit,
        pa.cpu_count(),
    )

    def record_size(pool, *arguments, **keywords):
        sizes["ours"].append(pool._max_workers)
        return submit(pool, *arguments, **keywords)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", record_size)
    for module in (cpu, selection, settings, simulated_study):
        monkeypatch.setattr(module, "count_usable_cores", lambda: 8)
    caplog.set_level(logging.INFO, "dgcytof")
    monkeypatch.setattr(
        caplog.handler, "emit", lambda _: sizes["libraries"].append(get_library_thread_counts())
    )
    pa.set_cpu_count(8)
    with threadpool_limits(2):
        yield sizes
        assert get_library_thread_counts() == (8, 2)
    pa.set_cpu_count(arrow_count)


@pytest.mark.parametrize("worker_count", [1, 3])
def test_simulation_training_annotation_and_promotion_obey_workers(worker_count, pool_sizes):
    demo = dgcytof.demo(overrides=SMALL_JOB, workers=worker_count)
    dgcytof.promote(demo.results, {demo.cluster: "NKT"}, device="cpu", workers=worker_count)
    assert max(pool_sizes["ours"]) == worker_count
    assert set(pool_sizes["libraries"]) == {(worker_count, 1)}


def test_evaluations_and_sweeps_obey_workers(study, pool_sizes):
    overrides = ["device=cpu", "method.network.batches=20", "evaluate.folds=2", "workers=1"]
    dgcytof.evaluate(study.reference, overrides=overrides)
    sweep = dgcytof.sweep("train", study.reference, overrides=[*overrides, "seed=0,1"])
    assert sweep.ok and max(pool_sizes["ours"]) == 1
    assert pool_sizes["libraries"][0] == (1, 1) and pool_sizes["libraries"][-1] == (1, 1)
