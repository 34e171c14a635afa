import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from dgcytof.export import medians
from dgcytof.export.fcs import write_fcs
from dgcytof.export.groups import CountedGroups


@given(arrays("f4", array_shapes(min_dims=2, max_dims=2, max_side=40), elements=st.floats(width=32)))
def test_middle_values_give_the_median_of_what_is_finite(values):
    expected = pd.DataFrame(np.where(np.isfinite(values), values, np.nan), dtype=float).median(axis=1)
    np.testing.assert_array_equal(medians.find_middle_values(np, values).astype(float).mean(axis=1), expected)


@pytest.mark.parametrize("memory", [2**27, 90_000, 1000])
def test_medians_are_exact_for_any_memory_limit(labelled_file, tmp_path, monkeypatch, memory, backend):
    monkeypatch.setattr(medians, "MEMORY_BYTES", memory)
    counts = np.random.default_rng(0).lognormal(2, 2, (40_000, 5)).astype("f4")
    counts[::3, 1], counts[::7, 2] = 0, np.nan
    write_fcs(tmp_path / "in.fcs", counts, ["CD3", "CD4", "pS6", "Time", "CD8"])
    labelled, codes = labelled_file(tmp_path / "in.fcs")
    actual = medians.compute_sample_medians(
        labelled, CountedGroups.from_names(labelled.populations), tmp_path, backend
    )
    groups = pd.DataFrame(np.arcsinh(counts[:, [0, 1, 2, 4]].astype(float) / 5)).groupby(codes)
    assert actual.markers == ("CD3", "CD4", "pS6", "CD8")
    assert actual.not_finite == np.isnan(counts).sum()
    np.testing.assert_allclose(actual.values, groups.median().loc[1:], rtol=1e-14)
    np.testing.assert_array_equal(actual.cells, groups.size().loc[1:])
