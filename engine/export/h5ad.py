"""The cohort as one AnnData file.

anndata writes only whole arrays, so this streams its on-disk format (encoding versions 0.1 and 0.2)
through h5py.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcytof.export.annotations import encode_results
from dgcytof.export.embedding import Embedding
from dgcytof.export.labelled import LabelledSample, read_results, read_results_schema
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.result_files import make_unique_names

logger = logging.getLogger(__name__)

_INDEX = "_index"
_RECODED_ROWS = 2**22


def write_h5ad(
    path: Path,
    cohort: Sequence[LabelledSample],
    categories: Mapping[str, Sequence[str]],
    metadata: Mapping[str, Any],
    embedding: Embedding | None,
) -> None:
    """`categories` lists each text result column's values. `metadata` goes to `uns["dgcytof"]`.

    `embedding` gives `obsm["X_umap"]`.
    """
    columns = [labelled.marker_columns for labelled in cohort]
    markers = [marker for marker in columns[0] if all(marker in sample_columns for sample_columns in columns)]
    if partial_markers := sorted(set().union(*columns) - set(markers)):
        logger.info(
            "%s leaves out the markers that some samples lack: %s.", path.name, ", ".join(partial_markers)
        )
    model_marker_count = len(cohort[0].sample.columns)
    event_count = sum(labelled.sample.source.events for labelled in cohort)
    schema, attributes = read_results_schema(cohort[0].cells), _collect_sample_attributes(cohort)

    # Python's own file reports a full disk as such, and needs no lock from a network file system.
    with atomic_path(path) as temporary, temporary.open("w+b") as stream, h5py.File(stream, "w") as file:
        _set_encoding(file, "anndata", "0.1.0")
        _write_var(file, markers, model_marker_count)
        _write_uns(_set_encoding(file.create_group("uns"), "dict", "0.1.0"), metadata)
        layers = _set_encoding(file.create_group("layers"), "dict", "0.1.0")
        arcsinh = _create_array(file, "X", (event_count, len(markers)), np.float32)
        has_counts = all(labelled.sample.scale == "counts" for labelled in cohort)
        counts = _create_array(layers, "counts", arcsinh.shape, np.float32) if has_counts else None
        obsm = _set_encoding(file.create_group("obsm"), "dict", "0.1.0")
        umap = _create_array(obsm, "X_umap", (event_count, 2), np.float32) if embedding else None

        # HDF5 reads a slash as a group separator.
        attribute_names = make_unique_names(
            (name.replace("/", "_") for name in attributes), [*schema.names, _INDEX, ".", ""]
        )
        obs = _create_dataframe(file, "obs", [*schema.names, *attribute_names])
        index = _set_encoding(obs.create_dataset(_INDEX, (event_count,), h5py.string_dtype()), "string-array")
        results = {
            field.name: _create_categorical(obs, field.name, categories[field.name], event_count)
            if field.name in categories
            else _create_array(obs, field.name, (event_count,), np.float32)
            for field in schema
        }
        by_sample = []
        for name, sample_values in zip(attribute_names, attributes.values(), strict=True):
            levels = {level: code for code, level in enumerate(dict.fromkeys(filter(None, sample_values)))}
            codes = [levels[value] if value else -1 for value in sample_values]
            by_sample.append((_create_categorical(obs, name, levels, event_count), codes))

        row_offset, population_sizes = 0, np.zeros(len(categories["population"]), int)
        for sample_index, (labelled, sample_columns) in enumerate(zip(cohort, columns, strict=True)):
            for rows, batch in read_results(labelled.cells):
                row_slice = slice(row_offset + rows.start, row_offset + rows.stop)
                values = labelled.read_values(rows, [sample_columns[marker] for marker in markers])
                arcsinh[row_slice] = transformed = labelled.to_arcsinh(values)
                if counts is not None:
                    counts[row_slice] = values
                prefix = labelled.sample.name.replace("\0", "_").encode(errors="replace")
                index[row_slice] = _build_cell_names(prefix, rows).astype(index.dtype)
                encoded = encode_results(batch, categories)
                for name, dataset in results.items():
                    dataset[row_slice] = encoded[name]
                population_sizes += np.bincount(encoded["population"], minlength=len(population_sizes))
                if embedding and umap is not None:
                    model_values = transformed[:, :model_marker_count]
                    umap[row_slice] = embedding.project_cells(model_values, encoded["population"])
                for dataset, codes in by_sample:
                    dataset[row_slice] = np.full(len(rows), codes[sample_index], dataset.dtype)
            row_offset += labelled.sample.source.events
        _drop_unused_categories(obs["population"], categories["population"], population_sizes > 0)


def _drop_unused_categories(column: h5py.Group, categories: Sequence[str], is_used: np.ndarray) -> None:
    """Scanpy's dendrogram and marker tests fail on a group without cells."""
    del column["categories"]
    _write_strings(column, "categories", compress(categories, is_used))
    codes = column["codes"]
    new_codes = (is_used.cumsum() - 1).astype(codes.dtype)
    for start in range(0, len(codes), _RECODED_ROWS):
        codes[start : start + _RECODED_ROWS] = new_codes[codes[start : start + _RECODED_ROWS]]


