"""A sample's events joined to their results, a chunk at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.samples import Channel, Sample
from dgcytof.io.metadata.channel_names import get_marker_key
from dgcytof.io.result_files import make_unique_names
from dgcytof.stages.classification.classifier import make_segment

if TYPE_CHECKING:
    from dgcytof.io.stored_results import StoredResults
    from dgcytof.stages.alignment.correction import Correction

CHUNK_EVENTS = 2**14
_LARGEST = float(np.finfo(np.float32).max) / 2


@dataclass(frozen=True)
class LabelledSample:
    """`cells` is the sample's file of results. `names` has a distinct name for each channel.

    With `corrected`, values are transformed by `correction` if there is one, and are all finite.
    `channels`, if there are any, give the roles instead of the source's.
    """

    sample: Sample
    cells: Path
    populations: tuple[str, ...]
    names: tuple[str, ...]
    cofactor: float
    corrected: bool = False
    correction: Correction | None = None
    channels: tuple[Channel, ...] = ()

    @property
    def event_count(self) -> int:
        return self.sample.source.events

    @property
    def marker_columns(self) -> dict[str, int]:
        """Every channel that is a marker, by name: the model's first, then the others."""
        names, channels = self.names, self.channels or self.sample.source.channels
        other_columns = (column for column, channel in enumerate(channels) if channel.role == "marker")
        return {names[column]: column for column in (*self.sample.columns, *other_columns)}

    def iter_codes(self) -> Iterator[tuple[range, np.ndarray]]:
        """Yield each chunk's rows and populations, as 1-based codes with 0 for none."""
        for rows, batch in read_results(self.cells, ["population"]):
            yield rows, convert_to_numpy(batch["population"], self.populations) + np.int16(1)

    def read_values(self, rows: range, columns: Sequence[int], *, finite: bool = True) -> np.ndarray:
        """Read native float32 (events x columns) on the input's scale. `columns` include the model's.

        `finite=False` preserves NaN and infinity, even in corrected values.
        """
        backend = CpuBackend()
        block = self.sample.source.read(rows.start, rows.stop, columns, backend)
        values = block.data.take(block.columns, axis=1).astype(np.float32, copy=False)
        if self.correction is not None:
            model_indices = [columns.index(column) for column in self.sample.columns]
            with np.errstate(over="ignore", invalid="ignore"):
                corrected = self.correction.apply(backend, self.to_arcsinh(values[:, model_indices]))
                values[:, model_indices] = (
                    self.to_counts(corrected) if self.sample.scale == "counts" else corrected
                )
        if self.corrected and finite:
            np.nan_to_num(values, copy=False).clip(-_LARGEST, _LARGEST, out=values)
        return values

    def to_arcsinh(self, values: np.ndarray) -> np.ndarray:
        """Transform float32 `values` as labelling does. NumPy's arcsinh takes ten times as long."""
        if self.sample.scale != "counts":
            return values
        scaled = CpuBackend().load_batch([make_segment(values, 1 / self.cofactor)]).transform()
        np.copyto(scaled, values, where=np.isinf(values))
        return scaled

    def to_counts(self, arcsinh: np.ndarray) -> np.ndarray:
        return np.sinh(arcsinh) * self.cofactor


def join_samples_to_results(
    results: StoredResults,
    samples: Sequence[Sample],
    corrections: Mapping[str, Correction | None] | None,
    channels: Mapping[str, tuple[Channel, ...]] | None = None,
) -> list[LabelledSample]:
    """Without `corrections`, values are exported as they were read.

    `channels` has, by sample name, the markers and roles to use instead of those of the sample's source.
    """
    model, channels = results.model, channels or {}
    spellings = {get_marker_key(channel.marker): channel.marker for channel in reversed(model.markers)}

    @cache
    def build_names(channels: tuple[Channel, ...], columns: tuple[int, ...]) -> tuple[str, ...]:
        """A marker is spelled one way in the whole cohort. A repeated one gets its channel's name."""
        base_names = [
            spellings.setdefault(get_marker_key(channel.marker), channel.marker)
            if channel.role == "marker"
            else channel.name
            for channel in channels
        ]
        name_counts = Counter(base_names)
        preferred_names = [
            name if name_counts[name] == 1 else f"{name} ({channel.name})"
            for name, channel in zip(base_names, channels, strict=True)
        ]
        model_names = dict(zip(columns, results.marker_columns, strict=True))
        other_names = iter(
            make_unique_names(
                (name for index, name in enumerate(preferred_names) if index not in model_names),
                model_names.values(),
            )
        )
        return tuple(model_names.get(index) or next(other_names) for index in range(len(channels)))

    return [
        LabelledSample(
            sample=sample,
            cells=results.cells_path(sample.name),
            populations=results.populations,
            names=build_names(
                own_channels := channels.get(sample.name, sample.source.channels), sample.columns
            ),
            cofactor=model.cofactor,
            corrected=corrections is not None,
            correction=corrections[sample.name] if corrections else None,
            channels=own_channels,
        )
        for sample in samples
    ]


def _open_cells_file(cells: Path) -> pq.ParquetFile:
    metadata = pq.read_metadata(cells)
    text_columns = [
        field.name for field in metadata.schema.to_arrow_schema() if pa.types.is_string(field.type)
    ]
    return pq.ParquetFile(cells, metadata=metadata, read_dictionary=text_columns, pre_buffer=False)


def read_results_schema(cells: Path) -> pa.Schema:
    with _open_cells_file(cells) as file:
        return file.schema_arrow


def read_results(cells: Path, columns: Sequence[str] | None = None) -> Iterator[tuple[range, pa.RecordBatch]]:
    """Yield each chunk's rows and results, in which text is dictionary-encoded."""
    start = 0
    with _open_cells_file(cells) as file:
        for batch in file.iter_batches(CHUNK_EVENTS, columns=columns, use_threads=False):
            yield range(start, start + len(batch)), batch
            start += len(batch)


def convert_to_numpy(column: pa.Array, categories: Sequence[str] | None) -> np.ndarray:
    """Convert text to int16 indices into `categories` (-1 for null), or numbers with NaN for null."""
    if categories is None:
        return column.to_numpy(zero_copy_only=False)
    codes_by_name = {name.encode(errors="replace").decode(): code for code, name in enumerate(categories)}
    lookup = np.array(
        [*(codes_by_name.get(name, -1) for name in column.dictionary.to_pylist()), -1], np.int16
    )
    return lookup[column.indices.fill_null(-1).to_numpy()]
