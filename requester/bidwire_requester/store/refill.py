"""Fills an empty store from a backup, and readies its journal for nodes that ran on past that backup."""

import secrets
import time
from collections.abc import Iterable
from itertools import groupby, islice

from bidwire_requester.state.durable import State
from bidwire_requester.state.records import Restored
from bidwire_requester.store.envelopes import FORMAT, Entry
from bidwire_requester.store.export import Message, stream_of
from bidwire_requester.store.jetstream import WINDOW, Stream, concurrently, request
from bidwire_requester.store.journal.replay import Replay
from bidwire_requester.store.journal.snapshots import Snapshots
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import encode

_WRITE_S = 60.0
_LEAST_SKIP = 100


async def refill_store(
    connection: Connection, subjects: Subjects, messages: Iterable[Message], taken_at: float
) -> State:
    """Gives the state that a requester will find. Only the journal's messages keep their sequences."""
    last_seqs: dict[str, int] = {}
    for name, run in groupby(messages, lambda message: message.stream):
        stream = stream_of(connection, subjects, name)
        while batch := list(islice(run, WINDOW)):
            if name not in last_seqs:
                last_seqs[name] = batch[0].seq - 1 if name == "journal" else 0
                config = {"name": stream.name, "subjects": [stream.subject], "storage": "file"}
                await stream.call("CREATE", config | {"first_seq": last_seqs[name] + 1}, _WRITE_S)
            await _store(stream, [(one.subject, one.data) for one in batch], last_seqs[name])
            last_seqs[name] += len(batch)
    state, journal = State(), stream_of(connection, subjects, "journal")
    replay = Replay(journal, Snapshots(connection, subjects), state)
    await replay.catch_up()
    if leader := replay.leader:
        now = time.time()
        # Nodes ignore a leader of an earlier epoch than they know. Only the clock says how far epochs and
        # attempts can have got, also in an earlier restore of this backup: by less than one a second.
        epoch = max(leader.epoch + _LEAST_SKIP, int(now))
        restored = Restored(now, _LEAST_SKIP + max(int(now - taken_at), 0))
        claim = Entry(FORMAT, epoch, secrets.token_bytes(8), cluster=leader.cluster)
        record = Entry(FORMAT, epoch, secrets.token_bytes(8), encode([restored]))
        await _store(journal, [(journal.subject, encode(one)) for one in (claim, record)], replay.sequence)
    return state


async def _store(stream: Stream, messages: list[tuple[str, bytes]], after: int) -> None:
    replies = await concurrently(lambda one: request(stream.connection, *one, timeout_s=_WRITE_S), messages)
    if [reply.seq for reply in replies] != list(range(after + 1, after + 1 + len(messages))):
        raise ClusterError(f"NATS stored the messages of {stream.name} out of order", "store_refused")
