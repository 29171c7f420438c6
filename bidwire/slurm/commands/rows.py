"""A job's tasks as Slurm would list them, and each field by which squeue, sacct and scontrol show one."""

import asyncio
import glob
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from bidwire.client.async_client import AsyncClient
from bidwire.slurm.node_choice import default_partition
from bidwire.slurm.numbering import find_job, indices_of
from bidwire.slurm.runtime.file_names import file_name
from bidwire.slurm.runtime.layout import SETTING
from bidwire.slurm.runtime.lists import write_indices
from bidwire.slurm.runtime.numbers import number_of
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.script_job import HELD_UNTIL_S, needs_attention
from bidwire.slurm.units import write_duration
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
_WAITS_FOR_JOB = ("waiting for job", "it runs after")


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


def _array_indices(row: Row) -> str:
    most = row.job.spec.max_running
    return write_indices(row.indices) + (f"%{most}" if most and row.indices[1:] else "")


def _job_id(row: Row) -> str:
    number = number_of(row.job.id)
    if not row.indices:
        return str(number)
    return f"{number}_[{_array_indices(row)}]" if row.indices[1:] else f"{number}_{row.indices[0]}"


def _raw_id(row: Row) -> str:
    return str(number_of(row.job.id) + row.task.index)


def _reason(row: Row) -> str:
    job, reason = row.job, row.job.reason or ""
    if row.state != "PENDING":
        return {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit"}.get(row.state, "None")
    if (job.spec.start_at or 0) > datetime.now(UTC).timestamp():
        return "JobHeldUser" if job.spec.start_at == HELD_UNTIL_S else "BeginTime"
    if job.spec.max_running and job.counts["running"] >= job.spec.max_running:
        return "JobArrayTaskLimit"
    if (job.spec.after or job.spec.after_any) and reason.startswith(_WAITS_FOR_JOB):
        return "DependencyNeverSatisfied" if reason.startswith("it runs after") else "Dependency"
    # Where waiting will not help, Bidwire's own words say what will.
    return reason if needs_attention(reason) else "Resources"


def _exit_code(row: Row) -> str:
    if row.state in ("CANCELLED", "TIMEOUT", "OUT_OF_MEMORY") and row.attempt:
        return "0:125" if row.state == "OUT_OF_MEMORY" else "0:15"
    return f"{(row.attempt and row.attempt.exit_code) or 0}:0"


def _time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%dT%H:%M:%S}" if moment else "Unknown"


def _limit(row: Row, less_s: int = 0, short: bool = False) -> str:
    limit_s = row.job.spec.timeout_s
    return write_duration(limit_s - less_s, short=short) if limit_s else "UNLIMITED"


def _cpus(row: Row) -> int:
    return -(-row.job.spec.resources.cpu_milli // 1000) * row.job.spec.nodes


def _memory(row: Row, nodes: int = 1) -> str:
    mib = row.job.spec.resources.memory_bytes * nodes >> 20
    return f"{mib >> 10}G" if mib and mib % 1024 == 0 else f"{mib}M" if mib else "0"


def _gres(row: Row) -> str:
    need = row.job.spec.resources
    return ":".join(["gres/gpu", *need.gpu_models[:1], str(need.gpu_count)]) if need.gpu_count else "N/A"


def _tres(row: Row) -> str:
    spec = row.job.spec
    gpus = f",gres/gpu={spec.resources.gpu_count * spec.nodes}" if spec.resources.gpu_count else ""
    return f"cpu={_cpus(row)}{gpus},mem={_memory(row, spec.nodes)},node={spec.nodes}"


def _file(row: Row, stream: str) -> str:
    if not (pattern := row.variable(SETTING + stream) or row.variable(SETTING + "OUTPUT")):
        return ""
    env = row.job.spec.env | {
        "SLURM_JOB_ID": _raw_id(row),
        "SLURM_ARRAY_JOB_ID": str(number_of(row.job.id)),
        "SLURM_NODEID": "0",
        "SLURM_PROCID": "0",
        "SLURMD_NODENAME": next(iter(row.nodes), "%N"),
        **({"SLURM_ARRAY_TASK_ID": str(row.indices[0])} if row.indices else {}),
    }
    return os.path.join(row.job.spec.workdir, file_name(pattern, env))


def _command(row: Row) -> str:
    is_script = "SLURM_JOB_NAME" in row.job.spec.env
    return (row.variable(SETTING + "SCRIPT") if is_script else " ".join(row.job.spec.command)) or "(null)"


FIELDS: dict[str, Callable[[Row], object]] = {
    "Account": lambda row: row.variable("SLURM_JOB_ACCOUNT"),
    "AllocTRES": lambda row: _tres(row) if row.attempt else "",
    "ArrayJobID": lambda row: number_of(row.job.id),
    "ArrayTaskID": lambda row: _array_indices(row) or "N/A",
    "Cluster": lambda _: "bidwire",
    "Command": _command,
    "CPUTime": lambda row: write_duration(row.elapsed_s * _cpus(row)),
    "CPUTimeRAW": lambda row: row.elapsed_s * _cpus(row),
    "Dependency": lambda row: row.variable("SLURM_JOB_DEPENDENCY") or "(null)",
    "Elapsed": lambda row: write_duration(row.elapsed_s),
    "ElapsedRaw": lambda row: row.elapsed_s,
    "End": lambda row: _time(row.ended_at),
    "ExitCode": _exit_code,
    "Gres": _gres,
    "JobID": _job_id,
    "JobIDRaw": _raw_id,
    "JobName": lambda row: row.job.name or row.job.id,
    "MaxRSS": lambda row: f"{peak >> 10}K" if (peak := row.usage.peak_memory_bytes) else "",
    "NCPUS": _cpus,
    "Nice": lambda row: -row.job.spec.priority,
    "NNodes": lambda row: row.job.spec.nodes,
    "NodeList": lambda row: ",".join(row.nodes),
    "NTasks": lambda row: row.variable("SLURM_NTASKS") or row.job.spec.nodes,
    "Partition": lambda row: row.partition,
    "Priority": lambda row: row.job.spec.priority,
    "QOS": lambda row: row.variable("SLURM_JOB_QOS"),
    "Reason": _reason,
    "ReasonList": lambda row: ",".join(row.nodes) if row.task.state == "running" else f"({_reason(row)})",
    "ReqMem": _memory,
    "ReqTRES": _tres,
    "Restarts": lambda row: max(len(row.task.attempts) - (row.task.state != "queued"), 0),
    "Start": lambda row: _time(row.started_at),
    "State": lambda row: row.state,
    "StateCompact": lambda row: STATES[row.state],
    "StdErr": lambda row: _file(row, "ERROR"),
    "StdOut": lambda row: _file(row, "OUTPUT"),
    "Submit": lambda row: _time(row.job.submitted_at),
    "TimeLeft": lambda row: _limit(row, row.elapsed_s, short=True),
    "Timelimit": _limit,
    "TimelimitShort": lambda row: _limit(row, short=True),
    "TimeUsed": lambda row: write_duration(row.elapsed_s, short=True),
    "TotalCPU": lambda row: write_duration(row.usage.cpu_s or 0),
    "User": lambda row: row.job.owner,
    "WorkDir": lambda row: row.job.spec.workdir,
}
