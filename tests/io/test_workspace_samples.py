"""Which file gets which gates and which spillover matrix, and the public cases of both."""

import json

import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.inputs import open_inputs
from dgcytof.io.spillover_overrides import apply_spillover_overrides
from dgcytof.io.validation_report import ValidationReport
from tests.io.builders import write_fcs
from tests.io.workspace_builders import (
    EXPECTED_COUNTS,
    MARKERS,
    build_lineages,
    build_matrix,
    build_range,
    build_sample,
    count_labels,
    make_blood,
    write_workspace,
)

DETECTORS = ["FITC-A", "PE-A", "PerCP-A", "APC-A", "BV421-A", "BV605-A"]
SPILLOVER = np.eye(6) + 0.6 * np.eye(6, k=1)
TWICE_EXPECTED_COUNTS = {name: 2 * count for name, count in EXPECTED_COUNTS.items()}


def write_two_samples(directory, first, second, keywords=((), ()), **options):
    """The second file is ten times as bright, so that neither sample's gates fit the other."""
    samples = []
    for uri, factor, sample_keywords in zip((first, second), (1, 10), keywords, strict=True):
        write_fcs(directory / uri, factor * make_blood(), MARKERS, keywords=sample_keywords)
        bounds = {"minimum": 30 * factor, "maximum": 250 * factor}
        gates = [build_range("B", 70, "CD19", **bounds), build_range("NK", 50, "CD56", **bounds)]
        samples.append(build_sample(gates, uri=uri.replace(" ", "%20"), keywords=sample_keywords, **options))
    return write_workspace(directory, *samples)


@pytest.mark.parametrize(
    ("first", "second", "samples"),
    [("day 1/tube.fcs", "day 2/tube.fcs", ("day 1_tube", "day 2_tube")), ("a.fcs", "b.fcs", ("a", "b"))],
)
def test_samples_of_one_name_keep_their_own_gates(tmp_path, first, second, samples):
    path = write_two_samples(tmp_path, first, second, [{"$FIL": "pool.fcs"}] * 2, name="pool.fcs")
    for inputs in [path], [path, tmp_path / first, tmp_path / second]:
        reference = read_reference(inputs, Settings())
        assert (count_labels(reference), reference.samples) == ({"B": 140, "NK": 100, None: 560}, samples)
    for name in first, second:
        assert count_labels(read_reference([path, tmp_path / name], Settings()))["B"] == 70


def test_a_moved_file_is_identified_by_its_keywords_or_refused(tmp_path):
    path = write_two_samples(
        tmp_path, "1/tube.fcs", "2/tube.fcs", [{"$BTIM": "10:00:00"}, {"$BTIM": "11:00:00"}]
    )
    assert (
        count_labels(read_reference([path, (tmp_path / "1").rename(tmp_path / "x")], Settings()))["B"] == 70
    )
    path = write_two_samples(tmp_path, "1/tube.fcs", "2/tube.fcs")
    with pytest.raises(InputError, match=r"tube\.fcs: matches 2 samples .*1/tube\.fcs, .*2/tube\.fcs"):
        read_reference([path, tmp_path / "x"], Settings())


def test_another_event_count_is_another_file(tmp_path):
    write_fcs(tmp_path / "donor.fcs", make_blood(), MARKERS)
    with pytest.raises(
        InputError, match=r"donor\.fcs: has 400 events, but sample donor\.fcs of .* has 1,500"
    ):
        read_reference([write_workspace(tmp_path, build_sample(build_lineages(), 1500))], Settings())


def test_an_export_with_the_same_fil_keyword_is_excluded(tmp_path, caplog):
    write_fcs(tmp_path / "donor.fcs", make_blood(), MARKERS, keywords={"$FIL": "donor.fcs"})
    write_fcs(tmp_path / "B.fcs", make_blood()[240:310], MARKERS, keywords={"$FIL": "donor.fcs"})
    reference = read_reference([write_workspace(tmp_path, build_sample(build_lineages()))], Settings())
    assert count_labels(reference) == EXPECTED_COUNTS
    assert "B.fcs: has no gates" in caplog.text


def test_padding_after_the_events_is_not_gated(tmp_path):
    events = make_blood()
    write_fcs(tmp_path / "a.fcs", events, MARKERS, data=events.tobytes() + bytes(100 * 24))
    write_fcs(tmp_path / "b.fcs", events, MARKERS)
    path = write_workspace(tmp_path, *(build_sample(build_lineages(), uri=uri) for uri in ("a.fcs", "b.fcs")))
    assert count_labels(read_reference([path], Settings())) == TWICE_EXPECTED_COUNTS
    assert count_labels(read_reference([path, tmp_path / "a.fcs"], Settings())) == EXPECTED_COUNTS


