"""Whatever decodes as a message neither stops a state machine nor poisons the journal."""

import itertools
import random

import msgspec
import pytest
from msgspec.structs import asdict, replace

from bidwire_node.agent.state_machine import ComputeNode
from bidwire_node.check_result import CheckResult
from bidwire_node.keeper.protocol import Inventory
from bidwire_requester.api import views
from bidwire_requester.api.pools import pool_views
from bidwire_requester.clock import Now
from bidwire_requester.output import Output
from bidwire_requester.provider_calls import ListInstances, ProviderEvent, Sighting
from bidwire_requester.state.durable import State
from bidwire_requester.state.outbox import Outbox
from bidwire_requester.state_machine import Call, Echo, FromNode, Requester
from bidwire_shared.model.job import PoolShare, Verify
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import (
    Ask,
    Bid,
    Decline,
    Down,
    Ended,
    Goodbye,
    Heartbeat,
    Leader,
    Offer,
    Returned,
    Started,
    Up,
)
from bidwire_shared.wire import MALFORMED, MAX_AMOUNT, encode
from tests.faults import promises
from tests.faults.autoscale_world import pool
from tests.faults.scenario import job, node
from tests.faults.world import CONFIG


def _id(number):
    """A submission with an id of another form does not decode, and would test nothing."""
    return f"{number:016x}"


POOLS = ["eu", "eu", "us", "default"]
EACH_MINUTE = "CRON_TZ=UTC * * * * *"
ODD = [0, 1, 2, 3, -1, 255, 999, 1000, 10**6, MAX_AMOUNT, 2**63, 0.5, 1e10, 1e15, float("inf"), float("nan")]
ODD += [None, True, "", "a", _id(0), "\0", "é" * 253, "name=a", [], {}, [[0, 1000]], [[7, 5]], {0: "x"}]


def _full(value):
    """As builtins, with the fields that have their default too."""
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        fields = {name: _full(field) for name, field in asdict(value).items() if field is not msgspec.UNSET}
        if config.array_like:
            return list(fields.values())
        return fields | ({"type": config.tag} if config.tag else {})
    return [_full(item) for item in value] if isinstance(value, list | tuple) else value


def _mutated(rng, value):
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice([*value, *(key for key in value if isinstance(value[key], dict | list))])
        return value | {key: _mutated(rng, value[key])}
    if isinstance(value, list) and value and rng.random() < 0.9:
        at = rng.randrange(len(value))
        return [*value[:at], *[_mutated(rng, value[at])] * rng.choice([1, 1, 2]), *value[at + 1 :]]
    return rng.choice(ODD)


def _garbled(rng, message, kind):
    """The message, and often a variation of it that still decodes."""
    try:
        intact = [msgspec.msgpack.decode(encode(message), type=kind)]
    except MALFORMED:
        return []
    for _ in range(3):
        try:
            varied = msgspec.msgpack.decode(encode(_mutated(rng, _full(message))), type=kind)
        except MALFORMED:
            continue
        return rng.choice([[varied, *intact], [*intact, varied], intact])
    return intact


@pytest.mark.parametrize("seed", range(60))
def test_odd_values_stop_nothing_and_the_journal_replays(seed):
    rng, replica, outbox = random.Random(seed), State(), Outbox()
    requester = Requester(State(), CONFIG, Leader("c", 1), rng, Now(0, 1e9))
    agent = ComputeNode("id", 1, "", 0, node("a", 64, gpus=4), lambda job, spec: CheckResult())
    to_agent = [Inventory([])]
    for step in range(60):
        now = Now(step * 0.3, 1e9 + step)
        output = agent.step(to_agent, now.mono)
        events = [Echo(), *(FromNode("a", up) for up in (_garbled(rng, output.up, Up) if output.up else ()))]
        need = Resources(gpu_milli=rng.choice([0, 300, 1000]))
        command = rng.choice(
            [
                api.Submit([api.NewJob(_id(step), job(1, count=2, resources=need))]),
                api.Cancel(_id(rng.randrange(step + 1)), ((0, 1),)),
                api.Retry(_id(rng.randrange(step + 1)), f"t{step}", ((0, 2),)),
            ]
        )
        events += [Call(0, "me", garbled) for garbled in _garbled(rng, command, type(command))]
        result = requester.step(events, now)
        to_agent = [garbled for _, down in result.downs for garbled in _garbled(rng, down, Down)]
        for _, down in result.downs:
            assert msgspec.msgpack.decode(encode(down), type=Down) == down
        outbox.add(result.records, None)
        while outbox.backlog:
            replica.apply(outbox.next_batch())
    view = requester.cluster
    assert view.state.jobs
    assert replica.snapshot() == view.state.snapshot()
    State().load(replica.snapshot())
    for known in view.state.jobs.values():
        encode(
            [
                requester.explainer.explanation(known, None, []),
                views.job_status(requester.cluster, known, "", None, [(0, 1)], 1),
            ]
        )
    encode([views.node_view(view, node_state) for node_state in view.nodes.values()])


