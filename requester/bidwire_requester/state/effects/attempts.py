"""What the records about attempts do, from the award to the end."""

from msgspec.structs import replace

from bidwire_requester.state import ranges, records
from bidwire_requester.state.contents import Contents, Effects
from bidwire_requester.state.effects.members import member_ended, note_start
from bidwire_requester.state.entities import (
    Attempt,
    IllegalTransition,
    Job,
    Node,
    Task,
    Vote,
)
from bidwire_shared.protocol.messages import Grant

# A service's task is restarted without end, so only its latest attempts are remembered.
KEPT_SERVICE_ATTEMPTS = 20


def _awarded(state: Contents, record: records.Awarded) -> None:
    job, node = state.jobs[record.job], state.nodes[record.node]
    job.take_unstarted([grant.index for grant in record.grants if grant.index not in job.tasks])
    for seq, grant in enumerate(record.grants, record.first_seq):
        if job.spec.checkpoint and (task := job.tasks.get(grant.index)):
            _rule_out_adoption(state, task)
        _add_attempt(job, _new_live(state, job, node, seq, grant))
    state.touch(job)


def _rule_out_adoption(state: Contents, task: Task) -> None:
    """Also if the new attempt is handed back. A lost one that was refused a save meanwhile saves no more."""
    for lost in task.attempts[-1:]:
        if node := state.nodes.get(lost.node):
            node.missing.pop(lost.seq, None)


def _new_live(state: Contents, job: Job, node: Node, seq: int, grant: Grant) -> Attempt:
    name, shares = node.info.name, grant.shares
    gpu_ids = tuple(node.info.gpu_ids[device] for device, _ in shares)
    attempt = state.live[name][seq] = Attempt(
        job.id, grant.index, grant.number, name, seq, "running", shares, gpu_ids, grant.follow_on
    )
    attempt.rank, attempt.volume_ids, node.last_seq = grant.rank, grant.volume_ids, seq
    return attempt


def _placed(state: Contents, record: records.Placed) -> None:
    job = state.jobs[record.awards[0].job]
    if job.spec.nodes == 1:
        for award in record.awards:
            _awarded(state, award)
        return
    if [grant.rank for award in record.awards for grant in award.grants] != [*range(job.spec.nodes)]:
        raise IllegalTransition(f"{record} awards a part of a task across {job.spec.nodes} nodes")
    members = tuple(
        _new_live(state, job, state.nodes[each.node], each.first_seq, *each.grants) for each in record.awards
    )
    if members[0].index not in job.tasks:
        job.take_unstarted([members[0].index])
    _add_attempt(job, replace(members[0], members=members))
    state.touch(job)


def _preempted(state: Contents, record: records.Preempted) -> None:
    for named in map(state.live[record.node].__getitem__, record.seqs):
        job = state.jobs[named.job]
        for attempt in (job.whole(named), *job.running_with(named)):
            attempt.stop, attempt.yields_to, attempt.moves = "preempt", record.job, record.moves
            if other := state.jobs.get(record.job):
                attempt.yields_to_name, attempt.yields_to_owner = other.spec.name, other.owner
            attempt.limit_grace(record.grace_s)
        state.touch(job)


def _started(state: Contents, record: records.AttemptStarted) -> None:
    attempt = state.live[record.node][record.seq]
    attempt.started_at, attempt.fresh_folder = record.at, record.fresh_folder
    job = state.jobs[attempt.job]
    if job.spec.nodes > 1:
        note_start(job.whole(attempt), attempt)
    state.touch(job)


