from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial import procrustes
from sklearn.manifold import Isomap

from benchmarks.paper import reduction
from benchmarks.paper.study import read_public_set
from dgcytof.export.fcs import write_fcs


@pytest.fixture(scope="module")
def points():
    return np.random.default_rng(0).normal(size=(700, 4)) * [5, 3, 1, 0.5]


@pytest.mark.parametrize(("cells", "disparity"), [(400, 1e-9), (700, 1e-3)])
def test_isomap_is_exact_within_its_landmarks_and_close_beyond(points, cells, disparity):
    expected = Isomap(n_neighbors=reduction.NEIGHBOURS).fit_transform(points[:cells])
    assert (
        procrustes(expected, reduction.embed_isomap(reduction.compute_geodesics(points[:cells])))[2]
        < disparity
    )


def test_variances(points):
    mixed = points @ np.tri(4)
    retained = reduction.compute_retained_variance(SimpleNamespace(seed=0), "PCA", mixed)
    assert retained == pytest.approx(np.linalg.eigvalsh(np.corrcoef(mixed.T))[-2:].sum() / 4)
    assert reduction.compute_residual_variance("PCA", points, 3 * points) == pytest.approx(0, abs=1e-12)
    assert reduction.compute_residual_variance("PCA", points, points[::-1]) > 0.99


def test_neighbourhood_error_is_the_share_of_populations_whose_neighbours_changed(points):
    label = np.arange(len(points)) % 4
    apart = points + 1000 * label[:, None]
    two_merged = points + 1000 * np.minimum(label, 2)[:, None]
    assert reduction.compute_neighbourhood_error(apart, apart, label) == 0
    assert reduction.compute_neighbourhood_error(apart, two_merged, label) == pytest.approx(0.5)


def test_the_layout_of_the_full_public_sets(tmp_path):
    markers = np.random.default_rng(0).exponential(1, (600, 3)).astype("f4")
    label = np.resize([1, 2, np.nan], 600)
    others = ["Time", "Cell_length", "DNA1", "Viability", "file_number", "event_number", "individual"]
    events = np.column_stack([markers, np.arange(600)[:, None] * np.ones(7), label])
    write_fcs(tmp_path / "Levine_32dim.fcs", events, ["CD45RA", "CD133", "HLA-DR", *others, "label"])
    (tmp_path / "population_names_Levine_32dim.txt").write_text("label\tpopulation\n1\tBasophils\n2\tpDCs\n")
    reference = read_public_set(tmp_path / "Levine_32dim.fcs")
    np.testing.assert_array_equal(reference.values, markers)
    assert reference.populations == ("Basophils", "pDCs")
    np.testing.assert_array_equal(reference.label, np.resize([0, 1, -1], 600))
