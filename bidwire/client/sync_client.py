"""The client for ordinary programs: each call is `AsyncClient`'s, run on a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from datetime import datetime
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar, cast, overload

import uvloop

from bidwire.client.arguments import JobSource, Tasks, several
from bidwire.client.async_client import PATIENCE_S, AsyncClient, AsyncJob, Cluster
from bidwire.client.cluster_calls import Period
from bidwire.client.forwarding import AsyncForward
from bidwire.client.job_handle import Handle, JobRef
from bidwire.client.streams import AsyncStream
from bidwire.client.sync_streams import Forward, Stream
from bidwire.client.waiting import OnProgress
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.node_views import UsageView
from bidwire_shared.protocol.owner_views import OwnerUsage
from bidwire_shared.protocol.views import JobSummary
from bidwire_shared.transport.address import Address

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_CLOSED = "this client is closed: make a new one"


def _blocking(
    method: Callable[Concatenate[Any, Arguments], Awaitable[Result]],
) -> Callable[Concatenate[Any, Arguments], Result]:
    """A method of `AsyncClient` or `AsyncJob`, as one of `Client` or `Job` with the same arguments."""

    @wraps(method)
    def call(self: "Client | Job", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._call(partial(method, self._twin, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, Arguments], AsyncGenerator[Result, None]],
) -> Callable[Concatenate[Any, Arguments], Iterator[Result]]:
    @wraps(method)
    def call(self: "Client | Job", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        items = method(self._twin, *args, **kwargs)
        return iter(lambda: self._call(lambda: anext(items, None)), None)

    return call


def _streaming(
    method: Callable[Concatenate[Any, Arguments], Awaitable[AsyncStream]],
) -> Callable[Concatenate[Any, Arguments], Stream]:
    @wraps(method)
    def call(self: "Client | Job", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Stream:
        return Stream(self._call(partial(method, self._twin, *args, **kwargs)), self._call)

    return call


def _forwarding(
    method: Callable[Concatenate[Any, Arguments], Awaitable[AsyncForward]],
) -> Callable[Concatenate[Any, Arguments], Forward]:
    @wraps(method)
    def call(self: "Client | Job", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Forward:
        return Forward(self._call(partial(method, self._twin, *args, **kwargs)), self._call)

    return call


class Job(Handle["Client"]):
    """The client's calls, with the job filled in."""

    status = _blocking(AsyncJob.status)
    wait = _blocking(AsyncJob.wait)
    watch = _iterating(AsyncJob.watch)
    logs = _iterating(AsyncJob.logs)
    stdout = _blocking(AsyncJob.stdout)
    get = _blocking(AsyncJob.get)
    cancel = _blocking(AsyncJob.cancel)
    share = _blocking(AsyncJob.share)
    rm = _blocking(AsyncJob.rm)
    retry = _blocking(AsyncJob.retry)
    update = _blocking(AsyncJob.update)
    get_code = _blocking(AsyncJob.get_code)
    scale = _blocking(AsyncJob.scale)
    why = _blocking(AsyncJob.why)
    series = _blocking(AsyncJob.series)
    exec = _streaming(AsyncJob.exec)
    attach = _streaming(AsyncJob.attach)
    connect = _streaming(AsyncJob.connect)
    forward = _forwarding(AsyncJob.forward)
    cp = _blocking(AsyncJob.cp)

    def rerun(
        self, command: str | Sequence[str] | None = None, /, *, tasks: Tasks = None, **fields: Any
    ) -> "Job":
        return self.client.rerun(self, command, tasks=tasks, **fields)

    @property
    def _twin(self) -> AsyncJob:
        return AsyncJob(self.client._twin, self.id)

    def _call(self, call: Callable[[], Awaitable[Result]]) -> Result:
        return self.client._call(call)


