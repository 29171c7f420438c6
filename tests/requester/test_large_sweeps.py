"""A sweep may be far larger than a message: on its way in, in the journal, and on its way to the nodes."""

import pytest

from bidwire_requester.server.pieces import Pieces
from bidwire_requester.state import records
from bidwire_requester.state.durable import State
from bidwire_requester.state.outbox import Outbox
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import MAX_TASK_VALUES_BYTES
from bidwire_shared.protocol.api import MAX_PIECES, Piece
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode
from tests.faults.driving import cluster, finish, restart_requester, status, submit
from tests.faults.scenario import job, node

PADDING = "x" * (MAX_TASK_VALUES_BYTES - 100)
SWEEP = job("{{s}}", count=200, matrix={"s": ("0.5",), "pad": tuple(f"{n}{PADDING}" for n in range(200))})


def batches(*written):
    outbox = Outbox()
    outbox.add(list(written), None)
    return list(iter(lambda: outbox.backlog and outbox.next_batch(), 0))


def test_every_message_stays_within_the_limit_and_each_task_gets_its_values(monkeypatch):
    monkeypatch.setattr("tests.faults.promises.check_spawn", lambda *_: None)
    monkeypatch.setattr("tests.faults.promises.check_journal", lambda *_: None)
    world, sent = cluster(node("a", 150)), []
    world.drops = sent.append
    sweep = submit(world, SWEEP)
    restart_requester(world)
    finish(world, sweep)
    assert max(len(data) for data in [*world.journal.payloads, *map(encode, sent)]) <= MAX_MESSAGE_BYTES
    given = {grant.index: grant.values for item in sent for grant in getattr(item, "grants", ())}
    assert given == {index: SWEEP.values_of(index) for index in range(200)}
    assert status(world, sweep).tasks[7].parameters == {"s": "0.5", "pad": f"7{PADDING}"}


def test_a_record_that_a_crash_cut_short_never_happened():
    cut, whole = (batches(records.Submitted(name, "me", SWEEP, 1.0)) for name in ("cut", "whole"))
    state = State()
    for payload in cut[:-1] + whole:
        state.apply(payload)
    assert [(name, job.spec) for name, job in state.jobs.items()] == [("whole", SWEEP)]
    with pytest.raises(ClusterError, match="damaged"):
        State().apply(whole[1])


def test_pieces_are_joined_and_a_request_with_a_gap_starts_again():
    pieces = Pieces()
    sent = [(0, b"a"), (2, b"c"), (1, b"b"), (0, b"a"), (1, b"b"), (2, b"c")]
    assert [pieces.add("inbox", Piece(n, 3, data)) for n, data in sent] == [None] * 5 + [b"abc"]


def test_unfinished_requests_are_bounded():
    pieces, data = Pieces(), bytes(MAX_MESSAGE_BYTES)
    with pytest.raises(ClusterError, match="try again"):
        for client in range(5):
            for index in range(MAX_PIECES - 1):
                pieces.add(f"inbox{client}", Piece(index, MAX_PIECES, data))
