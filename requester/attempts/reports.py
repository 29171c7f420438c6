"""An attempt's life after its auction: the award, its delivery, and what its end means for the task."""

import math
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from requester.attempts.evidence import is_rerun_free
from requester.health.suspensions import Health
from requester.kinds.batch import backoff_s, outcome_of, pause_before_next
from requester.nodes.node_state import Peer
from requester.queue.waiting import Declined, Ticket
from requester.scheduler_state import Books
from requester.state import records
from requester.state.entities import Attempt, Job
from shared.job import AttemptState
from shared.messages import Award, Decline, Ended, Grant, Returned, Started, Stop

RESEND_S = 1.0
# So many tasks with the longest values of a sweep still fit one message, beside the largest job.
_SWEEP_GRANTS = 32
_MAX_DECLINE_BACKOFF_S = 10.0
_REPEATED_ASKS_PER_S = 50
# One long task should not stop follow-on work for a shape whose other tasks are short.
_LONGEST_SAMPLE_S = 0.05


class Attempts:
    def __init__(self, books: Books) -> None:
        self._books = books
        books.health = Health(books)
        self._awaited: set[Peer] = set()
        self._turned_away: dict[Peer, set[Ticket]] = {}

    def award(self, ticket: Ticket, peer: Peer, grants: list[Grant]) -> None:
        books, job = self._books, ticket.job
        first_seq = books.node(peer).last_seq + 1
        first_runs = sum(grant.number == 1 for grant in grants)
        books.output.waits += [max(books.now.wall - job.ready_at, 0)] * first_runs
        books.record(records.Awarded(job.id, peer.name, first_seq, grants))
        for seq, grant in enumerate(grants, first_seq):
            peer.add_attempt(seq, job.spec.resources, grant.shares, grant.follow_on)
        ticket.count_placed(peer, len(grants))
        books.market.moved(peer)
        self._send_award(peer, job, first_seq, grants)
        books.output.changed_jobs.add(job.id)
        self._await(peer)
        peer.awards += job.spec.type != "daemon"
        ticket.shape.awarded_at = books.now.mono
        for kept in [kept for kept, holder in books.reserved.items() if holder.shape is ticket.shape]:
            books.release_reservation(kept)
        if job.spec.verify:
            ticket.due.update((grant.index, None) for grant in grants if grant.index in job.again)

    def _send_award(self, peer: Peer, job: Job, first_seq: int, grants: list[Grant]) -> None:
        spec = job.spec
        if not spec.matrix:
            spec = spec if spec.type == "batch" else replace(spec, count=job.count)
            self._books.send(peer, Award(first_seq, job.id, spec, grants))
            return
        for at in range(0, len(grants), _SWEEP_GRANTS):
            some = [
                replace(grant, values=spec.values_of(grant.index))
                for grant in grants[at : at + _SWEEP_GRANTS]
            ]
            self._books.send(peer, Award(first_seq + at, job.id, spec.without_values(), some))

    def take_up(self, peer: Peer, attempt: Attempt) -> None:
        """Count an attempt that was awarded earlier: after a replay, or on adopting it."""
        ticket = self._books.queue.tickets[attempt.job]
        if attempt.index not in ticket.job.again:
            ticket.due.pop(attempt.index, None)
        ticket.count_placed(peer, 1)
        self.claim_room(peer, attempt)

    def claim_room(self, peer: Peer, attempt: Attempt) -> None:
        # By id, since a device's index changes when another one breaks.
        ids = peer.info.gpu_ids
        held = zip(attempt.gpu_ids, attempt.shares, strict=True)
        shares = tuple((ids.index(gpu), milli) for gpu, (_, milli) in held if gpu in ids)
        need = self._books.state.jobs[attempt.job].spec.resources
        peer.add_attempt(attempt.seq, need, shares, attempt.follow_on and attempt.started_at is None)
        self._books.market.moved(peer)

    def deliver(self, peer: Peer) -> None:
        """Send the awards and stops that the node has not acted on, now and until it has."""
        books = self._books
        live = books.state.live[peer.name]
        if not peer.connected:
            return
        awards: list[tuple[Job, int, list[Grant]]] = []
        for seq in range(self.settled(peer) + 1, books.node(peer).last_seq + 1):
            attempt = live[seq]
            if not awards or awards[-1][0].id != attempt.job:
                awards.append((books.state.jobs[attempt.job], seq, []))
            awards[-1][2].append(Grant(attempt.index, attempt.number, attempt.shares, attempt.follow_on))
        for award in awards:
            self._send_award(peer, *award)
        if stops := [seq for seq, attempt in live.items() if attempt.stop]:
            books.send(peer, Stop(stops))
        if awards or stops:
            self._await(peer)

    def settled(self, peer: Peer) -> int:
        """The seq after which every attempt is a running one that the node has yet to apply."""
        live, seq = self._books.state.live[peer.name], self._books.node(peer).last_seq
        while seq > peer.applied and seq in live:
            seq -= 1
        return seq

    def _await(self, peer: Peer) -> None:
        if peer not in self._awaited:
            self._awaited.add(peer)
            self._books.after(RESEND_S, partial(self._resend, peer))

    def _resend(self, peer: Peer) -> None:
        self._awaited.discard(peer)
        if self._books.peers.get(peer.name) is peer:
            self.deliver(peer)

    def started(self, peer: Peer, attempt: Attempt, report: Started) -> None:
        books = self._books
        if attempt.started_at is None:
            books.record(records.AttemptStarted(peer.name, attempt.seq, report.at, report.fresh_folder))
            peer.note_running(attempt.seq, books.state.jobs[attempt.job].spec.resources)
            books.market.moved(peer)
            books.output.changed_jobs.add(attempt.job)

    def ended(self, peer: Peer, attempt: Attempt, report: Ended) -> None:
        books = self._books
        ticket = books.queue.tickets[attempt.job]
        error = report.error
        state: AttemptState
        if report.how == "exited":
            state = "succeeded" if report.exit_code == 0 and not error else "failed"
            runtime_s = min(max(report.at - (report.started_at or 0), 0), _LONGEST_SAMPLE_S)
            shape = ticket.shape
            shape.runtime_s = 0.8 * (shape.runtime_s or runtime_s) + 0.2 * runtime_s
            if shape.listed_at is not None and state == "succeeded":
                shape.hungry[peer] = books.now.mono
                books.queue.feeding[shape] = None
        elif report.how == "stopped" and attempt.stop:
            state, error = "cancelled", "evicted by a drain" if attempt.stop == "evict" else None
        else:
            state, error = "lost", error or "its node stopped it"
        free = False
        if state == "failed" and attempt.stop != "cancel":
            unstarted = attempt.started_at is None and report.started_at is None
            free = (unstarted or report.rerun) and is_rerun_free(books, ticket, peer, attempt, report.rerun)
        digest = None if free else report.digest
        then, vote, rejected = outcome_of(ticket.job, attempt, state, digest, free)
        books.record(
            records.AttemptEnded(
                peer.name,
                attempt.seq,
                books.now.wall,
                state,
                then,
                report.exit_code,
                error,
                report.started_at,
                report.at,
                report.fresh_folder,
                report.result,
                digest,
                vote,
                rejected,
                report.stdout_bytes,
                report.stderr_bytes,
                free=free,
            )
        )
        # Being busy is no refusal: the node is worth asking again as soon as it has finished something.
        for waiting in sorted(self._turned_away.pop(peer, ()), key=attrgetter("turn")):
            waiting.declines.pop(peer, None)
            books.queue.wake(waiting)
        self._settle(peer, attempt, ticket)
        if state == "succeeded":
            books.health.succeeded(peer, ticket, attempt)
        elif state == "failed":
            books.health.failed(peer, ticket, attempt)

    def lose(self, peer: Peer, attempt: Attempt, error: str) -> None:
        books = self._books
        ticket = books.queue.tickets[attempt.job]
        then, vote, rejected = outcome_of(ticket.job, attempt, "lost", None)
        ended = records.AttemptEnded(peer.name, attempt.seq, books.now.wall, "lost", then, error=error)
        books.record(replace(ended, vote=vote, rejected=rejected))
        self._settle(peer, attempt, ticket)

    def returned(self, peer: Peer, attempt: Attempt, report: Returned | None) -> None:
        """Without a report, the agent restarted before it got to the attempt."""
        books = self._books
        ticket = books.queue.tickets[attempt.job]
        books.record(records.AttemptReturned(peer.name, attempt.seq, books.now.wall))
        ticket.shape.hungry.pop(peer, None)
        if report and not attempt.follow_on and not attempt.stop:
            self.back_off(ticket, peer, Decline(0, report.reason, busy=True))
        self._settle(peer, attempt, ticket)

    def back_off(self, ticket: Ticket, peer: Peer, decline: Decline) -> None:
        """Leave the node out of this job's auctions for a while."""
        books = self._books
        times = ticket.declines[peer].times + 1 if peer in ticket.declines else 1
        most_s = max(_MAX_DECLINE_BACKOFF_S, peer.declined_jobs / _REPEATED_ASKS_PER_S)
        wait_s = math.inf if decline.for_good else backoff_s(times, most_s)
        ticket.declines[peer] = Declined(decline.reason, books.now.mono + wait_s, times, decline.busy)
        if decline.busy:
            self._turned_away.setdefault(peer, set()).add(ticket)
        if not decline.for_good:
            books.after(wait_s, partial(books.queue.wake, ticket))

    def forget(self, peer: Peer) -> None:
        self._turned_away.pop(peer, None)
        self._books.health.resume(peer)

    def _settle(self, peer: Peer, attempt: Attempt, ticket: Ticket) -> None:
        books, job = self._books, ticket.job
        peer.remove_attempt(attempt.seq, job.spec.resources)
        books.market.moved(peer, gained=True)
        ticket.count_placed(peer, -1)
        if attempt.index in job.again:
            task = job.tasks[attempt.index]
            if wait_s := pause_before_next(job, task, attempt):
                books.after(wait_s, partial(self._make_due, ticket, attempt.index, task.last_number))
            else:
                ticket.make_due(attempt.index)
        else:
            ticket.due.pop(attempt.index, None)
        books.job_changed(job)

    def _make_due(self, ticket: Ticket, index: int, last_number: int) -> None:
        job = ticket.job
        if index in job.again and job.tasks[index].last_number == last_number and not ticket.closed:
            ticket.make_due(index)
            self._books.queue.wake(ticket)
