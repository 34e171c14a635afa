"""FlowSOM and Scyan with their default settings. As a program, each goes from files to a file of labels."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np


def run_flowsom(values: np.ndarray, cluster_count: int, seed: int) -> np.ndarray:
    """The estimator alone, without the tree and the statistics that the `FlowSOM` class adds."""
    from flowsom.models import FlowSOMEstimator

    return FlowSOMEstimator(n_clusters=cluster_count, seed=seed).fit_predict(values)


def run_flowsom_on_files(directory: str, cluster_count: str, seed: int) -> np.ndarray:
    """Every channel of the FCS files in `directory` is a marker."""
    from flowsom.io import read_FCS

    counts = np.concatenate([read_FCS(str(path)).X for path in sorted(Path(directory).glob("*.fcs"))])
    return run_flowsom(np.arcsinh(counts / 5), int(cluster_count), seed)


def run_scyan_on_file(cells_path: str, table_path: str, seed: int) -> np.ndarray:
    """Return each cell's population, or "" for none. The Parquet file is on the arcsinh scale."""
    import anndata
    import lightning
    import pandas as pd
    import scyan

    lightning.seed_everything(seed)
    cells = anndata.AnnData(pd.read_parquet(cells_path).select_dtypes(np.float32))
    scyan.preprocess.scale(cells, center=False)  # The default would choose the scaling for flow cytometry.
    model = scyan.Scyan(cells, pd.read_csv(table_path, index_col=0))
    model.fit()
    return model.predict().astype(object).fillna("").to_numpy(str)


if __name__ == "__main__":
    peer, first_argument, second_argument, seed_text, out = sys.argv[1:]
    run_peer = {"flowsom": run_flowsom_on_files, "scyan": run_scyan_on_file}[peer]
    np.save(out, run_peer(first_argument, second_argument, int(seed_text)))
