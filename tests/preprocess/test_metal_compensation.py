import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from preprocess_runs import read_with_flowio, run_preprocess
from scipy.optimize import nnls

from benchmarks.preprocess import accuracy
from benchmarks.preprocess.acquisitions import MASSES, NAMES, create_spillover, write_acquisition
from dgcytof.backends import select_backend
from dgcytof.core.errors import InputError, SettingsError
from dgcytof.export.fcs import write_fcs
from dgcytof.stages.preprocess.event_operations import compensate_events
from dgcytof.stages.preprocess.spillover import compress_matrix


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 70), st.sampled_from([0.02, 0.3]))
def test_compensation_equals_scipys_non_negative_least_squares(seed, channel_count, event_count, max_spill):
    rng, shape = np.random.default_rng(seed), (event_count, channel_count)
    matrix = max_spill * rng.random((channel_count,) * 2) * (rng.random((channel_count,) * 2) < 0.4)
    np.fill_diagonal(matrix, 1)
    events = (
        rng.lognormal(3, 2, shape).clip(0, 10_000) * (rng.random(shape) < 0.6) - rng.random(shape)
    ).astype(np.float32)
    expected = [nnls(matrix.T, event)[0] for event in events]
    compensate_events(select_backend("cpu"), events, compress_matrix(matrix, range(channel_count)))
    assert events.min() >= 0
    np.testing.assert_allclose(events, expected, atol=0.01)


def test_channels_are_matched_by_mass_and_others_are_unchanged(pool, tmp_path):
    columns = [column for column, name in enumerate(NAMES) if name != "Nd143Di"][::-1]
    events = pool.events[:300, columns]
    write_fcs(tmp_path / "a.fcs", events, [NAMES[column] for column in columns])
    result = run_preprocess(tmp_path / "a.fcs", beads="none", spillover=pool.matrix)
    indices = np.array(columns[:-2]) - 2
    matrix = create_spillover().build_square_matrix(MASSES)[np.ix_(indices, indices)]
    actual = read_with_flowio(result.fcs / "a.fcs")
    np.testing.assert_allclose(actual[:, :-2], [nnls(matrix.T, event[:-2])[0] for event in events], atol=0.01)
    np.testing.assert_array_equal(actual[:, -2:], events[:, -2:])


def test_the_matrix_is_recovered_from_single_stained_beads(pool, tmp_path):
    rng, spillover = np.random.default_rng(0), create_spillover()
    rows = np.arange(4, 16)
    means = spillover.fractions[rng.choice(rows, 3000)] * rng.lognormal(np.log(3000), 0.3, (3000, 1))
    write_fcs(tmp_path / "stains.fcs", rng.poisson(means + 0.2), NAMES[2:])
    write_acquisition(tmp_path / "cells.fcs", pool.events[:200])
    result = run_preprocess(tmp_path, beads="none", single_stains=tmp_path / "stains.fcs")
    estimate = pd.read_csv(result.directory / "spillover.csv", index_col=0)
    assert list(estimate.index) == [spillover.emitters[row].name for row in rows]
    np.testing.assert_allclose(estimate, spillover.fractions[rows], atol=0.0015)
    assert result.samples["sample_id"].tolist() == ["cells"] and "has no row for Y89Di" in result.warnings[0]
    with pytest.raises(InputError, match="is not a pool of single-stained beads"):
        run_preprocess(tmp_path / "cells.fcs", single_stains=pool.path)


def test_a_file_that_was_compensated_already_is_named(pool, tmp_path):
    first = run_preprocess(pool.path, beads="none", spillover=pool.matrix)
    assert not first.warnings
    with pytest.raises(InputError, match=r"was compensated already \(by dgcytof\)"):
        run_preprocess(first.fcs, spillover=pool.matrix)
    unmarked = write_acquisition(tmp_path / "unmarked.fcs", read_with_flowio(first.fcs / "pool.fcs"))
    assert "probably compensated already" in run_preprocess(unmarked, spillover=pool.matrix).warnings[0]


def test_transformed_values_and_an_unrelated_matrix_are_refused(pool, tmp_path):
    with pytest.raises(InputError, match="as after arcsinh"):
        run_preprocess(
            write_acquisition(tmp_path / "a.fcs", np.arcsinh(pool.events / 5)), spillover=pool.matrix
        )
    with pytest.raises(InputError, match="none of its metals"):
        run_preprocess(pool.path, spillover=pd.DataFrame(np.eye(2), ["Pt194", "Pt195"], ["Pt194", "Pt195"]))
    with pytest.raises(SettingsError, match="both give the matrix"):
        run_preprocess(pool.path, spillover=pool.matrix, single_stains=pool.path)


def test_public_matrices_and_compensated_cells_equal_the_reference(shared_data):
    differences = [row["Largest difference"] for row in accuracy.compare_spillover(shared_data)]
    assert np.less(differences, [0.001, 0.001, 0.01]).all()
