"""Time and memory against the number of cells, markers and workers. Each row is one run."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.common.tables import Row
from benchmarks.throughput.installation import Installation
from dgcytof.backends import Workload, select_backend
from dgcytof.conf.settings import Settings


def add_rate(row: Row) -> Row:
    return row | {"Million cells/s": row["Cells"] / row["Seconds"] / 1e6}


def measure_cohort_sizes(study: str, installation: Installation) -> Iterator[Row]:
    """The whole default job, start-up included, on the cohorts of `files.<study>`."""
    for file_count in installation.config.files[study]:
        cohort = installation.workspace.get_cohort(file_count)
        yield add_rate(installation.time_annotate(cohort, installation.get_model(), measure_memory=True))


def measure_markers(installation: Installation) -> Iterator[Row]:
    """Labels only, without start-up."""
    for marker_count in installation.config.marker_counts:
        cohort = installation.workspace.get_cohort(installation.config.files.scaling, marker_count)
        timing = installation.time_second_call("dgcytof", cohort, installation.get_model(marker_count))
        yield add_rate({"Markers": marker_count, **timing})


def measure_workers(installation: Installation) -> Iterator[Row]:
    """Labels only, without start-up but for that of the Dask cluster."""
    config = installation.config
    max_count = select_backend(config.device).plan_workers(Settings(), Workload()).worker_count
    counts = config.worker_counts or sorted({max_count, *(2**n for n in range(max_count.bit_length()))})
    cohort, model = installation.workspace.get_cohort(config.files.scaling), installation.get_model()
    for count, scheduler in [*((count, "null") for count in counts), (max(counts), "local")]:
        timing = installation.time_second_call(
            "dgcytof", cohort, model, f"workers={count}", f"scheduler={scheduler}"
        )
        name = f"{count}, on a local Dask cluster" if scheduler == "local" else str(count)
        del timing["CPU seconds"]  # It does not include worker processes.
        yield add_rate({"Workers": name, **timing})
