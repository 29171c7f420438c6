"""What other owners, limits and preemption have to do with a job's wait."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from bidwire_requester.auction.preemptions import Preemptions
from bidwire_requester.planning.history import next_task
from bidwire_requester.planning.victims import min_runtime_s
from bidwire_requester.queue.shares import Owner, Use
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.model.units import describe_milli, format_duration, format_milli, format_size, plural
from bidwire_shared.protocol.preemption_text import describe_job, describe_preemption
from bidwire_shared.protocol.views import Preemption

_YOU_HOLD = "you hold"
_FEW = ("one other is", "two others are", "three others are", "four others are", "five others are")
_MAX_NAMED_JOBS = 3
_LOOKED_AT = 16
_MEMORY, _GPU = 1, 2


def preemption_of(attempt: Attempt) -> Preemption | None:
    """None too for one that came to its own end first, or that was cancelled meanwhile."""
    is_over = attempt.state == "preempted"
    if not (is_over or (attempt.state == "running" and attempt.stop == "preempt")):
        return None
    name, owner = attempt.yields_to_name or None, attempt.yields_to_owner or None
    lost_s = round(attempt.lost_s, 3) if is_over else None
    return Preemption(attempt.yields_to or None, name, owner, attempt.moves, lost_s)


def for_reader(reason: str, job: Job, client: str) -> str:
    """A reason addresses the job's owner, but admins and those whom it is shared with read it too."""
    return reason if client == job.owner else reason.replace(_YOU_HOLD, f"{job.owner} holds")


def never_within_limit(queued: QueuedJob) -> str | None:
    shape = queued.shape
    gpu_milli = shape.use.gpu_milli * shape.key.nodes
    if shape.key.is_preemptible or gpu_milli <= shape.owner.gpu_limit_milli:
        return None
    need, limit = _gpus(gpu_milli), _gpus(shape.owner.gpu_limit_milli)
    return (
        f"a task needs {need}, and {shape.owner.name}'s limit is {limit} for tasks that cannot be preempted:"
        " add --preemptible, or have an admin raise gpus under [users] in the configuration"
    )


def at_limit(queued: QueuedJob) -> str | None:
    if queued.shape.allowed:
        return None
    owner = queued.shape.owner
    return (
        f"at {owner.name}'s limit of {_gpus(owner.gpu_limit_milli)} for tasks that cannot be preempted:"
        f" {_YOU_HOLD} {_gpus(owner.firm_gpu_milli)} in such tasks, and the next starts when enough of them"
        " end. A --preemptible job may pass the limit"
    )


def stopped_for(cluster: SchedulerState, preemptions: Preemptions, queued: QueuedJob) -> str | None:
    """Who is being stopped for the job. A new leader has no holds, but knows for whom each stop was made."""
    stops = {(a.node, a.seq): a for a in _leaving(cluster) if a.yields_to == queued.job.id}
    for hold in (hold for hold in preemptions.holds if hold.auction.queued is queued and not hold.moved):
        stops.update({(a.node, a.seq): a for a in hold.awaited_attempts(cluster)})
    if not stops:
        return None
    tasks = dict.fromkeys((attempt.job, attempt.index) for attempt in stops.values())
    counts, nodes = Counter(job for job, _ in tasks), sorted({node for node, _ in stops})
    jobs = ((cluster.state.jobs[job], count) for job, count in counts.most_common(_MAX_NAMED_JOBS))
    named = [f"{plural(count, 'task')} of {describe_job(j.id, j.spec.name, j.owner)}" for j, count in jobs]
    which = ", ".join(named) + (" and others" if len(counts) > _MAX_NAMED_JOBS else "")
    verb = "moved" if all(attempt.moves for attempt in stops.values()) else "stopped"
    grace_s = max(_grace_s(cluster.state.jobs[attempt.job], attempt) for attempt in stops.values())
    are, where = "are" if len(tasks) > 1 else "is", plural(len(nodes), "node") if nodes[1:] else nodes[0]
    return f"{which} {are} being {verb} for it on {where}, with a grace of {format_duration(grace_s)}"


