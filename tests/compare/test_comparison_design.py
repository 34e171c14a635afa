"""From a sample sheet's text to a design, or to the reason why there is none."""

import numpy as np
import pandas as pd
import pytest

from dgcytof.core.errors import InputError
from dgcytof.workflows.compare.sheet import build_sheet_design, check_batches

COLUMNS = {
    "condition": "stim Ref stim Ref stim Ref stim Ref",
    "patient": "1 1 2 2 3 3 4 4",
    "disease": "ill ill ill ill well well well well",
    "batch": "1 2 1 2 1 2 1 2",
    "site": "1 1 2 2 3 3 1 2",
    "age": "30 30 41,5 41,5 52 52 63 63",
    "dose": "0 1 10 0 1 10 0 1",
    "arm": "a b a b c d c d",
    "tube": "a b c d e f g h",
    "outlier": "x x x x x x x y",
    "constant": "x x x x x x x x",
    "weight": "60 61 unknown 70 80 82 90 55",
    "yield": "1,000 2,500 300 1,000 2,500 300 1,000 300",
    "typo": "ctrl Ctrl stim stim ctrl ctrl stim stim",
}
SHEET = pd.DataFrame({name: text.split() for name, text in COLUMNS.items()}, list("ABCDEFGH"), dtype=object)


def build(by, baseline=None, pair=None, covariates=(), sheet=SHEET):
    return build_sheet_design(sheet, by, baseline, pair, covariates, {})


@pytest.mark.parametrize(
    ("by", "baseline", "expected"),
    [
        ("condition", None, ["stim vs Ref"]),
        ("Condition", "STIM", ["Ref vs stim"]),
        ("disease", None, ["well vs ill"]),
        ("dose", None, ["per unit of dose"]),
        ("dose", "0", ["1 vs 0", "10 vs 0"]),
        ("site", None, ["2 vs 1", "3 vs 1"]),
    ],
)
def test_contrasts(by, baseline, expected):
    assert build(by, baseline)[0].contrasts == expected


def test_covariates_are_numbers_unless_they_number_groups():
    age, site = build("condition", covariates=["age", "site"])[0].covariates
    assert age.values[::2].tolist() == [30, 41.5, 52, 63] and site.levels == ("1", "2", "3")


@pytest.mark.parametrize(
    "texts",
    [
        ["0.5", "1,500", "12,500.75", "2"],
        ["0,5", "1.500", "12.500,75", "2"],
        ["0,5", "1\u00a0500", "12\u00a0500,75", "2"],
    ],
)
def test_numbers_may_have_thousands_marks(texts):
    assert (
        build("dose", sheet=SHEET.assign(dose=texts * 2))[0].by.values.tolist()
        == [0.5, 1500, 12500.75, 2] * 2
    )


@pytest.mark.parametrize("text", ["2,5", "inf", "1e200"])
def test_a_number_in_another_notation_is_named(text):
    with pytest.raises(InputError, match=f"dose has {text}, unlike"):
        build("dose", sheet=SHEET.assign(dose=["0.5", "1.5", text, "3"] * 2))


def test_dates_with_dots_are_groups():
    dates = [f"{day}.03.2024" for day in range(14, 18)]
    assert build("dose", sheet=SHEET.assign(dose=dates * 2))[0].by.levels == tuple(dates)


def test_pairs_are_blocks_or_else_units():
    paired, nested = (build(by, pair="patient")[0] for by in ("condition", "disease"))
    assert paired.is_paired and paired.blocks[paired.units].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert not nested.is_paired and nested.units.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_sample_without_a_value_takes_its_partner_with_it():
    sheet = SHEET.assign(condition=[np.nan, *SHEET["condition"][1:]])
    _, samples, left_out = build("condition", pair="patient", sheet=sheet)
    assert samples == list("CDEFGH")
    assert left_out == {"A": "has no value for condition", "B": "is the only sample of its patient"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "outlier"}, "only one sample in y"),
        ({"by": "constant"}, r"same value \(x\)"),
        ({"by": "condition", "covariates": ["age", "batch"]}, r"confounded with batch \("),
        ({"by": "condition", "pair": "batch"}, "only one batch"),
        ({"by": "condition", "pair": "tube"}, "nothing is paired"),
        ({"by": "arm", "pair": "patient"}, "share no patient with the baseline"),
        ({"by": "condition", "pair": "patient", "covariates": ["condition"]}, "Give it once"),
        ({"by": "dose", "covariates": ["arm", "patient", "site"]}, "no residual degree|confounded with arm"),
        ({"by": "condition", "baseline": "placebo"}, "The groups are Ref, stim"),
        ({"by": "sex"}, "Its columns are condition, patient"),
        ({"by": "weight"}, r"mixes numbers with text \(unknown\)"),
        ({"by": "yield"}, "thousands or decimals"),
        ({"by": "typo"}, "'ctrl' and 'Ctrl'"),
    ],
)
def test_a_design_that_cannot_be_estimated_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        build(**arguments)


def test_a_condition_that_equals_the_stated_batch_is_refused():
    check_batches(build("disease")[0], SHEET)
    check_batches(build("batch")[0], SHEET)
    with pytest.raises(InputError, match="stim is in batch 1 and Ref in 2"):
        check_batches(build("condition")[0], SHEET)
