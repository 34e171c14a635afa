"""The function that tests what differs between conditions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcytof.api.arguments import (
    AnyPath,
    Data,
    Sheet,
    limit_threads,
    run_in_directory,
    to_path,
    to_path_or_table,
    to_source_list,
)
from dgcytof.conf.compose import compose

if TYPE_CHECKING:
    from dgcytof.results import Results
    from dgcytof.workflows.compare import Comparison


def compare(
    results: Results | AnyPath,
    by: str,
    out: AnyPath | None = None,
    *,
    baseline: str | None = None,
    pair: str | None = None,
    covariate: str | Sequence[str] | None = None,
    samples: Sheet = None,
    inputs: Data = None,
    config: AnyPath | None = None,
    overrides: Sequence[str] = (),
    **settings: object,
) -> Comparison:
    """Test which populations change in abundance, and which markers change within them.

    `by`, `pair` and `covariate` name columns of the run's sample sheet, or of the sheet `samples`. `baseline`
    is the group that the others are compared with. `inputs` are the run's, if they have moved or were tables
    in memory. The result has the DataFrames `abundance` and `state`.
    """
    run_settings = compose(overrides, config=config, keywords=settings)
    from dgcytof.io.stored_results import StoredResults
    from dgcytof.workflows.compare import Question, compare

    stored = results if isinstance(results, StoredResults) else StoredResults(to_path(results))
    covariates = [covariate] if isinstance(covariate, str) else list(covariate or ())
    question = Question(by, None if baseline is None else str(baseline), pair, covariates)
    sheet, sources = to_path_or_table(samples), [] if inputs is None else to_source_list(inputs)
    with limit_threads(run_settings):
        return run_in_directory(
            out, lambda path: compare(stored, question, path, run_settings, sheet, sources)
        )
