"""Decides which beads a cohort has, and fits each file's normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from operator import ior
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgcytof.core.message_formatting import format_list
from dgcytof.execution.map_reduce import map_items, map_reduce
from dgcytof.execution.partitions import Partition, split_rows
from dgcytof.execution.run_context import RunContext
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.preprocess.beads import MIN_BEAD_COUNT, locate_bead_channels, select_single_beads
from dgcytof.stages.preprocess.drift import (
    NO_NORMALISATION,
    BeadSignal,
    Normalisation,
    compute_baseline,
    fit_normalisation,
    smooth_bead_signal,
)
from dgcytof.workflows.preprocess.inputs import OpenedInputs
from dgcytof.workflows.preprocess.raw_files import RawFile
from dgcytof.workflows.preprocess.scanning import Scanner, TimeRange, merge_time_ranges

_MIN_RECORDED_MASSES = 3
_MIN_ROW_SPAN = 0.8
_MAX_EVENTS_PER_BEAD = 1000


class CohortNormalisation(NamedTuple):
    """The lists are by file. Without beads, `bead_set`, `masses` and `baseline` are empty."""

    bead_set: str
    masses: tuple[int, ...]
    baseline: dict[int, float]
    time_ranges: list[TimeRange | None]
    signals: list[BeadSignal | None]
    files: list[Normalisation]


def normalise_cohort(
    context: RunContext, inputs: OpenedInputs, scratch_directory: Path, report: ValidationReport
) -> CohortNormalisation:
    """Raise InputError unless all files can be normalised, or none has beads and none are required."""
    files, bead_sets = inputs.files, _select_recorded_sets(inputs, report)
    report.raise_problems()
    scanner = Scanner(
        files, list(bead_sets.values()), scratch_directory, context.device.name, context.settings.chunk_size
    )
    partitions = split_rows([file.sample for file in files])
    ranges: dict[Partition, TimeRange | None] = {}
    map_reduce(context, "scan", partitions, Scanner.scan_partitions, [scanner], ior, ranges, True)
    ranges_by_file: list[list[TimeRange | None]] = [[] for _ in files]
    for partition in partitions:
        ranges_by_file[partition.sample_index].append(ranges[partition])
    time_ranges = list(map(merge_time_ranges, ranges_by_file))

    tasks = {
        str(index): Partition(index, 0, file.event_count) for index, file in enumerate(files) if bead_sets
    }
    shared = scanner, time_ranges, context.settings.preprocess.bead_window
    signals_by_set = list(
        zip(*map_items(context, "beads", tasks, _measure_beads, shared).values(), strict=True)
    )
    totals = [sum(signal.bead_count for signal in signals if signal) for signals in signals_by_set]
    if not any(totals):
        _report_no_beads(inputs, bead_sets, report)
        return CohortNormalisation(
            "", (), {}, time_ranges, [None] * len(files), [NO_NORMALISATION] * len(files)
        )

    best = int(np.argmax(totals))
    (name, masses), signals = list(bead_sets.items())[best], list(signals_by_set[best])
    _check_files(inputs, name, masses, signals, report)
    if inputs.baseline:
        baseline = np.array([inputs.baseline[mass] for mass in masses])
    else:
        baseline = compute_baseline([signal for signal in signals if signal])
    fitted = {
        index: fit_normalisation(signal, baseline, locate_bead_channels(files[index].channels, masses))
        for index, signal in enumerate(signals)
        if signal
    }
    normalisations = [
        fitted.get(index) or _borrow_normalisation(fitted, index) for index in range(len(files))
    ]
    levels = inputs.baseline or dict(zip(masses, baseline.tolist(), strict=True))
    return CohortNormalisation(name, masses, levels, time_ranges, signals, normalisations)


def _select_recorded_sets(inputs: OpenedInputs, report: ValidationReport) -> dict[str, tuple[int, ...]]:
    """Return each set's masses that all files record. Only a known set may lack some."""
    recorded_sets = {}
    for name, masses in inputs.bead_sets.items():
        min_count = len(masses) if name == "custom" else min(len(masses), _MIN_RECORDED_MASSES)
        recorded = [set(masses) & file.mass_columns.keys() for file in inputs.files]
        # A file that cannot show these beads is reported later, if the other files have them.
        usable = [item for item in recorded if len(item) >= min_count]
        if usable and len(common := set.intersection(*usable)) >= min_count:
            recorded_sets[name] = tuple(sorted(common))
        elif len(inputs.bead_sets) == 1 and inputs.requires_beads:
            for file, present in zip(inputs.files, recorded, strict=True):
                if missing := [mass for mass in masses if mass not in present]:
                    report.add_problem(
                        file.origin,
                        f"has no channel for bead mass {format_list(missing)}. Give the masses of its beads "
                        "with --beads, or --beads none.",
                    )
    return recorded_sets


