"""GPU worker plans, and real Dask-CUDA clusters on GPUs that only the driver query reports."""

import inspect
import ipaddress
import os
import sys
from dataclasses import replace

import psutil
import pytest

from dgcytof.backends import Workload, cuda_cluster, cuda_driver, select_client_backend, selection
from dgcytof.backends.cpu import CpuBackend
from dgcytof.backends.cuda_driver import Driver, Gpu
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import DeviceError, SettingsError
from dgcytof.execution.factory import open_executor
from dgcytof.execution.local_cluster import CLUSTER_OPTIONS
from dgcytof.workflows import doctor
from tests.annotate.runs import assert_same_results, run_annotate

pytest.importorskip("dask_cuda")

# The visible order is not the alphabetical one.
GPUS = [Gpu(f"GPU-{digit * 8}-0000-0000-0000-000000000000", "H100", (9, 0)) for digit in "5701"]
EXCLUSIVE_GPUS = [replace(gpu, is_exclusive=True) for gpu in GPUS]


class ClusterBackend(CpuBackend):
    plan_workers = staticmethod(cuda_cluster.plan_cuda_workers)


@pytest.fixture
def set_gpus(monkeypatch):
    return lambda gpus: monkeypatch.setattr(cuda_driver, "query_driver", lambda: Driver((13, 0), tuple(gpus)))


def get_visible_messages(caplog):
    """pytest also captures the `distributed` logger, whose own handler is silenced."""
    return [record.getMessage() for record in caplog.records if not record.name.startswith("distributed")]


def fail_on_gpus(monkeypatch, failing_gpus):
    """Only these GPUs get a memory pool, which cannot be created since they do not exist."""
    create_plugins, uuids = cuda_cluster._create_plugins, [gpu.uuid for gpu in failing_gpus]
    monkeypatch.setattr(
        cuda_cluster,
        "_create_plugins",
        lambda uuid, torch: create_plugins(uuid, torch)[: 1 + (uuid in uuids)],
    )


@pytest.mark.parametrize(
    ("gpus", "settings", "workload", "expected_indices"),
    [
        (GPUS, {}, Workload(), [0, 1, 2, 3]),
        (GPUS, {}, Workload(10, 60_000_000), [0, 1, 2]),
        (GPUS, {}, Workload(10, 1000), None),
        (GPUS, {"workers": 2}, Workload(10, 1000), [0, 1]),
        (GPUS, {"workers": 9}, Workload(), [0, 1, 2, 3]),
        (GPUS, {"workers": 1}, Workload(), None),
        (GPUS, {"workers": 1, "scheduler": "local"}, Workload(), [0]),
        (GPUS, {"workers": 4}, Workload(job_count=3, is_training=True), [0, 1, 2]),
        (GPUS, {}, Workload(job_count=1, is_training=True), None),
        ([GPUS[0], replace(GPUS[1], compute_capability=(6, 1)), GPUS[2]], {}, Workload(), [0, 2]),
        (EXCLUSIVE_GPUS, {}, Workload(), [1, 2, 3]),
        (EXCLUSIVE_GPUS[:2], {}, Workload(), None),
        (EXCLUSIVE_GPUS[:1], {}, Workload(), None),
    ],
)
def test_gpus_that_get_a_worker(set_gpus, monkeypatch, gpus, settings, workload, expected_indices):
    set_gpus(gpus)
    monkeypatch.setattr(cuda_cluster, "create_cuda_cluster", lambda chosen, _: list(map(gpus.index, chosen)))
    plan = cuda_cluster.plan_cuda_workers(Settings(**settings), workload)
    assert (plan.create_cluster and plan.create_cluster()) == expected_indices
    assert plan.worker_count == len(expected_indices or [0])


def test_exclusive_gpu_is_not_shared_with_a_worker(set_gpus, monkeypatch):
    set_gpus(EXCLUSIVE_GPUS[:1])
    with pytest.raises(DeviceError, match=r"EXCLUSIVE_PROCESS.*workers=1"):
        cuda_cluster.plan_cuda_workers(Settings(scheduler="local"), Workload())
    monkeypatch.setattr(selection, "select_backend", lambda device, *_: device)
    monkeypatch.setattr(selection, "find_gpu_unavailable_reason", lambda: None)
    remote_settings = Settings(device="cuda", scheduler="tcp://unused")
    assert select_client_backend(remote_settings) == "cpu"
    set_gpus(GPUS)
    assert select_client_backend(remote_settings) == "cuda"
    monkeypatch.setattr(selection, "find_gpu_unavailable_reason", lambda: "this machine has no GPU")
    assert select_client_backend(remote_settings) == "cpu"


