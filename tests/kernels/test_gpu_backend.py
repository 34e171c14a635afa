"""What only the CUDA back end does: its check against the CPU, shrinking, and doing without RAPIDS."""

import io
import logging
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dgcytof.backends import checks, selection
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import DeviceError
from dgcytof.workflows import doctor

if selection.find_gpu_unavailable_reason():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from dgcytof.backends import cuda, cuda_stream
from dgcytof.backends.cuda_labeller import CudaBatch

pytestmark = pytest.mark.gpu


@pytest.fixture
def fresh_gpu(monkeypatch, tmp_path):
    """A back end that remembers nothing of other tests, nor they of it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caches = (cuda._import_library, cuda._import_and_check, cuda._log_once)
    for cache in caches:
        cache.cache_clear()
    yield cuda.CudaBackend()
    for cache in caches:
        cache.cache_clear()


def test_running_out_of_memory_shrinks_the_batches(fresh_gpu):
    def get_batch_size_if_small():
        if (size := fresh_gpu.get_batch_size(3)) > 3 * cuda.MIN_BATCH_SIZE:
            raise MemoryError
        return size

    assert fresh_gpu.get_batch_size(3) > 3 * cuda.MIN_BATCH_SIZE
    assert (
        fresh_gpu.run_task(get_batch_size_if_small) == fresh_gpu.get_batch_size(3) == 2 * cuda.MIN_BATCH_SIZE
    )


@pytest.mark.parametrize(
    ("error", "raised", "text"),
    [(MemoryError(), DeviceError, "too little free memory"), (RuntimeError("lost"), RuntimeError, "lost")],
)
def test_errors_that_shrinking_cannot_mend_are_raised(fresh_gpu, error, raised, text):
    with pytest.raises(raised, match=text):
        fresh_gpu.run_task(mock.Mock(side_effect=error))


def test_batches_are_sized_from_free_memory(fresh_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_get_free_bytes", lambda: 2**34)
    sizes = [fresh_gpu.get_batch_size(marker_count) for marker_count in (1, 112, 10_000)]
    assert sizes == [fresh_gpu.task_events, 2**19, cuda.MIN_BATCH_SIZE]


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", ">u2", "u1"])
def test_bytes_reach_the_device_through_several_staging_buffers(fresh_gpu, dtype):
    stored = np.random.default_rng(0).uniform(0, 250, (cuda_stream.STAGING_BYTES // 3 + 1, 7)).astype(dtype)
    file = io.BytesIO(stored.tobytes())

    def read_into(offset, buffer):
        file.seek(offset)
        file.readinto(buffer)

    uploaded = fresh_gpu.run_task(lambda: fresh_gpu.read_array(read_into, stored.shape, stored.dtype))
    np.testing.assert_array_equal(fresh_gpu.download(uploaded.ravel()), stored.ravel())


def test_training_on_the_gpu_needs_a_cuda_build_of_torch(fresh_gpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(DeviceError, match="Install a CUDA build of Torch"):
        _ = fresh_gpu.torch_device


def test_a_run_stops_if_the_gpu_disagrees(fresh_gpu, monkeypatch):
    transform = CudaBatch.transform
    monkeypatch.setattr(CudaBatch, "transform", lambda batch: transform(batch) * np.float32(1.001))
    monkeypatch.setattr(selection, "_create_gpu_backend", selection._create_gpu_backend.__wrapped__)
    with pytest.raises(DeviceError, match=r"kernels: the arcsinh values differ.*dgcytof doctor.*device=cpu"):
        selection.select_backend("cuda")


def test_without_rapids_the_cpu_steps_in_and_it_is_said_once(fresh_gpu, monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(sys.modules, "cudf", None)
    monkeypatch.setitem(sys.modules, "cuml", None)
    pq.write_table(pa.table({"a": [1.0, 2.0], "b": [3, None]}), tmp_path / "cells.parquet")
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            values = fresh_gpu.read_parquet(tmp_path / "cells.parquet", [0], ["b", "a"])
            checks.check_cuml(fresh_gpu)
    np.testing.assert_array_equal(values.get(), [[3, 1], [np.nan, 2]])
    assert [message.split()[0] for message in caplog.messages] == ["cuDF", "cuML"]


def test_doctor_reports_each_part(fresh_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudf", None)
    monkeypatch.setitem(checks.CHECKS, "kernels", lambda backend: 1 / 0)
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)
    diagnosis = doctor.doctor(Settings())
    outcomes = {finding.part: finding.outcome for finding in diagnosis.findings}
    assert [outcomes[part] for part in ("kernels", "network", "cuDF")] == ["FAILED", "ok", "skipped"]
    assert outcomes["preprocess"] == "ok"
    assert not diagnosis.ok and "Failed: kernels." in str(diagnosis)
    assert fresh_gpu.description in str(diagnosis)
