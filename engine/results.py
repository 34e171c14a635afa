"""The public `Results`: a finished run's tables, and its figures."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from dgcytof.core.message_formatting import format_count
from dgcytof.io.stored_results import StoredResults


class Results(StoredResults):
    """A finished run. Each table is read on first access.

    `run` is run.json. `inputs` are the opened samples, on the object that `annotate` returns.
    """

    def figures(self, group_by: str | None = None) -> dict[str, Any]:
        """Return the report's Plotly figures by name, with frequencies grouped by a sample sheet column."""
        from dgcytof.report import build_run_figures

        return build_run_figures(self, group_by)

    def save_figures(
        self, directory: str | PathLike[str], format: str = "svg", group_by: str | None = None
    ) -> list[Path]:
        """Save every figure as `svg`, `png` or `pdf`."""
        from dgcytof.report import save_figures

        return save_figures(self.figures(group_by), Path(directory), format)

    def _repr_html_(self) -> str:
        from dgcytof.report import render_run_summary

        return render_run_summary(self)

    def __repr__(self) -> str:
        return f"Results({str(self.directory)!r}: {format_count(len(self.run['samples']), 'sample')})"
