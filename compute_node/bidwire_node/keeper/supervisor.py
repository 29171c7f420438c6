"""Takes each attempt from its intent to its recorded exit.

A short task's whole cost here is two ledger writes, two pipes, a spawn and a wait. Everything else
(watching its pipes, recording its pid, telling the agent that it runs) waits until it has *settled*.
"""

import contextlib
import functools
import os
import selectors
import signal
import time

from msgspec.structs import replace

from bidwire_node.keeper import end_marks, metrics_files
from bidwire_node.keeper.attempt import (
    NEVER,
    NO_INPUT,
    SANDBOX_KILLED,
    Attempt,
    EndReason,
    describe_exit,
    out_of_memory,
    timed_out,
    unwritable,
)
from bidwire_node.keeper.disk.folders import Folders
from bidwire_node.keeper.disk.watch import DiskWatch
from bidwire_node.keeper.guests import Guests
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Ledger, Started
from bidwire_node.keeper.output.interleaving import note_switch
from bidwire_node.keeper.output.log_file import Log
from bidwire_node.keeper.processes import memory, tree
from bidwire_node.keeper.processes.io_counts import Written, count_as_ended, ended_tasks_wrote
from bidwire_node.keeper.processes.oom import OomKills
from bidwire_node.keeper.processes.process_table import describe
from bidwire_node.keeper.processes.reaping import NOTHING, Used, reap_one
from bidwire_node.keeper.processes.stop_rule import Stopping
from bidwire_node.keeper.protocol import (
    Exited,
    Forget,
    Inventory,
    Kept,
    Kill,
    LogGrew,
    Notice,
    Probe,
    Probed,
    Running,
    SetTimeout,
    Spawn,
    StartError,
)
from bidwire_node.keeper.sandbox.probe import probe
from bidwire_node.keeper.sandbox.sandboxes import Sandbox, Sandboxes
from bidwire_node.keeper.starter import Starter
from bidwire_node.keeper.streams.calls import Finished
from bidwire_node.keeper.streams.consoles import Input
from bidwire_shared.wire import clip

_OUTPUT_EVERY_S = 0.2
_ENDING_EVERY_S = 0.1
_ORPHANS_AFTER_S = 0.05
_NEXT_SIGNALS_S = 0.02
_UPKEEP_AFTER_S = 1.0
_KILL_WITH_S = 5.0
# How long an ended task's last output waits for room on a full disk.
_ROOM_S, _STOPPED_ROOM_S = 300.0, 2.0


