"""Every setting, with its type and default."""

import os
from dataclasses import dataclass, field

from dgcytof.conf.alignment import AlignmentSettings
from dgcytof.conf.cluster import ClusterSettings
from dgcytof.conf.compare import CompareSettings
from dgcytof.conf.fields import setting
from dgcytof.conf.method import DiscoverySettings, MethodSettings
from dgcytof.conf.preprocess import PreprocessSettings


@dataclass
class ReportSettings:
    enabled: bool = setting(True, "write report.html")
    columns: list[str] = setting(
        ["auto"], "sample sheet columns in the report; auto is those that form a few groups and name nobody"
    )


@dataclass
class EvaluateSettings:
    folds: int = setting(4, "folds of the cross-validation", at_least=2, at_most=100)
    split: str = setting(
        "auto",
        "what a fold holds out; auto takes whole samples where there are several",
        choices=("auto", "cells"),
    )
    hide: bool = setting(False, "also hide each population in turn, and see whether discovery finds it")
    hide_min_cells: int = setting(100, "hide only populations with this many test cells", at_least=1)


@dataclass
class TuneSettings:
    particles: int = setting(6, "size of the swarm", at_least=2, at_most=1000)
    rounds: int = setting(4, "times that every particle is tried", at_least=1, at_most=1000)
    folds: int = setting(3, "folds of each trial's cross-validation", at_least=2, at_most=100)
    batches: int = setting(1000, "most training batches in a trial; the winners train in full", at_least=1)
    cells: int = setting(50_000, "most cells in each trial", at_least=100)
    max_layers: int = setting(5, "most hidden layers to try", at_least=1, at_most=8)
    penalty: str = setting("l2", "the penalty to search; use l1 with pruning", choices=("l1", "l2"))
    random_search: bool = setting(True, "also run a random search of the same budget, to compare")
    repeats: int = setting(3, "seeds that each winner is tested with", at_least=1, at_most=100)


@dataclass
class DemoSettings:
    samples: int = setting(6, "files in the simulated cohort", at_least=2, at_most=1000)
    cells: int = setting(30_000, "events in each simulated file", at_least=2000)


@dataclass
class Settings:
    method: MethodSettings = field(default_factory=MethodSettings)
    discovery: DiscoverySettings = field(default_factory=DiscoverySettings)
    alignment: AlignmentSettings = field(default_factory=AlignmentSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    preprocess: PreprocessSettings = field(default_factory=PreprocessSettings)
    demo: DemoSettings = field(default_factory=DemoSettings)
    device: str = setting("auto", "where to compute", choices=("auto", "cpu", "cuda"))
    scale: str = setting("auto", "the scale that the input is on", choices=("auto", "counts", "arcsinh"))
    cofactor: float | None = setting(
        None, "of arcsinh(x / cofactor); in annotate, that of transformed inputs", above=0
    )
    seed: int = setting(0, "the same seed gives the same result", at_least=0, at_most=2**31 - 1)
    batch: str = setting("auto", "batch correction", choices=("auto", "none", "populations", "cca"))
    clean: bool = setting(True, "mark beads, debris, doublets and dead cells as removed")
    compensate: bool = setting(True, "apply an FCS file's spillover matrix")
    workers: int | None = setting(None, "cores or GPUs to use; unset is all", at_least=1, at_most=1024)
    scheduler: str | None = setting(None, "address of a running Dask scheduler, or `local` to start one")
    chunk_size: int | None = setting(None, "events handled at a time; unset fits the device", at_least=1)
    export: list[str] = setting([], "further outputs, as a list", choices=("fcs", "h5ad", "csv", "medians"))
    export_corrected: bool = setting(False, "export marker values after batch correction")
    overwrite: bool = setting(False, "replace the output of another run")

    @property
    def scheduler_address(self) -> str | None:
        """The address of a running scheduler; None if `scheduler` is unset or `local`."""
        return None if self.scheduler == "local" else self.scheduler

    @property
    def reading(self) -> tuple[object, ...]:
        """A key that is equal for runs that read the same values from the same files."""
        return self.scale, self.cofactor, self.compensate, self.clean

    @property
    def training(self) -> tuple[object, ...]:
        """A key that is equal for runs that train the same model from the same cells."""
        return repr(self.method), self.seed, self.device


def count_usable_cores() -> int:
    """Count the cores in this process's affinity mask, which a batch queue may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count(settings: Settings) -> int:
    """Return the size of any pool of CPU threads or processes: `workers=`, or else every usable core."""
    return settings.workers or count_usable_cores()
