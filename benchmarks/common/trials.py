"""Trials that train and annotate through the Python API, run in parallel, with cached models and results."""

from __future__ import annotations

import argparse
import hashlib
import json
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from threadpoolctl import threadpool_limits

import dgcytof
from benchmarks.common.datasets import Split, add_data_option, load_split
from benchmarks.common.source_digest import compute_source_digest, get_package_directories
from benchmarks.common.tables import Row, publish_tables

Tables: TypeAlias = dict[str, list[Row]]
Trial: TypeAlias = "partial[list[Row]]"
"""A function of a `TrialContext`, with keyword arguments that identify the trial."""

NO_DISCOVERY = "discovery.enabled=false"
_NOT_USED_IN_TRAINING = (
    *("cli/", "execution/", "export/", "report/", "workflows/annotate/", "backends/cuda"),
    *("stages/alignment/", "stages/discovery/", "stages/cohort_summary.py", "gpu", "hdbscan.py", "umap.py"),
)


@dataclass(frozen=True)
class TrialContext:
    """Of `overrides`, those of `method` apply to training and the others to annotation."""

    data: Path
    work: Path
    model_key: str
    overrides: tuple[str, ...] = ()
    with_batches: bool = False

    def load_split(self, name: str, seed: int) -> Split:
        return load_split(self.data, name, seed, self.with_batches)

    def train(
        self,
        cells: pd.DataFrame,
        seed: int,
        method: str = "default",
        cofactor: float = 5,
        with_summary: bool = False,
    ) -> dgcytof.Model:
        """Without `with_summary`, skip the second fit of `dgcytof.train`, which changes only the summary."""
        settings = [f"method={method}", *(item for item in self.overrides if item.startswith("method"))]
        settings += [f"seed={seed}", f"cofactor={cofactor}", "scale=arcsinh", "device=cpu", "workers=1"]

        def write_model(path: Path) -> None:
            model = dgcytof.train(cells, overrides=settings) if with_summary else _fit_model(cells, settings)
            dgcytof.save_model(model, path)

        key = compute_table_digest(cells), settings
        return dgcytof.load_model(self.get_cached_file(f"models-{self.model_key}", key, write_model))

    def annotate(
        self, cells: pd.DataFrame, model: dgcytof.Model, seed: int, *overrides: str
    ) -> tuple[dgcytof.Results, pd.DataFrame]:
        """Return the results, and the result columns beside `label` and any `sample` of `cells`.

        The cells of a sample must be adjacent. The column `predicted` is the final population or else the
        status, which equals `expected` only for an ungated cell that is labelled as one.
        """
        settings = [f"seed={seed}", "scale=arcsinh", "report.enabled=false", "device=cpu", "workers=1"]
        settings += [*(item for item in self.overrides if not item.startswith("method")), *overrides]
        inputs = cells.drop(columns=["label", "donor"], errors="ignore")
        results = dgcytof.annotate(inputs, model, overrides=settings)
        names = cells["sample"].unique() if "sample" in cells else results.samples["sample"]
        labels = pd.concat([results.cells(name) for name in names], ignore_index=True)
        labels = labels.assign(
            **{key: cells[key].to_numpy(object) for key in ("label", "sample") if key in cells}
        )
        has_population = labels["status"].isin(["known", "calibrated"])
        return results, labels.assign(
            expected=labels["label"].fillna("ungated"),
            predicted=labels["population"].where(has_population, labels["status"]),
        )

    def get_cached_file(self, directory_name: str, key: Any, write_file: Callable[[Path], Any]) -> Path:
        """Return the file for `key`, which `write_file` creates on first use."""
        path = self.work / directory_name / hashlib.sha256(repr(key).encode()).hexdigest()[:20]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f"{path.name}-{os.getpid()}")
            write_file(temporary)
            temporary.replace(path)
        return path


def compute_table_digest(table: pd.DataFrame) -> str:
    row_hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    return hashlib.sha256(repr(list(table)).encode() + row_hashes.tobytes()).hexdigest()


