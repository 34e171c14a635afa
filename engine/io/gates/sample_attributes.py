"""Per-sample attributes of a reference (group and batch), from table columns or a gate sheet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.gates.gate_sheet import find_file_rows
from dgcytof.io.gates.labelled_cells import LabelledCells
from dgcytof.io.metadata.sample_sheet import (
    SampleSheet,
    parse_optional,
)
from dgcytof.io.metadata.spellings import check_spellings
from dgcytof.io.validation_report import ValidationReport

DEFAULT_GROUP_COLUMN = "donor"


def get_sample_groups(
    parts: Sequence[LabelledCells],
    sheet: SampleSheet | None,
    samples: Sequence[str],
    group_column: str | None,
) -> tuple[str, ...] | None:
    """Return the group of each of `samples`.

    Without `group_column`, a `donor` column is used if it has at most one value per sample; a sample with
    no value is then its own group.
    """
    if group_column == "sample":
        return tuple(samples)
    values = _collect_values(parts, sheet, samples, group_column or DEFAULT_GROUP_COLUMN)
    if group_column is None:
        if max(map(len, values)) != 1:
            return None
        return tuple(min(groups, default=sample) for sample, groups in zip(samples, values, strict=True))
    origin = format_list(part.origin for part in parts)
    if not any(values):
        raise InputError(
            f"{origin}: has no column {group_column} to group the samples by, or it is empty. Add it to the "
            f"table; for FCS files, add a sheet with the columns file_name and {group_column} to the paths."
        )
    for sample, groups in zip(samples, values, strict=True):
        if len(groups) != 1:
            raise InputError(
                f"{origin}: sample {sample} has {len(groups)} values in column {group_column}"
                f"{f' ({format_list(sorted(groups))})' if groups else ''}. Give each sample exactly one; "
                "a table names its samples in the column sample."
            )
    return tuple(map(min, values))


def get_sample_batches(
    parts: Sequence[LabelledCells], sheet: SampleSheet | None, samples: Sequence[str]
) -> tuple[str | None, ...] | None:
    """Return the batch of each of `samples` (None if it has none or several), or None if none has one."""
    values = _collect_values(parts, sheet, samples, "batch")
    batches = tuple(min(names) if len(names) == 1 else None for names in values)
    return batches if any(batches) else None


def _collect_values(
    parts: Sequence[LabelledCells], sheet: SampleSheet | None, samples: Sequence[str], column: str
) -> list[set[str]]:
    """Return the distinct non-missing values of `column` for each of `samples`."""
    values: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        if (coded := part.attributes.get(column)) is not None:
            value_count = len(coded.categories)
            for pair in np.unique(part.sample.codes.astype(np.int64) * value_count + coded.codes).tolist():
                values[part.sample.categories[pair // value_count]].add(coded.categories[pair % value_count])
    if sheet is not None:
        file_samples = {path: sample for part in parts for path, sample in part.file_samples.items()}
        rows = find_file_rows(sheet, list(file_samples), ValidationReport())
        for sample, cells in zip(file_samples.values(), rows, strict=True):
            values[sample].add(cells.get(column, ""))
    sample_values = [set(filter(parse_optional, values[sample])) for sample in samples]
    origin = sheet.origin if sheet else format_list(part.origin for part in parts)
    check_spellings(sorted(set().union(*sample_values)), column, origin)
    return sample_values
