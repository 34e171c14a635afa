"""Correct a cohort's batches towards its most typical one, the template, so that no cluster splits by batch.

A sample with no stated batch is a batch of its own. Corrections are fitted as in `annotate`, with the
template's clusters for populations, but are judged by how well they mix a batch's cells with the template's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.method import MethodSettings
from dgcytof.conf.settings import Settings
from dgcytof.core.model import Model
from dgcytof.execution.map_reduce import map_items
from dgcytof.execution.run_context import RunContext
from dgcytof.stages.alignment.aligner import MIN_SAMPLE_CELLS, Aligner
from dgcytof.stages.alignment.correction import Correction
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.clustering.agglomeration import cluster_cells
from dgcytof.stages.sampling import spread_rows
from dgcytof.workflows.fit import fit_model
from dgcytof.workflows.unlabelled.fitting import CellPool, shorten_training
from dgcytof.workflows.unlabelled.reading import SampleReader, read_uniform_cells, select_rows

TEMPLATE_CELLS = 8000
MAX_SAMPLE_MIXING, MAX_BATCH_MIXING = 0.4, 0.8
"""`batch=auto` leaves a sample or a stated batch that mixes better than this. Donors reach 0.5 to 0.9."""
MIN_MIXING_GAIN = 0.1
MAX_RELATIVE_SHIFT = 0.7
"""Of the template's standard deviation. A larger correction would turn one sorted population into another."""

_MIXING_CELLS, _MIXING_NEIGHBOURS = 600, 6
_MIN_TEMPLATE_CELLS = 500
_TEMPLATE_TRAINING_BATCHES = 150


class _Batch(NamedTuple):
    """The samples that a batch is measured on: its anchors, if it has any. `event_count` is a task's cost."""

    sample_indices: tuple[int, ...]
    event_count: int

    def read_cells(self, readers: Sequence[SampleReader], event_count: int) -> np.ndarray:
        members = [readers[index] for index in self.sample_indices]
        selections = select_rows(members, event_count)
        return np.concatenate([members[item.sample_index].read_cells(item)[1] for item in selections])


def correct_batches(
    context: RunContext, readers: list[SampleReader], profiles: Sequence[np.ndarray | None]
) -> list[SampleReader]:
    """Return `readers` with corrections. `profiles` are each sample's marker quantiles, if it has cells."""
    samples, settings = [reader.sample for reader in readers], context.settings
    keys = [f"sample {item.name}" if item.batch is None else f"batch {item.batch}" for item in samples]
    members = defaultdict(list)
    for index, key in enumerate(keys):
        if profiles[index] is not None:
            members[key].append(index)
    if len(members) < 2:
        return readers
    sizes = [sum(samples[index].source.events for index in indices) for indices in members.values()]
    batch_profiles = [
        np.mean(np.array([profiles[index] for index in item]), axis=0) for item in members.values()
    ]
    template_indices = members.pop(
        list(members)[_find_typical_batch(np.array(batch_profiles), np.array(sizes))]
    )
    template = read_uniform_cells(context, [readers[index] for index in template_indices], TEMPLATE_CELLS)
    if len(template) < _MIN_TEMPLATE_CELLS:
        return readers

    batches = {
        key: _Batch(tuple([index for index in indices if samples[index].anchor] or indices), TEMPLATE_CELLS)
        for key, indices in members.items()
    }
    if settings.batch == "auto":
        mixings = map_items(context, "survey", batches, _measure_batch_mixing, (readers, template))
        batches = {
            key: batch
            for key, batch in batches.items()
            if mixings[key] < (MAX_BATCH_MIXING if key.startswith("batch") else MAX_SAMPLE_MIXING)
        }
        settings = replace(settings, batch="populations")
    if not batches:
        return readers
    with context.timer("align"):
        pool = CellPool(template, np.ones(len(template)), readers[0].markers, readers[0].cofactor)
        model = _fit_template_model(context, pool)
    shared = readers, template, model, settings
    corrections = map_items(context, "align", batches, _fit_correction, shared) if model else {}
    return [
        replace(reader, correction=corrections.get(key)) for reader, key in zip(readers, keys, strict=True)
    ]


def _find_typical_batch(profiles: np.ndarray, sizes: np.ndarray) -> int:
    """Return the batch nearest the median profile, of those that are not small. Of two, it is the larger."""
    deviations = np.abs(profiles - np.median(profiles, axis=0)).mean(axis=(1, 2)) * (len(sizes) > 2)
    return int(np.lexsort((-sizes, deviations, sizes < min(TEMPLATE_CELLS, sizes.max() / 2)))[0])


def _fit_template_model(context: RunContext, pool: CellPool) -> Model | None:
    """Return None if the template's cells are all alike."""
    label = cluster_cells(context.backend, pool.values, pool.weights, None, context.settings.seed)
    reference = pool.build_reference(label, tuple(map(str, range(label.max() + 1))))
    settings = replace(context.settings, method=MethodSettings())
    settings = shorten_training(settings, batches=_TEMPLATE_TRAINING_BATCHES)
    return fit_model(reference, settings, context.backend) if label.any() else None


def _measure_mixing(values: np.ndarray, template: np.ndarray) -> float:
    """Return twice the fraction of neighbours that are the template's: 1 if both are alike, 0 if apart."""
    count = min(len(values), len(template), _MIXING_CELLS)
    if count < MIN_SAMPLE_CELLS:
        return 1.0
    values, template = (cells[spread_rows(len(cells), count)] for cells in (values, template))
    neighbours, _ = CpuBackend().find_neighbours(
        np.vstack([template, values]), values, _MIXING_NEIGHBOURS + 1
    )
    return 2 * float(np.mean(neighbours[:, 1:] < count))


def _measure_batch_mixing(readers: Sequence[SampleReader], template: np.ndarray, batch: _Batch) -> float:
    return _measure_mixing(batch.read_cells(readers, _MIXING_CELLS), template)


def _fit_correction(
    readers: Sequence[SampleReader], template: np.ndarray, model: Model, settings: Settings, batch: _Batch
) -> Correction | None:
    backend, values = CpuBackend(), batch.read_cells(readers, settings.alignment.cells)
    correction = Aligner(Classifier(backend, model), settings).fit_batch(values)
    if correction is None:
        return None
    corrected = correction.apply(backend, values)
    is_modest = np.square(corrected - values).mean() < MAX_RELATIVE_SHIFT**2 * template.var(axis=0).mean()
    gain = _measure_mixing(corrected, template) - _measure_mixing(values, template)
    return correction if is_modest and gain > MIN_MIXING_GAIN else None
