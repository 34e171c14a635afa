"""File and column names in output directories."""

from collections.abc import Collection, Iterable
from pathlib import Path

FORMAT = "dgcytof results"
FORMAT_VERSION = 3
"""Format 2 had no gate tree and no `runner_up`. In format 1, the marker values of sampled_cells.parquet and
clusters.csv were also batch-corrected."""

RUN = "run.json"
MODEL = "model"
CELLS = "cells"
FREQUENCIES = "frequencies.csv"
PARENT_TOTALS = "parent_totals.csv"
COUNTS = "counts.csv"
POPULATIONS = "populations.csv"
SAMPLES = "samples.csv"
CLUSTERS = "clusters.csv"
CLUSTER_COUNTS = "cluster_counts.csv"
SAMPLED_CELLS = "sampled_cells.parquet"
MARKER_QUALITY = "marker_quality.parquet"
REPORT = "report.html"
RECIPE = "recipe.json"
"""The signature of an evaluation or a search."""
STATE = ".dgcytof"
"""The directory of the lock, the manifests, the checkpoints and uncommitted output."""

NAMES = (
    RUN,
    MODEL,
    CELLS,
    FREQUENCIES,
    PARENT_TOTALS,
    COUNTS,
    POPULATIONS,
    SAMPLES,
    CLUSTERS,
    CLUSTER_COUNTS,
    SAMPLED_CELLS,
    MARKER_QUALITY,
)
"""The top-level entries that every `annotate` run writes."""

EXPORTS = {"fcs": "fcs", "csv": "csv", "h5ad": "cohort.h5ad", "medians": "medians.csv"}
"""The top-level entry that each value of the `export` setting adds."""


def get_cells_path(directory: Path, stem: str) -> Path:
    return directory / CELLS / f"{stem}.parquet"


def make_unique_names(names: Iterable[str], reserved: Collection[str]) -> list[str]:
    """Append `_` to each of `names` until it differs from `reserved` and from the names before it."""
    used_names, unique_names = set(reserved), []
    for name in names:
        while name in used_names:
            name += "_"
        used_names.add(name)
        unique_names.append(name)
    return unique_names
