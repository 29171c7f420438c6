"""Why a job waits, in words that name the cause and what would change it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice

from requester.api.failure import cause_of, failure_of
from requester.nodes.market import Market, PlacementRequest
from requester.nodes.node_state import NodeState
from requester.planning.history import histories, next_task
from requester.planning.pools import full_pools
from requester.planning.reservations import closed_to, soonest, takers
from requester.queue.waiting import QueuedJob
from requester.ranking.chain import History, Ranking, cause_in, objections, rank_node
from requester.scheduler_state import SchedulerState
from requester.state.entities import Job
from shared.resources import fits, shortage
from shared.units import describe_need, plural
from shared.views import BidEvent, Explanation, NodeVerdict, VerdictGroup
from shared.wire import MAX_SECONDS

_MAX_LISTED_NODES = 200
_MAX_CAUSES = 3
_MAX_COUNTED_AHEAD = 1000
_SHARED_S = 1.0
_HAS_ROOM = "has room"
_SUSPENDED = "suspended: tasks keep failing there"
_LOST = "lost: start its agent again"
_DRAINING = "draining: `bidwire resume` opens it again"


def _commonest(reasons: Iterable[tuple[str, int]]) -> str:
    counts: Counter[str] = Counter()
    for reason, nodes in reasons:
        counts[reason] += nodes
    parts = [f"{reason} ({plural(nodes, 'node')})" for reason, nodes in counts.most_common(_MAX_CAUSES)]
    return "; ".join(parts) + ("; and others" if len(counts) > _MAX_CAUSES else "")


def never_fits(cluster: SchedulerState, queued: QueuedJob) -> str | None:
    """Why no node that the cluster has or can launch could take a task even when empty, if that is so."""
    market, request, verify = cluster.market, queued.request, queued.job.spec.verify
    needed = verify.replicas if verify else 1
    found = sum(1 for _ in islice(market.suitable(request), needed))
    if found == needed or (queued.pins is None and cluster.autoscaler.could_launch(request)):
        return None
    if found:
        return f"verify needs {needed} different nodes, and only {found} could take it, until more join"
    unlaunchable = cluster.autoscaler.why_not(request) if queued.pins is None else None
    if not market.node_classes:
        pools = f", and {unlaunchable}. Change the job or the pool, or" if unlaunchable else ":"
        return f"the cluster has no node{pools} start one with `bidwire node`"
    if queued.shape.misfit[0] != market.membership:
        queued.shape.misfit = (market.membership, *_misfit(market, request))
    _, causes, advice = queued.shape.misfit
    causes += f"; {unlaunchable}" if unlaunchable else ""
    return f"no node could ever take it: {causes}. {advice[:1].upper()}{advice[1:]}"


def _misfit(market: Market, request: PlacementRequest) -> tuple[str, str]:
    """Why each node is excluded, and what would change that. It costs a ranking of every kind of node."""
    if request.by_name:
        nodes = [(node.info, 1) for node_class in market.node_classes for node in node_class.members]
    else:
        nodes = [(node_class.info, len(node_class.members)) for node_class in market.node_classes]
    found = [(objections(request.demand, info), count) for info, count in nodes]
    advice = Counter(verdict.advice for verdicts, _ in found for verdict in verdicts if verdict.advice)
    causes = _commonest((cause_in(verdicts), count) for verdicts, count in found)
    return causes, "; ".join(text for text, _ in advice.most_common(_MAX_CAUSES)) or "add one that can"


def _ahead_of(cluster: SchedulerState, queued: QueuedJob) -> Iterator[QueuedJob]:
    """A job that never fits holds nothing back. With a selector on `name`, that is dear to tell."""

    def counts(request: PlacementRequest) -> bool:
        return (
            request.by_name
            or any(cluster.market.suitable(request))
            or cluster.autoscaler.could_launch(request)
        )

    return cluster.queue.ahead_of(queued, counts)


def job_reason(cluster: SchedulerState, job: Job) -> str | None:
    """None for a job that is simply running, or has succeeded."""
    if job.counts["queued"] or job.again:
        queued = cluster.queue.queued_jobs[job.id]
        return _waiting(cluster, queued) + _suspensions(cluster, queued)
    if job.state == "cancelled":
        return "cancelled"
    if job.state == "failed":
        return failure_of(job) + _past_suspensions(cluster, job)
    if job.counts["running"]:
        away = [node.name for node in cluster.queue.queued_jobs[job.id].placed if not node.connected]
        if away:
            return f"node {away[0]} is silent: its tasks stay there unless it is lost"
        attempts = (
            a
            for node in cluster.queue.queued_jobs[job.id].placed
            for a in cluster.state.live[node.name].values()
        )
        if any(attempt.job == job.id and attempt.stop for attempt in attempts):
            return "stopping: waiting for its processes to end"
    return None


def _suspensions(cluster: SchedulerState, queued: QueuedJob) -> str:
    if queued.job.awaits or not (reasons := cluster.health.reasons(queued)):
        return ""
    node, reason = next(iter(reasons.items()))
    more = f", like {len(reasons) - 1:,} more," if len(reasons) > 1 else ""
    return f". Node {node.name}{more} is suspended {reason}"


def _past_suspensions(cluster: SchedulerState, job: Job) -> str:
    if not (names := cluster.health.at_fault(job.id)):
        return ""
    more = f", like {len(names) - 1:,} more," if names[1:] else ""
    advice = f": `bidwire retry {job.id}` runs the failed ones elsewhere" if job.counts["failed"] else ""
    return f". Node {names[0]}{more} was suspended for it, since its tasks kept failing there{advice}"


def _waiting(cluster: SchedulerState, queued: QueuedJob) -> str:
    job = queued.job
    if job.awaits:
        return _dependencies(cluster, job)
    if cause := never_fits(cluster, queued):
        return cause
    if queued.limit and queued.active >= queued.limit:
        limit = (
            "its max_running" if queued.limit == job.spec.max_running else "the sum of its pools' maximums"
        )
        return f"it runs {queued.limit:,} at once, which is {limit}: the next starts when one ends"
    if not queued.wanted:
        return _between_attempts(cluster, queued)
    if queued in cluster.queue.arriving:
        return "just submitted: it enters the queue in a moment, with other short jobs"
    ahead = sum(1 for _ in islice(_ahead_of(cluster, queued), _MAX_COUNTED_AHEAD))
    more = " or more" if ahead == _MAX_COUNTED_AHEAD else ""
    place = f", behind {plural(ahead, 'job')}{more}" if ahead else ""
    waiting = f"waiting for a node with {describe_need(queued.request.need)} free{place}"
    standings = _standings(cluster, queued) or "the cluster has none that suits it"
    return "; ".join(filter(None, [cluster.autoscaler.waiting_reason(queued), f"{waiting}: {standings}"]))


def _dependencies(cluster: SchedulerState, job: Job) -> str:
    if gone := next((job_id for job_id in job.awaits if job_id not in cluster.state.jobs), None):
        return f"it runs after job {gone}, which did not succeed and is past retention: submit both again"
    others = [cluster.state.jobs[job_id] for job_id in job.awaits]
    first = next((other for other in others if other.ended_at is not None), others[0])
    named = f"job {first.id} ({first.spec.name})" if first.spec.name else f"job {first.id}"
    if first.ended_at is not None:
        fate = "failed" if first.state == "failed" else "was cancelled"
        return f"it runs after {named}, which {fate}: `bidwire retry {first.id}` releases it"
    more = f", and for {len(others) - 1:,} more" if others[1:] else ""
    return f"waiting for {named} to succeed, which is {first.state}{more}"


def _between_attempts(cluster: SchedulerState, queued: QueuedJob) -> str:
    """For a job with nothing in the queue."""
    job = queued.job
    if queued.pins is not None:
        if job.unstarted:
            return "every node that it matches is draining: `bidwire resume` opens one again"
        if away := [job.tasks[index].node for index in job.again if job.tasks[index].node not in queued.pins]:
            more = f", and {len(away) - 1:,} more" if away[1:] else ""
            return f"waiting for node {min(away)}{more}: it is {_absence(cluster, min(away))}"
    index = next_task(queued)
    task = None if index is None else job.tasks[index]
    if task and task.vote and task.vote.since == task.last_number > task.forgiven:
        return "about to run again, since its replicas did not agree on a success"
    if task and task.attempts and not task.vote and task.attempts[-1].state in ("succeeded", "failed"):
        return f"about to run again after {cause_of(task.attempts[-1])}"
    return "nodes are bidding for it"


def _absence(cluster: SchedulerState, name: str) -> str:
    node = cluster.state.nodes.get(name)
    if not node or node.lost_at is not None:
        return _LOST
    return _DRAINING if node.draining else "no longer a match for the job: see `bidwire why --node`"


def _standings(cluster: SchedulerState, queued: QueuedJob) -> str:
    """Every client that waits asks for this, so on a large cluster equal jobs share it for a moment."""
    shape, history = queued.shape, histories(cluster, queued, next_task(queued))
    its_own = history or queued.declines or queued.pins is not None or queued.job.spec.pools
    shared = len(cluster.nodes) > _MAX_LISTED_NODES and not (its_own or cluster.health.barred(queued))
    if shared and cluster.now.mono < shape.standings[0]:
        return shape.standings[1]
    nodes: Iterable[NodeState] = cluster.market.suitable(shape.request)
    if queued.pins is not None:
        nodes = [node for node in nodes if queued.wants(node)]
    standing = _Standing(cluster, queued.job, queued)
    standings = Counter(
        (node in history and rank_node(shape.request.demand, node.info, history[node]).exclusion)
        or standing.of(node)
        for node in nodes
    )
    summary = _commonest(standings.items())
    if shared:
        shape.standings = (cluster.now.mono + _SHARED_S, summary)
    return summary


class _Standing:
    """Whether a node that the rankers accept could take one of the job's tasks now."""

    def __init__(self, cluster: SchedulerState, job: Job, queued: QueuedJob | None) -> None:
        self._cluster, self._job, self._queued = cluster, job, queued
        self._closed = closed_to(cluster, queued) if queued else []
        self._full = full_pools(queued) if queued else []
        self._suspended = cluster.health.reasons(queued) if queued else {}

    def of(self, node: NodeState) -> str:
        cluster, queued = self._cluster, self._queued
        stored, need = cluster.stored(node), self._job.spec.resources
        if stored.lost_at is not None:
            return _LOST
        if stored.draining:
            return _DRAINING
        if not node.connected:
            return "its agent is stopped" if stored.stopped else "not answering"
        if node in self._suspended:
            return _SUSPENDED
        if node.info.pool in self._full:
            return f"pool {node.info.pool} has the job's maximum there"
        holder = cluster.reserved.get(node)
        if holder and node in self._closed:
            return f"reserved for job {holder.job.id}: only a task whose --timeout ends in time may go first"
        if not fits(node.info.hardware, node.room, need):
            busy = f"busy: {shortage(node.info.hardware, node.room, need)}"
            if queued and holder and holder.shape is queued.shape:
                return f"{busy}, but reserved for it as its tasks end"
            withheld = next(iter(node.info.withheld_gpus.values()), None) if need.gpu_count else None
            return f"{busy}, and a GPU is not on offer: {withheld}" if withheld else busy
        declined = queued.declines.get(node) if queued else None
        if declined and declined.until < math.inf:
            return f"declined: {declined.reason}"
        return "declining every job" if node.resting else _HAS_ROOM


