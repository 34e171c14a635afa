"""The Python API: one function per command, for paths and for tables in memory.

Every function takes settings in three ways, in rising precedence: `config`, a YAML file; keywords such as
`seed=1` or `discovery={"enabled": False}`; and `overrides`, a list of `key=value` as on the command line.
Workflows are imported lazily, so a call loads only the libraries that it needs.
"""

from dgcytof.api.annotation import annotate, demo
from dgcytof.api.clustering import cluster, promote
from dgcytof.api.comparison import compare
from dgcytof.api.inspection import doctor, inspect, read
from dgcytof.api.preprocessing import preprocess
from dgcytof.api.sweeps import sweep
from dgcytof.api.training import evaluate, train, tune

__all__ = [
    "annotate",
    "cluster",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "inspect",
    "preprocess",
    "promote",
    "read",
    "sweep",
    "train",
    "tune",
]
