"""From the sample sheet's text to the design of a comparison."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list, get_natural_sort_key
from dgcytof.io.metadata.channel_names import clean_text, normalize_name
from dgcytof.io.metadata.sample_sheet import SampleKey, match_rows, read_sample_sheet
from dgcytof.io.metadata.spellings import check_spellings, is_missing_value
from dgcytof.io.stored_results import StoredResults
from dgcytof.io.tables.notation import Notation
from dgcytof.io.validation_report import ValidationReport
from dgcytof.stages.comparison.design import Design, Variable, build_design

logger = logging.getLogger(__name__)

_MAX_NUMBER = 1e100
"""The squares of larger ones may overflow."""
_LABEL_HEADER = re.compile(
    r"(batch|patient|donor|subject|mouse|animal|site|centre|center|plate|run|group|condition|cohort)"
    r"(id|no|nr|number|code)?$"
)
_DONOR_HEADER = re.compile(r"(patient|donor|subject)(id)?")
_BASELINE_LEVEL = re.compile(
    r"(healthy)?(controls?|ctrl|ctl)|ref(erence)?|healthy(donors?)?|h[cd]|un(stim(ulated)?|treated)|basal"
    r"|baseline|wt|wildtype|vehicle|dmso|placebo|mock|sham|naive|normal|pre|before|none|no|false"
)


def read_sample_columns(results: StoredResults, sheet: Any) -> pd.DataFrame:
    """Return the text columns of the run's sample sheet by sample, with those of `sheet` in their stead."""
    samples = results.samples.set_index("sample")
    columns = samples[[*results.sheet_columns, "batch"]].astype(object)
    if sheet is not None:
        report = ValidationReport()
        keys = [
            SampleKey(Path(file) if isinstance(file, str) else None, name, name)
            for name, file in samples["file"].items()
        ]
        rows = match_rows(read_sample_sheet(sheet), keys, report, require_all_rows=False)
        report.raise_problems()
        given = pd.DataFrame([{"batch": row.batch, **row.details} for row in rows if row], samples.index)
        given = given.dropna(axis=1, how="all").astype(object)
        replaced = set(map(normalize_name, given))
        columns = columns[[name for name in columns if normalize_name(name) not in replaced]].join(given)
    is_missing = columns.isna() | columns.map(lambda value: is_missing_value(str(value)))
    return columns.mask(is_missing).dropna(axis=1, how="all")


def build_sheet_design(
    columns: pd.DataFrame,
    by: str,
    baseline: str | None,
    pair: str | None,
    covariates: Sequence[str],
    left_out: dict[str, str],
) -> tuple[Design, list[str], dict[str, str]]:
    """Return the design, its samples, and `left_out` with the reason for each other sample of `columns`."""
    by = _find_column(columns, "--by", by)
    pair = None if pair is None else _find_column(columns, "--pair", pair)
    covariates = list(dict.fromkeys(_find_column(columns, "--covariate", name) for name in covariates))
    if by in (pair, *covariates):
        raise InputError(f"--by {by}: the same column is given to --pair or --covariate. Give it once.")
    left_out = dict(left_out)
    for name in (by, *filter(None, [pair]), *covariates):
        left_out |= dict.fromkeys(columns.index[columns[name].isna()], f"has no value for {name}")
        columns = columns[columns[name].notna()]
        check_spellings(list(columns[name]), name, "the sample sheet")
    if pair and (columns.groupby(pair)[by].nunique() > 1).any():
        is_single = ~columns[pair].duplicated(keep=False)
        is_lost = ~columns[by].isin(columns[by][~is_single]) & bool(_find_texts(list(columns[by])))
        is_single &= ~is_lost  # A group without any pair stays, so that the design is refused with its cause.
        left_out |= dict.fromkeys(columns.index[is_single], f"is the only sample of its {pair}")
        columns = columns[~is_single]
    if columns.empty:
        raise InputError(f"--by {by}: no sample has both counts and a value in each of the given columns.")

    numbers = None if baseline is not None else _parse_numeric_column(columns[by])
    variable = (
        Variable(by, numbers) if numbers is not None else _encode_levels(columns[by], baseline=baseline)
    )
    adjustments = [
        _encode_levels(columns[name])
        if (numbers := _parse_numeric_column(columns[name])) is None
        else Variable(name, numbers)
        for name in covariates
    ]
    try:
        design = build_design(variable, _encode_levels(columns[pair]) if pair else None, adjustments)
    except InputError as error:
        causes = format_list(f"{name} {reason}" for name, reason in left_out.items())
        raise InputError(f"{error} Left out: {causes}." if left_out else str(error)) from None
    return design, list(columns.index), left_out


