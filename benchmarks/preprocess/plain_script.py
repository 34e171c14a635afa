"""The steps of `preprocess` as a capable user writes them in NumPy and SciPy, for one simulated file."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy.ndimage import median_filter
from scipy.optimize import nnls

from benchmarks.preprocess.acquisitions import BARCODE_MASSES, MASSES, NAMES
from dgcytof.core.bead_sets import BEAD_SETS
from dgcytof.export.fcs import write_fcs
from dgcytof.io.fcs.source import open_fcs
from dgcytof.stages.preprocess import yield_curve_rule


def preprocess_file(path: Path, out: Path, codes: np.ndarray, matrix: np.ndarray) -> int:
    """Write an FCS file for each of `codes`, and return the number of events kept."""
    source = open_fcs(path)
    events = source.read_stored(0, source.events)
    times, counts = events[:, 0], events[:, 2:]

    bead_counts = counts[:, [MASSES.index(mass) for mass in BEAD_SETS["eq4"]]]
    has_bead = (bead_counts > 300).all(axis=1)
    is_bead = has_bead & (counts[:, MASSES.index(191)] < 10)
    smoothed = np.column_stack([median_filter(column, 201) for column in bead_counts[is_bead].T])
    slopes = smoothed @ np.median(bead_counts[is_bead], axis=0) / (smoothed**2).sum(axis=1)
    counts *= np.interp(times, times[is_bead], slopes)[:, None]
    cells = events[~has_bead]

    signals = np.arcsinh(cells[:, [2 + MASSES.index(mass) for mass in BARCODE_MASSES]] / 5)
    calls = yield_curve_rule.call_preliminary_codes(signals, codes)
    labels = yield_curve_rule.apply_cutoffs(
        signals, calls, yield_curve_rule.estimate_cutoffs(calls, len(codes))
    )

    design = np.ascontiguousarray(matrix.T)
    for code in range(len(codes)):
        sample = cells[labels == code]
        for event in sample:
            event[2:] = nnls(design, event[2:])[0]
        write_fcs(out / f"S{code}.fcs", sample, NAMES)
    return int((labels >= 0).sum())
