"""Watches detected GPUs while the agent runs, and overrides the exits of the tasks that hold them."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import anyio

from bidwire_node.agent.attempt_table import AttemptTable
from bidwire_node.events import Event, ExitOverride
from bidwire_node.hardware.gpus.outside import sees_host_pids
from bidwire_node.hardware.gpus.owners import Owners
from bidwire_node.hardware.gpus.reading import Reading
from bidwire_node.hardware.gpus.record import write_record
from bidwire_node.hardware.gpus.shares import over_their_share
from bidwire_node.hardware.gpus.use import GpuLook, attribute
from bidwire_node.hardware.gpus.xids import listen
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.protocol import NODE_FAILED, OUT_OF_MEMORY, Exited, Identity, Inventory, Notice
from bidwire_shared.model.resources import Shares
from bidwire_shared.runtime.threads import in_thread

_LOOK_S = 1.0
# A program may die of a GPU's error this long before NVML shows the error.
_LATE_ERROR_S = 2.0
_CROWDED_OUT = "another task held more than its share of their GPU's memory"


class GpuWatch:
    """`changed` is called when the inventory's info may have. Overrides and delayed exits go to `put`."""

    def __init__(
        self,
        state_dir: Path,
        hardware: HardwareInventory,
        table: AttemptTable,
        put: Callable[[Event], None],
        changed: Callable[[], None],
        measured: Callable[[GpuLook], None] = lambda _: None,
    ) -> None:
        self._state_dir, self._hardware, self._table = state_dir, hardware, table
        self._put, self._changed, self._measured = put, changed, measured
        self._record, self._stored_failures = hardware.record, dict(hardware.record.failures)
        self._owners = Owners(state_dir)
        self._heard: SimpleQueue[tuple[int, str]] = SimpleQueue()
        # Failed tasks whose GPUs may yet turn out to be the cause, each with the time of its exit.
        self._delayed: dict[int, tuple[Exited, float]] = {}
        # The devices of tasks that ended since the last look began, whose processes it may list.
        self._left: set[int] = set()
        # When each attempt last had a neighbour that was over its share.
        self._crowded_at: dict[int, float] = {}
        # The attempts that had a process on a GPU at the last look, or that may have had one.
        self.users: set[int] = set()

    def resume(self, inventory: Inventory) -> list[ExitOverride]:
        """The overrides on what an earlier agent left. The inventory must be fresh."""
        overrides = {}
        for kept in inventory.attempts:
            override = self._record.overrides.get(kept.seq)
            if not override and kept.exited and _failed(kept.exited):
                override = self._for_fault(kept.seq, kept.identity.shares, ended=True)
            if override:
                overrides[kept.seq] = override
        self._record.overrides = overrides
        return list(overrides.values())

    def sift(self, notices: Iterable[Notice]) -> list[Notice]:
        """Those that need not wait. A failed task keeps its GPUs until they are known to be sound."""
        passed: list[Notice] = []
        for notice in notices:
            if isinstance(notice, Exited) and (held := self._table.attempts.get(notice.seq)) and held.shares:
                self._left.update(device for device, _ in held.shares)
                if _failed(notice) and notice.seq not in self._record.overrides:
                    self._delayed[notice.seq] = notice, time.monotonic()
                    continue
            passed.append(notice)
        return passed

    async def run(self) -> NoReturn:
        stop = threading.Event()
        arguments = self._hardware.detected, lambda *error: self._heard.put(error), stop
        threading.Thread(target=listen, args=arguments, daemon=True).start()
        try:
            while True:
                await anyio.sleep(_LOOK_S)
                await self._look()
        finally:
            stop.set()

    async def _look(self) -> None:
        self._left.clear()
        before = self._running()
        readings = await in_thread(self._hardware.read)
        held = {device for its in before.values() for device, _ in its.shares}
        pids = {pid for device, its in enumerate(readings) if device in held for pid in _sizes(its)}
        owners = await self._owners.find(pids, before)
        while not self._heard.empty():
            self._hardware.failed(*self._heard.get())
        self.users = {seq for seq, its in before.items() if _may_use(seq, its.shares, readings, owners)}
        shares = {seq: its.shares for seq, its in before.items()}
        self._measured(attribute(shares, readings, owners, sees_host_pids()))
        # A task that started meanwhile would look like someone else's.
        sure = sees_host_pids() and self._running().keys() <= before.keys()
        outsiders = {pid for pid, seq in owners.items() if seq is None and sure}
        self._hardware.judge(readings, self._table.devices_in_use() | self._left, outsiders)
        # First, so that the room that an override frees on a bad card is never offered.
        self._changed()
        overrides = self._over_shares(readings, owners) | self._on_faulty_devices()
        ended = self._settled(readings)
        overrides |= {seq: override for seq in ended if (override := self._for_failure(seq))}
        self._apply(overrides)
        for seq in ended:
            self._put(self._delayed.pop(seq)[0])

    def _running(self) -> dict[int, Identity]:
        attempts = self._table.attempts.values()
        running = (held for held in attempts if held.shares and held.phase == "running")
        return {held.seq: held.identity for held in running}

    def _over_shares(self, readings: list[Reading], owners: dict[int, int | None]) -> dict[int, ExitOverride]:
        overrides, running = {}, self._running()
        self._crowded_at = {seq: at for seq, at in self._crowded_at.items() if seq in running}
        for index, device in enumerate(self._hardware.info.hardware.gpus):
            shares = {seq: milli for seq, its in running.items() for at, milli in its.shares if at == index}
            sizes = _sizes(readings[index])
            # In a container, NVML's pids may be the host's. Then one may match by chance, but hardly all.
            if len(shares) < 2 or not (sees_host_pids() or sizes.keys() <= owners.keys()):
                continue
            over = over_their_share(device, shares, sizes, owners)
            self._crowded_at |= {seq: time.monotonic() for seq in shares if over.keys() - {seq}}
            # With one stopped, the last may be alone on the card.
            staying = shares.keys() - self._record.overrides.keys()
            for seq, error in over.items():
                if seq in staying and len(staying) > 1:
                    overrides[seq] = ExitOverride(seq, OUT_OF_MEMORY, error)
                    staying.remove(seq)
        return overrides

    def _on_faulty_devices(self) -> dict[int, ExitOverride]:
        attempts = (held for held in self._table.attempts.values() if held.phase in ("preparing", "running"))
        found = (self._for_fault(held.seq, held.shares) for held in attempts)
        return {override.seq: override for override in found if override}

    def _for_fault(self, seq: int, shares: Shares, ended: bool = False) -> ExitOverride | None:
        for device, _ in shares:
            if (fault := self._hardware.faults.get(device)) and (fault.fatal or ended):
                error = f"its GPU {self._hardware.info.gpu_ids[device]} is at fault: {fault.reason}"
                return ExitOverride(seq, NODE_FAILED, error, rerun=True)
        return None

    def _settled(self, readings: list[Reading]) -> list[int]:
        """The delayed exits whose GPUs have been read since any error would have shown."""
        settled = []
        for seq, (_, at) in self._delayed.items():
            held = self._table.attempts.get(seq)
            its = [readings[device] for device, _ in (held.shares if held else ()) if device < len(readings)]
            if seq in self._record.overrides or all(reading.at >= at + _LATE_ERROR_S for reading in its):
                settled.append(seq)
        return settled

    def _for_failure(self, seq: int) -> ExitOverride | None:
        if not (held := self._table.attempts.get(seq)):
            return None
        exited, at = self._delayed[seq]
        if override := self._for_fault(seq, held.shares, ended=True):
            return override
        crowded = self._crowded_at.get(seq, 0) >= at - _LATE_ERROR_S
        # With an error of Bidwire's, such as a timeout, the cause is known.
        if crowded and not exited.error and exited.exit_code:
            return ExitOverride(seq, exited.exit_code, _CROWDED_OUT, rerun=True)
        return None

    def _apply(self, overrides: dict[int, ExitOverride]) -> None:
        """An attempt's first override stands. It is stored, since to the keeper it is a mere stop."""
        record = self._record
        new = {seq: override for seq, override in overrides.items() if seq not in record.overrides}
        kept = {seq: override for seq, override in record.overrides.items() if seq in self._table.attempts}
        if new or kept != record.overrides or record.failures != self._stored_failures:
            record.overrides, self._stored_failures = kept | new, dict(record.failures)
            write_record(self._state_dir, record)
        for override in new.values():
            self._put(override)


def _may_use(seq: int, shares: Shares, readings: list[Reading], owners: dict[int, int | None]) -> bool:
    """A process whose owner is not known may be the attempt's, and so may any where NVML lists none."""
    its = [readings[device] for device, _ in shares if device < len(readings)]
    pids = (pid for reading in its for pid in _sizes(reading))
    return any(reading.compute is None for reading in its) or any(
        owners.get(pid, seq) == seq or not sees_host_pids() for pid in pids
    )


def _failed(exited: Exited) -> bool:
    return exited.how == "exited" and exited.exit_code != 0 and exited.started_at is not None


def _sizes(reading: Reading) -> dict[int, int | None]:
    return reading.graphics | (reading.compute or {})
