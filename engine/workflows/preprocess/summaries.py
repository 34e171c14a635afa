"""The small outputs of `preprocess`: the baseline, the tables by sample, input and barcode, and the page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dgcytof.execution.run_context import RunContext
from dgcytof.io.baseline_file import write_baseline
from dgcytof.io.metadata.barcode_key import BarcodeKey
from dgcytof.io.metadata.channel_names import normalize_name
from dgcytof.io.metadata.sample_sheet import COLUMNS, FILE_COLUMN, ID_COLUMN
from dgcytof.io.result_files import SAMPLES
from dgcytof.io.safe_text import transpose_rows, write_csv
from dgcytof.io.validation_report import ValidationReport
from dgcytof.kernels.preprocessing import REASONS, BarcodeModel
from dgcytof.stages.preprocess.event_rate import find_rate_anomalies
from dgcytof.workflows.preprocess.assignment import Assigner, EventCounts
from dgcytof.workflows.preprocess.inputs import OpenedInputs
from dgcytof.workflows.preprocess.normalisation import CohortNormalisation
from dgcytof.workflows.preprocess.raw_files import RawFile
from dgcytof.workflows.preprocess.result import BARCODES, BASELINE, FILES
from dgcytof.workflows.preprocess.writing import OutputSample

Row = dict[str, Any]


def write_summaries(
    context: RunContext,
    directory: Path,
    inputs: OpenedInputs,
    assigner: Assigner,
    samples: Sequence[OutputSample],
    counts: EventCounts,
    report: ValidationReport,
) -> list[str]:
    """Write to `directory`. Log the run's warnings, and return them."""
    files, normalisation = inputs.files, assigner.normalisation
    sample_rows = _build_sample_rows(samples, inputs.key, files[0].sample.name)
    file_rows = _build_file_rows(files, normalisation, counts)
    barcode_rows = _build_barcode_rows(samples, assigner.model, counts) if assigner.model else []
    write_baseline(directory / BASELINE, normalisation.baseline)
    write_csv(directory / SAMPLES, transpose_rows(sample_rows) or {"file_name": [], "sample_id": []})
    write_csv(directory / FILES, transpose_rows(file_rows))
    if barcode_rows:
        write_csv(directory / BARCODES, transpose_rows(barcode_rows))

    anomalies = {index: find_rate_anomalies(rates) for index, rates in sorted(counts.rates.items())}
    for index in filter(anomalies.get, anomalies):
        kinds = " and ".join(sorted({f"a {anomaly.kind}" for anomaly in anomalies[index]}))
        report.add_warning(files[index].origin, f"its event rate shows {kinds}; no event is removed for that")
    warnings = report.notes
    report.log_notes()
    if not context.settings.report.enabled:
        return warnings

    with context.timer("report"):
        from dgcytof.report.preprocessing import Acquisition, PoolSummary, write_preprocessing_page

        spans = [item and (item.minimum, item.maximum) for item in normalisation.time_ranges]
        columns = zip(file_rows, spans, normalisation.signals, normalisation.files, strict=True)
        acquisitions = [
            Acquisition(*fields, counts.rates.get(index), anomalies.get(index, []))
            for index, fields in enumerate(columns)
        ]
        pool = PoolSummary(barcode_rows, counts.separations) if barcode_rows else None
        beads = normalisation.bead_set, normalisation.masses
        write_preprocessing_page(directory, acquisitions, *beads, pool, inputs.spillover, warnings)
    return warnings


def _build_sample_rows(samples: Sequence[OutputSample], key: BarcodeKey | None, pool_name: str) -> list[Row]:
    """A pool was stained and acquired together, so it is a batch unless the key states one."""
    reserved = {normalize_name(name) for name in (*FILE_COLUMN, *ID_COLUMN, "events")}
    details = {
        f"key_{name}" if normalize_name(name) in reserved else name: values
        for name, values in (key.details if key else {}).items()
    }
    batch_names = {normalize_name(name) for name in ("batch", *COLUMNS["batch"])}
    if key and batch_names.isdisjoint(map(normalize_name, details)):
        details = {"batch": [pool_name] * len(samples), **details}
    return [
        {"file_name": sample.path.name, "sample_id": sample.name}
        | {name: values[index] for name, values in details.items()}
        | {"events": sample.event_count}
        for index, sample in enumerate(samples)
        if sample.event_count
    ]


def _build_file_rows(
    files: Sequence[RawFile], normalisation: CohortNormalisation, counts: EventCounts
) -> list[Row]:
    rows = []
    for index, (file, fitted) in enumerate(zip(files, normalisation.files, strict=True)):
        removed, factors = counts.removed[index].tolist(), np.sort(fitted.factors)
        rows.append(
            {
                "file_name": file.source.path.name,
                "events": file.event_count,
                "kept": file.event_count - sum(removed),
            }
            | {reason.replace(" ", "_"): count for reason, count in zip(REASONS, removed, strict=True)}
            | {
                f"{name}_factor": round(float(factors[position]), 4)
                for name, position in (("min", 0), ("median", len(factors) // 2), ("max", -1))
            }
        )
    return rows


def _build_barcode_rows(
    samples: Sequence[OutputSample], model: BarcodeModel, counts: EventCounts
) -> list[Row]:
    """`preliminary` counts the events that are nearest to a barcode, and `yield` is the share kept."""
    rows = []
    for sample, cutoff, histogram in zip(samples, model.cutoffs.tolist(), counts.separations, strict=True):
        preliminary = int(histogram.sum())
        rows.append(
            {
                "sample_id": sample.name,
                "cutoff": round(cutoff, 4),
                "preliminary": preliminary,
                "kept": sample.event_count,
                "yield": round(sample.event_count / max(preliminary, 1), 4),
            }
        )
    return rows
