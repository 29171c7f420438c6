"""A cluster on this machine that lasts as long as a `with` block."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from bidwire.local.temporary.results import save_all
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.transport.address import Address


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
                await save_all(address)
        finally:
            swallowed = await self._running.__aexit__(*error)
        return swallowed


def _flags(node: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The flags as they would be typed."""
    from bidwire_node.settings import node_settings

    known = node_settings.__kwdefaults__ or {}
    if not isinstance(node, Mapping):
        raise InputError(f"a node is a dict of its flags, such as {{'cpu': 4}}, not {node!r}")
    if unknown := [key for key in node if key not in known]:
        raise InputError(f"a node has no flag {unknown[0]!r}: choose from {', '.join(known)}")
    return {"name": name} | {k: str(v) if isinstance(v, int | float) else v for k, v in node.items()}
