"""Why a job waits or how it failed, in words that name the cause and what would change it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Literal

from bidwire_requester.api import explain_gang as gang
from bidwire_requester.api import explain_sharing as sharing
from bidwire_requester.api.explain_nodes import by_kind, commonest
from bidwire_requester.api.explain_start import why_deferred
from bidwire_requester.auction.preemptions import Preemptions
from bidwire_requester.autoscale.scaler import Autoscaler
from bidwire_requester.kinds import kind_of
from bidwire_requester.nodes.node_index import NodeIndex, PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.history import histories, next_task
from bidwire_requester.planning.obstacles import DRAINING, HAS_ROOM, LOST, Obstacles, absence
from bidwire_requester.planning.plan import plan_job
from bidwire_requester.planning.pools import full_pools
from bidwire_requester.planning.reservations import forecast_on, soonest, willing_nodes
from bidwire_requester.queue.waiting import Declined, QueuedJob, Shape
from bidwire_requester.ranking.chain import cause_in, objections, rank_node
from bidwire_requester.ranking.labels import rank_labels
from bidwire_requester.ranking.ranker import EXCLUDED, History
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Job
from bidwire_shared.model.resources import fits, shortage
from bidwire_shared.model.units import describe_need, plural
from bidwire_shared.pricing.holdings import environment_key
from bidwire_shared.protocol.auction_views import BidEvent, Explanation, NodeVerdict, VerdictGroup
from bidwire_shared.wire import MAX_SECONDS

_MAX_LISTED_NODES = 200
_MAX_CAUSES = 3
_MAX_COUNTED_AHEAD = 1000
# A decline still stands for this long after its node may be asked again.
_NEXT_ANSWER_S = 5.0
# The causes of a decline that do not pass by themselves.
_LASTING_CAUSES = ("workdir", "input", "engine", "confinement")


class Explainer:
    def __init__(self, cluster: SchedulerState, autoscaler: Autoscaler, preemptions: Preemptions) -> None:
        self._cluster, self._autoscaler, self._preemptions = cluster, autoscaler, preemptions

    def never_fits(self, queued: QueuedJob) -> str | None:
        """Why no node that the cluster has or can launch could take a task even when empty, if that is so."""
        node_index, request, may_launch = self._cluster.node_index, queued.request, not queued.kind.is_bound
        needed = queued.kind.nodes_needed(queued.job.spec)
        if queued.job.spec.nodes > 1 and (by_pool := self._autoscaler.most_nodes(request)):
            too_few = gang.too_few_nodes(queued, by_pool, self._autoscaler.could_launch(request))
            return too_few or sharing.never_within_limit(queued)
        found = sum(1 for _ in islice(node_index.suitable(request), needed))
        if found == needed or (may_launch and self._autoscaler.could_launch(request)):
            return sharing.never_within_limit(queued)
        if found:
            return f"verify needs {needed} different nodes, and only {found} could take it, until more join"
        unlaunchable = self._autoscaler.why_not(request) if may_launch else None
        if not node_index.node_classes:
            pools = f", and {unlaunchable}. Change the job or the pool, or" if unlaunchable else ":"
            return f"the cluster has no node{pools} start one with `bidwire node`"
        return _kept(
            queued.shape, "misfit", node_index.membership, partial(_misfit, node_index, request, unlaunchable)
        )

    def declined(self, job: Job) -> Literal["for_now", "for_good"] | None:
        """None while some node has not declined it, or a pool may launch one."""
        queued = self._cluster.queue.jobs.get(job.id)
        if not queued or not (declines := _declines_of_all(self._cluster, queued)):
            return None
        if not queued.kind.is_bound and self._autoscaler.could_launch(queued.request):
            return None
        lasts = all(its.until == math.inf or its.cause in _LASTING_CAUSES for its in declines)
        return "for_good" if lasts else "for_now"

    def reason(self, job: Job) -> str | None:
        """None for a job that is simply running, or has succeeded."""
        cluster, queued = self._cluster, self._cluster.queue.jobs.get(job.id)
        if not queued:
            if job.state == "failed":
                return _failure(job) + _past_suspensions(cluster, job)
            return "cancelled" if job.state == "cancelled" else None
        preempted = sharing.own_preemption(cluster, queued)
        if job.counts["queued"] or job.again:
            return _sentences(self._waiting(queued), preempted) + _suspensions(cluster, queued)
        if away := [node.name for node in queued.placed if not node.connected]:
            return f"node {away[0]} is silent: its tasks stay there unless it is lost"
        if preempted:
            return preempted
        attempts = (attempt for node in queued.placed for attempt in cluster.state.live[node.name].values())
        if any(attempt.job == job.id and attempt.stop for attempt in attempts):
            return gang.why_stopping(queued) or "stopping: waiting for its processes to end"
        return _building(cluster, queued) if job.spec.requirements else None

    def explanation(self, job: Job, only: NodeState | None, bids: list[BidEvent]) -> Explanation:
        cluster, queued = self._cluster, self._cluster.queue.jobs.get(job.id)
        demand, standing, verdicts = cluster.request_of(job).demand, _standing(cluster, job), []
        history = histories(cluster, queued, next_task(queued)) if queued else {}
        for node in [only] if only else cluster.nodes.values():
            ranking = rank_node(
                demand, node.info, history.get(node, History()), cluster.node_index.tiebreak(node)
            )
            reason = ranking.exclusion or standing(node)
            verdicts.append(NodeVerdict(node.name, ranking.total, reason, ranking.ranks, ranking.reasons))
        verdicts.sort(key=lambda verdict: (-verdict.total, verdict.node))
        groups: dict[str, list[str]] = {}
        for verdict in verdicts:
            groups.setdefault(verdict.reason, []).append(verdict.node)
        ahead = sum(1 for _ in self._ahead_of(queued)) if queued and job.counts["queued"] else 0
        summary = self.reason(job) or _progress(cluster, job, queued)
        return Explanation(
            id=job.id,
            state=job.state,
            summary=summary + (_in_its_way(cluster, queued) if queued else ""),
            ahead=ahead,
            nodes=verdicts[:_MAX_LISTED_NODES],
            groups=[
                VerdictGroup(reason, len(names), names[:5])
                for reason, names in sorted(groups.items(), key=lambda group: -len(group[1]))
            ],
            bids=bids,
            starts_by=_starts_by(cluster, queued, ahead) if queued else None,
        )

    def _waiting(self, queued: QueuedJob) -> str:
        cluster, job = self._cluster, queued.job
        if job.is_deferred:
            return why_deferred(cluster, job)
        if cause := self.never_fits(queued) or sharing.stopped_for(cluster, self._preemptions, queued):
            return cause
        if queued.limit and queued.at_once >= queued.limit:
            is_its_own = queued.limit == job.spec.max_running
            limit = "its max_running" if is_its_own else "the sum of its pools' maximums"
            return f"it runs {queued.limit:,} at once, which is {limit}: the next starts when one ends"
        # Also while they are asked again, or the reason would flicker.
        if _declines_of_all(cluster, queued):
            waiting = f"no node will take it as it is: {_standings(cluster, queued)}"
            return "; ".join(filter(None, [self._autoscaler.waiting_reason(queued), waiting]))
        if not queued.wanted:
            return _between_attempts(cluster, queued)
        if cause := sharing.at_limit(queued):
            return cause
        if queued in cluster.queue.arriving:
            return "just submitted: it enters the queue in a moment, with other short jobs"
        ahead = sum(1 for _ in islice(self._ahead_of(queued), _MAX_COUNTED_AHEAD))
        more = " or more" if ahead == _MAX_COUNTED_AHEAD else ""
        place = f", behind {plural(ahead, 'job')}{more}" if ahead else ""
        waiting = f"waiting for a node with {describe_need(queued.request.need)} free{place}"
        if job.spec.nodes > 1:
            waiting = gang.awaited_nodes(cluster, queued, place)
        standings = _standings(cluster, queued) or "the cluster has none that suits it"
        parts = self._autoscaler.waiting_reason(queued), f"{waiting}: {standings}"
        return "; ".join(filter(None, [*parts, sharing.among_owners(cluster, queued)]))

    def _ahead_of(self, queued: QueuedJob) -> Iterator[QueuedJob]:
        """A job that never fits holds nothing back. With a selector on `name`, that is dear to tell."""

        def counts(request: PlacementRequest) -> bool:
            is_suited = request.by_name or any(self._cluster.node_index.suitable(request))
            return is_suited or self._autoscaler.could_launch(request)

        return self._cluster.queue.ahead_of(queued, counts)


def _building(cluster: SchedulerState, queued: QueuedJob) -> str | None:
    job = queued.job
    holders = cluster.node_index.holders.get(environment_key(job.owner, job.spec), {})
    names = [
        node.name
        for node in queued.placed
        if node not in holders
        and any(a.job == job.id and a.started_at is None for a in cluster.state.live[node.name].values())
    ]
    more = f" and {plural(len(names) - 1, 'other node')}" if names[1:] else ""
    return f"building its environment on {names[0]}{more}" if names else None


def _sentences(first: str, second: str | None) -> str:
    return f"{first}. {second[:1].upper()}{second[1:]}" if second else first


def _kept(shape: Shape, name: str, stamp: int, make: Callable[[], str]) -> str:
    """A text that all jobs of the shape share for as long as the stamp stays."""
    if name not in shape.explained or shape.explained[name][0] != stamp:
        shape.explained[name] = stamp, make()
    return shape.explained[name][1]


def _misfit(node_index: NodeIndex, request: PlacementRequest, unlaunchable: str | None) -> str:
    """Why each node is excluded, and what would change that. It costs a ranking of every class of node."""
    if request.by_name:
        nodes = [(node.info, 1) for node_class in node_index.node_classes for node in node_class.members]
    else:
        nodes = [(node_class.info, len(node_class.members)) for node_class in node_index.node_classes]
    # What is wrong with the nodes that the job does not select is beside the point, if it selects any.
    selected = [its for its in nodes if rank_labels(request.demand, its[0], History()).rank != EXCLUDED]
    found = [(objections(request.demand, info), count) for info, count in selected or nodes]
    advised = Counter(result.advice for results, _ in found for result in results if result.advice)
    counts: Counter[str] = Counter()
    for results, count in found:
        counts[cause_in(results)] += count
    causes = commonest(counts)
    causes += f"; {unlaunchable}" if unlaunchable else ""
    advice = "; ".join(text for text, _ in advised.most_common(_MAX_CAUSES)) or "add one that can"
    which = "node that it selects" if 0 < len(selected) < len(nodes) else "node"
    return f"no {which} could ever take it: {causes}. {advice[:1].upper()}{advice[1:]}"


def _failure(job: Job) -> str:
    index = job.last_failed
    if index is None or job.task_state(index) != "failed":
        failed = (index for index, task in job.tasks.items() if task.state == "failed")
        index = job.expired[0][0] if job.expired else next(failed)
    if not (task := job.tasks.get(index)):
        cause = job.expiry
    elif task.given_up:
        cause = f"{task.given_up} ({task.node})" if task.node else task.given_up
    else:
        cause = kind_of(job.spec).why_failed(job, task)
    if job.count == 1:
        return cause
    return f"{job.counts['failed']:,} of {job.count:,} tasks failed; task {index}: {cause}"


def _suspensions(cluster: SchedulerState, queued: QueuedJob) -> str:
    if queued.job.is_deferred or not (reasons := cluster.suspensions.reasons(queued)):
        return ""
    node, reason = next(iter(reasons.items()))
    more = f", like {len(reasons) - 1:,} more," if len(reasons) > 1 else ""
    return f". Node {node.name}{more} is suspended {reason}"


def _past_suspensions(cluster: SchedulerState, job: Job) -> str:
    if not (names := cluster.suspensions.at_fault(job.id)):
        return ""
    more = f", like {len(names) - 1:,} more," if names[1:] else ""
    advice = f": `bidwire retry {job.id}` runs the failed ones elsewhere" if job.counts["failed"] else ""
    return f". Node {names[0]}{more} was suspended for it, since its tasks kept failing there{advice}"


def _between_attempts(cluster: SchedulerState, queued: QueuedJob) -> str:
    """For a job with nothing in the queue."""
    job = queued.job
    if queued.pins is not None:
        if job.unstarted:
            return "every node that it matches is draining: `bidwire resume` opens one again"
        if away := [job.tasks[index].node for index in job.again if job.tasks[index].node not in queued.pins]:
            stored = cluster.state.nodes.get(min(away))
            if not stored or stored.lost_at is not None:
                why = LOST
            elif stored.draining:
                why = DRAINING
            else:
                why = "no longer a match for the job: see `bidwire why --node`"
            more = f", and {len(away) - 1:,} more" if away[1:] else ""
            return f"waiting for node {min(away)}{more}: it is {why}"
    index = next_task(queued)
    return (index is not None and queued.kind.why_again(job.tasks[index])) or "nodes are bidding for it"


def _declines_of_all(cluster: SchedulerState, queued: QueuedJob) -> list[Declined]:
    """Empty unless each present node that suits the job has lately declined it, and room would not help."""
    found = []
    for node in filter(queued.wants, cluster.node_index.suitable(queued.request)) if queued.declines else ():
        if absence(cluster, node):
            continue
        declined = queued.declines.get(node)
        if not declined or declined.busy or declined.until + _NEXT_ANSWER_S < cluster.clock.mono:
            return []
        found.append(declined)
    return found


def _standings(cluster: SchedulerState, queued: QueuedJob) -> str:
    """Every client that waits asks for this, so on a large cluster equal jobs share it for a second."""
    request, history = queued.request, histories(cluster, queued, next_task(queued))

    def summary() -> str:
        standing = _standing(cluster, queued.job)
        found = Counter(
            (node in history and rank_node(request.demand, node.info, history[node]).exclusion)
            or standing(node)
            for node in filter(queued.wants, cluster.node_index.suitable(request))
        )
        return by_kind(found)

    its_own = history or queued.declines or queued.kind.is_bound or queued.job.spec.pools
    if len(cluster.nodes) <= _MAX_LISTED_NODES or its_own or cluster.suspensions.barred(queued):
        return summary()
    return _kept(queued.shape, "standings", int(cluster.clock.mono), summary)


def _standing(cluster: SchedulerState, job: Job) -> Callable[[NodeState], str]:
    """Says whether a node that the rankers accept could take one of the job's tasks now."""
    queued, need = cluster.queue.jobs.get(job.id), job.spec.resources
    obstacles, full = (Obstacles(cluster, queued), full_pools(queued)) if queued else (None, [])

    def standing(node: NodeState) -> str:
        if why := absence(cluster, node):
            return why
        if node.info.pool in full:
            return f"pool {node.info.pool} has the job's maximum there"
        if obstacles:
            return obstacles.describe(node)
        hardware = node.info.hardware
        return HAS_ROOM if fits(hardware, node.room, need) else f"busy: {shortage(hardware, node.room, need)}"

    return standing


