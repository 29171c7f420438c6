"""A job's tasks as Slurm would list them."""

import asyncio
import glob
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from bidwire.client.async_client import AsyncClient
from bidwire.client.slurm_numbers import find_job, indices_of
from bidwire.slurm.node_choice import default_partition
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENDED_STATES, MAX_TASKS, TaskState
from bidwire_shared.protocol.views import AttemptUsage, AttemptView, JobStatus, JobSummary, TaskView

STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    "DEADLINE": "DL",
    # No job is ever in these, but tools ask for them.
    "SUSPENDED": "S",
    "CONFIGURING": "CF",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
    "BOOT_FAIL": "BF",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "STOPPED": "ST",
    "SPECIAL_EXIT": "SE",
}
UNFINISHED: tuple[TaskState, ...] = ("queued", "running")
_PLAIN_STATES = {
    "queued": "PENDING",
    "running": "RUNNING",
    "succeeded": "COMPLETED",
    "cancelled": "CANCELLED",
}
_TIMED_OUT = 124
_AT_ONCE = 64


class Row(NamedTuple):
    """One task, or with `indices` of several all of an array's that wait. A job that is no array has none."""

    job: JobStatus
    task: TaskView
    indices: Sequence[int]
    partition: str

    @property
    def attempt(self) -> AttemptView | None:
        return self.task.attempts[-1] if self.task.attempts and self.task.state != "queued" else None

    @property
    def state(self) -> str:
        if self.task.state != "failed":
            is_stopping = self.job.spec.count == 1 and (self.job.reason or "").startswith("stopping")
            return "COMPLETING" if is_stopping else _PLAIN_STATES[self.task.state]
        if not (attempt := self.attempt):
            return "DEADLINE"
        error = attempt.error or ""
        if attempt.exit_code == _TIMED_OUT and ("timed out" in error or not self.job.readable):
            return "TIMEOUT"
        return (
            "NODE_FAIL"
            if attempt.state == "lost"
            else "OUT_OF_MEMORY"
            if "out of memory" in error
            else "FAILED"
        )

    @property
    def nodes(self) -> list[str]:
        attempt = self.attempt
        return [member.node for member in attempt.members] or [attempt.node] if attempt else []

    @property
    def started_at(self) -> datetime | None:
        return self.attempt.started_at if self.attempt else None

    @property
    def ended_at(self) -> datetime | None:
        if self.task.state not in ENDED_STATES:
            return None
        return (self.attempt and self.attempt.ended_at) or self.job.ended_at

    @property
    def elapsed_s(self) -> int:
        now = datetime.now(UTC)
        return (
            max(int(((self.ended_at or now) - self.started_at).total_seconds()), 0) if self.started_at else 0
        )

    @property
    def usage(self) -> AttemptUsage:
        return (self.attempt and self.attempt.usage) or AttemptUsage(None, None, None, None)

    def variable(self, name: str) -> str:
        return self.job.spec.env.get(name, "")


def states_named(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in map(str.upper, names):
        matching = {state for state, short in STATES.items() if name in (state, short, "ALL")}
        if not matching:
            raise Refusal(f"{name} is not a job state: choose from {', '.join(list(STATES)[:10])}")
        found |= matching
    return found


async def named_rows(client: AsyncClient, ids: Iterable[str], apart: bool) -> tuple[list[Row], list[str]]:
    """The rows of these jobs and elements, and the ids that name none. A step, as in `ID.0`, has no row."""
    chosen: dict[str, set[int] | None] = {}
    unknown = []
    for text in ids:
        try:
            job, places = await find_job(client, text)
        except InputError:
            unknown.append(text)
        else:
            earlier = chosen.get(job.id, set())
            chosen[job.id] = None if places is None or earlier is None else earlier | set(places)
    return await _rows(client, chosen, apart), unknown


async def listed_rows(
    client: AsyncClient,
    apart: bool,
    owners: Collection[str],
    names: Collection[str],
    states: Iterable[TaskState] = (),
    is_wanted: Callable[[JobSummary], bool] = lambda _: True,
) -> list[Row]:
    """Oldest first. The filters only spare work: the caller applies them to the rows."""
    owner = next(iter(owners)) if len(owners) == 1 else None
    name = glob.escape(next(iter(names))) if len(names) == 1 else None
    jobs = await client.jobs(states=states, owner=owner, name=name)
    return await _rows(client, {job.id: None for job in reversed(jobs) if is_wanted(job)}, apart)


async def _rows(client: AsyncClient, chosen: dict[str, set[int] | None], apart: bool) -> list[Row]:
    partition, turns = default_partition(await client.nodes()), asyncio.Semaphore(_AT_ONCE)

    async def rows_of(job_id: str) -> list[Row]:
        try:
            async with turns:
                job = await client.status(job_id, tasks=chosen[job_id], limit=MAX_TASKS)
        except InputError:  # It has just been removed.
            return []
        return list(_job_rows(job, job.spec.env.get("SLURM_JOB_PARTITION") or partition, apart))

    return [row for rows in await asyncio.gather(*map(rows_of, chosen)) for row in rows]


def _job_rows(job: JobStatus, partition: str, apart: bool) -> Iterator[Row]:
    indices, waiting = indices_of(job), []
    for task in job.tasks:
        if indices and task.state == "queued" and not task.attempts and not apart:
            waiting.append(task)
        else:
            yield Row(job, task, [indices[task.index]] if indices else [], partition)
    if indices and waiting:
        yield Row(job, waiting[0], [indices[task.index] for task in waiting], partition)
