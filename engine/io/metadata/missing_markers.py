"""The command that adapts a model to inputs which lack some of its markers."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from dgcytof.core.message_formatting import format_list
from dgcytof.io.metadata.matching import MarkerMatch
from dgcytof.io.validation_report import ValidationReport

if TYPE_CHECKING:
    from dgcytof.core.model import Model

_MAX_SUFFIX_LENGTH = 40


def report_missing_markers(matches: Iterable[MarkerMatch], model: Model, report: ValidationReport) -> None:
    """Add one command for all the markers that any of `matches` lacks, unless too few would remain."""
    missing = {name for match in matches if not match.lacks_marker_names for name in match.missing_markers}
    names = [channel.marker for channel in model.markers if channel.marker in missing]
    if not names or len(model.markers) - len(names) < 2:
        return
    path = model.path or Path("MODEL")
    suffix = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(names))[:_MAX_SUFFIX_LENGTH].strip("_")
    output_path = path.with_name(f"{path.stem}_without_{suffix}{path.suffix}")
    command = shlex.join(["dgcytof", "train", str(path), "--without", *names, "--out", str(output_path)])
    save_step = "" if model.path else ", once the model is saved as MODEL"
    report.add_fix(
        f"To label inputs that lack {format_list(names)}, derive a model{save_step}:\n    {command}"
    )
