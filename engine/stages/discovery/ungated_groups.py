"""Dense groups among the ungated cells."""

from __future__ import annotations

from typing import Any

import numpy as np

from dgcytof.backends import Backend
from dgcytof.core.cells import NONE
from dgcytof.stages.discovery.dense_groups import assign_noise_points, find_dense_groups, split_wide_groups
from dgcytof.stages.discovery.policy import DiscoveryPolicy

_MIN_VOTE = 0.4


def find_ungated_groups(
    backend: Backend, values: np.ndarray, method: dict[str, Any], seed: int, policy: DiscoveryPolicy
) -> np.ndarray:
    """Return each cell's group, or NONE. Ungated cells fill the gaps, so wide groups are split too."""
    min_size = max(method["min_cluster_size"], int(policy.min_ungated_fraction * len(values)))
    if len(values) < min_size:
        return np.full(len(values), NONE)
    groups, leaves = find_dense_groups(backend, values, method, seed, min_size, ("eom", "leaf"))
    return assign_noise_points(
        backend, values, split_wide_groups(values, groups, leaves, policy.max_ungated_width), _MIN_VOTE
    )
