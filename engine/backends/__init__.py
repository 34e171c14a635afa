"""The only place where devices differ."""

from dgcytof.backends.protocol import Backend
from dgcytof.backends.selection import select_backend, select_client_backend
from dgcytof.backends.worker_plan import Workload

__all__ = ["Backend", "Workload", "select_backend", "select_client_backend"]