def own_preemption(cluster: SchedulerState, queued: QueuedJob) -> str | None:
    """That a task of the job is being preempted, or else that the next to run was."""
    job = queued.job
    if not queued.shape.key.is_preemptible:
        return None
    leaving = [*{a.index: a for a in _leaving(cluster) if a.job == job.id and a.stop == "preempt"}.values()]
    index = next_task(queued)
    last = job.tasks[index].attempts[-1:] if index is not None and index in job.tasks else []
    for attempt in leaving[:1] or last:
        if found := preemption_of(attempt):
            more = f", like {len(leaving) - 1:,} more," if leaving[1:] else ""
            which = "it" if job.count == 1 else f"task {attempt.index}{more}"
            return f"{which} {'is being' if leaving else 'was'} {describe_preemption(found)}"
    return None


def among_owners(cluster: SchedulerState, queued: QueuedJob) -> str | None:
    """Where the job's owner stands. None on a cluster that they have to themselves."""
    shares, own, of_gpus = cluster.queue.shares, queued.shape.owner, queued.request.need.gpu_count > 0
    waiting = cluster.queue.order.waiting
    others = len(waiting) - (own in waiting) - (None in waiting)

    def holding(owner: Owner) -> float:
        return shares.share(owner, owner.held, of_gpus)

    largest = max(shares.owners.values(), key=holding)
    if queued.job.urgent or not (others or holding(largest) > holding(own)):
        return None
    text = f"{_YOU_HOLD} {_amount(own.held, shares.capacity, of_gpus)}"
    if others:
        text += f", and {_FEW[others - 1] if others <= len(_FEW) else f'{others:,} others are'} waiting"
    if holding(largest) <= holding(own):
        return f"{text}: whoever holds least goes first"
    text += f"; {largest.name} holds {_amount(largest.held, shares.capacity, of_gpus)}"
    if largest.name not in cluster.preemptible:
        return f"{text}, in tasks that cannot be preempted"
    wanted = shares.share(own, own.held.plus(queued.shape.use, queued.shape.key.nodes), of_gpus)

    def could_yield(attempt: Attempt) -> bool:
        shape = cluster.queue.jobs[attempt.job].shape
        return wanted <= shares.share(largest, largest.held.plus(shape.use, -shape.key.nodes), of_gpus)

    theirs = (attempt for there in cluster.preemptible[largest.name].values() for attempt in there.values())
    if not (able := [*islice(filter(could_yield, theirs), _LOOKED_AT)]):
        return f"{text}, but no task yields, since {largest.name} would then hold less than {own.name}"
    after = format_duration(min(min_runtime_s(cluster, cluster.state.jobs[a.job], a) for a in able))
    return f"{text}, and a preemptible task yields once it has run for {after}, if that evens out the shares"


def _leaving(cluster: SchedulerState) -> Iterator[Attempt]:
    for node, seqs in cluster.leaving.items():
        live = cluster.state.live.get(node.name, {})
        yield from (live[seq] for seq in seqs if seq in live)


def _grace_s(job: Job, attempt: Attempt) -> float:
    return job.spec.kill_grace_s if attempt.grace_s is None else min(attempt.grace_s, job.spec.kill_grace_s)


def _gpus(milli: float) -> str:
    return describe_milli(round(milli), "GPU")


def _amount(held: Use, capacity: Use, of_gpus: bool) -> str:
    """Of the resource that the order goes by. Tasks that were sent ahead could make it more than all."""
    at = _GPU if of_gpus else max(range(len(held)), key=lambda each: held[each] / capacity[each])
    # A capacity of 1 stands for none.
    total = round(capacity[at]) if capacity[at] > 1 else 0
    amount = min(round(held[at]), total)
    if at == _MEMORY:
        return f"{format_size(amount)} of {format_size(total)} of memory"
    return f"{format_milli(amount)} of {describe_milli(total, 'GPU' if at == _GPU else 'CPU')}"
