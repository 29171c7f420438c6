"""Takes a failing node out for a job, then for its owner, then for everyone, and puts it back."""

from itertools import filterfalse, islice
from operator import attrgetter

from msgspec.structs import replace

from bidwire_requester.attempts.evidence import compare, is_rerun_free, lasted_s
from bidwire_requester.health.streaks import Scope, Streak
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt
from bidwire_shared.model.requirements import BUILD_FAILED
from bidwire_shared.protocol.messages import Ended

_REVIEW_S = 1.0
# A comparison is not repeated for this long, for each thing that it looked at.
_REST_PER_ITEM_S = 0.00005
# A streak that has not taken its node out is forgotten after this long.
_STALE_S = 3600.0
_RECENT_TASKS = 64
_OWNERS_FOR_EVERYONE = 2


class Failures:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster, self._out = cluster, cluster.suspensions

    def is_free(self, node: NodeState, queued: QueuedJob, attempt: Attempt, report: Ended) -> bool:
        """Whether the failure that is being reported costs its task no retry."""
        unstarted = attempt.started_at is None and report.started_at is None
        if attempt.stop == "cancel" or not (unstarted or report.rerun):
            return False
        return is_rerun_free(
            self._cluster, queued, node, attempt, report.rerun, not unstarted, self._scopes_for
        )

    def _scopes_for(self, queued: QueuedJob) -> tuple[Scope, Scope]:
        """The job's and its owner's. Call when a task of it fails."""
        job, nodes = queued.job, self._cluster.nodes
        if not (scope := self._out.of_job(queued)):
            scope = self._out.jobs[job.id] = Scope(queued)
            for task in islice(reversed(job.tasks.values()), queued.active + _RECENT_TASKS):
                if task.state == "succeeded" and (won := task.accepted()) and won.node in nodes:
                    scope.add_success(nodes[won.node], job.spec)
        if job.owner not in self._out.owners:
            self._out.owners[job.owner] = Scope(owner=job.owner)
        if not self._out.has_failures:
            self._out.has_failures = True
            self._cluster.clock.after(_REVIEW_S, self._review)
        return scope, self._out.owners[job.owner]

    def failed(self, node: NodeState, queued: QueuedJob, attempt: Attempt) -> None:
        # Requirements that do not build on a node say nothing about its other work.
        if queued.pins is not None or attempt.stop or (attempt.error or "").startswith(BUILD_FAILED):
            return
        if replace(attempt, advanced=queued.job.whole(attempt).advanced).ran_out_of_time:
            return
        now = self._cluster.clock.mono
        if node in self._out.everyone.streaks:
            self._out.everyone.add_failure(node, queued, attempt, now)
        for scope in self._scopes_for(queued):
            scope.add_failure(node, queued, attempt, now)
            # It may turn against this node, or clear those that this node was the evidence against.
            if scope.suspects and now >= scope.compare_at:
                self._compare(scope)

    def succeeded(self, node: NodeState, queued: QueuedJob, attempt: Attempt) -> None:
        if not self._out.has_failures or queued.pins is not None:
            return
        for scope in self._out.of_job(queued), self._out.owners.get(queued.job.owner), self._out.everyone:
            if scope and (scope.streaks or scope.queued):
                scope.add_success(node, queued.job.spec)
                # A task from before the failures says nothing about the node as it is now.
                if (streak := scope.streaks.get(node)) and attempt.seq > streak.first_seq:
                    self._recover(scope, node)

    def resume(self, node: NodeState) -> None:
        """Forget all that is held against the node."""
        for scope in self._out.scopes():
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
        self._out.proven = None
        self._cluster.node_index.moved(node, gained=True)
        if scope.queued:
            self._cluster.queue.wake(scope.queued)

    def _compare(self, scope: Scope) -> None:
        cluster, before = self._cluster, scope.suspended
        known = {node for node, streak in before.items() if streak.proven}
        scope.compare_at = cluster.clock.mono + compare(cluster, scope) * _REST_PER_ITEM_S
        self._out.proven = None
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
            its for scope in self._out.owners.values() if (its := scope.suspended.get(node)) and its.proven
        ]
        if len(against) >= _OWNERS_FOR_EVERYONE and node not in self._out.everyone.streaks:
            failed = {job: program for its in against for job, program in its.failed.items()}
            wide = Streak(streak.last_seq, streak.last_seq, failed, streak.longest_s, streak.at, streak.cause)
            wide.proven, wide.harmless = True, streak.harmless
            self._out.everyone.streaks[node] = self._out.everyone.suspended[node] = wide

    def _review(self) -> None:
        """Tasks outlive failures, waits end, and other nodes come and go, all with no event here."""
        cluster = self._cluster
        self._out.jobs = {job_id: scope for job_id, scope in self._out.jobs.items() if self._is_needed(scope)}
        self._out.proven = None
        for scope in filterfalse(attrgetter("has_ended"), self._out.scopes()):
            for node, streak in list(scope.streaks.items()):
                stale = node not in scope.suspended and cluster.clock.mono > streak.at + _STALE_S
                if stale or cluster.nodes.get(node.name) is not node:
                    self._put_back(scope, node)
                elif node.prefetch_queues and any(
                    lasted_s(cluster, a) >= streak.survival_s for a in self._out.since(scope, node, streak)
                ):
                    self._recover(scope, node)
            if scope.suspects and scope is not self._out.everyone and cluster.clock.mono >= scope.compare_at:
                self._compare(scope)
            for node in scope.suspended:
                self._reopen(scope, node)
        self._out.owners = {owner: scope for owner, scope in self._out.owners.items() if scope.streaks}
        self._out.has_failures = bool(self._out.jobs or self._out.owners or self._out.everyone.streaks)
        if self._out.has_failures:
            cluster.clock.after(_REVIEW_S, self._review)

    def _is_needed(self, scope: Scope) -> bool:
        """An ended job's is kept a while, so that a `retry` does not send its tasks to the same node."""
        cutoff = self._cluster.clock.mono - _STALE_S
        return not scope.has_ended or any(its.proven and its.at > cutoff for its in scope.suspended.values())
