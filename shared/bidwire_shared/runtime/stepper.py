"""Runs a state machine's steps on the event loop: soon after each event, and at the time that it names."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

Event = TypeVar("Event")
_LONG_STEP_S = 0.02


class Stepper(Generic[Event]):
    """`step` takes the events that have gathered, and returns when to step next, in monotonic time.

    It is called straight from the loop, since waking a task would add to the latency of every event.
    """

    def __init__(self, step: Callable[[list[Event]], float]) -> None:
        self._step = step
        self._loop = asyncio.get_running_loop()
        self._events: list[Event] = []
        self._soon = self._resting = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._stopped: asyncio.Future[NoReturn] = self._loop.create_future()

    def put(self, event: Event) -> None:
        self._events.append(event)
        if not self._soon and not self._resting:
            self._soon = True
            self._loop.call_soon(self._on_soon)

    def step_now(self, events: list[Event]) -> None:
        if self._stopped.done():
            return
        events, self._events = self._events + events, []
        began = time.monotonic()
        try:
            wake_at = self._step(events)
        except Exception as error:
            self._stopped.set_exception(error)
            return
        now = time.monotonic()
        # An answer takes several turns of the loop. After a long step, they get some time to themselves.
        self._resting = now - began > _LONG_STEP_S
        if self._resting or wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = now + (now - began) / 8 if self._resting else wake_at
            self._timer = self._loop.call_later(max(self._timer_at - now, 0.001), self._on_timer)

    async def run(self) -> NoReturn:
        """Raises what a step raised. No step follows that, or a cancellation."""
        await self._stopped

    def stop(self) -> None:
        self._stopped.cancel()

    def _on_soon(self) -> None:
        self._soon = False
        if self._events:
            self.step_now([])

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.step_now([])
