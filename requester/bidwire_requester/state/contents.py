"""What the durable state holds, with its indexes and its snapshot."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec

from bidwire_requester.state import records
from bidwire_requester.state.audit_log import AuditLog
from bidwire_requester.state.entities import (
    Attempt,
    Forgotten,
    Job,
    Node,
    Notice,
)
from bidwire_requester.state.fleet import Fleet
from bidwire_requester.state.hours import Hours, hours_of
from bidwire_requester.state.job_inputs import may_read
from bidwire_shared.wire import encode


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
    forgotten_seq: int = 0


_decode_snapshot = msgspec.msgpack.Decoder(Snapshot).decode


class Contents:
    """`jobs` are in order of submission, and `ended` in order of ending. Nodes are keyed by name.

    `dependants` has, for a job's id, the jobs that were submitted to run after it before it succeeded,
    and `readers` those that have its outputs as an input.
    `forgotten` has the latest jobs to be forgotten, the oldest first. `unfinished` counts each owner's
    jobs that have not ended. `secrets` are by owner and name. `forgotten_seq` is the highest seq that any
    node had got when it was forgotten.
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
                self.forgotten_seq,
            )
        )

    def load(self, snapshot: bytes) -> None:
        self._restore(_decode_snapshot(snapshot))

    def _restore(self, snapshot: Snapshot) -> None:
        self.last_order, self.fleet = snapshot.last_order, snapshot.fleet
        self.jobs = {job.id: job for job in snapshot.jobs}
        self.notices, self.forgotten_seq = snapshot.notices, snapshot.forgotten_seq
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
            self.await_dependencies(job)
            if job.spec.outputs:  # Format 1 did not store the count.
                attempts = (attempt for task in job.tasks.values() for attempt in task.attempts)
                job.unfetched = sum(job.is_unfetched(part) for attempt in attempts for part in attempt.parts)
            for task in job.tasks.values() if job.counts["running"] else ():
                for attempt in task.running() if task.state == "running" else ():
                    self.live[attempt.node][attempt.seq] = attempt

    def await_dependencies(self, job: Job) -> None:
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

    def touch(self, job: Job, at: float = 0.0) -> None:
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

    def adoptable(self, name: str, seq: int) -> Attempt | None:
        """The lost attempt with this seq, if its task still waits for a replacement."""
        job_id, index = self.nodes[name].missing.get(seq, ("", 0))
        job = self.jobs.get(job_id)
        if job is None or index not in job.again:
            return None
        task = job.tasks[index]
        latest = task.after(task.vote.since if task.vote else max(task.last_number - 1, task.forgiven))
        return next((attempt for attempt in latest if (attempt.node, attempt.seq) == (name, seq)), None)


# By the type of record. Each returns the attempt, if the record took one out of `live`.
Effects = dict[type, Callable[[Contents, Any], Attempt | None]]
