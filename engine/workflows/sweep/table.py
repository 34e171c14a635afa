"""A sweep's jobs, and the table that compares them."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcytof.conf.compose import build_settings, collect_values, expand_sweep, format_override
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import DgcytofError
from dgcytof.core.message_formatting import format_table
from dgcytof.execution.thread_limits import limit_library_threads
from dgcytof.io.output_directory import open_output_directory
from dgcytof.io.run_signature import RunSignature
from dgcytof.io.safe_text import make_file_stems, transpose_rows, write_csv
from dgcytof.workflows.jobs import group_by

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

TABLE = "sweep.csv"

Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """`values` has all given settings, by dotted key, and `swept` those that differ between jobs."""

    name: str
    swept: dict[str, Any]
    values: dict[str, Any]
    settings: Settings


@dataclass(frozen=True, repr=False)
class Sweep:
    """A row for each job: its directory's name, its swept settings, its scores and any error."""

    directory: Path | None
    rows: list[Row]

    @property
    def ok(self) -> bool:
        return not any(row["error"] for row in self.rows)

    @property
    def columns(self) -> dict[str, list[Any]]:
        columns = transpose_rows(self.rows)
        columns["error"] = columns.pop("error")  # Make it the last column.
        return columns

    @property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.columns)

    def __repr__(self) -> str:
        """A job's name holds its swept settings, and the log its error, so neither is repeated."""
        omitted_columns = {"error", *(part.partition("=")[0] for part in self.rows[0]["job"].split(","))} - {
            "job"
        }
        columns = [
            [name, *map(_format_value, values)]
            for name, values in self.columns.items()
            if name not in omitted_columns
        ]
        columns.append(["result", *("failed" if row["error"] else "ok" for row in self.rows)])
        lines = [format_table(zip(*columns, strict=True))]
        return "\n".join(lines + ([f"The table is {self.directory / TABLE}."] if self.directory else []))


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value >= 10 else f"{value:.2g}" if 0 < value < 1e-3 else f"{value:.4f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def plan_jobs(
    overrides: Sequence[str], config: str | os.PathLike[str] | None, keywords: Mapping[str, Any]
) -> list[Job]:
    """Build and validate every job, before any of them runs."""
    fixed, combinations = expand_sweep(overrides)
    common = collect_values(fixed, config, keywords)
    by_name = {
        ",".join(format_override(*item) for item in swept.items()) or "job": swept for swept in combinations
    }
    return [
        Job(name, swept, common | swept, build_settings(common | swept))
        for name, swept in zip(make_file_stems(by_name), by_name.values(), strict=True)
    ]


def run_groups(
    command: str,
    jobs: list[Job],
    get_key: Callable[[Job], Hashable],
    out: Path | None,
    run_group: Callable[[list[Job]], list[Row]],
    input_paths: Sequence[Path] = (),
) -> Sweep:
    """Run the jobs with equal `get_key` as a group. An error in one group does not stop the others."""
    groups = group_by(jobs, get_key)
    scores: dict[str, Row] = {}
    with ExitStack() as stack:
        if out is not None:
            signature = RunSignature({"command": f"{command} --multirun", "jobs": [job.name for job in jobs]})
            output = stack.enter_context(open_output_directory(out, "sweep", jobs[0].settings.overwrite))
            output.check_replaceable([TABLE])  # Before any job commits, even if the job list is unchanged.
            output.begin(signature, [TABLE], input_paths)
        for group in groups:
            logger.info("Running %s.", " ".join(job.name for job in group))
            try:
                with limit_library_threads(group[0].settings.workers):
                    rows = run_group(group)
            except DgcytofError as error:
                if len(groups) == 1:
                    raise
                rows = [{"error": str(error)}] * len(group)
            for job, row in zip(group, rows, strict=True):
                scores[job.name] = {"error": None, **row}
                if row.get("error"):
                    logger.error("%s: %s", job.name, row["error"])
        swept = [dict(format_override(*item).split("=", 1) for item in job.swept.items()) for job in jobs]
        sweep = Sweep(
            out,
            [
                {"job": job.name, **swept_row, **scores[job.name]}
                for job, swept_row in zip(jobs, swept, strict=True)
            ],
        )
        if out is not None:
            write_csv(output.staging_directory / TABLE, sweep.columns)
            output.commit()
    return sweep
