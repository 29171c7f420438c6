"""The node's decisions as one state machine: events and the time go in, and commands come out."""

import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from bidwire_node.agent import endings
from bidwire_node.agent.attempt_table import AttemptTable, Held
from bidwire_node.agent.meetings import Meetings
from bidwire_node.bidding import offers
from bidwire_node.check_result import CheckResult
from bidwire_node.events import (
    Checked,
    Cleared,
    Commands,
    Delivered,
    Event,
    ExitOverride,
    Finish,
    Growth,
    Launch,
    Leaving,
    Listening,
    Postponed,
    Prepared,
    Progress,
    Shipped,
    Stalled,
    Unprepared,
)
from bidwire_node.keeper import protocol
from bidwire_node.keeper.protocol import (
    NODE_FAILED,
    Exited,
    Identity,
    Inventory,
    Kill,
    Running,
    SetTimeout,
    Spawn,
)
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Resources, shortage, suits, with_unified_memory
from bidwire_shared.model.secrets import why_missing
from bidwire_shared.model.sweep import fill
from bidwire_shared.model.volumes import fit_on
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.protocol import messages
from bidwire_shared.protocol.messages import (
    Ask,
    Award,
    Down,
    Ended,
    Heartbeat,
    Leader,
    Returned,
    Started,
    Up,
    UpItem,
)
from bidwire_shared.wire import clip

HAND_BACK_S = 0.1
# A stopped task's outputs may take this long to publish, and its last checkpoint this long.
STOPPED_PUBLISHING_S = 300.0
STOPPED_SAVING_S = 1800.0
_MAX_WAITING = 1024
# Bounds the tasks that ask for next to nothing, which no capacity would.
MAX_RUNNING = 4096
# No node has had this many awards. Believing it would leave `applied` no room below its bound, for good.
_MAX_SETTLED = 2**52
_HELLO_S = 0.5
_RESEND_S = 1.0
# A heartbeat tells the requester that a publishing task's room is free. Most have ended before this.
_BRIEF_PUBLISHING_S = 0.5
# While follow-on work keeps the node busy, ends gather for this long and travel together.
_GATHER_S = 0.015


