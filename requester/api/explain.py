"""Why a job waits, in words that name the cause and what would change it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice

from requester.api.failure import cause_of, failure_of
from requester.nodes.market import Market, Terms
from requester.nodes.node_state import Peer
from requester.planning.history import histories, next_task
from requester.planning.pools import full_pools
from requester.planning.reservations import closed_to, soonest, takers
from requester.queue.waiting import Ticket
from requester.ranking.chain import History, Ranking, cause_in, objections, rank_node
from requester.scheduler_state import Books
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


def never_fits(books: Books, ticket: Ticket) -> str | None:
    """Why no node that the cluster has or can launch could take a task even when empty, if that is so."""
    market, terms, verify = books.market, ticket.terms, ticket.job.spec.verify
    needed = verify.replicas if verify else 1
    found = sum(1 for _ in islice(market.suitable(terms), needed))
    if found == needed or (ticket.pins is None and books.autoscaler.could_launch(terms)):
        return None
    if found:
        return f"verify needs {needed} different nodes, and only {found} could take it, until more join"
    unlaunchable = books.autoscaler.why_not(terms) if ticket.pins is None else None
    if not market.kinds:
        pools = f", and {unlaunchable}. Change the job or the pool, or" if unlaunchable else ":"
        return f"the cluster has no node{pools} start one with `bidwire node`"
    if ticket.shape.misfit[0] != market.membership:
        ticket.shape.misfit = (market.membership, *_misfit(market, terms))
    _, causes, advice = ticket.shape.misfit
    causes += f"; {unlaunchable}" if unlaunchable else ""
    return f"no node could ever take it: {causes}. {advice[:1].upper()}{advice[1:]}"


def _misfit(market: Market, terms: Terms) -> tuple[str, str]:
    """Why each node is excluded, and what would change that. It costs a ranking of every kind of node."""
    if terms.by_name:
        nodes = [(peer.info, 1) for kind in market.kinds for peer in kind.members]
    else:
        nodes = [(kind.info, len(kind.members)) for kind in market.kinds]
    found = [(objections(terms.demand, info), count) for info, count in nodes]
    advice = Counter(verdict.advice for verdicts, _ in found for verdict in verdicts if verdict.advice)
    causes = _commonest((cause_in(verdicts), count) for verdicts, count in found)
    return causes, "; ".join(text for text, _ in advice.most_common(_MAX_CAUSES)) or "add one that can"


def _ahead_of(books: Books, ticket: Ticket) -> Iterator[Ticket]:
    """A job that never fits holds nothing back. With a selector on `name`, that is dear to tell."""

    def counts(terms: Terms) -> bool:
        return terms.by_name or any(books.market.suitable(terms)) or books.autoscaler.could_launch(terms)

    return books.queue.ahead_of(ticket, counts)


def job_reason(books: Books, job: Job) -> str | None:
    """None for a job that is simply running, or has succeeded."""
    if job.counts["queued"] or job.again:
        ticket = books.queue.tickets[job.id]
        return _waiting(books, ticket) + _suspensions(books, ticket)
    if job.state == "cancelled":
        return "cancelled"
    if job.state == "failed":
        return failure_of(job) + _past_suspensions(books, job)
    if job.counts["running"]:
        away = [peer.name for peer in books.queue.tickets[job.id].placed if not peer.connected]
        if away:
            return f"node {away[0]} is silent: its tasks stay there unless it is lost"
        attempts = (
            a for peer in books.queue.tickets[job.id].placed for a in books.state.live[peer.name].values()
        )
        if any(attempt.job == job.id and attempt.stop for attempt in attempts):
            return "stopping: waiting for its processes to end"
    return None


def _suspensions(books: Books, ticket: Ticket) -> str:
    if ticket.job.awaits or not (reasons := books.health.reasons(ticket)):
        return ""
    peer, reason = next(iter(reasons.items()))
    more = f", like {len(reasons) - 1:,} more," if len(reasons) > 1 else ""
    return f". Node {peer.name}{more} is suspended {reason}"


def _past_suspensions(books: Books, job: Job) -> str:
    if not (names := books.health.at_fault(job.id)):
        return ""
    more = f", like {len(names) - 1:,} more," if names[1:] else ""
    advice = f": `bidwire retry {job.id}` runs the failed ones elsewhere" if job.counts["failed"] else ""
    return f". Node {names[0]}{more} was suspended for it, since its tasks kept failing there{advice}"


def _waiting(books: Books, ticket: Ticket) -> str:
    job = ticket.job
    if job.awaits:
        return _dependencies(books, job)
    if cause := never_fits(books, ticket):
        return cause
    if ticket.limit and ticket.active >= ticket.limit:
        limit = (
            "its max_running" if ticket.limit == job.spec.max_running else "the sum of its pools' maximums"
        )
        return f"it runs {ticket.limit:,} at once, which is {limit}: the next starts when one ends"
    if not ticket.wanted:
        return _between_attempts(books, ticket)
    if ticket in books.queue.arriving:
        return "just submitted: it enters the queue in a moment, with other short jobs"
    ahead = sum(1 for _ in islice(_ahead_of(books, ticket), _MAX_COUNTED_AHEAD))
    more = " or more" if ahead == _MAX_COUNTED_AHEAD else ""
    place = f", behind {plural(ahead, 'job')}{more}" if ahead else ""
    waiting = f"waiting for a node with {describe_need(ticket.terms.need)} free{place}"
    standings = _standings(books, ticket) or "the cluster has none that suits it"
    return "; ".join(filter(None, [books.autoscaler.waiting_reason(ticket), f"{waiting}: {standings}"]))


def _dependencies(books: Books, job: Job) -> str:
    if gone := next((job_id for job_id in job.awaits if job_id not in books.state.jobs), None):
        return f"it runs after job {gone}, which did not succeed and is past retention: submit both again"
    others = [books.state.jobs[job_id] for job_id in job.awaits]
    first = next((other for other in others if other.ended_at is not None), others[0])
    named = f"job {first.id} ({first.spec.name})" if first.spec.name else f"job {first.id}"
    if first.ended_at is not None:
        fate = "failed" if first.state == "failed" else "was cancelled"
        return f"it runs after {named}, which {fate}: `bidwire retry {first.id}` releases it"
    more = f", and for {len(others) - 1:,} more" if others[1:] else ""
    return f"waiting for {named} to succeed, which is {first.state}{more}"


def _between_attempts(books: Books, ticket: Ticket) -> str:
    """For a job with nothing in the queue."""
    job = ticket.job
    if ticket.pins is not None:
        if job.unstarted:
            return "every node that it matches is draining: `bidwire resume` opens one again"
        if away := [job.tasks[index].node for index in job.again if job.tasks[index].node not in ticket.pins]:
            more = f", and {len(away) - 1:,} more" if away[1:] else ""
            return f"waiting for node {min(away)}{more}: it is {_absence(books, min(away))}"
    index = next_task(ticket)
    task = None if index is None else job.tasks[index]
    if task and task.vote and task.vote.since == task.last_number > task.forgiven:
        return "about to run again, since its replicas did not agree on a success"
    if task and task.attempts and not task.vote and task.attempts[-1].state in ("succeeded", "failed"):
        return f"about to run again after {cause_of(task.attempts[-1])}"
    return "nodes are bidding for it"


def _absence(books: Books, name: str) -> str:
    node = books.state.nodes.get(name)
    if not node or node.lost_at is not None:
        return _LOST
    return _DRAINING if node.draining else "no longer a match for the job: see `bidwire why --node`"


def _standings(books: Books, ticket: Ticket) -> str:
    """Every client that waits asks for this, so on a large cluster equal jobs share it for a moment."""
    shape, history = ticket.shape, histories(books, ticket, next_task(ticket))
    its_own = history or ticket.declines or ticket.pins is not None or ticket.job.spec.pools
    shared = len(books.peers) > _MAX_LISTED_NODES and not (its_own or books.health.barred(ticket))
    if shared and books.now.mono < shape.standings[0]:
        return shape.standings[1]
    peers: Iterable[Peer] = books.market.suitable(shape.terms)
    if ticket.pins is not None:
        peers = [peer for peer in peers if ticket.wants(peer)]
    standing = _Standing(books, ticket.job, ticket)
    standings = Counter(
        (peer in history and rank_node(shape.terms.demand, peer.info, history[peer]).exclusion)
        or standing.of(peer)
        for peer in peers
    )
    summary = _commonest(standings.items())
    if shared:
        shape.standings = (books.now.mono + _SHARED_S, summary)
    return summary


class _Standing:
    """Whether a node that the rankers accept could take one of the job's tasks now."""

    def __init__(self, books: Books, job: Job, ticket: Ticket | None) -> None:
        self._books, self._job, self._ticket = books, job, ticket
        self._closed = closed_to(books, ticket) if ticket else []
        self._full = full_pools(ticket) if ticket else []
        self._suspended = books.health.reasons(ticket) if ticket else {}

    def of(self, peer: Peer) -> str:
        books, ticket = self._books, self._ticket
        node, need = books.node(peer), self._job.spec.resources
        if node.lost_at is not None:
            return _LOST
        if node.draining:
            return _DRAINING
        if not peer.connected:
            return "its agent is stopped" if node.stopped else "not answering"
        if peer in self._suspended:
            return _SUSPENDED
        if peer.info.pool in self._full:
            return f"pool {peer.info.pool} has the job's maximum there"
        holder = books.reserved.get(peer)
        if holder and peer in self._closed:
            return f"reserved for job {holder.job.id}: only a task whose --timeout ends in time may go first"
        if not fits(peer.info.hardware, peer.room, need):
            busy = f"busy: {shortage(peer.info.hardware, peer.room, need)}"
            if ticket and holder and holder.shape is ticket.shape:
                return f"{busy}, but reserved for it as its tasks end"
            withheld = next(iter(peer.info.withheld_gpus.values()), None) if need.gpu_count else None
            return f"{busy}, and a GPU is not on offer: {withheld}" if withheld else busy
        declined = ticket.declines.get(peer) if ticket else None
        if declined and declined.until < math.inf:
            return f"declined: {declined.reason}"
        return "declining every job" if peer.resting else _HAS_ROOM


