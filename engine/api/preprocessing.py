"""The function that turns an instrument's files into one file per sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dgcytof.api.arguments import (
    AnyPath,
    Data,
    Sheet,
    limit_threads,
    run_in_directory,
    to_path,
    to_path_or_table,
    to_source_list,
)
from dgcytof.conf.compose import compose

if TYPE_CHECKING:
    from dgcytof.workflows.preprocess import PreprocessedCohort


def preprocess(
    inputs: Data,
    out: AnyPath | None = None,
    *,
    beads: str | Sequence[int] = "auto",
    baseline: AnyPath | None = None,
    key: Sheet = None,
    spillover: Sheet = None,
    single_stains: AnyPath | None = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> PreprocessedCohort:
    """Normalise FCS files to beads, debarcode them, and compensate spillover between metals.

    `beads` is auto, none, eq4, eq6 or the beads' masses, and `baseline` an earlier run's baseline.json. With
    a barcode `key`, the inputs are the pieces of one pool. `spillover` is a matrix, and `single_stains` an
    FCS file to estimate one from. Without `out`, the files are deleted with the result.
    """
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.workflows.preprocess import PreprocessOptions, preprocess

    options = PreprocessOptions(
        beads if isinstance(beads, str) else "none" if beads is None else ",".join(map(str, beads)),
        None if baseline is None else to_path(baseline),
        to_path_or_table(key),
        to_path_or_table(spillover),
        None if single_stains is None else to_path(single_stains),
    )
    sources = to_source_list(inputs)
    with limit_threads(run_settings):
        return run_in_directory(out, lambda path: preprocess(sources, path, options, run_settings))
