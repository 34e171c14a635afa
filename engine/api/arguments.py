"""Converting the API's arguments to what the workflows take."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from dgcytof.core.errors import InputError

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings
    from dgcytof.core.model import Model
    from dgcytof.core.samples import Reference
    from dgcytof.results import Results

T = TypeVar("T")
AnyPath: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = Any
"""A path, a pandas or cuDF DataFrame or an AnnData, or a list of those."""

Sheet: TypeAlias = Any
"""A path or a pandas DataFrame, or None for no sheet."""


def limit_threads(settings: Settings) -> AbstractContextManager[None]:
    from dgcytof.execution.thread_limits import limit_library_threads

    return limit_library_threads(settings.workers)


def expand_user(path: AnyPath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A {type(path).__name__} was given instead of a path. Check the arguments' order.")
    return os.path.expanduser(path)


def to_path(path: AnyPath) -> Path:
    return Path(expand_user(path))


def to_path_or_table(source: Any) -> Any:
    return to_path(source) if isinstance(source, str | os.PathLike) else source


def to_model_path(out: AnyPath | None) -> str | None:
    """Return a string, since `Path` would drop a trailing slash, which denotes a directory."""
    return None if out is None else expand_user(out)


def to_source_list(data: Data) -> list[Any]:
    items = list(data) if isinstance(data, list | tuple | Iterator) else [data]
    if not items:
        raise InputError("No input was given. Give at least one file, directory or table.")
    return list(map(to_path_or_table, items))


def collect_paths(*arguments: Any) -> list[Path]:
    """Return the paths among `arguments` and in any list of them."""
    items = (item for value in arguments for item in (value if isinstance(value, list | tuple) else [value]))
    return [to_path(item) for item in items if isinstance(item, str | os.PathLike)]


def resolve_model(model: Model | AnyPath) -> Model:
    from dgcytof.core.model import Model
    from dgcytof.io.model_file import load_model

    return model if isinstance(model, Model) else load_model(to_path(model))


def load_reference(
    reference: Data,
    panel: Sheet,
    label_column: str,
    parent: Data,
    group: str | None,
    settings: Settings,
    hierarchy: Sheet = None,
) -> Reference:
    from dgcytof.io.gates.reference import read_reference
    from dgcytof.stages.classification.parent_gates import infer_enclosing_gates

    sources, parents = to_source_list(reference), [] if parent is None else to_source_list(parent)
    panel, hierarchy = to_path_or_table(panel), to_path_or_table(hierarchy)
    cells = read_reference(sources, settings, panel, label_column, parents, group, hierarchy)
    return cells if hierarchy is None else infer_enclosing_gates(cells)


def label_inputs(inputs: Data, out: AnyPath | None, settings: Settings, run: Callable[..., Results]) -> Any:
    """Return the `Results` of `run(inputs, out=, settings=)` or, for one AnnData, a labelled copy of it."""
    is_single_anndata = "anndata" in sys.modules and isinstance(inputs, sys.modules["anndata"].AnnData)
    if is_single_anndata and out is None:  # The report would be deleted with the temporary directory.
        settings = replace(settings, report=replace(settings.report, enabled=False))
    sources = to_source_list(inputs)
    with limit_threads(settings):
        results = run_in_directory(out, lambda path: run(sources, out=path, settings=settings))
    if not is_single_anndata:
        return results
    from dgcytof.export.annotations import annotate_copy

    return annotate_copy(inputs, results, results.inputs)


def run_in_directory(out: AnyPath | None, run: Callable[[Path], T]) -> T:
    """Run in `out` or, if it is None, in a temporary directory that is deleted with the result."""
    if out is not None:
        return run(to_path(out))
    import weakref
    from tempfile import TemporaryDirectory

    temporary_directory = TemporaryDirectory(prefix="dgcytof-")
    try:
        result = run(Path(temporary_directory.name))
    except BaseException:
        temporary_directory.cleanup()
        raise
    weakref.finalize(getattr(result, "results", result), temporary_directory.cleanup)
    return result