class ComputeNode:
    """`check_job` gives what only this machine knows about a job, or None if that has to be looked up.
    `refuse` says why an award may not run here, if so.

    `applied` is the last award dealt with. No award up to it is ever started again, so it is stored
    before a step's output is carried out.
    """

    def __init__(
        self,
        node_id: str,
        incarnation: int,
        boot: str,
        applied: int,
        info: NodeInfo,
        check_job: Callable[[str, JobSpec], CheckResult | None],
        make_pricer: Callable[[Mix], Pricer] = Pricer,
        refuse: Callable[[Launch], str | None] = lambda _: None,
    ) -> None:
        self._id, self._incarnation, self._boot = node_id, incarnation, boot
        self._check_job, self._make_pricer, self._refuse = check_job, make_pricer, refuse
        self.applied = applied
        self.info = info
        self.table = AttemptTable(info)
        self.welcomed = False
        self.refusal: str | None = None
        self._pricer = make_pricer(Mix())
        # Pricing loads its libraries on first use, which must not count against a first auction's deadline.
        self._pricer.quotes(Resources(), [(info.hardware, self.table.room)])
        self._leader: Leader | None = None
        self._revision = 0
        self._heartbeat_s = _HELLO_S
        self._now = 0.0
        self._commands = Commands()
        self._items: list[UpItem] = []
        # By seq. Those of an earlier agent come before the inventory that has their attempts.
        self._overrides: dict[int, ExitOverride] = {}
        self._meetings = Meetings()
        self._heartbeat_at = 0.0
        self._send_at = self._resend_at = math.inf

    def step(self, events: Iterable[Event], now: float) -> Commands:
        """`now` is monotonic time."""
        self._now = now
        for event in events:
            self._handle(event)
        if self.table.waiting:
            self._advance_waiting()
        if self._resend_at <= now:
            self._resend_at = math.inf
            for held in self.table.attempts.values():
                if held.report and held.phase != "shipping":
                    self._report(held, held.report)
        if self._meetings.speak_at <= now:
            for present in self._meetings.repeats(now):
                self._send(present)
        if self._heartbeat_at <= now:
            self._heartbeat_at = now + (self._heartbeat_s if self.welcomed else _HELLO_S)
            info = None if self.welcomed else self.info
            attempts = self.table.attempts
            publishing = [seq for seq, each in attempts.items() if each.phase == "publishing"]
            self._send(Heartbeat(self._revision, list(attempts), self._boot, info, publishing))
        commands, self._commands = self._commands, Commands()
        if self._send_at <= now or (self._items and not self.table.waiting):
            commands.up = Up(self._id, self._incarnation, self.applied, self._items)
            self._items, self._send_at = [], math.inf
        return commands

    def wake_at(self) -> float:
        """When to step next if no event comes first."""
        oldest = next((held.since for held in self.table.waiting.values()), math.inf)
        return min(
            self._heartbeat_at, self._send_at, self._resend_at, self._meetings.speak_at, oldest + HAND_BACK_S
        )

    def _handle(self, event: Event) -> None:
        if isinstance(event, Exited):
            self._exited(event)
        elif isinstance(event, Down):
            self._receive(event)
        elif isinstance(event, Running):
            held = self.table.attempts.get(event.seq)
            if held and held.phase == "running":
                self._report(held, Started(held.seq, event.at, held.identity.fresh_folder))
        elif isinstance(event, protocol.LogGrew):
            if held := self.table.attempts.get(event.seq):
                self._commands.growths.append(
                    Growth(held.seq, held.identity, event.stdout_bytes, event.stderr_bytes, False)
                )
        elif isinstance(event, Shipped):
            held = self.table.attempts.get(event.seq)
            if held and held.phase == "shipping" and held.report:
                self.table.move(held, "reported")
                self._report(held, held.report)
        elif isinstance(event, Checked):
            self._answer(event.ask, event.checked)
        elif isinstance(event, Progress):
            self._progress(event)
        elif isinstance(event, ExitOverride):
            self._overrides[event.seq] = event
            if (held := self.table.attempts.get(event.seq)) and held.phase in ("preparing", "running"):
                self._stop(held)
        elif isinstance(event, Inventory):
            self._take_stock(event)
        elif isinstance(event, NodeInfo):
            if event != self.info:
                self.info, self._revision = event, self._revision + 1
                self.table.describe(event)
                self._speak_up()
        elif isinstance(event, Leaving):
            for held in self.table.attempts.values():
                if held.phase in ("waiting", "preparing"):
                    self._hand_back(held, "the agent is stopping")
            self._send(messages.Goodbye())
        elif not isinstance(event, Leader) or self._follows(event):
            self._speak_up()

    def _speak_up(self) -> None:
        self.welcomed = False
        self._heartbeat_at = self._resend_at = self._now

    def _send(self, item: UpItem, wait_s: float = 0.0) -> None:
        self._items.append(item)
        self._send_at = min(self._send_at, self._now + wait_s)

    def _report(self, held: Held, report: Started | Ended | Returned) -> None:
        held.report = report
        self._send(report, _GATHER_S)
        self._resend_at = min(self._resend_at, self._now + _RESEND_S)

    def _follows(self, leader: Leader) -> bool:
        """Whether this is the newest leader that the node has heard of."""
        known = self._leader
        if known and known.cluster == leader.cluster and leader.epoch < known.epoch:
            return False
        self._leader = leader
        return True

    def _receive(self, down: Down) -> None:
        if (down.node_id, down.incarnation) != (self._id, self._incarnation) or not self._follows(
            down.leader
        ):
            return
        if down.settled > _MAX_SETTLED:
            return
        self.applied = max(self.applied, down.settled)
        attempts = self.table.attempts
        for item in down.items:
            match item:
                case messages.Ack():
                    self._acknowledged(item)
                case Ask():
                    self._answer(item, self._check_job(item.job, item.spec))
                case Award():
                    self._awarded(item)
                case messages.Stop():
                    for held in [attempts[seq] for seq in item.seqs if seq in attempts]:
                        self._stop(held, item.grace_s)
                case messages.NewTimeout():
                    for held in [attempts[seq] for seq in item.seqs if seq in attempts]:
                        self._set_timeout(held, SetTimeout(held.seq, item.timeout_s))
                case messages.Gathered():
                    if launch := self._meetings.gathered(item.seq, item.peers):
                        self._commands.prepares.append(launch)
                case messages.Go():
                    if order := self._meetings.release(item.seq):
                        self._spawn(attempts[item.seq], order)
                case messages.NewMix():
                    self._pricer = self._make_pricer(item.mix)
                case messages.Welcome():
                    if item.revision == self._revision:
                        self.welcomed, self._heartbeat_s = True, item.heartbeat_s
                        self._heartbeat_at = min(self._heartbeat_at, self._now + item.heartbeat_s)
                case messages.Introduce():
                    if self.welcomed:
                        self._speak_up()
                case messages.Refusal():
                    self.refusal = item.reason

    def _answer(self, ask: Ask, checked: CheckResult | None) -> None:
        if checked is None:
            self._commands.consult.append(ask)
            return
        table, need = self.table, ask.spec.resources
        if ask.tasks > (spare := MAX_RUNNING - sum(table.running.values())):
            ask = replace(ask, tasks=max(spare, 0))
        follows = not need.gpu_count and (need in table.running or table.room.covers(need))
        can_follow = _MAX_WAITING - len(table.waiting) if follows and ask.spec.starts_quickly else 0
        room = table.room_without(ask.stopping)
        answer = offers.answer(ask, checked, self.info, room, self._pricer, max(can_follow, 0))
        self._commands.answers.append((ask, answer))
        self._send(answer)

    def _awarded(self, award: Award) -> None:
        """Awards apply in order and once. The requester repeats any that follow a gap."""
        need = award.spec.resources
        for seq, grant in enumerate(award.grants, award.first_seq):
            if seq != self.applied + 1:
                # The answer's `applied` tells the requester where to go on.
                self._send_at = self._now
                continue
            self.applied = seq
            identity = Identity(award.job, grant.index, grant.number, rank=grant.rank)
            launch = Launch(seq, award.job, award.spec, grant, award.owner, award.untrusted, award.secrets)
            if award.resumes:
                launch = launch._replace(resume=award.resumes.get(grant.index))
            taken = with_unified_memory(self.info.hardware, need, grant.shares)
            held = Held(seq, identity, taken, grant.shares, "waiting", launch, self._now)
            if grant.volume_ids:
                held.picks = self.info.picks_of(grant.volume_ids)
            self.table.add(held)
            if not suits(self.info.hardware, need, grant.shares):
                self._hand_back(held, "its GPUs have changed")
            elif need.volumes and not fit_on(self.table.room.volumes, need.volumes, held.picks):
                self._hand_back(held, "busy: one of its volumes is in use, or no longer on offer")
            elif reason := self._refuse(launch):
                self._hand_back(held, clip(reason))
            elif not grant.follow_on and not self._start(held):
                self._hand_back(held, f"busy: {shortage(self.info.hardware, self.table.room, taken)}")

    def _start(self, held: Held) -> bool:
        launch = held.launch
        if not (launch and self.table.room.holds(held.need, held.shares, held.picks)):
            return False
        held.launch = None
        if launch.spec.matrix:
            try:
                launch = launch._replace(spec=fill(launch.spec, launch.grant.index, launch.grant.values))
            except InputError as error:
                # The machine has no wall clock, and an attempt that never started has no time of its own.
                self._fail(held, Unprepared(held.seq, 0.0, NODE_FAILED, error.message))
                return True
        if launch.spec.secrets:
            if gone := next((name for name in launch.spec.secrets if name not in launch.secrets), None):
                self._fail(held, Unprepared(held.seq, 0.0, NODE_FAILED, why_missing(launch.spec, gone)))
                return True
            launch = launch._replace(spec=replace(launch.spec, env=launch.spec.env | launch.secrets))
        if launch.spec.nodes > 1:
            self.table.move(held, "preparing")
            self._meetings.begin(launch)
            self._commands.listens.append(launch)
        elif launch.spec.is_staged:
            self.table.move(held, "preparing")
            self._commands.prepares.append(launch)
        else:
            self.table.move(held, "running")
            self._commands.launches.append(launch)
        return True

    def _spawn(self, held: Held, order: Spawn) -> None:
        self.table.move(held, "running")
        held.identity, new = order.identity, held.new_timeout
        self._commands.spawns.append(replace(order, timeout_s=new.timeout_s) if new else order)

    def _fail(self, held: Held, why: Unprepared) -> None:
        self._meetings.drop(held.seq)
        self.table.move(held, "reported")
        self._report(held, Ended(held.seq, why.at, "exited", why.exit_code, clip(why.error)))

    def _progress(self, event: Progress) -> None:
        """News of work that was abandoned meanwhile finds its attempt in another phase, or gone."""
        held = self.table.attempts.get(event.seq)
        match event, held:
            case Listening(), Held(phase="preparing"):
                self._meetings.listening(event.seq, event.contact, self._now)
            case Prepared(), Held(phase="preparing") as held:
                if not self._meetings.holds_back(event.order, self._now):
                    self._spawn(held, event.order)
            case Unprepared(), Held(phase="preparing") as held:
                self._fail(held, event)
            case Postponed(), Held(phase="preparing") as held:
                self._hand_back(held, clip(event.reason))
            case Stalled(), Held(phase="publishing") as held:
                held.stalled = True
            case Cleared(), Held(phase="clearing", exited=Exited() as exited) as held:
                self.table.move(held, "publishing")
                self._heartbeat_at = min(self._heartbeat_at, self._now + _BRIEF_PUBLISHING_S)
                how = "lost" if event.lost else exited.how
                held.exited = replace(exited, how=how, error=exited.error or event.error)
            case Delivered(), Held(phase="publishing", exited=Exited() as exited) as held:
                self._end(
                    held, replace(exited, stderr_bytes=event.stderr_bytes or exited.stderr_bytes), event
                )

    def launched(self, seq: int, identity: Identity) -> None:
        """Take note of where a launch starts, which only the file system could tell."""
        self.table.attempts[seq].identity = identity

    def _advance_waiting(self) -> None:
        """Start follow-on attempts in order while there is room, and hand back those that waited too long."""
        while held := next(iter(self.table.waiting.values()), None):
            if not self._start(held):
                if self._now < held.since + HAND_BACK_S:
                    return
                self._hand_back(held, "the tasks before it ran long")

    def _hand_back(self, held: Held, reason: str) -> None:
        if held.phase == "preparing":
            self._meetings.drop(held.seq)
            self._commands.abandons.append(held.seq)
        self.table.move(held, "reported")
        held.launch = None
        self._report(held, Returned(held.seq, reason))

    def _set_timeout(self, held: Held, new: SetTimeout) -> None:
        if held.launch:
            held.launch = held.launch._replace(spec=replace(held.launch.spec, timeout_s=new.timeout_s))
        elif new != held.new_timeout and held.phase in ("preparing", "running"):
            held.new_timeout = new
            self._commands.timeouts.append(new)

    def _stop(self, held: Held, grace_s: float | None = None) -> None:
        if held.phase in ("waiting", "preparing"):
            self._hand_back(held, "it was stopped before it started")
        elif held.phase == "running":
            self._commands.kills.append(Kill(held.seq, grace_s))
        elif held.phase == "publishing" and held.exited:
            # A stop repeats until the attempt ends, so this needs no timer.
            if held.stopped_at is None:
                held.stopped_at = self._now
            staged = held.identity.staged
            limit_s = STOPPED_SAVING_S if staged and staged.saves else STOPPED_PUBLISHING_S
            if held.stalled or grace_s == 0 or self._now >= held.stopped_at + limit_s:
                self._commands.abandons.append(held.seq)
                error = "it was stopped before its outputs were published, which its node will do later"
                cut = Delivered(held.seq, error=error)
                self._end(held, replace(held.exited, how="stopped"), cut)

    def _exited(self, exited: Exited) -> None:
        held = self.table.attempts.get(exited.seq)
        if not held or held.phase != "running":
            return
        if (override := self._overrides.get(held.seq)) and (judged := endings.overruled(exited, override)):
            exited, held.rerun = judged, override.rerun
        if held.identity.staged is None:
            self._end(held, exited)
            return
        # Publishing may take long, and neither the start nor the last output should wait for that.
        if exited.started_at is not None:
            held.report = Started(held.seq, exited.started_at, held.identity.fresh_folder)
            self._resend_at = min(self._resend_at, self._now + _BRIEF_PUBLISHING_S)
        if exited.stdout_bytes or exited.stderr_bytes:
            self._handle(protocol.LogGrew(held.seq, exited.stdout_bytes, exited.stderr_bytes))
        self.table.move(held, "clearing")
        held.exited = exited
        self._commands.finishes.append(Finish(held.identity, exited))

    def _end(self, held: Held, exited: Exited, delivered: Delivered | None = None) -> None:
        ended = endings.ended(held.identity, exited, delivered)
        if held.rerun:
            ended = replace(ended, rerun=True)
        if exited.stdout_bytes or exited.stderr_bytes:
            # The end is reported after the output is stored, so that a finished task's log is whole.
            self.table.move(held, "shipping")
            held.report = ended
            self._commands.growths.append(
                Growth(held.seq, held.identity, exited.stdout_bytes, exited.stderr_bytes, True)
            )
        else:
            self.table.move(held, "reported")
            self._report(held, ended)

    def _acknowledged(self, ack: messages.Ack) -> None:
        attempts = self.table.attempts
        for seq in ack.started:
            if (held := attempts.get(seq)) and isinstance(held.report, Started):
                held.report = None
        for seq in ack.ended:
            if (held := attempts.get(seq)) and held.phase == "reported":
                del attempts[seq]
                self._overrides.pop(seq, None)
                self._commands.forgets.append(seq)

    def _take_stock(self, inventory: Inventory) -> None:
        """Agree with a keeper. It records an attempt before it spawns, so one that it lacks never ran."""
        table = self.table
        kept = {attempt.seq: attempt for attempt in inventory.attempts}
        launching = {launch.seq for launch in self._commands.launches}
        launching.update(order.seq for order in self._commands.spawns)
        for held in list(table.attempts.values()):
            if held.phase == "running" and held.seq not in kept and held.seq not in launching:
                self._hand_back(held, "its keeper died before it started")
        for seq, attempt in kept.items():
            self.applied = max(self.applied, seq)
            if seq not in table.attempts:
                table.add(self._recovered(seq, attempt.identity))
            if attempt.exited:
                self._exited(attempt.exited)
            else:
                self._handle(Running(seq, attempt.started_at))
                if seq in self._overrides:
                    self._commands.kills.append(Kill(seq))
                if attempt.stdout_bytes or attempt.stderr_bytes:
                    self._handle(protocol.LogGrew(seq, attempt.stdout_bytes, attempt.stderr_bytes))

    def _recovered(self, seq: int, identity: Identity) -> Held:
        need = Resources(identity.cpu_milli, identity.memory_bytes, identity.disk_bytes)
        need = replace(need, volumes=tuple(volume.request for volume in identity.volumes))
        need = with_unified_memory(self.info.hardware, need, identity.shares)
        picks = self.info.picks_of(tuple(volume.id for volume in identity.volumes))
        return Held(seq, identity, need, identity.shares, "running", picks=picks)
