"""The requester daemon: follows the journal until it leads, then leads until it is deposed or stopped."""

import gc
from collections.abc import Callable
from functools import partial

import anyio

from bidwire_requester.config.settings import Config
from bidwire_requester.server.access import Issuer
from bidwire_requester.server.leadership import Leadership
from bidwire_requester.state.durable import State
from bidwire_requester.store.journal.election import take_lead
from bidwire_requester.store.journal.term import Deposed
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection, try_entering
from bidwire_shared.transport.server_version import parse_version, why_unfit


async def serve(
    address: Address,
    config: Config,
    ready: Callable[[], None] = lambda: None,
    issuer: Issuer | None = None,
    metrics_at: tuple[str, int] | None = None,
    lasting: bool = True,
    own_node: str | None = None,
) -> None:
    """Run until cancelled. `ready` is called when this requester first leads.

    A cluster that is not `lasting` takes any server, since it has nothing to keep through a power cut.
    `own_node` is the one that `up` runs.
    """
    subjects, metrics = Subjects(address.prefix), None
    store = Connection(address.for_store(), on_trouble=log.warning)
    try:
        if metrics_at:
            from bidwire_requester.server.metrics import Metrics

            metrics = Metrics(*metrics_at)
        await store.open()
        if address.credentials.store:
            # A standby would otherwise learn of a wrong password only when it is needed.
            await try_entering(address)
        version = parse_version(str(store.client.connected_server_version))
        if lasting and (reason := why_unfit(version, on_network=not address.is_loopback)):
            raise ClusterError(
                f"the server at {address} is {reason}. Upgrade it to 2.12.6 or newer, with"
                " `sync_interval: always` in its `jetstream` settings. Its streams stay as they are",
                "unfit_nats_server",
            )
        while True:
            state = State()
            on_standby = partial(log.info, "standing by, since another requester leads")
            term = await take_lead(store, subjects, config, state, on_standby)
            log.info("leading", epoch=term.leader.epoch, jobs=len(state.jobs), nodes=len(state.nodes))
            try:
                await Leadership(address, subjects, config, state, term, issuer, metrics, own_node).run(ready)
            except* Deposed:
                log.warning("another requester has taken the lead")
            ready = lambda: None  # noqa: E731
            del state, term
            gc.collect()
    finally:
        if metrics:
            metrics.close()
        with anyio.CancelScope(shield=True):
            await store.close()
