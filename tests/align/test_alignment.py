import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import dgcytof
from benchmarks.throughput.real_cohort import apply_threshold_gates
from dgcytof.backends import select_backend
from dgcytof.conf.compose import compose
from dgcytof.simulate import PLANTED, POPULATIONS, shift_batch, simulate_cells
from dgcytof.stages.alignment.aligner import POLICY, Aligner, Alignment
from dgcytof.stages.alignment.diagnostics import ReferenceStatistics, SampleFit
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.sampling import spread_rows

CPU = select_backend("cpu")
COUNTS, TRUTH = simulate_cells(30_000, seed=7, planted=0.1, variation=1)
NAMES = np.array(POPULATIONS)[TRUTH]
KNOWN = np.flatnonzero(NAMES != PLANTED)[:5000]
UNKNOWN = np.flatnonzero(NAMES == PLANTED)


def scaled(counts):
    return np.arcsinh(counts / 5).astype(np.float32)


VALUES = scaled(COUNTS)
SHIFTED = scaled(shift_batch(COUNTS, seed=1))


@pytest.fixture(scope="module")
def classifier(model, study):
    assert tuple(channel.marker for channel in model.markers) == study.markers
    return Classifier(CPU, model)


@pytest.fixture(scope="module")
def aligner(classifier):
    return Aligner(classifier, compose([]))


def align(aligner, values, *batch):
    return aligner.align_sample(lambda count: values[spread_rows(len(values), count)], *batch)


def label_corrected(classifier, values, correction):
    return classifier.label_values(values if correction is None else correction.apply(CPU, values))


def median_gap(values, rows):
    return np.median(values, axis=0) - np.median(VALUES[rows], axis=0)


@pytest.mark.parametrize("method", ["auto", "populations", "cca"])
@pytest.mark.parametrize("shifted", [SHIFTED, VALUES + 2, 0.7 * VALUES - 0.5], ids=["day", "offset", "dim"])
def test_a_shifted_batch_is_brought_back(classifier, model, method, shifted):
    alignment = align(Aligner(classifier, compose([f"batch={method}"])), shifted[KNOWN])
    assert not alignment.is_withheld
    moved = alignment.correction.apply(CPU, shifted)
    for name in ("Naive CD4 T", "B", "NK", "Classical monocytes"):
        gaps = np.sort(np.abs(median_gap(moved[name == NAMES], name == NAMES)))
        # One marker is nearly drowned in background, and the bound on slopes leaves it short.
        assert gaps[-2] < 0.25 and gaps[-1] < 0.5
    found = np.array(model.populations)[
        label_corrected(classifier, shifted[KNOWN], alignment.correction).best_match
    ]
    assert np.mean(found == NAMES[KNOWN]) > 0.99


@pytest.mark.parametrize(("uncertainty", "expected"), [(0.012, False), (0.05, True)])
def test_a_moderate_shift_is_corrected_only_if_it_puts_many_cells_on_edges(uncertainty, expected):
    """A donor who is gated by a template has few cells on edges, even if a correction would halve them."""
    before = SimpleNamespace(mean_distance=1.6, uncertainty=uncertainty, classes=np.arange(100) < 7)
    after = SimpleNamespace(mean_distance=1.2, uncertainty=0.005, classes=np.zeros(100), coverage=1)
    assert POLICY.is_worthwhile(before, after) == expected


def test_the_report_names_the_marker_that_moved(aligner, study):
    counts, cd4 = COUNTS[KNOWN], study.markers.index("CD4")
    counts[:, cd4] /= 4
    shifts = np.array(align(aligner, scaled(counts)).shifts)
    assert shifts[cd4] == pytest.approx(np.log(4), abs=0.2)
    assert np.abs(np.delete(shifts, cd4)).max() < 0.3


@pytest.mark.parametrize(
    "rows",
    [
        KNOWN,
        np.flatnonzero(NAMES == "B"),
        np.r_[KNOWN[:2000], np.flatnonzero(NAMES == "NK")],
        np.r_[KNOWN[:2000], UNKNOWN],
        np.r_[KNOWN[:300], UNKNOWN],
        UNKNOWN,
        KNOWN[:120],
    ],
    ids=["usual", "sorted", "mostly NK", "half unknown", "nearly all unknown", "unknown", "small"],
)
def test_an_unshifted_sample_is_left_alone_whatever_it_holds(aligner, rows):
    alignment = align(aligner, VALUES[rows])
    assert alignment.correction is None
    assert not alignment.is_withheld
    assert alignment.shifts is None and not alignment.faults.markers


@pytest.mark.parametrize("method", ["populations", "cca"])
def test_a_forced_method_does_not_spoil_a_sorted_sample(classifier, model, method):
    values = VALUES[NAMES == "B"]
    correction = align(Aligner(classifier, compose([f"batch={method}"])), values).correction
    assert (
        np.mean(label_corrected(classifier, values, correction).best_match == model.populations.index("B"))
        > 0.99
    )


