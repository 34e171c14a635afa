"""Label a cohort, find its new populations, and write the results."""

from dgcytof.workflows.annotate.run import annotate

__all__ = ["annotate"]
