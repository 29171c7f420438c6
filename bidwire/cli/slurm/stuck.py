"""Tells a job that waits for room from one that needs its owner to act."""

import asyncio
import contextlib

from bidwire.client.async_client import AsyncJob
from bidwire_shared.errors import ClusterError

_BIDDING_S = 0.1


def needs_attention(reason: str | None) -> bool:
    """Whether a job waits for more than room: mostly, for a node that sees its folder."""
    return bool(
        reason and (reason.startswith(("no node", "the cluster has no")) or "--shared-path" in reason)
    )


async def why_stuck(job: AsyncJob) -> str | None:
    """Why waiting will not start a new job, if the nodes have said so by now."""
    if job.never_fits:
        return job.never_fits
    with contextlib.suppress(ClusterError):
        for pause_s in 0, _BIDDING_S:
            await asyncio.sleep(pause_s)
            if (status := await job.status(limit=0)).state != "queued":
                break
            if needs_attention(status.reason):
                return status.reason
    return None
