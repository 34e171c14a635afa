import itertools

import numpy as np
import pandas as pd
import pytest
from preprocess_runs import read_events, read_with_flowio, run_preprocess

from benchmarks.preprocess import accuracy
from benchmarks.preprocess.acquisitions import (
    LABELS,
    NAMES,
    simulate_acquisition,
    write_acquisition,
    write_key,
)
from benchmarks.preprocess.pools import DESIGNS, PoolDesign, list_codes, simulate_pool
from dgcytof.core.errors import InputError
from dgcytof.export.fcs import write_fcs
from dgcytof.io.fcs.source import open_fcs
from dgcytof.stages.preprocess import yield_curve_rule
from dgcytof.stages.preprocess.barcode_patterns import is_still_barcoded, select_barcode_columns


def check_file_is_barcoded(path):
    source = open_fcs(path)
    values = source.read_stored(0, source.events)
    return is_still_barcoded([values[:, column] for column in select_barcode_columns(source.channels)])


@pytest.mark.parametrize("name", DESIGNS)
def test_no_more_events_are_wrong_than_by_the_published_rule_at_equal_yield(tmp_path, name):
    pool = simulate_pool(DESIGNS[name], 15_000, seed=7)
    labels = accuracy.debarcode_pool(pool, tmp_path)
    correct_count, assigned_count = (labels == pool.truth).sum(), (labels >= 0).sum()
    assert correct_count > 0.95 * (pool.truth >= 0).sum()
    assert assigned_count - correct_count <= accuracy.count_published_errors(pool, assigned_count)


def test_barcodes_may_differ_in_their_number_of_positives(tmp_path):
    codes = np.array(list(itertools.product([False, True], repeat=4))[1:])
    pool = simulate_pool(PoolDesign(doublet_fraction=0, debris_fraction=0), 6000, 0, codes)
    labels = accuracy.debarcode_pool(pool, tmp_path)
    assert (labels == pool.truth).mean() > 0.99 and not ((labels >= 0) & (labels != pool.truth)).any()


def test_a_stated_cutoff_decides_alone_and_the_key_overrides_the_setting(pool):
    key = pd.read_csv(pool.key).assign(cutoff=[0.9] + [None] * 19)
    everything = read_events(run_preprocess(pool.path, key=pool.key, preprocess={"cutoff": 0.0}), "pool")
    result = run_preprocess(pool.path, key=key, preprocess={"cutoff": 0.1})
    is_expected = everything["separation"] >= np.where(everything["sample"] == "S0", 0.9, 0.1)
    pd.testing.assert_series_equal(
        read_events(result, "pool")["sample"].dropna(), everything["sample"][is_expected]
    )
    assert pd.read_csv(result.directory / "barcodes.csv")["cutoff"].tolist() == [0.9] + [0.1] * 19


def test_pieces_are_joined_in_order_with_one_clock_and_one_channel_order(pool, tmp_path):
    first, second = pool.events[:7000], pool.events[7000:].copy()
    second[:, 0] -= first[-1, 0]
    write_acquisition(tmp_path / "run_9.fcs", first)
    write_fcs(tmp_path / "run_10.fcs", second[:, ::-1], NAMES[::-1], LABELS[::-1])
    joined, whole = (run_preprocess(inputs, key=pool.key, beads="none") for inputs in (tmp_path, pool.path))
    assert len(read_events(joined, "run_10")) == len(second) and not joined.warnings
    for name in whole.samples["file_name"]:
        np.testing.assert_allclose(
            *(read_with_flowio(item.fcs / name) for item in (joined, whole)), rtol=1e-6
        )


def test_a_last_piece_with_too_few_beads_takes_the_adjoining_factor(pool, tmp_path):
    paths = [
        write_acquisition(tmp_path / f"{name}.fcs", events)
        for name, events in zip("ab", np.split(pool.events, [11_900]), strict=True)
    ]
    result = run_preprocess(paths, key=pool.key)
    assert set(read_events(result, "b")["factor"]) == {read_events(result, "a")["factor"].iloc[-1]}
    assert result.removed["bead"] + result.removed["bead doublet"] == (pool.truth < -3).sum()


