"""Log amplifiers, gain, spillover and the cofactor."""

import flowio
import flowkit
import numpy as np
import pytest

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.fcs.source import open_fcs
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.stored import read_stored_values
from tests.io.builders import get_block_values, make_counts, open_cohort, take_all_events, write_fcs

SPILL = np.array([[1, 0.2], [0.05, 1]])
KEYWORDS = {"$SPILLOVER": "2,PE-A,FITC-A,1,0.2,0.05,1"}
NAMES, LABELS = ["FSC-A", "FITC-A", "PE-A"], ["", "CD3 FITC", "CD19"]


def apply_spillover(true):
    """From columns CD3 and CD19."""
    return np.column_stack([np.full(len(true), 5e4), (true[:, ::-1] @ SPILL)[:, ::-1]])


def take_all_channels(source):
    return source.take(np.arange(source.events), range(len(source.channels)))


def test_log_amplification_and_gain_by_hand(tmp_path):
    keywords = {"$P1E": "4,0", "$P1R": 1024, "$P2E": "2,0.5", "$P2R": 256, "$P3G": 8, "$P4G": 16}
    path = write_fcs(
        tmp_path / "a.fcs", [[512, 128, 40, 32]], ["a", "b", "c", "Time"], dtype="<u2", keywords=keywords
    )
    np.testing.assert_allclose(take_all_channels(open_fcs(path)), [[100, 5, 5, 32]], rtol=1e-6)
    assert read_stored_values(path).to_numpy().tolist() == [[512, 128, 40, 32]]


def test_real_files_agree_with_flowio_and_flowkit(shared_data):
    path = shared_data / "fcs" / "data1.fcs"
    expected = flowio.FlowData(str(path)).as_array(preprocess=True)
    np.testing.assert_allclose(take_all_channels(open_fcs(path))[:, :7], expected[:, :7], rtol=1e-6)

    path = shared_data / "fcs" / "B01 KC-A-W---91-US.fcs"
    sample = flowkit.Sample(str(path), null_channel_list=["Width"])
    sample.apply_compensation(sample.metadata["spillover"])
    # Compensation subtracts large values, which float32 holds to about 1 in 10 million.
    np.testing.assert_allclose(
        take_all_channels(open_fcs(path))[:, :12], sample.get_events("comp")[:, :12], rtol=1e-6, atol=1e-3
    )


def test_a_display_hint_on_floats_is_not_log_amplification(shared_data):
    path = shared_data / "fcs" / "Data23_Panel3_base_NR4_Patient9.fcs"
    np.testing.assert_array_equal(take_all_channels(open_fcs(path)), read_stored_values(path))


def test_spillover_is_undone_once_and_in_any_chunk(tmp_path, backend):
    true = make_counts(300, 2)
    path = write_fcs(tmp_path / "a.fcs", apply_spillover(true), NAMES, LABELS, keywords=KEYWORDS)
    (sample,) = open_cohort([path], tmp_path, ["CD3", "CD19"])
    np.testing.assert_allclose(take_all_events(sample), true, atol=1e-4)
    one = get_block_values(sample.source.read(7, 8, sample.columns, backend), backend)
    np.testing.assert_array_equal(one, take_all_events(sample)[7:8])
    (sample,) = open_cohort([path], tmp_path, ["CD3", "CD19"], compensate=False)
    np.testing.assert_allclose(take_all_events(sample), apply_spillover(true)[:, 1:], rtol=1e-6)


@pytest.mark.parametrize("transformed", [False, True])
def test_stale_matrix_is_not_applied(tmp_path, transformed):
    values = np.arcsinh(make_counts(300) / 5) if transformed else make_counts(300)
    names = NAMES if transformed else ["FSC-A", "Comp-FITC-A", "Comp-PE-A"]
    (sample,) = open_cohort(
        [write_fcs(tmp_path / "a.fcs", values, names, LABELS, keywords=KEYWORDS)], tmp_path, ["CD3", "CD19"]
    )
    np.testing.assert_array_equal(take_all_events(sample), values[:, 1:])


@pytest.mark.parametrize(
    "matrix", ["2,PE-A,APC-A,1,0.2,0.05,1", "2,PE-A,FITC-A,1,1,1,1", "2,PE-A,FITC-A,1,0.2"]
)
def test_a_matrix_that_cannot_be_applied_says_what_to_set(tmp_path, matrix):
    path = write_fcs(tmp_path / "a.fcs", make_counts(300), NAMES, LABELS, keywords={"SPILL": matrix})
    with pytest.raises(InputError, match=r"a\.fcs: its spillover matrix .* compensate=false"):
        open_cohort([path], tmp_path, ["CD3", "CD19"])
    assert (
        len(read_stored_values(path))
        == open_cohort([path], tmp_path, ["CD3", "CD19"], compensate=False)[0].source.events
    )


@pytest.mark.parametrize("noise", [80, 2000])
def test_the_cofactor_follows_the_width_of_the_unstained_cells(tmp_path, noise):
    random = np.random.default_rng(0)
    for name, centre in {"T": [60, 0], "B": [0, 60]}.items():
        true = noise * random.normal(centre, 1, (1000, 2))
        write_fcs(tmp_path / f"d1_{name}.fcs", apply_spillover(true), NAMES, LABELS, keywords=KEYWORDS)
    reference = read_reference([tmp_path], Settings())
    assert [marker.marker for marker in reference.markers] == ["CD3", "CD19"]
    assert reference.cofactor == pytest.approx(1.96 * noise, rel=0.15)
    assert abs(np.median(reference.values[reference.label == 1, 1])) < 0.1
    assert read_reference([tmp_path], Settings(cofactor=150)).cofactor == 150


def test_transformed_fluorescence_needs_its_cofactor(tmp_path):
    for seed, name in enumerate("TB"):
        write_fcs(tmp_path / f"{name}.fcs", np.arcsinh(make_counts(200, seed=seed) / 5), NAMES, LABELS)
    with pytest.raises(InputError, match="Set cofactor="):
        read_reference([tmp_path], Settings())


@pytest.mark.parametrize(("is_transformed", "expected"), [(False, ["SSC-A", "FSC-A"]), (True, [])])
def test_scatter_is_learnt_only_where_a_gate_uses_it_on_the_markers_scale(tmp_path, is_transformed, expected):
    rng = np.random.default_rng(0)
    for name, centre in {
        "T": [60, 0, 20],
        "B": [0, 60, 20],
        "Monocytes": [0, 0, 20],
        "Granulocytes": [0, 0, 90],
    }.items():
        values = np.c_[rng.normal(centre, [1, 1, 3], (1000, 3)) * [80, 80, 1000], rng.normal(5e4, 5e3, 1000)]
        if is_transformed:
            values[:, :2] = np.arcsinh(values[:, :2] / 150)
        write_fcs(tmp_path / f"d1_{name}.fcs", values, ["CD3", "CD19", "SSC-A", "FSC-A"])
    reference = read_reference([tmp_path], Settings(cofactor=150 if is_transformed else None))
    assert [marker.marker for marker in reference.markers] == ["CD3", "CD19", *expected]
    assert reference.cofactor == pytest.approx(150, rel=0.15)
