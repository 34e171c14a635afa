"""Pages that work offline, with the same figures for notebooks and papers."""

from dgcytof.report.evaluation import (
    build_evaluation_figures,
    render_evaluation_summary,
    write_evaluation_page,
)
from dgcytof.report.figure import save_figures
from dgcytof.report.run import build_run_figures, render_run_summary, write_report

__all__ = [
    "build_evaluation_figures",
    "build_run_figures",
    "render_evaluation_summary",
    "render_run_summary",
    "save_figures",
    "write_evaluation_page",
    "write_report",
]
