"""Takes a failing node out for a job, then for its owner, then for everyone, and tries it again later."""

from collections.abc import Iterator
from itertools import filterfalse, islice, takewhile
from operator import attrgetter

from requester.attempts.evidence import compare, lasted_s
from requester.health.streaks import Scope, Streak
from requester.nodes.node_state import Peer
from requester.queue.waiting import Ticket
from requester.scheduler_state import Books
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

    def __init__(self, books: Books) -> None:
        self._books = books
        self._jobs: dict[str, Scope] = {}
        self._owners: dict[str, Scope] = {}
        self._everyone = Scope()
        self._reviewing = False
        # What `describe` says of each node, until something changes.
        self._proven: dict[Peer, tuple[Scope, Streak]] | None = None

    def scopes_for(self, ticket: Ticket) -> tuple[Scope, Scope]:
        """The job's and its owner's. Call when a task of it fails."""
        job, peers = ticket.job, self._books.peers
        if not (scope := self._of_job(ticket)):
            scope = self._jobs[job.id] = Scope(ticket)
            for task in islice(reversed(job.tasks.values()), ticket.active + _RECENT_TASKS):
                if task.state == "succeeded" and (won := task.accepted()) and won.node in peers:
                    scope.add_success(peers[won.node], job.spec)
        if job.owner not in self._owners:
            self._owners[job.owner] = Scope(owner=job.owner)
        if not self._reviewing:
            self._reviewing = True
            self._books.after(_REVIEW_S, self._review)
        return scope, self._owners[job.owner]

    def _of_job(self, ticket: Ticket) -> Scope | None:
        if (scope := self._jobs.get(ticket.job.id)) and not ticket.closed:
            scope.ticket = scope.latest = ticket  # A `retry` gives an ended job a new one.
        return scope

    def scopes(self) -> list[Scope]:
        """The narrowest first."""
        return [*self._jobs.values(), *self._owners.values(), self._everyone]

    def failed(self, peer: Peer, ticket: Ticket, attempt: Attempt) -> None:
        if ticket.pins is not None or attempt.stop:
            return
        now = self._books.now.mono
        if peer in self._everyone.streaks:
            self._everyone.add_failure(peer, ticket, attempt, now)
        for scope in self.scopes_for(ticket):
            scope.add_failure(peer, ticket, attempt, now)
            # It may turn against this node, or clear those that this node was the evidence against.
            if scope.suspects and now >= scope.compare_at:
                self._compare(scope)

    def succeeded(self, peer: Peer, ticket: Ticket, attempt: Attempt) -> None:
        if not self._reviewing or ticket.pins is not None:
            return
        for scope in self._of_job(ticket), self._owners.get(ticket.job.owner), self._everyone:
            if scope and (scope.streaks or scope.ticket):
                scope.add_success(peer, ticket.job.spec)
                # A task from before the failures says nothing about the node as it is now.
                if (streak := scope.streaks.get(peer)) and attempt.seq > streak.first_seq:
                    self._recover(scope, peer)

    def resume(self, peer: Peer) -> None:
        """Forget all that is held against the node."""
        for scope in self.scopes():
            self._put_back(scope, peer)
            scope.recovered.pop(peer, None)

    def _recover(self, scope: Scope, peer: Peer) -> None:
        scope.recovered[peer] = len(scope.streaks[peer].failed)
        self._put_back(scope, peer)

    def _put_back(self, scope: Scope, peer: Peer) -> None:
        if streak := scope.suspended.get(peer):
            if streak.proven:
                self._books.note("info", "node back in use", node=peer.name, scope=str(scope))
            self._reopen(scope, peer)
        scope.end_streak(peer)

    def _reopen(self, scope: Scope, peer: Peer) -> None:
        """Have the scheduler look at the node again."""
        self._proven = None
        self._books.market.moved(peer, gained=True)
        if scope.ticket:
            self._books.queue.wake(scope.ticket)

    def _compare(self, scope: Scope) -> None:
        books, before = self._books, scope.suspended
        known = {peer for peer, streak in before.items() if streak.proven}
        scope.compare_at = books.now.mono + compare(books, scope) * _REST_PER_ITEM_S
        self._proven = None
        for peer in before:
            if peer not in scope.suspended:
                self._reopen(scope, peer)
        for peer, streak in scope.suspended.items():
            if streak.proven and peer not in known:
                books.note("warning", "node suspended", node=peer.name, scope=str(scope), last=streak.cause)
                if not scope.ticket:
                    self._widen(peer, streak)

    def _widen(self, peer: Peer, streak: Streak) -> None:
        """One owner's jobs may need what no other's do, so they never take a node from the others."""
        against = [
            its for scope in self._owners.values() if (its := scope.suspended.get(peer)) and its.proven
        ]
        if len(against) >= _OWNERS_FOR_EVERYONE and peer not in self._everyone.streaks:
            failed = {job: program for its in against for job, program in its.failed.items()}
            wide = Streak(streak.last_seq, streak.last_seq, failed, streak.longest_s, streak.at, streak.cause)
            wide.proven, wide.harmless = True, streak.harmless
            self._everyone.streaks[peer] = self._everyone.suspended[peer] = wide

    def _review(self) -> None:
        """Tasks outlive failures, waits end, and other nodes come and go, all with no event here."""
        books = self._books
        self._jobs = {job_id: scope for job_id, scope in self._jobs.items() if self._is_needed(scope)}
        self._proven = None
        for scope in filterfalse(attrgetter("has_ended"), self.scopes()):
            for peer, streak in list(scope.streaks.items()):
                stale = peer not in scope.suspended and books.now.mono > streak.at + _STALE_S
                if stale or books.peers.get(peer.name) is not peer:
                    self._put_back(scope, peer)
                elif peer.lanes and any(
                    lasted_s(books, a) >= streak.survival_s for a in self._since(scope, peer, streak)
                ):
                    self._recover(scope, peer)
            if scope.suspects and scope is not self._everyone and books.now.mono >= scope.compare_at:
                self._compare(scope)
            for peer in scope.suspended:
                self._reopen(scope, peer)
        self._owners = {owner: scope for owner, scope in self._owners.items() if scope.streaks}
        self._reviewing = bool(self._jobs or self._owners or self._everyone.streaks)
        if self._reviewing:
            books.after(_REVIEW_S, self._review)

    def _is_needed(self, scope: Scope) -> bool:
        """An ended job's is kept a while, so that a `retry` does not send its tasks to the same node."""
        cutoff = self._books.now.mono - _STALE_S
        return not scope.has_ended or any(its.proven and its.at > cutoff for its in scope.suspended.values())

    def _since(self, scope: Scope, peer: Peer, streak: Streak) -> Iterator[Attempt]:
        """The scope's attempts that the node was given after the last that failed."""
        state = self._books.state
        later = takewhile(lambda a: a.seq > streak.last_seq, reversed(state.live.get(peer.name, {}).values()))
        return (attempt for attempt in later if scope.covers(state.jobs[attempt.job]))

    def _against(self, ticket: Ticket) -> list[Scope]:
        """The scopes whose suspensions hold for the job. None does if that would leave it too few nodes."""
        if not self._reviewing or ticket.pins is not None:
            return []
        found = (self._of_job(ticket), self._owners.get(ticket.job.owner), self._everyone)
        if not (scopes := [scope for scope in found if scope and scope.suspended]):
            return []
        market, verify = self._books.market, ticket.job.spec.verify
        others = (
            peer
            for peer in market.suitable(ticket.terms)
            if peer in market.seats
            and not any(peer in scope.suspended for scope in scopes)
            and (peer not in ticket.declines or ticket.declines[peer].busy)
        )
        needed = verify.replicas if verify else 1
        return scopes if len(list(islice(others, needed))) == needed else []

    def _most(self, scope: Scope, ticket: Ticket, peer: Peer) -> int | None:
        streak = scope.suspended.get(peer)
        if not streak or streak.only_for not in (None, ticket.terms):
            return None
        on_trial = next(self._since(scope, peer, streak), None)
        return 0 if on_trial or self._books.now.mono < streak.trial_at else 1

    def most_tasks(self, ticket: Ticket, peer: Peer) -> int | None:
        """How many of the job's tasks a suspended node may be given now. None for any other node."""
        if not self._reviewing:
            return None
        limits = (self._most(scope, ticket, peer) for scope in self._against(ticket))
        return min((limit for limit in limits if limit is not None), default=None)

    def barred(self, ticket: Ticket) -> list[Peer]:
        """The nodes that are out for this job, though others of its shape may use them."""
        return self._out(ticket, its_own=True) if ticket.job.id in self._jobs else []

    def closed_to(self, ticket: Ticket) -> list[Peer]:
        """The nodes that are out for all of its owner's jobs, and so for its whole shape."""
        return self._out(ticket, its_own=False) if self._reviewing else []

    def _out(self, ticket: Ticket, its_own: bool) -> list[Peer]:
        scopes = [scope for scope in self._against(ticket) if bool(scope.ticket) == its_own]
        return [peer for scope in scopes for peer in scope.suspended if self._most(scope, ticket, peer) == 0]

    def describe(self, peer: Peer) -> str | None:
        """The node's widest suspension, if it is known to be at fault."""
        if self._proven is None:
            self._proven = {
                its_peer: (scope, streak)
                for scope in self.scopes()
                if not scope.has_ended
                for its_peer, streak in scope.suspended.items()
                if streak.proven
            }
        found = self._proven.get(peer)
        return self._words(peer, *found) if found else None

    def at_fault(self, job_id: str) -> list[str]:
        """The names of the nodes that are known to fail this job, also for a while after its end."""
        scope = self._jobs.get(job_id)
        return [peer.name for peer, streak in scope.suspended.items() if streak.proven] if scope else []

    def reasons(self, ticket: Ticket) -> dict[Peer, str]:
        """Why each node is out for this job."""
        return {
            peer: self._words(peer, scope, streak)
            for scope in self._against(ticket)
            for peer, streak in scope.suspended.items()
            if self._most(scope, ticket, peer) is not None
        }

    def _words(self, peer: Peer, scope: Scope, streak: Streak) -> str:
        failed = f"{len(streak.failed)} {'tasks' if scope.ticket else 'jobs'} in a row failed there"
        others = "and not on other nodes" if streak.proven else "so other nodes are tried first"
        left_s = streak.trial_at - self._books.now.mono
        trial = f"in {format_duration(max(round(left_s), 1))}" if left_s > 0 else "now"
        return (
            f"for {scope}: {failed}, {others} ({streak.cause})."
            f" It is tried with one task {trial}, and `bidwire resume {peer.name}` puts it back"
        )
