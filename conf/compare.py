"""Settings of `dgcytof compare`."""

from dataclasses import dataclass

from dgcytof.conf.fields import setting


@dataclass
class CompareSettings:
    state: bool = setting(True, "also test each marker's median in each population")
    min_cells: int = setting(
        10, "cells that a median needs, and that a tested population needs in two samples", at_least=1
    )
    fdr: float = setting(0.05, "adjusted p below which a change is reported as a finding", above=0, below=1)
    ignore_batch: bool = setting(False, "compare groups even if each is a batch of its own")
