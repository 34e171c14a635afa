"""The function that repeats a command for several settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.api.annotation import annotate, demo
from dgcytof.api.arguments import (
    collect_paths,
    load_reference,
    resolve_model,
    run_in_directory,
    to_path_or_table,
    to_source_list,
)
from dgcytof.api.clustering import cluster, promote
from dgcytof.api.comparison import compare
from dgcytof.api.inspection import doctor, inspect
from dgcytof.api.preprocessing import preprocess
from dgcytof.api.training import evaluate, train, tune
from dgcytof.core.errors import SettingsError

if TYPE_CHECKING:
    from dgcytof.workflows.sweep import Sweep


def sweep(command: str, *arguments: Any, overrides: Sequence[str], **keywords: Any) -> Sweep:
    """`--multirun`: call `command` for each combination of `overrides` such as `seed=0,1`.

    The other arguments are the function's own. Each job writes to its own subdirectory of `out`.
    """
    from inspect import signature

    from dgcytof.workflows import sweep as sweeps

    functions: dict[str, Callable[..., Any]] = {
        function.__name__: function
        for function in (
            train,
            annotate,
            evaluate,
            tune,
            promote,
            demo,
            inspect,
            doctor,
            cluster,
            compare,
            preprocess,
        )
    }
    if command not in functions:
        raise SettingsError(f"Cannot sweep {command!r}. Give one of {', '.join(functions)}.")
    call = signature(functions[command]).bind(*arguments, overrides=overrides, **keywords)
    call.apply_defaults()
    parameters = dict(call.arguments)
    config = parameters.pop("config")
    jobs = sweeps.plan_jobs(parameters.pop("overrides"), config, parameters.pop("settings"))
    has_output, directory = "out" in parameters, parameters.pop("out", None)
    function = partial(functions[command], config=config, **parameters)

    def run(out: Path) -> Sweep:
        has_gated_reference = all(parameters.get(name) is None for name in ("table", "without"))
        if command in ("train", "evaluate") and has_gated_reference:
            reference, panel, parent, group = map(parameters.get, ("reference", "panel", "parent", "group"))
            hierarchy = parameters["hierarchy"]
            read = partial(
                load_reference,
                reference,
                panel,
                parameters["label_column"],
                parent,
                group,
                hierarchy=hierarchy,
            )
            input_paths = collect_paths(config, reference, panel, parent, hierarchy)
            if command == "train":
                return sweeps.sweep_train(jobs, out, read, input_paths)
            return sweeps.sweep_evaluate(jobs, out, read, input_paths, group)
        if command == "annotate":
            sheets = to_path_or_table(parameters["panel"]), to_path_or_table(parameters["samples"])
            return sweeps.sweep_annotate(
                jobs, out, to_source_list(parameters["inputs"]), resolve_model(parameters["model"]), *sheets
            )
        return sweeps.sweep_sequentially(command, jobs, out, function)

    if not has_output:
        return sweeps.sweep_sequentially(command, jobs, None, function)
    return run_in_directory(directory, run)
