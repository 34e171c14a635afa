"""The cohort's bounded samples of cells, and the seeded choices of rows behind them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.cells import NONE, Cells, Labels, Status
from dgcytof.stages import cohort_summary
from dgcytof.stages.cell_groups import CellGroups
from dgcytof.stages.cohort_summary import CohortSampler, compute_pool_offsets
from dgcytof.stages.sampling import (
    KEY_RANGE,
    allocate_quotas,
    compute_cell_keys,
    compute_sample_seed,
    spread_rows,
    spread_runs,
)

MAX_NOVELTY = 0.95


def simulate_labelled_cells(sample_sizes, seed):
    """Each cell's one marker value is its index. A class of 0.5% stands for a rare population."""
    rng, count = np.random.default_rng(seed), sum(sample_sizes)
    best_match = rng.choice(4, count, p=[0.8, 0.15, 0.045, 0.005]).astype(np.int16)
    status = rng.choice([Status.KNOWN, Status.UNGATED, Status.WITHHELD], count, p=[0.8, 0.15, 0.05])
    population = np.where(status == Status.KNOWN, best_match, np.int16(NONE))
    scores, no_reason = rng.random((3, count), np.float32), np.zeros(count, np.uint8)
    labels = Labels(
        *scores,
        best_match,
        (best_match + 1) % 4,
        population,
        np.full(count, NONE, np.int16),
        status.astype(np.uint8),
        no_reason,
    )
    samples = np.arange(len(sample_sizes), dtype=np.int32).repeat(sample_sizes)
    rows = np.concatenate([np.arange(size, dtype=np.uint32) for size in sample_sizes])
    keys, values = rng.integers(0, 2**32, count, np.uint32), np.arange(count, dtype=np.float32)[:, None]
    return Cells(samples, rows, keys, values, np.full(count, NONE, np.int16), labels)


def create_sampler(sample_sizes, pool_size):
    offsets = compute_pool_offsets(np.array(sample_sizes), np.full(len(sample_sizes), 1 - MAX_NOVELTY))
    return CohortSampler("label", CellGroups(tuple("abcd")), 1, MAX_NOVELTY, pool_size, offsets)


def summarise(sampler, cells, seen=None):
    seen = seen or sampler.create_summary().sizes
    return sampler.summarise_cells(CpuBackend(), cells, cells.values.__getitem__, seen)


def find_outliers(cells):
    return (cells.labels.novelty > np.float32(MAX_NOVELTY)) & (cells.labels.status != Status.WITHHELD)


@given(st.lists(st.integers(0, 500), min_size=1, max_size=8), st.integers(8, 2000))
def test_quotas_equal_a_search_for_the_limit(sizes, total):
    limit = max(limit for limit in range(501) if np.minimum(sizes, limit).sum() <= total)
    assert allocate_quotas(np.array(sizes), total).tolist() == np.minimum(sizes, limit).tolist()