def _starts_by(books: Books, ticket: Ticket, ahead: int) -> datetime | None:
    """Known only for a job that is next in line on some node, where all in its way have a timeout."""
    if not ticket.wanted:
        return None
    peers = [peer for peer, holder in books.reserved.items() if holder.shape.head() is ticket]
    if not peers and not ahead:
        peers = [peer for peer in takers(books, ticket) if peer not in books.reserved]
    found = soonest(books, peers, ticket.terms.need)
    return datetime.fromtimestamp(found[0].room_at, UTC) if found and found[0].room_at < MAX_SECONDS else None


def explanation(books: Books, job: Job, only: Peer | None, bids: list[BidEvent]) -> Explanation:
    ticket = books.queue.tickets.get(job.id)
    terms = books.terms(job.spec)
    history = histories(books, ticket, next_task(ticket)) if ticket else {}
    standing, verdicts = _Standing(books, job, ticket), []
    for peer in [only] if only else books.peers.values():
        ranking: Ranking = rank_node(
            terms.demand, peer.info, history.get(peer, History()), books.market.luck(peer)
        )
        reason = ranking.exclusion or standing.of(peer)
        verdicts.append(NodeVerdict(peer.name, ranking.total, reason, ranking.ranks, ranking.reasons))
    verdicts.sort(key=lambda verdict: (-verdict.total, verdict.node))
    groups: dict[str, list[str]] = {}
    for verdict in verdicts:
        groups.setdefault(verdict.reason, []).append(verdict.node)
    ahead = sum(1 for _ in _ahead_of(books, ticket)) if ticket and job.counts["queued"] else 0
    return Explanation(
        id=job.id,
        state=job.state,
        summary=job_reason(books, job) or _progress(books, job, ticket),
        ahead=ahead,
        nodes=verdicts[:_MAX_LISTED_NODES],
        groups=[
            VerdictGroup(reason, len(names), names[:5])
            for reason, names in sorted(groups.items(), key=lambda group: -len(group[1]))
        ],
        bids=bids,
        starts_by=_starts_by(books, ticket, ahead) if ticket else None,
    )


def _progress(books: Books, job: Job, ticket: Ticket | None) -> str:
    if not ticket:
        return job.state + _past_suspensions(books, job)
    names = sorted(peer.name for peer in ticket.placed)
    where = ", ".join(names) if len(names) <= _MAX_CAUSES else plural(len(names), "node")
    return f"running on {where}{_suspensions(books, ticket)}"
