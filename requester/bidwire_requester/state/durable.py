"""The requester's durable state. Only records change it, the same way live and in replay."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from bidwire_requester.state import ranges, records
from bidwire_requester.state.audit_log import AuditLog
from bidwire_requester.state.entities import (
    Attempt,
    Checkpoint,
    Forgotten,
    IllegalTransition,
    Job,
    Node,
    Notice,
    Task,
    Vote,
)
from bidwire_requester.state.fleet import Fleet
from bidwire_requester.state.fleet_records import FleetRecord
from bidwire_requester.state.hours import Hours, hours_of
from bidwire_requester.state.job_inputs import accepted_attempt, may_read
from bidwire_requester.state.members import member_ended, note_start
from bidwire_requester.state.records import Fragment, Record
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import TASK_STATES
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.protocol.transfer import Result, location
from bidwire_shared.wire import encode

# A service's task is restarted without end, so only its latest attempts are remembered.
KEPT_SERVICE_ATTEMPTS = 20
_MAX_FORGOTTEN = 100_000


class Snapshot(msgspec.Struct):
    jobs: list[Job]
    nodes: list[Node]
    last_order: int
    fleet: Fleet
    forgotten: dict[str, Forgotten] = {}
    secrets: dict[str, dict[str, records.SecretSet]] = {}
    audit: list[records.Audited] = []
    access_seen: dict[str, int] = {}
    hours: Hours | None = None
    notices: dict[str, Notice] = {}


_decode_snapshot = msgspec.msgpack.Decoder(Snapshot).decode
_decode_batch = msgspec.msgpack.Decoder(list[Record | Fragment]).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode


class State:
    """`jobs` are in order of submission, and `ended` in order of ending. Nodes are keyed by name.

    `dependants` has, for a job's id, the jobs that were submitted to run after it before it succeeded,
    and `readers` those that have its outputs as an input.
    `forgotten` has the latest jobs to be forgotten, the oldest first. `unfinished` counts each owner's
    jobs that have not ended. `secrets` are by owner and name.
    """

    def __init__(self) -> None:
        self._restore(Snapshot([], [], 0, Fleet()))

    def snapshot(self) -> bytes:
        jobs, nodes = list(self.jobs.values()), list(self.nodes.values())
        audit = list(self.audit.newest_first())[::-1], self.audit.access_seen
        forgotten = dict(self.forgotten)
        return encode(
            Snapshot(
                jobs,
                nodes,
                self.last_order,
                self.fleet,
                forgotten,
                self.secrets,
                *audit,
                self.hours,
                self.notices,
            )
        )

    def load(self, snapshot: bytes) -> None:
        self._restore(_decode_snapshot(snapshot))

    def apply(self, payload: bytes) -> None:
        """Replay one batch from the journal."""
        for record in _decode_batch(payload):
            try:
                if isinstance(record, Fragment):
                    self._gather(record)
                else:
                    self.record(record)
            except (LookupError, IllegalTransition) as error:
                message = f"the journal is damaged: {record!r:.200} does not follow from what came before"
                raise ClusterError(message, "damaged_store") from error

    def record(self, record: Record) -> Attempt | None:
        """Returns the attempt, if the record took one out of `live`."""
        return _APPLY[type(record)](self, record)

    def _gather(self, fragment: Fragment) -> None:
        if not fragment.index:
            self._fragments.clear()
        if fragment.index != len(self._fragments):
            raise IndexError(fragment.index)
        self._fragments.append(fragment.data)
        if len(self._fragments) == fragment.count:
            self.record(_decode_record(b"".join(self._fragments)))
            self._fragments.clear()

    def _restore(self, snapshot: Snapshot) -> None:
        self._fragments: list[bytes] = []
        self.last_order, self.fleet = snapshot.last_order, snapshot.fleet
        self.jobs = {job.id: job for job in snapshot.jobs}
        self.notices = snapshot.notices
        self.forgotten = OrderedDict(snapshot.forgotten)
        self.secrets, self.audit = snapshot.secrets, AuditLog(snapshot.audit, snapshot.access_seen)
        self.unfinished = Counter(job.owner for job in snapshot.jobs if job.ended_at is None)
        self.nodes = {node.info.name: node for node in snapshot.nodes}
        self.hours = snapshot.hours or hours_of(snapshot.jobs, self.nodes)
        ended = (job for job in snapshot.jobs if job.ended_at is not None)
        self.ended = {job.id: job for job in sorted(ended, key=lambda job: job.ended_at or 0)}
        self.ended_tasks = sum(len(job.tasks) for job in self.ended.values())
        # The running attempts of each node, by seq.
        self.live: dict[str, dict[int, Attempt]] = {name: {} for name in self.nodes}
        self.dependants: dict[str, dict[str, Job]] = {}
        self.readers: dict[str, dict[str, Job]] = {}
        for job in snapshot.jobs:
            self._await_dependencies(job)
            if job.spec.outputs:  # Format 1 did not store the count.
                attempts = (attempt for task in job.tasks.values() for attempt in task.attempts)
                job.unfetched = sum(job.is_unfetched(part) for attempt in attempts for part in attempt.parts)
            for task in job.tasks.values() if job.counts["running"] else ():
                for attempt in task.running() if task.state == "running" else ():
                    self.live[attempt.node][attempt.seq] = attempt

    def _await_dependencies(self, job: Job) -> None:
        for other in job.awaits:
            self.dependants.setdefault(other, {})[job.id] = job
        for other in job.spec.producers:
            self.readers.setdefault(other, {})[job.id] = job

    def unfinished_reader(self, job: Job) -> Job | None:
        """A job that still needs this one's results as an input."""
        for reader in reversed(self.readers.get(job.id, {}).values()):
            if reader.ended_at is None and any(may_read(reader, item, job) for item in reader.spec.inputs):
                return reader
        return None

    def _touch(self, job: Job, at: float = 0.0) -> None:
        job.revision += 1
        if job.counts["queued"] or job.counts["running"]:
            job.ended_at = None
            if self.ended.pop(job.id, None):
                self.ended_tasks -= len(job.tasks)
                self.unfinished[job.owner] += 1
        elif job.ended_at is None:
            self.unfinished[job.owner] -= 1
            job.ended_at = at
            self.ended[job.id] = job
            self.ended_tasks += len(job.tasks)
            if job.spec.notify:
                self._add_notice(job, at)
            for dependant in self.dependants.get(job.id, {}).values():
                if job.id in dependant.awaits and (job.state == "succeeded" or job.id in dependant.after_any):
                    del dependant.awaits[job.id]
                    dependant.ready_at = at
                    dependant.revision += 1

    def _add_notice(self, job: Job, at: float) -> None:
        spec, job.notice, job.notice_error = job.spec, f"{job.id}-{job.revision}", ""
        self.notices[job.notice] = Notice(
            job.notice, spec.notify, job.id, spec.name, job.owner, dict(job.counts), job.submitted_at, at
        )

    def _notified(self, record: records.Notified) -> None:
        self.notices.pop(record.notice, None)
        if (job := self.jobs.get(record.job)) and job.notice == record.notice:
            job.notice_error = record.error
            job.revision += 1

    def _submitted(self, record: records.Submitted) -> None:
        self.last_order += 1
        counts = dict.fromkeys(TASK_STATES, 0)
        counts["queued"] = count = record.spec.count
        job = Job(record.job, record.owner, record.spec, self.last_order, record.at, counts, [(0, count)])
        job.ready_at, job.not_before, job.urgent = record.at, record.not_before, record.urgent
        if record.after or record.after_any or record.spec.inputs:
            job.after, job.after_any = record.after, record.after_any
            # A schedule may outlast a job that is no longer shared with its owner.
            after = *record.after, *(other for other in record.spec.producers if other in self.jobs)
            job.awaits = {other: None for other in after if self.jobs[other].state != "succeeded"}
            job.awaits |= {other: None for other in record.after_any if self.jobs[other].ended_at is None}
            self._await_dependencies(job)
        self.jobs[job.id] = job
        self.unfinished[job.owner] += 1

    def _became_due(self, record: records.BecameDue) -> None:
        job = self.jobs[record.job]
        job.not_before, job.ready_at = None, record.at
        self._touch(job)

    def _fired(self, record: records.Fired) -> None:
        schedule = self.jobs[record.schedule]
        spec = replace(schedule.spec, name=record.name, cron="", start_at=None)
        self._submitted(
            records.Submitted(record.job, schedule.owner, spec, record.at, urgent=schedule.urgent)
        )
        self.jobs[record.job].shared = schedule.shared
        schedule.not_before, schedule.last_made = record.next_at, record.job
        self._touch(schedule)

    def _updated(self, record: records.Updated) -> None:
        job = self.jobs[record.job]
        old, job.spec = job.spec, record.update.applied_to(job.spec)
        # Also with none running, since a lost attempt may yet be adopted.
        job.has_new_timeout |= job.spec.timeout_s != old.timeout_s and bool(job.tasks)
        job.urgent = record.urgent
        if job.not_before != record.not_before:
            job.not_before, job.ready_at = record.not_before, record.at
        # A lost attempt that turns up again has the old resources, and so cannot be adopted.
        for node in self.nodes.values() if job.spec.resources != old.resources else ():
            node.missing = {seq: task for seq, task in node.missing.items() if task[0] != job.id}
        job.revision += 1

    def _cancelled(self, record: records.Cancelled) -> None:
        job = self.jobs[record.job]
        job.cancelled_by = record.by
        dropped, job.unstarted = ranges.split(job.unstarted, record.tasks)
        job.dropped = ranges.merged(job.dropped + dropped)
        job.recount("queued", "cancelled", ranges.size(dropped))
        for index, task in job.started_among(record.tasks):
            if task.state == "queued":
                job.move(index, task, "cancelled")
            for attempt in task.running():
                attempt.stop = job.whole(attempt).stop = "cancel"
                attempt.limit_grace(record.grace_s)
            if task.vote:
                job.set_vote(index, task, replace(task.vote, owed=0))
        self._touch(job, record.at)

    def _given_up(self, record: records.GivenUp) -> None:
        job = self.jobs[record.job]
        expired, job.unstarted = ranges.split(job.unstarted, record.tasks)
        if expired:
            job.expired, job.expiry = ranges.merged(job.expired + expired), record.reason
            job.recount("queued", "failed", ranges.size(expired))
            job.last_failed = expired[0][0]
        for index, task in job.started_among(record.tasks):
            if task.state == "queued":
                job.move(index, task, "failed")
                task.given_up, job.last_failed = record.reason, index
        self._touch(job, record.at)

    def _extended(self, record: records.Extended) -> None:
        job = self.jobs[record.job]
        job.unstarted = ranges.merged([*job.unstarted, (job.count, job.count + record.tasks)])
        job.counts["queued"] += record.tasks
        job.ready_at = record.at
        self._touch(job)

    def _scaled(self, record: records.Scaled) -> None:
        self.jobs[record.job].scaled_to = record.count

    def _pinned(self, record: records.Pinned) -> None:
        job = self.jobs[record.job]
        _take_unstarted(job, [index for index in record.nodes if index not in job.tasks])
        for index, node in record.nodes.items():
            task = job.tasks.setdefault(index, Task("queued", []))
            task.node, task.queued_at, task.forgiven = node, record.at, task.last_number
            job.again.add(index)
        self._touch(job)

    def _retried(self, record: records.Retried) -> None:
        job = self.jobs[record.job]
        revived, job.dropped = ranges.split(job.dropped, record.tasks)
        renewed, job.expired = ranges.split(job.expired, record.tasks)
        job.unstarted = ranges.merged(job.unstarted + revived + renewed)
        job.recount("cancelled", "queued", ranges.size(revived))
        job.recount("failed", "queued", ranges.size(renewed))
        for index, task in job.started_among(record.tasks):
            if task.state in ("failed", "cancelled"):
                task.forgiven, task.queued_at, task.given_up = task.last_number, record.at, ""
                job.move(index, task, "queued")
                if job.spec.verify:
                    task.vote = Vote(job.spec.verify.replicas, task.forgiven)
        if revived or renewed or not job.unstarted:
            job.ready_at = record.at
        job.retry_token = record.token
        self._touch(job)

    def _shared(self, record: records.Shared) -> None:
        self.jobs[record.job].shared = record.shared
        self.jobs[record.job].revision += 1

    def _jobs_forgotten(self, record: records.JobsForgotten) -> None:
        for job_id in record.jobs:
            job = self.ended.pop(job_id)
            self.ended_tasks -= len(job.tasks)
            del self.jobs[job_id]
            self.dependants.pop(job_id, None)
            self.readers.pop(job_id, None)
            for other in (*job.after, *job.after_any, *job.spec.producers):
                self.dependants.get(other, {}).pop(job_id, None)
                self.readers.get(other, {}).pop(job_id, None)
            if record.reason:
                self.forgotten[job_id] = Forgotten(job.owner, job.spec.name, record.reason)
        while len(self.forgotten) > _MAX_FORGOTTEN:
            self.forgotten.popitem(last=False)

    def _published(self, record: records.ResultPublished) -> None:
        job = self.jobs.get(record.job)
        if job and (attempt := job.part(record.index, record.number, record.rank)) and not attempt.result:
            result = Result(job.id, record.index, record.number, rank=record.rank)
            attempt.result = location(job.spec.publish, result)
            job.unfetched += job.is_unfetched(attempt)
            job.revision += 1

    def _fetched_or_removed(self, record: records.ResultsFetched | records.ResultsRemoved) -> None:
        if not (job := self.jobs.get(record.job)):
            return
        # A job that reads them may have come between the decision to remove them and this record.
        is_needed = isinstance(record, records.ResultsRemoved) and self.unfinished_reader(job) is not None
        for attempt in filter(None, (job.part(*which) for which in (*record.attempts, *record.members))):
            if is_needed and job.whole(attempt) is accepted_attempt(job, attempt.index):
                continue
            job.unfetched -= job.is_unfetched(attempt)
            if isinstance(record, records.ResultsFetched):
                attempt.fetched = True
            else:
                attempt.result_removed = record.reason
        for index, save in record.checkpoints:
            if (task := job.tasks.get(index)) and task.checkpoint and task.checkpoint.save == save:
                if isinstance(record, records.ResultsFetched):
                    task.checkpoint.fetched = True
                # A `retry` may have come between the decision and this record.
                elif task.state not in ("queued", "running"):
                    task.checkpoint.removed = record.reason
        job.revision += 1

    def _checkpoint_saved(self, record: records.CheckpointSaved) -> None:
        job = self.jobs.get(record.job)
        if job and (task := job.tasks.get(record.index)) and task.may_save(record.number, record.save):
            task.checkpoint = Checkpoint(record.number, record.save, record.at, record.size_bytes)
            task.attempts[-1].advanced |= record.advanced
            task.not_saved = ""
            job.revision += 1

    def _checkpoint_not_saved(self, record: records.CheckpointNotSaved) -> None:
        job = self.jobs.get(record.job)
        if job and (task := job.tasks.get(record.index)) and task.last_number == record.number:
            task.not_saved = record.reason
            job.revision += 1

    def _logs_removed(self, record: records.LogsRemoved) -> None:
        if job := self.jobs.get(record.job):
            job.logs_removed = record.reason
            job.revision += 1

    def _restored(self, record: records.Restored) -> None:
        for job in self.jobs.values():
            used = max((task.last_number for task in job.tasks.values()), default=0)
            job.numbered_after = max(used, job.numbered_after) + record.skip

    def _awarded(self, record: records.Awarded) -> None:
        job, node = self.jobs[record.job], self.nodes[record.node]
        _take_unstarted(job, [grant.index for grant in record.grants if grant.index not in job.tasks])
        for seq, grant in enumerate(record.grants, record.first_seq):
            _add_attempt(job, self._new_live(job, node, seq, grant))
        self._touch(job)

    def _new_live(self, job: Job, node: Node, seq: int, grant: Grant) -> Attempt:
        name, shares = node.info.name, grant.shares
        gpu_ids = tuple(node.info.gpu_ids[device] for device, _ in shares)
        attempt = self.live[name][seq] = Attempt(
            job.id, grant.index, grant.number, name, seq, "running", shares, gpu_ids, grant.follow_on
        )
        attempt.rank, attempt.volume_ids, node.last_seq = grant.rank, grant.volume_ids, seq
        return attempt

    def _placed(self, record: records.Placed) -> None:
        job = self.jobs[record.awards[0].job]
        if job.spec.nodes == 1:
            for award in record.awards:
                self._awarded(award)
            return
        if [grant.rank for award in record.awards for grant in award.grants] != [*range(job.spec.nodes)]:
            raise IllegalTransition(f"{record} awards a part of a task across {job.spec.nodes} nodes")
        members = tuple(
            self._new_live(job, self.nodes[each.node], each.first_seq, *each.grants) for each in record.awards
        )
        if members[0].index not in job.tasks:
            _take_unstarted(job, [members[0].index])
        _add_attempt(job, replace(members[0], members=members))
        self._touch(job)

    def _preempted(self, record: records.Preempted) -> None:
        for named in map(self.live[record.node].__getitem__, record.seqs):
            job = self.jobs[named.job]
            for attempt in (job.whole(named), *job.running_with(named)):
                attempt.stop, attempt.yields_to, attempt.moves = "preempt", record.job, record.moves
                if other := self.jobs.get(record.job):
                    attempt.yields_to_name, attempt.yields_to_owner = other.spec.name, other.owner
                attempt.limit_grace(record.grace_s)
            self._touch(job)

    def _started(self, record: records.AttemptStarted) -> None:
        attempt = self.live[record.node][record.seq]
        attempt.started_at, attempt.fresh_folder = record.at, record.fresh_folder
        job = self.jobs[attempt.job]
        if job.spec.nodes > 1:
            note_start(job.whole(attempt), attempt)
        self._touch(job)

    def _ended(self, record: records.AttemptEnded) -> Attempt:
        attempt = self.live[record.node].pop(record.seq)
        attempt.state, attempt.exit_code, attempt.error = record.state, record.exit_code, record.error
        attempt.started_at = attempt.started_at or record.started_at
        attempt.ended_at = record.ended_at or record.at
        attempt.fresh_folder |= record.fresh_folder
        attempt.digest, attempt.free = record.digest, record.free
        attempt.stdout_bytes, attempt.stderr_bytes = record.stdout_bytes, record.stderr_bytes
        attempt.usage, attempt.metrics = record.usage, record.metrics
        job = self.jobs[attempt.job]
        if record.result and not attempt.result:
            attempt.result = record.result
            job.unfetched += job.is_unfetched(attempt)
        task = job.tasks[attempt.index]
        if record.state == "preempted":
            attempt.lost_s = max(attempt.ended_at - task.saved_at(attempt, attempt.ended_at), 0.0)
        self.hours.charge(job, attempt, self.nodes[record.node].info.pool, record.at)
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
            self.nodes[record.node].missing[record.seq] = (job.id, attempt.index)
        self._touch(job, record.at)
        return attempt

    def _returned(self, record: records.AttemptReturned) -> Attempt:
        attempt = self.live[record.node].pop(record.seq)
        job, index = self.jobs[attempt.job], attempt.index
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
        self._touch(job, record.at)
        return attempt

    def adoptable(self, name: str, seq: int) -> Attempt | None:
        """The lost attempt with this seq, if its task still waits for a replacement."""
        job_id, index = self.nodes[name].missing.get(seq, ("", 0))
        job = self.jobs.get(job_id)
        if job is None or index not in job.again:
            return None
        task = job.tasks[index]
        latest = task.after(task.vote.since if task.vote else max(task.last_number - 1, task.forgiven))
        return next((attempt for attempt in latest if (attempt.node, attempt.seq) == (name, seq)), None)

    def _adopted(self, record: records.AttemptAdopted) -> None:
        if not (attempt := self.adoptable(record.node, record.seq)):
            raise IllegalTransition(f"{record} adopts an attempt that was replaced")
        del self.nodes[record.node].missing[record.seq]
        job = self.jobs[attempt.job]
        _begin_attempt(job, attempt.index, job.tasks[attempt.index])
        self.live[record.node][record.seq] = attempt
        attempt.charged_until = (attempt.started_at and attempt.ended_at) or 0.0
        attempt.state, attempt.error, attempt.ended_at = "running", None, None
        attempt.usage = attempt.metrics = None
        self._touch(job)

    def _joined(self, record: records.NodeJoined) -> None:
        name = record.info.name
        old = self.nodes.get(name)
        self.live.setdefault(name, {})
        self.nodes[name] = Node(
            record.node_id,
            record.info,
            record.incarnation,
            record.boot,
            record.revision,
            record.last_seq,
        )
        if old:
            self.nodes[name].draining = old.draining
            self.nodes[name].keep_labels(old)

    def _node_stopped(self, record: records.NodeStopped) -> None:
        self.nodes[record.node].stopped = True

    def _node_lost(self, record: records.NodeLost) -> None:
        self.nodes[record.node].lost_at = record.at

    def _drained(self, record: records.NodeDrained) -> None:
        self.nodes[record.node].draining = record.draining
        for there in self.live[record.node].values() if record.evict else ():
            for attempt in self.jobs[there.job].running_with(there):
                attempt.stop = attempt.stop or "evict"
                attempt.limit_grace(record.grace_s)

    def _labelled(self, record: records.NodeLabelled) -> None:
        self.nodes[record.node].label(record.labels)

    def _released(self, record: records.NodeReleased) -> None:
        self.nodes[record.node].released = True

    def _node_forgotten(self, record: records.NodeForgotten) -> None:
        del self.nodes[record.node], self.live[record.node]

    def _secret_set(self, record: records.SecretSet) -> None:
        self.secrets.setdefault(record.owner, {})[record.name] = record

    def _secret_removed(self, record: records.SecretRemoved) -> None:
        del self.secrets[record.owner][record.name]

    def _audited(self, record: records.Audited) -> None:
        self.audit.add(record)

    def _fleet_changed(self, record: FleetRecord) -> None:
        self.fleet.apply(record)


