"""A cluster on this machine that lasts as long as a `with` block."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Mapping
from typing import Any, Self

from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.model.job import MAX_TASKS
from bidwire_shared.protocol.views import TaskView
from bidwire_shared.transport.address import Address

# One request can choose so many separate tasks.
_MAX_CHOSEN = 10_000


class TemporaryCluster:
    """Pass it to `Client` or `AsyncClient`. Leaving the block kills its tasks and removes the cluster.

    Results that were not fetched by then are written to a folder in TMPDIR, which a warning names.

    Each of `nodes` holds one node's flags, such as `{"cpu": 4, "gpus": "2xT4:16GiB"}`. Without any, one node
    offers the whole machine. Under `with` it runs on a thread, and under `async with` in the caller's loop.
    """

    def __init__(self, *nodes: Mapping[str, Any]) -> None:
        self._nodes = [_flags(node, f"node-{number}") for number, node in enumerate(nodes, 1)] or [{}]
        self._address: Address | None = None

    @property
    def address(self) -> Address:
        if self._address is None:
            raise ClusterError("this TemporaryCluster is not running: use it in a `with` block", "closed")
        return self._address

    def __enter__(self) -> Self:
        from anyio.from_thread import start_blocking_portal

        with contextlib.ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self))
            self._thread = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.close()

    async def __aenter__(self) -> Self:
        from bidwire.local.temporary.cluster import temporary_cluster

        if self._address is not None:
            raise InputError("this TemporaryCluster is running already: make another one")
        self._running = temporary_cluster(self._nodes)
        self._address = await self._running.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> bool | None:
        import anyio

        address, self._address = self.address, None
        try:
            with anyio.CancelScope(shield=True):
                await _save_unfetched(address)
        finally:
            swallowed = await self._running.__aexit__(*error)
        return swallowed


async def _save_unfetched(address: Address) -> None:
    log, folder = logging.getLogger("bidwire"), ""
    try:
        async with AsyncClient(address) as client:
            if not any(owner.unfetched_bytes for owner in (await client.storage()).owners):
                return
            for job in await client.jobs():
                tasks = (await client.status(job, limit=MAX_TASKS)).tasks
                if wanted := [task.index for task in tasks if _is_unfetched(task)]:
                    folder = folder or tempfile.mkdtemp(prefix="bidwire-results-")
                    whole = len(wanted) > _MAX_CHOSEN
                    await client.get(job, os.path.join(folder, job.id), tasks=None if whole else wanted)
    except (BidwireError, OSError) as error:
        log.warning("bidwire: cannot save the results that were not fetched: %s", error)
    if folder:
        log.warning("bidwire: the results that were not fetched are now in %s", folder)


def _is_unfetched(task: TaskView) -> bool:
    stored = [attempt for attempt in task.attempts if (attempt.result or "").startswith("cluster:")]
    return bool(stored) and not any(attempt.fetched for attempt in stored)


def _flags(node: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The flags as they would be typed."""
    from bidwire_node.settings import node_settings

    known = node_settings.__kwdefaults__ or {}
    if not isinstance(node, Mapping):
        raise InputError(f"a node is a dict of its flags, such as {{'cpu': 4}}, not {node!r}")
    if unknown := [key for key in node if key not in known]:
        raise InputError(f"a node has no flag {unknown[0]!r}: choose from {', '.join(known)}")
    return {"name": name} | {k: str(v) if isinstance(v, int | float) else v for k, v in node.items()}
