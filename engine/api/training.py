"""Functions that make a model from a reference, or score one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.api.arguments import (
    AnyPath,
    Data,
    Sheet,
    collect_paths,
    limit_threads,
    load_reference,
    resolve_model,
    run_in_directory,
    to_model_path,
    to_path_or_table,
    to_source_list,
)
from dgcytof.conf.compose import build_settings, check_method, collect_values, compose
from dgcytof.core.errors import InputError

if TYPE_CHECKING:
    from dgcytof.core.model import Model
    from dgcytof.workflows.evaluate import Evaluation
    from dgcytof.workflows.tune import Tuning

_UNUSED_OPTIONS = {
    "without": (("table", "panel", "parent", "hierarchy", "label_column"), "which reads only a model"),
    "table": (("parent", "label_column"), "which reads unlabelled cells"),
}


def train(
    reference: Data,
    out: AnyPath | None = None,
    *,
    panel: Sheet = None,
    label_column: str = "label",
    parent: Data = None,
    hierarchy: Sheet = None,
    table: Sheet = None,
    without: str | Sequence[str] | None = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Model:
    """Learn the populations of a table with a label column (empty = ungated) or a directory of gates.

    The model is also saved, if `out` names a file. `parent` is the FCS file that the gates were cut from.
    `hierarchy` is a sheet of `population, parent`. With `table`, a sheet of populations by markers,
    `reference` is unlabelled cells. With `without`, it is a model, which is retrained without those markers.
    """
    values = collect_values(overrides, config, settings)
    run_settings = build_settings(values)
    _reject_unused_options(
        table=table,
        without=without,
        panel=panel,
        parent=parent,
        hierarchy=hierarchy,
        label_column=None if label_column == "label" else label_column,
    )
    from dgcytof.backends import select_backend
    from dgcytof.io.model_file import is_model
    from dgcytof.workflows.train import drop_constant_markers, train

    path, sources = to_model_path(out), to_source_list(reference)
    if without is None and any(map(is_model, sources)):
        raise InputError(
            "A model is not a reference. Add --without MARKER... to retrain it for a smaller panel."
        )
    backend = select_backend(run_settings.device, thread_count=run_settings.workers)
    with limit_threads(run_settings):
        if without is not None:
            from dgcytof.workflows.reduce_panel import train_without

            previous = _resolve_input_model(sources)
            check_method(values, previous.settings)
            original = compose(keywords=previous.settings)
            run_settings = replace(
                run_settings, method=original.method, seed=values.get("seed", original.seed)
            )
            names = [without] if isinstance(without, str) else list(without)
            return train_without(previous, names, path, run_settings, backend)
        if table is not None:
            from dgcytof.workflows.marker_table import train_from_table

            return train_from_table(
                sources,
                to_path_or_table(table),
                path,
                run_settings,
                backend,
                panel=to_path_or_table(panel),
                hierarchy=to_path_or_table(hierarchy),
            )
        cells = load_reference(sources, panel, label_column, parent, None, run_settings, hierarchy)
        return train(drop_constant_markers(cells), path, run_settings, backend)


def _resolve_input_model(sources: list[Any]) -> Model:
    from dgcytof.io.model_file import is_model

    is_missing = isinstance(sources[0], Path) and not sources[0].exists()
    if len(sources) > 1 or not (is_missing or is_model(sources[0])):
        raise InputError(
            "--without takes one model, as in `dgcytof train MODEL --without MARKER... --out MODEL2`. To "
            "leave a marker out of gated cells, set its marker_class to none in --panel."
        )
    return resolve_model(sources[0])


def _reject_unused_options(**options: Any) -> None:
    """Raise InputError if one of train's `options` is not None, but another leaves it without effect."""
    for name, (unused_names, cause) in _UNUSED_OPTIONS.items():
        for unused in unused_names:
            if options[name] is not None and options[unused] is not None:
                flag = "--" + unused.replace("_", "-")
                raise InputError(f"{flag} cannot be combined with --{name}, {cause}. Remove one of them.")


def evaluate(
    reference: Data,
    out: AnyPath | None = None,
    *,
    panel: Sheet = None,
    label_column: str = "label",
    parent: Data = None,
    hierarchy: Sheet = None,
    group: str | None = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Evaluation:
    """Cross-validate the method on a reference. `evaluate={"hide": True}` also tests discovery.

    `group` names a column, by default `donor` if there is one, whose samples stay in one fold.
    """
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.workflows.evaluate import evaluate

    input_paths = collect_paths(reference, panel, parent, hierarchy, config)
    with limit_threads(run_settings):
        cells = load_reference(reference, panel, label_column, parent, group, run_settings, hierarchy)
        return run_in_directory(out, lambda path: evaluate(cells, path, run_settings, input_paths, group))


def tune(
    reference: Data,
    out: AnyPath | None = None,
    *,
    panel: Sheet = None,
    label_column: str = "label",
    parent: Data = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Tuning:
    """Search the network's layers, penalty and dropout. Give the result's `config` to `train`."""
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.workflows.tune import tune

    input_paths = collect_paths(reference, panel, parent, config)
    with limit_threads(run_settings):
        cells = load_reference(reference, panel, label_column, parent, None, run_settings)
        return run_in_directory(out, lambda path: tune(cells, path, run_settings, input_paths))
