"""Simulated mass cytometry of human blood: as arrays, or as a study on disk."""

from dgcytof.simulate.blood import PLANTED, POPULATIONS, marker_channels
from dgcytof.simulate.cells import shift_batch, simulate_cells, simulate_reference
from dgcytof.simulate.study import Study, write_study

__all__ = [
    "PLANTED",
    "POPULATIONS",
    "Study",
    "marker_channels",
    "shift_batch",
    "simulate_cells",
    "simulate_reference",
    "write_study",
]
