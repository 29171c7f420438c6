"""What a task's earlier attempts and a job's declines mean for each node."""

import math
from collections import Counter

from requester.nodes.node_state import Peer
from requester.queue.waiting import Ticket
from requester.ranking.chain import History
from requester.ranking.previous_executions import EXCLUDING_FAILURES
from requester.scheduler_state import Books
from requester.state.entities import Job, Task


def next_task(ticket: Ticket) -> int | None:
    """The task whose history decides what happens next. None stands for those that have not run yet."""
    job = ticket.job
    if job.unstarted:
        return None
    return next(iter(ticket.due or job.again or job.tasks), None)


def _voters(task: Task) -> set[str]:
    replicas = task.after(task.vote.since) if task.vote else ()
    return {replica.node for replica in replicas if replica.state in ("running", "succeeded", "failed")}


def _outvoted(task: Task) -> set[str]:
    return {attempt.node for attempt in task.after(task.forgiven) if attempt.rejected}


def may_run(job: Job, index: int, node: str) -> bool:
    """Whether the task's binding and its replicas, which may change during an auction, allow this node."""
    task = job.tasks.get(index)
    if not task:
        return False
    return task.node in ("", node) and not (task.vote and node in _voters(task) | _outvoted(task))


def histories(books: Books, ticket: Ticket, index: int | None) -> dict[Peer, History]:
    """For each node that has one, with the task `index`, or with any task that has not run yet."""
    refused = {
        peer: declined.reason for peer, declined in ticket.declines.items() if declined.until == math.inf
    }
    task = None if index is None else ticket.job.tasks.get(index)
    if not task:
        return {peer: History(refused=reason) for peer, reason in refused.items()}
    failures, running = _failures(books, ticket, task), {attempt.node for attempt in task.running()}
    voters, outvoted = _voters(task), _outvoted(task)
    names = sorted({*failures, *running, *voters, *outvoted})
    return {
        peer: History(
            failures[peer.name],
            peer.name in running,
            refused.get(peer),
            peer.name in outvoted,
            peer.name in voters,
        )
        for peer in [*refused, *(books.peers[name] for name in names if name in books.peers)]
    }


def _failures(books: Books, ticket: Ticket, task: Task) -> Counter[str]:
    """Failed runs by node. They never leave a task with nowhere to go."""
    failed = [attempt.node for attempt in task.after(task.forgiven) if attempt.state == "failed"]
    spec = ticket.job.spec
    if task.vote or task.node or spec.keeps_running or any(its.max for its in (spec.pools or {}).values()):
        # Such a task may have no other node to turn to, though others suit it: a service's may stay full.
        return Counter(set(failed))
    unwilling = {peer for peer, declined in ticket.declines.items() if not declined.busy}
    failures: Counter[str] = Counter()
    for node in failed:
        failures[node] += 1
        if failures[node] >= EXCLUDING_FAILURES and all(
            failures[peer.name] >= EXCLUDING_FAILURES or peer in unwilling or books.node(peer).draining
            for peer in books.market.suitable(ticket.terms)
        ):
            failures.clear()
    return failures
