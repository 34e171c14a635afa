"""The one operation over a cohort: map a function over its partitions on any executor, and reduce."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import ior
from typing import Any, TypeVar

from dgcytof.backends import select_backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.core.errors import InputError
from dgcytof.core.progress import track_progress
from dgcytof.core.samples import Sample
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.partitions import Item, estimate_cost, group_into_tasks
from dgcytof.execution.run_context import RunContext

Total = TypeVar("Total")


class SampleReadError(Exception):
    """Some samples could not be read. Its one argument gives the message for each, by name."""

    @property
    def messages(self) -> dict[str, str]:
        return self.args[0]


def map_reduce(
    context: RunContext,
    stage: str,
    items: Sequence[Item],
    map_task: Callable[..., Any],
    shared: Sequence[Any],
    combine: Callable[[Total, Any], Total],
    total: Total,
    on_device: bool = False,
) -> Total:
    """Fold `map_task(*shared, some_items)` into `total` with `combine`, with progress and timing.

    `combine` must not depend on how items are grouped or ordered, and `map_task` must be safe to repeat.
    Each of `shared` is sent to a worker once. A sample that cannot be read does not stop the other tasks:
    SampleReadError names all such samples at the end.
    """
    failures: dict[str, str] = {}
    with context.timer(stage), track_progress(stage.capitalize(), estimate_cost(items)) as advance:
        device = context.device if on_device else None
        executor = device.executor if device else context.host_executor
        groups = group_into_tasks(items, (device or CpuBackend).task_events)
        backend_key = (device or CpuBackend).name, context.settings.workers
        tasks = [(backend_key, map_task, group) for group in groups]
        for (_, _, group), result in executor.map_unordered(_run_task, tasks, *shared):
            advance(estimate_cost(group))
            if isinstance(result, SampleReadError):
                failures |= result.messages
            else:
                total = combine(total, result)
    if failures:
        raise SampleReadError(failures)
    return total


def map_items(
    context: RunContext,
    stage: str,
    items: Mapping[str, Item],
    map_item: Callable[..., Any],
    shared: Sequence[Any],
    checkpoints: CheckpointStore | None = None,
) -> dict[str, Any]:
    """Return `map_item(*shared, item)` by key, computed on the host.

    With `checkpoints`, each result must be JSON data, and its key a digest of all that decides it.
    """
    known = checkpoints.load_records() if checkpoints else {}
    pending = [_KeyedItem(key, item) for key, item in items.items() if key not in known]
    results = map_reduce(
        context, stage, pending, partial(_map_keyed_items, map_item, checkpoints), shared, ior, known
    )
    return {key: results[key] for key in items}


def retry_with_readable_samples(
    samples: Sequence[Sample], run: Callable[[list[Sample], dict[str, str]], Total]
) -> Total:
    """Call `run(readable, failures)` until no sample fails, so that no result depends on a failed sample.

    `readable` is in order of name, and `failures` has the error message of each other sample.
    """
    failures: dict[str, str] = {}
    while readable := [sample for sample in samples if sample.name not in failures]:
        try:
            return run(sorted(readable, key=lambda sample: sample.name), failures)
        except SampleReadError as error:
            failures |= error.messages
    raise InputError("\n".join(["No sample could be read.", *failures.values()]))


@contextmanager
def attribute_read_errors(sample: Sample) -> Iterator[None]:
    """Turn a failure to read into a failure of this sample alone."""
    try:
        yield
    except InputError as error:
        raise SampleReadError({sample.name: str(error)}) from error
    except OSError as error:
        message = f"{sample.source.path}: cannot be read ({error.strerror or error}). Restore the file."
        raise SampleReadError({sample.name: message}) from error


class _KeyedItem:
    def __init__(self, key: str, item: Any) -> None:
        self.key, self.item, self.event_count = key, item, item.event_count


def _map_keyed_items(
    map_item: Callable[..., Any], checkpoints: CheckpointStore | None, *arguments: Any
) -> Any:
    *shared, items = arguments
    results = {keyed.key: map_item(*shared, keyed.item) for keyed in items}
    if checkpoints:
        checkpoints.save_records(results)
    return results


def _run_task(*arguments: Any) -> Any:
    """Return the task's result, or a SampleReadError that names each of its items that fails alone."""
    *shared, ((device_name, thread_count), map_task, items) = arguments
    run_task = select_backend(device_name, thread_count=thread_count).run_task
    try:
        return run_task(partial(map_task, *shared, items))
    except SampleReadError as first:
        messages = dict(first.messages)
    for item in items if len(items) > 1 else ():
        try:
            run_task(partial(map_task, *shared, [item]))
        except SampleReadError as other:
            messages |= other.messages
    return SampleReadError(messages)
