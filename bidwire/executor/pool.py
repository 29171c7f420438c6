"""Starts workers as the backlog grows, and lets them go. It runs in one event loop."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable

from bidwire.client.async_client import AsyncClient, AsyncJob
from bidwire.client.requirements_upload import upload_requirements
from bidwire.client.streams import OUTAGES
from bidwire.executor.backlog import Backlog, Call
from bidwire.executor.delivery import Delivery
from bidwire.executor.dispatch import Dispatch
from bidwire.executor.errors import BrokenExecutorError
from bidwire.executor.making_way import LEAST_USE, watch_others
from bidwire.executor.pickling import last_words, remote_traceback
from bidwire.executor.slot import Slot
from bidwire.executor.worker import Worker, WorkerGone
from bidwire.executor.worker_job import PYTHON, WorkerJob
from bidwire_shared.errors import BidwireError
from bidwire_shared.model.job import JobSpec

_log = logging.getLogger("bidwire")
# So many workers may be queued, or as many as have started if that is more.
_MOST_QUEUED = 8
# A queued worker keeps its place through so long a pause in the calls.
_WITHDRAW_S = 1.0
_REVIEW_S = 0.25
_EXPLAIN_S = 5.0
_AFTER_MISHAP_S = 1.0
# While other workers run, no further one is tried for so long after one could not start.
_AFTER_FAILURE_S = 60.0
_FAILED = BrokenExecutorError("the executor has failed", "system")


class Pool:
    """`opening` is what each worker is sent first."""

    def __init__(
        self, job: WorkerJob, max_workers: int, opening: bytes, backlog: Backlog, delivery: Delivery
    ) -> None:
        self._job, self._max_workers, self._opening = job, max_workers, opening
        self._backlog, self._delivery = backlog, delivery
        self._slots: list[Slot] = []
        self._dispatch = Dispatch(
            job, backlog, delivery, lambda: len(self._in("starting", "ready")), self.wake
        )
        self._changed = asyncio.Event()
        self._uploaded: JobSpec | None = None
        self._uploading = asyncio.Lock()
        self._failure: BrokenExecutorError | None = None
        self._grows_at = self._needed_at = 0.0
        self._said: set[str] = set()

    def wake(self) -> None:
        """The backlog has changed."""
        self._changed.set()

    async def run(self, client: AsyncClient, temporary: bool, started: Callable[[], None]) -> None:
        """Until the backlog is closed and done, or broken. A `temporary` cluster gets no further node."""
        self._client, self._temporary = client, temporary
        await client.jobs(limit=1)  # A cluster that is not there is an error now, and an outage later.
        await self._spec()
        started()
        async with asyncio.TaskGroup() as self._tasks:
            by_gpu = bool(self._job.spec.resources.gpu_count)
            watching = self._tasks.create_task(watch_others(client, by_gpu, self._make_way))
            while self._review():
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REVIEW_S if self._slots or self._backlog else None):
                        await self._changed.wait()
            watching.cancel()

    def _review(self) -> bool:
        """Gives whether there is more to do."""
        backlog, now = self._backlog, time.monotonic()
        backlog.drop_cancelled()
        if self._failure and not self._in("starting", "ready"):
            self._delivery.fail(backlog.abandon(self._failure), self._failure)
        if backlog.broken:
            self._stop(self._in("queued", "starting", "ready"))
            return False
        # In this order, since no call is added once it is closed.
        is_closed, waiting = backlog.closed, len(backlog)
        idle = [slot.wake for slot in self._slots if slot.wake]
        for wake in idle if is_closed else idle[:waiting]:
            if not wake.done():
                wake.set_result(None)
        if waiting:
            self._needed_at = now
            self._grow(waiting - len(idle), now)
        elif is_closed:
            self._stop(self._in("queued", "starting"))
        elif now > self._needed_at + _WITHDRAW_S:
            self._stop(self._in("queued"))
        return bool(self._slots or waiting or not is_closed)

    def _in(self, *phases: str) -> list[Slot]:
        return [slot for slot in self._slots if slot.phase in phases]

    def _grow(self, unserved: int, now: float) -> None:
        if now < self._grows_at:
            return
        queued, starting, ready = (len(self._in(phase)) for phase in ("queued", "starting", "ready"))
        room = min(self._max_workers - len(self._slots), max(_MOST_QUEUED, starting + ready) - queued)
        for _ in range(min(unserved - queued - starting, room)):
            self._slots.append(slot := Slot())
            slot.task = self._tasks.create_task(self._keep(slot))
            slot.task.add_done_callback(lambda _, slot=slot: self._forget(slot))  # type: ignore[misc]

    def _make_way(self, most: int) -> bool:
        now = time.monotonic()
        going = [slot for slot in self._in("ready") if now >= slot.may_go_at and not slot.is_going][:most]
        for slot in going:
            slot.is_going = True
        return bool(going)

    def _stop(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.phase = "leaving"
            # One whose job is on its way must first learn the id, to cancel it.
            if slot.task and slot.job:
                slot.task.cancel()

    def _forget(self, slot: Slot) -> None:
        self._slots.remove(slot)
        if not self._slots and not self._backlog:
            self._uploaded = None  # The cluster keeps an upload only for a while after its last job.
        self.wake()

    async def _spec(self) -> JobSpec:
        async with self._uploading:
            if not self._uploaded:
                client = self._client
                [spec] = await upload_requirements(
                    client._channel, [self._job.spec], client._on_transfer, PYTHON
                )
                self._uploaded = await client.upload(spec)
            return self._uploaded

    async def _keep(self, slot: Slot) -> None:
        """One worker's life."""
        try:
            slot.job = await self._client.submit(await self._spec())
        except BidwireError as error:
            self._could_not_start(slot, WorkerGone(error.message, mishap=error.code in OUTAGES))
            return
        worker, calls = Worker(slot.job, self._delivery.show), deque[Call]()
        try:
            if slot.phase == "queued" and await self._start(slot, worker):
                await self._dispatch.serve(slot, worker, calls)
                slot.phase, self._failure, self._grows_at = "leaving", None, 0
                self.wake()
                await worker.retire(self._job.spec.kill_grace_s)
        except BidwireError as error:
            gone = await worker.why_gone(error)
            if slot.phase == "ready":
                self._dispatch.lose(list(calls), gone)
                calls.clear()
            else:
                self._could_not_start(slot, gone)
        finally:
            if slot.phase == "ready":
                self._failure, self._grows_at = None, 0  # There is room where a worker did start.
            slot.phase = "leaving"
            self._delivery.fail(list(calls), self._backlog.broken or _FAILED)
            self.wake()
            await worker.close()

    async def _start(self, slot: Slot, worker: Worker) -> bool:
        if (why := worker.job.never_fits) and self._temporary:
            self._could_not_start(slot, WorkerGone(f"this machine cannot run it: {why}", mishap=False))
            return False
        explaining = asyncio.create_task(self._explain(slot, worker.job))
        try:
            await worker.connect()
        finally:
            explaining.cancel()
        slot.phase, connected_at = "starting", time.monotonic()
        self.wake()
        await worker.write(self._opening)
        if isinstance(outcome := (await worker.receive()).outcomes[0], tuple):
            gone = WorkerGone(f"the initializer failed in {worker.name}: {last_words(outcome[1])}", False)
            gone.__cause__ = remote_traceback(outcome[1], worker.name)
            self._could_not_start(slot, gone)
            await worker.retire(self._job.spec.kill_grace_s)
            return False
        slot.phase, slot.may_go_at = "ready", connected_at + LEAST_USE * (time.monotonic() - connected_at)
        return True

    async def _explain(self, slot: Slot, job: AsyncJob) -> None:
        """Why nothing happens, if nothing does."""
        await asyncio.sleep(0 if job.never_fits else _EXPLAIN_S)
        if slot is self._slots[0] and not self._in("starting", "ready"):
            with contextlib.suppress(BidwireError):
                if why := job.never_fits or (await job.status(limit=0)).reason:
                    _log.warning("bidwire: the calls wait for a worker, job %s: %s", job.id, why)

    def _could_not_start(self, slot: Slot, gone: WorkerGone) -> None:
        if slot.phase == "leaving":
            return
        slot.phase, now = "leaving", time.monotonic()
        is_news = now >= self._grows_at
        self._grows_at = max(self._grows_at, now + (_AFTER_MISHAP_S if gone.mishap else _AFTER_FAILURE_S))
        if not gone.mishap:
            self._failure = BrokenExecutorError(f"a worker could not start: {gone}", "start_failed")
            self._failure.__cause__ = gone.__cause__
        if is_news and (gone.mishap or self._in("ready")) and str(gone) not in self._said:
            self._said.add(str(gone))
            _log.warning("bidwire: a worker could not start, and another will be tried: %s", gone)
        self.wake()
