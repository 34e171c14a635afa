import json

import numpy as np
import pytest
from preprocess_runs import read_events, read_with_flowio, run_preprocess

from benchmarks.preprocess import accuracy
from benchmarks.preprocess.acquisitions import (
    BEAD,
    BEAD_DOUBLET,
    LABELS,
    MASSES,
    NAMES,
    simulate_acquisition,
    write_acquisition,
)
from dgcytof.core.bead_sets import BEAD_SETS
from dgcytof.core.errors import InputError, SettingsError
from dgcytof.export.fcs import write_fcs


def select_columns(masses):
    return [2 + MASSES.index(mass) for mass in masses]


def assert_drift_is_removed(factors, sensitivity, tolerance=0.06):
    """The factor is held over the first and last half window, where a steep drift leaves a few percent."""
    corrected = np.asarray(factors) * sensitivity
    assert np.abs(corrected / np.median(corrected) - 1).max() < tolerance


def test_factors_follow_the_published_formula_on_the_true_beads(pool):
    counts, times = pool.events[pool.truth == BEAD][:, select_columns(BEAD_SETS["eq4"])], pool.events[:, 0]
    smoothed = np.array([np.median(counts[start : start + 21], axis=0) for start in range(len(counts) - 20)])
    slopes = smoothed @ np.median(counts, axis=0) / (smoothed**2).sum(axis=1)
    expected = np.interp(times, times[pool.truth == BEAD][10:-10], slopes)

    result = run_preprocess(pool.path, preprocess={"bead_window": 21})
    events = read_events(result, "pool")
    np.testing.assert_allclose(events["factor"], expected, rtol=1e-5)
    is_kept = events["reason"].isna().to_numpy()
    normalised = np.column_stack([pool.events[:, :2], pool.events[:, 2:] * expected[:, None]])
    np.testing.assert_allclose(read_with_flowio(result.fcs / "pool.fcs"), normalised[is_kept], rtol=1e-5)


@pytest.mark.parametrize(
    ("masses", "option"),
    [
        (BEAD_SETS["eq4"], "auto"),
        (BEAD_SETS["eq6"], "auto"),
        (BEAD_SETS["five-element"], "auto"),
        ((142, 154, 171), "142,154,171"),
    ],
)
def test_each_kind_of_bead_is_found_and_removed_with_its_doublets(tmp_path, masses, option):
    events, truth, sensitivity, _ = simulate_acquisition(6000, 1, masses, 0.12)
    result = run_preprocess(write_acquisition(tmp_path / "a.fcs", events), beads=option)
    table = read_events(result, "a")
    expected = np.select([truth == BEAD, truth == BEAD_DOUBLET], ["bead", "bead doublet"], "")
    np.testing.assert_array_equal(table["reason"].fillna(""), expected)
    assert_drift_is_removed(table["factor"], sensitivity)
    assert list(json.loads((result.directory / "baseline.json").read_text())["counts"]) == list(
        map(str, masses)
    )


def test_a_later_file_joins_a_stored_baseline(pool, tmp_path):
    later = simulate_acquisition(6000, 2, bead_fraction=0.12, sensitivity_range=(0.4, 0.45))
    path = write_acquisition(tmp_path / "later.fcs", later.events)
    first = run_preprocess(pool.path)
    second = run_preprocess(path, baseline=first.directory / "baseline.json")
    together = run_preprocess([pool.path, path])
    for results in ((first, second), (together, together)):
        factors = [
            read_events(result, stem)["factor"]
            for result, stem in zip(results, ("pool", "later"), strict=True)
        ]
        assert_drift_is_removed(np.concatenate(factors), np.append(pool.sensitivity, later.sensitivity), 0.08)
    assert (second.directory / "baseline.json").read_text() == (first.directory / "baseline.json").read_text()
    with pytest.raises(InputError, match="cannot share a baseline"):
        run_preprocess(path, beads="eq6", baseline=first.directory / "baseline.json")
    with pytest.raises(InputError, match="is not a baseline"):
        run_preprocess(path, baseline=pool.key)


