"""What becomes of a node's agent and tasks once the cluster refuses its credentials."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path

import anyio
from msgspec.structs import replace

from bidwire.home.discovery import given_credentials, joined_nodes, token_path
from bidwire.home.folder import up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire_node.keeper.link import stop_keeper
from bidwire_requester.config.settings import Config
from bidwire_shared.errors import BidwireError, ClusterError, bare_errors
from bidwire_shared.model.units import format_duration
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection, try_entering
from bidwire_shared.transport.credentials import Credentials, tombstone_of

# The requester waits as long for a node whose token was renewed, and then gives its tasks to others.
RENEWAL_S = Config().restart_grace_s
_LOOK_S = 1.0
_PROBE_S = 10.0


class _ShutOut(ClusterError):
    """The node's tasks have gone to others."""


async def run_while_admitted(
    agent: Callable[[Address], Coroutine[None, None, None]], address: Address, state_dir: Path
) -> None:
    """Run `agent`, and again with each renewed token that reaches this machine. The tasks go on meanwhile.

    They are killed once the node has been revoked, or refused for `RENEWAL_S`.
    """
    while True:
        try:
            with bare_errors():
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(agent, address)
                    address = await _renewed(address)
                    tasks.cancel_scope.cancel()
        except ClusterError as error:
            if error.code != "refused":
                raise
            # It may have been started with the token of before a renewal, as by a service's unit.
            if not (other := await _other_way_in(address, set())):
                if isinstance(error, _ShutOut) or await _is_revoked(address):
                    await anyio.to_thread.run_sync(stop_keeper, state_dir)
                raise
            address = other
        log.info("going on with renewed credentials")


async def _renewed(address: Address) -> Address:
    """Wait until `address` is refused, and another is there that is not."""
    connection = Connection(address)
    opening = asyncio.create_task(connection.open(patient=True))  # It may be refused from the start.
    try:
        refused_at, probe_at, tried = None, 0.0, set[Credentials]()
        while True:
            await anyio.sleep(_LOOK_S)
            if not (refusal := connection.refusal) or refusal.code != "refused":
                refused_at = None
                continue
            refused_at = refused_at or time.monotonic()
            if time.monotonic() >= probe_at:
                probe_at, tried = time.monotonic() + _PROBE_S, set()
                if await _is_revoked(address):
                    raise _ShutOut(f"{refusal.message}. This node's tasks are stopped", "refused")
                if time.monotonic() - refused_at > RENEWAL_S:
                    after = format_duration(RENEWAL_S)
                    raise _ShutOut(f"{refusal.message}. After {after}, its tasks are stopped", "refused")
            if other := await _other_way_in(address, tried):
                return other
    finally:
        opening.cancel()
        with anyio.CancelScope(shield=True):
            await connection.close()


async def _other_way_in(address: Address, tried: set[Credentials]) -> Address | None:
    for other in _kept_addresses(address):
        if other.credentials != address.credentials and other.credentials not in tried:
            tried.add(other.credentials)
            if await _may_enter(other):
                return other
    return None


def _kept_addresses(address: Address) -> Iterator[Address]:
    """The node's credentials as this machine has them now: from `join`, in their file, or on the head."""
    try:
        found = [one.address(str(token_path(one))) for one in joined_nodes() if one.name == address.name]
        if address.source and Path(address.source).is_file() and (given := given_credentials(address.source)):
            found.append(given)
        if (issuer := LocalIssuer(up_folder())).is_at(address.url) and address.name:
            access = issuer.access_list()
            if (member := access.member("node", address.name)) and not (member.invited or member.launched):
                found.append(issuer.daemon_address(access, member.credentials))
    except BidwireError:
        return  # A file may be half written.
    # They must be for the same node of the same cluster.
    for other in found:
        if other.name == address.name and address.credentials.ca in (None, other.credentials.ca):
            yield replace(other, url=address.url, prefix=address.prefix)


async def _is_revoked(address: Address) -> bool:
    own = address.credentials
    if own.role != "node" or not own.password:
        return False
    tombstone = tombstone_of(own.password)
    return await _may_enter(replace(address, credentials=replace(own, user=tombstone, password=tombstone)))


async def _may_enter(address: Address) -> bool:
    try:
        await try_entering(address)
    except BidwireError:
        return False
    return True
