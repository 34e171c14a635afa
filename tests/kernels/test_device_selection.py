"""Choosing a device, the comparisons that guard a GPU run, and `dgcytof doctor`."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dgcytof.backends import checks, cuda_driver, select_backend, selection
from dgcytof.backends.check_cache import require_agreement_once
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import DeviceError, SettingsError
from dgcytof.stages.preprocess.device_check import check_preprocessing
from dgcytof.workflows import doctor


def test_an_unknown_device_is_refused():
    with pytest.raises(SettingsError, match="auto, cpu or cuda"):
        select_backend("gpu")


def test_finding_no_gpu_loads_no_heavy_library(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = (
        "import sys; from dgcytof.backends import select_backend; print(select_backend().name, *sys.modules)"
    )
    name, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert name == "cpu" and not {"cupy", "torch", "numba", "scipy"} & set(modules)


def test_auto_takes_the_cpu_for_a_small_cohort_without_asking_the_driver(monkeypatch):
    monkeypatch.setattr(cuda_driver, "is_installed", lambda: True)
    monkeypatch.setattr(selection, "find_gpu_unavailable_reason", lambda: None)
    monkeypatch.setattr(selection, "_create_gpu_backend", lambda *_: SimpleNamespace(name="cuda"))
    threshold = 4 * selection.MIN_GPU_EVENTS_PER_CORE
    assert select_backend("auto", threshold, 4).name == select_backend("cuda", 1, 4).name == "cuda"
    monkeypatch.setattr(selection, "find_gpu_unavailable_reason", lambda: 1 / 0)
    assert "too little work to repay a GPU's start" in select_backend("auto", threshold - 1, 4).description


def test_a_passed_check_is_remembered_for_its_card_and_a_failed_one_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    outcomes = [checks.MismatchError("wrong"), None, None, None]
    monkeypatch.setitem(checks.CHECKS, "kernels", check := mock.Mock(side_effect=outcomes))

    def count_checks(uuid, cuda_version):
        driver = cuda_driver.Driver(cuda_version, (cuda_driver.Gpu(uuid, "Card", (9, 0)),))
        monkeypatch.setattr(cuda_driver, "query_driver", lambda: driver)
        require_agreement_once(CpuBackend(), "kernels")
        return check.call_count

    with pytest.raises(DeviceError, match="wrong"):
        count_checks("GPU-0", (13, 0))
    configurations = [("GPU-0", (13, 0)), ("GPU-0", (13, 0)), ("GPU-1", (13, 0)), ("GPU-0", (13, 1))]
    assert [count_checks(*configuration) for configuration in configurations] == [2, 2, 3, 4]


def create_faulty_backend(method, corrupt):
    """The CPU, with one method's result passed through `corrupt`."""
    backend = CpuBackend()
    right = getattr(backend, method)
    setattr(backend, method, lambda *given, **options: corrupt(right(*given, **options)))
    return backend


def in_tf32(labeller):
    bits = labeller._model[1].parameters.view(np.uint32)
    bits[:] = (bits + 0x1000) & 0xFFFFE000
    return labeller


def never_calibrating(labeller):
    labeller._model = *labeller._model[:3], labeller._model[3]._replace(calibrates=False)
    return labeller


@pytest.mark.parametrize(
    ("part", "method", "corrupt", "found"),
    [
        ("kernels", "read_array", np.nan_to_num, "uploaded values"),
        (
            "kernels",
            "load_batch",
            lambda batch: SimpleNamespace(transform=lambda: np.nan_to_num(batch.transform())),
            "arcsinh values",
        ),
        ("kernels", "find_nearest", lambda both: (both[0], both[1] ** 2), "nearest distances"),
        ("kernels", "compute_ranks", lambda both: (both[0] - both[0] % 2, both[1]), "ranks"),
        ("kernels", "sum_ranks", lambda sums: sums[:-1], "cell counts"),
        ("kernels", "correlate", lambda both: (both[0], both[1] + 1e-5), "correlations"),
        ("network", "create_labeller", in_tf32, "logits"),
        ("network", "create_labeller", never_calibrating, "correlation values"),
        ("network", "create_labeller", lambda _: [][0], "IndexError"),
        ("cuDF", "read_parquet", np.nan_to_num, "values"),
        ("cuML", "find_neighbours", lambda both: (both[0], both[1] ** 2), "neighbours' distances"),
        ("cuML", "embed_umap", lambda layout: np.roll(layout, 200, 0) % 0.01, "groups in the UMAP"),
        ("cuML", "cluster_hdbscan", lambda labels: np.full_like(labels, -1), "clusters"),
    ],
)
def test_each_check_stops_a_part_that_is_wrong(part, method, corrupt, found):
    checks.require_agreement(CpuBackend(), part)
    with pytest.raises(DeviceError, match=f"{part}: .*{found}"):
        checks.require_agreement(create_faulty_backend(method, corrupt), part)


@pytest.mark.parametrize(
    ("kernel", "output", "found"),
    [
        ("compute_bead_shares", -1, "bead shares"),
        ("screen_events", -1, "outcomes"),
        ("compute_signals", -1, "barcode signals"),
        ("call_barcodes", -2, "outcomes"),
        ("scatter_events", -1, "compensated counts"),
        ("compensate_events", None, "compensated counts"),
    ],
)
def test_the_check_of_preprocess_stops_each_kernel_that_is_wrong(kernel, output, found):
    class FaultyBackend(CpuBackend):
        def run_preprocessing_kernel(self, name, event_count, *arguments):
            if name != kernel:
                super().run_preprocessing_kernel(name, event_count, *arguments)
            elif output:
                arguments[output].fill(0)

    checks.require_agreement(CpuBackend(), "preprocess", check_preprocessing)
    with pytest.raises(DeviceError, match=f"preprocess: .*{found}"):
        checks.require_agreement(FaultyBackend(), "preprocess", check_preprocessing)


@pytest.mark.parametrize(("device", "ok"), [("auto", True), ("cpu", True), ("cuda", False)])
def test_doctor_without_a_gpu(monkeypatch, device, ok):
    monkeypatch.setattr(cuda_driver, "query_driver", cuda_driver.Driver)
    uncached = selection.find_gpu_unavailable_reason.__wrapped__
    monkeypatch.setattr(selection, "find_gpu_unavailable_reason", uncached)
    diagnosis = doctor.doctor(Settings(device=device))
    assert diagnosis.ok is ok
    assert [finding.part for finding in diagnosis.findings if finding.outcome == "ok"] == ["CPU"]
    assert diagnosis.versions["NumPy"] == np.__version__
    assert ("nvidia-smi" in str(diagnosis)) is (device != "cpu")


def test_doctor_compares_the_labels_of_real_workers(monkeypatch):
    labels, scores = checks.compute_labels(CpuBackend())
    monkeypatch.setattr(
        checks, "compute_labels", lambda _: (labels._replace(novelty=labels.novelty + 0.01), scores)
    )
    with pytest.raises(checks.MismatchError, match="novelty values differ"):
        doctor._check_workers(Settings(workers=1), CpuBackend())