def test_real_differences_outlast_a_correction(aligner, classifier, model, study):
    rows = np.flatnonzero(NAMES != "NK")[:8000]
    values, names, cd25 = VALUES[rows], NAMES[rows], study.markers.index("CD25")
    values[names == "B", cd25] += 2.5
    shifted = scaled(shift_batch(5 * np.sinh(values), seed=2))
    correction = align(aligner, shifted).correction
    moved, labels = correction.apply(CPU, shifted), label_corrected(classifier, shifted, correction)
    assert np.median(moved[names == "B", cd25]) == pytest.approx(2.5, abs=0.6)
    # The planted cells lie inside the NK gate until discovery takes them out of it.
    assert np.mean(labels.population[names != PLANTED] == model.populations.index("NK")) < 0.002
    assert np.mean(labels.novelty[names == PLANTED] > 0.99) > 0.9


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda rng, values: values[:, rng.permutation(values.shape[1])],
        lambda rng, values: rng.permuted(values, axis=0),
        lambda rng, values: rng.uniform(0, 6, values.shape).astype(np.float32),
        lambda rng, values: 0 * values,
    ],
    ids=["wrong panel", "no populations", "noise", "blank"],
)
def test_an_unrecognisable_sample_is_withheld(aligner, classifier, model, corrupt):
    values = np.ascontiguousarray(corrupt(np.random.default_rng(0), VALUES[KNOWN]))
    alignment = align(aligner, values)
    assert alignment.is_withheld
    assert alignment.correction is None
    assert align(aligner, values, None, True).is_withheld
    assert not align(Aligner(classifier, compose(["alignment.withhold=false"])), values).is_withheld


@pytest.mark.parametrize("cells", [0, 1, 4, 99])
def test_a_tiny_sample_is_neither_corrected_nor_withheld(aligner, cells):
    alignment = align(aligner, SHIFTED[:cells])
    assert (alignment.correction, alignment.is_withheld) == (None, False)
    correction = align(aligner, SHIFTED[KNOWN]).correction
    assert align(aligner, SHIFTED[:cells], correction, True).correction is correction
    json.dumps(alignment.to_json(), allow_nan=False)


def test_batch_none_never_corrects(classifier, model):
    alignment = align(Aligner(classifier, compose(["batch=none"])), SHIFTED[KNOWN])
    assert (alignment.correction, alignment.is_withheld) == (None, False)


def test_cells_that_are_not_finite_change_nothing(aligner):
    values = SHIFTED[KNOWN[:1200]]
    spoilt = np.insert(values, [3, 900], np.float32([[np.nan], [np.inf]]), axis=0)
    assert align(aligner, spoilt).to_json() == align(aligner, values).to_json()


def test_cells_past_the_reference_stay_near_and_are_counted(aligner):
    values = SHIFTED[KNOWN]
    usual = align(aligner, values).beyond
    values[:100, 0] = 12
    alignment = align(aligner, values)
    assert alignment.correction.apply(CPU, values)[0, 0] == pytest.approx(12 + alignment.shifts[0], abs=0.3)
    assert alignment.beyond - usual == pytest.approx(100 / len(values), abs=0.005)


def test_an_alignment_survives_json_and_pickle(aligner):
    alignment = align(aligner, SHIFTED[KNOWN])
    for copy in (
        Alignment.from_json(json.loads(json.dumps(alignment.to_json()))),
        pickle.loads(pickle.dumps(alignment)),
    ):
        assert replace(copy, correction=None) == replace(alignment, correction=None)
        assert np.array_equal(copy.correction.apply(CPU, SHIFTED), alignment.correction.apply(CPU, SHIFTED))


def test_an_anchor_keeps_a_change_that_would_pass_for_a_gain(model, study, tmp_path):
    cd20 = study.markers.index("CD20")
    treated = COUNTS[KNOWN]
    treated[NAMES[KNOWN] == "B", cd20] *= 3
    for name, counts in {"control": COUNTS[KNOWN], "a": treated, "b": treated, "c": treated}.items():
        pd.DataFrame(shift_batch(counts, seed=1), columns=study.markers).to_parquet(
            tmp_path / f"{name}.parquet"
        )
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(
        "file_name,batch,anchor\ncontrol.parquet,2,yes\na.parquet,2,\nb.parquet,2,\nc.parquet,2,\n"
    )
    results = dgcytof.annotate(
        sorted(tmp_path.glob("*.parquet")),
        model,
        samples=sheet,
        overrides=["discovery.enabled=false", "report.enabled=false"],
    )
    b_cells = NAMES[KNOWN] == "B"
    moved = results.correction("a").apply(CPU, scaled(shift_batch(treated, seed=1)))
    assert median_gap(moved[b_cells], KNOWN[b_cells])[cd20] == pytest.approx(np.log(3), abs=0.25)


def test_pattern_similarity_is_the_correlation_of_correlations_whatever_the_mix(classifier):
    reference, values = ReferenceStatistics(classifier), VALUES[KNOWN]
    scores, pairs = classifier.score_values(values), np.triu_indices(values.shape[1], 1)
    swapped = np.ascontiguousarray(values[:, ::-1])
    expected = np.corrcoef(np.corrcoef(values.T)[pairs], np.corrcoef(swapped.T)[pairs])[0, 1]
    # Ours damps dim markers.
    assert SampleFit(reference, swapped, None, scores).pattern_similarity == pytest.approx(expected, abs=0.03)
    two = VALUES[np.isin(NAMES, ["B", "NK"])]
    assert reference.measure_fit(two, None).pattern_similarity == pytest.approx(1, abs=0.03)


def test_broad_gates_on_a_small_panel_do_not_take_in_noise_or_another_panel(shared_data):
    files = sorted(shared_data.glob("cohort/bcrxl/*.fcs"))
    gated = [apply_threshold_gates(file, shared_data / "cohort/bcrxl_panel.csv") for file in files]
    model, rng = dgcytof.train(gated[3], device="cpu"), np.random.default_rng(0)
    aligner = Aligner(Classifier(CPU, model), compose([]))
    real = [scaled(table[[one.name for one in model.markers]].to_numpy()[:3000]) for table in gated]
    noise = [scaled(rng.exponential(level, real[0].shape)) for level in (8, 30, 100)]
    shuffled = [np.ascontiguousarray(np.roll(values, 3, axis=1)) for values in real[:4]]
    assert all(align(aligner, values).is_withheld for values in noise + shuffled)
    assert not any(align(aligner, values).is_withheld for values in real)
    assert align(aligner, real[5] + 2).correction is not None
