"""The simulated cluster with a cloud behind it, and what must hold whenever that is called."""

from dataclasses import dataclass

from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_node.events import Checked, Shipped
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.provider_calls import Launch, ListInstances, ProviderEvent, Sighting
from bidwire_shared.protocol import api
from tests.faults.machines import Machine
from tests.faults.scenario import node
from tests.faults.world import CONFIG, World

TIMEOUT_S = 4.0


def pool(name="auto", cpus=2, gpus=0, labels=None, **fields):
    """A pool's name and its settings, with times as short as the simulation's."""
    shape = node("new", cpus, gpus, pool=name, labels={"pool": name} | (labels or {}))
    times = {"max_idle_s": 4, "max_starting_s": 10, "max_disconnected_s": 10, "list_every_s": 2}
    defaults = {"provider": "cloud", "max": 4, "listing_lag_s": 3, "call_timeout_s": TIMEOUT_S} | times
    return {name: Autoscale(node=shape, **defaults | fields)}


@dataclass
class Box:
    """An instance as it really is."""

    id: str
    pool: str
    node: str
    asked_at: float
    started_at: float | None = None
    ended_at: float | None = None
    machine: Machine | None = None


class CloudWorld(World):
    """The cloud is sound until a scenario sets the chance of `failures`, `lies` or `duds`, or `broken`."""

    def __init__(self, pools, seed=0):
        super().__init__(seed, replace(CONFIG, pools=pools))
        self.boxes = []
        self.calls = []
        self.admitted = set()
        self.failures = self.lies = self.duds = 0.0
        self.broken = lambda call: False
        self.lag_s = self.fill_s = self.upload_s = self.bid_s = 0.0
        self.call_s, self.boot_s = 0.05, 1.0
        self.idempotent = True
        self.on_call = lambda call: None
        self.really = lambda info: info
        self.check_job = lambda job, spec: CheckResult()

    def after(self, seconds, action, *args):
        slow_s = {Shipped: self.upload_s, Checked: self.bid_s}.get(type(args[0]), 0) if args else 0
        super().after(seconds + slow_s, action, *args)

    def heal(self):
        super().heal()
        self.failures = self.lies = self.duds = 0.0
        self.broken = lambda call: False

    def live(self, pool=None):
        return [box for box in self.boxes if box.ended_at is None and pool in (None, box.pool)]

    def submit(self, job_id, spec):
        self.call(api.Submit([api.NewJob(job_id, spec)]))

    def view(self, pool="auto"):
        return self.leader.machine.autoscaler.view(pool)

    def provider_call(self, process, call):
        """A call that has begun takes effect even if its requester crashes, or gives up on it."""
        self.calls.append((self.time, call))
        self._check_journalled(call)
        fate = self.rng.choice(["refused", "unanswered", "late"]) if self.rng.random() < self.failures else ""
        if fate == "refused" or self.broken(call):
            self.after(self.call_s, process.put, ProviderEvent(call, error="out of order"))
        elif fate:
            self.after(self.rng.uniform(0, TIMEOUT_S * (3 if fate == "late" else 1)), self._carry_out, call)
            self.after(TIMEOUT_S, process.put, ProviderEvent(call, error="no answer"))
        else:
            self.after(self.rng.uniform(0, self.call_s), self._answer, process, call)
        self.on_call(call)

    def _answer(self, process, call):
        event = ProviderEvent(call, tuple(self._carry_out(call)))
        self.after(self.rng.uniform(0, self.call_s), process.put, event)

    def _check_journalled(self, call):
        if not isinstance(call, ListInstances):
            instance = self.journal.committed.fleet.instances.get(call.node)
            assert instance, f"{call} is not in the journal"
            assert isinstance(call, Launch) or instance.doom, f"{call} has no reason in the journal"

    def _carry_out(self, call):
        if isinstance(call, ListInstances):
            return self._listing(call.pool)
        if isinstance(call, Launch):
            return [self._sighting(self._launch(call), self.time)]
        self.admitted.discard(call.node)
        for box in self.live():
            if box.id in call.ids:
                self._check_empty(box)
                self.end(box)
        return []

    def _listing(self, pool):
        if self.rng.random() < self.lies:
            return self.rng.choice(
                [[], [Sighting("fixed", "i-other"), Sighting(f"{pool}-cluste-999", "i-9")]]
            )
        as_of = self.time - self.rng.uniform(0, self.lag_s)
        return [
            self._sighting(box, as_of) for box in self.boxes if box.pool == pool and box.asked_at <= as_of
        ]

    def _sighting(self, box, as_of):
        started, ended = (
            at + self.wall_offset if at is not None and at <= as_of else None
            for at in (box.started_at, box.ended_at)
        )
        phase = "terminated" if ended else "running" if started else "pending"
        return Sighting(box.node, box.id, phase, started, ended)

    def _launch(self, call):
        if earlier := self.idempotent and next((box for box in self.boxes if box.node == call.node), None):
            return earlier
        self.admitted.add(call.node)
        self.boxes.append(box := Box(f"i-{len(self.boxes)}", call.pool, call.node, self.time))
        if self.fill_s:
            self.after(self.fill_s, self._start, box)
        else:
            self._start(box)
        return box

    def _start(self, box):
        if box.ended_at is None:
            box.started_at = self.time
            if self.rng.random() >= self.duds:
                self.after(self.boot_s * self.rng.uniform(0.5, 1), self._boot, box)

    def _boot(self, box):
        if box.ended_at is None and box.pool in self.config.pools:
            shape = self.config.pools[box.pool].node
            info = replace(shape, name=box.node, labels=shape.labels | {"name": box.node})
            ids = tuple(f"{box.node}-{index}" for index, _ in enumerate(shape.gpu_ids))
            box.machine = Machine(self, self.really(replace(info, gpu_ids=ids)))
            box.machine.check_job = self.check_job
            self.machines.append(box.machine)
            box.machine.start_agent()

    def end(self, box):
        box.ended_at = self.time
        if box.machine:
            box.machine.switch_off()

    def _check_empty(self, box):
        instance = self.journal.committed.fleet.instances.get(box.node)
        if box.machine and instance and instance.doom.startswith("idle"):
            held = box.machine.agent.machine.table.attempts.values()
            assert not box.machine.running, f"{box.node} was terminated as idle with a task on it"
            uploads = [each for each in held if each.phase == "shipping"]
            assert not uploads, f"{box.node} was terminated as idle with an upload on it"
