"""Draw a bounded pool of cells from a cohort, without its batch effects and with its rare populations.

A survey fits each sample's cleaning rules, and batches are corrected. A scan then keeps each cell at a rate
that rises with its rarity.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_count
from dgcytof.core.samples import Sample
from dgcytof.execution.map_reduce import attribute_read_errors, retry_with_readable_samples
from dgcytof.execution.run_context import RunContext
from dgcytof.stages.classification.training import preload_libraries
from dgcytof.stages.clean import fit_cleaning
from dgcytof.stages.clustering.rarity import RarityScorer
from dgcytof.stages.sampling import KEY_RANGE, compute_cell_keys, compute_sample_seed
from dgcytof.workflows.unlabelled.batches import correct_batches
from dgcytof.workflows.unlabelled.fitting import CellPool, shorten_training
from dgcytof.workflows.unlabelled.reading import (
    RowSelection,
    SampleReader,
    choose_cofactor,
    map_selections,
    read_uniform_cells,
    select_rows,
)

POOL_CELLS = 24_000
MIN_CELL_COUNT = 100
MAX_SCANNED_EVENTS = 4_000_000
SURVEY_CELLS = 40_000

_PROFILE_CELLS = 1000
_PROFILE_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.98)


def draw_pool(context: RunContext, samples: Sequence[Sample]) -> tuple[CellPool, dict[str, str]]:
    """Return about POOL_CELLS cells, and the error message of each sample that could not be read.

    The pool depends on the seed and the samples' names and events, but not on their order or the workers.
    """
    if not (samples := [sample for sample in samples if sample.source.events]):
        raise InputError("No sample has events. Check the inputs with dgcytof inspect.")
    # The number of a library's threads can change a sum's last bit.
    with threadpool_limits(1), ThreadPoolExecutor(1) as thread:
        if context.backend.name == "cpu":  # On a GPU, cuML would import scipy.stats meanwhile.
            preload_libraries(shorten_training(context.settings).method.network, thread)
        return retry_with_readable_samples(
            samples, lambda readable, failures: (_draw_pool(context, readable), failures)
        )


def _draw_pool(context: RunContext, samples: list[Sample]) -> CellPool:
    settings, rng = context.settings, np.random.default_rng(context.settings.seed)
    cofactor = choose_cofactor(samples, settings)
    selections = [
        RowSelection(index, 0, sample.source.events, min(sample.source.events, _PROFILE_CELLS))
        for index, sample in enumerate(samples)
    ]
    readers = [SampleReader(sample, cofactor) for sample in samples]
    surveys = map_selections(context, "survey", selections, _survey_sample, readers, settings.clean)
    readers = [
        replace(reader, cleaning=cleaning) for reader, (cleaning, _) in zip(readers, surveys, strict=True)
    ]
    if settings.batch != "none":
        readers = correct_batches(context, readers, [profile for _, profile in surveys])

    uniform_values = read_uniform_cells(context, readers, SURVEY_CELLS)
    if len(uniform_values) < MIN_CELL_COUNT:
        raise InputError(
            f"The inputs have {format_count(len(uniform_values), 'cell')} with finite values after cleaning, "
            f"and at least {MIN_CELL_COUNT} are needed. Give more files, or check them with dgcytof inspect."
        )
    selections = select_rows(readers, MAX_SCANNED_EVENTS)
    cell_fraction = len(uniform_values) / sum(item.event_count for item in select_rows(readers, SURVEY_CELLS))
    rate = POOL_CELLS / cell_fraction / sum(item.event_count for item in selections)
    scorer = RarityScorer(uniform_values, rng) if rate < 1 else None
    parts = map_selections(context, "scan", selections, _scan_cells, readers, scorer, rate, settings.seed)
    values, weights = map(np.concatenate, zip(*parts, strict=True))
    corrections = {reader.sample.name: reader.correction for reader in readers}
    order = rng.permutation(len(values))
    return CellPool(values[order], weights[order], readers[0].markers, cofactor, corrections)


def _survey_sample(
    reader: SampleReader, selection: RowSelection, cleans: bool
) -> tuple[Any, np.ndarray | None]:
    """Return the sample's cleaning rules, and quantiles of its markers, or None if it has no cells."""
    with attribute_read_errors(sample := reader.sample):
        cleaning = fit_cleaning(sample.source, sample.scale, reader.cofactor) if cleans else None
    _, values = replace(reader, cleaning=cleaning).read_cells(selection)
    ranks = (np.array(_PROFILE_QUANTILES) * len(values)).astype(int)
    return cleaning, np.sort(values, axis=0)[ranks] if len(values) else None


def _scan_cells(
    reader: SampleReader, selection: RowSelection, scorer: RarityScorer | None, rate: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and weights of the cells that are kept: without a `scorer`, all of them."""
    rows, values = reader.read_cells(selection)
    probabilities = np.minimum(rate * scorer.score_cells(values), 1) if scorer else np.ones(len(rows))
    # Another stream than annotate's, whose sampled cells would otherwise favour the pool's.
    sample_seed = np.uint32(compute_sample_seed(seed, f"pool/{reader.sample.name}"))
    is_kept = compute_cell_keys(sample_seed, rows.astype(np.uint32)) < probabilities * KEY_RANGE
    return values[is_kept], (selection.stop - selection.start) / selection.event_count / probabilities[
        is_kept
    ]
