"""Makes a workload of a live cluster's nodes and past jobs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from bidwire.simulator.cluster import Timing
from bidwire.simulator.trace import Terms, TraceJob, TraceNode
from bidwire.simulator.waits import WaitLog
from bidwire.simulator.workload import Workload
from bidwire_requester.config.settings import User
from bidwire_requester.ranking.chain import demand_of, objections
from bidwire_requester.ranking.ranker import Demand
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec, PoolShare
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.units import format_duration, plural
from bidwire_shared.protocol.history_views import ClusterHistory, PastJob, PastTasks

# For a task that has not run, in a cluster where none has.
_UNKNOWN_RUN_S = 3600.0


class _Part(NamedTuple):
    """Tasks of a past job that are submitted together, with one entry for each."""

    job: PastJob
    id: str
    tasks: list[PastTasks]
    arrives_at: float
    after: tuple[str, ...]


def from_history(history: ClusterHistory) -> Workload:
    span = format_duration(history.until - history.since)
    if not history.nodes:
        raise InputError("the cluster has no node to replay its jobs on: start one, or use files")
    # Those that already ran at the start come first, and so get their room back.
    parts = sorted(
        _parts(history), key=lambda part: (part.arrives_at, not _ran_at(history.since, part.tasks[0]))
    )
    if not parts:
        lacks = "keeps no job" if history.forgotten or history.maybe_forgotten else "had no job"
        raise InputError(f"the cluster {lacks} in the last {span}: give a longer time, or use files")
    guess, start = _run_time_guesser(history), parts[0].arrives_at
    jobs = [(_demand(part.job), list(_trace_jobs(history, part, start, guess(part.job)))) for part in parts]
    infos = {info.name: info for info in history.nodes}

    @cache
    def suits(demand: Demand, name: str) -> bool:
        return not objections(demand, infos[name])

    def jobs_on(nodes: Sequence[TraceNode]) -> list[TraceJob]:
        # Added nodes are copies, so the first answers for all.
        present, added = nodes[: len(history.nodes)], nodes[len(history.nodes) :]

        @cache
        def allowed(demand: Demand) -> frozenset[str] | None:
            names = [node.name for node in present if suits(demand, node.name)]
            names += (
                [node.name for node in added] if added and not objections(demand, _new_node(added[0])) else []
            )
            return None if len(names) == len(nodes) else frozenset(names)

        return [
            task if task.nodes else replace(task, nodes=allowed(its)) for its, tasks in jobs for task in tasks
        ]

    users = {name: User(owner.weight, owner.gpu_limit_milli) for name, owner in history.owners.items()}
    return Workload(
        [
            TraceNode(info.name, info.hardware, info.labels, (), info.volume_ids, info.pool)
            for info in history.nodes
        ],
        jobs_on,
        Timing(history.reserve_after_s, min_runtime_s=history.min_runtime_s, users=users),
        _real_waits(history, parts),
        tuple(_notes(history, span)),
    )


def _ran_at(moment: float, task: PastTasks) -> bool:
    return task.started_at is not None and task.started_at < moment


def _parts(history: ClusterHistory) -> Iterator[_Part]:
    """A job is one part, but for tasks that are bound to nodes, or that ran when the history begins."""
    made: dict[str, list[_Part]] = {}
    nodes = {"", *(info.name for info in history.nodes)}
    for job in history.jobs:
        before = [part for other in job.spec.after for part in made.get(other, ())]
        ready_at = max(job.due_at, *(part.arrives_at for part in before)) if before else job.ready_at
        after = tuple(part.id for part in before)

        def key(task: PastTasks, spec: JobSpec = job.spec) -> tuple[str, bool]:
            return task.node, not (spec.max_running or _ran_at(history.since, task))

        made[job.id] = []
        present = sorted((task for task in job.tasks if task.node in nodes), key=key)
        for number, (_, group) in enumerate(groupby(present, key)):
            tasks = [task for alike in group for task in [alike] * alike.count]
            made[job.id].append(_Part(job, f"{job.id}/{number}", tasks, max(ready_at, history.since), after))
        yield from made[job.id]


def _run_time_guesser(history: ClusterHistory) -> Callable[[PastJob], float]:
    """The median of the ended tasks that are most like the job's, within its timeout."""

    def likenesses(job: PastJob) -> tuple[Hashable, ...]:
        return job.id, (job.owner, job.spec.resources), job.spec.resources.gpu_count > 0, None

    runs: defaultdict[Hashable, list[float]] = defaultdict(list)
    for job in history.jobs:
        if seconds := [task.ran_s for task in job.tasks if task.started_at and task.ended_at]:
            for likeness in likenesses(job):
                runs[likeness] += seconds
    medians = {likeness: statistics.median(seconds) for likeness, seconds in runs.items()}

    def guess(job: PastJob) -> float:
        usual_s = next((medians[each] for each in likenesses(job) if each in medians), _UNKNOWN_RUN_S)
        return min(usual_s, job.spec.timeout_s or usual_s)

    return guess