def test_shuffled_events_get_the_factors_of_their_times(pool, tmp_path):
    order = np.random.default_rng(0).permutation(len(pool.events))
    result = run_preprocess(write_acquisition(tmp_path / "shuffled.fcs", pool.events[order]))
    expected = read_events(run_preprocess(pool.path), "pool")["factor"].to_numpy()[order]
    np.testing.assert_allclose(read_events(result, "shuffled")["factor"], expected, rtol=1e-6)


@pytest.mark.parametrize("has_time", [True, False])
def test_a_restarted_or_missing_clock_is_replaced_by_event_order(pool, tmp_path, has_time):
    events, first = pool.events.copy(), int(not has_time)
    events[6000:, 0] -= events[6000, 0]
    write_fcs(tmp_path / "a.fcs", events[:, first:], NAMES[first:], LABELS[first:])
    assert_drift_is_removed(read_events(run_preprocess(tmp_path / "a.fcs"), "a")["factor"], pool.sensitivity)


def test_beads_that_absorbed_intercalator_are_found_without_one_of_their_channels(pool, tmp_path):
    events, is_bead = pool.events.copy(), pool.truth == BEAD
    events[np.ix_(is_bead, select_columns([191, 193]))] += np.random.default_rng(0).poisson(
        60, (is_bead.sum(), 2)
    )
    columns = [column for column, name in enumerate(NAMES) if name != "Ho165Di"]
    write_fcs(tmp_path / "a.fcs", events[:, columns], [NAMES[column] for column in columns])
    result = run_preprocess(tmp_path / "a.fcs")
    reasons = read_events(result, "a")["reason"]
    assert set(reasons[is_bead]) == {"bead"} and (reasons.notna() == (pool.truth <= BEAD)).all()
    assert "no channel for bead mass 165" in result.warnings[0]


def test_cells_that_are_barcoded_on_bead_masses_are_not_beads(pool, tmp_path):
    events = pool.events[pool.truth >= 0]
    events[:, select_columns(BEAD_SETS["five-element"])] += 20_000
    with pytest.raises(InputError, match="has no beads"):
        run_preprocess(write_acquisition(tmp_path / "a.fcs", events))


def test_a_file_without_beads_is_named(pool, tmp_path):
    path = write_acquisition(tmp_path / "cells.fcs", pool.events[pool.truth >= 0])
    with pytest.raises(InputError, match=r"cells.fcs: has no beads of masses 140, 151"):
        run_preprocess(path, tmp_path / "out", beads="eq4", key=pool.key)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=r"cells.fcs: has no beads, but other files have"):
        run_preprocess([path, pool.path])
    assert "has no beads" in run_preprocess(path, key=pool.key).warnings[0]
    with pytest.raises(InputError, match="no channel for bead mass 197"):
        run_preprocess(pool.path, beads=[140, 197])
    with pytest.raises(SettingsError, match="--beads eq5 is not allowed"):
        run_preprocess(pool.path, beads="eq5")


def test_a_file_that_was_normalised_already_is_named(pool, tmp_path):
    first = run_preprocess(pool.path)
    with pytest.raises(InputError, match=r"normalised already \(by dgcytof\)"):
        run_preprocess(first.fcs)
    write_fcs(tmp_path / "a.fcs", pool.events, NAMES, LABELS, {"FluidigmNormalized": "True"})
    assert (
        "normalised already (by the instrument's software)" in run_preprocess(tmp_path / "a.fcs").warnings[0]
    )


def test_public_files_agree_with_the_reference_factors(shared_data):
    rows = {row["Data"]: row for row in accuracy.compare_bead_factors(shared_data)}
    assert rows["Finck, his beads"]["Within 1%, %"] > 98
    # One bead more or less in a window moves Finck's median by 0.3%, and his gates were drawn by hand.
    assert rows["Finck, beads found"]["Within 1%, %"] > 80
    for name in ("Finck, beads found", "raw_01.fcs", "raw_cytof.fcs"):
        assert rows[name]["Within 2%, %"] > 94 and rows[name]["Reference beads removed, %"] > 99.9


@pytest.mark.parametrize("name", ["cohort/bcrxl", "gates/bendall_basal", "fcs/130515_C2_stim_CD19-.fcs"])
def test_public_files_of_gated_cells_have_no_beads(shared_data, name):
    with pytest.raises(InputError, match="has no beads of masses"):
        run_preprocess(shared_data / name)
