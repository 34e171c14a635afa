"""One comparison: from a finished run and a design to tables of changes and a page."""

from dgcytof.workflows.compare.comparison import Comparison
from dgcytof.workflows.compare.run import Question, compare

__all__ = ["Comparison", "Question", "compare"]