def _fit_model(cells: pd.DataFrame, overrides: Sequence[str]) -> dgcytof.Model:
    from dgcytof.backends import select_backend
    from dgcytof.conf.compose import compose
    from dgcytof.io.gates.reference import read_reference
    from dgcytof.workflows.fit import fit_model

    settings = compose(overrides)
    return fit_model(read_reference([cells], settings), settings, select_backend("cpu", thread_count=1))


class TrialRunner:
    """A trial's rows are cached until dgcytof or the benchmarks change, so a stopped run resumes."""

    def __init__(self, options: argparse.Namespace) -> None:
        directories = get_package_directories()
        model_key = options.models or compute_source_digest(directories, _NOT_USED_IN_TRAINING)
        self.options, self.seeds = options, range(options.seeds)
        self.context = TrialContext(
            options.data, options.work, model_key, tuple(options.overrides), options.with_batches
        )
        self._source_digest = compute_source_digest([*directories, Path(__file__).parents[1]])

    def select(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that `--only` selects."""
        return [name for name in names if name.startswith(tuple(self.options.only))]

    def run(self, trials: Sequence[Trial]) -> pd.DataFrame:
        """Return all the trials' rows, each with its trial's keyword arguments."""
        run_trial = partial(_run_trial, self.context, self._source_digest)
        if self.options.processes == 1:
            outputs = list(map(run_trial, trials))
        else:
            with ProcessPoolExecutor(self.options.processes, multiprocessing.get_context("spawn")) as pool:
                outputs = list(pool.map(run_trial, trials))
        return pd.DataFrame(
            [trial.keywords | row for trial, rows in zip(trials, outputs, strict=True) for row in rows]
        )


def _run_trial(context: TrialContext, source_digest: str, trial: Trial) -> list[Row]:
    def write_rows(path: Path) -> None:
        print(trial.func.__name__, *trial.keywords.values(), file=sys.stderr, flush=True)
        logging.disable(logging.WARNING)
        try:
            with threadpool_limits(1):
                path.write_text(json.dumps(trial(context), default=lambda value: value.item()))
        finally:
            logging.disable(logging.NOTSET)

    key = context, trial.func.__qualname__, trial.keywords
    return json.loads(context.get_cached_file(f"trials-{source_digest}", key, write_rows).read_text())


def average_rows(trials: pd.DataFrame, groups: Mapping[str, str], count: str | None = None) -> list[Row]:
    """Average the columns whose names are headings (capitalised) within `groups`, a heading by column.

    `count` is the heading of each group's number of rows.
    """
    if trials.empty:
        return []
    values = trials[[name for name in trials if name[0].isupper()]].astype(float)
    grouped = values.groupby(
        [trials[column].rename(heading) for column, heading in groups.items()], sort=False
    )
    means = grouped.mean()
    if count:
        means.insert(0, count, grouped.size())
    return means.reset_index().to_dict("records")


def run_benchmark(
    name: str,
    description: str,
    parts: Mapping[str, Callable[[TrialRunner], Tables]],
    arguments: Sequence[str] | None = None,
    seed_count: int = 3,
) -> None:
    """Parse the command line, run the chosen `parts`, and print and save their tables."""
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{name}", description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    add_data_option(parser)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the names of sets and splits")
    parser.add_argument("--seeds", type=int, default=seed_count)
    parser.add_argument("--overrides", nargs="+", default=[], help="dgcytof settings, as key=value")
    parser.add_argument("--with-batches", action="store_true", help="keep the columns batch and donor")
    parser.add_argument("--out", type=Path, default=Path("build", name), help="without .json or .md")
    parser.add_argument("--work", type=Path, default=Path("build/trials"), help="the cache's directory")
    parser.add_argument("--models", help="a key for cached models, instead of a digest of the training code")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    runner = TrialRunner(parser.parse_args(arguments))
    for part in runner.options.parts:
        tables = parts[part](runner)
        publish_tables(runner.options.out, {title: rows for title, rows in tables.items() if rows})
