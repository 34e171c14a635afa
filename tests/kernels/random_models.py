"""Random models and cells, and what SciPy and float64 NumPy say about them."""

import os
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import special, stats

from dgcytof.core.cells import NONE, Labels, Status
from dgcytof.core.model import Curves, Model, Network, Novelty, RankSums, Thresholds
from dgcytof.stages.classification.classifier import CELL_MARGIN

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
CELLS = 45 if SIMULATED else 1500
"""Not a multiple of any tile or block. The simulator runs a Python thread for each cell."""


def random_counts(cells, markers, seed=0):
    random = np.random.default_rng(seed)
    present = random.random((cells, markers)) < 0.7
    return (random.exponential(40, (cells, markers)) * present).round().astype(np.float32)


def random_curves(random, rows, start, stop):
    values = np.sort(random.random((rows, 12)), axis=1)
    return Curves(
        *(np.float32(a) for a in (np.full(rows, start), np.full(rows, (stop - start) / 11), values))
    )


def random_model(markers=9, populations=4, hidden=(20, 11), density=1.0, seed=0):
    """Its thresholds lie among the scores of `random_counts`, so every rule has cells on both sides."""
    random = np.random.default_rng(seed)

    def normal(*shape, scale=1.0):
        return random.normal(0, scale, shape).astype(np.float32)

    sizes, classes = (2 * markers + 1, *hidden, populations + 1), populations + 1
    weights = [normal(a, b, scale=1.5 / np.sqrt(a * density)) for a, b in pairwise(sizes)]
    gain = normal(sizes[0])
    network = Network(
        marker=random.permutation(sizes[0]) % markers,
        gain=gain,
        offset=-2 * gain,
        limit=random.choice(np.float32([1, 8]), sizes[0]),
        weights=tuple((w - w.mean(axis=0)) * (random.random(w.shape) < density) for w in weights),
        biases=tuple(normal(size, scale=0.1) for size in sizes[1:]),
    )
    novelty = Novelty(
        centre=2 + normal(classes, markers),
        whiten=np.triu(normal(classes, markers, markers, scale=2 / markers)),
        edge_gain=normal(classes, 2, markers),
        edge_offset=normal(classes, 2, markers),
        edge=random_curves(random, classes, 0, 14),
        distance=random_curves(random, classes, 0, 6),
        combined=random_curves(random, 1, 0, 1),
    )
    ranks = RankSums(
        normal(populations, markers).astype(float) * 2 / np.sqrt(markers), np.full(populations, 3)
    )
    names = tuple(f"p{index}" for index in range(populations))
    bounds = np.tile(np.float32([[-np.inf], [np.inf]]), (populations, 1, markers))
    bounds[:, 0, 0], bounds[:, 1, -1] = random.uniform(3, 5, populations), random.uniform(0, 2, populations)
    thresholds = Thresholds(0, 1, 0.05, 2)
    model = Model((), names, 5.0, network, novelty, thresholds, ranks, None, bounds, None, {}, {})
    labels = expected_labels(model, np.arcsinh(random_counts(200, markers, seed=99) / 5))
    limits = np.quantile(labels.confidence, 0.4), *np.quantile(labels.novelty, [0.6, 0.7])
    confidence, unusual, far = (float(limit) + 1e-4 for limit in limits)
    return replace(model, thresholds=Thresholds(confidence, unusual, 0.05, far))


def interpolate(curves, rows, at):
    knots = np.arange(curves.values.shape[1])
    pairs = zip(np.broadcast_to(rows, len(at)), at, strict=True)
    return np.array(
        [np.interp(x, curves.start[r] + knots * curves.step[r], curves.values[r]) for r, x in pairs]
    )


def compute_outputs(net, values):
    x = np.clip(values[:, net.marker].astype(float) * net.gain + net.offset, -net.limit, net.limit)
    for layer, (weight, bias) in enumerate(zip(net.weights, net.biases, strict=True)):
        x = (np.maximum(x, 0) if layer else x) @ weight + bias
    return x


def expected_scores(model, values):
    outputs, count = compute_outputs(model.network, values), len(model.populations)
    x, novelty = np.c_[outputs[:, :count], outputs[:, count:].max(axis=1)], model.novelty
    own, values = x.argmax(axis=1), values.astype(float)
    return x, np.linalg.norm(
        np.einsum("ni,nij->nj", values - novelty.centre[own], novelty.whiten[own]), axis=1
    )


