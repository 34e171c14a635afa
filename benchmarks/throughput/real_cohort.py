"""A reference for the 16 BCR-XL files of Bodenmiller et al. (2012), which have no gates."""

from pathlib import Path

import numpy as np
import pandas as pd

import dgcytof


def apply_threshold_gates(file: Path, panel: Path) -> pd.DataFrame:
    """Return a file's type markers, with a `label` from rough thresholds: for timing, not for biology."""
    markers = pd.read_csv(panel).query("marker_class == 'type'").set_index("fcs_colname")["antigen"]
    counts = dgcytof.read(file)[markers.index].set_axis(list(markers), axis=1)
    is_high = np.arcsinh(counts / 5) > 1.5
    gates = {
        "CD4 T": is_high["CD3"] & is_high["CD4"],
        "CD4- T": is_high["CD3"],
        "B": is_high["CD20"],
        "Monocyte": is_high["CD33"] | is_high["CD14"],
        "NK": is_high["CD7"],
    }
    return counts.assign(label=np.select(list(gates.values()), list(gates), ""))
