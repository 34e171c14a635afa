"""Flow gates often use scatter. A reference keeps its scatter channels if its gates turn out to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dgcytof.core.samples import Reference
from dgcytof.io.metadata.scale import ARCSINH_MAX
from dgcytof.stages.classification.gates import find_gate_bounds
from dgcytof.stages.sampling import sample_by_class

_MAX_CELLS = 20_000


def drop_unused_scatter(reference: Reference) -> Reference:
    """Keep all or none, since gates on scatter are drawn on pairs of channels.

    A channel that was left linear beside transformed markers is always dropped.
    """
    is_kept = np.array([channel.role != "scatter" for channel in reference.markers])
    if is_kept.all():
        return reference
    classes = np.unique(reference.label, return_inverse=True)[1]
    rows = sample_by_class(classes, _MAX_CELLS, np.random.default_rng(0))[0]
    candidates = np.flatnonzero(is_kept | (reference.values.max(axis=0) <= ARCSINH_MAX))
    bounds = find_gate_bounds(reference.values[rows][:, candidates], classes[rows], classes.max() + 1)
    is_kept[candidates] |= np.isfinite(bounds[:, :, ~is_kept[candidates]]).any()
    markers = tuple(channel for channel, keep in zip(reference.markers, is_kept, strict=True) if keep)
    return replace(reference, values=reference.values.compress(is_kept, axis=1), markers=markers)