def _ended(state: Contents, record: records.AttemptEnded) -> Attempt:
    attempt = state.live[record.node].pop(record.seq)
    attempt.state, attempt.exit_code, attempt.error = record.state, record.exit_code, record.error
    attempt.started_at = attempt.started_at or record.started_at
    attempt.ended_at = record.ended_at or record.at
    attempt.fresh_folder |= record.fresh_folder
    attempt.digest, attempt.free = record.digest, record.free
    attempt.stdout_bytes, attempt.stderr_bytes = record.stdout_bytes, record.stderr_bytes
    attempt.usage, attempt.metrics = record.usage, record.metrics
    job = state.jobs[attempt.job]
    if record.result and not attempt.result:
        attempt.result = record.result
        job.unfetched += job.is_unfetched(attempt)
    task = job.tasks[attempt.index]
    if record.state == "preempted":
        attempt.lost_s = task.unsaved_s(attempt)
    state.hours.charge(job, attempt, state.nodes[record.node].info.pool, record.at)
    if job.spec.nodes > 1:
        member_ended(job, task, attempt, record)
    if record.then != "running":
        job.move(attempt.index, task, record.then)
    if record.vote:
        job.set_vote(attempt.index, task, record.vote)
        for outvoted in filter(None, map(task.attempt, record.rejected)):
            outvoted.state, outvoted.rejected = "failed", True
    if record.then == "failed":
        job.last_failed = attempt.index
    elif record.then == "queued":
        task.queued_at = record.at
    # Without the node's own word on its end, the attempt may still be running there.
    # A member would be of no use, since the others are stopped.
    if record.state == "lost" and record.ended_at is None and job.spec.nodes == 1:
        state.nodes[record.node].missing[record.seq] = (job.id, attempt.index)
    state.touch(job, record.at)
    return attempt


def _returned(state: Contents, record: records.AttemptReturned) -> Attempt:
    attempt = state.live[record.node].pop(record.seq)
    job, index = state.jobs[attempt.job], attempt.index
    task = job.tasks[index]
    cancelled = attempt.stop == "cancel"
    task.attempts.remove(attempt)
    if not task.running():
        job.move(index, task, "cancelled" if cancelled else "queued")
    if task.vote and not cancelled:
        job.set_vote(index, task, replace(task.vote, owed=task.vote.owed + 1))
    # What was only sent ahead never left the queue. Any other task's queue timeout starts anew.
    is_timed = job.spec.queue_timeout_s and not attempt.follow_on and not cancelled
    task.queued_at = record.at
    if not (task.attempts or task.node or is_timed):
        del job.tasks[index]
        job.again.discard(index)
        if task.state == "queued":
            job.unstarted = ranges.merged([*job.unstarted, (index, index + 1)])
        else:
            job.dropped = ranges.merged([*job.dropped, (index, index + 1)])
    state.touch(job, record.at)
    return attempt


def _adopted(state: Contents, record: records.AttemptAdopted) -> None:
    if not (attempt := state.adoptable(record.node, record.seq)):
        raise IllegalTransition(f"{record} adopts an attempt that was replaced")
    del state.nodes[record.node].missing[record.seq]
    job = state.jobs[attempt.job]
    _begin_attempt(job, attempt.index, job.tasks[attempt.index])
    state.live[record.node][record.seq] = attempt
    attempt.charged_until = (attempt.started_at and attempt.ended_at) or 0.0
    attempt.state, attempt.error, attempt.ended_at = "running", None, None
    attempt.usage = attempt.metrics = None
    state.touch(job)


def _add_attempt(job: Job, attempt: Attempt) -> None:
    task = job.tasks.setdefault(attempt.index, Task("queued", []))
    _begin_attempt(job, attempt.index, task)
    if job.spec.keeps_running:
        old = slice(1 - KEPT_SERVICE_ATTEMPTS)
        task.attempts[old] = (each for each in task.attempts[old] if any(map(job.is_unfetched, each.parts)))
    task.attempts.append(attempt)


def _begin_attempt(job: Job, index: int, task: Task) -> None:
    task.not_saved = ""
    if not job.spec.verify:
        job.move(index, task, "running")
        return
    vote = task.vote or Vote(job.spec.verify.replicas)
    if not vote.owed:
        raise IllegalTransition(f"task {index} of {job.id} has all its replicas: {task.attempts}")
    if task.state != "running":
        job.move(index, task, "running")
    job.set_vote(index, task, replace(vote, owed=vote.owed - 1))


EFFECTS: Effects = {
    records.Awarded: _awarded,
    records.Placed: _placed,
    records.Preempted: _preempted,
    records.AttemptStarted: _started,
    records.AttemptEnded: _ended,
    records.AttemptReturned: _returned,
    records.AttemptAdopted: _adopted,
}
