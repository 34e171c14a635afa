"""Reading a cohort that has no model yet: its cofactor, and cleaned cells from all through each file."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import ior
from typing import Any, NamedTuple

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.settings import Settings
from dgcytof.core.samples import Block, Channel, Sample
from dgcytof.execution.map_reduce import attribute_read_errors, map_reduce
from dgcytof.execution.partitions import split_sample_rows
from dgcytof.execution.run_context import RunContext
from dgcytof.io.metadata import scale
from dgcytof.kernels.segments import Segment
from dgcytof.stages.alignment.correction import Correction
from dgcytof.stages.clean import Cleaning
from dgcytof.stages.sampling import spread_rows, spread_runs

logger = logging.getLogger(__name__)

_PROBED_SAMPLES = 8
_MAX_SELECTION_EVENTS = 2**17


class RowSelection(NamedTuple):
    """`event_count` evenly spread events among rows `start` to `stop` of a sample."""

    sample_index: int
    start: int
    stop: int
    event_count: int


@dataclass(frozen=True)
class SampleReader:
    sample: Sample
    cofactor: float
    cleaning: Cleaning | None = None
    correction: Correction | None = None

    @property
    def markers(self) -> tuple[Channel, ...]:
        return tuple(self.sample.source.channels[column] for column in self.sample.columns)

    def read_cells(self, selection: RowSelection) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the selected events that are cells, and their corrected arcsinh values."""
        sample, backend, (_, start, stop, count) = self.sample, CpuBackend(), selection
        columns = list(dict.fromkeys([*sample.columns, *(self.cleaning.columns if self.cleaning else ())]))
        rows = start + spread_runs(stop - start, count)
        with attribute_read_errors(sample):
            if len(rows) == stop - start:
                block = sample.source.read(start, stop, columns, backend)
            else:
                block = Block(sample.source.take(rows, columns), np.arange(len(columns)))
        segment = Segment(
            Block(block.data, block.columns[: len(sample.columns)]),
            1 / self.cofactor if sample.scale == "counts" else 0,
            self.correction.table if self.correction else None,
        )
        values = backend.load_batch([segment]).transform()
        with np.errstate(all="ignore"):  # The comparison is false for NaN too.
            is_cell = np.einsum("ij,ij->i", values, values) < 1e12
        for rule in self.cleaning.rules if self.cleaning else ():
            masks = [
                threshold.select(block.data[:, block.columns[columns.index(threshold.channel)]])
                for threshold in rule.thresholds
            ]
            is_cell &= ~np.all(masks, axis=0)
        return (rows, values) if is_cell.all() else (rows[is_cell], values[is_cell])


def choose_cofactor(samples: Sequence[Sample], settings: Settings) -> float:
    """Return `cofactor=`, or 5 for mass cytometry, or one that is fitted to linear fluorescence."""
    linear = [sample for sample in samples if sample.scale == "counts" and sample.source.events]
    if settings.cofactor or not linear or any(channel.mass for channel in linear[0].source.channels):
        return settings.cofactor or scale.MASS_COFACTOR
    probes = []
    for index in spread_rows(len(linear), _PROBED_SAMPLES):
        with attribute_read_errors(sample := linear[index]):
            probes.append(
                sample.source.take(spread_rows(sample.source.events, scale.PROBE_CELLS), sample.columns)
            )
    probe = np.concatenate(probes)
    if not (scale.has_fluorescence_names(linear[0].source.channels) or scale.has_fluorescence_values(probe)):
        return scale.MASS_COFACTOR
    cofactor = scale.fit_cofactor(probe)
    logger.info("Fluorescence: cofactor %g fits the unstained cells (cofactor= sets another).", cofactor)
    return cofactor


def select_rows(readers: Sequence[SampleReader], event_count: int) -> list[RowSelection]:
    """Return about `event_count` events, at one rate from every sample, in pieces of bounded size."""
    rate = min(1, event_count / sum(reader.sample.source.events for reader in readers))
    selections = []
    for index, reader in enumerate(readers):
        for _, start, stop in split_sample_rows(index, reader.sample):
            is_block = reader.sample.source.block_edges is not None
            step = stop - start if is_block else math.ceil(_MAX_SELECTION_EVENTS / rate)
            for first in range(start, stop, step):
                last = min(first + step, stop)
                selections.append(RowSelection(index, first, last, math.ceil(rate * (last - first))))
    return selections


def read_uniform_cells(context: RunContext, readers: Sequence[SampleReader], event_count: int) -> np.ndarray:
    selections = select_rows(readers, event_count)
    parts = map_selections(context, "survey", selections, SampleReader.read_cells, readers)
    return np.concatenate([values for _, values in parts])


def map_selections(
    context: RunContext,
    stage: str,
    selections: Sequence[RowSelection],
    function: Callable[..., Any],
    readers: Sequence[SampleReader],
    *arguments: Any,
) -> list[Any]:
    """Return `function(reader, selection, *arguments)` for each of `selections`, in their order."""
    shared = function, readers, arguments
    results: dict[RowSelection, Any] = map_reduce(context, stage, selections, _run_task, shared, ior, {})
    return [results[selection] for selection in selections]


def _run_task(
    function: Callable[..., Any],
    readers: Sequence[SampleReader],
    arguments: Sequence[Any],
    selections: Sequence[RowSelection],
) -> dict[RowSelection, Any]:
    return {item: function(readers[item.sample_index], item, *arguments) for item in selections}