def _measure_beads(
    scanner: Scanner, time_ranges: Sequence[TimeRange | None], window: int, task: Partition
) -> list[BeadSignal | None]:
    """Return a file's signal for each set of beads, or None where it has none."""
    time_range, signals = time_ranges[task.sample_index], []
    channels = scanner.files[task.sample_index].channels
    blank_masses = {channel.mass for channel in channels if channel.role in ("bead", "empty")}
    for masses, candidates in zip(scanner.bead_sets, scanner.load_candidates(task.sample_index), strict=True):
        signal = None
        if selection := select_single_beads(candidates, not blank_masses.isdisjoint(masses)):
            beads, max_dna = selection
            spans_file = np.ptp(beads.rows) > _MIN_ROW_SPAN * task.event_count
            has_no_clock = time_range is None or time_range.minimum == time_range.maximum
            has_restarts = time_range is not None and time_range.has_restarts(task.event_count)
            signal = smooth_bead_signal(
                beads, max_dna, bool(has_no_clock or (has_restarts and spans_file)), window
            )
        signals.append(signal)
    return signals


def _describe_absence(file: RawFile) -> str:
    if file.normalised_by:
        return f"was normalised already ({file.normalised_by}), and has no beads left"
    return "has no beads"


def _report_no_beads(
    inputs: OpenedInputs, bead_sets: dict[str, tuple[int, ...]], report: ValidationReport
) -> None:
    for file in inputs.files if inputs.bead_sets else ():
        cause = _describe_absence(file)
        if not file.normalised_by:
            searched = " or ".join(format_list(inputs.bead_sets[name], 10) for name in bead_sets)
            cause += f" of masses {searched}" if bead_sets else ": it lacks the channels of every known bead"
            missing = {
                mass for masses in inputs.bead_sets.values() for mass in masses
            } - file.mass_columns.keys()
            if missing and len(inputs.bead_sets) == 1:
                cause += f", and no channel for {format_list(sorted(missing))}"
        if inputs.requires_beads:
            fix = "Give the raw file, other masses with --beads, or --beads none to skip normalisation."
            report.add_problem(file.origin, f"{cause}. {fix}")
        else:
            report.add_warning(file.origin, f"{cause}, so its counts are left at their present level")
    report.raise_problems()


def _check_files(
    inputs: OpenedInputs,
    name: str,
    masses: Sequence[int],
    signals: Sequence[BeadSignal | None],
    report: ValidationReport,
) -> None:
    unused = [mass for mass in inputs.bead_sets[name] if mass not in masses]
    for file, signal in zip(inputs.files, signals, strict=True):
        if signal and file.normalised_by:
            report.add_warning(
                file.origin,
                f"was normalised already ({file.normalised_by}). It still has its beads, so it is normalised "
                "again, to this run's baseline",
            )
        if missing := [mass for mass in unused if mass not in file.mass_columns]:
            report.add_warning(
                file.origin, f"has no channel for bead mass {format_list(missing)}, so that is not used"
            )
        if signal or not file.event_count:
            continue
        if inputs.key and file.event_count < MIN_BEAD_COUNT * _MAX_EVENTS_PER_BEAD and not file.normalised_by:
            report.add_warning(file.origin, "has too few beads, and takes the factor of the nearest piece")
        else:
            report.add_problem(
                file.origin,
                f"{_describe_absence(file)}, but other files have beads of masses {format_list(masses, 10)}. "
                "Leave it out, or give --beads none to normalise no file.",
            )
    report.raise_problems()


def _borrow_normalisation(fitted: dict[int, Normalisation], index: int) -> Normalisation:
    """Hold the factor at the adjoining end of the nearest piece. Pieces have the same channels."""
    nearest = min(fitted, key=lambda other: abs(other - index))
    factor = fitted[nearest].factors[-1 if nearest < index else 0]
    return Normalisation(True, np.zeros(1), np.array([factor]), fitted[nearest].gate)
