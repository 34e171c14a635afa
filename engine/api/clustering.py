"""Functions that group cells without gates, and name the groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dgcytof.api.arguments import (
    AnyPath,
    Data,
    Sheet,
    label_inputs,
    limit_threads,
    to_model_path,
    to_path,
    to_path_or_table,
)
from dgcytof.conf.compose import build_settings, check_method, collect_values, compose

if TYPE_CHECKING:
    import pandas as pd

    from dgcytof.core.model import Model


def cluster(
    inputs: Data,
    out: AnyPath | None = None,
    *,
    samples: Sheet = None,
    panel: Sheet = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Group a cohort into populations without gates, and label every cell.

    Returns what `annotate` returns. `cluster={"count": N}` sets the number of clusters.
    """
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.workflows.cluster import cluster

    run = partial(cluster, panel=to_path_or_table(panel), sheet=to_path_or_table(samples))
    return label_inputs(inputs, out, run_settings, run)


def promote(
    results: Any,
    names: AnyPath | Mapping[str, str] | pd.DataFrame | list[str],
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Model:
    """Return a model that also has the named clusters of `results`: a `Results`, or its directory.

    `names` is a sheet of `cluster, name`, a DataFrame or dictionary of the same, or a list of `CLUSTER=NAME`.
    """
    values = collect_values(overrides, config, settings)
    from dgcytof.io.stored_results import read_run
    from dgcytof.report.naming import parse_name_arguments
    from dgcytof.workflows.promote import promote

    given_names = parse_name_arguments(names) if isinstance(names, list) else names
    directory = to_path(getattr(results, "directory", results))
    check_method(values, read_run(directory)["settings"])
    with limit_threads(run_settings := build_settings(values)):
        return promote(
            directory, to_path_or_table(given_names), to_model_path(out), run_settings, values.get("seed")
        )
