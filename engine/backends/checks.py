"""Comparisons of each GPU part with the CPU, on small random data.

Each returns its result in a few words, or raises `MismatchError`. Float32 sums differ in their last digits
between devices, so scores have a tolerance and a cell next to a threshold may differ. Ranks must be equal.
"""

import io
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy import float32 as f32

from dgcytof.backends import check_inputs
from dgcytof.backends.check_inputs import CLASS_COUNT, NON_FINITE_COUNT, POPULATION_COUNT
from dgcytof.backends.cpu import CpuBackend
from dgcytof.backends.protocol import Backend
from dgcytof.core.cells import Labels, unpack_labels
from dgcytof.core.errors import DeviceError
from dgcytof.kernels.cell import RANK_SCALE

_TOLERANCE = 2e-4  # About 100 times the rounding of float32 scores, and under a tenth of that of TF32.
_MAX_STRAY_FRACTION = 0.05  # UMAP and HDBSCAN may rightly differ between libraries for a few points.
_cpu = CpuBackend()


class MismatchError(Exception):
    """A part's result is not the CPU's."""


def require_agreement(backend: Backend, part: str, check: Callable[[Backend], str] | None = None) -> None:
    """Raise DeviceError unless `check`, by default `CHECKS[part]`, passes."""
    try:
        (check or CHECKS[part])(backend)
    except Exception as error:  # Drivers and libraries raise many types, and each means the same here.
        raise DeviceError(
            f"The GPU failed its check against the CPU ({part}: {describe_error(error)}). "
            "Run `dgcytof doctor` to see each part and version, or use device=cpu."
        ) from error


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"


def check_processor() -> str:
    """Compare the CPU's own kernels, which are compiled for each kind of processor, with the Torch module."""
    from dgcytof.network import compute_logits

    network, novelty, rules = check_inputs.make_model()
    segment = check_inputs.make_segments()[0]._replace(curves=None)
    _, scores = _cpu.create_labeller(network, novelty, rules).label(
        _cpu.load_batch([segment], CLASS_COUNT), True
    )
    values = np.arcsinh(segment.block.data[NON_FINITE_COUNT:, segment.block.columns] * f32(segment.gain))
    logits = np.maximum.reduceat(compute_logits(network, values), np.arange(CLASS_COUNT), axis=1)
    error = _require_close("logits", scores[NON_FINITE_COUNT:, :-1], logits, _TOLERANCE)
    return f"logits within {error:.0e} of Torch's"


def check_kernels(backend: Backend) -> str:
    stored, segments = check_inputs.make_events().data, check_inputs.make_segments()
    uploaded = backend.read_array(
        lambda offset, buffer: io.BytesIO(stored.tobytes()[offset:]).readinto(buffer),
        stored.shape,
        stored.dtype,
    )
    _require_close("uploaded values", backend.download(uploaded), stored, 0)
    values = _cpu.load_batch(segments).transform()
    _require_close(
        "arcsinh values",
        backend.download(backend.load_batch(segments, CLASS_COUNT).transform()),
        values,
        1e-5,
    )

    values = np.nan_to_num(values, posinf=0).round(1)
    _require_close(
        "ranks", backend.download(backend.compute_ranks(values)[0]), _cpu.compute_ranks(values)[0], 0
    )
    population = np.arange(len(values), dtype=np.int16) % CLASS_COUNT - 1
    sums, actual_sums = (
        device.download(device.sum_ranks(values, population, POPULATION_COUNT)) for device in (_cpu, backend)
    )
    _require_close("cell counts", actual_sums[:, -1], sums[:, -1], 0)
    means = sums / (RANK_SCALE * sums[:, -1:])
    _require_close("rank sums", actual_sums / (RANK_SCALE * sums[:, -1:]), means, 1e-6)
    targets = means[:, :-1].astype(f32), np.full(POPULATION_COUNT, -1, f32)
    best, correlation = map(backend.download, backend.correlate(values, *targets))
    expected_best, expected_correlation = _cpu.correlate(values, *targets)
    require_mostly_close("calibrations", best, expected_best)
    error = _require_close("correlations", correlation, expected_correlation, 1e-6)
    distances = backend.download(backend.find_nearest(values[:9], values)[1])
    _require_close("nearest distances", distances, _cpu.find_nearest(values[:9], values)[1], 1e-5)
    return f"ranks equal; correlations within {error:.0e}"


def check_network(backend: Backend) -> str:
    (labels, scores), (expected_labels, expected_scores) = map(compute_labels, (backend, _cpu))
    scores, expected_scores = scores[NON_FINITE_COUNT:], expected_scores[NON_FINITE_COUNT:]
    error = _require_close("logits", scores[:, :-1], expected_scores[:, :-1], _TOLERANCE)
    require_mostly_close("distances", scores[:, -1], expected_scores[:, -1])
    require_same_labels(labels, expected_labels)
    return f"labels agree; logits within {error:.0e}"


