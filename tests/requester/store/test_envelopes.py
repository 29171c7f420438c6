"""`format_1.txt` is a small store, a subject and a message in hex on each line. It must never change."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_requester.config.settings import Config
from bidwire_requester.store.bids.bid_store import BidStream
from bidwire_requester.store.envelopes import Entry, SnapshotChunk, StoredBids, unpack
from bidwire_requester.store.logs.log_store import LogStore
from bidwire_requester.store.logs.remembering import StoredLogs
from bidwire_requester.store.provision import provide
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.messages import Fragmentation, Leader, LogChunk
from bidwire_shared.protocol.views import GpuShare
from tests.requester.store.rig import SUBJECTS, lead, stream

LINES = [line.split() for line in Path(__file__).with_name("format_1.txt").read_text().splitlines()]
STORE = [(subject, bytes.fromhex(data)) for subject, data in LINES]


@pytest.mark.anyio
async def test_a_store_of_format_1_is_read(connection):
    for subject, data in STORE:
        target = stream(connection, subject.partition(".")[0])
        await provide(target, 1)
        await target.publish(SUBJECTS.store(subject), data)
    leader = await lead(connection)
    assert (leader.term.leader, leader.records.items) == (Leader("c1", 2), [b"a", b"b"])
    assert leader.records.loads == 1
    logs, bids = LogStore(connection, SUBJECTS, Config()), BidStream(connection, SUBJECTS, Config())
    await logs.open()
    await bids.open()
    assert (await logs.read("job", 256, 0))[0] == [LogChunk("job", 256, 1, "stdout", 0, b"hello\n")]
    noon, shares = datetime(2026, 1, 1, 12, tzinfo=UTC), [GpuShare("0", 500)]
    bid = BidEvent(noon, "bid", "job", "node", 7, 0.5, Fragmentation(1, 2), shares, "why", 1, "name")
    assert (await bids.read(api.ReadBids("job", "node", last=10))).events == [bid]


@given(st.sampled_from([data for _, data in STORE]), st.integers(0, 200), st.binary(max_size=8))
def test_a_corrupted_message_is_read_or_refused_in_words(data, position, noise):
    data = data[:position] + noise + data[position + len(noise) :]
    for kind in (Entry, SnapshotChunk, StoredLogs, StoredBids):
        try:
            assert isinstance(unpack(kind, data, "the_stream", 1), kind)
        except ClusterError as error:
            assert "the_stream" in error.message and error.code in ("damaged_store", "newer_store")