def _trace_jobs(history: ClusterHistory, part: _Part, start: float, usual_s: float) -> Iterator[TraceJob]:
    job, spec = part.job, part.job.spec
    saves_every_s = spec.checkpoint_every_s if spec.checkpoint else None
    terms = Terms(part.id, _replayed_spec(history, part), job.is_urgent, part.after, saves_every_s)
    first = TraceJob(
        spec.name or job.id,
        spec.resources,
        frozenset({part.tasks[0].node}) if part.tasks[0].node else None,
        part.arrives_at - start,
        owner=job.owner,
        node_count=spec.nodes,
        terms=terms,
    )
    for task in part.tasks:
        runs_s: float | None = task.ran_s
        if not (task.started_at and task.ended_at):
            runs_s = None if spec.keeps_running and not task.ended_at else max(task.ran_s, usual_s)
        if runs_s is not None and _ran_at(history.since, task):
            end = task.ended_at or history.until + runs_s - task.ran_s
            runs_s = min(runs_s, end - history.since)
        leaves_s = task.ended_at - start if task.ended_at and not task.started_at else None
        yield replace(first, runs_s=runs_s, leaves_s=leaves_s)


def _replayed_spec(history: ClusterHistory, part: _Part) -> JobSpec:
    spec, pools = part.job.spec, part.job.spec.pools
    if pools:
        present = {name: its for name, its in pools.items() if any(n.pool == name for n in history.nodes)}
        # Weights and minimums were given for all of the tasks and all of the pools.
        if present != pools or len(part.tasks) != spec.count:
            pools = {name: PoolShare(max=its.max) for name, its in present.items() if its.max != 0} or None
    return replace(
        spec, command=("true",), name="", min_version="", after=(), checkpoint="", pools=pools, type="batch"
    )


def _demand(job: PastJob) -> Demand:
    owner = job.owner if job.is_confined else ""
    return replace(demand_of(job.spec, ""), features=job.features, untrusted=job.is_confined, owner=owner)


def _new_node(node: TraceNode) -> NodeInfo:
    return node.info(node.name, node.labels | {"name": node.name, "pool": node.pool})


def _real_waits(history: ClusterHistory, parts: Sequence[_Part]) -> dict[int, float]:
    """Of the tasks that have started, measured as a replay's are."""
    log, first = WaitLog(), 0
    for job, _, tasks, _, _ in parts:
        log.submitted(first, len(tasks), job.spec.max_running, max(job.ready_at, history.since))
        for ended_at in sorted(task.ended_at for task in tasks if task.started_at and task.ended_at):
            log.ended(first, ended_at)
        for index, task in enumerate(tasks):
            if task.started_at:
                log.started(first, index, task.started_at)
        first += len(tasks)
    return log.of_started


def _notes(history: ClusterHistory, span: str) -> Iterator[str]:
    kept_from = f"{datetime.fromtimestamp(history.kept_from).astimezone():%Y-%m-%d %H:%M}"
    kept = format_duration(round(history.until - history.kept_from))
    why = "by `rm`, keep_jobs, keep_tasks or keep_jobs_for), so waits may come out too short"
    if history.forgotten:
        yield f"the store has lost {plural(history.forgotten, 'job')} of the last {span} (removed {why}"
    if history.maybe_forgotten:
        lost = plural(history.maybe_forgotten, "job")
        yield f"the store may have only {kept} of the last {span}: {lost} from before {kept_from} went ({why}"
    elif not history.has_earlier:
        yield f"the history has only {kept} of the last {span}: the first job came at {kept_from}"
    if history.lost_nodes:
        yield f"left out {plural(len(history.lost_nodes), 'lost node')}, such as {history.lost_nodes[0]}"
    tasks = (task for job in history.jobs if not job.spec.keeps_running for task in job.tasks)
    if unknown := sum(task.count for task in tasks if not (task.started_at and task.ended_at)):
        yield f"guessed the run time of {plural(unknown, 'task')} that never started or had not ended"
