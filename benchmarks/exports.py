"""Time each export beside the usual library: `python -m benchmarks.exports`.

Both sides start from an FCS file and its results on disk, use one thread, and get their events from
dgcytof's reader, so only the writing differs. The libraries hold the whole sample in memory.
"""

from __future__ import annotations

import argparse
import array
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import flowio
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import dgcytof
from benchmarks.common.tables import format_table
from benchmarks.common.timing import measure_min_seconds
from dgcytof.backends.cpu import CpuBackend
from dgcytof.export.annotations import get_categories, get_run_metadata
from dgcytof.export.embedding import fit_embedding
from dgcytof.export.groups import list_groups
from dgcytof.export.h5ad import write_h5ad
from dgcytof.export.labelled import LabelledSample, join_samples_to_results
from dgcytof.export.labelled_fcs import write_labelled_fcs
from dgcytof.export.medians import compute_sample_medians
from dgcytof.export.table import write_table
from dgcytof.simulate import write_study

Writer = Callable[[Path, LabelledSample], object]
NAME_COLUMNS = ["population", "status", "best_match", "runner_up", "cluster", "reason"]


def _read_events(labelled: LabelledSample, columns: list[int] | None = None) -> np.ndarray:
    return labelled.read_values(range(labelled.sample.source.events), columns or range(len(labelled.names)))


def write_with_flowio(path: Path, labelled: LabelledSample) -> None:
    original = flowio.FlowData(labelled.sample.source.path, only_text=True)
    codes = np.concatenate([codes for _, codes in labelled.iter_codes()])
    events = array.array("f")
    events.frombytes(np.column_stack([_read_events(labelled), codes]).view(np.uint8).data)
    with path.open("wb") as file:
        names, labels = [*original.pnn_labels, "population"], [*original.pns_labels, "population"]
        flowio.create_fcs(file, events, names, labels, original.text)


def write_with_pyarrow(path: Path, labelled: LabelledSample) -> None:
    cells = pq.read_table(labelled.cells, read_dictionary=NAME_COLUMNS)
    columns = [*np.ascontiguousarray(_read_events(labelled).T), *cells.columns]
    pyarrow.csv.write_csv(pa.table(columns, [*labelled.names, *cells.column_names]), path)


def write_with_anndata(path: Path, labelled: LabelledSample) -> None:
    sample, markers = labelled.sample, labelled.marker_columns
    counts = _read_events(labelled, list(markers.values()))
    with pd.option_context("future.infer_string", False):
        obs = pq.read_table(labelled.cells, read_dictionary=NAME_COLUMNS).to_pandas()
        for name, value in {"sample": sample.name, "batch": sample.batch, **sample.details}.items():
            obs[name] = pd.Categorical.from_codes(np.zeros(len(obs), np.int8), [str(value)])
        obs.index = [f"{sample.name}-{row}" for row in range(len(obs))]
        var = pd.DataFrame(index=list(markers))
        anndata.AnnData(np.arcsinh(counts / 5), obs, var, layers={"counts": counts}).write_h5ad(path)


def compute_medians_with_pandas(_: Path, labelled: LabelledSample) -> pd.DataFrame:
    values = labelled.to_arcsinh(_read_events(labelled, list(labelled.marker_columns.values())))
    return (
        pd.DataFrame(values).groupby(np.concatenate([codes for _, codes in labelled.iter_codes()])).median()
    )


def run_writer(write: Writer, path: Path, labelled: LabelledSample) -> None:
    write(path, labelled)
    path.unlink(missing_ok=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exports", description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[5000, 1_000_000])
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        study = write_study(
            directory, samples=len(options.events), cells=options.events, reference_cells=10_000
        )
        model = dgcytof.train(study.reference, device="cpu", overrides=["method.network.batches=300"])
        overrides = ["device=cpu", "discovery.enabled=false", "report.enabled=false", "batch=none"]
        results = dgcytof.annotate(
            study.cohort, model=model, out=directory / "out", samples=study.sheet, overrides=overrides
        )
        names, facts, groups = get_categories(results), get_run_metadata(results), list_groups(results)
        pairs: dict[tuple[str, str], tuple[Writer, Writer]] = {
            ("FCS", "FlowIO"): (write_labelled_fcs, write_with_flowio),
            ("CSV", "PyArrow"): (write_table, write_with_pyarrow),
            ("h5ad", "anndata"): (
                lambda path, sample: write_h5ad(path, [sample], names, facts, None),
                write_with_anndata,
            ),
            ("h5ad with UMAP", "anndata, without"): (
                lambda path, sample: write_h5ad(
                    path, [sample], names, facts, fit_embedding(results, [sample], CpuBackend(thread_count=1))
                ),
                write_with_anndata,
            ),
            ("medians", "pandas"): (
                lambda _, sample: compute_sample_medians(sample, groups, directory, CpuBackend()),
                compute_medians_with_pandas,
            ),
        }
        rows = []
        for (export, library), writers in pairs.items():
            for labelled in join_samples_to_results(results, results.inputs, None):
                path, event_count = directory / f"timed.{export}", labelled.sample.source.events
                calls = [partial(run_writer, write, path, labelled) for write in writers]
                repeat_count = 2 if event_count > 100_000 else 10
                seconds = measure_min_seconds(
                    dict(zip(("dgcytof", "library"), calls, strict=True)), repeat_count
                )
                row = {"Export": export, "Events": event_count, "dgcytof, ms": 1e3 * seconds["dgcytof"]}
                row |= {"Library": library, "Library, ms": 1e3 * seconds["library"]}
                rows.append(row | {"Times as fast": seconds["library"] / seconds["dgcytof"]})
    print(format_table(rows))


if __name__ == "__main__":
    pa.set_cpu_count(1)
    main()
