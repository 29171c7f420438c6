"""Fails the tasks that have waited in the queue for longer than their job's `queue_timeout`."""

from functools import partial

from requester.api.explain import job_reason
from requester.scheduler_state import SchedulerState
from requester.state import ranges, records
from shared.units import format_duration
from shared.wire import clip

# A new leader has yet to hear from the nodes, so a task that ran out of time meanwhile gets one more chance.
_TAKEOVER_S = 10.0


class QueueTimeouts:
    """A job has one timer, for its task that has waited longest."""

    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._leading_since = cluster.now.mono

    def set_timers(self) -> None:
        cluster = self._cluster
        queued_jobs, cluster.untimed = cluster.untimed, []
        for queued in queued_jobs:
            job, timeout_s = queued.job, queued.job.spec.queue_timeout_s
            if timeout_s and job.counts["queued"] and not (queued.timed or job.awaits):
                queued.timed = True
                times = [
                    job.tasks[index].queued_at for index in job.again if job.task_state(index) == "queued"
                ]
                since = min([*times, job.ready_at] if job.unstarted else times)
                grace_s = self._leading_since + min(_TAKEOVER_S, timeout_s) - cluster.now.mono
                wait_s = max(min(since - cluster.now.wall, 0) + timeout_s, grace_s, min(timeout_s / 10, 1))
                cluster.after(wait_s, partial(self._expire, job.id))

    def _expire(self, job_id: str) -> None:
        cluster = self._cluster
        if not (queued := cluster.queue.queued_jobs.get(job_id)) or not queued.timed:
            return
        job, timeout_s = queued.job, queued.job.spec.queue_timeout_s
        assert timeout_s
        queued.timed = False
        cutoff = cluster.now.wall - timeout_s
        late = [i for i in job.again if job.tasks[i].state == "queued" and job.tasks[i].queued_at <= cutoff]
        if tasks := ranges.merged(ranges.of(late) + (job.unstarted if job.ready_at <= cutoff else [])):
            reason = (
                f"gave up after its queue_timeout of {format_duration(timeout_s)}: {job_reason(cluster, job)}"
            )
            cluster.drop_tasks(records.GivenUp(job.id, tasks, clip(reason), cluster.now.wall))
        else:
            cluster.untimed.append(queued)
