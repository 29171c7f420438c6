"""Turns what a node reports of an attempt into records. The job's kind says what an ending means."""

from bidwire_requester.attempts.failures import Failures
from bidwire_requester.kinds.batch import Ending
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import Shape
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.model.job import MAX_RETRIES, AttemptState
from bidwire_shared.protocol.messages import Decline, Ended, Returned, Started
from bidwire_shared.protocol.transfer import result_at
from bidwire_shared.wire import clip

# One long task should not stop prefetching for a shape whose other tasks are short.
_LONGEST_SAMPLE_S = 0.05


def _asks_again(job: Job, attempt: Attempt, report: Ended) -> bool:
    """A task that does nothing but ask fails in the end."""
    if job.spec.requeue_on is None or report.exit_code != job.spec.requeue_on or report.error:
        return False
    task = job.tasks[attempt.index]
    return len(task.after(task.forgiven)) <= MAX_RETRIES


class Reports:
    def __init__(self, cluster: SchedulerState, failures: Failures) -> None:
        self._cluster, self._failures = cluster, failures

    def started(self, attempt: Attempt, report: Started) -> None:
        if attempt.started_at is None:
            self._cluster.record(
                records.AttemptStarted(attempt.node, attempt.seq, report.at, report.fresh_folder)
            )

    def publishing(self, node: NodeState, attempt: Attempt) -> None:
        """Its processes are gone, so its room is free. That is not journalled: each heartbeat says it."""
        if node.free_early(attempt.seq, self._cluster.state.jobs[attempt.job].spec.resources):
            self._cluster.node_index.moved(node, gained=True)

    def ended(self, node: NodeState, attempt: Attempt, report: Ended) -> None:
        cluster = self._cluster
        node.measured.pop(attempt.seq, None)
        queued, error = cluster.queue.jobs[attempt.job], report.error
        state: AttemptState
        if report.how == "exited" and _asks_again(queued.job, attempt, report):
            state, error = "cancelled", "it asked to be queued again"
        elif report.how == "exited":
            state = "succeeded" if report.exit_code == 0 and not error else "failed"
            self._sample_runtime(queued.shape, node, report, state)
        elif report.how == "stopped" and attempt.stop == "preempt":
            state, error = "preempted", None
        elif report.how == "stopped" and attempt.stop:
            state, error = "cancelled", "evicted by a drain" if attempt.stop == "evict" else None
        else:
            state, error = "lost", error or "its node stopped it"
        free = state == "failed" and self._failures.is_free(node, queued, attempt, report)
        ending = Ending(state, None if free else report.digest, free, report.exit_code, error)
        outcome = queued.kind.outcome(queued.job, attempt, ending)
        cluster.record(
            records.AttemptEnded(
                node.name,
                attempt.seq,
                cluster.clock.wall,
                state=state,
                then=outcome.then,
                exit_code=report.exit_code,
                error=error,
                started_at=report.started_at,
                ended_at=report.at,
                fresh_folder=report.fresh_folder,
                result=report.result,
                digest=ending.digest,
                vote=outcome.vote,
                rejected=outcome.rejected,
                stdout_bytes=report.stdout_bytes,
                stderr_bytes=report.stderr_bytes,
                free=free,
                stops_members=outcome.stops_members,
                whole=outcome.whole,
                usage=report.usage,
                metrics=report.metrics,
            )
        )
        if state == "succeeded":
            self._failures.succeeded(node, queued, attempt)
        elif state == "failed":
            self._failures.failed(node, queued, attempt)

    def _sample_runtime(self, shape: Shape, node: NodeState, report: Ended, state: AttemptState) -> None:
        runtime_s = min(max(report.at - (report.started_at or 0), 0), _LONGEST_SAMPLE_S)
        shape.runtime_s = 0.8 * (shape.runtime_s or runtime_s) + 0.2 * runtime_s
        if shape.listed_under is not None and state == "succeeded":
            shape.wants_prefetch[node] = self._cluster.clock.mono
            self._cluster.queue.prefetching[shape] = None

    def lose(self, attempt: Attempt, error: str) -> None:
        self._end_unreported(attempt, "lost", error)

    def _end_unreported(self, attempt: Attempt, state: AttemptState, error: str | None) -> None:
        cluster = self._cluster
        queued = cluster.queue.jobs[attempt.job]
        outcome = queued.kind.outcome(queued.job, attempt, Ending(state, error=error))._asdict()
        node = cluster.nodes.get(attempt.node)
        if last := node and node.measured.pop(attempt.seq, None):
            outcome |= {"usage": last.usage, "metrics": last.metrics}
        cluster.record(
            records.AttemptEnded(attempt.node, attempt.seq, cluster.clock.wall, state, error=error, **outcome)
        )

    def returned(self, node: NodeState, attempt: Attempt, report: Returned | None) -> None:
        """Without a report, the agent restarted before it got to the attempt."""
        cluster = self._cluster
        queued = cluster.queue.jobs[attempt.job]
        queued.shape.wants_prefetch.pop(node, None)
        if report and not attempt.follow_on and not attempt.stop:
            cluster.queue.back_off(queued, node, Decline(0, report.reason, busy=True))
        if queued.job.spec.nodes == 1:
            cluster.record(records.AttemptReturned(node.name, attempt.seq, cluster.clock.wall))
        # The other members may have begun, so the attempt stays in its task. It costs no retry.
        elif attempt.stop:
            self._end_unreported(attempt, "preempted" if attempt.stop == "preempt" else "cancelled", None)
        else:
            reason = report.reason if report else "its agent restarted"
            self._end_unreported(attempt, "cancelled", clip(f"handed back unstarted: {reason}"))

    def published_late(self, node: NodeState, address: str) -> None:
        """The attempt was given up for lost, but what it wrote can still be had."""
        result = result_at(address)
        job = self._cluster.state.jobs.get(result.job) if result else None
        attempt = job.part(result.index, result.number, result.rank) if job and result else None
        if attempt and attempt.node == node.name and not attempt.result:
            self._cluster.record(
                records.ResultPublished(attempt.job, attempt.index, attempt.number, attempt.rank)
            )
