"""A standby takes over from a leader that hangs, which can do no harm when it wakes."""

import nats
import pytest

from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogBatch, LogChunk
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.wire import encode
from tests.cluster import until
from tests.e2e.scene import Held, finish, is_gone, paused, start

SUBJECTS = Subjects()


@pytest.mark.anyio
async def test_a_deposed_leader_neither_writes_nor_commands_nor_answers_and_can_lead_again(cluster):
    first = start(cluster, a="--cpu 4").requester
    second = cluster.start_requester(wait=False)
    until(lambda: "standing by" in second.log, "the standby")
    lasting = Held(cluster).started()
    async with await nats.connect(cluster.requester_url) as client:
        told = await client.subscribe(f"{SUBJECTS.client_inbox('late')}.1")
        stored = await client.subscribe(f"{SUBJECTS.node_inbox('a')}.late")
        with paused(first):
            # Only the hung leader gets these. For all it knows, its successor has taken the job "new".
            output = LogBatch([LogChunk("new", 0, 1, "stdout", 0, b"precious")])
            await client.publish(SUBJECTS.up_logs("a"), encode(output), stored.subject)
            for request in api.GetStatus("new"), api.Cancel(lasting.id):
                await client.publish(SUBJECTS.api("late"), encode(request), told.subject)
            await client.flush()
            second.wait_ready()
            later = cluster.submit("--", "sh", "-c", "echo once >> later")
            assert finish(cluster, later) == [("a", "succeeded")]
        until(lambda: "standing by" in first.log, "the old leader to step down")
        for inbox in told, stored:
            await client.publish(inbox.subject, b"nothing came before this")
            assert (await inbox.next_msg(30)).data == b"nothing came before this"
    assert second.stop() == 0
    until(lambda: cluster.cli("nodes", code=None).returncode == 0, "the old leader to lead again")
    assert not is_gone(lasting.pids[0])
    lasting.release()
    assert finish(cluster, lasting.id) == [("a", "succeeded")]
    assert (cluster.work / "later").read_text() == "once\n"
