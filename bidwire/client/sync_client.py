"""The client for ordinary programs: each call is `AsyncClient`'s, run on a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import uvloop

from bidwire.client.arguments import JobSource, Tasks, several
from bidwire.client.async_client import (
    BID_HISTORY,
    PATIENCE_S,
    RESULTS,
    AsyncClient,
    AsyncJob,
    Cluster,
    Folder,
    JobRef,
    Period,
)
from bidwire.client.log_reader import Attempt, LogPiece
from bidwire.client.waiting import OnProgress
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import JobSpec, TaskState
from bidwire_shared.protocol.views import (
    BidEvent,
    Change,
    Explanation,
    JobStatus,
    JobSummary,
    NodeView,
    PoolView,
    Storage,
    UsageView,
)
from bidwire_shared.transport.address import Address

Result = TypeVar("Result")

_CLOSED = "this client is closed: make a new one"


@dataclass(frozen=True)
class Job:
    """A job's handle. `never_fits` says why no known node or pool could ever take it, if so.

    `no_room` says why its results would have to wait on their nodes, if the cluster's store is full.
    """

    client: "Client" = field(repr=False, compare=False)
    id: str
    never_fits: str | None = field(default=None, compare=False)
    no_room: str | None = field(default=None, compare=False)

    def status(self, *, tasks: Tasks = None, limit: int | None = None) -> JobStatus:
        return self.client.status(self, tasks=tasks, limit=limit)

    def wait(self, timeout: float | None = None, *, tasks: Tasks = None) -> JobStatus:
        return self.client.wait(self, timeout, tasks=tasks)

    def watch(self, *, tasks: Tasks = None, limit: int | None = None) -> Iterator[JobStatus]:
        return self.client.watch(self, tasks=tasks, limit=limit)

    def logs(
        self, *, task: int | None = None, attempt: Attempt = None, follow: bool = False
    ) -> Iterator[LogPiece]:
        return self.client.logs(self, task=task, attempt=attempt, follow=follow)

    def stdout(self, task: int = 0) -> bytes:
        return self.client.stdout(self, task)

    def get(
        self,
        folder: Folder = RESULTS,
        *,
        tasks: Tasks = None,
        attempt: int | None = None,
        force: bool = False,
    ) -> list[Path]:
        return self.client.get(self, folder, tasks=tasks, attempt=attempt, force=force)

    def rm(self) -> None:
        self.client.rm(self)

    def cancel(self, *, tasks: Tasks = None) -> Change:
        return self.client.cancel(self, tasks=tasks)

    def retry(self, *, tasks: Tasks = None) -> Change:
        return self.client.retry(self, tasks=tasks)

    def scale(self, count: int) -> Change:
        return self.client.scale(self, count)

    def why(self, *, node: str | None = None) -> Explanation:
        return self.client.why(self, node=node)


AnyJob = str | Job | JobSummary


class Client:
    """`AsyncClient` with blocking calls. Threads may share one, and it works inside a running loop."""

    def __init__(
        self,
        url: str | Address | Cluster | None = None,
        *,
        credentials: str | None = None,
        prefix: str | None = None,
        patience_s: float = PATIENCE_S,
        on_outage: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._twin = AsyncClient(
            url, credentials=credentials, prefix=prefix, patience_s=patience_s, on_outage=on_outage
        )
        self._loop, stop = uvloop.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._twin, stop), name="bidwire-client", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stop.set)
        self._pid = os.getpid()
        self._closing = threading.Lock()

    @property
    def identity(self) -> str:
        return self._twin.identity

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._closing:
            self._stop()
        self._thread.join()

    def submit(self, job: JobSource | None = None, /, **fields: Any) -> Job:
        return self._handle(self._call(self._twin.submit(job, **fields)))

    def submit_many(self, jobs: Iterable[JobSource]) -> list[Job]:
        # A generator runs here, since it may itself call this client.
        jobs = several(jobs, "submit")
        return [self._handle(job) for job in self._call(self._twin.submit_many(jobs))]

    def upload(self, job: JobSource | None = None, /, **fields: Any) -> JobSpec:
        return self._call(self._twin.upload(job, **fields))

    def job(self, job: AnyJob) -> Job:
        return self._handle(self._call(self._twin.job(self._ref(job))))

    def jobs(self, *, limit: int | None = None, states: Iterable[TaskState] = ()) -> list[JobSummary]:
        return self._call(self._twin.jobs(limit=limit, states=states))

    def status(self, job: AnyJob, *, tasks: Tasks = None, limit: int | None = None) -> JobStatus:
        return self._call(self._twin.status(self._ref(job), tasks=tasks, limit=limit))

    def wait(self, job: AnyJob, timeout: float | None = None, *, tasks: Tasks = None) -> JobStatus:
        return self._call(self._twin.wait(self._ref(job), timeout, tasks=tasks))

    def wait_many(
        self,
        jobs: Iterable[AnyJob],
        timeout: float | None = None,
        *,
        tasks: Tasks = None,
        on_progress: OnProgress | None = None,
    ) -> list[JobSummary]:
        refs = [self._ref(job) for job in several(jobs, "wait")]
        return self._call(self._twin.wait_many(refs, timeout, tasks=tasks, on_progress=on_progress))

    def watch(self, job: AnyJob, *, tasks: Tasks = None, limit: int | None = None) -> Iterator[JobStatus]:
        return self._iterate(self._twin.watch(self._ref(job), tasks=tasks, limit=limit))

    def cancel(self, job: AnyJob, *, tasks: Tasks = None) -> Change:
        return self._call(self._twin.cancel(self._ref(job), tasks=tasks))

    def retry(self, job: AnyJob, *, tasks: Tasks = None) -> Change:
        return self._call(self._twin.retry(self._ref(job), tasks=tasks))

    def scale(self, job: AnyJob, count: int) -> Change:
        return self._call(self._twin.scale(self._ref(job), count))

    def logs(
        self, job: AnyJob, *, task: int | None = None, attempt: Attempt = None, follow: bool = False
    ) -> Iterator[LogPiece]:
        return self._iterate(self._twin.logs(self._ref(job), task=task, attempt=attempt, follow=follow))

    def stdout(self, job: AnyJob, task: int = 0) -> bytes:
        return self._call(self._twin.stdout(self._ref(job), task))

    def get(
        self,
        job: AnyJob,
        folder: Folder = RESULTS,
        *,
        tasks: Tasks = None,
        attempt: int | None = None,
        force: bool = False,
    ) -> list[Path]:
        return self._call(self._twin.get(self._ref(job), folder, tasks=tasks, attempt=attempt, force=force))

    def rm(self, *jobs: AnyJob) -> list[JobSummary]:
        return self._call(self._twin.rm(*map(self._ref, jobs)))

    def storage(self) -> Storage:
        return self._call(self._twin.storage())

    def why(self, job: AnyJob, *, node: str | None = None) -> Explanation:
        return self._call(self._twin.why(self._ref(job), node=node))

    def bids(
        self,
        *,
        job: AnyJob | None = None,
        node: str | None = None,
        last: int = BID_HISTORY,
        follow: bool = False,
    ) -> Iterator[BidEvent]:
        ref = None if job is None else self._ref(job)
        return self._iterate(self._twin.bids(job=ref, node=node, last=last, follow=follow))

    def nodes(self) -> list[NodeView]:
        return self._call(self._twin.nodes())

    def pools(self) -> list[PoolView]:
        return self._call(self._twin.pools())

    def usage(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        by: Period = "all",
        pool: str | None = None,
    ) -> list[UsageView]:
        return self._call(self._twin.usage(since=since, until=until, by=by, pool=pool))

    def drain(self, node: str, *, evict: bool = False) -> NodeView:
        return self._call(self._twin.drain(node, evict=evict))

    def resume(self, node: str) -> NodeView:
        return self._call(self._twin.resume(node))

    def _handle(self, job: AsyncJob) -> Job:
        return Job(self, job.id, job.never_fits, job.no_room)

    def _ref(self, job: AnyJob) -> JobRef:
        return AsyncJob(self._twin, job.id) if isinstance(job, Job) else job

    def _call(self, call: Coroutine[Any, Any, Result]) -> Result:
        errand = _Errand(call)
        with self._closing:
            if obstacle := self._obstacle():
                call.close()
                raise ClusterError(obstacle, "closed")
            self._loop.call_soon_threadsafe(errand.start, self._loop)
        try:
            errand.pending.acquire()
        except BaseException:  # After Ctrl-C the call must not go on behind the caller's back.
            with self._closing:
                if self._stop.alive:
                    self._loop.call_soon_threadsafe(errand.cancel)
            raise
        return errand.outcome()

    def _obstacle(self) -> str | None:
        """Why a call would hang."""
        if not self._stop.alive:
            return _CLOSED
        if os.getpid() != self._pid:
            return "a client does not survive a fork: make a new one in this process"
        if threading.current_thread() is self._thread:
            return "a callback cannot use the client that called it: use another one"
        return None

    def _iterate(self, items: AsyncGenerator[Result, None]) -> Iterator[Result]:
        async def step() -> Result | None:
            return await anext(items, None)

        return iter(lambda: self._call(step()), None)


class _Errand(Generic[Result]):
    """One call on its way to the client's thread and back.

    `run_coroutine_threadsafe` takes two futures, a condition and two more turns of the loop for the same.
    """

    def __init__(self, call: Coroutine[Any, Any, Result]) -> None:
        self._call = call
        self._error: BaseException | None = None
        self.pending = threading.Lock()
        self.pending.acquire()

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._task = loop.create_task(self._run())

    def cancel(self) -> None:
        self._task.cancel()

    def outcome(self) -> Result:
        if self._error is not None:
            raise self._error
        return self._result

    async def _run(self) -> None:
        try:
            self._result = await self._call
        except asyncio.CancelledError:
            self._error = ClusterError(_CLOSED, "closed")
        except BaseException as error:  # Also a callback's `sys.exit`, which would end the thread.
            self._error = error
        self.pending.release()


def _serve(loop: asyncio.AbstractEventLoop, twin: AsyncClient, stop: asyncio.Event) -> None:
    async def until_stopped() -> None:
        async with twin:
            await stop.wait()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(until_stopped())
