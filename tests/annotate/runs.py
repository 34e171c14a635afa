"""Running the workflow in tests, comparing its output directories, and sources with injected faults."""

import json
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from dgcytof.conf.compose import compose
from dgcytof.core.errors import InputError
from dgcytof.export.fcs import write_fcs
from dgcytof.io.cohort import open_samples
from dgcytof.io.fcs.source import open_fcs
from dgcytof.workflows.annotate import annotate

NO_DISCOVERY = ("discovery.enabled=false",)
TABLES = ("frequencies.csv", "counts.csv", "populations.csv", "clusters.csv", "cluster_counts.csv")


def settings_for(*overrides):
    return compose(["device=cpu", "report.enabled=false", "discovery.pool=1000", *overrides])


def run_annotate(inputs, model, out, *overrides, **options):
    return annotate(list(inputs), model, out, settings_for(*overrides), **options)


def open_inputs(files, model, directory):
    return open_samples(list(files), model, settings_for(), directory / "staging")


def write_modified_fcs(source, target, change):
    file = open_fcs(source)
    names, labels = zip(*((channel.name, channel.label) for channel in file.channels), strict=True)
    write_fcs(target, change(file.read_stored(0, file.events).astype(np.float32)), names, labels)
    return target


def read_contents(directory):
    """Everything that a user would call the results."""
    files = [*sorted(directory.glob("cells/*")), directory / "sampled_cells.parquet"]
    return {
        "run_id": json.loads((directory / "run.json").read_text())["run_id"],
        **{name: (directory / name).read_text() for name in TABLES},
        **{file.name: pq.read_table(file) for file in files},
    }


def assert_same_results(directory, expected):
    actual, expected_contents = read_contents(directory), read_contents(expected)
    assert list(actual) == list(expected_contents)
    assert [name for name in expected_contents if actual[name] != expected_contents[name]] == []


def read_visible_files(directory):
    """The bytes of every file that is outside the state directory."""
    files = (path for path in directory.rglob("*") if path.is_file() and ".dgcytof" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in files}


@dataclass(frozen=True)
class FaultySource:
    """A source that fails, or signals its own process, at event `at`; only `once`, if that is set."""

    source: object
    fault: object
    at: int = 0
    once: Path | None = None

    def __getattr__(self, name):
        if name.startswith("__") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def read(self, start, stop, columns, backend):
        if stop > self.at and not (self.once and self.once.exists()):
            if self.once:
                self.once.write_text(str(os.getpid()))
            if not isinstance(self.fault, signal.Signals):
                raise InputError(f"{self.source.path}: {self.fault}")
            os.kill(os.getpid(), self.fault)
        return self.source.read(start, stop, columns, backend)


def inject_fault(samples, index, *fault, **options):
    faulty = replace(samples[index], source=FaultySource(samples[index].source, *fault, **options))
    return [faulty if position == index else sample for position, sample in enumerate(samples)]
