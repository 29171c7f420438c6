"""Bidwire: a job scheduler whose machines bid for work. What this module exports is the public API."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bidwire.client.async_client import AsyncClient, AsyncJob
    from bidwire.client.log_reader import LogPiece
    from bidwire.client.sync_client import Client, Job
    from bidwire.local.temporary.context_manager import TemporaryCluster
    from bidwire_shared.errors import BidwireError, ClusterError, InputError
    from bidwire_shared.model.job import Input, JobSpec, Mount, Origin, PoolShare, Verify
    from bidwire_shared.model.resources import Resources
    from bidwire_shared.protocol.messages import Fragmentation
    from bidwire_shared.protocol.views import (
        Amounts,
        AttemptView,
        AutoscaleView,
        BidEvent,
        Change,
        Explanation,
        GpuShare,
        GpuView,
        InstanceView,
        JobStatus,
        JobStorage,
        JobSummary,
        NodeVerdict,
        NodeView,
        OwnerStorage,
        PoolView,
        Storage,
        TaskView,
        UsageView,
        VerdictGroup,
    )

__version__: str
__all__ = [
    "Amounts",
    "AsyncClient",
    "AsyncJob",
    "AttemptView",
    "AutoscaleView",
    "BidEvent",
    "BidwireError",
    "Change",
    "Client",
    "ClusterError",
    "Explanation",
    "Fragmentation",
    "GpuShare",
    "GpuView",
    "Input",
    "InputError",
    "InstanceView",
    "Job",
    "JobSpec",
    "JobStatus",
    "JobStorage",
    "JobSummary",
    "LogPiece",
    "Mount",
    "NodeVerdict",
    "NodeView",
    "Origin",
    "OwnerStorage",
    "PoolShare",
    "PoolView",
    "Resources",
    "Storage",
    "TaskView",
    "TemporaryCluster",
    "UsageView",
    "VerdictGroup",
    "Verify",
    "__version__",
]

# The cheapest to import come first.
_HOMES = (
    "bidwire_shared.errors",
    "bidwire_shared.model.job",
    "bidwire_shared.protocol.views",
    "bidwire.client.async_client",
    "bidwire.client.sync_client",
    "bidwire.local.temporary.context_manager",
)


def __getattr__(name: str) -> object:
    """Import on first use: every command imports this package, and most need little of it."""
    if name in __all__:
        if name == "__version__":
            from bidwire_shared.version import VERSION

            return VERSION
        for module in map(importlib.import_module, _HOMES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'bidwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
