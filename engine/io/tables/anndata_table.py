"""AnnData objects and h5ad files: X holds the channels, and obs the labels, samples and batches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.fcs.linearization import Spillover
from dgcytof.io.file_access import get_file_signature, open_input_file
from dgcytof.io.metadata.scale import ARCSINH_MAX, PROBE_CELLS
from dgcytof.io.tables.anndata_spillover import convert_matrix, find_matrix
from dgcytof.io.tables.table import CategoricalColumn, Table, TableChunk, check_column_count, get_chunk_rows
from dgcytof.io.text_rows import format_cell
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.sampling import spread_rows

# Where readfcs, pytometry and CATALYST keep $PnN and $PnS.
_NAME_COLUMNS = ("channel", "channel_name", "$PnN", "fcs_colname")
_LABEL_COLUMNS = ("marker", "marker_name", "$PnS", "antigen")


class AnnDataTable(Table):
    """An AnnData object. `spillover` is the matrix that `read_chunks` undoes."""

    spillover: Spillover | None = None

    def __init__(self, data: Any, origin: str) -> None:
        self.data = data
        self._initialize(origin, None, data.var, list(data.obs.columns), data.n_obs)

    def _initialize(self, origin: str, path: Path | None, var: Any, obs: list[str], events: int) -> None:
        check_column_count(origin, len(var))
        self.index, self.obs = list(map(format_cell, var.index)), obs
        names, labels = (
            next((list(map(format_cell, var[name])) for name in columns if name in var), self.index)
            for columns in (_NAME_COLUMNS, _LABEL_COLUMNS)
        )
        # Users rename the index, so it overrides the marker column unless it equals the channel name.
        labels = [
            index_name if index_name != name and not index_name.isdecimal() else label
            for index_name, name, label in zip(self.index, names, labels, strict=True)
        ]
        names = [name or index_name for name, index_name in zip(names, self.index, strict=True)]
        numbers = [True] * len(names) + [False] * len(obs)
        Table.__init__(
            self, origin, path, [*names, *map(format_cell, obs)], numbers, events, labels + [""] * len(obs)
        )

    @contextmanager
    def _open_matrix(self) -> Iterator[Any]:
        yield self._select_matrix(self.data.X, self.data.layers)

    def _select_matrix(self, main: Any, layers: Any) -> Any:
        if main is None and len(layers) != 1:
            raise InputError(f"{self.origin}: has no X. Put the marker values there.")
        return layers[next(iter(layers))] if main is None else main

    def _iterate_dense(self, matrix: Any, step: int) -> Iterator[np.ndarray]:
        """Yield `matrix` as dense arrays of `step` rows."""
        # Slicing rows from a column-major sparse matrix would scan all of it each time.
        matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else matrix
        for start in range(0, matrix.shape[0], step):
            values = matrix[start : start + step]
            values = values.toarray() if hasattr(values, "toarray") else values
            yield np.asarray(values.get() if hasattr(values, "__cuda_array_interface__") else values)

    def _read_obs_column(self, name: str) -> Any:
        return self.data.obs[name]

    def _read_spillover_matrix(self) -> Any:
        return find_matrix(self.data.uns, lambda value: value)

    def select_compensation(self, report: ValidationReport) -> None:
        if (stored_matrix := self._read_spillover_matrix()) is None:
            return
        fix = "Compensate X and delete the matrix, or set compensate=false to use X as it is"
        try:
            aliases = list(zip(self.header, self.labels, self.index, strict=False))
            spillover, missing_names = convert_matrix(stored_matrix, aliases)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.origin}: its spillover matrix cannot be applied: {error}. {fix}."
            ) from None
        with self._open_matrix() as matrix:
            head = next(self._iterate_dense(matrix, get_chunk_rows(len(self.index))), None)
        if spillover is None or head is None:
            return
        probe = np.nan_to_num(head[spread_rows(len(head), PROBE_CELLS)], posinf=0, neginf=0)
        if probe[:, spillover.columns].max() <= ARCSINH_MAX:
            if spillover.is_applied(np.sinh(probe.clip(-ARCSINH_MAX, ARCSINH_MAX))) is False:
                self.warnings.append(f"X looks transformed before its spillover matrix was applied. {fix}")
        elif spillover.is_applied(probe):
            report.add_note(self.origin, "X is compensated already, so its spillover matrix is not applied")
        elif missing_names:
            raise InputError(
                f"{self.origin}: X looks uncompensated, and lacks {format_list(missing_names)}, which its "
                f"spillover matrix needs. {fix}."
            )
        else:
            self.spillover = spillover
            report.add_note(
                self.origin, "compensated by the spillover matrix in uns (compensate=false disables it)"
            )

    def read_chunks(
        self, channels: Sequence[int], text: Sequence[int], strict_columns: Collection[int]
    ) -> Iterator[TableChunk]:
        import pandas as pd

        positions = [self.numeric_positions[channel] for channel in channels]
        obs_columns = {}
        for position in (position for position in text if position >= len(self.index)):
            codes, names = pd.factorize(self._read_obs_column(self.obs[position - len(self.index)]))
            obs_columns[position] = CategoricalColumn.from_codes(codes, names.tolist())

        def get_text(position: int, rows: slice, values: np.ndarray) -> CategoricalColumn:
            if position in obs_columns:
                return replace(obs_columns[position], codes=obs_columns[position].codes[rows])
            # A converted FCS file has its codes of samples or populations in X.
            numbers, codes = np.unique(values[:, position], return_inverse=True)
            return CategoricalColumn.from_codes(codes, numbers.tolist())

        offset = 0
        with self._open_matrix() as matrix:
            for values in self._iterate_dense(matrix, get_chunk_rows(len(self.index))):
                rows, offset = slice(offset, offset + len(values)), offset + len(values)
                text_columns = [get_text(position, rows, values) for position in text]
                if self.spillover is not None:
                    values = values.astype(np.float64)
                    self.spillover.undo(values, np)
                if len(positions) < values.shape[1] or positions != sorted(positions):
                    values = values.take(positions, axis=1)
                with np.errstate(over="ignore"):
                    values = values.astype(np.float32, copy=False)
                yield TableChunk(values, text_columns)

    def read_frame(self) -> Any:
        import pandas as pd

        with self._open_matrix() as matrix:
            blocks = self._iterate_dense(matrix, max(1, self.events or 0))
            frame = pd.DataFrame(next(blocks, np.empty((0, len(self.index)))), columns=self.index, copy=False)
        for name in self.obs:
            frame.insert(
                frame.shape[1], name, pd.Series(self._read_obs_column(name)).array, allow_duplicates=True
            )
        return frame


class H5adTable(AnnDataTable):
    """An h5ad file, of which only X and the requested columns are read."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.signature = path, get_file_signature(path)
        with self._open_file() as (file, io):
            obs = file["obs"]
            index = obs[obs.attrs["_index"]]
            events = len(index["values"] if hasattr(index, "keys") else index)
            self._initialize(
                str(path), path, io.read_elem(file["var"]), list(obs.attrs["column-order"]), events
            )

    @contextmanager
    def _open_file(self) -> Iterator[tuple[Any, Any]]:
        import h5py
        from anndata import io

        with open_input_file(self.path, self.signature):
            try:
                with h5py.File(self.path, "r", locking=False) as file:
                    yield file, io
            except (OSError, KeyError, ValueError) as error:
                raise InputError(
                    f"{self.path}: is not a valid h5ad file ({error}). Write it again with anndata."
                ) from None

    @contextmanager
    def _open_matrix(self) -> Iterator[Any]:
        with self._open_file() as (file, _):
            yield self._select_matrix(file.get("X"), file.get("layers", {}))

    def _iterate_dense(self, matrix: Any, step: int) -> Iterator[np.ndarray]:
        # anndata 0.12 cannot slice a sparse matrix on disk under SciPy 1.17, and none streams one by columns.
        readers = {"csr_matrix": _iterate_csr, "csc_matrix": _iterate_csc}
        return readers.get(matrix.attrs.get("encoding-type"), super()._iterate_dense)(matrix, step)

    def _read_obs_column(self, name: str) -> Any:
        with self._open_file() as (file, io):
            return io.read_elem(file["obs"][name])

    def _read_spillover_matrix(self) -> Any:
        with self._open_file() as (file, io):
            return find_matrix(file.get("uns", {}), io.read_elem)


