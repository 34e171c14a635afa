"""The result of `compare`."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from dgcytof.stages.comparison.findings import Findings

_MAX_PRINTED_FINDINGS = 8


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Findings):
    """What differs between conditions. Its tables are also in `directory`."""

    directory: Path

    @property
    def ok(self) -> bool:
        return self.state_error is None

    @property
    def headline(self) -> dict[str, int]:
        return {"abundance_changes": len(self.abundance_changes), "state_changes": len(self.state_changes)}

    def figures(self) -> dict[str, Any]:
        """Return the page's Plotly figures by name."""
        from dgcytof.report.comparison_figures import build_comparison_figures

        return {name: figure.to_plotly() for name, figure in build_comparison_figures(self).figures.items()}

    def save_figures(self, output_directory: str | PathLike[str], format: str = "svg") -> list[Path]:
        """Save every figure as `svg`, `png` or `pdf`."""
        from dgcytof.report import save_figures

        return save_figures(self.figures(), Path(output_directory), format)

    def __repr__(self) -> str:
        lines = [self.describe_design()]
        for heading, sentences in self.summarise_findings(_MAX_PRINTED_FINDINGS):
            lines += [heading, *(f"  {sentence}" for sentence in sentences)]
        if self.state_error:
            lines.append("State: not tested, since the run's inputs could not be read.")
        return "\n".join(lines)
