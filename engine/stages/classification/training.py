"""Train the network on gated cells and on synthetic cells that the teacher labels."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Executor
from importlib import import_module
from itertools import pairwise

import numpy as np

from dgcytof.conf.method import NetworkSettings
from dgcytof.core.model import Network
from dgcytof.stages.classification.batch_sampler import ABSENT_LOGIT, BatchSampler

MIN_BATCH_COUNT = 1000
MAX_TEACHER_CELLS = 30_000
TEACHER_CELLS_PER_BATCH = 12
"""The teacher's cost follows its cells, so this keeps it in proportion to a shortened training."""
MAX_Z_SCORE = 20.0
MIN_DEVIATION = 0.1
"""In arcsinh units. A marker that hardly varies in the reference must not dominate in another sample."""
INITIAL_STEP_SLOPE = 4.0
"""Per standard deviation of the marker."""


def train_network(
    values: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    settings: NetworkSettings,
    seed: int,
    device: str = "cpu",
    report_progress: Callable[[float], None] | None = None,
) -> Network:
    """Fit arcsinh `values` to `classes`. `report_progress` receives each further fraction of the work."""
    rng = np.random.default_rng(seed)
    batch_count = math.ceil(settings.epochs * len(values) / settings.batch_size)
    batch_count = min(max(batch_count, MIN_BATCH_COUNT), settings.batches)
    sampler = BatchSampler(values, classes, class_count, settings, rng)
    cuts = np.empty(0, np.int32), np.empty(0, np.float32)
    if _needs_teacher(settings):
        from dgcytof.stages.classification.teacher import fit_teacher

        max_cells = min(TEACHER_CELLS_PER_BATCH * max(batch_count, MIN_BATCH_COUNT), MAX_TEACHER_CELLS)
        teacher = fit_teacher(values, classes, class_count, max_cells, rng)
        cuts = teacher.find_cuts(settings.steps)
        sampler.add_synthetic_cells(teacher.predict_probabilities, batch_count)

    initial = _initialise_network(values, cuts, class_count, settings, rng)
    from dgcytof.stages.classification.optimiser import optimise_network

    network = optimise_network(initial, sampler, batch_count, settings, seed, device, report_progress)
    is_absent = sampler.sizes == 0
    network.weights[-1][:, is_absent], network.biases[-1][is_absent] = 0, ABSENT_LOGIT
    return network


def preload_libraries(settings: NetworkSettings, thread: Executor) -> None:
    """Import on `thread` what `train_network` needs. Torch takes seconds."""
    if _needs_teacher(settings):  # LightGBM may import scipy.stats, which fails on a partly imported Torch.
        import_module("dgcytof.stages.classification.teacher")
    thread.submit(import_module, "dgcytof.stages.classification.optimiser")


def _needs_teacher(settings: NetworkSettings) -> bool:
    return bool(settings.steps or int(settings.batch_size * settings.synthetic))


def _initialise_network(
    values: np.ndarray,
    cuts: tuple[np.ndarray, np.ndarray],
    class_count: int,
    settings: NetworkSettings,
    rng: np.random.Generator,
) -> Network:
    """Return a z-score for each marker, a step at each of `cuts`, and random layers."""
    marker_count = values.shape[1]
    deviation = np.maximum(values.std(axis=0, dtype=np.float64), MIN_DEVIATION)
    marker = np.r_[np.arange(marker_count), cuts[0]]
    is_step = np.arange(len(marker)) >= marker_count
    gain = np.where(is_step, INITIAL_STEP_SLOPE, 1) / (deviation[marker] if settings.standardise else 1)
    layers = [
        rng.uniform(-1, 1, (inputs + 1, outputs)).astype(np.float32) / math.sqrt(inputs)
        for inputs, outputs in pairwise([len(marker), *settings.hidden, class_count])
    ]
    return Network(
        marker=marker,
        gain=gain.astype(np.float32),
        offset=(-gain * np.r_[values.mean(axis=0, dtype=np.float64), cuts[1]]).astype(np.float32),
        limit=np.where(is_step, 1, MAX_Z_SCORE).astype(np.float32),
        weights=tuple(layer[:-1] for layer in layers),
        biases=tuple(layer[-1] for layer in layers),
    )
