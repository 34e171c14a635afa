"""A sample as a CSV table: a row for each event, with its channels and then its results."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from dgcytof.export.labelled import LabelledSample, read_results, read_results_schema
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.result_files import make_unique_names
from dgcytof.io.safe_text import escape_formula


def write_table(path: Path, labelled: LabelledSample) -> None:
    results = read_results_schema(labelled.cells)
    names = make_unique_names(map(escape_formula, labelled.names), results.names)
    schema = pa.schema([*((name, pa.float32()) for name in names), *results])
    with atomic_path(path) as temporary, temporary.open("wb") as file, csv.CSVWriter(file, schema) as writer:
        for rows, batch in read_results(labelled.cells):
            values = np.ascontiguousarray(labelled.read_values(rows, range(len(names))).T)
            writer.write(pa.record_batch([*values, *map(_escape_formulas, batch.columns)], schema=schema))


def _escape_formulas(column: pa.Array) -> pa.Array:
    if not isinstance(column, pa.DictionaryArray):
        return column
    names = pa.array(map(escape_formula, column.dictionary.to_pylist()), column.dictionary.type)
    return pa.DictionaryArray.from_arrays(column.indices, names)
