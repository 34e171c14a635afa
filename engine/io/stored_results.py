"""Reading the output directory of `annotate`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.core.errors import InputError
from dgcytof.io import result_files
from dgcytof.io import safe_text as text
from dgcytof.io.manifest import read_manifest

if TYPE_CHECKING:
    import pandas as pd

    from dgcytof.core.model import Model
    from dgcytof.core.samples import Sample
    from dgcytof.stages.alignment.correction import Correction


class StoredResults:
    """The base of the public `Results`, for the report and the exports, which `Results` imports."""

    def __init__(self, directory: str | PathLike[str], inputs: Sequence[Sample] = ()) -> None:
        self.directory = Path(directory).expanduser()
        self.inputs = list(inputs)
        self.run = read_run(self.directory)

    @cached_property
    def model(self) -> Model:
        from dgcytof.io.model_file import load_model

        return load_model(self.directory / result_files.MODEL)

    @property
    def failed(self) -> dict[str, str]:
        """The error message of each sample that has no results."""
        return dict(self.run["failed"])

    @property
    def populations(self) -> tuple[str, ...]:
        """The reference's populations, then the novel ones. A population's code is its index plus 1."""
        return tuple(self.run["populations"])

    @property
    def parents(self) -> dict[str, str]:
        """The parent gate of each population, cluster or gate that has one."""
        return dict(self.run.get("parents", {}))

    @property
    def sheet_columns(self) -> tuple[str, ...]:
        """The columns of `frequencies` and `samples` that come from the sample sheet."""
        return tuple(self.run["sheet_columns"])

    @property
    def marker_columns(self) -> tuple[str, ...]:
        """The columns of `sampled_cells` that hold the model's markers, in the model's order."""
        return tuple(self.run["marker_columns"])

    @cached_property
    def frequencies(self) -> pd.DataFrame:
        table = self._read_frequency_table(result_files.FREQUENCIES)
        if self.run["format_version"] < 3 and not {"parent", "fraction_of_parent"} & set(table):
            table.insert(4, "parent", table["population"].iloc[:0].reindex(table.index))
            table.insert(5, "fraction_of_parent", table["fraction"])
        return table

    @cached_property
    def parent_totals(self) -> pd.DataFrame:
        """Like `frequencies`, for the parent gates. Each counts all the cells inside it."""
        if not self.parents:
            return self.frequencies.iloc[:0]
        return self._read_frequency_table(result_files.PARENT_TOTALS)

    @cached_property
    def counts(self) -> pd.DataFrame:
        """Populations x samples. A count that a suspect marker makes unreliable is missing."""
        table = text.read_csv(self.directory / result_files.COUNTS)
        counts = table.set_index(table.columns[0])
        return counts.astype("Int64" if counts.isna().any(axis=None) else "int64")

    @cached_property
    def medians(self) -> pd.DataFrame:
        if not (self.directory / result_files.EXPORTS["medians"]).exists():
            raise InputError(f"{self.directory}: has no medians. Repeat its command with export=medians.")
        return self._read_table(
            result_files.EXPORTS["medians"], "sample", "population", "batch", *self.sheet_columns
        )

    @cached_property
    def samples(self) -> pd.DataFrame:
        names = "sample", "file", "batch", "scale", *self.sheet_columns
        notes = "error", "suspect_markers", "shifted_markers", "correction", "gate_offsets"
        return self._read_table(result_files.SAMPLES, *names, *notes)

    @cached_property
    def clusters(self) -> pd.DataFrame:
        return self._read_table(
            result_files.CLUSTERS, "cluster", "status", "nearest", "description", "markers"
        )

    @cached_property
    def cluster_counts(self) -> pd.DataFrame:
        """`sample, cluster, cells` for every cluster, of any status."""
        return self._read_table(result_files.CLUSTER_COUNTS, "sample", "cluster")

    @cached_property
    def sampled_cells(self) -> pd.DataFrame:
        """A stratified sample in random order. `weight` is the number of cells that a row represents."""
        import pandas as pd

        return pd.read_parquet(self.directory / result_files.SAMPLED_CELLS)

    def cells_path(self, sample: str) -> Path:
        if sample not in self.run["samples"]:
            cause = self.run["failed"].get(sample, f"The samples are listed in {result_files.SAMPLES}.")
            raise InputError(f"{self.directory}: there are no results for a sample {sample!r}. {cause}")
        return result_files.get_cells_path(self.directory, self.run["samples"][sample]["stem"])

    def cells(self, sample: str) -> pd.DataFrame:
        """One row for each of the sample's events, in the order of its input."""
        import pandas as pd

        return pd.read_parquet(self.cells_path(sample))

    def correction(self, sample: str) -> Correction | None:
        """The batch correction that a sample was labelled with, if any."""
        from dgcytof.stages.alignment.correction import Correction

        key = self.run["samples"][sample].get("correction")
        return key and Correction.from_json(self.run["corrections"][key])

    def _read_frequency_table(self, name: str) -> pd.DataFrame:
        return self._read_table(name, "sample", "population", "parent", "batch", *self.sheet_columns)

    def _read_table(self, name: str, *text_columns: str) -> pd.DataFrame:
        return text.read_csv(self.directory / name, text=text_columns)


def read_run(directory: Path) -> dict[str, Any]:
    """Read run.json, which is committed last and so marks a finished run."""
    path = directory / result_files.RUN
    try:
        run = json.loads(path.read_bytes())
    except (OSError, ValueError):
        run = None
    if not isinstance(run, dict) or run.get("format") != result_files.FORMAT:
        if read_manifest(directory, "annotate").pending:
            raise InputError(f"{directory}: this run has not finished. Run its annotate command again.")
        raise InputError(
            f"{directory}: there are no results here. Give the --out directory of an annotate run."
        )
    if run["format_version"] > result_files.FORMAT_VERSION:
        raise InputError(f"{path}: these results are from a later dgcytof. Upgrade dgcytof to use them.")
    return run
