"""The calls that wait for a worker. Any thread adds to them, and the executor's loop takes them."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from dataclasses import dataclass
from typing import Any

from bidwire.executor.errors import BrokenExecutorError, copy_of

# Calls are pickled when they are submitted, so without it a loop over one large array would fill the memory.
MAX_WAITING_BYTES = 2**30
_MAX_BATCH_BYTES = 2**20


@dataclass(slots=True)
class Call:
    """`size` leaves out a function that it shares with the call before. A call with `losses` is running."""

    future: Future[Any]
    function: bytes
    arguments: bytes
    size: int
    losses: int = 0


class Backlog:
    """Once it is `closed` it takes no new call, and once it is `cancelling` it starts none."""

    def __init__(self) -> None:
        self.closed = self.cancelling = False
        self.broken: BrokenExecutorError | None = None
        self._calls: deque[Call] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._calls)

    def check_open(self) -> None:
        if self.broken:
            raise copy_of(self.broken)
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, call: Call) -> None:
        """Waits while it is full."""
        with self._changed:
            while self._bytes > MAX_WAITING_BYTES and not self.closed:
                self._changed.wait()
            self.check_open()
            self._calls.append(call)
            self._bytes += call.size

    def take(self, most: int) -> list[Call]:
        """Their futures are running from now on. A call that was lost goes alone, as it may be the cause."""
        taken: list[Call] = []
        with self._changed:
            full_at = self._bytes - _MAX_BATCH_BYTES
            while self._calls and len(taken) < most and not (taken and self._bytes < full_at):
                if self._calls[0].losses:
                    taken = taken or [self._pop()]
                    break
                if (call := self._pop()).future.set_running_or_notify_cancel():
                    taken.append(call)
            self._changed.notify_all()
        return taken

    def put_back(self, calls: list[Call]) -> list[Call]:
        """At the front. Gives those that are to be cancelled instead."""
        for call in calls:
            if not call.losses:
                # It has not started after all, so `cancel` is to work. A future has no method for that.
                call.future._state = PENDING
        with self._changed:
            self._calls.extendleft(reversed(calls))
            self._bytes += sum(call.size for call in calls)
            return self._remove_unstarted() if self.cancelling else []

    def drop_cancelled(self) -> None:
        """Those at the front, so that no worker is waited for on their account."""
        with self._changed:
            while self._calls and self._calls[0].future.cancelled():
                self._pop().future.set_running_or_notify_cancel()
                self._changed.notify_all()

    def close(self, cancelling: bool) -> list[Call]:
        """Gives the calls that are to be cancelled."""
        with self._changed:
            self.closed, self.cancelling = True, self.cancelling or cancelling
            self._changed.notify_all()
            return self._remove_unstarted() if cancelling else []

    def abandon(self, why: BrokenExecutorError) -> list[Call]:
        """Gives all its calls."""
        with self._changed:
            self.closed, self.broken = True, self.broken or why
            self._changed.notify_all()
            return [self._pop() for _ in range(len(self._calls))]

    def _pop(self) -> Call:
        self._bytes -= (call := self._calls.popleft()).size
        return call

    def _remove_unstarted(self) -> list[Call]:
        unstarted = [call for call in self._calls if not call.losses]
        self._calls = deque(call for call in self._calls if call.losses)
        self._bytes -= sum(call.size for call in unstarted)
        return unstarted


def cancel(calls: Iterable[Call]) -> None:
    for call in calls:
        call.future.cancel()
        # Or `wait` and `as_completed` would never hear of it.
        call.future.set_running_or_notify_cancel()