def test_two_pools_with_one_key_are_not_mixed(pool, tmp_path):
    other = simulate_acquisition(3000, 3, design=PoolDesign(absent_count=10))
    write_acquisition(tmp_path / "a.fcs", pool.events, date="01-Mar-2024", btim="10:00:00")
    write_acquisition(tmp_path / "b.fcs", other.events, date="08-Mar-2024", btim="10:00:00")
    with pytest.raises(InputError, match=r"b\.fcs: .*another pool"):
        run_preprocess(tmp_path, key=pool.key)
    write_fcs(tmp_path / "b.fcs", other.events[:, :-1], NAMES[:-1], LABELS[:-1])
    with pytest.raises(InputError, match=r"differs from a.fcs in its channels \(Bi209Di\)"):
        run_preprocess(tmp_path, key=pool.key)


@pytest.mark.parametrize(
    ("codes", "masses", "message"),
    [
        (list_codes(6, 3), (102, 104, 105, 106, 108, 113), "no channel for mass 113"),
        (list_codes(6, 2), (102, 104, 105, 106, 108, 110), "most have 3 positive channels"),
        (list_codes(2, 1), (191, 193), "show no barcode"),
    ],
)
def test_a_key_that_does_not_fit_is_refused_with_the_cause(pool, tmp_path, codes, masses, message):
    with pytest.raises(InputError, match=message):
        run_preprocess(pool.path, key=write_key(tmp_path / "key.csv", codes, masses))


def test_samples_that_the_key_omits_are_not_given_to_others(pool, tmp_path):
    result = run_preprocess(pool.path, key=write_key(tmp_path / "key.csv", pool.codes[:4]))
    events = read_events(result, "pool")
    assert set(events["reason"][pool.truth >= 4]) == {"unknown barcode"}
    assert result.kept_count == pytest.approx(np.isin(pool.truth, range(4)).sum(), rel=0.01)
    assert "lacks barcodes" in result.warnings[0]


def test_a_pool_is_still_barcoded_and_its_samples_are_not(pool, tmp_path):
    result = run_preprocess(pool.path, key=pool.key, preprocess={"cutoff": 0.0})
    assert check_file_is_barcoded(pool.path)
    assert check_file_is_barcoded(
        write_acquisition(tmp_path / "two.fcs", pool.events[np.isin(pool.truth, [0, 1])])
    )
    assert not any(map(check_file_is_barcoded, result.fcs.iterdir()))


def test_only_the_public_pools_are_still_barcoded(shared_data):
    assert check_file_is_barcoded(shared_data / "raw/debarcode/zunder.fcs")
    assert check_file_is_barcoded(shared_data / "fcs/SPL_a_cells.fcs")
    patterns = "cohort/bcrxl/*.fcs", "fcs/1305*", "fcs/Gates*", "fcs/raw*", "raw/spillover/*.fcs"
    paths = [path for pattern in patterns for path in shared_data.glob(pattern)]
    assert len(paths) > 20 and not any(map(check_file_is_barcoded, paths))


def test_public_pools_agree_with_the_reference_at_no_lower_yield(shared_data):
    for row in accuracy.compare_barcode_calls(shared_data):
        assert row["Agreement, %"] > 99.9 and row["Yield, %"] >= row["Reference yield, %"]


def test_public_samples_with_two_to_five_positives_are_recovered_from_their_pool(shared_data, tmp_path):
    row = accuracy.split_repooled_samples(shared_data, tmp_path)
    assert row["Agreement, %"] > 99.9 and row["Yield, %"] > 95


def test_the_published_rule_gives_the_reference_calls(shared_data):
    directory = shared_data / "raw/debarcode"
    key, reference = (
        pd.read_csv(directory / "key.csv", index_col=0),
        pd.read_parquet(directory / "sample_ff_calls.parquet"),
    )
    signals = np.arcsinh(accuracy.read_values(directory / "sample_ff.fcs").astype(np.float64) / 5)
    calls = yield_curve_rule.call_preliminary_codes(signals, key.to_numpy(bool))
    labels = yield_curve_rule.apply_cutoffs(
        signals, calls, yield_curve_rule.estimate_cutoffs(calls, len(key))
    )
    np.testing.assert_array_equal(labels, key.index.get_indexer(reference["call"].astype(object)))

    events = read_events(run_preprocess(directory / "sample_ff.fcs", key=key), "sample_ff")
    np.testing.assert_allclose(
        events["separation"][labels >= 0], reference["separation"][labels >= 0], atol=0.005
    )