def test_samples_with_different_trees(tmp_path, caplog):
    trees = {
        "a.fcs": build_lineages(),
        "b.fcs": [build_range("Cells", 400, "CD3", *build_lineages(), minimum=-1)],
        "c.fcs": [build_range("T cells", 240, "CD3"), *build_lineages()[1:]],
    }
    for name in trees:
        write_fcs(tmp_path / name, make_blood(), MARKERS)
    path = write_workspace(tmp_path, *(build_sample(gates, uri=name) for name, gates in trees.items()))
    reference = read_reference([path], Settings())
    assert count_labels(reference) == {"CD4 T": 240, "CD8 T": 180, "B": 210, "NK": 150, None: 2 * 70 + 40}
    assert "c.fcs: lacks gates that other samples have (CD4 T, CD8 T), so 240 ungated cells" in caplog.text


def build_flow_gates(prefix="Comp-"):
    t_cells = build_range("CD4 T", 120, f"{prefix}PE-A"), build_range("CD8 T", 90, f"{prefix}PerCP-A")
    return [
        build_range("T cells", 240, f"{prefix}FITC-A", *t_cells),
        build_range("B", 70, f"{prefix}APC-A"),
        build_range("NK", 50, f"{prefix}BV421-A"),
    ]


def format_keyword(matrix):
    return ",".join(["6", *DETECTORS, *map(str, matrix.ravel())])


def write_flow_file(path, stored_matrix=None):
    keywords = {} if stored_matrix is None else {"$SPILLOVER": format_keyword(stored_matrix)}
    return write_fcs(path, make_blood() @ SPILLOVER, DETECTORS, MARKERS, keywords=keywords)


def get_linear_values(reference):
    return np.sinh(reference.values) * reference.cofactor


@pytest.mark.parametrize("control_gates", [[], [build_range("Size", 400, "FITC-A", minimum=-1)]])
def test_compensation_controls_have_no_say(tmp_path, control_gates):
    write_fcs(tmp_path / "Control.fcs", make_blood(), DETECTORS)
    write_flow_file(tmp_path / "donor.fcs", SPILLOVER)
    members = '<SampleRefs><SampleRef sampleID="2"/></SampleRefs>'
    group = f'<GroupNode><Group name="Compensation">{members}</Group></GroupNode>'
    samples = build_sample(control_gates, uri="Control.fcs", sample_id=2), build_sample(build_flow_gates())
    reference = read_reference([write_workspace(tmp_path, *samples, groups=group)], Settings())
    assert (count_labels(reference), [channel.marker for channel in reference.markers]) == (
        EXPECTED_COUNTS,
        MARKERS,
    )


@pytest.mark.parametrize("stored_matrix", [None, np.eye(6), np.eye(6) + 0.1 * np.eye(6, k=-1), SPILLOVER])
def test_the_workspaces_matrix_is_learnt_and_applied_to_like_files(tmp_path, stored_matrix):
    donor = write_flow_file(tmp_path / "donor.fcs", stored_matrix)
    matrix = build_matrix(DETECTORS[::-1], DETECTORS, SPILLOVER[::-1])
    path = write_workspace(tmp_path, build_sample(build_flow_gates(), matrix=matrix))
    reference = read_reference([path], Settings())
    assert count_labels(reference) == EXPECTED_COUNTS
    np.testing.assert_allclose(get_linear_values(reference), make_blood(), atol=1e-3)
    assert len(reference.spillover_overrides) == (stored_matrix is not SPILLOVER)

    other_matrix = np.eye(6) + 0.2 * np.eye(6, k=2)
    later = write_fcs(
        tmp_path / "later.fcs",
        make_blood() @ other_matrix,
        DETECTORS,
        keywords={"$SPILLOVER": format_keyword(other_matrix)},
    )
    report = ValidationReport()
    for item in apply_spillover_overrides(
        open_inputs([donor, later], report), reference.spillover_overrides, report
    ):
        np.testing.assert_allclose(item.data.take(np.arange(400), range(6)), make_blood(), atol=1e-3)

    reference = read_reference([path, donor], Settings(compensate=False))
    assert (count_labels(reference), reference.spillover_overrides) == (EXPECTED_COUNTS, {})
    np.testing.assert_allclose(get_linear_values(reference), make_blood() @ SPILLOVER, atol=1e-3)


