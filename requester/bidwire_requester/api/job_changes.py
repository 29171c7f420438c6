"""What a job's owner, or an admin, changes of it: cancel, retry, update, scale, share and remove."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.explain import Explainer
from bidwire_requester.api.update import update_job
from bidwire_requester.api.views import counts_among, job_summary
from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.kinds import kind_of
from bidwire_requester.planning.pools import surplus
from bidwire_requester.retention.jobs import JobRetention
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import ranges, records
from bidwire_requester.state.entities import Attempt, Job, Task
from bidwire_requester.state.lookup import chosen_tasks
from bidwire_requester.state.ranges import Ranges
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import plural
from bidwire_shared.protocol import api
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.protocol.views import Change, JobSummary, Receipt

# A job chooses its own grace, and must not outlast an admin that way.
_GRACE_FROM_OTHERS_S = 300.0


@dataclass
class JobChanges:
    _cluster: SchedulerState
    _delivery: Delivery
    _retention: JobRetention
    _explainer: Explainer

    def cancel(self, caller: Caller, command: api.Cancel) -> Change:
        job = caller.own_job(self._cluster, command.job)
        changed = self._cancel(caller, job, chosen_tasks(job, command.tasks), command.force)
        return Change(job_summary(job), changed)

    def cancel_many(self, caller: Caller, command: api.CancelMany) -> list[Change]:
        jobs = [caller.own_job(self._cluster, job) for job in command.jobs]
        for job in jobs:
            chosen_tasks(job, command.tasks)
        changed = [self._cancel(caller, job, chosen_tasks(job, command.tasks), command.force) for job in jobs]
        return list(map(Change, map(job_summary, jobs), changed))

    def cancel_all(
        self, caller: Caller, command: api.CancelAll, most: int | None = api.MAX_JOBS_PER_REQUEST
    ) -> list[Change]:
        owner = subject_id(command.owner or caller.client)
        if owner != caller.client:
            caller.must_be_admin("cancel another's jobs")
        # Newest first, so that those which wait are gone before the running ones make room for them.
        theirs = [each.job for each in reversed(self._cluster.queue.jobs.values()) if each.job.owner == owner]
        done = ((job, self._cancel(caller, job, [(0, job.count)], command.force)) for job in theirs)
        return list(islice((Change(job_summary(job), changed) for job, changed in done if changed), most))

    def _cancel(self, caller: Caller, job: Job, chosen: Ranges, force: bool) -> int:
        cluster, by = self._cluster, "" if caller.client == job.owner else caller.client
        grace_s = 0.0 if force else _GRACE_FROM_OTHERS_S if by else None
        started = [task for _, task in job.started_among(chosen) if task.state in ("queued", "running")]
        stopping = [task for task in started if any(_is_cancelled(a, grace_s) for a in task.running())]
        changed = ranges.size(ranges.split(job.unstarted, chosen)[0]) + len(started) - len(stopping)
        if changed:
            cluster.record(records.Cancelled(job.id, chosen, cluster.clock.wall, grace_s, by))
            caller.audit(cluster, "cancel", job, plural(changed, "task") + " --force" * force)
            self._send_stops(started)
        return changed

    def _send_stops(self, tasks: Iterable[Task]) -> None:
        for name in dict.fromkeys(a.node for task in tasks for a in task.running() if a.stop):
            self._delivery.send_pending(self._cluster.nodes[name])

    def retry(self, caller: Caller, command: api.Retry) -> Change:
        cluster, job = self._cluster, caller.own_job(self._cluster, command.job)
        chosen = kind_of(job.spec).to_retry(job, chosen_tasks(job, command.tasks))
        counts = counts_among(job, chosen)
        changed = 0 if job.retry_token == command.token else counts["failed"] + counts["cancelled"]
        if changed:
            update_job(cluster, self._delivery, caller, job, command.update)
            cluster.record(records.Retried(job.id, chosen, command.token, cluster.clock.wall))
            caller.audit(cluster, "retry", job, plural(changed, "task"))
        return Change(job_summary(job), changed)

    def update(self, caller: Caller, command: api.Update) -> Receipt:
        cluster, job = self._cluster, caller.own_job(self._cluster, command.job)
        if job.ended_at is not None:
            again = "rerun" if job.state == "succeeded" else "retry"
            message = f"job {job.id} has ended ({job.state}): give the change to `bidwire {again}`"
            raise InputError(message, "cannot_update")
        update_job(cluster, self._delivery, caller, job, command.update)
        waits = job.counts["queued"] > 0
        return Receipt(job.id, self._explainer.never_fits(cluster.queue.jobs[job.id]) if waits else None)

    def scale(self, caller: Caller, command: api.Scale) -> Change:
        cluster, job = self._cluster, caller.own_job(self._cluster, command.job)
        changed, changes = kind_of(job.spec).scale(
            job, command.count, partial(surplus, cluster, job), cluster.clock.wall
        )
        for record in changes:
            cluster.record(record)
        if changed:
            caller.audit(cluster, "scale", job, f"to {command.count:,}")
        self._send_stops(job.tasks.values())
        return Change(job_summary(job), changed)

    def share(self, caller: Caller, command: api.Share) -> JobSummary:
        job = caller.own_job(self._cluster, command.job)
        if job.shared != command.shared:
            self._cluster.record(records.Shared(job.id, command.shared))
            caller.audit(self._cluster, "share", job, "" if command.shared else "--undo")
        return job_summary(job)

    def remove(self, caller: Caller, command: api.Remove) -> None:
        cluster = self._cluster
        jobs = [cluster.state.jobs[job] for job in dict.fromkeys(command.jobs) if job in cluster.state.jobs]
        for job in jobs:
            caller.must_own(job)
        self._retention.remove(caller.client, jobs, command.force)
        for job in jobs:
            caller.audit(cluster, "rm", job, job.spec.name)

    def mark_fetched(self, caller: Caller, command: api.MarkFetched) -> None:
        job = self._cluster.state.jobs.get(command.job)
        if job and job.owner == caller.client:
            parts = filter(None, (job.part(*which) for which in (*command.attempts, *command.members)))
            new = [part for part in parts if part.result and not part.fetched]
            if new or command.checkpoints:
                attempts = [(part.index, part.number) for part in new if not part.rank]
                members = [(part.index, part.number, part.rank) for part in new if part.rank]
                self._cluster.record(records.ResultsFetched(job.id, attempts, command.checkpoints, members))


def _is_cancelled(attempt: Attempt, grace_s: float | None) -> bool:
    """Already, and with no more grace than this."""
    is_as_short = grace_s is None or (attempt.grace_s is not None and attempt.grace_s <= grace_s)
    return attempt.stop == "cancel" and is_as_short
