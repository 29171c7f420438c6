"""Bytes and values that make no sense, on each subject, stop nothing and poison nothing."""

import copy
import random

import anyio
import msgspec
import nats

from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import Features, JobLimits, NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources, Room
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.protocol import api, messages
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.wire import MAX_AMOUNT, encode
from tests.e2e.scene import Held, finish, node, start

ROUNDS = 40
ODD = [
    *(None, True, -1, 0, 1, 255, 999_999, 10**10, MAX_AMOUNT, 2**64 - 1, 1e-320, float("inf"), float("nan")),
    *("", " ", "a.b", "*", ">", "\0", "\x1b[2J", "é" * 253, "x" * 5000, b"\xff", [], [[]], [[5, 2]], {}),
]
SUBJECTS = Subjects()
NEED = Resources(500, 1024, 1024, 500, 1024, ("T4",))
SPEC = JobSpec(("true",), name="odd", count=2, resources=NEED, select="name=odd", env={"A": "b"}, timeout_s=5)


def requests(number):
    job, tasks = f"{number:016x}", ((0, 1),)
    return [
        api.Submit([api.NewJob(job, SPEC)]),
        api.ListJobs(5, 5, ("queued",), "o*", "odd", 1),
        api.Share(job, False),
        api.SetSecret("ODD", "value"),
        api.EncryptSecret("ODD", "value"),
        api.ListSecrets(),
        api.RemoveSecret("ODD"),
        api.CancelMany([job], ((1, 2),), True),
        api.CancelAll("odd", True),
        api.GetAudit(5, 1, "odd"),
        api.GetHealth(),
        api.GetStatus(job, tasks, 5),
        api.Wait([job], 0.01, tasks, 1),
        api.Why(job, "odd"),
        api.Cancel(job, tasks),
        api.Retry(job, f"token{number}", tasks),
        api.Drain("odd", True),
        api.Resume("odd"),
        api.ReadLogs(job, 1, 1, 0.01),
        api.ReadBids(job, "odd", 1, 5, 0.01),
    ]


def admin_requests(number):
    return [
        api.Label("odd", {"zone": "eu", "rack": None}),
        api.Forget("odd"),
        api.AccessChanged("odd", number, 1, "odd", "revoke", "client", "odd"),
    ]


def reports(number):
    """From a node that does not exist."""
    hardware = Hardware(8000, 2**30, 2**30, (Device("T4", 2**30),) * 2)
    limits, features = JobLimits(8000, 2**30, 2**30, 2000), Features(("process",))
    info = NodeInfo("odd", hardware, ("g0", "g1"), {}, "0.1.0", "p", {"name": "odd"}, limits, features)
    items = [
        messages.Heartbeat(0, [1], "boot", info),
        messages.Bid(number, [messages.Offer(1.0, ((0, 500),), messages.Fragmentation(1, 2))], 1, 1),
        messages.Decline(number, "no", True),
        messages.Started(number, 1.0),
        messages.Ended(number, 2.0, "stopped", 1, "error", 1.0),
        messages.Returned(number, "no"),
        messages.Goodbye(),
    ]
    return [messages.Up("odd", number + 1, 0, [item]) for item in items]


def orders(node_id):
    """For the real node, in the name of another cluster's leader. None of them starts or stops a task."""
    items = [
        messages.Ask(1, "odd", SPEC, Room(4000, 2**30, 2**30, (1000,)), 2, 2, 1),
        messages.NewMix(Mix()),
        messages.Introduce(),
        messages.Ack([99], [99]),
    ]
    return [messages.Down(messages.Leader("odd", 1), node_id, 1, 0, [item]) for item in items]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def spoiled(rng, message):
    """With an odd value in one place, three times over; cut short; and replaced by noise."""
    data = encode(message)
    for _ in range(3):
        value = msgspec.msgpack.decode(data)
        holder, key = rng.choice(list(places(value)))
        alike = [odd for odd in ODD if type(odd) is type(holder[key])]
        holder[key] = copy.deepcopy(rng.choice(rng.choice([ODD, alike or ODD])))
        yield encode(value)
    yield data[: rng.randrange(len(data))]
    yield rng.choice([rng.randbytes(rng.randrange(64)), b"\x91" * 5000, b"\xdd\xff\xff\xff\xff"])


async def send_nonsense(url, node_id, rng):
    client_inbox, node_inbox = SUBJECTS.client_inbox("odd"), SUBJECTS.node_inbox("odd")
    leader = messages.Leader("odd", 1)
    async with await nats.connect(url, allow_reconnect=False) as client:
        answers = await client.subscribe(f"{client_inbox}.done")
        for number in range(ROUNDS):
            logs = messages.LogBatch([messages.LogChunk(f"{number:016x}", 0, 1, "stdout", 0, b"data")])
            for subject, inbox, examples in [
                (SUBJECTS.up("odd"), node_inbox, reports(number)),
                (SUBJECTS.api("odd"), client_inbox, requests(number)),
                (SUBJECTS.admin("odd"), client_inbox, admin_requests(number)),
                (SUBJECTS.up_logs("odd"), node_inbox, [logs]),
                (SUBJECTS.down("a"), node_inbox, orders(node_id)),
                (f"{SUBJECTS.node_inbox('a')}.1", node_inbox, [logs]),
                (SUBJECTS.leader_announcement, node_inbox, [leader]),
                (SUBJECTS.leader_ping, node_inbox, [leader]),
                (SUBJECTS.store("echo-1"), node_inbox, [leader]),
            ]:
                for example in examples:
                    for data in *spoiled(rng, example), encode(example):
                        await client.publish(subject, data, rng.choice([f"{inbox}.1"] * 9 + [""]))
            await client.publish(SUBJECTS.api("odd"), encode(api.ListNodes()), answers.subject)
            await answers.next_msg(timeout=30)


def test_a_job_runs_and_the_journal_replays_after_nonsense_on_every_subject(cluster):
    start(cluster, a="--cpu 4 --gpus 1xT4:16GiB")
    lasting = Held(cluster).started()
    anyio.run(send_nonsense, cluster.requester_url, node(cluster, "a")["id"], random.Random(1))
    hello = ["run", "--select", "name=a", "--", "echo", "hello"]
    assert cluster.cli(*hello).stdout == "hello\n"
    jobs = [job["id"] for job in cluster.json("jobs", "--all")]
    assert len(jobs) > ROUNDS // 2  # A request with no reply subject is dropped.
    for daemon in cluster.daemons:
        assert daemon.process.poll() is None
        assert "dropped a malformed message" in daemon.log and "Traceback" not in daemon.log
    cluster.requester.restart()
    assert [job["id"] for job in cluster.json("jobs", "--all")] == jobs
    assert cluster.cli(*hello).stdout == "hello\n"
    lasting.release()
    assert finish(cluster, lasting.id) == [("a", "succeeded")]
