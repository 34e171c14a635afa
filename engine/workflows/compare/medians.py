"""The medians that the tests of state need: stored by the run, or computed from its inputs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from operator import ior
from pathlib import Path
from typing import Any

from dgcytof.backends import select_backend
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.core.progress import StageTimer
from dgcytof.execution.map_reduce import SampleReadError, attribute_read_errors, map_reduce
from dgcytof.execution.run_context import open_run_context
from dgcytof.export.groups import CountedGroups
from dgcytof.export.labelled import LabelledSample
from dgcytof.export.median_table import MedianTable, build_median_table, read_median_table
from dgcytof.export.medians import Medians, compute_sample_medians
from dgcytof.io.output_directory import OutputDirectory
from dgcytof.io.stored_results import StoredResults
from dgcytof.workflows.compare.reopening import reopen_samples

logger = logging.getLogger(__name__)


def load_medians(
    results: StoredResults,
    groups: CountedGroups,
    samples: Sequence[str],
    inputs: Sequence[Any],
    settings: Settings,
    output: OutputDirectory,
) -> MedianTable:
    """Return the medians of `samples`, as measured. Raise InputError if they need inputs that are lost."""
    stored = read_median_table(results, samples)
    if stored and set(groups.names) <= set(stored.groups):
        return stored
    try:
        cohort = reopen_samples(results, samples, inputs, output.create_scratch_directory)
    except InputError as error:
        if stored is None:
            raise
        logger.warning("Only the populations in medians.csv are tested for state. %s", error)
        return stored
    with open_run_context(settings, [item.sample for item in cohort], StageTimer()) as context:
        shared = groups, output.create_scratch_directory(), context.device.name
        medians: dict[str, Medians] = {}
        try:
            medians = map_reduce(context, "medians", cohort, _compute_medians, shared, ior, medians, True)
        except SampleReadError as error:
            raise InputError("\n".join(error.messages.values())) from None
    return build_median_table(results, groups.names, {name: medians[name] for name in samples})


def _compute_medians(
    groups: CountedGroups, scratch: Path, device_name: str, cohort: list[LabelledSample]
) -> dict[str, Medians]:
    backend, medians = select_backend(device_name), {}
    for labelled in cohort:
        with attribute_read_errors(labelled.sample):
            medians[labelled.sample.name] = compute_sample_medians(labelled, groups, scratch, backend)
    return medians
