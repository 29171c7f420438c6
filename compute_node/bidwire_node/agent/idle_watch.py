"""Ends a task with an `idle_timeout` once it has had no client and no GPU use for that long."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from bidwire_node.agent.attempt_table import AttemptTable
from bidwire_node.events import ExitOverride
from bidwire_node.keeper.call_link import call_keeper
from bidwire_node.keeper.protocol import TIMED_OUT
from bidwire_node.keeper.streams.calls import Say
from bidwire_shared.model.units import format_duration
from bidwire_shared.runtime.ticks import next_tick

_LOOK_S = 1.0
# Before the end, unless that is more than half of the timeout.
_WARNING_S = 600.0


class IdleWatch:
    """`in_use` gives the attempts that have had a client or used a GPU since its last call.

    Only what this agent has seen counts, so a restart starts the time again.
    """

    def __init__(
        self,
        state_dir: Path,
        table: AttemptTable,
        in_use: Callable[[], set[int]],
        put: Callable[[ExitOverride], None],
    ) -> None:
        self._state_dir, self._table, self._in_use, self._put = state_dir, table, in_use, put
        self._idle_since: dict[int, float] = {}
        self._ends_at: dict[int, float] = {}

    async def run(self) -> NoReturn:
        while True:
            await next_tick(_LOOK_S)
            for warning in self.look(time.monotonic()):
                with contextlib.suppress(OSError):
                    async with call_keeper(self._state_dir, warning) as call:
                        await call.answer()

    def look(self, now: float) -> list[Say]:
        in_use, warnings = self._in_use(), []
        idle = {
            seq: limit_s
            for seq, held in self._table.attempts.items()
            if (limit_s := held.identity.idle_timeout_s) and held.phase == "running" and seq not in in_use
        }
        self._idle_since = {seq: self._idle_since.get(seq, now) for seq in idle}
        self._ends_at = {seq: at for seq, at in self._ends_at.items() if seq in idle}
        for seq, limit_s in idle.items():
            notice_s = min(_WARNING_S, limit_s / 2)
            if seq not in self._ends_at and now >= self._idle_since[seq] + limit_s - notice_s:
                self._ends_at[seq] = now + notice_s
                when = f"it ends in {format_duration(notice_s)}, unless that changes"
                warnings.append(Say(seq, f"this task has no client and uses no GPU: {when}"))
            elif seq in self._ends_at and now >= self._ends_at[seq]:
                error = (
                    f"ended after {format_duration(limit_s)} with no client and no GPU use (--idle-timeout)"
                )
                self._put(ExitOverride(seq, TIMED_OUT, error))
        return warnings
