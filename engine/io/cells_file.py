"""The Parquet files of results, written straight from arrays of codes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgcytof.core.cells import NONE, REASONS, STATUSES, Labels
from dgcytof.core.hierarchy import list_parent_gates
from dgcytof.io.atomic_write import atomic_path

RESULT_COLUMNS = ("population", "status", "best_match", "runner_up", "confidence", "novelty", "cluster")

_PAGE_ROWS = 2**18


class CellColumns:
    """Turns codes into the named columns of results. With a gate tree `parents`, events also get `parent`."""

    def __init__(
        self, populations: Sequence[str], clusters: Sequence[str], parents: Mapping[str, str] | None = None
    ) -> None:
        parents = parents or {}
        gates = list_parent_gates(parents)
        self._gates = to_arrow_strings(gates)
        codes = [gates.index(parents[name]) if name in parents else NONE for name in populations]
        self._parent_codes = np.array(codes, np.int16)
        self._populations = to_arrow_strings(populations)
        self._clusters = to_arrow_strings(clusters)
        self._statuses = to_arrow_strings(STATUSES)
        self._reasons = to_arrow_strings(REASONS[1:])

    def encode_results(self, labels: Labels, cluster: np.ndarray) -> dict[str, pa.Array]:
        is_scored = labels.best_match != NONE
        columns = (
            encode_names(labels.population, self._populations),
            encode_names(labels.status.view(np.int8), self._statuses),
            encode_names(labels.best_match, self._populations),
            encode_names(labels.runner_up, self._populations),
            to_arrow(labels.confidence, is_scored),
            to_arrow(labels.novelty, is_scored),
            encode_names(cluster, self._clusters),
        )
        return dict(zip(RESULT_COLUMNS, columns, strict=True))

    def encode_events(self, labels: Labels, cluster: np.ndarray) -> dict[str, pa.Array]:
        columns = self.encode_results(labels, cluster) | {
            "reason": encode_names(labels.reason.view(np.int8) - 1, self._reasons),
            "correlation": to_arrow(labels.correlation, labels.correlation == labels.correlation),
        }
        if len(self._gates):
            codes = np.where(
                labels.population == NONE, labels.parent, self._parent_codes.take(labels.population)
            )
            columns["parent"] = encode_names(codes, self._gates)
        return columns


def write_parquet(path: Path, pieces: Iterable[Mapping[str, pa.Array]]) -> None:
    """Write one or more pieces, each as a row group.

    Names are stored once a row group, and read back as plain strings. Statistics would double the time
    and compression saves 2% of the size, so there is neither.
    """
    tables = (pa.Table.from_arrays(list(piece.values()), list(piece)) for piece in pieces)
    table = next(tables)
    with (
        atomic_path(path) as temporary,
        pa.output_stream(temporary, compression=None, buffer_size=2**18) as sink,
        pq.ParquetWriter(
            sink,
            table.schema,
            compression="none",
            use_dictionary=[field.name for field in table.schema if pa.types.is_dictionary(field.type)],
            write_statistics=False,
            store_schema=False,
            write_batch_size=_PAGE_ROWS,
            max_rows_per_page=_PAGE_ROWS,
        ) as writer,
    ):
        writer.write_table(table)
        for table in tables:
            writer.write_table(table)


# These three build arrays from buffers because `pyarrow.array` imports pandas, which takes longer
# than a small run.


def to_arrow(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    mask = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [mask, data])


def encode_names(codes: np.ndarray, names: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(to_arrow(codes, codes != NONE), names, safe=False)


def to_arrow_strings(names: Sequence[str]) -> pa.Array:
    encoded = [name.encode(errors="replace") for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)
