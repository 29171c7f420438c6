"""Binds the tasks of `ops` and `daemon` jobs to nodes, one to each, as nodes come and go."""

from requester.queue.waiting import Ticket
from requester.scheduler_state import Books
from requester.state import ranges, records
from requester.state.entities import Job


def bind_all(books: Books) -> None:
    membership = books.market.membership
    for ticket, seen in list(books.queue.on_every_node.items()):
        if seen != membership and not ticket.job.awaits:
            books.queue.on_every_node[ticket] = membership
            _bind(books, ticket)


def _bind(books: Books, ticket: Ticket) -> None:
    job = ticket.job
    suitable = [peer.name for peer in books.market.suitable(ticket.terms)]
    undrained = {name for name in suitable if not books.state.nodes[name].draining}
    if job.spec.type == "daemon":
        _follow_nodes(books, job, suitable)
    else:
        if job.unstarted:
            _pin(books, job, list(undrained), [])
        lost = [index for index in job.again if _is_lost(books, job.tasks[index].node)]
        if lost:
            books.drop_tasks(records.GivenUp(job.id, ranges.of(lost), "its node was lost", books.now.wall))
    if ticket.closed:
        return
    before, ticket.pins = ticket.pins or {}, {t.node: i for i, t in job.tasks.items() if t.node in undrained}
    ticket.due = {index: None for index in ticket.due if job.tasks[index].node in undrained}
    ticket.due.update(
        (i, None) for name, i in ticket.pins.items() if before.get(name) != i and i in job.again
    )
    books.job_changed(job)


def _is_lost(books: Books, name: str) -> bool:
    return name not in books.state.nodes or books.state.nodes[name].lost_at is not None


def _follow_nodes(books: Books, job: Job, suitable: list[str]) -> None:
    """A new node takes over the task of one that has gone, so that the job grows only with the cluster."""
    kept = job.counts["queued"] or any(a.stop != "cancel" for t in job.tasks.values() for a in t.running())
    if not kept:
        return
    here, served = set(suitable), {task.node for task in job.tasks.values()}
    orphans = [i for i, task in job.tasks.items() if task.node not in here and task.state != "running"]
    _pin(books, job, [name for name in suitable if name not in served], orphans)
    forgotten = sorted(index for index in job.again if job.tasks[index].node not in books.state.nodes)
    if len(forgotten) == job.counts["queued"] + job.counts["running"]:
        forgotten = forgotten[1:]  # The job would end with its last task, and miss the nodes to come.
    if forgotten:
        books.drop_tasks(records.Cancelled(job.id, ranges.of(forgotten), books.now.wall))


def _pin(books: Books, job: Job, names: list[str], spare: list[int]) -> None:
    if not names:
        return
    spare = spare[: len(names)]
    if ended := [index for index in spare if index not in job.again]:
        books.revive_tasks(job, ranges.of(ended), job.retry_token)
    if (missing := len(names) - len(spare) - ranges.size(job.unstarted)) > 0:
        books.record(records.Extended(job.id, missing, books.now.wall))
    indices = spare + ranges.first(job.unstarted, len(names) - len(spare))
    books.record(records.Pinned(job.id, dict(zip(indices, sorted(names), strict=True)), books.now.wall))
