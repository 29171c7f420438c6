"""A whole cluster in memory: the real state machines under a seeded clock, network, journal and keeper."""

import heapq
import itertools
import random

import msgspec

from bidwire_requester.clock import Now
from bidwire_requester.config.settings import Config
from bidwire_requester.state.durable import State
from bidwire_requester.state_machine import Call
from bidwire_shared.protocol.messages import Down, Up
from bidwire_shared.protocol.views import Receipt
from bidwire_shared.wire import encode
from tests.faults import checkpoints, promises
from tests.faults.machines import Machine, RequesterProcess
from tests.faults.store import Store

CONFIG = Config(lost_after_s=6.0, restart_grace_s=12.0)
_DECODE = {kind: msgspec.msgpack.Decoder(kind).decode for kind in (Up, Down)}


class WatchedState(State):
    """Shows each record to the `watchers` before it is applied."""

    watchers = ()

    def record(self, record):
        for watcher in self.watchers:
            watcher.see(record)
        return super().record(record)


class Journal:
    """JetStream's part: an append is stored only at the sequence that its writer expects."""

    def __init__(self):
        self.payloads = []
        self.snapshot = (0, State().snapshot())
        self.committed = WatchedState()

    def is_fenced(self, expected):
        return expected != len(self.payloads)

    def append(self, expected, payload):
        if self.is_fenced(expected):
            return False
        self.payloads.append(payload)
        self.committed.apply(payload)
        return True

    def replay(self):
        state = State()
        state.load(self.snapshot[1])
        for payload in self.payloads[self.snapshot[0] :]:
            state.apply(payload)
        return state


class World:
    """Nothing goes wrong until a scenario sets `loss`, `cut_off` or `nats_down`, or crashes something."""

    def __init__(self, seed=0, config=CONFIG):
        self.rng = random.Random(seed)
        self.config = config
        self.time = 0.0
        self.wall_offset = 1.8e9
        self.journal = Journal()
        self.store = Store(self)
        self.checkpoints = checkpoints.Promises(self)
        self.journal.committed.watchers = [self.checkpoints]
        self.requesters = []
        self.machines = []
        self.token_nodes, self.own_node = frozenset(), None
        self.loss = self.repeats = self.delays = 0.0
        self.cut_off = set()
        self.nats_down = False
        self.drops = lambda item: False
        # For a scenario: it hears of each record as a requester decides it, and of each answer.
        self.on_record = lambda record: None
        self.on_answer = lambda state, call, answer, written: None
        self.acknowledged = set()
        self.answers = {}
        self.bids = []
        self.runs = {}
        self.checked = {}
        self.most_retries = {}
        self.adopted = False
        self._agenda = []
        self._order = itertools.count()
        self.epochs = itertools.count(1)

    @property
    def now(self):
        return Now(self.time, self.time + self.wall_offset)

    @property
    def leader(self):
        return next((process for process in reversed(self.requesters) if process.alive), None)

    def after(self, seconds, action, *args):
        heapq.heappush(self._agenda, (self.time + seconds, next(self._order), action, args))

    def run(self, seconds, until=lambda: False):
        """Go on for so long, or until the condition holds. Returns whether it does."""
        end = self.time + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self.time, _, action, args = heapq.heappop(self._agenda)
            action(*args)
            if until():
                return True
        self.time = end
        return until()

    def latency(self):
        if self.rng.random() < self.delays:
            return self.rng.uniform(0, 3) ** 2
        return self.rng.uniform(0.0001, 0.002) if self.delays else 0.0003

    def transmit(self, sender, receiver, message, deliver):
        """Through the real encoding, and perhaps late, twice or never."""
        if self.nats_down or sender in self.cut_off or receiver in self.cut_off:
            return
        if type(message) in _DECODE:
            if any(map(self.drops, message.items)):
                return
            message = _DECODE[type(message)](encode(message))
        for _ in range(1 + (self.rng.random() < self.repeats)):
            if self.rng.random() >= self.loss:
                self.after(self.latency(), deliver, message)

    def start_requester(self):
        self.requesters = [*(process for process in self.requesters if process.alive), RequesterProcess(self)]
        return self.requesters[-1]

    def add_machine(self, info):
        self.machines.append(Machine(self, info))
        self.machines[-1].start_agent()
        return self.machines[-1]

    def call(self, command, token=None, client="someone"):
        """As a client does: again and again until it is answered. The answer goes into `answers`."""
        token = next(self._order) if token is None else token
        if token not in self.answers:
            for process in self.requesters:
                self.transmit(None, process, Call(token, client, command, admin=True), process.put)
            self.after(1.0, self.call, command, token, client)
        return token

    def answered(self, token, answer):
        self.answers.setdefault(token, answer)
        if isinstance(answer, list):
            self.acknowledged.update(receipt.id for receipt in answer if isinstance(receipt, Receipt))
            promises.check_acknowledged(self)

    def provider_call(self, process, call):
        raise AssertionError(f"{call} in a cluster with no provider")

    def heal(self):
        self.loss = self.repeats = self.delays = 0.0
        self.cut_off.clear()
        self.nats_down = False
