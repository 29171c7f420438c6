"""What a change of access needs from the running requester, asked for as the cluster's owner."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from types import NoneType

from bidwire.client.channel import Channel
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol import api
from bidwire_shared.protocol.node_views import NodeView

# After its grace, a task is killed, and its node stores the last output and reports the end.
_REPORTING_S = 15.0
_LOOK_S = 0.1


async def deliver_changes(issuer: LocalIssuer, patience_s: float = 0) -> bool:
    """Whether the journal now has every change. If not, the requester takes them from the list by itself."""
    if not (pending := issuer.access_list().pending):
        return True
    try:
        async with _as_owner(issuer, patience_s) as channel:
            for change in pending:
                await channel.ask(change, NoneType)
    except ClusterError:
        return False
    issuer.mark_delivered(pending)
    return True


async def stop_tasks(
    issuer: LocalIssuer, name: str, grace_s: float, patience_s: float, on_wait: Callable[[int], None]
) -> bool:
    """Evict the node's tasks, and wait for that. False if some may still run there."""
    deadline = time.monotonic() + grace_s + _REPORTING_S

    async def look() -> NodeView | None:
        return next(
            (one for one in await channel.ask(api.ListNodes(), list[NodeView]) if one.name == name), None
        )

    try:
        async with _as_owner(issuer, patience_s) as channel:
            if await look() is None:
                return True
            node: NodeView | None = await channel.ask(api.Drain(name, True, grace_s), NodeView)
            if node and node.running and node.connected:
                on_wait(node.running)
            while node and node.running and node.connected and time.monotonic() < deadline:
                await asyncio.sleep(_LOOK_S)
                node = await look()
    except ClusterError:
        return False
    # A lost node's tasks no longer count as running, but nothing has told it to stop them.
    return node is None or not (node.running or node.state == "lost")


@contextlib.asynccontextmanager
async def _as_owner(issuer: LocalIssuer, patience_s: float) -> AsyncIterator[Channel]:
    access = issuer.access_list()
    channel = Channel(access.address(access.builtin.owner), patience_s, lambda _: None)
    try:
        yield channel
    finally:
        await channel.close()