def _build_cell_names(sample: bytes, rows: range) -> np.ndarray:
    numbers = pa.array(np.arange(rows.start, rows.stop)).cast(pa.string()).cast(pa.binary())
    return pc.binary_join_element_wise(sample, numbers, b"-").to_numpy(zero_copy_only=False)


def _collect_sample_attributes(cohort: Sequence[LabelledSample]) -> dict[str, list[str | None]]:
    """Return the columns of each sample's name, its batch, and the sample sheet's other columns."""
    rows = [
        {**labelled.sample.details, "sample": labelled.sample.name, "batch": labelled.sample.batch}
        for labelled in cohort
    ]
    names = dict.fromkeys(["sample", *(name for row in rows for name, value in row.items() if value)])
    return {name: [row.get(name) for row in rows] for name in names}


def _write_var(file: h5py.File, markers: Sequence[str], model_marker_count: int) -> None:
    var = _create_dataframe(file, "var", ["marker_class"])
    _write_strings(var, _INDEX, markers)
    _create_categorical(var, "marker_class", ["type", "state"], len(markers))[:] = (
        np.arange(len(markers)) >= model_marker_count
    )


def _write_uns(uns: h5py.Group, metadata: Mapping[str, Any]) -> None:
    group = _set_encoding(uns.create_group("dgcytof"), "dict", "0.1.0")
    for name, value in metadata.items():
        _set_encoding(
            group.create_dataset(name, data=value), "string" if isinstance(value, str) else "numeric-scalar"
        )


def _set_encoding(element: Any, kind: str, version: str = "0.2.0") -> Any:
    element.attrs.update({"encoding-type": kind, "encoding-version": version})
    return element


def _create_array(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: Any) -> h5py.Dataset:
    return _set_encoding(group.create_dataset(name, shape, dtype), "array")


def _write_strings(group: h5py.Group, name: str, values: Iterable[str]) -> None:
    encoded = np.array([value.replace("\0", "_").encode(errors="replace") for value in values], object)
    _set_encoding(group.create_dataset(name, data=encoded, dtype=h5py.string_dtype()), "string-array")


def _create_dataframe(file: h5py.File, name: str, columns: Sequence[str]) -> h5py.Group:
    frame = _set_encoding(file.create_group(name), "dataframe")
    frame.attrs.update({"column-order": list(columns), "_index": _INDEX})
    return frame


def _create_categorical(frame: h5py.Group, name: str, categories: Iterable[str], rows: int) -> h5py.Dataset:
    """Create a categorical column, and return its unfilled dataset of codes."""
    column = _set_encoding(frame.create_group(name), "categorical")
    column.attrs["ordered"] = False
    _write_strings(column, "categories", categories)
    return _create_array(column, "codes", (rows,), np.min_scalar_type(-len(column["categories"]) - 1))