class Disorder:
    """Nodes, clients and a provider that say anything well-formed, in any order, to one requester."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        pools = pool("eu", gpus=2, max=2, max_idle_s=2, max_disconnected_s=2) if seed % 2 else {}
        self.config = replace(CONFIG, reserve_after_s=0.5, keep_jobs_s=20.0, pools=pools)
        self.now, self.replica, self.outbox = Now(0, 1e9), State(), Outbox()
        self.numbers, self.silent = itertools.count(1), set()
        self.take_over()

    def take_over(self):
        state = State()
        state.load(self.replica.snapshot())
        self.requester = Requester(state, self.config, Leader("c", next(self.numbers)), self.rng, self.now)
        self.state, self.output = state, Output()

    def spec(self):
        choice = self.rng.choice
        fields = {
            "resources": Resources(choice([0, 500, 2000]), gpu_milli=choice([0, 0, 300, 2000])),
            "timeout_s": choice([None, 5.0]),
            "queue_timeout_s": choice([None, None, 2.0, 20.0]),
            "retries": choice([0, 2]),
            "priority": choice([0, 0, 1]),
            "on_lost": choice(["retry", "retry", "fail"]),
            "select": choice(["", "", "name!=a", "zone=x"]),
            "after": choice([(), (), (), (self.job(),)]),
            "after_any": choice([()] * 7 + [(self.job(),)]),
            "start_at": choice([None] * 7 + [self.now.wall + 3]),
            "secrets": choice([()] * 15 + [("TOKEN",)]),
        }
        pools = choice(
            [None, {}, {"eu": PoolShare(2, 1, choice([1, None])), "us": PoolShare(choice([0, 1]))}]
        )
        kinds = [
            {"count": 5, "pools": pools, "max_running": choice([None, 2])},
            {"count": 2, "pools": pools, "verify": Verify(choice([2, 3]), 2)},
            {"count": 2, "pools": pools, "type": "service"},
            {"count": 2, "matrix": {"s": ("1", "2")}},
            {"count": 2, "checkpoint": "ckpt"},
            {"cron": EACH_MINUTE},
            {"type": "ops"},
            {"type": "daemon"},
        ]
        return job(1, **fields, **choice(kinds))

    def job(self):
        return self.rng.choice(list(self.state.jobs)[-6:] or ["none"])

    def name(self):
        return self.rng.choice([*"abc", *self.state.fleet.instances])

    def update(self):
        choice = self.rng.choice
        fields = {
            "timeout_s": choice([None, 1.0, 50.0]),
            "queue_timeout_s": choice([None, 2.0]),
            "priority": choice([-1, 2]),
            "resources": Resources(choice([500, 2000]), gpu_milli=choice([0, 300, 2000])),
            "select": choice(["", "zone=y"]),
            "retries": choice([0, 3]),
            "max_running": choice([None, 1]),
            "start_at": choice([None, self.now.wall + 3]),
            "cron": choice(["", EACH_MINUTE]),
        }
        return JobUpdate(**dict(self.rng.sample(list(fields.items()), choice([1, 1, 2]))))

    def rare_command(self):
        choice, number = self.rng.choice, next(self.numbers)
        action, role = choice(["invite", "renew", "revoke", "expire"]), choice(["node", "client"])
        name, change = choice(["me", self.name()]), self.state.audit.access_seen.get("l", 0) + 1
        return choice(
            [
                api.CancelMany([self.job(), self.job()], None, choice([False, True])),
                api.CancelAll(choice([None, "other"]), choice([False, True])),
                api.Share(self.job(), choice([False, True])),
                api.Remove([self.job()]),
                api.MarkFetched(self.job(), [(0, 1)], [(0, 1)]),
                api.SetSecret("TOKEN", f"value {number}"),
                api.RemoveSecret("TOKEN"),
                api.Label(self.name(), {"zone": choice(["x", None])}),
                api.Forget(self.name()),
                api.AccessChanged("l", change, self.now.wall, "me", action, role, name),
            ]
        )

    def command(self):
        rng, tasks = self.rng, self.rng.choice([None, None, ((0, 1),), ((1, 2),)])
        command = rng.choice(
            [
                *[api.Submit([api.NewJob(_id(next(self.numbers)), self.spec())])] * 5,
                api.Cancel(self.job(), tasks),
                api.Retry(self.job(), f"t{next(self.numbers)}", tasks),
                api.Retry(self.job(), f"t{next(self.numbers)}", tasks, self.update()),
                api.Update(self.job(), self.update()),
                api.Scale(self.job(), rng.randrange(5)),
                api.Drain(self.name(), rng.random() < 0.5, rng.choice([None, 1.0])),
                api.Resume(self.name()),
                self.rare_command(),
            ]
        )
        return [Call(0, "me", garbled, True) for garbled in _garbled(rng, command, type(command))]

    def report(self, name):
        rng, known = self.rng, self.state.nodes.get(name)
        live = list(self.state.live.get(name, ()))
        asks = [item for to, down in self.output.downs if to == name for item in down.items]
        items = [self.answer(ask) for ask in asks if isinstance(ask, Ask)]
        for seq in (seq for seq in live if rng.random() < 0.15):
            how = rng.choice(["exited", "exited", "exited", "stopped", "lost"])
            ended = Ended(seq, self.now.wall, how, rng.choice([0, 0, 1]), digest=rng.choice("xxxy"))
            items.append(rng.choice([ended, ended, Started(seq, self.now.wall), Returned(seq, "no")]))
        node_id, incarnation = (known.id, known.incarnation) if known else ("id", 1)
        if not known or known.lost_at is not None or rng.random() < 0.05:
            labels = {"zone": rng.choice("xy")}
            info = node(name, rng.choice([1, 4]), rng.choice([0, 2]), pool=rng.choice(POOLS), labels=labels)
            held = [seq for seq in (*live, *(known.missing if known else ())) if rng.random() < 0.8]
            items.insert(0, Heartbeat(next(self.numbers), held, rng.choice("000001"), info))
            node_id, incarnation = rng.choice([node_id] * 5 + ["other"]), incarnation + rng.randrange(2)
        elif rng.random() < 0.2:
            items.append(Goodbye() if rng.random() < 0.03 else Heartbeat(0, live))
        up = Up(node_id, min(incarnation, MAX_AMOUNT), known.last_seq if known else 0, items)
        return [
            FromNode(name, garbled) for garbled in (_garbled(rng, up, Up) if rng.random() < 0.2 else [up])
        ]

    def answer(self, ask):
        rng, milli = self.rng, ask.spec.resources.gpu_milli
        if rng.random() < 0.1:
            return Decline(ask.auction, "no", for_good=rng.random() < 0.2, busy=rng.random() < 0.5)
        shares = ((0, 1000), (1, 1000)) if milli > 1000 else ((rng.randrange(2), milli),) if milli else ()
        return Bid(ask.auction, [Offer(rng.choice([-1e9, 1e9]), shares)] * ask.tasks, ask.follow_on)

    def provided(self, call):
        rng = self.rng
        if rng.random() < 0.1:
            return ProviderEvent(call, error="no")
        listed = [name for name in self.state.fleet.instances if rng.random() < 0.9]
        names = listed if isinstance(call, ListInstances) else [call.node]
        phases = ["running"] * 6 + ["pending", "stopped", "terminated"]
        return ProviderEvent(call, tuple(Sighting(name, f"i-{name}", rng.choice(phases)) for name in names))

    def step(self):
        rng, passed_s = self.rng, self.rng.choice([0.001, 0.3, 1])
        self.now = Now(self.now.mono + passed_s, self.now.wall + rng.choice([passed_s] * 50 + [-100, 100]))
        if rng.random() < 0.1:
            self.silent = {self.name()}
        events = [Echo(), *map(self.provided, self.output.provider_calls)]
        events += self.command() if rng.random() < 0.4 else ()
        for name in (*"abc", *self.state.fleet.instances):
            events += () if name in self.silent else self.report(name)
        rng.shuffle(events)
        self.output = self.requester.step(events, self.now)
        for _, down in self.output.downs:
            assert msgspec.msgpack.decode(encode(down), type=Down) == down
        self.outbox.add(self.output.records, None)
        while self.outbox.backlog:
            self.replica.apply(self.outbox.next_batch())
        promises.check_books(self.requester, thoroughly=True)

    def read(self):
        view = self.requester.cluster
        for known in self.state.jobs.values():
            found = self.requester.explainer.explanation(known, None, [])
            encode([found, views.job_status(view, known, False, None, [(0, known.count)], 9)])
            views.has_ended(view, known, ((0, 1),))
        encode(
            [
                pool_views(view, self.requester.autoscaler),
                *(views.node_view(view, node_state) for node_state in view.nodes.values()),
            ]
        )


@pytest.mark.parametrize("seed", range(20))
def test_every_command_and_report_in_any_order_stops_nothing_and_replays(seed):
    world = Disorder(seed)
    for _ in range(120):
        world.step()
        if world.rng.random() < 0.2:
            world.read()
        if world.rng.random() < 0.02:
            world.take_over()
    assert world.state.jobs
    assert (world.replica.jobs, world.replica.nodes, world.replica.fleet) == (
        world.state.jobs,
        world.state.nodes,
        world.state.fleet,
    )


def test_info_too_large_for_a_journal_record_does_not_decode():
    info = _full(node("a", gpus=256)) | {"withheld_gpus": dict.fromkeys(range(256), "é" * 1000)}
    with pytest.raises(MALFORMED, match="over the limit"):
        msgspec.msgpack.decode(encode(info), type=NodeInfo)
