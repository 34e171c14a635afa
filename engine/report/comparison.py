"""The page of a comparison."""

from __future__ import annotations

from pathlib import Path

from dgcytof.report.comparison_figures import build_comparison_figures
from dgcytof.report.pages import render_standalone_page, write_page
from dgcytof.stages.comparison.findings import Findings

_MAX_LISTED_FINDINGS = 10


def write_comparison_page(directory: Path, findings: Findings) -> Path:
    """Of the sample sheet's values, the page holds only those of the compared column."""
    content = build_comparison_figures(findings)
    page = render_standalone_page(
        "comparison.html",
        {"figures": content.figures},
        findings=findings,
        summaries=findings.summarise_findings(_MAX_LISTED_FINDINGS),
        **content._asdict(),
    )
    return write_page(directory, page)
