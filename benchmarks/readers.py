"""Time each reader beside the fastest library for its format, on a small and a large file.

python -m benchmarks.readers [--cells 5000 1000000] [--files 2000]
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import anndata
import flowio
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import dgcytof
from benchmarks.common.tables import format_table
from benchmarks.common.timing import measure_min_seconds
from dgcytof.backends import select_backend
from dgcytof.conf.settings import Settings
from dgcytof.export.fcs import write_fcs
from dgcytof.io.cohort import open_samples
from dgcytof.simulate import marker_channels, simulate_cells, simulate_reference

MARKERS = 32
CHUNK_SIZE = 1 << 16
LIBRARIES: dict[str, tuple[str, Callable[[Path], Any]]] = {
    "fcs": ("FlowIO", lambda path: flowio.FlowData(str(path)).as_array(preprocess=False)),
    "parquet": ("PyArrow", lambda path: pyarrow.parquet.read_table(path).to_pandas()),
    "csv": ("PyArrow", lambda path: pyarrow.csv.read_csv(path).to_pandas()),
    "h5ad": ("anndata", lambda path: anndata.read_h5ad(path).to_df()),
}
CHANNELS = tuple(marker_channels(MARKERS))
MODEL: Any = SimpleNamespace(
    markers=CHANNELS, cofactor=5.0, reference=simulate_reference(5000, MARKERS), spillover_overrides={}
)


def write_files(directory: Path, cells: int) -> Iterator[Path]:
    counts = simulate_cells(cells, MARKERS)[0]
    names = [channel.marker for channel in CHANNELS]
    table = pa.table(dict(zip(names, counts.T.copy(), strict=True)))
    for suffix in LIBRARIES:
        path = directory / f"cells.{suffix}"
        if suffix == "fcs":
            write_fcs(path, counts, names)
        elif suffix == "h5ad":
            with pd.option_context("future.infer_string", False):
                anndata.AnnData(counts, var=pd.DataFrame(index=names)).write_h5ad(path)
        else:
            (pyarrow.parquet.write_table if suffix == "parquet" else pyarrow.csv.write_csv)(table, path)
        yield path
        path.unlink()


def read_for_annotate(path: Path) -> None:
    """What `annotate` does: validate, determine the scale, copy if necessary, and read every chunk."""
    backend = select_backend("cpu")
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        (sample,) = open_samples([path], MODEL, Settings(), Path(staging))
        for start in range(0, sample.source.events, CHUNK_SIZE):
            sample.source.read(start, min(start + CHUNK_SIZE, sample.source.events), sample.columns, backend)


def measure_milliseconds(calls: dict[str, Callable[[], Any]], repeat_count: int) -> dict[str, float]:
    """Elapsed time, since the libraries use several threads."""
    seconds = measure_min_seconds(calls, repeat_count, time.perf_counter)
    return {name: 1e3 * value for name, value in seconds.items()}


def time_formats(directory: Path, cells: int) -> Iterator[dict[str, Any]]:
    for path in write_files(directory, cells):
        library, reader = LIBRARIES[path.suffix[1:]]
        np.testing.assert_array_equal(dgcytof.read(path).to_numpy(), np.asarray(reader(path)))
        readers = {
            "Library, ms": reader,
            "`dgcytof.read`, ms": dgcytof.read,
            "For annotate, ms": read_for_annotate,
        }
        calls = {name: partial(read, path) for name, read in readers.items()}
        times = measure_milliseconds(calls, 3 if cells > CHUNK_SIZE else 30)
        yield {"Format": path.suffix[1:], "Cells": cells, "Library": library, **times}


def time_cohort(directory: Path, files: int) -> dict[str, Any]:
    counts = simulate_cells(5000, MARKERS)[0]
    paths = [directory / f"sample_{number}.fcs" for number in range(files)]
    write_fcs(
        paths[0], counts, [channel.name for channel in CHANNELS], [channel.label for channel in CHANNELS]
    )
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    jobs: dict[str, Callable[[], Any]] = {
        "Library, ms": lambda: [flowio.FlowData(str(path), only_text=True) for path in paths],
        "For annotate, ms": lambda: open_samples([directory], MODEL, Settings(), directory / "staging"),
    }
    times = measure_milliseconds(jobs, 2)
    return {"Format": f"{files:,} FCS headers", "Cells": 5000 * files, "Library": "FlowIO", **times}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[5000, 1_000_000])
    parser.add_argument("--files", type=int, default=2000)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        rows = [row for cells in options.cells for row in time_formats(Path(directory), cells)]
        rows.append(time_cohort(Path(directory), options.files))
    print(format_table(rows))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
