"""Opens and cross-checks everything that `preprocess` is given, reading no events."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dgcytof.core.bead_sets import BEAD_SETS
from dgcytof.core.errors import InputError, SettingsError
from dgcytof.core.message_formatting import format_list, get_natural_sort_key
from dgcytof.io.baseline_file import read_baseline
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import is_path, open_inputs
from dgcytof.io.metadata.barcode_key import BarcodeKey, read_barcode_key
from dgcytof.io.metadata.channel_names import get_antigen_key, normalize_name
from dgcytof.io.metadata.mass_sheets import parse_mass
from dgcytof.io.metadata.sample_names import assign_sample_names
from dgcytof.io.metadata.sample_sheet import SampleKey
from dgcytof.io.metadata.spillover_sheet import read_spillover_sheet
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.preprocess.spillover import Spillover
from dgcytof.workflows.preprocess.raw_files import RawFile, create_raw_file


class PreprocessOptions(NamedTuple):
    """The command's options. `key` and `spillover` are paths or DataFrames."""

    beads: str = "auto"
    baseline: Path | None = None
    key: Any = None
    spillover: Any = None
    single_stains: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [item for item in self if isinstance(item, Path)]


class OpenedInputs(NamedTuple):
    """`bead_sets` are the masses to look for, by name. Unless `requires_beads`, finding none is no error."""

    files: list[RawFile]
    bead_sets: dict[str, tuple[int, ...]]
    requires_beads: bool
    baseline: dict[int, float] | None
    key: BarcodeKey | None
    spillover: Spillover | None
    single_stains: RawFile | None


def open_all_inputs(
    inputs: Sequence[Any], options: PreprocessOptions, report: ValidationReport
) -> OpenedInputs:
    """Raise one InputError that lists every problem."""
    bead_sets = _parse_bead_option(options.beads)
    compensates = options.spillover is not None or options.single_stains is not None
    if options.spillover is not None and options.single_stains is not None:
        raise SettingsError("--spillover and --single-stains both give the matrix. Remove one.")
    if options.baseline and not bead_sets:
        raise SettingsError("--baseline needs beads, and --beads is none. Remove one.")

    # These often lie in an input directory, where they are not samples.
    named = {os.path.abspath(item) for item in inputs if is_path(item)}
    files = _open_files(
        inputs, [path for path in options.paths if os.path.abspath(path) not in named], report
    )
    baseline, key, spillover, single_stains = None, None, None, None
    with report.collect_errors():
        if options.baseline:
            baseline = read_baseline(options.baseline)
            bead_sets = _match_baseline(baseline, bead_sets, options)
    with report.collect_errors():
        if options.key is not None:
            key = read_barcode_key(options.key, files[0].channels if files else ())
            files = _join_pieces(files, key, report)
    with report.collect_errors():
        spillover = None if options.spillover is None else read_spillover_sheet(options.spillover)
    if options.single_stains:
        stain_files = _open_files([options.single_stains], (), report)
        if len(stain_files) > 1:
            report.add_problem(str(options.single_stains), "holds several files. Give one, of pooled beads.")
        single_stains = next(iter(stain_files), None)
    for file in [*files, *filter(None, [single_stains])]:
        if compensates and file.compensated_by:
            report.add_problem(
                file.origin,
                f"was compensated already ({file.compensated_by}). Give the uncompensated file, or leave out "
                "--spillover and --single-stains.",
            )
    report.raise_problems()
    is_only_step = key is None and not compensates
    requires_beads = bool(bead_sets) and (is_only_step or bool(baseline) or not _is_auto(options.beads))
    return OpenedInputs(files, bead_sets, requires_beads, baseline, key, spillover, single_stains)


def _is_auto(beads: str) -> bool:
    return normalize_name(beads) == "auto"


def _parse_bead_option(text: str) -> dict[str, tuple[int, ...]]:
    if (name := normalize_name(text)) in ("auto", "none"):
        return dict(BEAD_SETS) if name == "auto" else {}
    if name in BEAD_SETS:
        return {name: BEAD_SETS[name]}
    masses = [parse_mass(item) for item in re.findall(r"[^\s,;]+", text)]
    if None in masses or len(set(masses)) < 2:
        raise SettingsError(
            f"--beads {text[:80]} is not allowed. Use auto, none, eq4, eq6, or two or more masses from 75 to "
            "209, such as 140,151,153,165,175."
        )
    return {"custom": tuple(sorted(set(filter(None, masses))))}


