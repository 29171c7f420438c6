"""Looks at the running attempts, tells the requester, and completes each exit with what was measured.

An attempt that ends before its first look, and wrote no metrics, passes through with the keeper's count.
Looks and reports get rarer as an attempt ages, so that their cost and their error stay a small part of it.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NoReturn, TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from bidwire_node.agent.attempt_table import AttemptTable
from bidwire_node.agent.metering.meter import Meter
from bidwire_node.agent.metering.outgoing import Outgoing
from bidwire_node.agent.metering.processes import Scanner
from bidwire_node.agent.metering.tally import Tally
from bidwire_node.hardware.gpus.use import GpuLook
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.tree import LINUX
from bidwire_node.keeper.protocol import Exited, Identity, Inventory, Kept, Notice, Running
from bidwire_shared.model.usage import GpuUse
from bidwire_shared.protocol.messages import UseReport
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.runtime.ticks import next_tick

_T = TypeVar("_T")

_TICK_S = 0.25
# Each is the least and the most time between two, which is otherwise a part of the attempt's age.
_LOOKS_S, _REPORTS_S, _STORES_S, _INSPECTS_S = (0.2, 5.0), (1.0, 10.0), (2.0, 300.0), (0.5, 300.0)
_AGE_PART = 0.05
# Looking may take this part of a core.
_LOAD = 0.02
# How long an exit waits for its history to be stored. After that, the history follows it.
_LAST_HISTORY_S = 1.0


def _pause_s(age_s: float, bounds: tuple[float, float]) -> float:
    return min(max(age_s * _AGE_PART, bounds[0]), bounds[1])


class Meters:
    """`send` says whether the requester took a report. Exits that had to wait go to `pass_on`."""

    def __init__(
        self,
        state_dir: Path,
        table: AttemptTable,
        send: Callable[[UseReport], Awaitable[bool]],
        pass_on: Callable[[list[Notice]], None],
        tasks: TaskGroup,
    ) -> None:
        layout = Layout(state_dir)
        self._folder, self._metrics_folder, self._table = layout.tallies, layout.metrics, table
        self._pass_on, self._tasks = pass_on, tasks
        self._outgoing, self._scanner = Outgoing(send), Scanner()
        # By seq: the attempts that have had no look yet, the others, and those that have a file.
        self._young: dict[int, Running] = {}
        self._meters: dict[int, Meter] = {}
        self._saved: set[int] = set()
        self._finishing: set[int] = set()
        self._devices: list[GpuUse] = []
        self._report_at = self._look_at = 0.0
        self._resumed, self._has_work = anyio.Event(), asyncio.Event()

    def resume(self, inventory: Inventory) -> Inventory:
        """Returns it without the exits that have yet to be completed."""
        with contextlib.suppress(OSError):
            # A keeper of an older release has not made them.
            for folder in self._folder, self._metrics_folder:
                os.makedirs(folder, 0o700, exist_ok=True)
            held = {str(kept.seq) for kept in inventory.attempts}
            for name in os.listdir(self._folder):
                if name in held:
                    self._saved.add(int(name))
                else:
                    os.unlink(f"{self._folder}/{name}")
        attempts = list(map(self._take_over, inventory.attempts))
        self._resumed.set()
        return replace(inventory, attempts=attempts)

    def _take_over(self, kept: Kept) -> Kept:
        seq, exited, known = kept.seq, kept.exited, self._table.attempts.get(kept.seq)
        if known and known.phase != "running":
            return kept
        if seq not in self._meters and not (seq in self._finishing and self._resumed.is_set()):
            if exited and not exited.metrics_file and seq not in self._saved:
                return kept
            self._begin(kept.running or Running(seq, kept.started_at), kept.identity)
        if exited:
            self._finish_later(exited)
        return replace(kept, exited=None)

    def sift(self, notices: Iterable[Notice]) -> list[Notice]:
        """Those that need not wait."""
        passed: list[Notice] = []
        for notice in notices:
            if isinstance(notice, Exited):
                self._young.pop(notice.seq, None)
                if notice.metrics_file or notice.seq in self._meters or not self._resumed.is_set():
                    self._finish_later(notice)
                    continue
            elif isinstance(notice, Running):
                self._young[notice.seq] = notice
                self._has_work.set()
            passed.append(notice)
        return passed

    def take_gpus(self, look: GpuLook) -> None:
        self._devices = look.devices
        for seq, meter in self._meters.items():
            if meter.identity.shares:
                meter.tally.add_gpus(time.time(), look.attempts.get(seq, []))

    def forget(self, seqs: list[int]) -> None:
        for seq in self._saved.intersection(seqs):
            self._saved.remove(seq)
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}/{seq}")

    def save(self) -> None:
        """For the next agent."""
        for meter in self._meters.values():
            if not meter.lock.locked():
                meter.save()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._outgoing.run)
            await self._keep_looking()

    async def _keep_looking(self) -> NoReturn:
        while True:
            if not (self._young or self._meters):
                self._has_work.clear()
                await self._has_work.wait()
            await next_tick(_TICK_S)
            for running in [each for each in self._young.values() if abs(time.time() - each.at) >= _TICK_S]:
                del self._young[running.seq]
                if running.seq not in self._meters and (
                    identity := self._table.running_identity(running.seq)
                ):
                    self._begin(running, identity)
            now = time.monotonic()
            if now >= self._look_at:
                await self._look({seq: it for seq, it in self._meters.items() if now >= it.look_at}, now)
            if self._meters and now >= self._report_at:
                self._report_at = now + _pause_s(min(it.age_s for it in self._meters.values()), _REPORTS_S)
                self._outgoing.set_running([it.measured() for it in self._meters.values()], self._devices)

    def _begin(self, running: Running, identity: Identity) -> Meter:
        seq, now = running.seq, time.monotonic()
        meter = Meter(running, identity, f"{self._folder}/{seq}", Tally(running.at, running.pid))
        meter.store_at = now + _STORES_S[0]
        if seq in self._saved:
            meter.load()
        self._meters[seq] = meter
        self._has_work.set()
        self._report_at = min(self._report_at, now + _REPORTS_S[0])
        return meter

    async def _look(self, due: dict[int, Meter], now: float) -> None:
        targets = {seq: target for seq, meter in due.items() if (target := meter.target)} if LINUX else {}
        found, cost_s = await in_thread(_timed, lambda: self._scanner.read(targets)) if targets else ({}, 0.0)
        self._look_at = now + cost_s / _LOAD
        for seq, meter in due.items():
            if seq not in self._meters:
                continue
            meter.look_at = now + _pause_s(meter.age_s, _LOOKS_S)
            meter.tally.add(time.time(), found.get(seq))
            staged = meter.identity.staged
            if LINUX and staged and staged.container and not meter.target and now >= meter.inspect_at:
                meter.inspect_at = now + _pause_s(10 * meter.age_s, _INSPECTS_S)
                self._tasks.start_soon(meter.find_container, staged.container)
            await meter.read_metrics(meter.running.metrics_file)
            if seq in self._meters and (now >= meter.store_at or meter.metrics.can_free):
                meter.store_at = now + _pause_s(meter.age_s, _STORES_S)
                await self._store(meter)

    async def _store(self, meter: Meter) -> anyio.Event:
        """On the node at once, and in the cluster when the event is set."""
        async with meter.lock:
            self._saved.add(meter.running.seq)
            stored = self._outgoing.add(meter.history())
            if meter.save() and meter.metrics.can_free:
                await in_thread(meter.metrics.free, meter.running.metrics_file)
        return stored

    def _finish_later(self, exited: Exited) -> None:
        if exited.seq not in self._finishing:
            self._finishing.add(exited.seq)
            self._tasks.start_soon(self._finish, exited)

    async def _finish(self, exited: Exited) -> None:
        await self._resumed.wait()
        seq = exited.seq
        if seq not in self._meters and (identity := self._table.running_identity(seq)):
            self._begin(Running(seq, exited.started_at or exited.at), identity)
        if meter := self._meters.pop(seq, None):
            await meter.read_metrics(exited.metrics_file, final=True)
            meter.tally.add_last_peak(exited.usage)
            usage = meter.tally.usage(exited.usage, misses_orphans=meter.running.in_sandbox)
            exited = replace(exited, usage=usage, metrics=meter.last_values)
            if len(meter.tally.samples) > 1 or meter.last_values or seq in self._saved:
                stored = await self._store(meter)
                with anyio.move_on_after(_LAST_HISTORY_S if self._outgoing.is_flowing else 0):
                    await stored.wait()
        self._finishing.remove(seq)
        self._pass_on([exited])


def _timed(work: Callable[[], _T]) -> tuple[_T, float]:
    began = time.thread_time()
    return work(), time.thread_time() - began
