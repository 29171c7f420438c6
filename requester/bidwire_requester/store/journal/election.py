"""How a requester comes to lead: it replays the journal, follows it as a standby, and claims it."""

import time
from collections.abc import Callable

import anyio
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from bidwire_requester.config.settings import Config
from bidwire_requester.store.jetstream import JetStreamError, Stream
from bidwire_requester.store.journal.replay import Gap, Replay, Replica
from bidwire_requester.store.journal.snapshots import Snapshots
from bidwire_requester.store.journal.term import Deposed, Term, Tuning
from bidwire_requester.store.provision import check_server, patiently, provide
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.transport.connection import Connection

_PING_S = 0.5


async def take_lead(
    connection: Connection,
    subjects: Subjects,
    config: Config,
    replica: Replica,
    on_standby: Callable[[], None],
    tuning: Tuning = Tuning(),  # noqa: B008 (it is frozen)
) -> Term:
    """Fill the empty `replica` from the store, and return once this requester leads.

    `on_standby` is called once if another leads first. A store that is damaged or of a newer format
    raises `ClusterError` before anything is written.
    """
    await check_server(connection)
    journal = Stream(connection, subjects.stream("journal"), subjects.store("journal"))
    snapshots = Snapshots(connection, subjects)
    replay = Replay(journal, snapshots, replica)
    # Only in a cluster can a server give old answers, until it finds out that it has been cut off.
    doubt_s = tuning.takeover_s if config.replicas > 1 else tuning.poll_s

    async def claim() -> Term | None:
        await patiently(lambda: provide(snapshots.stream, config.replicas))
        await patiently(lambda: provide(journal, config.replicas))
        term = Term(journal, snapshots, subjects.leader_ping, replay, tuning)
        try:
            await term.claim()
        except Deposed:
            return None
        return term

    await _catch_up(replay, tuning, doubt_s)
    unused = replay.sequence == 0
    if (unused or await _nobody_listens(connection, subjects)) and (term := await claim()):
        return term
    on_standby()
    while True:
        await _follow_until_vacant(connection, subjects, replay, tuning, doubt_s)
        if term := await claim():
            return term


async def _follow_until_vacant(
    connection: Connection, subjects: Subjects, replay: Replay, tuning: Tuning, doubt_s: float
) -> None:
    silent_s = 0.0
    vacant_since = None
    looked_at = time.monotonic()
    while True:
        await anyio.sleep(tuning.poll_s)
        sequence, client = replay.sequence, connection.client
        unbroken = await _catch_up(replay, tuning, doubt_s) and client is connection.client
        now = time.monotonic()
        if replay.sequence != sequence:
            silent_s, vacant_since = 0.0, None
        elif unbroken:
            # A long turn means that this process or the server was paused, which is not silence.
            silent_s += min(now - looked_at, 2 * tuning.poll_s + _PING_S)
        else:
            vacant_since = None
        looked_at = now
        if silent_s >= tuning.takeover_s:
            return
        # One unheard ping is not enough: after an outage the leader may be a moment slower to return.
        if not await _nobody_listens(connection, subjects):
            vacant_since = None
        elif vacant_since is None:
            vacant_since = now
        elif now - vacant_since >= tuning.vacant_s:
            return


async def _catch_up(replay: Replay, tuning: Tuning, doubt_s: float) -> bool:
    """Reach the journal's end, through any outage. Returns whether it went without a hitch."""
    trouble, since = None, 0.0
    while True:
        try:
            await replay.catch_up()
            return trouble is None
        except Gap as gap:
            if gap.message != trouble:
                trouble, since = gap.message, time.monotonic()
            elif time.monotonic() - since >= doubt_s:
                raise
        except JetStreamError as error:
            if trouble is None:
                log.warning("cannot read the journal, still trying", cause=error.cause)
            trouble = error.message
        await anyio.sleep(tuning.poll_s)


async def _nobody_listens(connection: Connection, subjects: Subjects) -> bool:
    """True only on the server's word. A leader that is slow to answer is still there."""
    try:
        await connection.client.ask(subjects.leader_ping, b"", _PING_S)
    except (NatsError, OSError) as error:
        return isinstance(error, NoRespondersError)
    return False
