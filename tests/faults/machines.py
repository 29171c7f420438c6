"""The simulated processes: a requester, and a machine with its agent, its keeper and its disk."""

import math
import random
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from bidwire_node.agent.state_machine import ComputeNode
from bidwire_node.check_result import CheckResult
from bidwire_node.events import (
    Checked,
    Cleared,
    Delivered,
    Leaving,
    Listening,
    Prepared,
    Reconnected,
    Shipped,
    Unprepared,
)
from bidwire_node.keeper.protocol import Exited, Identity, Inventory, Kept, Running, Spawn, Staged, TaskVolume
from bidwire_requester.state.outbox import Outbox
from bidwire_requester.state.records import ResultPublished
from bidwire_requester.state_machine import Call, Echo, FromNode, Requester, StoreChanged
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.messages import Contact, Leader
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.protocol.transfer import Result, location
from bidwire_shared.wire import encode
from tests.faults import promises, volumes
from tests.faults.saver import Saver, SaveService

# A task ignores this `stop_signal`, and so uses all of its grace.
STUBBORN = "HUP"


class Stepped:
    """Steps `machine` on each event and at the time that it names, as the daemons do."""

    def __init__(self, world):
        self.world = world
        self.alive = True
        self.paused = None
        self._wake_at = math.inf

    def put(self, *events):
        if self.paused is not None:
            self.paused += events
        elif self.alive:
            self.step(events)
            if self.alive and (wake_at := self.machine.wake_at()) < self._wake_at:
                self._wake_at = wake_at
                self.world.after(max(wake_at - self.world.time, 0) + 1e-6, self._wake, wake_at)

    def _wake(self, wake_at):
        if wake_at == self._wake_at:
            self._wake_at = math.inf
            self.put()

    def pause(self, seconds):
        if self.paused is None:
            self.paused = []
            self.world.after(seconds, self._resume)

    def _resume(self):
        events, self.paused = self.paused, None
        self.put(*events)


class RequesterProcess(Stepped):
    def __init__(self, world):
        super().__init__(world)
        journal = world.journal
        state, leader = journal.replay(), Leader("cluster", next(world.epochs))
        journal.append(len(journal.payloads), encode([]))
        self._sequence = len(journal.payloads)
        self.machine = Requester(state, world.config, leader, random.Random(world.rng.random()), world.now)
        self.machine.registry.token_nodes = world.token_nodes
        self.machine.registry.own_node = world.own_node
        self.saves = SaveService(self)
        self._outbox = Outbox()
        self._writing = False
        for machine in world.machines:
            world.transmit(self, machine, leader, machine.receive)
        self._echo()

    def _echo(self):
        if self.alive:
            self.world.transmit(self, self, Echo(), self.put)
            self.world.after(self.machine.registry.echo_s, self._echo)

    def step(self, events):
        output = self.machine.step(events, self.world.now)
        promises.check_books(self.machine, thoroughly=bool(output.records or output.bids))
        promises.check_limits(self.world, self.machine.cluster, output.records)
        for record in output.records:
            self.world.on_record(record)
        if len(events) == 1 and isinstance(events[0], Call):
            self.world.on_answer(self.machine.cluster.state, events[0], output.replies[0][1], output.records)
        self._send_down(output.take_asks())
        self._outbox.add(output.records, output)
        self._go_on()

    def _send_down(self, downs):
        for subject, down in downs:
            for machine in self.world.machines:
                if machine.subject == subject:
                    self.world.transmit(self, machine, down, machine.receive)

    def _go_on(self):
        world = self.world
        if self._outbox.backlog and not self._writing:
            self._writing = True
            batch = self._outbox.next_batch()
            wanted = not self._outbox.backlog and world.rng.random() < 0.05
            world.after(
                world.latency(), self._land, batch, self.machine.cluster.state.snapshot() if wanted else None
            )
        for output in self._outbox.release():
            world.bids += output.bids
            self._send_down(output.downs)
            world.store.forget(output.forgotten_jobs)
            for call in output.provider_calls:
                world.provider_call(self, call)
            for token, answer in output.replies:
                if callable(token):  # A store's, which is in this process.
                    token()
                else:
                    world.transmit(self, None, answer, partial(world.answered, token))

    def _land(self, batch, snapshot):
        """A write that is on its way lands even if its writer has crashed since."""
        world = self.world
        if world.nats_down or self in world.cut_off:
            world.after(0.5, self._land, batch, snapshot)
        elif world.journal.append(self._sequence, batch):
            self._sequence = len(world.journal.payloads)
            if snapshot:
                world.journal.snapshot = (self._sequence, snapshot)
            promises.check_journal(world)
            world.after(world.latency(), self._landed)
        else:
            self.alive = False

    def _landed(self):
        if self.alive:
            self._writing = False
            self._outbox.committed()
            self._go_on()


