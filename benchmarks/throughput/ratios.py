"""Ratios of two run times, each the median over interleaved pairs, with the files in the page cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common.tables import Row
from benchmarks.throughput.installation import LABELS_ONLY, Installation
from benchmarks.throughput.real_cohort import apply_threshold_gates


def compare_runs(
    name: str, target: str, run_first: Callable[[], Row], run_second: Callable[[], Row], pair_count: int
) -> Row:
    """Return the first run's time over the second's. The order within a pair alternates."""
    pairs = []
    for index in range(pair_count):
        step = -1 if index % 2 else 1
        pairs.append([run() for run in (run_first, run_second)[::step]][::step])
    ratios = [first["Seconds"] / second["Seconds"] for first, second in pairs]
    return {
        "Time of the first over the second": name,
        "Cells": pairs[0][0]["Cells"],
        "First, s": median(first["Seconds"] for first, _ in pairs),
        "Second, s": median(second["Seconds"] for _, second in pairs),
        "Ratio": median(ratios),
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Ratio of CPU time": median(first["CPU seconds"] / second["CPU seconds"] for first, second in pairs),
        "Target": target,
        "pairs": pairs,
    }


def measure_whole_job(installation: Installation) -> Iterator[Row]:
    config = installation.config
    cohort = _cache_files(installation.workspace.get_cohort(config.files.whole_job, config.whole_job_markers))
    run = partial(installation.time_annotate, cohort, installation.get_model(config.whole_job_markers))
    name = f"whole default job, labels only ({config.whole_job_markers} markers)"
    yield compare_runs(name, "at most 1.3", run, partial(run, *LABELS_ONLY), config.pairs)


def measure_file_count(installation: Installation) -> Iterator[Row]:
    config, workspace = installation.config, installation.workspace
    cohort = workspace.get_cohort(config.files.file_count)
    name = f"{config.small_files:,} files, the same cells in {config.files.file_count}"
    split_cohort = workspace.get_split_cohort(cohort, config.small_files)
    yield _compare_cohorts(installation, name, "at most 1.2", split_cohort, cohort)


def measure_parquet(installation: Installation) -> Iterator[Row]:
    cohort = installation.workspace.get_cohort(installation.config.files.parquet)
    parquet_cohort = installation.workspace.get_parquet_cohort(cohort)
    yield _compare_cohorts(installation, "Parquet, FCS", "at most 1.3", parquet_cohort, cohort)


def measure_first_run(installation: Installation) -> Iterator[Row]:
    """A cold run has empty caches. Bytecode is present, as after `pip install`."""
    data, directory = Path(installation.config.data).resolve(), installation.workspace.directory
    cohort, reference = data / "cohort/bcrxl", directory / "bcrxl_reference.parquet"
    if not cohort.is_dir():
        print(f"first_run is not measured: {cohort} does not exist.")
        return
    gated_file = min(cohort.glob("*Reference*.fcs"))
    apply_threshold_gates(gated_file, data / "cohort/bcrxl_panel.csv").to_parquet(reference)
    arguments = cohort, installation.train("bcrxl", reference), "--samples", next(cohort.glob("*.csv"))

    def run_with_cache(cache_directory: str) -> Row:
        names = "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
        return installation.time_annotate(*arguments, environment=dict.fromkeys(names, cache_directory))

    def run_cold() -> Row:
        with TemporaryDirectory(dir=directory) as empty_cache:
            return run_with_cache(empty_cache)

    with TemporaryDirectory(dir=directory) as warm_cache:
        run_warm = partial(run_with_cache, warm_cache)
        run_warm()  # This also writes the bytecode of the modules that only compilation imports.
        name = "BCR-XL: first run after installing, a later run"
        yield compare_runs(name, "at most 2", run_cold, run_warm, installation.config.pairs)


def measure_script(script: str, target: str, installation: Installation) -> Iterator[Row]:
    config, workspace = installation.config, installation.workspace
    cohort, model = _cache_files(workspace.get_cohort(config.files.scripts)), installation.get_model()
    script_model = workspace.directory / f"script_model{config.markers}.pt"
    if not script_model.exists():
        _train_script_model(workspace.get_reference(config.markers), script_model)
    yield compare_runs(
        f"{script.replace('_', ' ')}, dgcytof (labels only, without start-up)",
        target,
        partial(installation.time_second_call, script, cohort, script_model),
        partial(installation.time_second_call, "dgcytof", cohort, model),
        config.pairs,
    )


def measure_other_version(installation: Installation) -> Iterator[Row]:
    config = installation.config
    if not config.other_pythonpath:
        raise SystemExit("The study other_version needs other_pythonpath=DIRECTORY.")
    versions = installation, Installation(installation.workspace, config.other_pythonpath)
    cohort = _cache_files(installation.workspace.get_cohort(config.files.scripts))
    for name, overrides, target in (("labels only", LABELS_ONLY, "at most 1.2"), ("whole job", (), "")):
        runs = (partial(item.time_annotate, cohort, item.get_model(), *overrides) for item in versions)
        yield compare_runs(f"this version, the other ({name})", target, *runs, config.pairs)


def _compare_cohorts(installation: Installation, name: str, target: str, *cohorts: Path) -> Row:
    runs = [
        partial(installation.time_annotate, _cache_files(item), installation.get_model()) for item in cohorts
    ]
    return compare_runs(f"{name} (whole job)", target, *runs, installation.config.pairs)


def _cache_files(cohort: Path) -> Path:
    """Read each distinct file of `cohort` into the page cache."""
    for path in {path.stat().st_ino: path for path in cohort.iterdir()}.values():
        path.read_bytes()
    return cohort


def _train_script_model(reference: Path, model_path: Path) -> None:
    import torch

    from benchmarks import plain_script
    from dgcytof.conf.settings import Settings
    from dgcytof.io.gates.reference import read_reference

    gated = read_reference([reference], Settings())
    channels = [channel.name for channel in gated.markers]
    torch.save(plain_script.train(gated.values, gated.label, channels, list(gated.populations)), model_path)