def _starts_by(cluster: SchedulerState, queued: QueuedJob, ahead: int) -> datetime | None:
    """Known only for a job that is next in line on some node, where all in its way have a timeout."""
    if not queued.wanted:
        return None
    nodes = [node for node, holder in cluster.reserved.items() if holder.shape.head() is queued]
    if not nodes and not ahead:
        nodes = [node for node in takers(cluster, queued) if node not in cluster.reserved]
    found = soonest(cluster, nodes, queued.request.need)
    return datetime.fromtimestamp(found[0].room_at, UTC) if found and found[0].room_at < MAX_SECONDS else None


def explanation(
    cluster: SchedulerState, job: Job, only: NodeState | None, bids: list[BidEvent]
) -> Explanation:
    queued = cluster.queue.queued_jobs.get(job.id)
    request = cluster.request(job.spec)
    history = histories(cluster, queued, next_task(queued)) if queued else {}
    standing, verdicts = _Standing(cluster, job, queued), []
    for node in [only] if only else cluster.nodes.values():
        ranking: Ranking = rank_node(
            request.demand, node.info, history.get(node, History()), cluster.market.tiebreak(node)
        )
        reason = ranking.exclusion or standing.of(node)
        verdicts.append(NodeVerdict(node.name, ranking.total, reason, ranking.ranks, ranking.reasons))
    verdicts.sort(key=lambda verdict: (-verdict.total, verdict.node))
    groups: dict[str, list[str]] = {}
    for verdict in verdicts:
        groups.setdefault(verdict.reason, []).append(verdict.node)
    ahead = sum(1 for _ in _ahead_of(cluster, queued)) if queued and job.counts["queued"] else 0
    return Explanation(
        id=job.id,
        state=job.state,
        summary=job_reason(cluster, job) or _progress(cluster, job, queued),
        ahead=ahead,
        nodes=verdicts[:_MAX_LISTED_NODES],
        groups=[
            VerdictGroup(reason, len(names), names[:5])
            for reason, names in sorted(groups.items(), key=lambda group: -len(group[1]))
        ],
        bids=bids,
        starts_by=_starts_by(cluster, queued, ahead) if queued else None,
    )


def _progress(cluster: SchedulerState, job: Job, queued: QueuedJob | None) -> str:
    if not queued:
        return job.state + _past_suspensions(cluster, job)
    names = sorted(node.name for node in queued.placed)
    where = ", ".join(names) if len(names) <= _MAX_CAUSES else plural(len(names), "node")
    return f"running on {where}{_suspensions(cluster, queued)}"