def expected_parents(model, values, is_aside):
    outputs, gates = compute_outputs(model.network, values).argmax(axis=1), model.parent_gates
    names, parents = (*model.populations, None, *model.enclosing_gates), np.full(len(values), NONE)
    for index, (output, cell) in enumerate(zip(outputs, values, strict=True)):
        name = names[output]
        if output < len(model.populations):
            name = name if is_aside[index] else None
            while name is not None:
                if name in gates:
                    lower, upper = model.parent_bounds[gates.index(name)]
                    if ((lower <= cell) & (cell <= upper)).all():
                        break
                name = model.parents.get(name)
        parents[index] = NONE if name is None else gates.index(name)
    return parents


def add_random_hierarchy(model):
    """Nest the first three populations, and split the ungated output in three."""
    rng, network = np.random.default_rng(1), model.network
    extra = rng.permuted(network.weights[-1][:, :2], axis=0)
    bounds = np.tile(np.float32([[-np.inf], [np.inf]]), (3, 1, model.gate_bounds.shape[2]))
    bounds[:, 1, 1] = 2, 3.5, 1
    return replace(
        model,
        network=replace(
            network,
            weights=(*network.weights[:-1], np.c_[network.weights[-1], extra]),
            biases=(*network.biases[:-1], np.r_[network.biases[-1], np.float32([0.1, -0.1])]),
        ),
        parents={"p0": "p1", "p1": "inner", "p2": "inner", "inner": "outer"},
        enclosing_gates=("outer", "inner"),
        parent_bounds=bounds,
    )


def expected_labels(model, values):
    shape, limits = model.novelty, model.thresholds
    logits, distance = expected_scores(model, values)
    best, own = logits[:, :-1].argmax(axis=1), logits.argmax(axis=1)
    probability = special.softmax(compute_outputs(model.network, values), axis=1)[:, : len(model.populations)]
    confidence = probability.max(axis=1)
    excess = (values[:, None].astype(float) * shape.edge_gain[own] + shape.edge_offset[own]).max(axis=(1, 2))
    score = np.maximum(interpolate(shape.distance, own, distance), interpolate(shape.edge, own, excess))
    novelty = interpolate(shape.combined, 0, score)

    sums, counts = model.ranks.sums, model.ranks.counts
    with np.errstate(invalid="ignore"):
        ranks = stats.rankdata(values, axis=1) - (values.shape[1] + 1) / 2
        correlations = ranks / np.linalg.norm(ranks, axis=1, keepdims=True) @ sums.T / counts
    homology = (np.square(sums).sum(axis=1) - counts) / (counts * (counts - 1))
    allowed = (correlations > homology) & (probability >= limits.likely * confidence[:, None])
    returned = np.where(allowed.any(axis=1), np.where(allowed, correlations, -2).argmax(axis=1), best)

    lower, upper = model.gate_bounds[best].swapaxes(0, 1)
    is_outside = ((values < lower - CELL_MARGIN) | (values > upper + CELL_MARGIN)).any(axis=1)
    is_aside = (confidence < limits.confidence) | (novelty > limits.novelty)
    cases = [own != best, ~is_aside, (novelty >= limits.far) & is_outside & ~allowed.any(axis=1)]
    status = np.select(cases, [Status.UNGATED, Status.KNOWN, Status.UNASSIGNED], Status.CALIBRATED)
    return Labels(
        confidence=confidence,
        novelty=novelty,
        correlation=np.where(is_aside & (own == best), correlations[np.arange(len(best)), returned], np.nan),
        best_match=best,
        runner_up=np.c_[np.argsort(-logits[:, :-1], axis=1, kind="stable"), np.full(len(best), NONE)][:, 1],
        population=np.select([status == Status.KNOWN, status == Status.CALIBRATED], [best, returned], NONE),
        parent=expected_parents(model, values, is_aside),
        status=status,
        reason=np.zeros_like(status),
    )


def assert_same_labels(actual, expected):
    for name, column in expected._asdict().items():
        np.testing.assert_array_equal(getattr(actual, name), column, err_msg=name)
