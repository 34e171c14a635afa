"""A random model and random events that reach every branch of the kernels, for the device checks."""

from itertools import pairwise

import numpy as np
from numpy import float32 as f32

from dgcytof.core.cells import DEBRIS, NONE
from dgcytof.core.model import Curves, Network, Novelty
from dgcytof.core.samples import Block
from dgcytof.kernels.cell import GateTree, Rules
from dgcytof.kernels.segments import Segment, pack_curves

CELL_COUNT = 1500
"""Not a multiple of any block or tile."""
MARKER_COUNT, POPULATION_COUNT = 37, 5
CLASS_COUNT = POPULATION_COUNT + 1
NON_FINITE_COUNT = 2
"""So many of the first events have a value that is not finite."""


def make_events() -> Block:
    """Return big-endian counts with ties, spare channels, events that are not finite and a constant one."""
    rng, shape = np.random.default_rng(0), (CELL_COUNT, MARKER_COUNT + 3)
    counts = (rng.exponential(40, shape) * (rng.random(shape) < 0.7)).round().astype(">f4")
    columns = rng.permutation(shape[1])[:MARKER_COUNT]
    counts[0, columns[0]], counts[1, columns[-1]], counts[2] = np.nan, np.inf, 0
    return Block(counts, columns)


def make_segments() -> list[Segment]:
    """Split `make_events` into two segments that differ in every option."""
    rng, events = np.random.default_rng(2), make_events()
    first, second = np.array_split(events.data, 2)
    return [
        Segment(
            Block(first, events.columns),
            gain=1 / 5,
            curves=pack_curves(_make_curves(rng, MARKER_COUNT, 0, 4)),
            cleaning_rules=[(DEBRIS, [(0, 50.0, True), (1, 20.0, False)])],
        ),
        Segment(
            Block(np.asfortranarray(np.arcsinh(second / 4), f32), events.columns),
            gate_offsets=rng.normal(0, 0.1, MARKER_COUNT),
            is_withheld=np.arange(CLASS_COUNT) == 1,
        ),
    ]


def make_model() -> tuple[Network, Novelty, Rules]:
    """Return random weights, and rules under which the cells get every status."""
    rng = np.random.default_rng(1)

    def draw_normal(scale: float, *shape: int) -> np.ndarray:
        return rng.normal(0, scale, shape).astype(f32)

    sizes = 2 * MARKER_COUNT, 48, 32, CLASS_COUNT + 2
    gain = draw_normal(1, sizes[0])
    weights = [draw_normal(2 / np.sqrt(inputs), inputs, outputs) for inputs, outputs in pairwise(sizes)]
    network = Network(
        marker=np.arange(sizes[0]) % MARKER_COUNT,
        gain=gain,
        offset=-2 * gain,
        limit=np.repeat([8, 1], MARKER_COUNT).astype(f32),
        weights=tuple(weight - weight.mean(axis=0) for weight in weights),
        biases=tuple(draw_normal(0.1, size) for size in sizes[1:]),
    )
    novelty = Novelty(
        centre=2 + draw_normal(1, CLASS_COUNT, MARKER_COUNT),
        whiten=np.triu(draw_normal(0.1, CLASS_COUNT, MARKER_COUNT, MARKER_COUNT)),
        edge_gain=draw_normal(1, CLASS_COUNT, 2, MARKER_COUNT),
        edge_offset=draw_normal(1, CLASS_COUNT, 2, MARKER_COUNT),
        edge=_make_curves(rng, CLASS_COUNT, 2, 17),
        distance=_make_curves(rng, CLASS_COUNT, 2, 7),
        combined=_make_curves(rng, 1, 0, 1),
    )
    rules = Rules(
        edge=pack_curves(novelty.edge),
        distance=pack_curves(novelty.distance),
        combined=pack_curves(novelty.combined),
        mean_ranks=draw_normal(0.1, POPULATION_COUNT, MARKER_COUNT),
        homology=np.zeros(POPULATION_COUNT, f32),
        gate_bounds=np.tile(np.array([[-1], [4.5]], f32), (POPULATION_COUNT, 1, MARKER_COUNT)),
        min_confidence=f32(0.7),
        max_novelty=f32(0.55),
        log_likely=f32(-3),
        far_novelty=f32(0.6),
        calibrates=True,
        tree=GateTree(
            innermost=np.array([0, 1, 1, NONE, 0], np.int32),
            parent=np.array([NONE, 0], np.int32),
            of_output=np.array([NONE, 0, 1], np.int32),
            bounds=np.array([[[-1], [5]], [[-1], [4.2]]], f32).repeat(MARKER_COUNT, axis=2),
        ),
    )
    return network, novelty, rules


def _make_curves(rng: np.random.Generator, row_count: int, start: float, stop: float) -> Curves:
    values = np.linspace(0, 0.9, 9) + rng.uniform(0, 0.1, (row_count, 9))
    return Curves(
        np.full(row_count, start, f32), np.full(row_count, (stop - start) / 8, f32), values.astype(f32)
    )
