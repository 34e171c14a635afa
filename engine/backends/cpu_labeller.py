"""Batches and models laid out for the CPU's kernels, which take one segment per call."""

from collections.abc import Sequence

import numpy as np

from dgcytof.core.cells import LABEL_BYTES, unpack_labels
from dgcytof.core.model import Network, Novelty
from dgcytof.core.samples import Block
from dgcytof.kernels.cell import Rules, select_inputs
from dgcytof.kernels.events import allocate_tile, transform_events, view_words
from dgcytof.kernels.label import allocate_scratch, label_events
from dgcytof.kernels.layers import count_buffer_rows, pack_layers
from dgcytof.kernels.novelty import pack_shapes
from dgcytof.kernels.segments import Segment, build_segment_table


class CpuBatch:
    """See `EventBatch`. The segments' data stay where they are."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = [segment._replace(block=_require_word_strides(segment.block)) for segment in segments]
        self.starts = np.cumsum([0, *(len(segment.block.data) for segment in segments)])

    def transform(self, cells: np.ndarray | None = None, corrected: bool = True) -> np.ndarray:
        starts = self.starts if cells is None else np.searchsorted(cells, self.starts)
        marker_count = len(self.segments[0].block.columns)
        values, tile = np.empty((starts[-1], marker_count), np.float32), allocate_tile(marker_count)
        for index in np.flatnonzero(np.diff(starts)):
            segment, rows = self.segments[index], slice(starts[index], starts[index + 1])
            data = segment.block.data
            if cells is not None:
                data = data[cells[rows] - self.starts[index]]
            plain = Segment(
                Block(data, segment.block.columns), segment.gain, segment.curves if corrected else None
            )
            transform_events(view_words(data), build_segment_table([plain], [0]), tile, values[rows])
        return values


class CpuLabeller:
    """See `Labeller`."""

    def __init__(self, network: Network, novelty: Novelty, rules: Rules) -> None:
        layers, used_inputs = pack_layers(network.weights, network.biases)
        shapes = pack_shapes(novelty.centre, novelty.whiten, novelty.edge_gain, novelty.edge_offset)
        self._model = select_inputs(network, used_inputs), layers, shapes, rules
        self._class_count, self._marker_count = novelty.centre.shape
        self._unit_count = count_buffer_rows(layers, len(used_inputs))

    def label(self, batch: CpuBatch, with_scores: bool = False) -> tuple[np.ndarray, np.ndarray]:
        cell_count = batch.starts[-1]
        buffer = np.empty(cell_count * LABEL_BYTES, np.uint8)
        scores = np.empty((cell_count * with_scores, self._class_count + 1), np.float32)
        labels, scratch = unpack_labels(buffer), allocate_scratch(self._marker_count, self._unit_count)
        for index in np.flatnonzero(np.diff(batch.starts)):
            segment, rows = batch.segments[index], slice(batch.starts[index], batch.starts[index + 1])
            words, table = (
                view_words(segment.block.data),
                build_segment_table([segment], [0], self._class_count),
            )
            excludes_cells = bool(segment.cleaning_rules) or segment.is_withheld is not None
            label_events(words, table, *self._model, scratch, excludes_cells, labels.take(rows), scores[rows])
        return buffer, scores


def _require_word_strides(block: Block) -> Block:
    if block.data.flags.aligned and min(block.data.strides) >= 0:
        return block
    return Block(block.data.copy(), block.columns)
