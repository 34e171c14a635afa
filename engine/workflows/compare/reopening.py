"""Finds a finished run's inputs, and checks that they still hold the events that were labelled."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import DgcytofError
from dgcytof.core.samples import Sample
from dgcytof.export.labelled import LabelledSample, join_samples_to_results
from dgcytof.io.cohort import open_samples
from dgcytof.io.input_record import ChannelLayout, read_input_record
from dgcytof.io.run_signature import compute_sample_identity
from dgcytof.io.stored_results import StoredResults
from dgcytof.io.validation_report import ValidationReport
from dgcytof.workflows.jobs import group_by, suppress_logging

logger = logging.getLogger(__name__)

_READING_SETTINGS = ("scale", "cofactor", "compensate", "clean")
_MAX_PROBED_CELLS = 64
_PROBE_TOLERANCE = 1e-3
"""In arcsinh units. The labelling kernel's float32 arcsinh differs from NumPy's in the last digits."""


def reopen_samples(
    results: StoredResults, names: Sequence[str], inputs: Sequence[Any], create_scratch: Callable[[], Path]
) -> list[LabelledSample]:
    """Open the samples `names` from `inputs` or, if there are none, from where the run read them.

    A file that is not there is sought beside the results and the working directory. InputError gives the
    cause for each sample that is missing or has changed.
    """
    finder = _SampleFinder(results, create_scratch)
    for same_layout in group_by(names, finder.get_layout):
        if inputs:
            finder.causes |= finder.match_inputs(same_layout, inputs)
            continue
        paths = dict.fromkeys(map(finder.paths.get, same_layout))
        finder.causes |= finder.match_inputs(same_layout, [path for path in paths if path and path.is_file()])
        for directory in _iter_nearby_directories(results.directory):
            if not (pending := [name for name in same_layout if name not in finder.found]):
                break
            finder.match_inputs(pending, finder.list_files(pending, directory))
            if not finder.found.keys().isdisjoint(pending):
                logger.info("Found the run's inputs in %s.", directory)
    report = ValidationReport()
    for name in names:
        if name not in finder.found:
            report.add_problem(*finder.describe_failure(name, bool(inputs)))
    report.raise_problems()
    channels = {name: record.layout.channels for name, record in finder.records.items()}
    return join_samples_to_results(results, [finder.found[name] for name in names], None, channels)


class _SampleFinder:
    """Matches opened samples to the run's by their events, since only the sample sheet had their names."""

    def __init__(self, results: StoredResults, create_scratch: Callable[[], Path]) -> None:
        self.records = read_input_record(results.directory)
        self.found: dict[str, Sample] = {}
        self.causes: dict[str, str] = {}
        self._results, self._create_scratch = results, create_scratch
        self._rows = results.samples.set_index("sample")[["file", "events", "batch"]].astype(object)
        self._rows = self._rows.where(self._rows.notna(), None).to_dict("index")
        self.paths = {name: record.path for name, record in self.records.items()}
        for name, row in self._rows.items():
            if row["file"] and os.path.isabs(row["file"]):  # Format 1 has the whole path.
                self.paths[name], row["file"] = Path(row["file"]), os.path.basename(row["file"])
        stored = results.run["settings"]
        self._settings = Settings(**{name: stored[name] for name in _READING_SETTINGS if name in stored})

    def get_layout(self, name: str) -> ChannelLayout | None:
        return self.records[name].layout if name in self.records else None

    def list_files(self, names: Sequence[str], directory: Path) -> list[Path]:
        files = dict.fromkeys(filter(None, (self._rows[name]["file"] for name in names)))
        with suppress(OSError):
            return [directory / file for file in sorted(files.keys() & set(os.listdir(directory)))]
        return []

    def match_inputs(self, names: Sequence[str], inputs: Sequence[Any]) -> dict[str, str]:
        """Add to `found` those of `names` that are in `inputs`, and return known causes of failure."""
        inputs = [
            source
            for item in inputs
            for source in (isinstance(item, Path) and self.list_files(names, item)) or [item]
        ]
        causes: dict[str, str] = {}
        # A file of concatenated samples is one sample in earlier releases, or if the sheet named it so.
        for is_split in (True, False):
            if inputs and (pending := [name for name in names if name not in self.found]):
                causes = self._match_samples(pending, inputs, is_split) | causes
        return causes

    def _match_samples(self, names: Sequence[str], inputs: Sequence[Any], is_split: bool) -> dict[str, str]:
        panel = self._build_panel(self.get_layout(names[0]))
        try:
            with suppress_logging():
                arguments = self._results.model, self._settings, self._create_scratch(), panel
                opened = open_samples(inputs, *arguments, split_concatenated=is_split)
        except DgcytofError as error:
            return dict.fromkeys(names, f"the inputs cannot be opened: {error}")
        causes: dict[str, str] = {}
        by_file, by_size = defaultdict(list), defaultdict(list)
        for name in names:
            by_file[self._rows[name]["file"]].append(name)
            by_size[self._rows[name]["events"]].append(name)
        for sample in opened:
            same_file = by_file.get(sample.source.path and sample.source.path.name)
            candidates = (
                name for name in same_file or by_size[sample.source.events] if name not in self.found
            )
            if match := next((name for name in candidates if self._is_same_sample(sample, name)), None):
                self.found[match] = replace(sample, name=match)
            elif same_file:
                cause = "has other events than were labelled, so it has changed since the run."
                causes |= dict.fromkeys(same_file, cause)
        return causes

    def describe_failure(self, name: str, has_inputs: bool) -> tuple[str, str]:
        """Return the sample's input, and why it was not found."""
        path, file = self.paths.get(name), self._rows[name]["file"]
        if name in self.causes:
            cause = self.causes[name]
        elif has_inputs:
            cause = "is not among --inputs."
        elif file is None:
            cause = "was a table in memory, of which the results hold no copy."
        else:
            cause = (
                "is missing or has moved." if path else "was not found; the results do not record its path."
            )
        return str(file or name if has_inputs or not path else path), cause

    def _build_panel(self, layout: ChannelLayout | None) -> pd.DataFrame | None:
        """Return a panel sheet that gives each of the model's markers the channel that it had in the run."""
        if layout is None:
            return None
        names = [channel.name for channel in layout.channels]
        rows = [
            (names[column], marker.marker)
            for column, marker in zip(layout.columns, self._results.model.markers, strict=True)
            if names.count(names[column]) == 1
        ]
        return pd.DataFrame(rows, columns=["fcs_colname", "antigen"]) if rows else None

    def _is_same_sample(self, sample: Sample, name: str) -> bool:
        row, layout = self._rows[name], self.get_layout(name)
        if sample.source.events != row["events"]:
            return False
        if layout and (len(layout.channels), layout.columns) != (len(sample.source.channels), sample.columns):
            return False
        variants = (replace(sample, batch=row["batch"], anchor=is_anchor) for is_anchor in (False, True))
        expected = self._results.run["samples"][name]["input"]
        return expected in map(compute_sample_identity, variants) and self._has_same_cells(sample, name)

    def _has_same_cells(self, sample: Sample, name: str) -> bool:
        """The identity covers only the first events, so cells from all over the file are compared too."""
        # Format 1 stored corrected values.
        if name not in self._probes or (
            self._results.run["format_version"] < 2 and self._results.correction(name)
        ):
            return True
        rows, expected = self._probes[name]
        actual = sample.source.take(rows, sample.columns)
        if sample.scale == "counts":
            actual = np.arcsinh(actual / self._results.model.cofactor)
        is_finite = np.isfinite(expected) & np.isfinite(actual)
        return np.allclose(actual[is_finite], expected[is_finite], rtol=0, atol=_PROBE_TOLERANCE)

    @cached_property
    def _probes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Some ascending rows of each sample, and their stored values."""
        cells = self._results.sampled_cells.groupby("sample").head(_MAX_PROBED_CELLS).sort_values("row")
        rows, values = cells["row"].to_numpy(), cells[list(self._results.marker_columns)].to_numpy()
        return {name: (rows[index], values[index]) for name, index in cells.groupby("sample").indices.items()}


def _iter_nearby_directories(results_directory: Path) -> Iterator[Path]:
    for root in dict.fromkeys([results_directory.absolute().parent, Path.cwd()]):
        yield root
        with suppress(OSError):
            yield from sorted(path for path in root.iterdir() if path.is_dir())
