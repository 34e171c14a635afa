"""The classifier on each back end, against float64 NumPy and SciPy."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from random_models import (
    CELLS,
    SIMULATED,
    add_random_hierarchy,
    assert_same_labels,
    expected_labels,
    expected_scores,
    interpolate,
    random_counts,
    random_curves,
    random_model,
)

from dgcytof.core.cells import DEAD, DEBRIS, NONE, Status, concatenate_labels
from dgcytof.core.samples import Block
from dgcytof.kernels.segments import Segment, pack_curves
from dgcytof.network import compute_logits
from dgcytof.stages.classification.classifier import Classifier

MARKERS = 9
ALL_COLUMNS = np.arange(MARKERS)


def label_block(classifier, block, gain=1 / 5, **options):
    return classifier.label_on_host(classifier.load_batch([Segment(block, gain, **options)]))


def transform_block(classifier, block, rows=None, gain=1 / 5, **options):
    return classifier.backend.download(
        classifier.load_batch([Segment(block, gain, **options)]).transform(rows)
    )


@pytest.fixture(scope="module")
def classifier(backend):
    return Classifier(backend, random_model(MARKERS))


@pytest.fixture(scope="module")
def counts():
    return random_counts(CELLS, MARKERS)


@pytest.fixture(scope="module")
def labels(classifier, counts):
    return label_block(classifier, Block(counts, ALL_COLUMNS))


@pytest.mark.parametrize(
    ("markers", "populations", "hidden", "density"),
    [(2, 1, (), 1), (13, 6, (31,), 0.3), (35, 14, (128, 64, 32), 1), (128, 300, (40, 7), 0.6)],
)
def test_scores_and_labels_equal_those_of_numpy_and_the_torch_module(
    backend, markers, populations, hidden, density
):
    model = random_model(markers, populations, hidden, density)
    values = np.arcsinh(random_counts(5 if SIMULATED and markers > 64 else CELLS, markers) / 5)
    classifier = Classifier(backend, model)
    # Float32 sums of up to 257 terms, layer after layer.
    scores = classifier.score_values(values)
    for actual, expected in zip(scores[1:], expected_scores(model, values), strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-5)
    np.testing.assert_allclose(scores.logits, compute_logits(model.network, values), atol=3e-5)
    actual, expected = classifier.label_values(values), expected_labels(model, values)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-5)
    np.testing.assert_allclose(actual.novelty, expected.novelty, atol=1e-5)
    for name in ("best_match", "runner_up", "status", "population"):
        # One cell in a thousand may lie within rounding of a tie or a threshold.
        assert np.count_nonzero(getattr(actual, name) != getattr(expected, name)) <= CELLS // 1000


def test_every_rule_is_met_by_the_test_cells(classifier, counts, labels):
    expected = expected_labels(classifier.model, np.arcsinh(counts / 5))
    assert set(labels.status) == {Status.KNOWN, Status.CALIBRATED, Status.UNGATED, Status.UNASSIGNED}
    assert ((labels.status == Status.CALIBRATED) & (labels.population != labels.best_match)).any()
    np.testing.assert_array_equal(labels.population, expected.population)
    np.testing.assert_allclose(labels.correlation, expected.correlation, atol=1e-6)


def test_parent_is_the_innermost_gate_around_an_ungated_or_set_aside_cell(backend, classifier, counts):
    model, values = add_random_hierarchy(classifier.model), np.arcsinh(counts / 5)
    scores, expected = Classifier(backend, model).score_values(values), expected_labels(model, values)
    if not SIMULATED:
        assert set(expected.parent[expected.status == Status.UNGATED]) == {NONE, 0, 1}
        assert set(expected.parent[expected.status == Status.CALIBRATED]) == {NONE, 0, 1, 2}
    for name in ("parent", "status", "runner_up"):
        np.testing.assert_array_equal(getattr(scores.labels, name), getattr(expected, name))
    np.testing.assert_allclose(scores.labels.confidence, expected.confidence, atol=1e-5)
    np.testing.assert_allclose(scores.logits, expected_scores(model, values)[0], atol=3e-5)


def test_runner_up_breaks_ties_by_index(backend, classifier, counts):
    network = classifier.model.network
    weights, biases = (*network.weights[:-1], network.weights[-1] * 0), network.biases[:-1]
    for logits, expected in {(0, 0, 0, 0): (0, 1), (1, 1, 2, 1): (2, 0), (0, 2, 1, 2): (1, 3)}.items():
        constant = replace(network, weights=weights, biases=(*biases, np.float32([*logits, 9])))
        labels = Classifier(backend, replace(classifier.model, network=constant)).label_values(counts[:1])
        assert (labels.best_match[0], labels.runner_up[0]) == expected


def unaligned(counts):
    return np.frombuffer(b"\0" + counts.astype(">f4").tobytes(), ">f4", offset=1).reshape(counts.shape)


LAYOUTS = {
    "big-endian, unaligned and read-only": lambda x: Block(unaligned(x), ALL_COLUMNS),
    "by column": lambda x: Block(np.asfortranarray(np.vstack([x, x]))[: len(x)], ALL_COLUMNS),
    "among other channels": lambda x: Block(np.c_[x[:, ::-1], x[:, :2] * np.nan], ALL_COLUMNS[::-1]),
    "among many channels": lambda x: Block(np.repeat(x, 3, axis=1), 3 * ALL_COLUMNS),
    "backwards": lambda x: Block(x[::-1].copy()[::-1], ALL_COLUMNS),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_in_memory_changes_nothing(classifier, counts, labels, layout):
    assert_same_labels(label_block(classifier, LAYOUTS[layout](counts)), labels)


@pytest.mark.parametrize("order", "CF")
def test_a_block_on_the_device_gives_the_same(backend, classifier, counts, labels, order):
    block = Block(backend.upload(np.array(counts, order=order))[3:], ALL_COLUMNS)
    assert_same_labels(label_block(classifier, block), labels.take(slice(3, None)))
    rows = np.array([0, 5])
    np.testing.assert_allclose(
        transform_block(classifier, block, rows), np.arcsinh(counts[rows + 3] / 5), 1e-6
    )


def test_a_cell_does_not_depend_on_its_chunk_or_thread(classifier, counts, labels):
    chunks = np.split(np.random.default_rng(0).permutation(CELLS), [0, 1, 8, CELLS // 2])
    with ThreadPoolExecutor(3) as threads:
        actual = threads.map(lambda rows: label_block(classifier, Block(counts[rows], ALL_COLUMNS)), chunks)
    for rows, part in zip(chunks, actual, strict=True):
        assert_same_labels(part, labels.take(rows))


def test_values_are_the_ones_that_were_labelled(classifier, counts, labels):
    values = transform_block(classifier, Block(counts, ALL_COLUMNS))
    assert_same_labels(classifier.label_values(values), labels)
    np.testing.assert_array_equal(transform_block(classifier, Block(values, ALL_COLUMNS), gain=0), values)


def test_arcsinh_is_right_to_float32_over_its_whole_range(classifier):
    sizes = np.r_[np.geomspace(1e-30, 3e38, MARKERS * CELLS), np.linspace(0, 5, MARKERS * CELLS)]
    counts = (sizes * np.resize([1, -1], len(sizes))).astype(np.float32).reshape(-1, MARKERS)
    values = transform_block(classifier, Block(counts, ALL_COLUMNS))
    np.testing.assert_allclose(values, np.arcsinh(counts.astype(float) / 5), rtol=6e-7)


@pytest.mark.parametrize("gain", [1 / 5, 0])
def test_cells_that_are_not_finite_are_removed_and_harm_no_other(classifier, counts, gain):
    curves = pack_curves(random_curves(np.random.default_rng(0), MARKERS, 0, 4))
    clean, broken = counts[:12], counts[:12].copy()
    broken[0, 0], broken[1, -1], broken[2, 4], broken[3] = np.nan, np.inf, -np.inf, 3e38
    actual, expected = (
        label_block(classifier, Block(x, ALL_COLUMNS), gain, curves=curves) for x in (broken, clean)
    )
    assert (actual.status[:3] == Status.REMOVED).all()
    assert (np.r_[actual.best_match[:3], actual.runner_up[:3], actual.population[:3]] == NONE).all()
    assert np.isnan([actual.confidence[:3], actual.novelty[:3]]).all()
    assert 0 <= actual.confidence[3] <= 1 and 0 <= actual.novelty[3] <= 1
    assert_same_labels(actual.take(slice(4, None)), expected.take(slice(4, None)))


def test_a_correction_is_added_after_the_arcsinh(classifier, counts):
    curves = random_curves(np.random.default_rng(0), MARKERS, 0.5, 3)
    plain = np.arcsinh(counts.astype(float) / 5)
    shifts = np.column_stack([interpolate(curves, marker, plain[:, marker]) for marker in ALL_COLUMNS])
    values = transform_block(classifier, Block(counts, ALL_COLUMNS), curves=pack_curves(curves))
    np.testing.assert_allclose(values, plain + shifts, atol=2e-6)
    actual = label_block(classifier, Block(counts, ALL_COLUMNS), curves=pack_curves(curves))
    assert_same_labels(actual, classifier.label_values(values))


def test_gate_offsets_move_the_networks_inputs_alone(classifier, counts):
    values, offsets = np.arcsinh(counts / 5), np.linspace(-0.3, 0.3, MARKERS, dtype=np.float32)
    plain, shifted = classifier.score_values(values), classifier.score_values(values, offsets)
    np.testing.assert_allclose(
        shifted.logits, expected_scores(classifier.model, values + offsets)[0], atol=3e-5
    )
    has_same_class = plain.logits.argmax(axis=1) == shifted.logits.argmax(axis=1)
    np.testing.assert_array_equal(shifted.distance[has_same_class], plain.distance[has_same_class])


def test_the_first_cleaning_rule_that_an_event_meets_removes_it(classifier, counts, labels):
    rules = [(DEBRIS, [(9, 30, True), (10, 10, False)]), (DEAD, [(9, 40, True)])]
    extra = random_counts(CELLS, 2, seed=5)
    actual = label_block(
        classifier, Block(unaligned(np.c_[counts, extra]), ALL_COLUMNS), cleaning_rules=rules
    )
    reason = np.select([(extra[:, 0] > 30) & (extra[:, 1] < 10), extra[:, 0] > 40], [DEBRIS, DEAD])
    np.testing.assert_array_equal(actual.reason, reason)
    np.testing.assert_array_equal(actual.status == Status.REMOVED, reason > 0)
    assert_same_labels(actual.take(reason == 0), labels.take(reason == 0))


def test_withheld_classes_lose_their_population_and_keep_their_best_match(classifier, counts, labels):
    withheld = np.bincount(labels.population[labels.population != NONE]).argmax()
    is_withheld = np.isin(np.arange(5), [withheld, 4])
    actual = label_block(classifier, Block(counts, ALL_COLUMNS), is_withheld=is_withheld)
    expected = np.where(labels.population == NONE, labels.best_match, labels.population) == withheld
    expected |= labels.status == Status.UNGATED
    np.testing.assert_array_equal(actual.status == Status.WITHHELD, expected)
    assert (actual.population[expected] == NONE).all() and (actual.best_match == labels.best_match).all()
    assert_same_labels(actual.take(~expected), labels.take(~expected))


def test_a_batch_that_spans_files_gives_each_its_own_options(classifier, counts):
    curves = pack_curves(random_curves(np.random.default_rng(0), MARKERS, 0.5, 3))
    parts = np.split(counts, [7, 7, 30])
    options = [{"curves": curves}, {}, {"gate_offsets": np.full(MARKERS, 0.2)}, {"curves": curves[::-1]}]
    segments = [
        Segment(LAYOUTS[layout](part), gain, **more)
        for layout, part, gain, more in zip(LAYOUTS, parts, [0.2, 0.2, 0.1, 0.3], options, strict=False)
    ]
    separate = [
        classifier.label_on_host(classifier.load_batch([item])) for item in segments if len(item.block.data)
    ]
    assert_same_labels(
        classifier.label_on_host(classifier.load_batch(segments)), concatenate_labels(separate)
    )


def test_the_papers_calibration_is_left_to_the_workflow(backend, classifier, counts, labels):
    model = replace(classifier.model, settings={"method": {"calibration": {"against": "cohort"}}})
    actual = label_block(Classifier(backend, model), Block(counts, ALL_COLUMNS))
    aside = np.isin(labels.status, [Status.CALIBRATED, Status.UNASSIGNED])
    assert (actual.status[aside] == Status.UNASSIGNED).all() and (actual.population[aside] == NONE).all()
    assert_same_labels(actual.take(~aside), labels.take(~aside))


def test_a_network_pruned_to_nothing_gives_its_biases(backend, classifier, counts):
    network = classifier.model.network
    pruned = replace(network, weights=(*network.weights[:-1], network.weights[-1] * 0))
    logits = Classifier(backend, replace(classifier.model, network=pruned)).score_values(counts[:3]).logits
    np.testing.assert_array_equal(logits, [network.biases[-1]] * 3)


def test_cells_that_do_not_fit_the_model_are_refused(classifier, counts):
    with pytest.raises(ValueError, match="9 markers"):
        classifier.label_values(counts[:, 1:])
    with pytest.raises(ValueError, match="columns do not fit"):
        label_block(classifier, Block(counts, ALL_COLUMNS + 1))
    with pytest.raises(TypeError, match="float32"):
        label_block(classifier, Block(counts.astype(float), ALL_COLUMNS))


def test_a_back_end_can_be_sent_to_a_worker(backend):
    assert pickle.loads(pickle.dumps(backend)).description == backend.description
