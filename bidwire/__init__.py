"""Bidwire: a job scheduler whose machines bid for work. What this module exports is the public API."""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bidwire.client.async_client import AsyncClient
    from bidwire.client.async_job import AsyncJob
    from bidwire.client.log_reader import LogPiece
    from bidwire.client.sync_client import Client, Job
    from bidwire.client.temporary_cluster import TemporaryCluster
    from shared.errors import BidwireError, ClusterError, InputError
    from shared.job import Input, JobSpec, Mount, Origin, PoolShare, Verify
    from shared.messages import Fragmentation
    from shared.resources import Resources
    from shared.views import (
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
    "shared.errors",
    "shared.job",
    "shared.views",
    "bidwire.client.sync_client",
)


def __getattr__(name: str) -> object:
    """Import on first use: every command imports this package, and most need little of it."""
    if name in __all__:
        _refuse_namesakes(name)
        if name == "__version__":
            from shared.version import VERSION

            return VERSION
        for module in map(importlib.import_module, _HOMES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'bidwire' has no attribute {name!r}")


def _refuse_namesakes(name: str) -> None:
    """A program's own folder comes first on its path, and a module there can hide one of our packages."""
    from importlib.util import find_spec

    ours = os.path.dirname(__path__[0])
    for package in ("shared", "requester", "compute_node") if name == "TemporaryCluster" else ("shared",):
        spec = find_spec(package)
        if spec and spec.origin != os.path.join(ours, package, "__init__.py"):
            theirs = next(iter(spec.submodule_search_locations or ()), spec.origin)
            raise ImportError(
                f"{theirs} hides Bidwire's own package {package!r}, which bidwire.{name} needs: "
                "rename it, or use the `bidwire` command, which it does not affect"
            )


def __dir__() -> list[str]:
    return __all__
