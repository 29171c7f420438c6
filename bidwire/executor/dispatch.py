"""Gives a worker batches of the backlog's calls, and decides what becomes of those that it loses."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bidwire.executor.backlog import Backlog, Call
from bidwire.executor.batching import Batching
from bidwire.executor.delivery import Delivery
from bidwire.executor.remote.calls import Answer, Batch
from bidwire.executor.slot import Slot
from bidwire.executor.worker import Worker, WorkerGone
from bidwire.executor.worker_job import WorkerJob
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.units import plural

_log = logging.getLogger("bidwire")


@dataclass
class Dispatch:
    """`_workers` counts those that have started, and `_on_change` tells the pool to look at the backlog."""

    _job: WorkerJob
    _backlog: Backlog
    _delivery: Delivery
    _workers: Callable[[], int]
    _on_change: Callable[[], None]

    async def serve(self, slot: Slot, worker: Worker, calls: deque[Call]) -> None:
        """Until it is to go. `calls` are those that it has not answered."""
        batching, function = Batching(), b""
        answer = asyncio.create_task(worker.receive())
        try:
            while await self._take(slot, batching, calls, answer):
                batch, count, sent_at = Batch([], batching.hand_back_s), 0, time.monotonic()
                for call in calls:
                    batch.calls.append((b"" if call.function == function else call.function, call.arguments))
                    function = call.function
                await worker.send(batch)
                while calls:
                    outcomes, handed_back, busy_s = await answer
                    answer = asyncio.create_task(worker.receive())
                    self._delivery.finish([calls.popleft() for _ in outcomes], outcomes, worker.name)
                    if handed_back:
                        self._put_back([calls.pop() for _ in range(handed_back)][::-1])
                    count += len(outcomes)
                    del outcomes
                batching.ran(count, busy_s, time.monotonic() - sent_at)
        finally:
            slot.wake = None
            if not answer.cancel() and not answer.cancelled():
                answer.exception()

    async def _take(
        self, slot: Slot, batching: Batching, calls: deque[Call], answer: asyncio.Task[Answer]
    ) -> bool:
        """Waits for calls. An idle worker says nothing, so an `answer` is the error with which it went."""
        idle_since = time.monotonic()
        while not answer.done():
            if slot.is_going:
                return False
            is_closed, idle_s = self._backlog.closed, time.monotonic() - idle_since
            batching.waited(idle_s)
            share = math.ceil(len(self._backlog) / self._workers())
            calls += self._backlog.take(min(batching.size, share))
            if calls or (is_closed and not self._backlog) or idle_s >= self._job.idle_s:
                return bool(calls)
            slot.wake = asyncio.Future()
            if self._backlog:
                self._on_change()
            timeout = min(self._job.idle_s - idle_s, 3600)
            either: list[asyncio.Future[Any]] = [slot.wake, answer]
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            slot.wake = None
        raise answer.exception() or ClusterError("it has answered a call that it did not get", "bad_answer")

    def _put_back(self, calls: list[Call]) -> None:
        self._delivery.cancel(self._backlog.put_back(calls))
        self._on_change()

    def lose(self, calls: list[Call], gone: WorkerGone) -> None:
        retries = self._job.retries
        for call in calls:
            call.losses += 1
        if again := [call for call in calls if call.losses <= retries]:
            _log.warning("bidwire: %s will run again: %s", plural(len(again), "call"), gone)
            self._put_back(again)
        how_often = f"{retries + 1} times, and last" if retries else "and retries is 0"
        error = ClusterError(f"the call lost its worker {how_often}: {gone}", "worker_lost")
        self._delivery.fail([call for call in calls if call.losses > retries], error)
