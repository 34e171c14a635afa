"""Functions that describe files, models and the machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dgcytof.api.arguments import (
    AnyPath,
    Data,
    Sheet,
    limit_threads,
    resolve_model,
    to_path,
    to_path_or_table,
    to_source_list,
)
from dgcytof.conf.compose import compose
from dgcytof.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from dgcytof.core.model import Model


def read(path: AnyPath) -> pd.DataFrame:
    """Return a file's stored values, a column per channel: not transformed, not compensated."""
    from dgcytof.io import stored

    return stored.read_stored_values(to_path(path))


def inspect(
    inputs: Data,
    model: Model | AnyPath | None = None,
    *,
    panel: Sheet = None,
    write_panel: AnyPath | None = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Read headers only: events, channels, markers, and how files differ from each other and the model.

    If `inputs` is a model, list each population's defining markers, its size, and what it is confused with.
    """
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.io.model_file import is_model

    sources = to_source_list(inputs)
    if any(map(is_model, sources)):
        if len(sources) > 1 or any(option is not None for option in (model, panel, write_panel)):
            raise InputError(
                "inspect MODEL takes no other input or option. To check files against a model, run "
                "`dgcytof inspect INPUT... --model MODEL`."
            )
        from dgcytof.workflows.inspect_model import inspect_model

        with limit_threads(run_settings):
            return inspect_model(resolve_model(sources[0]))
    from dgcytof.workflows.inspect import inspect_inputs

    loaded_model = None if model is None else resolve_model(model)
    sheets = to_path_or_table(panel), None if write_panel is None else to_path(write_panel)
    with limit_threads(run_settings):
        return inspect_inputs(sources, run_settings, loaded_model, *sheets)


def doctor(*, config: AnyPath | None = None, overrides: Sequence[str] = (), **settings: Any) -> Any:
    """List devices and versions, and compare each GPU part with the CPU."""
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.workflows.doctor import doctor

    return doctor(run_settings)
