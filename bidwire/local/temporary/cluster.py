"""A cluster that lasts as long as one command.

Its requester and agents run in the caller's event loop, which saves starting an interpreter for each.
NATS, the keepers and the tasks are processes, as in any cluster.
"""

import contextlib
import gc
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from bidwire.local.nats.accounts import accounts_config, new_builtin_users, new_password
from bidwire.local.nats.nats_server import START_S, NatsServer
from bidwire.local.temporary.cleanup import remove_cluster, removed_if_killed
from bidwire_shared.errors import ClusterError, bare_errors
from bidwire_shared.protocol.subjects import DEFAULT_PREFIX
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import Credentials
from bidwire_shared.wire import MAX_SECONDS

Service = Callable[[Callable[[], None]], Awaitable[None]]

# The caller is the node's only client, and could reach all of this directly.
_OPEN: dict[str, Any] = {
    "allow_paths": ["/"],
    "allow_urls": ["*", "localhost", "127.0.0.1", "s3://*"],
    "trust": ["*"],
}


@contextlib.asynccontextmanager
async def temporary_cluster(
    nodes: Sequence[Mapping[str, Any]] = ({},), clients: Sequence[Credentials] = ()
) -> AsyncIterator[Address]:
    """Yield once every node has joined. Each of `nodes` holds one node's flags, for `node_settings`.

    The address is its owner's, and the `clients` may enter too.
    Leaving kills any task that still runs, and removes every process and file, but for unpublished outputs.
    """
    builtin = new_builtin_users(user_name())
    # The agents share this process, so there is nothing to keep apart between them.
    any_node = Credentials(role="node", user="node.any", password=new_password())
    with _launched_server(accounts_config(DEFAULT_PREFIX, builtin, [any_node, *clients])) as server:
        # These take longer to import than the server takes to start.
        from bidwire_node.agent.daemon import run_agent
        from bidwire_node.settings import node_settings

        settings = [node_settings(server.folder.parent / "nodes", **{**_OPEN, **flags}) for flags in nodes]
        server.wait_ready()
        address_for = partial(_address, server)
        requester = partial(_serve, address_for(builtin.requester), server.folder)
        agents = [
            partial(run_agent, address_for(any_node), replace(node, is_temporary=True)) for node in settings
        ]
        with _lone_error():
            async with anyio.create_task_group() as tasks, contextlib.AsyncExitStack() as running:
                await _start(tasks, running, [*agents, requester])
                yield address_for(builtin.owner)


@contextlib.asynccontextmanager
async def reopened(folder: Path) -> AsyncIterator[Address]:
    """The store of a cluster that is dead, served with no nodes."""
    builtin = new_builtin_users(user_name())
    server = NatsServer(folder / "nats", folder / "accounts.conf")
    (folder / "accounts.conf").write_text(accounts_config(DEFAULT_PREFIX, builtin, []))
    try:
        server.start()
        address_for = partial(_address, server)
        async with anyio.create_task_group() as tasks, contextlib.AsyncExitStack() as running:
            await _start(tasks, running, [partial(_serve, address_for(builtin.requester), server.folder)])
            yield address_for(builtin.owner)
    finally:
        server.kill()


def _address(server: NatsServer, credentials: Credentials) -> Address:
    """Our own child needs no certificate to prove itself, and making one would add a fifth to the start."""
    return Address(server.url, DEFAULT_PREFIX, credentials, server_folder=str(server.folder))


async def _serve(address: Address, store_folder: Path, ready: Callable[[], None]) -> None:
    # Imported only now, while the keepers that the agents have launched are starting.
    from bidwire_requester.config.settings import Config
    from bidwire_requester.server.service import serve

    gc.freeze()  # Spares every collection, and the exit, a walk through all that was imported.
    # A node here is silent only while this process is suspended or blocked, and is not lost then.
    await serve(address, Config(lost_after_s=MAX_SECONDS, store_folder=store_folder), ready, lasting=False)


@contextlib.contextmanager
def _launched_server(accounts: str) -> Iterator[NatsServer]:
    # The name comes first, so that the folder never exists without its cleanup.
    folder = Path(tempfile.gettempdir(), f"bidwire-{os.urandom(6).hex()}")
    server = NatsServer(folder / "nats", folder / "accounts.conf")
    with removed_if_killed(folder):
        folder.mkdir(0o700)
        try:
            # Only this user can enter the folder, and the file need not survive a crash.
            (folder / "accounts.conf").touch(0o600)
            (folder / "accounts.conf").write_text(accounts)
            server.launch()
            yield server
        finally:
            server.kill()
            remove_cluster(folder)


async def _start(tasks: TaskGroup, running: contextlib.AsyncExitStack, services: list[Service]) -> None:
    """Start the services together, and wait until all are ready. They stop when `running` closes."""
    readies = []
    for service in services:
        # Shielded, so that a cancelled caller can still ask the cluster to cancel its job.
        scope, ready, ended = anyio.CancelScope(shield=True), anyio.Event(), anyio.Event()
        tasks.start_soon(_run, service, scope, ready, ended)
        running.push_async_callback(_stop, scope, ended)
        readies.append(ready)
    with anyio.move_on_after(START_S):
        for ready in readies:
            await ready.wait()
        return
    raise ClusterError(f"the temporary cluster was not ready after {START_S:g}s", "start_failed")


async def _run(service: Service, scope: anyio.CancelScope, ready: anyio.Event, ended: anyio.Event) -> None:
    try:
        with scope, bare_errors():
            await service(ready.set)
    finally:
        ended.set()


async def _stop(scope: anyio.CancelScope, ended: anyio.Event) -> None:
    scope.cancel()
    with anyio.CancelScope(shield=True):
        await ended.wait()


@contextlib.contextmanager
def _lone_error() -> Iterator[None]:
    """What the caller raises must come back out as it was, not wrapped by our task group."""
    try:
        with bare_errors():
            yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        raise group.exceptions[0] from None
