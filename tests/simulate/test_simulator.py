import flowio
import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from dgcytof.core.errors import SettingsError
from dgcytof.simulate import PLANTED, POPULATIONS, marker_channels, simulate_cells, write_study


def test_simulation_is_deterministic_for_a_seed():
    first, same_seed, other_seed = (simulate_cells(3000, seed=seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


def test_cells_look_like_mass_cytometry():
    counts, truth = simulate_cells(20_000, planted=0.02, ungated=0.1)
    assert counts.min() == 0
    assert 0.2 < np.mean(counts == 0) < 0.5
    assert len(np.unique(counts, axis=0)) == len(counts)
    assert np.mean(truth == -1) == pytest.approx(0.1, abs=0.01)
    assert np.mean(truth == POPULATIONS.index(PLANTED)) == pytest.approx(0.02, abs=0.004)
    assert 0 < np.bincount(truth[truth >= 0]).min() < 100
    # Larger cells hold more of everything.
    assert np.corrcoef(np.log(counts[truth == 0, :2].T))[0, 1] > 0.1


def test_smallest_panel_separates_all_populations():
    counts, truth = simulate_cells(20_000, 13, planted=0.02)
    values = np.arcsinh(counts / 5)
    is_correct = (
        LinearDiscriminantAnalysis().fit(values[::2], truth[::2]).predict(values[1::2]) == truth[1::2]
    )
    assert min(is_correct[truth[1::2] == index].mean() for index in range(len(POPULATIONS))) > 0.9


def test_the_largest_panel_repeats_no_mass_or_marker():
    channels = marker_channels(64)
    assert len({c.mass for c in channels}) == len({c.marker for c in channels}) == 64
    with pytest.raises(SettingsError, match="13 to 64"):
        marker_channels(65)


def test_a_study_on_disk_matches_its_truth(tmp_path):
    study = write_study(tmp_path, cells=[3000, 10, 3000], reference_cells=3000, markers=13, shifted=1)
    sheet = pd.read_csv(study.sheet)
    assert sheet.batch.tolist() == ["day_1", "day_1", "day_2"]
    assert {path.stem.split("_")[1] for path in study.reference.iterdir()} == set(POPULATIONS) - {PLANTED}
    b_cells = []
    for name, file in zip(sheet.sample_id, sheet.file_name, strict=True):
        data = flowio.FlowData(study.cohort / file)
        assert data.event_count == len(study.truth[name])
        values = np.arcsinh(data.as_array()[:, -13:] / 5)
        b_cells.append(values[study.truth[name] == POPULATIONS.index("B")])
    first, last = np.median(b_cells[0], axis=0), np.median(b_cells[2], axis=0)
    assert first[study.markers.index("CD19")] > 3.5 > 0.5 > first[study.markers.index("CD3")]
    assert np.abs(first - last).max() > 0.3