class Agent(Stepped):
    def __init__(self, host):
        super().__init__(host.world)
        self._host = host
        self._prepared = {}
        self.savers = {}
        self.machine = ComputeNode(
            host.node_id, host.incarnation, host.boot, host.applied, host.info, host.check_job
        )

    def step(self, events):
        host, world = self._host, self.world
        output = self.machine.step(events, world.time)
        promises.check_room(self.machine)
        # An agent may die after any one of a step's effects.
        if self._dies():
            return
        host.applied = self.machine.applied
        if self._dies():
            return
        for launch in output.launches:
            host.spawn(launch)
        for launch in output.listens:
            contact = Contact(
                20000 + launch.seq % 10000, host.info.name, secret=f"{host.node_id}-{launch.seq}"
            )
            world.after(world.latency(), self.put, Listening(launch.seq, contact))
        for launch in output.prepares:
            world.after(host.preparing_s + world.rng.uniform(0, 0.3), self._prepare, launch)
        for order in output.spawns:
            launch = self._prepared.pop(order.seq)
            host.spawn(launch._replace(spec=replace(launch.spec, timeout_s=order.timeout_s)))
        for identity, exited in output.finishes:
            world.after(world.latency(), self._finish, identity, exited)
        for kill in output.kills:
            host.kill(kill.seq, kill.grace_s)
        for order in output.timeouts:
            host.set_timeout(order.seq, order.timeout_s)
        for seq in output.forgets:
            host.kept.pop(seq, None)
        if self._dies():
            return
        for process in world.requesters if output.up else ():
            world.transmit(
                host, process, output.up, lambda up, to=process: to.put(FromNode(host.subject, up))
            )
        for growth in output.growths:
            if growth.final:
                world.after(world.latency(), self.put, Shipped(growth.seq))
        for ask in output.consult:
            world.after(world.latency(), self.put, Checked(ask, host.consult(ask)))
        if self.machine.refusal:
            host.switch_off()

    def _prepare(self, launch):
        host, seq = self._host, launch.seq
        if launch.spec.nodes > 1:
            assert launch.peers.hosts == launch.grant.members, "a member was told of other nodes"
            if launch.grant.rank and launch.peers.hosts[0] in host.cannot_reach:
                self.put(Unprepared(seq, self.world.now.wall, 125, "cannot reach rank 0"))
                return
        if self.alive and launch.spec.checkpoint:
            host.restored_s[seq] = self.world.checkpoints.restore(host, launch)
            if host.restored_s[seq] is None:
                self.put(Unprepared(seq, self.world.now.wall, 125, "cannot restore the checkpoint"))
                return
        self._prepared[seq] = launch
        host.prepared[seq] = launch.peers
        self.put(Prepared(seq, Spawn(seq, _identity(launch), (), {}, 0, timeout_s=launch.spec.timeout_s)))

    def _finish(self, identity, exited):
        if self.alive and self._host.files.get(exited.seq):
            self.world.after(self.world.rng.choice([0.01, 1]), self._empty_volumes, identity, exited)
            return
        self.put(Cleared(exited.seq))
        if (saver := self.savers.pop(exited.seq, None)) and exited.how != "lost":
            saver.save_last(partial(self._publish, identity, exited))
        else:
            self._publish(identity, exited)

    def _empty_volumes(self, identity, exited):
        if self.alive:
            del self._host.files[exited.seq]
            self._finish(identity, exited)

    def _publish(self, identity, exited):
        lie = self._host.info.name if self._host.lies else ""
        digest = f"{exited.exit_code}{lie}" if identity.staged.hashed and exited.how == "exited" else None
        published = Result(identity.job, identity.index, identity.number, rank=identity.rank)
        delivered = Delivered(exited.seq, location("cluster", published), digest)
        self.world.after(
            self._host.publishing_s + self.world.rng.uniform(0, 0.3), self._deliver, published, delivered
        )

    def _deliver(self, result, delivered):
        world, leader = self.world, self.world.leader
        if not self.alive:
            return
        if not leader or world.nats_down or self._host in world.cut_off:
            world.after(0.5, self._deliver, result, delivered)
            return
        # As `Transfers` does, the store has the journal note a result before the upload counts as done.
        stored = []

        def done():
            stored.append(result)
            world.store.put(result)
            self.put(delivered)

        leader.put(StoreChanged(done, ResultPublished(result.job, result.index, result.number, result.rank)))
        world.after(1.0, lambda: stored or self._deliver(result, delivered))

    def _dies(self):
        if self._host.frailty and self.world.rng.random() < self._host.frailty:
            self._host.restart_agent(self.world.rng.uniform(0, 1))
        return not self.alive


