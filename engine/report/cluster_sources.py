"""Whether a cluster's cells come from one sample, donor or batch, or from a few samples."""

from __future__ import annotations

import numpy as np

from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.report.cohort import NO_VALUE, Cohort, Factor
from dgcytof.report.pages import format_percentage

MAIN_SOURCE_FRACTION = 0.9
MAIN_SOURCE_RATIO = 5
_MAX_LISTED_SAMPLES = 6


def count_main_samples(counts: np.ndarray) -> int:
    """Return how many of the first `counts` add up to MAIN_SOURCE_FRACTION of all."""
    return int(np.searchsorted(counts.cumsum(), MAIN_SOURCE_FRACTION * counts.sum())) + 1


def flag_sources(cohort: Cohort, group: int) -> dict[str, str]:
    """Return flags and messages for a `group` whose cells are concentrated in a part of the cohort.

    A donor or a batch is named only if the page may hold its column of the sample sheet.
    """
    counts, bases = cohort.counts[:, group], cohort.count_comparable_cells(group)

    def describe_source(is_member: np.ndarray, name: str) -> str | None:
        count, base = float(counts[is_member].sum()), bases[is_member].sum()
        other_count, other_base = counts.sum() - count, bases.sum() - base
        if not other_base or count < MAIN_SOURCE_FRACTION * counts.sum():
            return None
        # One large sample holds most of every group, so the group must also be more frequent there.
        if count / base < MAIN_SOURCE_RATIO * other_count / other_base:
            return None
        return f"{format_percentage(count / counts.sum())} of its cells are from {name}."

    flags: dict[str, str] = {}
    samples = Factor(cohort.samples, np.arange(len(counts)))
    for kind, factor in {"sample": samples, "donor": cohort.donors, "batch": cohort.batches}.items():
        if factor is None or (kind == "donor" and flags):
            continue
        top = int(np.bincount(factor.codes, counts).argmax())
        is_member, level = factor.codes == top, factor.levels[top]
        is_public = any(factor is other for other in (samples, *cohort.factors.values()))
        name = f"{kind} {level}" if is_public else f"one {kind}"
        if kind != "sample":
            name += f" ({format_count(int(np.count_nonzero(bases[is_member])), 'sample')})"
        if level != NO_VALUE and (message := describe_source(is_member, name)):
            flags[f"one {kind}"] = message
    if flags:
        return flags

    ranked = np.argsort(-counts / np.maximum(bases, 1), kind="stable")
    main, sample_count = ranked[: count_main_samples(counts[ranked])], int(np.count_nonzero(bases))
    names = format_list([cohort.samples[index] for index in main], _MAX_LISTED_SAMPLES)
    source = f"{len(main):,} of {format_count(sample_count, 'sample')}: {names}"
    for column, factor in cohort.factors.items():
        if len(codes := set(factor.codes[main].tolist())) == 1 and len(factor.levels) > 1:
            source += f"; their {column} is {factor.levels[codes.pop()]}"
    message = describe_source(np.isin(samples.codes, main), source)
    return {"few samples": message} if message and 2 * len(main) <= sample_count else {}
