"""Fits the debarcoder to events from all through a pool, and checks that the key fits them."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.execution.map_reduce import map_items
from dgcytof.execution.partitions import Partition
from dgcytof.execution.run_context import RunContext
from dgcytof.io.metadata.barcode_key import BarcodeKey
from dgcytof.io.validation_report import ValidationReport
from dgcytof.kernels.preprocessing import BarcodeModel
from dgcytof.stages.preprocess.barcode_patterns import find_clear_patterns
from dgcytof.stages.preprocess.barcodes import fit_barcode_model
from dgcytof.stages.preprocess.drift import Normalisation
from dgcytof.stages.preprocess.event_operations import compute_factors, compute_signals, screen_events
from dgcytof.stages.sampling import spread_runs
from dgcytof.workflows.preprocess.raw_files import RawFile
from dgcytof.workflows.preprocess.scanning import TimeRange

_MIN_FIT_EVENTS = 100_000
_FIT_EVENTS_PER_BARCODE = 2000
_MAX_FIT_EVENTS = 500_000
_CHECKED_EVENTS = 20_000
_MIN_BARCODED_SHARE = 0.1
_MIN_KNOWN_SHARE = 0.005
_MAX_UNKNOWN_SHARE = 0.1
_MAX_COMPOSITION_DISTANCE = 0.1


def fit_debarcoder(
    context: RunContext,
    files: Sequence[RawFile],
    normalisations: Sequence[Normalisation],
    key: BarcodeKey,
    report: ValidationReport,
) -> BarcodeModel:
    fit_count = min(_MAX_FIT_EVENTS, max(_MIN_FIT_EVENTS, _FIT_EVENTS_PER_BARCODE * len(key.samples)))
    rate = min(1, fit_count / max(1, sum(file.event_count for file in files)))
    tasks = {
        str(index): Partition(index, 0, round(file.event_count * rate)) for index, file in enumerate(files)
    }
    shared = files, normalisations, key.masses
    signals = np.hstack(list(map_items(context, "debarcode", tasks, _sample_signals, shared).values()))
    with context.timer("debarcode"):
        _check_key(signals[:, :: signals.shape[1] // _CHECKED_EVENTS + 1].T, key, report)
        default_cutoff = context.settings.preprocess.cutoff
        cutoffs = np.where(
            np.isnan(key.cutoffs), np.nan if default_cutoff is None else default_cutoff, key.cutoffs
        )
        return fit_barcode_model(np.ascontiguousarray(signals), key.codes, cutoffs)


def check_pieces(
    files: Sequence[RawFile],
    time_ranges: Sequence[TimeRange | None],
    counts: np.ndarray,
    report: ValidationReport,
) -> None:
    """Check that the files are one pool. `counts` are their kept events by sample.

    Two pools with one key would be mixed sample by sample. They differ in date and in their samples' shares.
    """
    largest = int(counts.sum(axis=1).argmax())
    reference, totals = files[largest], counts.sum(axis=1, keepdims=True).clip(1)
    shares = counts / totals
    distances = np.abs(shares - shares[largest]).sum(axis=1) / 2
    noise = np.sqrt(counts.shape[1] / totals[:, 0])
    first_copies: dict[object, RawFile] = {}
    for file, time_range, distance in zip(files, time_ranges, distances - noise, strict=True):
        differences = []
        if distance > _MAX_COMPOSITION_DISTANCE:
            differences.append("has the samples in other proportions")
        if (
            file.started_at
            and reference.started_at
            and abs(file.started_at - reference.started_at) > timedelta(1)
        ):
            differences.append("was acquired on another day")
        text = f"{' and '.join(differences)} than {reference.source.path.name}"
        fix = "With --key, run each pool by itself, and give the first run's baseline.json to the others"
        if len(differences) > 1:
            report.add_problem(file.origin, f"{text}, so it is another pool. {fix}.")
        elif differences:
            report.add_warning(file.origin, f"{text}, but is joined to it as a piece of one pool. {fix}")
        if (
            time_range
            and (first := first_copies.setdefault((file.event_count, time_range), file)) is not file
        ):
            report.add_warning(
                file.origin,
                f"has the same event times as {first.source.path.name}, so its cells may be there twice",
            )
    report.raise_problems()


def _sample_signals(
    files: Sequence[RawFile], normalisations: Sequence[Normalisation], masses: Sequence[int], task: Partition
) -> np.ndarray:
    """Return the barcode signals (masses x cells) among `task.event_count` events of a file."""
    file, normalisation, backend = files[task.sample_index], normalisations[task.sample_index], CpuBackend()
    rows = spread_runs(file.event_count, max(task.event_count, 1))
    events = file.take_events(rows)
    factors = compute_factors(backend, normalisation, events, file.time_column, rows)
    is_cell = screen_events(backend, events, factors, file.is_mass, normalisation.gate) == 0
    columns = np.array([file.mass_columns[mass] for mass in masses], np.int32)
    return compute_signals(backend, events, factors, columns)[:, is_cell]


def _check_key(signals: np.ndarray, key: BarcodeKey, report: ValidationReport) -> None:
    """Compare the key with the barcodes that the events show by themselves."""
    prefix = f"{key.origin}: the key does not fit the events"
    masses = format_list(key.masses, 12)
    if not len(signals):
        raise InputError(
            f"{key.origin}: the inputs have no cells to debarcode. Check that they are the pool."
        )
    patterns, sizes = np.unique(find_clear_patterns(signals), return_counts=True)
    if sizes.sum() < _MIN_BARCODED_SHARE * len(signals):
        raise InputError(f"{prefix}, which show no barcode in masses {masses}. Give this pool's key.")
    positive_counts, key_counts = np.bitwise_count(patterns), key.codes.sum(axis=1)
    events_by_count = np.bincount(positive_counts, sizes, len(key.masses) + 1)
    is_known = np.isin(patterns, key.codes @ (1 << np.arange(len(key.masses))))
    if events_by_count[np.unique(key_counts)].sum() < events_by_count.max() / 4:
        raise InputError(
            f"{prefix}: most have {events_by_count.argmax()} positive channels among masses {masses}, and "
            f"its barcodes have {format_list(np.unique(key_counts))}. Give this pool's key."
        )
    is_unknown = ~is_known & np.isin(positive_counts, key_counts)
    unknown = [
        "+".join(str(mass) for bit, mass in enumerate(key.masses) if pattern >> bit & 1)
        for pattern in patterns[is_unknown][np.argsort(-sizes[is_unknown], kind="stable")]
    ]
    if sizes[is_known].sum() < _MIN_KNOWN_SHARE * sizes.sum():
        raise InputError(
            f"{prefix}, which have other barcodes ({format_list(unknown)}). Give this pool's key."
        )
    if (unknown_share := sizes[is_unknown].sum() / sizes.sum()) > _MAX_UNKNOWN_SHARE:
        report.add_warning(
            key.origin, f"lacks barcodes that {unknown_share:.0%} of the cells have: {format_list(unknown)}"
        )
