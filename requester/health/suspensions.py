"""Takes a failing node out for a job, then for its owner, then for everyone, and tries it again later."""

from collections.abc import Iterator
from itertools import filterfalse, islice, takewhile
from operator import attrgetter

from requester.attempts.evidence import compare, lasted_s
from requester.health.streaks import Scope, Streak
from requester.nodes.node_state import NodeState
from requester.queue.waiting import QueuedJob
from requester.scheduler_state import SchedulerState
from requester.state.entities import Attempt
from shared.units import format_duration

_REVIEW_S = 1.0
# A comparison is not repeated for this long, for each thing that it looked at.
_REST_PER_ITEM_S = 0.00005
# A streak that has not taken its node out is forgotten after this long.
_STALE_S = 3600.0
_RECENT_TASKS = 64
_OWNERS_FOR_EVERYONE = 2


class Health:
    """A scope exists only from its first failure on, so that it costs nothing while tasks succeed.

    Jobs for every node have no other node to go to. They are neither counted nor held back.
    """

    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._jobs: dict[str, Scope] = {}
        self._owners: dict[str, Scope] = {}
        self._everyone = Scope()
        self._reviewing = False
        # What `describe` says of each node, until something changes.
        self._proven: dict[NodeState, tuple[Scope, Streak]] | None = None

    def scopes_for(self, queued: QueuedJob) -> tuple[Scope, Scope]:
        """The job's and its owner's. Call when a task of it fails."""
        job, nodes = queued.job, self._cluster.nodes
        if not (scope := self._of_job(queued)):
            scope = self._jobs[job.id] = Scope(queued)
            for task in islice(reversed(job.tasks.values()), queued.active + _RECENT_TASKS):
                if task.state == "succeeded" and (won := task.accepted()) and won.node in nodes:
                    scope.add_success(nodes[won.node], job.spec)
        if job.owner not in self._owners:
            self._owners[job.owner] = Scope(owner=job.owner)
        if not self._reviewing:
            self._reviewing = True
            self._cluster.after(_REVIEW_S, self._review)
        return scope, self._owners[job.owner]

    def _of_job(self, queued: QueuedJob) -> Scope | None:
        if (scope := self._jobs.get(queued.job.id)) and not queued.closed:
            scope.queued = scope.latest = queued  # A `retry` gives an ended job a new one.
        return scope

    def scopes(self) -> list[Scope]:
        """The narrowest first."""
        return [*self._jobs.values(), *self._owners.values(), self._everyone]

    def failed(self, node: NodeState, queued: QueuedJob, attempt: Attempt) -> None:
        if queued.pins is not None or attempt.stop:
            return
        now = self._cluster.now.mono
        if node in self._everyone.streaks:
            self._everyone.add_failure(node, queued, attempt, now)
        for scope in self.scopes_for(queued):
            scope.add_failure(node, queued, attempt, now)
            # It may turn against this node, or clear those that this node was the evidence against.
            if scope.suspects and now >= scope.compare_at:
                self._compare(scope)

    def succeeded(self, node: NodeState, queued: QueuedJob, attempt: Attempt) -> None:
        if not self._reviewing or queued.pins is not None:
            return
        for scope in self._of_job(queued), self._owners.get(queued.job.owner), self._everyone:
            if scope and (scope.streaks or scope.queued):
                scope.add_success(node, queued.job.spec)
                # A task from before the failures says nothing about the node as it is now.
                if (streak := scope.streaks.get(node)) and attempt.seq > streak.first_seq:
                    self._recover(scope, node)

    def resume(self, node: NodeState) -> None:
        """Forget all that is held against the node."""
        for scope in self.scopes():
            self._put_back(scope, node)
            scope.recovered.pop(node, None)

    def _recover(self, scope: Scope, node: NodeState) -> None:
        scope.recovered[node] = len(scope.streaks[node].failed)
        self._put_back(scope, node)

    def _put_back(self, scope: Scope, node: NodeState) -> None:
        if streak := scope.suspended.get(node):
            if streak.proven:
                self._cluster.note("info", "node back in use", node=node.name, scope=str(scope))
            self._reopen(scope, node)
        scope.end_streak(node)

    def _reopen(self, scope: Scope, node: NodeState) -> None:
        """Have the scheduler look at the node again."""
        self._proven = None
        self._cluster.market.moved(node, gained=True)
        if scope.queued:
            self._cluster.queue.wake(scope.queued)

    def _compare(self, scope: Scope) -> None:
        cluster, before = self._cluster, scope.suspended
        known = {node for node, streak in before.items() if streak.proven}
        scope.compare_at = cluster.now.mono + compare(cluster, scope) * _REST_PER_ITEM_S
        self._proven = None
        for node in before:
            if node not in scope.suspended:
                self._reopen(scope, node)
        for node, streak in scope.suspended.items():
            if streak.proven and node not in known:
                cluster.note("warning", "node suspended", node=node.name, scope=str(scope), last=streak.cause)
                if not scope.queued:
                    self._widen(node, streak)

    def _widen(self, node: NodeState, streak: Streak) -> None:
        """One owner's jobs may need what no other's do, so they never take a node from the others."""
        against = [
            its for scope in self._owners.values() if (its := scope.suspended.get(node)) and its.proven
        ]
        if len(against) >= _OWNERS_FOR_EVERYONE and node not in self._everyone.streaks:
            failed = {job: program for its in against for job, program in its.failed.items()}
            wide = Streak(streak.last_seq, streak.last_seq, failed, streak.longest_s, streak.at, streak.cause)
            wide.proven, wide.harmless = True, streak.harmless
            self._everyone.streaks[node] = self._everyone.suspended[node] = wide

    def _review(self) -> None:
        """Tasks outlive failures, waits end, and other nodes come and go, all with no event here."""
        cluster = self._cluster
        self._jobs = {job_id: scope for job_id, scope in self._jobs.items() if self._is_needed(scope)}
        self._proven = None
        for scope in filterfalse(attrgetter("has_ended"), self.scopes()):
            for node, streak in list(scope.streaks.items()):
                stale = node not in scope.suspended and cluster.now.mono > streak.at + _STALE_S
                if stale or cluster.nodes.get(node.name) is not node:
                    self._put_back(scope, node)
                elif node.prefetch_queues and any(
                    lasted_s(cluster, a) >= streak.survival_s for a in self._since(scope, node, streak)
                ):
                    self._recover(scope, node)
            if scope.suspects and scope is not self._everyone and cluster.now.mono >= scope.compare_at:
                self._compare(scope)
            for node in scope.suspended:
                self._reopen(scope, node)
        self._owners = {owner: scope for owner, scope in self._owners.items() if scope.streaks}
        self._reviewing = bool(self._jobs or self._owners or self._everyone.streaks)
        if self._reviewing:
            cluster.after(_REVIEW_S, self._review)

    def _is_needed(self, scope: Scope) -> bool:
        """An ended job's is kept a while, so that a `retry` does not send its tasks to the same node."""
        cutoff = self._cluster.now.mono - _STALE_S
        return not scope.has_ended or any(its.proven and its.at > cutoff for its in scope.suspended.values())

    def _since(self, scope: Scope, node: NodeState, streak: Streak) -> Iterator[Attempt]:
        """The scope's attempts that the node was given after the last that failed."""
        state = self._cluster.state
        later = takewhile(lambda a: a.seq > streak.last_seq, reversed(state.live.get(node.name, {}).values()))
        return (attempt for attempt in later if scope.covers(state.jobs[attempt.job]))

    def _against(self, queued: QueuedJob) -> list[Scope]:
        """The scopes whose suspensions hold for the job. None does if that would leave it too few nodes."""
        if not self._reviewing or queued.pins is not None:
            return []
        found = (self._of_job(queued), self._owners.get(queued.job.owner), self._everyone)
        if not (scopes := [scope for scope in found if scope and scope.suspended]):
            return []
        market, verify = self._cluster.market, queued.job.spec.verify
        others = (
            node
            for node in market.suitable(queued.request)
            if node in market.offered
            and not any(node in scope.suspended for scope in scopes)
            and (node not in queued.declines or queued.declines[node].busy)
        )
        needed = verify.replicas if verify else 1
        return scopes if len(list(islice(others, needed))) == needed else []

    def _most(self, scope: Scope, queued: QueuedJob, node: NodeState) -> int | None:
        streak = scope.suspended.get(node)
        if not streak or streak.only_for not in (None, queued.request):
            return None
        on_trial = next(self._since(scope, node, streak), None)
        return 0 if on_trial or self._cluster.now.mono < streak.trial_at else 1

    def most_tasks(self, queued: QueuedJob, node: NodeState) -> int | None:
        """How many of the job's tasks a suspended node may be given now. None for any other node."""
        if not self._reviewing:
            return None
        limits = (self._most(scope, queued, node) for scope in self._against(queued))
        return min((limit for limit in limits if limit is not None), default=None)

    def barred(self, queued: QueuedJob) -> list[NodeState]:
        """The nodes that are out for this job, though others of its shape may use them."""
        return self._out(queued, its_own=True) if queued.job.id in self._jobs else []

    def closed_to(self, queued: QueuedJob) -> list[NodeState]:
        """The nodes that are out for all of its owner's jobs, and so for its whole shape."""
        return self._out(queued, its_own=False) if self._reviewing else []

    def _out(self, queued: QueuedJob, its_own: bool) -> list[NodeState]:
        scopes = [scope for scope in self._against(queued) if bool(scope.queued) == its_own]
        return [node for scope in scopes for node in scope.suspended if self._most(scope, queued, node) == 0]

    def describe(self, node: NodeState) -> str | None:
        """The node's widest suspension, if it is known to be at fault."""
        if self._proven is None:
            self._proven = {
                its_node: (scope, streak)
                for scope in self.scopes()
                if not scope.has_ended
                for its_node, streak in scope.suspended.items()
                if streak.proven
            }
        found = self._proven.get(node)
        return self._words(node, *found) if found else None

    def at_fault(self, job_id: str) -> list[str]:
        """The names of the nodes that are known to fail this job, also for a while after its end."""
        scope = self._jobs.get(job_id)
        return [node.name for node, streak in scope.suspended.items() if streak.proven] if scope else []

    def reasons(self, queued: QueuedJob) -> dict[NodeState, str]:
        """Why each node is out for this job."""
        return {
            node: self._words(node, scope, streak)
            for scope in self._against(queued)
            for node, streak in scope.suspended.items()
            if self._most(scope, queued, node) is not None
        }

    def _words(self, node: NodeState, scope: Scope, streak: Streak) -> str:
        failed = f"{len(streak.failed)} {'tasks' if scope.queued else 'jobs'} in a row failed there"
        others = "and not on other nodes" if streak.proven else "so other nodes are tried first"
        left_s = streak.trial_at - self._cluster.now.mono
        trial = f"in {format_duration(max(round(left_s), 1))}" if left_s > 0 else "now"
        return (
            f"for {scope}: {failed}, {others} ({streak.cause})."
            f" It is tried with one task {trial}, and `bidwire resume {node.name}` puts it back"
        )