def _identity(launch):
    spec, need, grant = launch.spec, launch.spec.resources, launch.grant
    staged = Staged("process", "/", hashed=bool(spec.verify), saves=spec.checkpoint)
    staged = staged if spec.verify or spec.outputs else None
    amounts = (need.cpu_milli, need.memory_bytes, need.disk_bytes, grant.shares)
    own = tuple(TaskVolume(*pair, "", 0) for pair in zip(need.volumes, grant.volume_ids, strict=True))
    return Identity(
        launch.job, grant.index, grant.number, *amounts, staged=staged, rank=grant.rank, volumes=own
    )


def _for_rank(text, rank):
    each = text.split("/")
    return each[min(rank, len(each) - 1)]


@dataclass
class Process:
    """What a machine knows of a task beyond its `Kept`, in the world's own time.

    `restored_s` is the progress that it started from, and `saved_s` that of its last acknowledged save.
    """

    spec: JobSpec
    began: float
    duration_s: float
    boot: str
    restored_s: float
    saved_s: float
    last_save: int
    timeout_s: float | None = None
    ended: float | None = None

    def progress_s(self, now):
        return self.restored_s + (now if self.ended is None else self.ended) - self.began


class Machine:
    """A task's command is its seconds, then its exit code for each attempt, the last one repeating.

    Either may list one for each rank, joined by slashes. Only a task with outputs saves its checkpoint.
    """

    def __init__(self, world, info):
        self.world, self.info = world, info
        self.subject = subject_id(info.name)
        self.node_id = f"id{len(world.machines)}"
        self.boot, self.incarnation, self.applied = "0", 0, 0
        self.kept = {}
        self.processes = {}
        # By seq, the volumes on which an attempt has files.
        self.files = {}
        self.restored_s = {}
        # By seq, the `Peers` of what has been ready to start here. And the nodes that it has no way to.
        self.prepared = {}
        self.cannot_reach = set()
        self.agent = None
        self.on = True
        self.frailty = self.preparing_s = self.publishing_s = 0.0
        self.lies = False
        self.cannot_start = False
        self.check_job = lambda job, spec: CheckResult()
        self.consult = lambda ask: CheckResult()

    @property
    def running(self):
        return [kept for kept in self.kept.values() if not kept.exited]

    def start_agent(self):
        if self.on and not (self.agent and self.agent.alive):
            self.incarnation += 1
            self.agent = Agent(self)
            for kept in self.kept.values():
                self._begin_saving(kept)
            self.agent.put(Inventory(list(self.kept.values())))

    def _begin_saving(self, kept):
        process = self.processes.get(kept.seq)
        if process and process.spec.checkpoint and kept.identity.staged and process.boot == self.boot:
            self.agent.savers[kept.seq] = Saver(self, kept)

    def restart_agent(self, seconds, cleanly=False):
        if cleanly:
            self.agent.put(Leaving())
        self.agent.alive = False
        self.world.after(seconds, self.start_agent)

    def receive(self, event):
        self.agent.put(event)

    def reconnect(self):
        self.agent.put(Reconnected())

    def spawn(self, launch):
        world, grant, identity = self.world, launch.grant, _identity(launch)
        seconds, *codes = launch.spec.command
        seconds = _for_rank(seconds, grant.rank)
        code = int(_for_rank(codes[min(grant.number, len(codes)) - 1], grant.rank))
        promises.check_spawn(world, self, launch, code)
        kept = self.kept[launch.seq] = Kept(launch.seq, identity, world.now.wall)
        if self.cannot_start:
            world.runs[promises.run_key(self, kept)] = 127
            exited = Exited(launch.seq, world.now.wall, exit_code=127, error="command not found")
            kept = self.kept[launch.seq] = replace(kept, exited=exited)
            world.after(0.001, self._tell, kept, exited)
            return
        promises.check_capacity(self)
        if identity.volumes:
            self.files[launch.seq] = identity.volumes
            volumes.check_files(self)
        durations = seconds.split(",")
        done_s, save = self.restored_s.pop(launch.seq, 0.0), launch.resume.save if launch.resume else 0
        duration = max(float(durations[grant.index % len(durations)]) - done_s, 0)
        self.processes[launch.seq] = Process(
            launch.spec, world.time, duration, self.boot, done_s, done_s, save
        )
        self._begin_saving(kept)
        self.set_timeout(launch.seq, launch.spec.timeout_s)
        if duration > 0.01:
            world.after(0.005, self._tell, kept, Running(launch.seq, kept.started_at))
        world.after(duration, self._exit, kept, "exited", code)

    def _tell(self, kept, notice):
        if self.kept.get(kept.seq) is kept:
            self.agent.put(notice)

    def set_timeout(self, seq, timeout_s):
        if (kept := self.kept.get(seq)) and not kept.exited:
            process = self.processes[seq]
            process.timeout_s = timeout_s
            if process.duration_s > (timeout_s or math.inf):
                left_s = max(process.began + timeout_s - self.world.time, 0)
                self.world.after(left_s, self._time_out, kept, timeout_s)

    def _time_out(self, kept, timeout_s):
        if self.kept.get(kept.seq) is kept and self.processes[kept.seq].timeout_s == timeout_s:
            self.world.runs[promises.run_key(self, kept)] = 124
            self._exit(kept, "exited", 124)

    def kill(self, seq, grace_s):
        if (kept := self.kept.get(seq)) and not kept.exited:
            promises.check_kill(self.world, self, kept)
            spec, takes_s = self.processes[seq].spec, self.world.rng.uniform(0, 0.5)
            if spec.stop_signal == STUBBORN:
                takes_s = spec.kill_grace_s if grace_s is None else min(grace_s, spec.kill_grace_s)
            self.world.after(takes_s, self._exit, kept, "stopped", 143)

    def _exit(self, kept, how, code):
        if self.kept.get(kept.seq) is kept:
            self.processes[kept.seq].ended = self.world.time
            exited = Exited(
                kept.seq, self.world.now.wall, how, code, None, kept.started_at, kept.seq % 3 // 2
            )
            self.kept[kept.seq] = replace(kept, exited=exited)
            self.agent.put(exited)

    def _lose_running(self):
        for kept in self.running:
            self.processes[kept.seq].ended = self.world.time
            self.kept[kept.seq] = replace(kept, exited=Exited(kept.seq, self.world.now.wall, "lost"))

    def crash_keeper(self):
        self._lose_running()
        self.agent.put(Inventory(list(self.kept.values())))

    def cut_power(self, seconds):
        """The latest writes to its disk are gone."""
        self._lose_running()
        self.applied = max(self.applied - self.world.rng.randrange(4), 0)
        self.kept = {seq: kept for seq, kept in self.kept.items() if seq <= self.applied}
        # The next agent offers no volume before it has removed what belongs to no attempt.
        self.files = {seq: own for seq, own in self.files.items() if seq in self.kept}
        self.boot += "+"
        self.restart_agent(seconds)

    def switch_off(self):
        self.on = self.agent.alive = False
        self.kept.clear()
