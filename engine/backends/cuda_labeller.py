"""Batches and models laid out for the CUDA kernels, which take all of a batch's segments in one launch."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dgcytof.backends.cuda_stream import count_blocks, launch_kernel
from dgcytof.core.cells import LABEL_BYTES, Array, unpack_labels
from dgcytof.core.model import Network, Novelty
from dgcytof.core.samples import Block
from dgcytof.kernels import gpu, gpu_runtime
from dgcytof.kernels.cell import Rules, select_inputs
from dgcytof.kernels.segments import FIRST_CURVE, Segment, build_segment_table
from dgcytof.kernels.whitening import triangularise


class CudaBatch:
    """See `EventBatch`. The segments' data are joined into one array of words."""

    def __init__(self, segments: Sequence[Segment], class_count: int) -> None:
        segments = [segment._replace(block=_upload_contiguous(segment.block)) for segment in segments]
        matrices = [segment.block.data for segment in segments]
        parts = [matrix.ravel("C" if matrix.flags.c_contiguous else "F") for matrix in matrices]
        self.words = (cupy.concatenate(parts) if len(parts) > 1 else parts[0]).view(np.uint32)
        self.cell_count = sum(map(len, matrices))
        table = build_segment_table(segments, np.cumsum([0, *map(len, parts)]).tolist(), class_count)
        self.table = _upload_fields(table)
        table.fields[:, FIRST_CURVE] = -1
        self._uncorrected_fields = table.fields

    def transform(self, cells: Array | None = None, corrected: bool = True) -> Array:
        cells = cupy.arange(self.cell_count) if cells is None else cupy.asarray(cells, np.int64)
        table = self.table if corrected else self.table._replace(fields=cupy.array(self._uncorrected_fields))
        values = cupy.empty((len(cells), table.offsets.shape[1]), np.float32)
        launch_kernel(gpu.transform_events, len(cells), self.words, table, cells, values)
        return values


class CudaLabeller:
    """See `Labeller`."""

    def __init__(self, network: Network, novelty: Novelty, rules: Rules) -> None:
        self._class_count, marker_count = novelty.centre.shape
        weights, layer_sizes = [], []
        for weight, bias in zip(network.weights, network.biases, strict=True):
            layer = np.pad(np.vstack([bias, weight]), ((0, 0), (0, -len(bias) % gpu.UNIT_GROUP)))
            weights.append(layer.reshape(len(layer), -1, gpu.UNIT_GROUP).swapaxes(0, 1).ravel())
            layer_sizes.append((len(weight), layer.shape[1]))
        triangle = triangularise(novelty.centre, novelty.whiten, 4)
        bands = [
            triangle[:, np.r_[0, band + 1 : marker_count + 1], band : band + 4].swapaxes(0, 1).ravel()
            for band in range(0, marker_count, 4)
        ]
        edges = np.stack([novelty.edge_gain, novelty.edge_offset], axis=2).transpose(3, 0, 1, 2).ravel()
        model = gpu.DeviceModel(
            select_inputs(network, slice(None)),
            np.array(layer_sizes, np.int32),
            np.concatenate(weights, dtype=np.float32),
            np.concatenate(bands),
            edges.astype(np.float32),
            rules,
        )
        self._model = _upload_fields(model)
        self._scratch_rows = max(marker_count, int(model.layer_sizes.max()))
        cupy.cuda.get_current_stream().synchronize()  # Other threads' streams will read the model.

    def label(self, batch: CudaBatch, with_scores: bool = False) -> tuple[Array, Array]:
        cell_count = batch.cell_count
        buffer = cupy.empty(cell_count * LABEL_BYTES, np.uint8)
        scores = cupy.empty((cell_count, self._class_count + 1) if with_scores else (1, 1), np.float32)
        shape = count_blocks(cell_count), 3, self._scratch_rows, gpu_runtime.THREADS_PER_BLOCK
        arguments = batch.words, batch.table, self._model, cupy.empty(shape, np.float32)
        launch_kernel(gpu.label_events, cell_count, *arguments, unpack_labels(buffer), scores)
        return buffer, scores


def _upload_contiguous(block: Block) -> Block:
    data = block.data if block.data.dtype.isnative else block.data.astype(np.float32)
    data = cupy.asarray(data)
    return Block(data if data.flags.f_contiguous else cupy.ascontiguousarray(data), block.columns)


def _upload_fields(fields: Any) -> Any:
    """Return a named tuple with its arrays on the device, wrapped once for all launches."""
    if isinstance(fields, tuple):
        return type(fields)(*map(_upload_fields, fields))
    if isinstance(fields, np.ndarray):
        return gpu_runtime.wrap_arrays(cupy.array(fields, order="C"))
    return fields
