"""Which nodes are out for a job, for its owner or for everyone, and when each is tried again."""

from collections.abc import Iterator
from itertools import takewhile

from bidwire_requester.clock import Clock
from bidwire_requester.health.streaks import Scope, Streak
from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt
from bidwire_shared.model.units import format_duration


class Suspensions:
    """`attempts.failures` decides them. None holds for a bound job, whose tasks have no other node."""

    def __init__(self, state: State, node_index: NodeIndex, clock: Clock) -> None:
        self._state, self._node_index, self._clock = state, node_index, clock
        # A scope exists only from its first failure on, so that it costs nothing while tasks succeed.
        self.jobs: dict[str, Scope] = {}
        self.owners: dict[str, Scope] = {}
        self.everyone = Scope()
        self.has_failures = False
        # What `describe` says of each node, until something changes.
        self.proven: dict[NodeState, tuple[Scope, Streak]] | None = None

    def of_job(self, queued: QueuedJob) -> Scope | None:
        if (scope := self.jobs.get(queued.job.id)) and not queued.closed:
            scope.queued = scope.latest = queued  # A `retry` gives an ended job a new one.
        return scope

    def scopes(self) -> list[Scope]:
        """The narrowest first."""
        return [*self.jobs.values(), *self.owners.values(), self.everyone]

    def since(self, scope: Scope, node: NodeState, streak: Streak) -> Iterator[Attempt]:
        """The scope's attempts that the node was given after the last that failed."""
        state = self._state
        later = takewhile(lambda a: a.seq > streak.last_seq, reversed(state.live.get(node.name, {}).values()))
        return (attempt for attempt in later if scope.covers(state.jobs[attempt.job]))

    def _against(self, queued: QueuedJob) -> list[Scope]:
        """The scopes whose suspensions hold for the job. None does if that would leave it too few nodes."""
        if not self.has_failures or queued.pins is not None:
            return []
        found = (self.of_job(queued), self.owners.get(queued.job.owner), self.everyone)
        if not (scopes := [scope for scope in found if scope and scope.suspended]):
            return []
        node_index = self._node_index
        others = (
            node
            for node in node_index.suitable(queued.request)
            if node in node_index.offered
            and not any(node in scope.suspended for scope in scopes)
            and (node not in queued.declines or queued.declines[node].busy)
        )
        return [] if queued.nodes_lacking(others) else scopes

    def _most(self, scope: Scope, queued: QueuedJob, node: NodeState) -> int | None:
        streak = scope.suspended.get(node)
        if not streak or streak.only_for not in (None, queued.request):
            return None
        on_trial = next(self.since(scope, node, streak), None)
        return 0 if on_trial or self._clock.mono < streak.trial_at else 1

    def most_tasks(self, queued: QueuedJob, node: NodeState) -> int | None:
        """How many of the job's tasks a suspended node may be given now. None for any other node."""
        if not self.has_failures:
            return None
        limits = (self._most(scope, queued, node) for scope in self._against(queued))
        return min((limit for limit in limits if limit is not None), default=None)

    def barred(self, queued: QueuedJob) -> list[NodeState]:
        """The nodes that are out for this job, though others of its shape may use them."""
        return self._out(queued, its_own=True) if queued.job.id in self.jobs else []

    def closed_to(self, queued: QueuedJob) -> list[NodeState]:
        """The nodes that are out for all of its owner's jobs, and so for its whole shape."""
        return self._out(queued, its_own=False) if self.has_failures else []

    def _out(self, queued: QueuedJob, its_own: bool) -> list[NodeState]:
        scopes = [scope for scope in self._against(queued) if bool(scope.queued) == its_own]
        return [node for scope in scopes for node in scope.suspended if self._most(scope, queued, node) == 0]

    def describe(self, node: NodeState) -> str | None:
        """The node's widest suspension, if it is known to be at fault."""
        if self.proven is None:
            self.proven = {
                its_node: (scope, streak)
                for scope in self.scopes()
                if not scope.has_ended
                for its_node, streak in scope.suspended.items()
                if streak.proven
            }
        found = self.proven.get(node)
        return self._words(node, *found) if found else None

    def at_fault(self, job_id: str) -> list[str]:
        """The names of the nodes that are known to fail this job, also for a while after its end."""
        scope = self.jobs.get(job_id)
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
        left_s = streak.trial_at - self._clock.mono
        trial = f"in {format_duration(max(round(left_s), 1))}" if left_s > 0 else "now"
        return (
            f"for {scope}: {failed}, {others} ({streak.cause})."
            f" It is tried with one task {trial}, and `bidwire resume {node.name}` puts it back"
        )