def _match_baseline(
    baseline: dict[int, float], bead_sets: dict[str, tuple[int, ...]], options: PreprocessOptions
) -> dict[str, tuple[int, ...]]:
    masses = tuple(sorted(baseline))
    names = [name for name, bead_masses in bead_sets.items() if set(masses) <= set(bead_masses)]
    if not names and not _is_auto(options.beads):
        raise InputError(
            f"{options.baseline}: is for beads of masses {format_list(masses, 10)}, not for --beads "
            f"{options.beads}. Files with different beads cannot share a baseline."
        )
    return {next(iter(names), "custom"): masses}


def _open_files(inputs: Sequence[Any], ignore: Sequence[Path], report: ValidationReport) -> list[RawFile]:
    """Return the files in order of name, so that the order in which they were given changes nothing."""
    problem_count, sources = len(report.problems), []
    for item in open_inputs(inputs, report, False, ignore, split_data_sets=True):
        if not isinstance(item.data, FcsSource):
            if item.directory:
                report.add_note(item.origin, "is not an FCS file, and is skipped")
            else:
                report.add_problem(item.origin, "is not an FCS file. Give the instrument's own files.")
        elif not any(channel.mass for channel in item.data.channels):
            report.add_problem(item.origin, "has no mass channels. preprocess is for mass cytometry files.")
        else:
            sources.append((item.data.select_scale("counts", item.origin, report), item))
    if not sources and len(report.problems) == problem_count:
        report.add_problem(format_list(inputs), "holds no FCS file. Give the instrument's own files.")
    sources.sort(key=lambda pair: (get_natural_sort_key(pair[1].stem), pair[0].path))
    keys = [SampleKey(source.path, item.stem) for source, item in sources]
    names = assign_sample_names(keys, [None] * len(keys), report)
    return [
        create_raw_file(source, name, item.origin)
        for (source, item), name in zip(sources, names, strict=True)
    ]


def _join_pieces(files: list[RawFile], key: BarcodeKey, report: ValidationReport) -> list[RawFile]:
    """Return the pieces of a pool in order of acquisition, each with the channel order of the first."""
    if all(file.started_at for file in files):
        files = sorted(files, key=lambda file: str(file.started_at))
    pieces = []
    for file in files:
        names, expected_names = ([channel.name for channel in item.channels] for item in (file, files[0]))
        if missing := [mass for mass in key.masses if mass not in file.mass_columns]:
            report.add_problem(
                file.origin,
                f"has no channel for mass {format_list(missing, 10)}, which the key {key.origin} uses. Its "
                f"masses are {format_list(sorted(file.mass_columns), 80)}. Give this pool's key.",
            )
        elif sorted(names) != sorted(expected_names):
            differences = sorted(set(names) ^ set(expected_names)) or ["a repeated name"]
            report.add_problem(file.origin, _describe_other_panel(files[0], differences))
        else:
            columns = (
                file.sample.columns if names == expected_names else tuple(map(names.index, expected_names))
            )
            if differences := _list_relabelled_channels(file, columns, files[0]):
                report.add_problem(file.origin, _describe_other_panel(files[0], differences))
            pieces.append(
                replace(file, sample=replace(file.sample, columns=columns), channels=files[0].channels)
            )
    return pieces


def _list_relabelled_channels(file: RawFile, columns: Sequence[int], first: RawFile) -> list[str]:
    pairs = zip((file.channels[column] for column in columns), first.channels, strict=True)
    return [
        pair[0].name
        for pair in pairs
        if pair[0] != pair[1]
        and all(channel.role == "marker" for channel in pair)
        and len({get_antigen_key(channel.name, channel.label) for channel in pair} - {""}) > 1
    ]


def _describe_other_panel(first: RawFile, differences: Sequence[str]) -> str:
    return (
        f"differs from {first.source.path.name} in its channels ({format_list(differences)}), so they are "
        "not pieces of one pool. With --key, run each pool by itself."
    )
