"""Public bug reports of other tools as small inputs, and the error for a missing marker."""

import json
import re
import shlex

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from dgcytof.cli.arguments import parse_arguments
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.cohort import open_samples
from dgcytof.io.gates.reference import read_reference
from tests.io.builders import (
    make_counts,
    make_model_from_reference,
    make_model_stub,
    take_all_events,
    write_fcs,
)

READ_CASES = [
    "input_cases/csv_imaging_geometry_columns",
    "input_cases/csv_rare_population",
    "input_cases/fcs_cluster_id_channel",
    "input_cases/fcs_compensated_with_matrix",
    "input_cases/fcs_concatenated_samples",
    "input_cases/fcs_multiple_data_sets",
    "input_cases/fcs_unlabelled_spectral_channels",
    "workspaces/h5ad_unapplied_spillover",
]


def open_case(directory, expected, staging_directory):
    reference = read_reference([directory / name for name in expected["train"]], Settings())
    inputs = [directory / name for name in expected["annotate"]]
    return reference, open_samples(
        inputs, make_model_from_reference(reference), Settings(), staging_directory
    )


@pytest.mark.parametrize("case", READ_CASES)
def test_the_cells_that_are_read_lie_in_their_populations(shared_data, tmp_path, case):
    """The nearest reference cell stands in for a model. Cells of no gate have none nearby."""
    expected = json.loads((shared_data / case / "expected.json").read_text())
    reference, samples = open_case(shared_data / case, expected, tmp_path)
    assert (len(reference.markers), len(samples)) == (6, expected.get("samples", 1))
    values = np.concatenate(list(map(take_all_events, samples)))
    values = np.arcsinh(values / reference.cofactor) if samples[0].scale == "counts" else values
    neighbours = KNeighborsClassifier(1).fit(reference.values, reference.label)
    labels = neighbours.predict(values)[neighbours.kneighbors(values)[0][:, 0] < 2]
    counts = {name: np.count_nonzero(labels == code) for code, name in enumerate(reference.populations)}
    assert counts == pytest.approx(expected["cells"], rel=0.03)


@pytest.mark.parametrize("case", ["csv_imaging_low_counts", "fcs_no_marker_names"])
def test_an_ambiguous_case_is_refused_with_its_cause(shared_data, tmp_path, case):
    directory = shared_data / "input_cases" / case
    expected = json.loads((directory / "expected.json").read_text())
    with pytest.raises(InputError) as error:
        open_case(directory, expected, tmp_path)
    for words in expected["refusal"]:
        assert re.search("|".join(map(re.escape, words.split("|"))), str(error.value))
    assert "--without" not in str(error.value)


def test_the_missing_marker_error_gives_one_command_that_parses(tmp_path):
    model = make_model_stub("CD1", "CD2", "CD3", "Ki-67 (it's $HOME)", "IgM")
    model.path = tmp_path / "my models" / "blood.model"
    write_fcs(tmp_path / "a.fcs", make_counts(200, 4), ["CD1", "CD2", "CD3", "IgM"])
    write_fcs(tmp_path / "b.fcs", make_counts(200))
    with pytest.raises(InputError) as error:
        open_samples([tmp_path], model, Settings(), tmp_path)
    program, *arguments = shlex.split(str(error.value).splitlines()[-1])
    invocation = parse_arguments(arguments)
    assert (program, *arguments[:2]) == ("dgcytof", "train", str(model.path))
    assert invocation.arguments["without"] == ["Ki-67 (it's $HOME)", "IgM"]
    assert invocation.arguments["out"] == str(model.path.with_name("blood_without_Ki_67_it_s_HOME_IgM.model"))
