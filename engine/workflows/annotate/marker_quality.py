"""The table of each sample's markers: their state, shift and histogram."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from dgcytof.core.cells import NONE
from dgcytof.core.model import Model
from dgcytof.io.cells_file import encode_names, to_arrow, to_arrow_strings, write_parquet
from dgcytof.stages.alignment.aligner import MIN_REPORTED_SHIFT, Alignment
from dgcytof.stages.alignment.marker_profiles import BIN_COUNT, decode_marker_profile

_STATES = ("corrected", "shifted", "swapped", "dead")


def write_marker_quality(
    path: Path, model: Model, sample_names: Sequence[str], alignments: Sequence[Alignment]
) -> None:
    """Write a row for each marker of each sample, in order. A sample with no cells has empty histograms."""
    shape = len(alignments), len(model.markers)
    states, partners = np.full((2, *shape), NONE, np.int16)
    shifts, histograms = np.full(shape, np.nan, np.float32), np.zeros((*shape, BIN_COUNT), np.uint16)
    for row, alignment in enumerate(alignments):
        if alignment.marker_profile is not None:
            shifts[row], histograms[row] = decode_marker_profile(alignment.marker_profile, shape[1])
        if alignment.shifts is not None and not alignment.is_withheld:
            states[row, np.abs(alignment.shifts) > MIN_REPORTED_SHIFT] = _STATES.index("corrected")
        if alignment.residual_shifts is not None:
            states[row, np.flatnonzero(alignment.residual_shifts)] = _STATES.index("shifted")
        for pair in map(list, alignment.faults.swapped):
            states[row, pair], partners[row, pair] = _STATES.index("swapped"), pair[::-1]
        for marker in alignment.faults.dead:
            states[row, marker] = _STATES.index("dead")
        shifts[row, states[row] >= _STATES.index("swapped")] = np.nan
    markers = to_arrow_strings([channel.marker for channel in model.markers])
    sample_indices, marker_indices = np.indices(shape, np.int32).reshape(2, -1)
    columns = {
        "sample": encode_names(sample_indices, to_arrow_strings(sample_names)),
        "marker": encode_names(marker_indices, markers),
        "state": encode_names(states.ravel(), to_arrow_strings(_STATES)),
        "swapped_with": encode_names(partners.ravel(), markers),
        "shift": to_arrow(shifts.ravel(), np.isfinite(shifts.ravel())),
        # Little-endian uint16 counts, as bytes: Parquet encodes a list column value by value.
        "histogram": pa.Array.from_buffers(
            pa.binary(2 * BIN_COUNT), shifts.size, [None, pa.py_buffer(histograms.astype("<u2"))]
        ),
    }
    write_parquet(path, [columns])
