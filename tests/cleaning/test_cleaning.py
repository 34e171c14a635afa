from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import dgcytof
from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.cells import REASONS
from dgcytof.core.samples import Block, Channel
from dgcytof.io.fcs.source import open_fcs
from dgcytof.io.model_file import load_model
from dgcytof.kernels.segments import Segment
from dgcytof.simulate import POPULATIONS, marker_channels, write_study
from dgcytof.simulate import cells as simulated
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.clean import fit_cleaning

CHANNELS = (*simulated.INSTRUMENT, *marker_channels(40))
CHANNEL_INDEX = {channel.marker: index for index, channel in enumerate(CHANNELS)}
DNA = [CHANNEL_INDEX["DNA1"], CHANNEL_INDEX["DNA2"]]
ARTIFACT_CODES = {
    "bead": simulated.BEAD,
    "debris": simulated.DEBRIS,
    "doublet": simulated.DOUBLET,
    "dead": simulated.DEAD,
}


@dataclass
class Table:
    data: np.ndarray
    channels: tuple = CHANNELS

    @property
    def events(self):
        return len(self.data)

    def take(self, rows, columns):
        return self.data[rows][:, list(columns)]

    def replace_channel(self, name, /, **fields):
        channels = tuple(replace(c, **fields) if c.marker == name else c for c in self.channels)
        return Table(self.data, channels)


def simulate_table(n=6000, artifact_fraction=0.0, seed=0):
    donor = simulated.Donor(40, np.random.default_rng(seed), 0.02, 0.05, 1)
    truth = donor.draw_labels(n, artifact_fraction)
    return Table(np.vstack(list(donor.iter_events(truth, True)))), truth


def load_table(source):
    return Table(source.take(np.arange(source.events), range(len(source.channels))), source.channels)


def compute_reasons(table, scale="counts"):
    cleaning = fit_cleaning(table, scale)
    if cleaning is None:
        return np.full(table.events, "")
    return np.array(REASONS)[apply_cleaning(cleaning, table.data)]


@cache
def get_classifier():
    """Cleaning runs in the labelling kernel, which needs a model, though not a fitting one."""
    return Classifier(CpuBackend(), load_model(Path(__file__).parents[1] / "method" / "format_1.model"))


def apply_cleaning(cleaning, data):
    """The model's three markers are read from a column of zeros."""
    padded = np.column_stack([data, np.zeros(len(data))]).astype(data.dtype)
    rules = cleaning.locate_rules({column: column for column in cleaning.columns})
    segment = Segment(Block(padded, np.full(3, data.shape[1])), cleaning_rules=rules)
    return get_classifier().label_on_host(get_classifier().load_batch([segment])).reason


@pytest.mark.parametrize("artifact_fraction", [0.02, 0.2, 0.7])
def test_each_artifact_gets_its_reason_and_cells_are_kept(artifact_fraction):
    table, truth = simulate_table(artifact_fraction=artifact_fraction)
    actual = compute_reasons(table)
    for reason, code in ARTIFACT_CODES.items():
        assert np.mean(actual[truth == code] == reason) > 0.9, reason
    assert np.mean(actual[truth >= -1] != "") < 0.001


@pytest.mark.parametrize("n", [1, 2, 11, 300, 6000])
def test_a_clean_sample_has_no_event_removed(n):
    assert (compute_reasons(simulate_table(n)[0]) == "").all()


def test_a_sample_without_events_or_without_the_channels_has_no_rules():
    table, _ = simulate_table(artifact_fraction=0.2)
    assert fit_cleaning(Table(table.data[:0])) is None
    assert fit_cleaning(Table(table.data[:, 6:], CHANNELS[6:])) is None


def test_fluorescence_is_not_cleaned():
    table, _ = simulate_table(artifact_fraction=0.2)
    assert fit_cleaning(table.replace_channel("Time", role="scatter")) is None


def test_transformed_tables_and_big_endian_blocks_give_the_same_reasons():
    table, _ = simulate_table(artifact_fraction=0.2)
    transformed = table.data.copy()
    transformed[:, 2:] = np.arcsinh(transformed[:, 2:] / 5)
    assert np.mean(compute_reasons(Table(transformed), "arcsinh") == compute_reasons(table)) > 0.999
    cleaning = fit_cleaning(table)
    expected = apply_cleaning(cleaning, table.data)
    assert expected.any() and (apply_cleaning(cleaning, table.data.astype(">f4")) == expected).all()


def test_non_finite_values_do_not_change_the_rules():
    table, truth = simulate_table(artifact_fraction=0.2)
    table.data[::50], table.data[1::50] = np.nan, np.inf
    actual = compute_reasons(table)[2::50]
    assert np.mean((actual != "") == (truth[2::50] < -1)) > 0.97


def test_beads_too_rare_to_be_sampled_are_still_removed():
    table, _ = simulate_table(20_000)
    beads, truth = simulate_table(200, artifact_fraction=1)
    table.data[[1, 2, 3]] = beads.data[truth == simulated.BEAD][:3]
    assert np.flatnonzero(compute_reasons(table) == "bead").tolist() == [1, 2, 3]


