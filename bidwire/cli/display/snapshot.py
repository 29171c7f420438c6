"""What `top` shows of a cluster at one moment, and the orders that it sorts by."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime

from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.node_views import NodeView
from bidwire_shared.protocol.views import JobSummary, View

_JOBS = 1000
_REASONS = 12
_BIDS = 40


class Snapshot(View):
    """`jobs` have not ended, and `more_jobs` says that older ones were left out. `reasons` are by job id."""

    time: datetime
    nodes: list[NodeView]
    jobs: list[JobSummary]
    more_jobs: bool
    reasons: dict[str, str]
    bids: list[BidEvent]


async def take_snapshot(client: AsyncClient, pool: str | None) -> Snapshot:
    nodes = [node for node in await client.nodes() if pool in (None, node.pool)]
    jobs: list[JobSummary] = [*await client.jobs(limit=_JOBS + 1, states=("queued", "running"))]
    reasons = {}
    for job in waiting_first(jobs[:_JOBS])[:_REASONS]:
        with contextlib.suppress(InputError):  # It has ended and been forgotten since.
            if job.state == "queued" and (reason := (await client.status(job.id, limit=0)).reason):
                reasons[job.id] = reason
    bids = [event async for event in client.bids(last=_BIDS)]
    return Snapshot(datetime.now(UTC), nodes, jobs[:_JOBS], len(jobs) > _JOBS, reasons, bids)


def waiting_first(jobs: list[JobSummary]) -> list[JobSummary]:
    return sorted(jobs, key=lambda job: (job.state != "queued", job.submitted_at))


def _load(node: NodeView) -> float:
    free, total = node.free, node.total
    pairs = [(free.gpu_milli, total.gpu_milli), (free.cpu_milli, total.cpu_milli)]
    return next((1 - part / whole for part, whole in pairs if whole), 0)


ORDERS: dict[str, Callable[[NodeView], float]] = {
    "busiest": lambda node: -_load(node),
    "idlest": _load,
    "name": lambda _: 0,
}
