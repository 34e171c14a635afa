"""The cells of the report's back-gating plots."""

import base64
import json

import numpy as np
from gated_panel import MARKERS, POSITIVE_MARKERS
from hypothesis import given
from hypothesis import strategies as st

import dgcytof
from dgcytof.stages.backgating import MAX_QUOTA, TOTAL_CELLS, RowSelector, compute_quota


def read_backgating(results):
    page = (results.directory / "report.html").read_text()
    text = page.partition('<script id="data" type="application/json">')[2].partition("</script>")[0]
    return json.loads(text)["backgating"]


def assert_cells_are_the_samples_own(results, cohort):
    data = read_backgating(results)
    assert [item["name"] for item in data["populations"]] == list(results.populations)
    for item in data["populations"]:
        markers = item["markers"]
        low, high = (np.array(data[name])[markers] for name in ("low", "high"))
        codes = np.frombuffer(base64.b64decode(item["cells"]), np.uint8).reshape(-1, len(markers))
        names = [MARKERS[marker] for marker in markers]
        assert set(POSITIVE_MARKERS.get(item["name"], ())) <= set(names)
        parts = np.split(low + codes / 255 * (high - low), np.cumsum(item["drawn"])[:-1])
        for sample, drawn, count in zip(results.samples["sample"], parts, item["counts"], strict=True):
            is_member = (results.cells(sample)["population"] == item["name"]).to_numpy(bool)
            members = cohort.query("sample == @sample")[names].to_numpy()[is_member]
            assert (count, len(drawn)) == (len(members), min(len(members), MAX_QUOTA))
            assert all(abs(members - cell).max(axis=1).min() < 0.015 for cell in drawn)


def test_each_sample_has_its_own_cells_of_each_population(tree_results, tree_cohort):
    assert_cells_are_the_samples_own(tree_results, tree_cohort)


def test_sampled_cells_stand_for_the_rows_of_parquet_that_are_not_decoded_again(
    tree_model, tree_cohort, tmp_path, monkeypatch
):
    monkeypatch.setattr("dgcytof.workflows.annotate.writing.DECODED_ROWS", 200)
    cells = tree_cohort.query("sample == 'a'").sort_values("kind")
    cells[MARKERS].to_parquet(tmp_path / "a.parquet", index=False)
    results = dgcytof.annotate(
        tmp_path / "a.parquet", tree_model, scale="arcsinh", discovery={"enabled": False}
    )
    assert_cells_are_the_samples_own(results, cells)


@given(st.lists(st.lists(st.integers(-1, 3), max_size=30), max_size=4), st.integers(1, 8))
def test_a_population_is_selected_from_the_first_partition_that_has_it(partitions, quota):
    selector, cells = RowSelector(np.arange(3), quota, row_stop=120), []
    for partition in partitions:
        selector.add_partition(np.array(partition, np.int16), len(cells))
        cells += partition
    assert selector.rows.tolist() == sorted(set(selector.rows.tolist()))
    assert selector.population.tolist() == [cells[row] for row in selector.rows]
    expected = [
        min(quota, next((part.count(code) for part in partitions if code in part), 0)) for code in range(3)
    ]
    assert np.bincount(selector.population, minlength=3).tolist() == expected


def test_a_large_cohort_shares_a_bounded_number_of_cells():
    assert 10 * 28_000 <= compute_quota(np.ones((2000, 14), bool)) * 28_000 <= TOTAL_CELLS
