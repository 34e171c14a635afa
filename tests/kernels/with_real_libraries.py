"""Run by test_without_a_gpu.py: the real compiler, cuDF and cuML, short of touching a GPU."""

import inspect
import re
import subprocess
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from random_models import random_counts, random_model
from sklearn import cluster, neighbors
from stand_in_gpu import unwrap

from dgcytof.backends import checks, cuda_stream, rapids, select_backend
from dgcytof.backends.cuda import CudaBackend
from dgcytof.core.errors import DeviceError
from dgcytof.kernels import gpu, gpu_runtime, preprocessing_gpu
from dgcytof.kernels.preprocessing import BeadChannels
from dgcytof.stages.classification.classifier import Classifier, make_segment
from dgcytof.stages.preprocess import event_operations as operations
from dgcytof.stages.preprocess.barcodes import fit_barcode_model
from dgcytof.stages.preprocess.drift import NO_NORMALISATION
from dgcytof.stages.preprocess.spillover import compress_matrix

backend, cpu = CudaBackend(checked=False), select_backend("cpu")


KERNELS = {
    name: kernel
    for name, kernel in (vars(gpu) | vars(preprocessing_gpu)).items()
    if hasattr(kernel, "py_func")
}


def launch_preprocessing_kernels(events):
    columns, codes = np.arange(3, dtype=np.int32), np.eye(3, dtype=bool)
    channels, gate, model, matrix = (
        operations.upload_fields(backend, fields)
        for fields in (
            BeadChannels(columns, columns, 0),
            NO_NORMALISATION.gate,
            fit_barcode_model(np.float32(codes) * 5, codes, np.full(3, np.nan)),
            compress_matrix(np.eye(3), columns),
        )
    )
    factors, is_mass = backend.upload(np.ones(len(events), np.float32)), np.ones(9, bool)
    operations.compute_bead_shares(backend, events, channels)
    outcomes = operations.screen_events(backend, events, factors, is_mass, gate)
    signals = operations.compute_signals(backend, events, factors, channels.columns)
    operations.call_barcodes(backend, signals, model, outcomes)
    operations.scatter_events(
        backend, events, factors, is_mass, backend.upload(np.arange(20, dtype=np.int32)), 20
    )
    operations.compensate_events(backend, events, matrix)


