"""The simulated cohorts of the throughput studies, written once and reused."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

import dgcytof
from dgcytof.export.fcs import write_fcs
from dgcytof.simulate import write_study

_MIN_FILE_CELLS = 200


class Workspace:
    """Each `get_` method writes its files on first use.

    A cohort is a directory of FCS files with six instrument channels and a population to discover.
    """

    def __init__(self, config: DictConfig) -> None:
        self.config, self.directory = config, Path(config.work).resolve()
        self.file_size = round(config.file_size * config.scale)

    def get_study(self, **options: Any) -> Path:
        """Return the directory that `write_study(**options)` writes."""
        name = "study-" + "-".join(f"{key}{value}" for key, value in options.items())
        return self._get_directory(name, partial(write_study, **options))

    def get_reference(self, marker_count: int) -> Path:
        return self.get_study(samples=1, cells=5000, markers=marker_count) / "reference"

    def get_warm_up_cohort(self, marker_count: int) -> Path:
        return self.get_reference(marker_count).with_name("cohort")

    def get_cohort(self, file_count: float, marker_count: int | None = None) -> Path:
        """Files beyond `distinct_files` are hard links. A `file_count` below 1 gives one smaller file."""
        marker_count = marker_count or self.config.markers
        if file_count < 1:
            cell_count = max(_MIN_FILE_CELLS, round(file_count * self.file_size))
            return self.get_study(samples=1, cells=cell_count, markers=marker_count) / "cohort"
        study = self.get_study(samples=self.config.distinct_files, cells=self.file_size, markers=marker_count)
        files = sorted(study.glob("cohort/*.fcs"))

        def link_files(directory: Path) -> None:
            for index in range(file_count):
                (directory / f"sample_{index:04}.fcs").hardlink_to(files[index % len(files)])

        return self._get_directory(f"{study.name}-linked{file_count}", link_files)

    def get_split_cohort(self, cohort: Path, file_count: int) -> Path:
        """Return the cells of `cohort` in `file_count` distinct files."""

        def split_files(directory: Path) -> None:
            from dgcytof.io.fcs.source import open_fcs

            files = sorted(cohort.iterdir())
            for file, indices in zip(files, np.array_split(range(file_count), len(files)), strict=True):
                source = open_fcs(file)
                header = [item.name for item in source.channels], [item.label for item in source.channels]
                pieces = np.array_split(source.read_stored(0, source.events), len(indices))
                for index, events in zip(indices, pieces, strict=True):
                    write_fcs(directory / f"sample_{index:04}.fcs", events, *header)

        return self._get_directory(f"{cohort.name}-split{file_count}", split_files)

    def get_parquet_cohort(self, cohort: Path) -> Path:
        """Return `cohort` as pandas writes it by default: Snappy, with row groups of about a million rows."""

        def convert_files(directory: Path) -> None:
            for file in cohort.iterdir():
                dgcytof.read(file).to_parquet(directory / f"{file.stem}.parquet")

        return self._get_directory(f"{cohort.name}-parquet", convert_files)

    def _get_directory(self, name: str, write_files: Callable[[Path], Any]) -> Path:
        directory, staging = self.directory / name, self.directory / f"{name}.partial"
        if not directory.exists():
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            write_files(staging)
            staging.rename(directory)
        return directory