def _in_its_way(cluster: SchedulerState, queued: QueuedJob) -> str:
    """On the nodes that are reserved for the job, what would have to stop for it to start now."""
    nodes = cluster.reserved_for(queued)
    newest_first = [each for node in nodes for each in reversed(cluster.state.live[node.name].values())]
    if not nodes or not (stops := plan_job(cluster, queued, nodes, 1, newest_first).stops):
        return ""
    tasks = dict.fromkeys((attempt.job, attempt.index) for attempt in stops)
    jobs = Counter(job for job, _ in tasks).most_common(_MAX_CAUSES)
    where = _named({attempt.node for attempt in stops})
    return f". In its way on {where}: " + ", ".join(f"{plural(n, 'task')} of job {job}" for job, n in jobs)


def _named(nodes: Collection[str]) -> str:
    return ", ".join(sorted(nodes)) if len(nodes) <= _MAX_CAUSES else plural(len(nodes), "node")


def _starts_by(cluster: SchedulerState, queued: QueuedJob, ahead: int) -> datetime | None:
    """Known only for a job that is next in line on some node, where all in its way have a timeout."""
    if not queued.wanted or not queued.shape.allowed:
        return None
    nodes = [node for node, holder in cluster.reserved.items() if holder.shape.head() is queued]
    if queued.job.spec.nodes > 1:
        # Only its reservation keeps the first nodes free until the last is.
        each = (forecast_on(cluster, node, queued.request.need) for node in nodes)
        room_at = max((its.room_at if its else math.inf for its in each), default=math.inf)
        return datetime.fromtimestamp(room_at, UTC) if room_at < MAX_SECONDS else None
    if not nodes and not ahead:
        nodes = [node for node in willing_nodes(cluster, queued) if node not in cluster.reserved]
    found = soonest(cluster, nodes, queued.request.need)
    return datetime.fromtimestamp(found[0].room_at, UTC) if found and found[0].room_at < MAX_SECONDS else None


def _progress(cluster: SchedulerState, job: Job, queued: QueuedJob | None) -> str:
    if not queued:
        return job.state + _past_suspensions(cluster, job)
    return f"running on {_named([node.name for node in queued.placed])}{_suspensions(cluster, queued)}"