def _take_unstarted(job: Job, indices: list[int]) -> None:
    taken, job.unstarted = ranges.split(job.unstarted, ranges.of(indices))
    if ranges.size(taken) != len(indices):
        raise IllegalTransition(f"the tasks {indices} of {job.id} are not all queued")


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


_APPLY: dict[type, Callable[[State, Any], Attempt | None]] = {
    records.Submitted: State._submitted,
    records.BecameDue: State._became_due,
    records.Fired: State._fired,
    records.Updated: State._updated,
    records.Cancelled: State._cancelled,
    records.Retried: State._retried,
    records.GivenUp: State._given_up,
    records.Extended: State._extended,
    records.Scaled: State._scaled,
    records.Pinned: State._pinned,
    records.Shared: State._shared,
    records.JobsForgotten: State._jobs_forgotten,
    records.ResultPublished: State._published,
    records.ResultsFetched: State._fetched_or_removed,
    records.ResultsRemoved: State._fetched_or_removed,
    records.CheckpointSaved: State._checkpoint_saved,
    records.CheckpointNotSaved: State._checkpoint_not_saved,
    records.LogsRemoved: State._logs_removed,
    records.Notified: State._notified,
    records.Restored: State._restored,
    records.Awarded: State._awarded,
    records.Placed: State._placed,
    records.Preempted: State._preempted,
    records.AttemptStarted: State._started,
    records.AttemptEnded: State._ended,
    records.AttemptReturned: State._returned,
    records.AttemptAdopted: State._adopted,
    records.NodeJoined: State._joined,
    records.NodeStopped: State._node_stopped,
    records.NodeLost: State._node_lost,
    records.NodeDrained: State._drained,
    records.NodeLabelled: State._labelled,
    records.NodeReleased: State._released,
    records.NodeForgotten: State._node_forgotten,
    records.SecretSet: State._secret_set,
    records.SecretRemoved: State._secret_removed,
    records.Audited: State._audited,
    **dict.fromkeys(get_args(FleetRecord), State._fleet_changed),
}