@pytest.fixture(scope="module")
def launches():
    """Each kernel's arguments, as the back end really gives them."""
    seen = {}
    with mock.patch.object(gpu_runtime, "launch", lambda kernel, _, __, *given: seen.update({kernel: given})):
        values = random_counts(20, 9)
        Classifier(backend, random_model(9)).label_values(values)
        backend.load_batch([make_segment(values)]).transform()
        backend.read_array(lambda *_: None, (3, 2), np.dtype(">f4"))
        backend.sum_ranks(values, np.zeros(20, np.int16), 2)
        backend.correlate(values, values[:2], values[0, :2])
        backend.find_nearest(values[:2], values)
        launch_preprocessing_kernels(backend.upload(values))
    return seen


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_compile_for_an_h100_without_local_memory_or_float64(launches, name, tmp_path):
    pytest.importorskip("numba_cuda")
    from cuda.pathfinder import find_nvidia_binary_utility

    kernel = KERNELS[name]
    types = tuple(kernel.typeof_pyval(unwrap(argument)) for argument in launches[kernel])
    with mock.patch(
        "numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0))
    ):
        ptx, _ = gpu.cuda.compile_ptx(kernel.py_func, types, cc=(9, 0))
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [find_nvidia_binary_utility("ptxas"), "-v", "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)) == {"0"}
    blocks = cuda_stream._BLOCKS_PER_MULTIPROCESSOR if name == "label_events" else 8
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    assert registers * gpu_runtime.THREADS_PER_BLOCK * blocks <= 2**16  # Those of one multiprocessor.
    assert ".f64" not in ptx


def accepts(function, *names):
    """cuDF and cuML take **kwargs, so a call alone would let a misspelt keyword through."""
    assert set(names) <= set(inspect.signature(function).parameters)


@pytest.fixture
def cuml(monkeypatch):
    """The real estimators, with scikit-learn doing the fitting by cuML's meaning of each parameter."""
    cuml = pytest.importorskip("cuml")
    accepts(cuml.neighbors.NearestNeighbors.kneighbors, "return_distance")

    def fit(self, points):
        self.fitted = neighbors.NearestNeighbors(n_neighbors=self.n_neighbors).fit(points.get())

    def kneighbors(self, queries, return_distance):
        return backend.upload(self.fitted.kneighbors(queries.get(), return_distance=return_distance)[:, ::-1])

    def fit_transform(self, points):
        assert 0 <= self.random_state < 2**32 and self.n_neighbors <= len(points)
        options = self.n_components, self.n_neighbors, self.min_dist, self.random_state, self.n_epochs
        return backend.upload(cpu.embed_umap(points.get(), *options))

    def fit_predict(self, points):
        assert 1 <= self.min_samples <= 1023 and len(np.unique(points.get(), axis=0)) == len(points)
        options = {"cluster_selection_method": self.cluster_selection_method, "copy": True}
        finder = cluster.HDBSCAN(self.min_cluster_size, self.min_samples + 1, **options)
        return backend.upload(finder.fit_predict(points.get()))

    monkeypatch.setattr(cuml.neighbors.NearestNeighbors, "fit", fit)
    monkeypatch.setattr(cuml.neighbors.NearestNeighbors, "kneighbors", kneighbors)
    monkeypatch.setattr(cuml.manifold.UMAP, "fit_transform", fit_transform)
    monkeypatch.setattr(cuml.cluster.HDBSCAN, "fit_predict", fit_predict)
    return cuml


def test_cuml_is_called_as_it_expects(cuml, monkeypatch):
    monkeypatch.setattr(rapids, "_FLOATS_PER_BATCH", 2000)
    assert backend.load_library("cuml") is cuml
    checks.require_agreement(backend, "cuML")
    points = backend.upload(np.random.default_rng(0).normal(size=(80, 3)).astype(np.float32))
    layout = backend.embed_umap(points, 2, 200, 0.1, seed=2**40, epochs=5)
    results = (
        layout,
        backend.cluster_hdbscan(layout, 5, 1, "leaf"),
        *backend.find_neighbours(points, points, 3),
    )
    assert all(isinstance(result, type(points)) for result in results)


def test_identical_points_never_reach_cumls_hdbscan(cuml):
    points = np.float32([[0, 0]] * 30 + [[9, 9]] * 30)
    np.testing.assert_array_equal(
        backend.cluster_hdbscan(points, 10, 10), cpu.cluster_hdbscan(points, 10, 10)
    )


def test_a_cuml_that_counts_neighbours_otherwise_is_stopped_before_use(cuml, monkeypatch):
    as_documented = cuml.cluster.HDBSCAN.fit_predict

    def one_more(self, points):
        self.min_samples += 1
        return as_documented(self, points)

    monkeypatch.setattr(cuml.cluster.HDBSCAN, "fit_predict", one_more)
    with pytest.raises(DeviceError, match="cuML: the clusters of three differ"):
        CudaBackend().cluster_hdbscan(random_counts(50, 3), 5, 5)


def test_cudf_is_called_as_it_expects(monkeypatch):
    cudf = pytest.importorskip("cudf")
    real = cudf.read_parquet
    # The readers make these two calls on a cuDF table that a user passes.
    accepts(cudf.DataFrame.to_cupy, "dtype", "na_value")
    accepts(cudf.Series.to_arrow)

    def read_parquet(path, **options):
        accepts(real, *options)
        return pq.ParquetFile(path).read_row_groups(options["row_groups"][0], options["columns"]).to_pandas()

    def to_cupy(self, **options):
        accepts(cudf.Series.to_cupy, *options)
        return backend.upload(self.to_numpy(**options))

    monkeypatch.setattr(cudf, "read_parquet", mock.Mock(side_effect=read_parquet))
    monkeypatch.setattr(pd.Series, "to_cupy", to_cupy, raising=False)
    checks.require_agreement(backend, "cuDF")
    assert cudf.read_parquet.called