def test_missing_dask_cuda_is_an_error_only_if_workers_were_requested(set_gpus, monkeypatch, caplog):
    set_gpus(GPUS)
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    assert cuda_cluster.plan_cuda_workers(Settings(), Workload()).create_cluster is None
    assert "Using 1 of 4 GPUs" in caplog.text
    with pytest.raises(SettingsError, match="need Dask-CUDA"):
        cuda_cluster.plan_cuda_workers(Settings(workers=2), Workload())


def test_plugins_keep_the_allowed_cores_and_load_torch_only_for_training(monkeypatch):
    import pynvml

    def raise_not_supported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {1, 2, 3})
    monkeypatch.setattr("dask_cuda.utils.get_gpu_handle", lambda uuid: None)
    for query_mask, expected_cores in [
        (lambda *_: [0b0111], {1, 2}),
        (lambda *_: [0b0001], {1, 2, 3}),
        (raise_not_supported, {1, 2, 3}),
    ]:
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCpuAffinity", query_mask)
        affinity, memory_pool = cuda_cluster._create_plugins(GPUS[0].uuid, uses_torch=False)
        assert affinity.cores == expected_cores and memory_pool.external_lib_list == ["cupy"]
    assert cuda_cluster._create_plugins(GPUS[0].uuid, uses_torch=True)[1].external_lib_list == [
        "cupy",
        "torch",
    ]


def test_cohort_runs_on_two_dask_cuda_workers(study, model, set_gpus, tmp_path, monkeypatch):
    from dask_cuda import LocalCUDACluster
    from distributed import LocalCluster

    set_gpus(GPUS)
    fail_on_gpus(monkeypatch, [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-5555,7,0,1,")  # Valid for the driver, but not Dask-CUDA.
    monkeypatch.delenv("RAPIDS_NO_INITIALIZE", raising=False)
    parameters = {
        *inspect.signature(LocalCUDACluster).parameters,
        *inspect.signature(LocalCluster).parameters,
    }
    assert {"CUDA_VISIBLE_DEVICES", "device_memory_limit", *CLUSTER_OPTIONS} <= parameters
    with open_executor(Settings(workers=2), ClusterBackend(), Workload()) as executor:
        client = executor.client
        assert executor.description == "2 Dask-CUDA workers"
        assert set(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == {GPUS[0].uuid, GPUS[1].uuid}
        assert not any(client.run(lambda: {"torch", "cudf"} & set(sys.modules)).values())
        processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
        connections = [connection for process in processes for connection in process.net_connections()]
        hosts = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
        assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)

        run_annotate(study.files, model, tmp_path / "actual", f"scheduler={client.scheduler.address}")
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
        assert not [name for names in plugins.values() for name in names if name.startswith("dgcytof")]
    assert "RAPIDS_NO_INITIALIZE" not in os.environ
    run_annotate(study.files, model, tmp_path / "expected", "workers=1")
    assert_same_results(tmp_path / "actual", tmp_path / "expected")


def test_worker_that_fails_to_start_is_named_and_fails_doctor(set_gpus, monkeypatch, caplog, capfd):
    set_gpus(GPUS[:2])
    fail_on_gpus(monkeypatch, GPUS[1:2])
    with pytest.raises(DeviceError, match="only 1 Dask-CUDA workers"):
        doctor._check_workers(Settings(), ClusterBackend())
    [message] = get_visible_messages(caplog)
    assert message.startswith(f"Using 1 of 2 GPUs. No worker could start on H100 {GPUS[1].uuid} (")
    assert "Traceback" not in capfd.readouterr().err


def test_no_worker_starting_is_an_error(set_gpus, caplog, capfd):
    set_gpus(GPUS[:1])
    with (
        pytest.raises(DeviceError, match=f"No Dask-CUDA worker could start: H100 {GPUS[0].uuid} .*workers=1"),
        open_executor(Settings(scheduler="local"), ClusterBackend(), Workload()),
    ):
        pass
    assert not get_visible_messages(caplog) and "Traceback" not in capfd.readouterr().err
