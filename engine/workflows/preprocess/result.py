"""The files that `preprocess` writes, and the object that it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.core.message_formatting import format_count, format_table
from dgcytof.io.result_files import SAMPLES
from dgcytof.io.safe_text import read_csv

if TYPE_CHECKING:
    import pandas as pd

FCS = "fcs"
EVENTS = "events"
BASELINE = "baseline.json"
FILES = "files.csv"
BARCODES = "barcodes.csv"
SPILLOVER = "spillover.csv"


@dataclass(frozen=True, eq=False, repr=False)
class PreprocessedCohort:
    """A finished run. Label it with `annotate(result.fcs, model, samples=result.sheet)`.

    `removed` counts events by reason, and `seconds` the time by stage.
    """

    directory: Path
    sample_count: int
    event_count: int
    removed: Mapping[str, int]
    warnings: list[str]
    seconds: Mapping[str, float]
    ok = True

    @property
    def fcs(self) -> Path:
        """The directory with one FCS file per sample."""
        return self.directory / FCS

    @property
    def sheet(self) -> Path:
        return self.directory / SAMPLES

    @property
    def samples(self) -> pd.DataFrame:
        return read_csv(self.sheet, text=("file_name", "sample_id", "batch"))

    @property
    def kept_count(self) -> int:
        return self.event_count - sum(self.removed.values())

    @property
    def headline(self) -> dict[str, Any]:
        return {"samples": self.sample_count, "events": self.event_count, "kept": self.kept_count}

    def __str__(self) -> str:
        counts = {"kept": self.kept_count} | {
            reason: count for reason, count in self.removed.items() if count
        }
        width, total = len(f"{self.event_count:,}"), max(self.event_count, 1)
        rows = [(name, f"{count:{width},}", f"{count / total:6.1%}") for name, count in counts.items()]
        heading = (
            f"{format_count(self.event_count, 'event')} gave {format_count(self.sample_count, 'sample')}:"
        )
        return f"{heading}\n{format_table(rows)}"

    def __repr__(self) -> str:
        return f"PreprocessedCohort({str(self.directory)!r}: {format_count(self.sample_count, 'sample')})"
