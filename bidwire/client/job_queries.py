"""The client's calls that look at jobs or wait for them, and change nothing."""

from collections.abc import AsyncGenerator, Iterable
from datetime import datetime

from msgspec.structs import replace

from bidwire.client.arguments import (
    Tasks,
    checked_client,
    checked_name,
    epoch_seconds,
    several,
    task_index,
    task_ranges,
    whole_number,
)
from bidwire.client.channel import Channel
from bidwire.client.job_handle import Handle, JobRef, name_of
from bidwire.client.log_reader import Attempt, LogPiece, LogReader, read_stdout
from bidwire.client.waiting import HOLD_S, OnProgress, status_pages, wait_for
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENDED_STATES, MAX_TASK_NODES, MAX_TASKS, TASK_STATES, JobSpec, TaskState
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import BidEvent, BidPage, Explanation
from bidwire_shared.protocol.views import JobPage, JobStatus, JobSummary, ListedJob, Series, TaskView
from bidwire_shared.wire import MAX_AMOUNT

BID_HISTORY = 200


class JobQueries:
    """A part of `AsyncClient`."""

    _channel: Channel

    async def _id(self, job: JobRef) -> str:
        if isinstance(job, Handle):
            return job.id
        return (await self._channel.ask(api.Wait([name_of(job)]), list[JobSummary]))[0].id

    async def jobs(
        self,
        *,
        limit: int | None = None,
        states: Iterable[TaskState] = (),
        name: str | None = None,
        owner: str | None = None,
        since: datetime | None = None,
    ) -> list[ListedJob]:
        """Newest first. `name` may have wildcards, as in a shell."""
        name = None if name is None else checked_name("job", name)
        filters = name, checked_client(owner), epoch_seconds("`since`", since) or 0
        wanted = MAX_AMOUNT if limit is None else whole_number("`limit`", limit, 1, MAX_AMOUNT)
        states = tuple(states)
        if not set(states) <= set(TASK_STATES):
            raise InputError(f"`states` must be a list drawn from {', '.join(TASK_STATES)}")
        found: list[ListedJob] = []
        before = None
        while True:
            request = api.ListJobs(min(wanted - len(found), 1000), before, states, *filters)
            page = await self._channel.ask(request, JobPage)
            found += page.jobs
            before = page.next
            if before is None or len(found) >= wanted:
                return found

    async def status(self, job: JobRef, *, tasks: Tasks = None, limit: int | None = None) -> JobStatus:
        """The job with the first `limit` of the chosen tasks. Without either, that is its first 1,000."""
        return await self._status(name_of(job), task_ranges(tasks), limit, patient=False)

    async def _status(self, job: str, ranges: api.TaskRanges, limit: int | None, patient: bool) -> JobStatus:
        if limit is None:
            limit = MAX_TASKS if ranges else api.STATUS_TASKS
        found: list[TaskView] = []
        limit = whole_number("`limit`", limit, 0, MAX_TASKS)
        async for page in status_pages(self._channel, job, ranges, limit, patient):
            found += page.tasks
        return replace(page, tasks=found)

    async def wait(self, job: JobRef, timeout: float | None = None, *, tasks: Tasks = None) -> JobStatus:
        """The status once the job (or the chosen tasks) has ended, failed or not, or `TimeoutError`."""
        ranges = task_ranges(tasks)
        if ranges is None and timeout is None:
            # One request is enough for a job that ends soon.
            request = api.GetStatus(name_of(job), wait_s=HOLD_S)
            status = await self._channel.ask(request, JobStatus, wait_s=HOLD_S, patient=True)
            if status.state in ENDED_STATES:
                return status
            job = status.id
        known = isinstance(job, Handle)
        (summary,) = await wait_for(self._channel, [name_of(job)], known, timeout, ranges, None)
        return await self._status(summary.id, ranges, None, patient=timeout is None)

    async def wait_many(
        self,
        jobs: Iterable[JobRef],
        timeout: float | None = None,
        *,
        tasks: Tasks = None,
        on_progress: OnProgress | None = None,
    ) -> list[JobSummary]:
        """Wait for all, and return their summaries in the same order. These cover only the chosen tasks."""
        jobs = several(jobs, "wait")
        refs, known = [name_of(job) for job in jobs], all(isinstance(job, Handle) for job in jobs)
        return await wait_for(self._channel, refs, known, timeout, task_ranges(tasks), on_progress)

    async def watch(
        self, job: JobRef, *, tasks: Tasks = None, limit: int | None = None
    ) -> AsyncGenerator[JobStatus, None]:
        """The status now, after each change, and each second while nothing runs, until the job ends."""
        ref, ranges = name_of(job), task_ranges(tasks)
        while True:
            status = await self._status(ref, ranges, limit, patient=True)
            yield status
            if status.state in ENDED_STATES:
                return
            # The reason for a wait can change while the job itself does not.
            ref, wait_s = status.id, HOLD_S if status.counts["running"] else 1.0
            request = api.Wait([ref], wait_s, seen=status.revision)
            await self._channel.ask(request, list[JobSummary], wait_s=wait_s, patient=True)

    async def spec(self, job: JobRef) -> JobSpec:
        """The job as it is stored, with its sweep's values. `submit` takes it."""
        return await self._channel.ask(api.GetSpec(name_of(job)), JobSpec)

    async def logs(
        self,
        job: JobRef,
        *,
        task: int | None = None,
        attempt: Attempt = None,
        follow: bool = False,
        tail: int | None = None,
        rank: int | None = None,
    ) -> AsyncGenerator[LogPiece, None]:
        """What has been printed so far, and with `follow` the rest as it comes.

        `attempt` keeps one attempt of each task: a number, or "accepted", which comes when the task ends.
        `tail` starts at the last so many lines of each task's stdout, and of its stderr. `rank` keeps one
        node of a task across nodes.
        """
        task = None if task is None else task_index(task)
        if attempt not in (None, "accepted") and not (isinstance(attempt, int) and attempt >= 1):
            raise InputError(f'`attempt` must be a number from 1, "accepted" or None, not {attempt!r}')
        tail = None if tail is None else whole_number("`tail`", tail, 0, MAX_AMOUNT)
        if rank is not None:
            nodes = (await self.status(job, limit=0)).spec.nodes
            if (rank := whole_number("`rank`", rank, 0, MAX_AMOUNT)) >= nodes:
                ranks = f"{nodes} nodes, with the ranks 0 to {nodes - 1}" if nodes > 1 else "one node, rank 0"
                raise InputError(
                    f"there is no rank {rank}: each task of the job runs on {ranks}", "not_found"
                )
        reader = LogReader(self._channel, await self._id(job), task, attempt, follow, rank)
        async for piece in reader.pieces(tail):
            yield piece

    async def stdout(self, job: JobRef, task: int = 0) -> bytes:
        """The stdout of the task's accepted attempt, else of its latest. `ClusterError` if a part is gone."""
        return await read_stdout(self._channel, await self.status(job, tasks=task))

    async def series(
        self, job: JobRef, task: int = 0, *, attempt: int | None = None, rank: int = 0
    ) -> Series:
        """An attempt's use and metrics over time: by default the accepted one's, else the latest's."""
        attempt = None if attempt is None else whole_number("`attempt`", attempt, 1, MAX_AMOUNT)
        rank = whole_number("`rank`", rank, 0, MAX_TASK_NODES - 1)
        return await self._channel.ask(api.GetSeries(name_of(job), task_index(task), attempt, rank), Series)

    async def why(self, job: JobRef, *, node: str | None = None) -> Explanation:
        node = None if node is None else checked_name("node", node)
        return await self._channel.ask(api.Why(name_of(job), node), Explanation)

    async def bids(
        self,
        *,
        job: JobRef | None = None,
        node: str | None = None,
        last: int = BID_HISTORY,
        follow: bool = False,
    ) -> AsyncGenerator[BidEvent, None]:
        """The `last` matching events of the bid stream, and with `follow` all later ones."""
        request = api.ReadBids(
            job=None if job is None else await self._id(job),
            node=None if node is None else checked_name("node", node),
            last=whole_number("`last`", last, 0, 100_000),
        )
        while True:
            page = await self._channel.ask(request, BidPage, wait_s=request.wait_s, patient=follow)
            for event in page.events:
                yield event
            if not follow:
                return
            request = replace(request, cursor=page.cursor, wait_s=HOLD_S)