def check_cudf(backend: Backend) -> str:
    import pyarrow as pa
    import pyarrow.parquet as pq

    numbers = np.random.default_rng(0).exponential(100, 1000)
    columns = {"a": numbers, "b": numbers.astype(f32), "c": pa.array(numbers.astype(int), mask=numbers < 20)}
    with TemporaryDirectory() as directory:
        path = Path(directory) / "cells.parquet"
        pq.write_table(pa.table({**columns, "label": ["T"] * len(numbers)}), path, row_group_size=250)
        request = path, [1, 3], ["c", "a", "b"]
        _require_close(
            "values", backend.download(backend.read_parquet(*request)), _cpu.read_parquet(*request), 0
        )
    return "Parquet values equal"


def check_cuml(backend: Backend) -> str:
    rng, groups = np.random.default_rng(0), np.arange(400) % 4
    points = (rng.normal(0, 6, (4, 12))[groups] + rng.normal(size=(len(groups), 12))).astype(f32)
    request = points, points[:50] + f32(0.25), 5
    (indices, distances), expected = backend.find_neighbours(*request), _cpu.find_neighbours(*request)
    _require_close("neighbours' distances", distances, expected[1], 1e-5)
    require_mostly_close("neighbours", indices.ravel(), expected[0].ravel())
    embedding = backend.embed_umap(points, 2, 15, 0.1, seed=0)
    neighbour_groups = groups[_cpu.find_neighbours(embedding, embedding, 5)[0][:, -1]]
    require_mostly_close("groups in the UMAP", neighbour_groups, groups, _MAX_STRAY_FRACTION)
    clusters = _renumber_clusters(backend.cluster_hdbscan(points, 60, 5))
    require_mostly_close("clusters", clusters, groups, _MAX_STRAY_FRACTION)
    triples = np.array([[0, 0], [1, 0], [0, 1], [9, 9], [10, 9], [9, 10]], f32)
    clusters = _renumber_clusters(backend.cluster_hdbscan(triples, 3, 3))
    _require_close("clusters of three", clusters, np.arange(6) // 3, 0)
    return "neighbours equal; UMAP and HDBSCAN find the four groups"


CHECKS: dict[str, Callable[[Backend], str]] = {
    "kernels": check_kernels,
    "network": check_network,
    "cuDF": check_cudf,
    "cuML": check_cuml,
}


def compute_labels(backend: Backend) -> tuple[Labels, np.ndarray]:
    """Return the labels and scores of the random events, on the host."""
    batch = backend.load_batch(check_inputs.make_segments(), CLASS_COUNT)
    buffer, scores = backend.create_labeller(*check_inputs.make_model()).label(batch, with_scores=True)
    return unpack_labels(backend.download(buffer)), backend.download(scores)


def require_same_labels(actual: Labels, expected: Labels) -> None:
    _require_close("removal reasons", actual.reason, expected.reason, 0)
    for name, actual_column, expected_column in zip(Labels._fields, actual, expected, strict=True):
        require_mostly_close(f"{name} values", actual_column, expected_column)


def _compute_errors(name: str, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the differences, relative for values above 1. Two values that are not finite count as equal."""
    if actual.shape != expected.shape:
        raise MismatchError(f"the {name} have shape {actual.shape}, not {expected.shape}")
    is_finite = np.isfinite(expected)
    first, second = (np.where(is_finite, array, 0).astype(float) for array in (actual, expected))
    return np.where(
        np.isfinite(actual) == is_finite, abs(first - second) / np.maximum(abs(second), 1), np.inf
    )


def _require_close(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    max_error = float(_compute_errors(name, actual, expected).max())
    if max_error > tolerance:
        raise MismatchError(f"the {name} differ by up to {max_error:.2g}")
    return max_error


def require_mostly_close(
    name: str, actual: np.ndarray, expected: np.ndarray, max_fraction: float = 0.005
) -> None:
    """Allow `max_fraction` of the values to differ, since they may lie next to a tie or a threshold."""
    count = int((_compute_errors(name, actual, expected) > _TOLERANCE).sum())
    if count > max_fraction * len(expected):
        raise MismatchError(f"{count} of {len(expected)} {name} differ")


def _renumber_clusters(labels: np.ndarray) -> np.ndarray:
    """Number the clusters in the order in which they appear, and leave noise at -1."""
    order = {label: number for number, label in enumerate(dict.fromkeys(labels[labels >= 0].tolist()))}
    return np.array([order.get(label, -1) for label in labels.tolist()])