@given(st.integers(0, 1000), st.lists(st.integers(1, 9000), min_size=1, max_size=4), st.integers(1, 12))
def test_partitions_merge_order_and_trimming_change_nothing(seed, sample_sizes, task_count):
    cells, sampler = simulate_labelled_cells(sample_sizes, seed), create_sampler(sample_sizes, 100)
    rng, merged, expected = np.random.default_rng(seed), sampler.create_summary(), summarise(sampler, cells)
    tasks = np.split(np.arange(len(cells)), np.sort(rng.integers(0, len(cells), task_count - 1)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cohort_summary, "_MAX_UNTRIMMED_CELLS", 3000)
        for index in rng.permutation(task_count):
            seen = merged.sizes if rng.random() < 0.5 else None
            merged = sampler.merge_summaries(merged, summarise(sampler, cells.take(tasks[index]), seen))
    for select in (sampler.select_pool, sampler.select_by_group):
        (actual_cells, actual_weights), (expected_cells, expected_weights) = select(merged), select(expected)
        np.testing.assert_array_equal(actual_cells.values, expected_cells.values)
        np.testing.assert_array_equal(actual_weights, expected_weights)
    counts = np.zeros((len(sample_sizes), len(sampler.groups)), int)
    np.add.at(counts, (cells.sample, sampler.groups.encode_labels(cells.labels)), 1)
    np.testing.assert_array_equal(sampler.get_count_matrix(merged, len(sample_sizes)), counts)


def test_weights_are_unbiased_and_the_pool_favours_unusual_cells():
    sample_sizes, ratios = [150_000, 50_000], []
    sampler = create_sampler(sample_sizes, 3000)
    for seed in range(10):
        cells = simulate_labelled_cells(sample_sizes, seed)
        summary = summarise(sampler, cells)
        (pool, pool_weights), (sampled, weights) = (
            sampler.select_pool(summary),
            sampler.select_by_group(summary),
        )
        assert find_outliers(pool).all() and np.median(pool.labels.novelty) > 0.98
        np.testing.assert_allclose(
            np.bincount(sampled.labels.status, weights), np.bincount(cells.labels.status)
        )
        by_sample = np.bincount(pool.sample, pool_weights) / np.bincount(cells.sample[find_outliers(cells)])
        ratios.append([*by_sample, *np.bincount(sampled.sample, weights) / sample_sizes])
    # One estimate has a standard error of at most 4%, so the mean of ten has 1.3%.
    np.testing.assert_allclose(np.mean(ratios, axis=0), 1, atol=0.03)


def test_the_pool_and_a_merged_summary_are_bounded(monkeypatch):
    monkeypatch.setattr(cohort_summary, "_MAX_UNTRIMMED_CELLS", 20_000)
    sampler = create_sampler([10_000] * 60, 1000)
    total, sizes = sampler.create_summary(), []
    for index in range(60):
        cells = simulate_labelled_cells([10_000], index)
        total = sampler.merge_summaries(
            total, summarise(sampler, replace(cells, sample=cells.sample + index))
        )
        sizes.append(sum(map(len, total.cells)))
    assert len(sampler.select_pool(total)[0]) == pytest.approx(1000, abs=4 * 1000**0.5)
    assert max(sizes) < 20_000 + 6 * 1.1 * cohort_summary.CELLS_PER_GROUP + 1000


def test_neither_a_small_sample_nor_a_rare_class_is_crowded_out():
    sample_sizes = [1_000_000, 10_000]
    cells, sampler = simulate_labelled_cells(sample_sizes, 0), create_sampler(sample_sizes, 2000)
    pool, _ = sampler.select_pool(summarise(sampler, cells))
    # With 1% of the cells, it gets about sqrt(1%) of a class that the pool cannot hold whole.
    assert np.mean(pool.sample[pool.labels.population == 0] == 1) > 0.05
    rare_counts = [np.sum(find_outliers(item) & (item.labels.population == 3)) for item in (pool, cells)]
    assert rare_counts[0] == rare_counts[1] > 100


@given(st.integers(0, 2**31), st.integers(0, 3000), st.text(), st.integers(0, 2**31 - 1))
def test_a_key_depends_only_on_the_seed_the_sample_name_and_the_row(start, offset, name, seed):
    rows = np.arange(start, start + 3000, dtype=np.uint32)
    own_seed, *other_seeds = (
        np.uint32(compute_sample_seed(*pair)) for pair in [(seed, name), (seed, name + "x"), (seed + 1, name)]
    )
    keys = compute_cell_keys(own_seed, rows)
    np.testing.assert_array_equal(
        compute_cell_keys(np.full(3000 - offset, own_seed), rows[offset:]), keys[offset:]
    )
    assert len(set(keys)) == len(keys) and kstest(keys / KEY_RANGE, "uniform").pvalue > 1e-5
    for other_seed in other_seeds:
        assert abs(np.corrcoef(keys, compute_cell_keys(other_seed, rows))[0, 1]) < 0.08


@pytest.mark.parametrize("spread", [spread_rows, spread_runs])
@given(st.integers(0, 10**10), st.integers(1, 30_000))
def test_spread_rows_are_distinct_and_cover_the_file(spread, event_count, count):
    rows = spread(event_count, count)
    assert len(rows) == min(event_count, count) and (np.diff(rows) > 0).all()
    assert ((rows >= 0) & (rows < event_count)).all()
    if len(rows) >= 100:
        assert abs(np.mean(rows < event_count / 2) - 0.5) < 0.02
