"""Tells a node's fault from a job's, by how the same work fares on the other nodes."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import NamedTuple

from bidwire_requester.health.streaks import MIN_FAILURES, Program, Scope, Streak, program_of
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.pools import full_pools
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt

# A task's free reruns: in all, and while nothing like it is known to have started anywhere.
MAX_FREE_RERUNS = 10
_MAX_BLIND_RERUNS = 3
# A job that has failed on this many nodes is not sent to look for one more.
_MAX_EXPLORED = 32
_MAX_RUNS_SEEN = 2000


class Run(NamedTuple):
    """`lasted_s` is infinite for a success, and negative before the start."""

    node: NodeState
    program: Program
    lasted_s: float


def lasted_s(cluster: SchedulerState, attempt: Attempt) -> float:
    return -1.0 if attempt.started_at is None else max(cluster.clock.wall - attempt.started_at, 0)


def runs_in(cluster: SchedulerState, scope: Scope, most_nodes: int | None = None) -> Iterator[Run]:
    """The scope's successes, attempts and planned tasks, on the nodes that are on offer."""
    offered, jobs = cluster.node_index.offered, cluster.state.jobs
    for program, nodes in scope.succeeded.items():
        yield from (Run(node, program, math.inf) for node in nodes if node in offered)
    # The last entries are those whose room changed last.
    for node in islice(scope.queued.placed if scope.queued else reversed(offered), most_nodes):
        if node in offered:
            oldest = {attempt.job: attempt for attempt in reversed(cluster.state.live[node.name].values())}
            for job_id, attempt in oldest.items():
                if scope.covers(jobs[job_id]):
                    yield Run(node, program_of(jobs[job_id].spec), lasted_s(cluster, attempt))
    for node, job in cluster.planned.values():
        if node in offered and scope.covers(job):
            yield Run(node, program_of(job.spec), -1.0)


def has_room_beyond(cluster: SchedulerState, queued: QueuedJob, failing: Collection[NodeState]) -> bool:
    """Whether a node that is not among these could be given one of the job's tasks now."""
    if len(failing) > _MAX_EXPLORED:
        return False
    unwilling = [node for node, declined in queued.declines.items() if not declined.busy]
    closed = dict.fromkeys([*failing, *unwilling, *cluster.reserved, *cluster.suspensions.closed_to(queued)])
    shortlist, full = Shortlist(cluster.node_index, queued.request, None, {}, closed), full_pools(queued)
    return any(found.entry.node.info.pool not in full for found in iter(shortlist.pop, None))


def compare(cluster: SchedulerState, scope: Scope) -> int:
    """Work out which of the scope's suspects are to be suspended. Returns how much it looked at.

    A node must fail more than twice as often in a row as another that has the same work. So the best node is
    never taken out, and neither is any for failures that they all have.
    """
    # For each program: by the failures that are usual on a node, the longest run on such a node.
    best: dict[Program, dict[int, float]] = {}
    runs = list(islice(runs_in(cluster, scope), _MAX_RUNS_SEEN))
    for run in runs:
        longest, usual = best.setdefault(run.program, {}), scope.failures_on(run.node)
        longest[usual] = max(longest.get(usual, -1.0), run.lasted_s)
    latest, suspended = scope.latest, {}
    untried = latest and has_room_beyond(cluster, latest, scope.streaks)
    for node, streak in scope.suspects.items():
        streak.proven, streak.only_for = _does_worse(streak, best, streak.survival_s), None
        if streak.proven or _does_worse(streak, best, -1.0):
            suspended[node] = streak
        elif latest and untried and not scope.recovered:
            suspended[node], streak.only_for = streak, latest.request
    scope.suspended = suspended
    return len(runs) + len(scope.suspects) + (0 if scope.queued else len(cluster.nodes))


def _does_worse(streak: Streak, best: dict[Program, dict[int, float]], least_s: float) -> bool:
    """Than nodes where its programs have run for at least so long."""
    failures = usual = 0
    for program, count in Counter(streak.failed.values()).items():
        if found := [its for its, longest_s in best.get(program, {}).items() if longest_s >= least_s]:
            failures, usual = failures + count, max(usual, min(found))
    return failures >= MIN_FAILURES + 2 * usual


def is_rerun_free(
    cluster: SchedulerState,
    queued: QueuedJob,
    node: NodeState,
    attempt: Attempt,
    asked: bool,
    has_started: bool,
    scopes_for: Callable[[QueuedJob], tuple[Scope, Scope]],
) -> bool:
    """For an attempt about to fail, which never started, or whose node `asked` for another.

    An exit code proves nothing: a shell that exits with 127 may have done half of its work.
    """
    job, task = queued.job, queued.job.tasks[attempt.index]
    used = sum(earlier.free for earlier in task.after(task.forgiven))
    kind, node_index = queued.kind, cluster.node_index
    if used >= MAX_FREE_RERUNS or kind.restarts:
        return False
    # It had started, so to run it again unasked is what such a job forbids.
    if asked and has_started and job.spec.on_lost == "fail":
        return False
    if job.spec.nodes > 1:
        others = (other for other in node_index.suitable(queued.request) if other is not node)
        if queued.nodes_lacking(other for other in others if other in node_index.offered):
            return False
    elif kind.nodes_needed(job.spec) > 1:
        offered = (other for other in node_index.suitable(queued.request) if other in node_index.offered)
        spare = (other for other in offered if kind.may_run(task, other.name))
        # Each of its attempts needs a node of its own, and with too few the task would wait for ever.
        if len(list(islice(spare, (owed := kind.attempts_owed(job, task)) + 1))) <= owed:
            return False
    if asked or kind.is_bound:
        return asked
    its_own, owners = scopes_for(queued)
    if len(its_own.streaks) > _MAX_EXPLORED and not its_own.suspended and not its_own.succeeded:
        return False
    failing = {node: None} | {other: None for other, its in its_own.streaks.items() if not its.started}
    program, awaited = program_of(job.spec), False
    if (streak := its_own.suspended.get(node) or owners.suspended.get(node)) and streak.proven:
        return cluster.suspensions.most_tasks(queued, node) is not None
    # The owner's other jobs speak only for a job that has yet to show how it fares.
    for scope in (its_own, owners) if job.counts["failed"] < MIN_FAILURES else (its_own,):
        for run in islice(runs_in(cluster, scope, 2 * _MAX_EXPLORED), _MAX_RUNS_SEEN):
            if run.program == program and run.node not in failing and _suits(cluster, queued, run.node):
                if run.lasted_s >= 0:
                    return True
                awaited = True
    return used < _MAX_BLIND_RERUNS and (awaited or has_room_beyond(cluster, queued, failing))


def _suits(cluster: SchedulerState, queued: QueuedJob, node: NodeState) -> bool:
    declined = queued.declines.get(node)
    return cluster.node_index.rank(queued.request, node) >= 0 and (not declined or declined.busy)
