"""Results as the `obs` columns and `uns` entry of an AnnData object."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.core.cells import NONE, REASONS, STATUSES, Status
from dgcytof.export.labelled import convert_to_numpy, read_results, read_results_schema
from dgcytof.io.result_files import make_unique_names

if TYPE_CHECKING:
    import pyarrow as pa
    from anndata import AnnData

    from dgcytof.core.samples import Sample
    from dgcytof.io.stored_results import StoredResults

logger = logging.getLogger(__name__)

UNLABELLED_STATUSES = STATUSES[Status.UNGATED :]
"""The statuses of cells without a population. They follow the populations among that column's categories."""


def get_categories(results: StoredResults) -> dict[str, Sequence[str]]:
    """Return the values that each text column of the results can take."""
    return {
        "population": [*results.populations, *make_unique_names(UNLABELLED_STATUSES, results.populations)],
        "status": STATUSES,
        "best_match": results.model.populations,
        "runner_up": results.model.populations,
        "parent": results.model.parent_gates,
        "cluster": list(results.clusters["cluster"]),
        "reason": REASONS[1:],
    }


def encode_results(batch: pa.RecordBatch, categories: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Return each column as numbers, or as indices into its `categories`.

    A cell without a population gets its status there, since Scanpy cannot group by a column with nulls.
    """
    columns = {name: convert_to_numpy(batch[name], categories.get(name)) for name in batch.schema.names}
    fallback = columns["status"] + np.int16(len(categories["population"]) - len(STATUSES))
    columns["population"] = np.where(columns["population"] == NONE, fallback, columns["population"])
    return columns


def get_run_metadata(results: StoredResults) -> dict[str, Any]:
    return {"run_id": results.run["run_id"], "cofactor": results.model.cofactor}


def annotate_copy(adata: AnnData, results: StoredResults, samples: Sequence[Sample]) -> AnnData:
    """Copy `adata` with the results in `obs`, renaming a clashing column to `<name>_previous`.

    Cells with no results get nulls.
    """
    import pandas as pd

    categories = get_categories(results)
    column_names = read_results_schema(results.cells_path(samples[0].name)).names
    columns = {
        name: np.full(adata.n_obs, np.int16(-1) if name in categories else np.float32("nan"))
        for name in column_names
    }
    for sample in samples:
        table_rows = sample.source.table_rows()
        for rows, batch in read_results(results.cells_path(sample.name)):
            span = slice(rows.start, rows.stop)
            for name, values in encode_results(batch, categories).items():
                columns[name][span if table_rows is None else table_rows[span]] = values

    copy = adata.to_memory(copy=True)
    if clashing_names := [name for name in column_names if name in copy.obs]:
        new_names = make_unique_names((f"{name}_previous" for name in clashing_names), copy.obs.columns)
        copy.obs = copy.obs.rename(columns=dict(zip(clashing_names, new_names, strict=True)))
        logger.info("obs had columns named like results. They are kept as %s.", ", ".join(new_names))
    for name in column_names:
        # anndata 0.12 cannot write the string type that pandas 3 would choose for the categories.
        levels = pd.Index(categories.get(name, ()), dtype=object)
        copy.obs[name] = (
            pd.Categorical.from_codes(columns[name], levels) if name in categories else columns[name]
        )
    copy.obs["population"] = copy.obs["population"].cat.remove_unused_categories()
    copy.uns["dgcytof"] = get_run_metadata(results) | {"results": str(results.directory)}
    return copy