def test_a_gate_on_a_channel_without_the_prefix_is_uncompensated(tmp_path):
    write_flow_file(tmp_path / "donor.fcs", SPILLOVER)
    # T cells spill into PE-A, where they are negative once compensated.
    gates = [build_range("spill", 240, "PE-A", maximum=999), build_flow_gates()[1]]
    path = write_workspace(
        tmp_path, build_sample(gates, matrix=build_matrix(DETECTORS, DETECTORS, SPILLOVER))
    )
    assert count_labels(read_reference([path], Settings())) == {"spill": 240, "B": 70, None: 90}


def test_a_file_that_was_exported_compensated_is_not_compensated_again(tmp_path):
    write_fcs(tmp_path / "donor.fcs", make_blood(), [f"Comp-{name}" for name in DETECTORS], MARKERS)
    sample = build_sample(build_flow_gates(), matrix=build_matrix(DETECTORS, DETECTORS, SPILLOVER))
    reference = read_reference([write_workspace(tmp_path, sample)], Settings())
    assert (count_labels(reference), reference.spillover_overrides) == (EXPECTED_COUNTS, {})


def test_a_spectral_matrix_is_unmixed_by_least_squares(tmp_path):
    spectra, detectors = np.c_[SPILLOVER, np.full(6, 0.2)], [*DETECTORS, "V9-A"]
    write_fcs(tmp_path / "donor.fcs", make_blood() @ spectra, detectors, [*MARKERS, ""])
    sample = build_sample(build_flow_gates(), matrix=build_matrix(DETECTORS, detectors, spectra))
    reference = read_reference([write_workspace(tmp_path, sample)], Settings())
    assert count_labels(reference) == EXPECTED_COUNTS
    np.testing.assert_allclose(get_linear_values(reference), make_blood(), atol=1e-3)


@pytest.mark.parametrize(
    ("rows", "coefficients", "cause"),
    [
        (DETECTORS, np.ones((6, 6)), "has no inverse"),
        (["CD3", *DETECTORS[1:]], SPILLOVER, "detector for each row"),
    ],
)
def test_an_invalid_matrix_is_refused(tmp_path, rows, coefficients, cause):
    write_flow_file(tmp_path / "donor.fcs")
    sample = build_sample(build_flow_gates(), matrix=build_matrix(rows, DETECTORS, coefficients))
    with pytest.raises(InputError, match=rf"study\.wsp: .*spillover matrix .*{cause}"):
        read_reference([write_workspace(tmp_path, sample)], Settings())


def load_case(shared_data, name):
    directory = shared_data / "workspaces" / name
    expected = json.loads((directory / "expected.json").read_text())
    return expected | {
        key: [directory / path for path in expected.get(key, ())] for key in ("train", "annotate")
    }


@pytest.mark.parametrize(
    "name",
    [
        "cytobank_population_names",
        "wsp_chart_edge",
        "wsp_compensation_controls",
        "wsp_matrix_only_in_workspace",
        "wsp_not_gate_erases",
        "wsp_plugin_gate",
        "wsp_same_sample_name",
        "wsp_time_gate",
        "wsp_uncompensated_gate",
    ],
)
def test_public_cases_give_the_true_populations(shared_data, caplog, name):
    expected = load_case(shared_data, name)
    reference = read_reference(expected["train"], Settings())
    counts = {
        name: count * len(reference.samples) // len(expected["annotate"])
        for name, count in expected["cells"].items()
    }
    assert {name: count for name, count in count_labels(reference).items() if name} == counts
    # Each sample has 180 monocytes, and the clog adds 150 events that no population resembles.
    clog_count = 150 * (name == "wsp_time_gate")
    assert count_labels(reference)[None] == 180 * len(reference.samples) + clog_count
    assert [channel.marker for channel in reference.markers] == MARKERS
    assert reference.parents["CD4 T"] == reference.parents["CD8 T"] == "T cells"
    assert all(word in caplog.text for word in expected.get("warning", ()))


def test_the_public_case_of_another_event_count(shared_data):
    expected = load_case(shared_data, "wsp_other_event_count")
    with pytest.raises(InputError) as error:
        read_reference(expected["train"], Settings())
    assert all(word in str(error.value).replace(",", "") for word in expected["refusal"])


def test_a_saved_model_compensates_a_file_that_has_no_matrix(shared_data, tmp_path):
    expected = load_case(shared_data, "wsp_matrix_only_in_workspace")
    dgcytof.train(
        expected["train"], tmp_path / "model", device="cpu", overrides=["method.network.batches=200"]
    )
    results = dgcytof.annotate(
        expected["annotate"],
        model=tmp_path / "model",
        device="cpu",
        overrides=["discovery.enabled=false", "report.enabled=false"],
    )
    counts = pd.concat(map(results.cells, ["donor", "later"]))["population"].value_counts()
    assert counts[counts > 0].to_dict() == pytest.approx(expected["cells"], rel=0.03)
