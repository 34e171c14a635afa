"""The conventions for names.csv that the page and `promote` share."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcytof.core.errors import InputError

if TYPE_CHECKING:
    from dgcytof.core.model import Model
    from dgcytof.io.stored_results import StoredResults

RESERVED = re.compile(r"ungated|unassigned|withheld|removed|(novel|subset|ungated)_\d+", re.IGNORECASE)
"""Names that results use for what is not a population. JavaScript reads the pattern too."""
_NAME_ARGUMENT = re.compile(r"(run|[A-Za-z]+_\d+)=(.*)", re.DOTALL)

PHENOTYPES = "phenotypes"
"""The key of `Model.summary` under which `cluster` describes its populations."""
PHENOTYPES_FILE = "phenotypes.csv"


def get_phenotypes(model: Model) -> dict[str, str]:
    """Return the phenotype of each population, in order, if `cluster` made them and they await names."""
    phenotypes = model.summary.get(PHENOTYPES)
    return {name: phenotypes[name] for name in model.populations} if phenotypes else {}


def get_run_tag(results: StoredResults) -> str:
    """Identify a run in names.csv. The prefix stops a spreadsheet from parsing the tag as a number."""
    return "run-" + hashlib.sha256(str(results.run["run_id"]).encode()).hexdigest()[:12]


def parse_name_arguments(arguments: Sequence[str]) -> str | dict[str, str]:
    """Convert the values of `--names` to the path of a sheet, or to a name by cluster, with any `run` tag."""
    if len(arguments) == 1 and (os.path.exists(arguments[0]) or not _NAME_ARGUMENT.fullmatch(arguments[0])):
        return arguments[0]
    names: dict[str, str] = {}
    for argument in arguments:
        if not (match := _NAME_ARGUMENT.fullmatch(argument)):
            raise InputError(f"--names {argument}: give either one sheet, or CLUSTER=NAME for each cluster.")
        if names.setdefault(match[1], match[2]) != match[2]:
            raise InputError(
                f"--names: {match[1]} is both {names[match[1]]!r} and {match[2]!r}. Give it one name."
            )
    return names
