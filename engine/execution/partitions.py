"""The pieces of a cohort that tasks work on, and the chunks in which a task reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

from dgcytof.core.samples import Sample

PARTITION_EVENTS = 2**19
"""The size that files are cut to. A partition is the unit of checkpoints, and a row group of the results."""

_MIN_TASK_COUNT = 32
_MIN_TASK_EVENTS = 2**16
_ITEM_OVERHEAD_EVENTS = 1000
"""The cost of opening a file."""


class WorkItem(Protocol):
    @property
    def event_count(self) -> int: ...


Item = TypeVar("Item", bound=WorkItem)


class Partition(NamedTuple):
    """Rows `start` to `stop` of the cohort's sample number `sample_index`."""

    sample_index: int
    start: int
    stop: int

    @property
    def event_count(self) -> int:
        return self.stop - self.start


def split_sample_rows(sample_index: int, sample: Sample) -> list[Partition]:
    """Return one or more equal partitions, or the source's own blocks if those decode only whole."""
    event_count = sample.source.events
    edges = sample.source.block_edges if event_count > PARTITION_EVENTS else None
    if edges is None:
        count = max(1, -(-event_count // PARTITION_EVENTS))
        edges = [event_count * index // count for index in range(count + 1)]
    return [Partition(sample_index, start, stop) for start, stop in pairwise(edges)]


def split_rows(samples: Sequence[Sample]) -> list[Partition]:
    return [partition for item in enumerate(samples) for partition in split_sample_rows(*item)]


def estimate_cost(items: Sequence[WorkItem]) -> int:
    return sum(item.event_count + _ITEM_OVERHEAD_EVENTS for item in items)


def group_into_tasks(items: Sequence[Item], max_task_events: int) -> list[list[Item]]:
    """Group consecutive items, so that many small files cost one round of array operations."""
    target = min(max_task_events, max(_MIN_TASK_EVENTS, estimate_cost(items) // _MIN_TASK_COUNT))
    tasks: list[list[Item]] = []
    capacity = 0
    for item in items:
        cost = estimate_cost([item])
        if cost > capacity:
            tasks.append([])
            capacity = target
        tasks[-1].append(item)
        capacity -= cost
    return tasks


def iter_chunks(partitions: Sequence[Partition], chunk_size: int) -> Iterator[list[Partition]]:
    """Yield consecutive pieces of `partitions` that add up to `chunk_size` events. A chunk may span files."""
    chunk: list[Partition] = []
    capacity = chunk_size
    for sample_index, start, stop in partitions:
        while start < stop:
            chunk.append(Partition(sample_index, start, min(stop, start + capacity)))
            start, capacity = chunk[-1].stop, capacity - chunk[-1].event_count
            if not capacity:
                yield chunk
                chunk, capacity = [], chunk_size
    if chunk:
        yield chunk