class Supervisor:
    """The server calls `tick` at `wake_at`, `reap` on SIGCHLD, and sends on what gathers in `notices`."""

    def __init__(self, layout: Layout, ledger: Ledger, selector: selectors.BaseSelector) -> None:
        self.notices: list[Notice | Probed] = []
        self.running: dict[int, Attempt] = {}
        self.wake_at = self._upkeep_at = 0.0
        self._layout = layout
        self._ledger = ledger
        self._selector = selector
        self._by_pid: dict[int, Attempt] = {}
        self._subreaper = tree.Subreaper()
        self._folders = Folders(layout)
        self._folders.sweep(ledger.entries)
        metrics_files.sweep(layout, ledger.entries)
        self._sandboxes = Sandboxes(layout, self._folders.remove, self._subreaper, selector)
        self._starter = Starter(layout, ledger, self._folders, self._subreaper, self._sandboxes, selector)
        self.guests = Guests(self._starter)
        self._oom_kills = OomKills()
        self._disks = DiskWatch(layout, self.running, self._members)
        # Before the server makes its socket, which takes an inode.
        self._make_room()
        with contextlib.suppress(OSError):
            os.close(os.open(layout.stops_by_rule, os.O_CREAT, 0o600))

    def inventory(self) -> Inventory:
        attempts = []
        for seq, entry in self._ledger.entries.items():
            if ended := entry.exited:
                sizes = ended.stdout_bytes, ended.stderr_bytes
            else:
                sizes = self.running[seq].stdout.size, self.running[seq].stderr.size
            running = None if ended else self._running_notice(self.running[seq])
            attempts.append(Kept(seq, entry.intent.identity, entry.intent.at, *sizes, ended, running))
        return Inventory(attempts, confines=True, masks=True, sets_timeouts=True, streams=True)

    def probe(self, order: Probe) -> None:
        self.notices.append(Probed(clip(probe(order, self._sandboxes, self._layout))))
        self._plan_upkeep()

    def spawn(self, order: Spawn) -> None:
        if order.seq in self._ledger.entries:
            return
        try:
            attempt = self._starter.start(order, len(self.running), len(self.guests.by_pid))
        except StartError as error:
            self._record(Exited(order.seq, time.time(), exit_code=error.exit_code, error=clip(str(error))))
            return
        self.running[order.seq] = self._by_pid[attempt.pid] = attempt
        self._oom_kills.sample(time.monotonic(), was_idle=len(self.running) == 1)
        self._disks.add(attempt)
        self.wake_at = min(self.wake_at, attempt.settle_at, attempt.timeout_at)

    def kill(self, order: Kill) -> None:
        if not (attempt := self.running.get(order.seq)):
            return
        grace_s = min(attempt.order.kill_grace_s, NEVER if order.grace_s is None else order.grace_s)
        if attempt.returncode is None:
            self._end(attempt, EndReason("stopped"), grace_s)
        else:  # What it left behind has the same grace.
            attempt.kill_at = min(attempt.kill_at, time.monotonic() + grace_s)
            self.wake_at = min(self.wake_at, attempt.kill_at)

    def set_timeout(self, order: SetTimeout) -> None:
        attempt = self.running.get(order.seq)
        if attempt and attempt.returncode is None and not attempt.end_reason:
            attempt.order = replace(attempt.order, timeout_s=order.timeout_s)
            attempt.timeout_at = NEVER if order.timeout_s is None else attempt.started_at + order.timeout_s
            self.wake_at = min(self.wake_at, attempt.timeout_at)

    def kill_all(self) -> None:
        for attempt in self.running.values():
            stopped = EndReason("lost", error="the node's keeper process was stopped")
            self._end(attempt, stopped if attempt.returncode is None else EndReason(), 0)

    def forget(self, seqs: list[int]) -> None:
        """An attempt that still runs is kept: its processes must stay accounted for."""
        ended = []
        for seq in dict.fromkeys(seqs):
            if (entry := self._ledger.entries.get(seq)) and entry.exited:
                ended.append(seq)
                self._folders.release(entry.intent)
                metrics_files.remove(self._layout, entry.intent, entry.exited)
                for stream, size in (
                    ("stdout", entry.exited.stdout_bytes),
                    ("stderr", entry.exited.stderr_bytes),
                ):
                    # The agent may have added a note to a staged attempt's.
                    if size or entry.exited.error or entry.intent.identity.staged:
                        with contextlib.suppress(OSError):
                            os.unlink(self._layout.log(seq, stream))
                if entry.exited.stdout_bytes and entry.exited.stderr_bytes:
                    with contextlib.suppress(OSError):
                        os.unlink(self._layout.switches(seq))
        self._ledger.note(Forget(ended))
        self._plan_upkeep()

    def reap(self) -> None:
        for sandbox in self._sandboxes.by_spawner.values():
            self._take_exits(sandbox)
        # Only an attempt that has lasted can have orphans worth counting. The first is the oldest.
        oldest = next(iter(self.running.values()), None)
        known = self._by_pid if oldest and time.monotonic() > oldest.started_at + _ORPHANS_AFTER_S else None
        while True:
            before = ended_tasks_wrote()
            if not (ended := reap_one(known)):
                break
            pid, status, used, mark = ended
            if mark and pid not in self.guests.by_pid:
                for owner in (each for each in self.running.values() if each.intent.mark == mark):
                    owner.used = owner.used.plus(used)
            if attempt := self._reaped(pid, status, used):
                if attempt.sandbox:
                    self._end(attempt, SANDBOX_KILLED, 0)
                    attempt.sandbox.pids.discard(pid)
                # Only these are ever measured after their end.
                if attempt.returncode or attempt.order.identity.disk_bytes:
                    attempt.written = ended_tasks_wrote().minus(before)
            elif pid in self._sandboxes.by_spawner:
                self._spawner_ended(self._sandboxes.by_spawner.pop(pid))
            elif pid == self._folders.cleaner:
                self._folders.cleaner = None
        if len(self._by_pid) < len(self.running):
            for attempt in [a for a in self.running.values() if a.returncode is not None]:
                self._finish_if_gone(attempt)

    def _reaped(self, pid: int, status: int, used: Used = NOTHING) -> Attempt | None:
        if attempt := self._by_pid.pop(pid, None):
            attempt.used = used if attempt.used is NOTHING else attempt.used.plus(used)
            attempt.returncode = os.waitstatus_to_exitcode(status)
            end_marks.mark(attempt.saves, "ended")
            attempt.timeout_at = NEVER
            self.guests.host_ended(attempt)
        else:
            self.guests.reaped(pid, status, used)
        return attempt

    def fail(self, attempt: Attempt, end_reason: EndReason) -> None:
        if attempt.returncode is None:
            self._end(attempt, end_reason, attempt.order.kill_grace_s)

    def say(self, attempt: Attempt, text: str) -> None:
        log, end = (attempt.stdout, "\r\n") if attempt.stdout.screen else (attempt.stderr, "\n")
        log.add(f"{end}[bidwire: {text}]{end}".encode())
        if attempt.settle_at != NEVER:
            self._settle(attempt)
        self._pump(attempt, log)

    def resume_output(self, attempt: Attempt) -> None:
        if attempt.stdout.blocked:
            attempt.pump_at = self.wake_at = 0.0

    def _take_exits(self, sandbox: Sandbox) -> None:
        for pid, status, written, used in sandbox.take_exits():
            count_as_ended(written)
            if attempt := self._reaped(pid, status, used):
                attempt.written = written
            elif pid == sandbox.init:
                self._sandboxes.drop(sandbox)

    def _spawner_ended(self, sandbox: Sandbox) -> None:
        """The kernel kills the tasks that are still there, and the keeper has adopted them."""
        self._take_exits(sandbox)
        # The keeper's own counts include it now.
        count_as_ended(Written().minus(sandbox.written))
        self._sandboxes.drop(sandbox)
        adopted = self._subreaper.children()
        self.guests.sandbox_ended(sandbox)
        while sandbox.pids:
            if attempt := self._by_pid.get(pid := sandbox.pids.pop()):
                self._end(attempt, SANDBOX_KILLED, 0)
                if pid not in adopted:
                    self._reaped(pid, signal.SIGKILL)

    def tick(self, now: float) -> None:
        self.wake_at = NEVER
        if now >= self._upkeep_at:
            self.upkeep()
        if now >= self._disks.due_at:
            self._oom_kills.sample(now)
            for attempt, end_reason in self._disks.look(now):
                self._end_for_disk(attempt, end_reason)
            self._disks.drop_spare_if_full()
        for attempt in list(self.running.values()):
            self._tick_attempt(attempt, now)
        self._disks.resume(now)
        self.wake_at = min(self.wake_at, self._upkeep_at, self._disks.due_at)

    def _end_for_disk(self, attempt: Attempt, end_reason: EndReason) -> None:
        """With no grace, in which it would write on."""
        if attempt.order.kill_with:
            # Its runtime takes a while to kill it. Podman's containers are in the tree, so need not wait.
            tree.send_signal(tree.in_other_namespaces(self._members(attempt)), signal.SIGKILL)
        self._end(attempt, end_reason, 0)

    def _make_room(self) -> None:
        """On a tight disk, wait for no acknowledgement: the cluster may need the room to give one."""
        if self._disks.is_tight():
            for entry in self._ledger.entries.values():
                if entry.exited:
                    self._folders.release_scratch(entry.intent)
            self._sandboxes.drop_idle(at_once=True)
            self._disks.drop_spare_if_full()

    def upkeep(self, last: bool = False) -> bool:
        """Do what was put off. Returns whether a folder is still being removed."""
        self._upkeep_at = NEVER
        self._sandboxes.drop_idle(at_once=last)
        self._make_room()
        self._ledger.maintain()
        if not self.running:
            # An orphan that shed both its mark and its session can now be nobody's.
            strays = set(self._subreaper.children()) - {
                self._folders.cleaner or 0,
                *self._sandboxes.by_spawner,
            }
            tree.send_signal(tree.with_descendants(strays) if strays else (), signal.SIGKILL)
        self._folders.tidy()
        # While ended attempts are held, the disk may yet run low and need their room.
        holds_ended = len(self._ledger.entries) > len(self.running)
        if self._folders.untidy or self._ledger.behind or holds_ended or self._sandboxes.any_idle:
            self._plan_upkeep()
        return self._folders.cleaner is not None

    def _plan_upkeep(self) -> None:
        if self._upkeep_at == NEVER:
            self._upkeep_at = time.monotonic() + _UPKEEP_AFTER_S
            self.wake_at = min(self.wake_at, self._upkeep_at)

    def _tick_attempt(self, attempt: Attempt, now: float) -> None:
        order = attempt.order
        if now >= attempt.settle_at:
            self._settle(attempt)
        if now >= attempt.pump_at:
            attempt.pump_at = NEVER
            for log in attempt.stdout, attempt.stderr:
                if log.blocked:
                    self._pump(attempt, log)
        if now >= attempt.output_at:
            attempt.output_at, attempt.told_output_at = NEVER, now
            self.notices.append(LogGrew(order.seq, attempt.stdout.size, attempt.stderr.size))
        if now >= attempt.timeout_at:
            self._end(attempt, timed_out(order), order.kill_grace_s)
        if isinstance(attempt.console, Input):
            if now >= attempt.console.due_at:
                attempt.console.due_at = NEVER
                self.fail(attempt, NO_INPUT)
            self.wake_at = min(self.wake_at, attempt.console.due_at)
        if now >= attempt.memory_at:
            attempt.memory_at = now + memory.EVERY_S
            if (
                memory.cgroup_ran_out(attempt.cgroup)
                if attempt.cgroup
                else memory.uses_more_than(self._members(attempt), order.memory_bytes)
            ):
                self._end(attempt, out_of_memory(attempt), 0)
        if attempt.saves and now >= attempt.kill_at:
            trainers = attempt.stopping.trainers if attempt.stopping else None
            attempt.killed |= bool(describe(trainers)) if trainers else attempt.returncode is None
        if now >= attempt.kill_at and order.kill_with and not attempt.killing:
            attempt.killing, attempt.term_at, attempt.kill_at = True, NEVER, now + _KILL_WITH_S
            self._starter.start_for(attempt, order.kill_with)
        elif now >= attempt.kill_at:
            # Again and again, for a process may fork between being listed and being killed.
            attempt.term_at, attempt.kill_at = NEVER, now + _ENDING_EVERY_S
            tree.send_signal(self._members(attempt), signal.SIGKILL)
        elif now >= attempt.term_at:
            attempt.term_at = NEVER
            self._ask_to_end(attempt, now)
        if attempt.returncode is not None and self._finish_if_gone(attempt):
            return
        due = attempt.settle_at, attempt.output_at, attempt.timeout_at, attempt.memory_at, attempt.term_at
        self.wake_at = min(self.wake_at, attempt.kill_at, attempt.pump_at, *due)

    def _ask_to_end(self, attempt: Attempt, now: float) -> None:
        order = attempt.order
        group = attempt.pid if attempt.returncode is None else None
        if order.stop_with and group:
            self._starter.start_for(attempt, order.stop_with)
        elif order.kill_with:
            tree.ask_to_end(set(), group, signal.SIGTERM)
        elif not attempt.end_reason:
            # What the main process left behind when it ended by itself.
            tree.ask_to_end(self._members(attempt), group, signal.SIGTERM)
        elif not tree.LINUX or order.stop_signal == "KILL":
            tree.ask_to_end(self._members(attempt), group, signal.Signals[f"SIG{order.stop_signal}"])
        else:
            number = signal.Signals[f"SIG{order.stop_signal}"]
            attempt.stopping = attempt.stopping or Stopping(number, order.kill_grace_s)
            signals = attempt.stopping.step(describe(self._members(attempt)), now)
            if attempt.saves and attempt.stopping.is_handled:
                end_marks.mark(attempt.saves, "handled")
                attempt.trainer_codes |= end_marks.unreaped_codes(attempt.stopping.trainers)
            for pid, each in signals:
                tree.send_signal([pid], each)
            attempt.term_at = now + (_NEXT_SIGNALS_S if signals else _ENDING_EVERY_S)

    def _settle(self, attempt: Attempt) -> None:
        attempt.settle_at = NEVER
        for log in attempt.stdout, attempt.stderr:
            self._watch(attempt, log)
        if attempt.returncode is None and (birth := tree.birth_of(attempt.pid)):
            self._ledger.note(Started(attempt.order.seq, attempt.pid, birth))
        self._plan_upkeep()
        self.notices.append(self._running_notice(attempt))

    def _running_notice(self, attempt: Attempt) -> Running:
        intent = attempt.intent
        metrics_file = intent.metrics_file or self._layout.metrics_file(intent.seq)
        return Running(intent.seq, intent.at, attempt.pid, intent.mark, metrics_file, bool(attempt.sandbox))

    def _watch(self, attempt: Attempt, log: Log) -> None:
        self._selector.register(log.pipe, selectors.EVENT_READ, functools.partial(self._pump, attempt, log))

    def _pump(self, attempt: Attempt, log: Log) -> None:
        size, sizes = log.size, (attempt.stdout.size, attempt.stderr.size)
        more, watched = log.pump() is not False, log.pipe in self._selector.get_map()
        if watched and (log.blocked or not more):
            self._selector.unregister(log.pipe)
        elif more and not (watched or log.blocked):
            self._watch(attempt, log)
        if log.blocked:
            attempt.pump_at = min(attempt.pump_at, time.monotonic() + _ENDING_EVERY_S)
            self.wake_at = min(self.wake_at, attempt.pump_at)
        if log.size != size and attempt.writing is not log:
            attempt.writing = log
            note_switch(self._layout.switches(attempt.order.seq), *sizes)
        if log.size != size and attempt.output_at == NEVER:
            attempt.output_at = attempt.told_output_at + _OUTPUT_EVERY_S
            self.wake_at = min(self.wake_at, attempt.output_at)
        if log.failure and not attempt.end_reason:
            self._end(attempt, unwritable(log.failure), attempt.order.kill_grace_s)

    def _end(self, attempt: Attempt, end_reason: EndReason, grace_s: float) -> None:
        """The first reason stands, and so does the earliest SIGKILL."""
        now = time.monotonic()
        end_marks.mark(attempt.saves, "asked" if end_reason.asks else "ended")
        attempt.end_reason = attempt.end_reason or end_reason
        attempt.timeout_at = NEVER
        if attempt.kill_at == NEVER:
            attempt.term_at = now
        if not attempt.killing:
            attempt.kill_at = min(attempt.kill_at, now + grace_s)
        self.wake_at = min(self.wake_at, now)

    def _members(self, attempt: Attempt) -> set[int]:
        if attempt.sandbox:
            members = tree.orphans_in_sandbox(attempt.sandbox.init, attempt.pid, attempt.intent.mark)
            if guests := self.guests.pids_in(attempt):
                members |= tree.with_descendants(guests)
        else:
            members = self._subreaper.members(attempt.pid, attempt.intent.mark, self._by_pid)
        if attempt.returncode is None:
            members |= tree.with_descendants([attempt.pid])
        return members | memory.cgroup_pids(attempt.cgroup) if attempt.cgroup else members

    def _finish_if_gone(self, attempt: Attempt) -> bool:
        # A spawner is the keeper's child in place of its tasks.
        children = len(self._by_pid) + sum(1 - len(s.pids) for s in self._sandboxes.by_spawner.values())
        alone = not (attempt.cgroup or attempt.sandbox) and self._subreaper.has_only(children)
        if not alone and self._subreaper.drop_dead(self._members(attempt)):
            now = time.monotonic()
            if attempt.kill_at == NEVER:
                # A moment first, in which the likes of `> >(tee log)` finish by themselves.
                attempt.term_at = now + _ENDING_EVERY_S
                attempt.kill_at = attempt.term_at + attempt.order.kill_grace_s
            self.wake_at = min(self.wake_at, now + _ENDING_EVERY_S)
            return False
        if not self._disks.is_done_with(attempt, time.monotonic()):
            self.wake_at = min(self.wake_at, self._disks.due_at)
            return False
        if not (attempt.stdout.drain() and attempt.stderr.drain()) and self._waits_for_room(attempt):
            return False
        del self.running[attempt.order.seq]
        self._disks.remove(attempt)
        self._folders.release_temp(attempt.intent)
        metrics_file = metrics_files.keep(self._layout, attempt.intent)
        if attempt.sandbox:
            self._sandboxes.release(attempt.sandbox)
        for log in attempt.stdout, attempt.stderr:
            if attempt.settle_at == NEVER and log.pipe in self._selector.get_map():
                self._selector.unregister(log.pipe)
            log.close()
        if attempt.saves and attempt.has_obeyed():
            end_marks.mark(attempt.saves, "obeyed")
        self._record(exited := describe_exit(attempt, self._oom_kills, metrics_file))
        if attempt.console:
            attempt.console.close(Finished(exited.exit_code))
        if attempt.cgroup:
            memory.remove_cgroup(attempt.cgroup)
        if attempt.returncode and self._disks.is_tight():
            self._upkeep_at = self.wake_at = 0.0
        return True

    def _waits_for_room(self, attempt: Attempt) -> bool:
        """For the last of its output. Its own files may be what takes the room."""
        now = time.monotonic()
        if attempt.give_up_output_at == NEVER:
            self._folders.release_temp(attempt.intent)
            self._folders.release_scratch(attempt.intent)
            self._upkeep_at = now
        patience_s = _STOPPED_ROOM_S if attempt.end_reason else _ROOM_S
        attempt.give_up_output_at = min(attempt.give_up_output_at, now + patience_s)
        self.wake_at = min(self.wake_at, self._upkeep_at, now + _ENDING_EVERY_S)
        return now < attempt.give_up_output_at

    def _record(self, exited: Exited) -> None:
        self._ledger.note(exited)
        self._plan_upkeep()
        self.notices.append(exited)
