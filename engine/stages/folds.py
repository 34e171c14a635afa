"""Splitting a reference for cross-validation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dgcytof.core.cells import NONE
from dgcytof.core.samples import Reference
from dgcytof.stages.metrics import count_pairs


@dataclass(frozen=True)
class Split:
    """`fold` is the fold that holds each cell out. `unit` is the largest unit that no fold divides."""

    fold: np.ndarray
    fold_count: int
    unit: Literal["group", "sample", "cell"]
    description: str


def split_reference(reference: Reference, fold_count: int, seed: int, *, whole_samples: bool = True) -> Split:
    """Hold out whole groups, else whole samples, where several share populations; else hold out cells."""
    is_gated = reference.label != NONE
    units: dict[Literal["group", "sample"], np.ndarray] = {"sample": reference.sample}
    if reference.groups is not None:
        units = {"group": np.unique(reference.groups, return_inverse=True)[1][reference.sample], **units}
    reason = "as requested; cells of one sample are on both sides"
    for unit, codes in units.items() if whole_samples else ():
        shape = (int(codes.max()) + 1, len(reference.populations))
        counts = count_pairs(codes[is_gated], reference.label[is_gated], shape)
        unit_count = int(counts.any(axis=1).sum())
        if unit_count < 2:
            reason = "because the gated cells are of one sample; scores on new samples may be lower"
            continue
        used_folds = min(fold_count, unit_count)
        fold = _assign_folds(counts, used_folds)[codes]
        if np.mean(find_untrained_populations(reference, fold)[reference.label[is_gated]]) < 0.5:
            held_out = "groups of samples" if unit == "group" else "samples"
            description = (
                f"{used_folds}-fold cross-validation, holding out whole {held_out} ({unit_count} in all)."
            )
            return Split(fold, used_folds, unit, description)
        reason = "because most gated cells are of populations that the samples do not share"
    fold_count = min(fold_count, int(is_gated.sum()))
    fold = (compute_stratified_ranks(reference.label, seed) % fold_count).astype(np.int8)
    description = f"{fold_count}-fold cross-validation over cells, stratified by population, {reason}."
    return Split(fold, fold_count, "cell", description)


def compute_stratified_ranks(label: np.ndarray, seed: int) -> np.ndarray:
    """Rank cells by class, and randomly within a class, so that every n-th rank is a stratified sample."""
    shuffled = np.random.default_rng(seed).permutation(len(label))
    ranks = np.empty(len(label), np.int64)
    ranks[shuffled[np.argsort(label[shuffled], kind="stable")]] = np.arange(len(label))
    return ranks


def _assign_folds(counts: np.ndarray, fold_count: int) -> np.ndarray:
    """Assign each row of `counts` (units x populations), largest first, to the least similar fold."""
    fractions = counts / np.maximum(counts.sum(axis=0), 1)
    fold_fractions = np.zeros((fold_count, counts.shape[1]))
    fold = np.empty(len(counts), np.int8)
    for unit in np.argsort(-fractions.sum(axis=1), kind="stable"):
        fold[unit] = np.lexsort((fold_fractions.sum(axis=1), fold_fractions @ fractions[unit]))[0]
        fold_fractions[fold[unit]] += fractions[unit]
    return fold


def find_untrained_populations(reference: Reference, fold: np.ndarray) -> np.ndarray:
    """Mask the populations that lie in one fold, so that the model tested on them was not trained on them."""
    is_gated, shape = reference.label != NONE, (len(reference.populations), int(fold.max()) + 1)
    return np.count_nonzero(count_pairs(reference.label[is_gated], fold[is_gated], shape), axis=1) == 1


def select_cells(reference: Reference, rows: np.ndarray) -> tuple[Reference, np.ndarray]:
    """Return the cells `rows` with only their own populations, and those populations' original codes."""
    label = reference.label[rows]
    codes = np.unique(label[label != NONE])
    selection = replace(
        reference,
        values=reference.values[rows],
        label=np.where(label == NONE, NONE, np.searchsorted(codes, label)).astype(np.int16),
        sample=reference.sample[rows],
        enclosing_gate=None if reference.enclosing_gate is None else reference.enclosing_gate[rows],
        populations=tuple(reference.populations[code] for code in codes),
    )
    return selection, codes
