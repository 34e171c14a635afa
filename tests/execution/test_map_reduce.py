"""The cohort operation, its partitions and its checkpoints."""

from operator import add, ior
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.core.progress import StageTimer
from dgcytof.execution.checkpoints import CheckpointStore
from dgcytof.execution.map_reduce import SampleReadError, attribute_read_errors, map_items, map_reduce
from dgcytof.execution.partitions import (
    PARTITION_EVENTS,
    Partition,
    group_into_tasks,
    iter_chunks,
    split_rows,
)
from dgcytof.execution.run_context import open_run_context

PARTITIONS = [Partition(index, 0, 9000 * (index % 7)) for index in range(100)]


@pytest.fixture(params=[1, 3], ids="workers={}".format)
def context(request):
    with open_run_context(Settings(device="cpu", workers=request.param), [], StageTimer()) as context:
        yield context


def create_sample(name="sample", event_count=0, block_edges=None):
    source = SimpleNamespace(path=f"{name}.fcs", events=event_count, block_edges=block_edges)
    return SimpleNamespace(name=name, source=source)


@pytest.mark.parametrize("on_device", [False, True])
def test_every_item_is_mapped_once_with_the_shared_arguments(context, on_device):
    def scale_indices(factor, partitions):
        return [factor * partition.sample_index for partition in partitions]

    actual = map_reduce(context, "count", PARTITIONS, scale_indices, [2], add, [-1], on_device)
    assert sorted(actual) == [-1, *range(0, 200, 2)] and context.timer.seconds["count"] > 0
    assert map_reduce(context, "count", [], scale_indices, [2], add, [-1]) == [-1]


def test_all_unreadable_samples_are_named_after_the_others_have_run(context):
    errors, finished = (
        {1: InputError("1.fcs: truncated"), 2: OSError(5, "I/O error"), 97: InputError("bad")},
        set(),
    )

    def read_partitions(partitions):
        for index, _, _ in partitions:
            with attribute_read_errors(create_sample(str(index))):
                if index in errors:
                    raise errors[index]
            finished.add(index)
        return set()

    with pytest.raises(SampleReadError) as raised:
        map_reduce(context, "read", PARTITIONS, read_partitions, [], ior, set())
    unreadable = "2.fcs: cannot be read (I/O error). Restore the file."
    assert raised.value.messages == {"1": "1.fcs: truncated", "2": unreadable, "97": "bad"}
    assert finished == set(range(100)) - set(errors)


def test_any_other_error_propagates(context):
    with pytest.raises(ZeroDivisionError):
        map_reduce(context, "divide", PARTITIONS, lambda _: 1 / 0, [], add, 0)


def test_items_keep_their_order_and_checkpointed_ones_are_not_mapped_again(context, tmp_path):
    items, mapped = {f"key {item.sample_index}": item for item in reversed(PARTITIONS)}, []

    def get_index(partition):
        mapped.append(partition.sample_index)
        return {"index": partition.sample_index}

    map_items(context, "index", dict(list(items.items())[::2]), get_index, [], CheckpointStore(tmp_path))
    actual = map_items(context, "index", items, get_index, [], CheckpointStore(tmp_path))
    assert list(actual.items()) == [(key, {"index": item.sample_index}) for key, item in items.items()]
    assert sorted(mapped) == list(range(100))


def test_a_checkpoint_holds_its_arrays_even_over_a_longer_one(tmp_path):
    store, arrays = CheckpointStore(tmp_path), [np.arange(5, dtype=np.float32), np.arange(3, dtype=np.uint8)]
    assert store.load("name") is None
    store.save("name", [np.arange(1000)])
    store.save("name", arrays)
    assert store.load("name").tobytes() == b"".join(array.tobytes() for array in arrays)
    store.save("name", [])
    assert len(store.load("name")) == 0


def test_any_truncation_or_flipped_byte_makes_a_checkpoint_missing(tmp_path):
    store = CheckpointStore(tmp_path)
    store.save("name", [np.arange(5)])
    content = (tmp_path / "name").read_bytes()
    for index, byte in enumerate(content):
        for corrupt in (content[:index], content[:index] + bytes([byte ^ 1]) + content[index + 1 :]):
            (tmp_path / "name").write_bytes(corrupt)
            assert store.load("name") is None


def test_pruning_keeps_the_records_and_the_named_checkpoints(tmp_path):
    store = CheckpointStore(tmp_path)
    store.save_records({"a": None})
    store.save_records({"b": [1.5]})
    for name in ("kept", "stale"):
        store.save(name, [np.arange(2)])
    store.prune(["kept"])
    assert store.load_records() == {"a": None, "b": [1.5]}
    assert store.load("kept") is not None and store.load("stale") is None


@given(st.lists(st.integers(0, 5 * PARTITION_EVENTS), max_size=8))
def test_partitions_cover_every_sample_and_are_bounded(sizes):
    partitions = split_rows([create_sample(event_count=size) for size in sizes])
    for index, size in enumerate(sizes):
        starts, stops = zip(*(item[1:] for item in partitions if item.sample_index == index), strict=True)
        assert (*starts, size) == (0, *stops)
    assert all(partition.event_count <= PARTITION_EVENTS for partition in partitions)


@given(st.lists(st.integers(0, PARTITION_EVENTS), max_size=200))
def test_tasks_hold_every_item_once_and_are_bounded(sizes):
    items = [Partition(index, 0, size) for index, size in enumerate(sizes)]
    tasks = group_into_tasks(items, PARTITION_EVENTS)
    assert [item for task in tasks for item in task] == items
    assert all(task and sum(item.event_count for item in task) <= PARTITION_EVENTS for task in tasks)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), max_size=10), st.integers(1, 80))
def test_chunks_hold_every_row_in_order_and_all_but_the_last_are_full(spans, chunk_size):
    def list_rows(pieces):
        return [(index, row) for index, start, stop in pieces for row in range(start, stop)]

    partitions = [Partition(index, start, start + size) for index, (start, size) in enumerate(spans)]
    rows = list_rows(partitions)
    expected = [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]
    assert list(map(list_rows, iter_chunks(partitions, chunk_size))) == expected
