"""Settings of `dgcytof cluster`."""

from dataclasses import dataclass

from dgcytof.conf.fields import setting

MAX_CLUSTER_COUNT = 200


@dataclass
class ClusterSettings:
    count: int | None = setting(
        None, "number of clusters; unset chooses it from the cells", at_least=2, at_most=MAX_CLUSTER_COUNT
    )
