"""Functions that label a cohort."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dgcytof.api.arguments import (
    AnyPath,
    Data,
    Sheet,
    label_inputs,
    limit_threads,
    resolve_model,
    run_in_directory,
    to_path_or_table,
)
from dgcytof.conf.compose import build_settings, check_method, collect_values, compose

if TYPE_CHECKING:
    from dgcytof.core.model import Model
    from dgcytof.workflows.demo import Demo


def annotate(
    inputs: Data,
    model: Model | AnyPath,
    out: AnyPath | None = None,
    *,
    samples: Sheet = None,
    panel: Sheet = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Label a cohort, and discover the populations that the model lacks.

    Returns `Results` or, for one AnnData, a copy of it with the result columns in `obs`. `samples` is the
    sample sheet. Without `out`, the results are in a temporary directory that is deleted with the object.
    """
    values = collect_values(overrides, config, settings)
    run_settings, loaded_model = build_settings(values), resolve_model(model)
    check_method(values, loaded_model.settings)
    from dgcytof.workflows.annotate import annotate

    run = partial(
        annotate, model=loaded_model, panel=to_path_or_table(panel), sheet=to_path_or_table(samples)
    )
    return label_inputs(inputs, out, run_settings, run)


def demo(
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Demo:
    """Simulate a study, train, annotate, and compare the results with what was planted."""
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.workflows.demo import demo

    with limit_threads(run_settings):
        return run_in_directory(out, lambda path: demo(path, run_settings))