@pytest.mark.parametrize("artifact_fraction", [0, 0.2])
@pytest.mark.parametrize(
    "factors",
    [
        {"DNA1": 2, "DNA2": 2},
        {"DNA1": 1.3, "DNA2": 1.3, "Event_length": 1.4},
        {"DNA1": 0.3, "DNA2": 0.3},
        {"CD161": 1000, "CD25": 1000, "CD7": 1000, "CD5": 1000},
        {"Bead": 5000},
        {"Viability": 4},
    ],
    ids=["dividing", "large", "little DNA", "bright on bead masses", "holds cerium", "takes up stain"],
)
def test_an_unusual_population_is_not_an_artifact(factors, artifact_fraction):
    table, truth = simulate_table(artifact_fraction=artifact_fraction)
    is_unusual = truth == POPULATIONS.index("Classical monocytes")
    for marker, factor in factors.items():
        table.data[is_unusual, CHANNEL_INDEX[marker]] *= factor
    # Where there are true doublets, the few longest of the dividing cells cannot be told from them.
    assert np.mean(compute_reasons(table)[is_unusual] != "") <= (0.05 if artifact_fraction else 0)


def test_very_large_cells_are_not_doublets():
    table, truth = simulate_table()
    table.data[np.ix_(truth == POPULATIONS.index("B"), [*DNA, CHANNEL_INDEX["Event_length"]])] *= 2
    assert (compute_reasons(table) == "").all()


def test_stained_red_cells_are_not_debris():
    table, truth = simulate_table(artifact_fraction=0.2)
    red = truth == POPULATIONS.index("B")
    table.data[np.ix_(red, DNA)] *= 0.01
    actual = compute_reasons(table.replace_channel("CD20", marker="CD235ab"))
    assert np.mean(actual[red] == "") > 0.99
    assert np.mean(actual[truth == simulated.DEBRIS] == "debris") > 0.9


def test_barcodes_are_neither_beads_nor_dead_cells():
    table, truth = simulate_table()
    masses = (139, 141, 159, 169, 175, 102, 195)
    barcodes = tuple(Channel(f"X{mass}", "BC", "BC", mass, "barcode") for mass in masses)
    signal = np.outer(truth % 2, np.full(len(masses), 2000, np.float32)).astype(np.float32)
    assert (compute_reasons(Table(np.hstack([table.data, signal]), CHANNELS + barcodes)) == "").all()


def test_a_raw_file_agrees_with_plain_gates(shared_data):
    table = load_table(open_fcs(shared_data / "fcs/raw_cytof.fcs"))
    signal = {c.name: np.arcsinh(column / 5) for c, column in zip(table.channels, table.data.T, strict=True)}
    actual = compute_reasons(table)
    beads = (signal["Ho165Di"] > 5) & (signal["Lu175Di"] > 5)
    assert np.mean((actual == "bead") == beads) > 0.999
    assert (actual[~beads & (signal["Ir193Di"] < 5)] == "debris").all()
    assert (actual[~beads & (abs(signal["Ir193Di"] - 7) < 0.4)] == "").all()
    # No blood cell has both CD3 and CD14, and the rule looks at neither.
    mixed = (signal["Er170Di"] > 3) & (signal["Er168Di"] > 4)
    assert mixed[actual == "doublet"].mean() > 8 * mixed[actual == ""].mean()


@pytest.mark.parametrize(
    "files", ["gates/bendall_basal/*", "cohort/bcrxl/*", "fcs/130515*", "fcs/Gates_*", "fcs/Data23*"]
)
def test_real_clean_files_have_no_event_removed(shared_data, files):
    tables = [load_table(open_fcs(path)) for path in shared_data.glob(f"{files}.fcs")]
    concatenated = Table(np.vstack([table.data for table in tables]), tables[0].channels)
    for table in [*tables, concatenated]:
        assert (compute_reasons(table) == "").all()


def test_artifacts_added_to_a_real_sample_are_detected(shared_data):
    tables = [load_table(open_fcs(path)) for path in sorted(shared_data.glob("gates/bendall_basal/*.fcs"))]
    rng = np.random.default_rng(0)
    cells = rng.permutation(np.vstack([table.data for table in tables]))[:20_000]
    roles = np.array([channel.role for channel in tables[0].channels])
    cells[:1000] *= 0.02
    cells[1000:2000, roles == "viability"] = rng.lognormal(np.log(1000), 0.4, (1000, 1))
    cells[2000:3000] += cells[-1000:]
    actual = compute_reasons(Table(cells, tables[0].channels))
    assert np.mean(actual[:1000] == "debris") > 0.98
    assert np.mean(actual[1000:2000] == "dead") > 0.95
    assert np.mean(actual[2000:3000] == "doublet") > 0.4
    assert np.mean(actual[3000:] != "") < 0.005


def test_artifacts_are_counted_and_form_no_cluster(model, tmp_path):
    study = write_study(
        tmp_path, samples=2, cells=8000, reference_cells=100, planted=0, artifact_fraction=0.2, seed=3
    )
    results = dgcytof.annotate(study.cohort, model, overrides=["report.enabled=false"])
    for name, truth in study.truth.items():
        counts = results.samples.set_index("sample").loc[name]
        for reason, code in ARTIFACT_CODES.items():
            assert counts[f"removed_{reason}"] == pytest.approx(np.sum(truth == code), rel=0.05)
        assert np.mean((results.cells(name)["status"] == "removed") == (truth < -1)) > 0.995
    assert "novel" not in set(results.clusters["status"])