class _Usage(Protocol):
    @overload
    def __call__(
        self,
        *,
        since: datetime | None = ...,
        until: datetime | None = ...,
        by: Period = ...,
        pool: str | None = ...,
    ) -> list[UsageView]: ...

    @overload
    def __call__(
        self,
        *,
        since: datetime | None = ...,
        until: datetime | None = ...,
        by: Literal["owner"],
        pool: str | None = ...,
    ) -> list[OwnerUsage]: ...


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
        on_transfer: Callable[[int, int, str], None] = lambda *_: None,
    ) -> None:
        self._twin = AsyncClient(
            url,
            credentials=credentials,
            prefix=prefix,
            patience_s=patience_s,
            on_outage=on_outage,
            on_transfer=on_transfer,
        )
        # anyio's `BlockingPortal` does the same, at more than twice the CPU for each call.
        self._loop, stop = uvloop.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._twin, stop), name="bidwire-client", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stop.set)
        self._pid, self._closing = os.getpid(), threading.Lock()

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
        return self._handle(self._call(partial(self._twin.submit, job, **fields)))

    def shell(self, **fields: Any) -> Job:
        return self._handle(self._call(partial(self._twin.shell, **fields)))

    def submit_many(self, jobs: Iterable[JobSource]) -> list[Job]:
        # A generator runs here, since it may itself call this client.
        jobs = several(jobs, "submit")
        return [self._handle(job) for job in self._call(partial(self._twin.submit_many, jobs))]

    def job(self, job: JobRef) -> Job:
        return self._handle(self._call(partial(self._twin.job, job)))

    def update(self, job: JobRef, **fields: Any) -> Job:
        return self._handle(self._call(partial(self._twin.update, job, **fields)))

    def rerun(
        self,
        job: JobRef,
        command: str | Sequence[str] | None = None,
        /,
        *,
        tasks: Tasks = None,
        **fields: Any,
    ) -> Job:
        return self._handle(self._call(partial(self._twin.rerun, job, command, tasks=tasks, **fields)))

    def wait_many(
        self,
        jobs: Iterable[JobRef],
        timeout: float | None = None,
        *,
        tasks: Tasks = None,
        on_progress: OnProgress | None = None,
    ) -> list[JobSummary]:
        jobs = several(jobs, "wait")
        return self._call(partial(self._twin.wait_many, jobs, timeout, tasks=tasks, on_progress=on_progress))

    upload = _blocking(AsyncClient.upload)
    jobs = _blocking(AsyncClient.jobs)
    status = _blocking(AsyncClient.status)
    wait = _blocking(AsyncClient.wait)
    watch = _iterating(AsyncClient.watch)
    cancel = _blocking(AsyncClient.cancel)
    cancel_many = _blocking(AsyncClient.cancel_many)
    cancel_all = _blocking(AsyncClient.cancel_all)
    share = _blocking(AsyncClient.share)
    retry = _blocking(AsyncClient.retry)
    spec = _blocking(AsyncClient.spec)
    scale = _blocking(AsyncClient.scale)
    logs = _iterating(AsyncClient.logs)
    stdout = _blocking(AsyncClient.stdout)
    get = _blocking(AsyncClient.get)
    get_code = _blocking(AsyncClient.get_code)
    rm = _blocking(AsyncClient.rm)
    storage = _blocking(AsyncClient.storage)
    why = _blocking(AsyncClient.why)
    series = _blocking(AsyncClient.series)
    exec = _streaming(AsyncClient.exec)
    attach = _streaming(AsyncClient.attach)
    connect = _streaming(AsyncClient.connect)
    forward = _forwarding(AsyncClient.forward)
    cp = _blocking(AsyncClient.cp)
    bids = _iterating(AsyncClient.bids)
    nodes = _blocking(AsyncClient.nodes)
    pools = _blocking(AsyncClient.pools)
    users = _blocking(AsyncClient.users)
    # The wrapper's type would keep only the first overload.
    usage = cast(_Usage, _blocking(AsyncClient.usage))
    plan = _blocking(AsyncClient.plan)
    drain = _blocking(AsyncClient.drain)
    resume = _blocking(AsyncClient.resume)
    label = _blocking(AsyncClient.label)
    forget = _blocking(AsyncClient.forget)
    audit = _blocking(AsyncClient.audit)
    doctor = _blocking(AsyncClient.doctor)
    secret_set = _blocking(AsyncClient.secret_set)
    secret_list = _blocking(AsyncClient.secret_list)
    secret_rm = _blocking(AsyncClient.secret_rm)

    def _handle(self, job: AsyncJob) -> Job:
        return Job(self, job.id, job.never_fits, job.no_room)

    def _call(self, call: Callable[[], Awaitable[Result]]) -> Result:
        # Each of these refusals stands in for a hang.
        if os.getpid() != self._pid:
            raise ClusterError("a client does not survive a fork: make a new one in this process", "closed")
        if threading.current_thread() is self._thread:
            raise ClusterError("a callback cannot use the client that called it: use another one", "closed")
        with self._closing:
            if not self._stop.alive:
                raise ClusterError(_CLOSED, "closed")
            future = asyncio.run_coroutine_threadsafe(_outcome(call), self._loop)
        try:
            outcome = future.result()
        except CancelledError:
            raise ClusterError(_CLOSED, "closed") from None
        finally:
            future.cancel()  # After Ctrl-C the call must not go on behind the caller's back.
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


async def _outcome(call: Callable[[], Awaitable[Result]]) -> Result | BaseException:
    try:
        return await call()
    except (SystemExit, KeyboardInterrupt) as error:  # A callback's would end the loop.
        return error


def _serve(loop: asyncio.AbstractEventLoop, twin: AsyncClient, stop: asyncio.Event) -> None:
    async def until_stopped() -> None:
        async with twin:
            await stop.wait()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(until_stopped())