def check_batches(design: Design, columns: pd.DataFrame) -> None:
    """Refuse a group that is one batch, which its baseline does not share. `columns` follow the design."""
    by = design.by
    if "batch" not in columns or by.name == "batch" or columns["batch"].nunique() < 2:
        return
    batches = [set(columns["batch"][by.values == code].dropna()) for code in range(len(by.levels))]
    for level, own in zip(by.levels[1:], batches[1:], strict=True):
        if own.isdisjoint(batches[0]) and min(len(own), len(batches[0])) == 1:
            raise InputError(
                f"--by {by.name}: it is confounded with batch. {level} is in batch "
                f"{format_list(sorted(own))} and {by.levels[0]} in {format_list(sorted(batches[0]))}, so a "
                "difference may be the batch's. If the batches do not differ, add "
                "compare.ignore_batch=true."
            )


def warn_of_repeated_donors(design: Design, columns: pd.DataFrame) -> None:
    used = {design.by.name, *(variable.name for variable in design.covariates)}
    for name in () if design.pair else columns.columns.difference(used):
        if _DONOR_HEADER.fullmatch(normalize_name(name)) and columns[name].dropna().duplicated().any():
            logger.warning("Samples share a %s, but are tested as independent. Add --pair %s.", name, name)


def _find_column(columns: pd.DataFrame, option: str, name: str) -> str:
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if name in columns or len(matches) == 1:
        return name if name in columns else matches[0]
    available = f"Its columns are {format_list(columns, 30)}" if len(columns.columns) else "The run had none"
    raise InputError(
        f"{option} {name}: the sample sheet has no values in such a column. {available}. To add one, give "
        "a sheet with --samples."
    )


def _parse_numeric_column(column: pd.Series) -> np.ndarray | None:
    """Return None for groups: text, two distinct values, or the numbers of batches, donors and the like."""
    distinct = sorted(set(column))
    if len(distinct) <= 2 or _LABEL_HEADER.search(normalize_name(column.name)):
        return None
    texts = _find_texts(distinct)
    if texts and len(distinct) - len(texts) > max(2, len(texts)):
        raise InputError(
            f"The column {column.name} mixes numbers with text ({format_list(texts)}). Give a sheet with "
            "--samples in which these are numbers or empty, or in which all values are names of groups."
        )
    return None if texts else _parse_numbers(column)


def _find_texts(values: list[str]) -> list[str]:
    """Return the `values` that are a number with neither decimal mark, such as the date 14.03.2024."""
    column = pa.array(values, pa.string())
    invalid_with_point, invalid_with_comma = (
        Notation(mark, is_certain=True).parse(column)[1] for mark in ".,"
    )
    return [values[row] for row in np.intersect1d(invalid_with_point, invalid_with_comma)]


def _parse_numbers(column: pd.Series) -> np.ndarray:
    advice = "Give a sheet with --samples in which all are finite numbers with a decimal point."
    try:
        notation = Notation.infer(column, delimiter=",")
    except ValueError as error:
        raise InputError(
            f"The column {column.name} has {error}, whose comma may mark thousands or decimals. {advice}"
        ) from None
    numbers, _ = notation.parse(pa.array(list(column), pa.string()))
    if len(invalid := column[~(np.abs(numbers) < _MAX_NUMBER)]):
        raise InputError(
            f"The column {column.name} has {invalid.iloc[0]}, unlike its other numbers. {advice}"
        )
    return numbers


def _encode_levels(column: pd.Series, baseline: str | None = None) -> Variable:
    """The baseline comes first. By default it is a level that is named like a control, or else the first."""
    levels = sorted(set(column), key=get_natural_sort_key)
    if baseline is None:
        matches = [level for level in levels if _BASELINE_LEVEL.fullmatch(normalize_name(level))] or levels
    else:
        text = clean_text(baseline)
        matches = [level for level in levels if level == text]
        matches += [level for level in levels if level.casefold() == text.casefold()]
        if not matches:
            raise InputError(
                f"--baseline {baseline}: no sample has that {column.name}. The groups are "
                f"{format_list(levels, 30)}."
            )
    levels = sorted(levels, key=lambda level: level != matches[0])
    codes = {level: code for code, level in enumerate(levels)}
    return Variable(column.name, np.array([codes[value] for value in column]), tuple(levels))