def _iterate_csr(matrix: Any, step: int) -> Iterator[np.ndarray]:
    from scipy.sparse import csr_array

    rows, columns = matrix.attrs["shape"]
    for start in range(0, rows, step):
        indptr = matrix["indptr"][start : start + step + 1]
        stored = slice(indptr[0], indptr[-1])
        block = csr_array(
            (matrix["data"][stored], matrix["indices"][stored], indptr - indptr[0]),
            (len(indptr) - 1, columns),
        )
        block.check_format()
        yield block.toarray()


def _iterate_csc(matrix: Any, step: int) -> Iterator[np.ndarray]:
    rows, columns = matrix.attrs["shape"]
    data, indices, indptr = matrix["data"], matrix["indices"], matrix["indptr"][:]
    cursors = indptr[:-1].copy()
    for start in range(0, rows, step):
        values = np.zeros((min(step, rows - start), columns), data.dtype)
        for column, position in enumerate(cursors):
            rows_in_block = (
                indices[position : min(position + len(values), indptr[column + 1])].astype(np.int64) - start
            )
            if (np.diff(rows_in_block, prepend=-1) <= 0).any():
                raise ValueError("the indices of its sparse X are not sorted")
            rows_in_block = rows_in_block[rows_in_block < len(values)]
            values[rows_in_block, column] = data[position : position + len(rows_in_block)]
            cursors[column] += len(rows_in_block)
        yield values
    if (cursors < indptr[1:]).any():
        raise ValueError("the indices of its sparse X are not sorted")
