"""`preprocess`: from an instrument's files to one normalised, compensated FCS file per sample."""

from dgcytof.workflows.preprocess.inputs import PreprocessOptions
from dgcytof.workflows.preprocess.result import PreprocessedCohort
from dgcytof.workflows.preprocess.run import preprocess

__all__ = ["PreprocessOptions", "PreprocessedCohort", "preprocess"]
