"""Tells a node's fault from a job's, by how the same work fares on the other nodes."""

import math
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from requester.health.streaks import MIN_FAILURES, Program, Scope, Streak, program_of
from requester.nodes.node_state import Peer
from requester.planning.history import may_run
from requester.planning.pools import full_pools
from requester.planning.shortlist import Shortlist
from requester.queue.waiting import Ticket
from requester.scheduler_state import Books
from requester.state.entities import Attempt

# A task's free reruns: in all, and while nothing like it is known to have started anywhere.
MAX_FREE_RERUNS = 10
_MAX_BLIND_RERUNS = 3
# A job that has failed on this many nodes is not sent to look for one more.
_MAX_EXPLORED = 32
_MAX_RUNS_SEEN = 2000


class Run(NamedTuple):
    """`lasted_s` is infinite for a success, and negative before the start."""

    peer: Peer
    program: Program
    lasted_s: float


def lasted_s(books: Books, attempt: Attempt) -> float:
    return -1.0 if attempt.started_at is None else max(books.now.wall - attempt.started_at, 0)


def runs_in(books: Books, scope: Scope, most_nodes: int | None = None) -> Iterator[Run]:
    """The scope's successes, attempts and planned tasks, on the nodes that are on offer."""
    seats, jobs = books.market.seats, books.state.jobs
    for program, peers in scope.succeeded.items():
        yield from (Run(peer, program, math.inf) for peer in peers if peer in seats)
    # The last seats are those whose room changed last.
    for peer in islice(scope.ticket.placed if scope.ticket else reversed(seats), most_nodes):
        if peer in seats:
            oldest = {attempt.job: attempt for attempt in reversed(books.state.live[peer.name].values())}
            for job_id, attempt in oldest.items():
                if scope.covers(jobs[job_id]):
                    yield Run(peer, program_of(jobs[job_id].spec), lasted_s(books, attempt))
    for auction in books.auctions.values():
        if not auction.closed and scope.covers(job := auction.ticket.job):
            planned = (peer for peer, bidder in auction.bidders.items() if bidder.plan and peer in seats)
            yield from (Run(peer, program_of(job.spec), -1.0) for peer in planned)


def has_room_beyond(books: Books, ticket: Ticket, failing: Collection[Peer]) -> bool:
    """Whether a node that is not among these could be given one of the job's tasks now."""
    if len(failing) > _MAX_EXPLORED:
        return False
    unwilling = [peer for peer, declined in ticket.declines.items() if not declined.busy]
    closed = dict.fromkeys([*failing, *unwilling, *books.reserved, *books.health.closed_to(ticket)])
    shortlist, full = Shortlist(books.market, ticket.terms, None, {}, closed), full_pools(ticket)
    return any(found.seat.peer.info.pool not in full for found in iter(shortlist.pop, None))


def compare(books: Books, scope: Scope) -> int:
    """Work out which of the scope's suspects are to be suspended. Returns how much it looked at.

    A node must fail more than twice as often in a row as another that has the same work. So the best node is
    never taken out, and neither is any for failures that they all have.
    """
    # For each program: by the failures that are usual on a node, the longest run on such a node.
    best: dict[Program, dict[int, float]] = {}
    runs = list(islice(runs_in(books, scope), _MAX_RUNS_SEEN))
    for run in runs:
        longest, usual = best.setdefault(run.program, {}), scope.failures_on(run.peer)
        longest[usual] = max(longest.get(usual, -1.0), run.lasted_s)
    latest, suspended = scope.latest, {}
    untried = latest and has_room_beyond(books, latest, scope.streaks)
    for peer, streak in scope.suspects.items():
        streak.proven, streak.only_for = _does_worse(streak, best, streak.survival_s), None
        if streak.proven or _does_worse(streak, best, -1.0):
            suspended[peer] = streak
        elif latest and untried and not scope.recovered:
            suspended[peer], streak.only_for = streak, latest.terms
    scope.suspended = suspended
    return len(runs) + len(scope.suspects) + (0 if scope.ticket else len(books.peers))


def _does_worse(streak: Streak, best: dict[Program, dict[int, float]], least_s: float) -> bool:
    """Than nodes where its programs have run for at least so long."""
    failures = usual = 0
    for program, count in streak.programs().items():
        if found := [its for its, longest_s in best.get(program, {}).items() if longest_s >= least_s]:
            failures, usual = failures + count, max(usual, min(found))
    return failures >= MIN_FAILURES + 2 * usual


def is_rerun_free(books: Books, ticket: Ticket, peer: Peer, attempt: Attempt, asked: bool) -> bool:
    """For an attempt about to fail, which never started, or whose node `asked` for another.

    An exit code proves nothing: a shell that exits with 127 may have done half of its work.
    """
    job, task = ticket.job, ticket.job.tasks[attempt.index]
    used = sum(earlier.free for earlier in task.after(task.forgiven))
    if used >= MAX_FREE_RERUNS or job.spec.keeps_running:
        return False
    # It had started, so to run it again unasked is what such a job forbids.
    if asked and job.spec.on_lost == "fail":
        return False
    if task.vote:
        spare = (
            other
            for other in books.market.suitable(ticket.terms)
            if other in books.market.seats and may_run(job, attempt.index, other.name)
        )
        # Each replica needs a node of its own, and with too few the task would wait for ever.
        if len(list(islice(spare, task.vote.owed + 1))) <= task.vote.owed:
            return False
    if asked or task.node:
        return asked
    its_own, owners = books.health.scopes_for(ticket)
    if len(its_own.streaks) > _MAX_EXPLORED and not its_own.suspended and not its_own.succeeded:
        return False
    failing = {peer: None} | {other: None for other, its in its_own.streaks.items() if not its.started}
    program, awaited = program_of(job.spec), False
    if (streak := its_own.suspended.get(peer) or owners.suspended.get(peer)) and streak.proven:
        return books.health.most_tasks(ticket, peer) is not None
    # The owner's other jobs speak only for a job that has yet to show how it fares.
    for scope in (its_own, owners) if job.counts["failed"] < MIN_FAILURES else (its_own,):
        for run in islice(runs_in(books, scope, 2 * _MAX_EXPLORED), _MAX_RUNS_SEEN):
            if run.program == program and run.peer not in failing and _suits(books, ticket, run.peer):
                if run.lasted_s >= 0:
                    return True
                awaited = True
    return used < _MAX_BLIND_RERUNS and (awaited or has_room_beyond(books, ticket, failing))


def _suits(books: Books, ticket: Ticket, peer: Peer) -> bool:
    declined = ticket.declines.get(peer)
    return books.market.merit(ticket.terms, peer) >= 0 and (not declined or declined.busy)
