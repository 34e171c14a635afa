"""The tuned baseline: what an expert would write in a day for the CPU, with the plain script's model.

FlowIO reads only the keywords, and the events are memory-mapped. Each core takes whole files, in chunks that
stay in its cache. PyArrow writes dictionary codes without compression.

NumPy vectorises `arcsinh` only for AVX-512. With `use_log`, it is computed from `log` and `sqrt` instead.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flowio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.plain_script import COFACTOR, REJECTED_FRACTION, ScriptModel, calibrate_cells

CHUNK_SIZE = 2048


def annotate(files: Sequence[Path], model: ScriptModel, out: Path, use_log: bool = False) -> None:
    out.mkdir(parents=True, exist_ok=True)
    thread_count = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as threads:
        list(
            threads.map(lambda file: annotate_file(file, model, out / f"{file.stem}.parquet", use_log), files)
        )


def map_events(file: Path, channels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the events of a float32 FCS file, and the columns of `channels`."""
    data = flowio.FlowData(str(file), only_text=True)
    dtype = "<f4" if data.text["byteord"] == "1,2,3,4" else ">f4"
    events = np.memmap(file, dtype, "r", int(data.text["begindata"]), (data.event_count, data.channel_count))
    return np.asarray(events), np.array([data.pnn_labels.index(name) for name in channels])


def transform_events(events: np.ndarray, columns: np.ndarray, use_log: bool) -> torch.Tensor:
    values = events.take(columns, axis=1).astype(np.float32, copy=False)
    values *= np.float32(1 / COFACTOR)
    if not use_log:
        return torch.from_numpy(np.arcsinh(values, out=values))
    values += np.sqrt(np.square(values) + 1)  # It is accurate for counts, which are never far below zero.
    return torch.from_numpy(np.log(values, out=values))


@torch.inference_mode()
def annotate_file(file: Path, model: ScriptModel, path: Path, use_log: bool) -> None:
    events, columns = map_events(file, model.channels)
    confidence, population = np.empty(len(events), np.float32), np.empty(len(events), np.int8)
    for start in range(0, len(events), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        probability, best = model.network(transform_events(events[rows], columns, use_log)).softmax(1).max(1)
        confidence[rows], population[rows] = probability.numpy(), best.numpy()

    rejected_count = int(REJECTED_FRACTION * len(events))
    rejected = np.sort(np.argpartition(confidence, rejected_count)[:rejected_count])
    for start in range(0, rejected_count, CHUNK_SIZE):
        rows = rejected[start : start + CHUNK_SIZE]
        population[rows] = calibrate_cells(transform_events(events[rows], columns, use_log), model).numpy()

    names = pa.DictionaryArray.from_arrays(population, model.populations, mask=population < 0, safe=False)
    table = pa.table({"population": names, "confidence": confidence})
    pq.write_table(table, path, compression="none", use_dictionary=["population"], write_statistics=False)
