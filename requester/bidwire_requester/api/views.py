"""Jobs and nodes as clients see them."""

import shlex
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import chain, dropwhile, islice

from msgspec.structs import asdict, replace

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.explain_sharing import preemption_of
from bidwire_requester.api.pools import amounts
from bidwire_requester.api.use import held_gpus, metrics_of, node_use, usage_view
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import ranges
from bidwire_requester.state.entities import Attempt, Checkpoint, Job, overall_state
from bidwire_requester.state.lookup import chosen_tasks
from bidwire_requester.state.ranges import Ranges
from bidwire_shared.model.job import TASK_STATES, JobSpec, TaskState
from bidwire_shared.model.resources import Hardware, Room, whole_room
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.pricing.quote import free_gpu
from bidwire_shared.protocol import api
from bidwire_shared.protocol.node_views import GpuView, NodeView, VolumeView
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.protocol.transfer import Result, location
from bidwire_shared.protocol.views import (
    AttemptView,
    CheckpointView,
    GpuShare,
    JobPage,
    JobStatus,
    JobSummary,
    ListedJob,
    MemberView,
    TaskView,
)

_LISTED_LETTERS = 200


def _date(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def counts_among(job: Job, chosen: Ranges) -> dict[TaskState, int]:
    counts = dict.fromkeys(TASK_STATES, 0)
    counts["queued"] = ranges.size(ranges.split(job.unstarted, chosen)[0])
    counts["cancelled"] = ranges.size(ranges.split(job.dropped, chosen)[0])
    counts["failed"] = ranges.size(ranges.split(job.expired, chosen)[0])
    for _, task in job.started_among(chosen):
        counts[task.state] += 1
    return counts


def has_ended(cluster: SchedulerState, job: Job, tasks: api.TaskRanges) -> bool:
    """It looks at the unfinished tasks alone, since a waiting client asks at every change to the job."""
    if tasks is None:
        return job.ended_at is not None
    chosen, queued = chosen_tasks(job, tasks), cluster.queue.jobs.get(job.id)
    if not queued:
        return True
    if ranges.split(job.unstarted, chosen)[0]:
        return False
    # An open auction may still count on a node that has been forgotten.
    live = (attempt for node in queued.placed for attempt in cluster.state.live.get(node.name, {}).values())
    unfinished = chain((attempt.index for attempt in live if attempt.job == job.id), job.again)
    return not any(ranges.contains(chosen, index) for index in unfinished)


def job_summary(job: Job, chosen: Ranges | None = None) -> JobSummary:
    counts = job.counts if chosen is None else counts_among(job, chosen)
    return JobSummary(
        job.id,
        job.spec.name,
        job.owner,
        overall_state(counts),
        {state: counts[state] for state in TASK_STATES},
        datetime.fromtimestamp(job.submitted_at, UTC),
        _date(job.ended_at),
        job.revision,
        job.spec.type,
        job.shared,
    )


def listed_job(job: Job, caller: Caller) -> ListedJob:
    spec, words = job.spec, job.spec.command[:_LISTED_LETTERS]
    command = words[0] if spec.shell else shlex.join(words) or spec.image or spec.module
    shown = command[:_LISTED_LETTERS] if job.readable_by(*caller) else None
    return ListedJob(**asdict(job_summary(job)), command=shown)


def job_page(cluster: SchedulerState, caller: Caller, request: api.ListJobs) -> JobPage:
    before = request.before
    jobs = dropwhile(
        lambda job: before is not None and job.order >= before, reversed(cluster.state.jobs.values())
    )
    owner = request.owner and subject_id(request.owner)
    matching = (
        job
        for job in jobs
        if (not request.states or job.state in request.states)
        and owner in (None, job.owner)
        and job.submitted_at >= request.since
        and (request.name in (None, job.spec.name) or fnmatchcase(job.spec.name, request.name or ""))
    )
    page = list(islice(matching, request.limit + 1))
    more = len(page) > request.limit
    return JobPage(
        [listed_job(job, caller) for job in page[: request.limit]], page[-2].order if more else None
    )


def stored_spec(job: Job) -> JobSpec:
    return replace(job.spec, after=job.after, after_any=job.after_any)


def job_status(
    cluster: SchedulerState, job: Job, trusted: bool, reason: str | None, chosen: Ranges, limit: int
) -> JobStatus:
    """Only a `trusted` reader, the owner or an admin, sees the values in its `env`."""
    summary, spec = job_summary(job), replace(stored_spec(job).without_values(), count=job.count)
    return JobStatus(
        **{name: getattr(summary, name) for name in summary.__struct_fields__},
        reason=reason,
        spec=spec if trusted else spec.without_secrets(),
        tasks=[_task_view(cluster, job, index) for index in ranges.first(chosen, limit)],
        logs_removed=job.logs_removed or None,
        urgent=job.urgent,
    )


def outside_view(status: JobStatus) -> JobStatus:
    """What is left for those who may not read the job. Errors and reasons often quote its command."""
    spec = status.spec
    tasks = [
        TaskView(
            task.index,
            task.state,
            [_outside_attempt(attempt) for attempt in task.attempts],
            accepted=task.accepted,
        )
        for task in status.tasks
    ]
    spec = JobSpec(
        name=spec.name, type=spec.type, count=spec.count, resources=spec.resources, nodes=spec.nodes
    )
    return replace(
        status,
        spec=spec,
        tasks=tasks,
        reason=None,
        held_up=None,
        readable=False,
        advice=[],
        notification=None,
    )


def _outside_attempt(attempt: AttemptView) -> AttemptView:
    members = [replace(member, error=None, result=None) for member in attempt.members]
    return replace(attempt, error=None, result=None, digest=None, members=members)


def _task_view(cluster: SchedulerState, job: Job, index: int) -> TaskView:
    task = job.tasks.get(index)
    accepted = task.accepted() if task else None
    metrics = metrics_of(cluster, task) if task else None
    return TaskView(
        index,
        job.task_state(index),
        [_attempt_view(cluster, attempt) for attempt in task.attempts] if task else [],
        dict(zip(job.spec.matrix, job.spec.values_of(index), strict=True)),
        accepted.number if accepted else None,
        accepted.parts[0].result if accepted else None,
        _checkpoint_view(job, index, task.checkpoint) if task and task.checkpoint else None,
        task.not_saved or None if task else None,
        metrics.values if metrics else {},
        metrics.skipped_lines if metrics else 0,
    )


def _checkpoint_view(job: Job, index: int, found: Checkpoint) -> CheckpointView:
    return CheckpointView(
        found.number,
        found.save,
        saved_at := datetime.fromtimestamp(found.at, UTC),
        round(max((datetime.now(UTC) - saved_at).total_seconds(), 0), 3),
        found.size_bytes,
        location(job.spec.publish, Result(job.id, index, found.number, found.save)),
        found.fetched,
        found.removed or None,
    )


def _attempt_view(cluster: SchedulerState, attempt: Attempt) -> AttemptView:
    first = attempt.parts[0]
    return AttemptView(
        attempt.number,
        attempt.node,
        attempt.state,
        attempt.exit_code,
        "verification rejected its result: the other replicas outvoted it"
        if attempt.rejected
        else attempt.error,
        _gpus(attempt),
        _date(attempt.started_at),
        _date(attempt.ended_at),
        attempt.fresh_folder,
        first.result,
        attempt.digest,
        first.fetched,
        first.result_removed or None,
        first.stdout_bytes,
        first.stderr_bytes,
        preemption_of(attempt),
        [_member_view(cluster, member) for member in attempt.members],
        usage_view(cluster, attempt),
        list(attempt.volume_ids),
    )


def _member_view(cluster: SchedulerState, member: Attempt) -> MemberView:
    return MemberView(
        member.rank,
        member.node,
        member.exit_code,
        member.state,
        member.error,
        _gpus(member),
        member.result,
        member.fetched,
        member.result_removed or None,
        member.stdout_bytes,
        member.stderr_bytes,
        usage_view(cluster, member),
        list(member.volume_ids),
    )


def _gpus(attempt: Attempt) -> list[GpuShare]:
    return [GpuShare(gpu, milli) for gpu, (_, milli) in zip(attempt.gpu_ids, attempt.shares, strict=True)]


def stranded_gpu(pricer: Pricer, hardware: Hardware, room: Room) -> int:
    """The fragmentation that the node's tasks cause. An empty node has none, whatever the mix."""
    empty = whole_room(hardware)
    usable, when_empty = (free_gpu(each) - pricer.fragmentation(hardware, each) for each in (room, empty))
    if not round(when_empty, 6):
        return 0
    return max(round(free_gpu(room) - usable * free_gpu(empty) / when_empty), 0)


def node_view(cluster: SchedulerState, node: NodeState) -> NodeView:
    stored, info, room = cluster.stored(node), node.info, node.unused_room()
    hardware, pricer = info.hardware, cluster.node_index.pricer
    use = held_gpus(cluster, node)
    return NodeView(
        id=stored.id,
        name=node.name,
        state="lost" if stored.lost_at is not None else "draining" if stored.draining else "ready",
        connected=node.connected,
        pool=info.pool,
        version=info.version,
        labels=info.labels,
        total=amounts(whole_room(hardware)),
        free=amounts(room),
        running=len(cluster.state.live[node.name]),
        gpus=[
            GpuView(
                gpu,
                device.model,
                device.memory_bytes,
                max(free, 0),
                info.withheld_gpus.get(index),
                *use.get(index, ()),
            )
            for index, (gpu, device, free) in enumerate(
                zip(info.gpu_ids, hardware.gpus, room.gpu_milli, strict=True)
            )
        ],
        fragmentation=pricer.fragmentation(hardware, room) if hardware.gpus else 0.0,
        idle_gpu_milli=pricer.classes(hardware, room) if hardware.gpus else {},
        stranded_gpu_milli=stranded_gpu(pricer, hardware, room) if hardware.gpus else 0,
        suspended=cluster.suspensions.describe(node),
        cannot_confine=None if info.confines else info.cannot_confine or "it is too old: upgrade it",
        trusts=list(info.trusts),
        used=node_use(cluster, node),
        volumes=[
            VolumeView(
                folder, its.kind, its.size_bytes, max(its.free_bytes, 0), info.withheld_volumes.get(at)
            )
            for at, (folder, its) in enumerate(zip(info.volume_ids, room.volumes, strict=True))
        ],
    )
