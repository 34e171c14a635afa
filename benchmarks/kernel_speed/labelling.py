"""The cost of the CPU's labelling kernel and of its network, beside the same arithmetic in NumPy."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np
from numba import njit

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.common.timing import measure_min_seconds
from dgcytof.backends import Backend, select_backend
from dgcytof.conf.settings import Settings
from dgcytof.core.model import Network
from dgcytof.core.samples import Block
from dgcytof.kernels.layers import ROW_STRIDE, Layers, count_buffer_rows, pack_layers, run_layers
from dgcytof.kernels.segments import Segment
from dgcytof.kernels.vector import TILE, allocate_aligned
from dgcytof.simulate import simulate_cells, simulate_reference
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.workflows.fit import fit_model

MARKER_COUNT = 32
_BLAS_CHUNK_SIZE = 1024
_MATRIX_SIZE = 1024


def measure_labelling(_: Backend, options: Namespace) -> Iterator[Row]:
    """On one core. For a GPU, see the study `on_device` of benchmarks.throughput."""
    backend, cell_count = select_backend("cpu"), options.cells or 2**17
    if options.model:
        model = dgcytof.load_model(options.model)
    else:
        model = fit_model(simulate_reference(30_000, MARKER_COUNT), Settings(), backend)
    # As in many FCS files: six more channels, and big-endian.
    counts = np.pad(simulate_cells(cell_count, MARKER_COUNT, seed=1, planted=0.02)[0], ((0, 0), (4, 2)))
    block, classifier = Block(counts.astype(">f4"), 4 + np.arange(MARKER_COUNT)), Classifier(backend, model)
    batch, network = classifier.load_batch([Segment(block, gain=1 / model.cofactor)]), model.network

    rng = np.random.default_rng(0)
    layers, used_inputs = pack_layers(network.weights, network.biases)
    buffers = allocate_aligned(2, count_buffer_rows(layers, len(used_inputs)), ROW_STRIDE)
    tile_inputs = rng.standard_normal((len(used_inputs), ROW_STRIDE), np.float32)
    inputs = rng.standard_normal((_BLAS_CHUNK_SIZE, len(network.weights[0])), np.float32)
    matrix, weight_count = (
        np.ones((_MATRIX_SIZE,) * 2, np.float32),
        sum(map(np.count_nonzero, network.weights)),
    )
    network_steps = {
        f"the network alone, {weight_count:,} weights": partial(
            _run_tiles, layers, tile_inputs, buffers, cell_count // TILE
        ),
        "the network in NumPy and OpenBLAS": partial(
            _run_blas, network, inputs, cell_count // _BLAS_CHUNK_SIZE
        ),
    }
    steps = {
        "`label_batch`: from stored events to labels": partial(classifier.label_batch, batch),
        "`transform` alone: read, swap bytes, arcsinh and store": batch.transform,
    }
    seconds = measure_min_seconds({**steps, **network_steps, "matrix": lambda: matrix @ matrix}, 10)
    for name in (*steps, *network_steps):
        rate = 2 * weight_count * cell_count / seconds[name] / 1e9 if name in network_steps else None
        yield {"Step": name, "Nanoseconds a cell": seconds[name] / cell_count * 1e9, "GFLOP/s": rate}
    yield {
        "Step": "OpenBLAS on large square matrices",
        "GFLOP/s": 2 * _MATRIX_SIZE**3 / seconds["matrix"] / 1e9,
    }


def _run_blas(network: Network, inputs: np.ndarray, chunk_count: int) -> None:
    for _ in range(chunk_count):
        activations = inputs
        for weight, bias in zip(network.weights, network.biases, strict=True):
            activations = activations @ weight
            activations += bias
            if weight is not network.weights[-1]:
                np.maximum(activations, 0, out=activations)


@njit(_nrt=False)
def _run_tiles(layers: Layers, inputs: np.ndarray, buffers: np.ndarray, tile_count: int) -> None:
    for _ in range(tile_count):
        for unit in range(len(inputs)):  # The layers overwrite their inputs.
            for cell in range(TILE):
                buffers[0, unit, cell] = inputs[unit, cell]
        run_layers(layers, buffers[0], buffers[1])
