"""An attempt's life after its auction: the award, its delivery, and what its end means for the task."""

import math
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from requester.attempts.evidence import is_rerun_free
from requester.health.suspensions import Health
from requester.kinds.batch import backoff_s, outcome_of, pause_before_next
from requester.nodes.node_state import NodeState
from requester.queue.waiting import Declined, QueuedJob
from requester.scheduler_state import SchedulerState
from requester.state import records
from requester.state.entities import Attempt, Job
from shared.job import AttemptState
from shared.messages import Award, Decline, Ended, Grant, Returned, Started, Stop

RESEND_S = 1.0
# So many tasks with the longest values of a sweep still fit one message, beside the largest job.
_SWEEP_GRANTS = 32
_MAX_DECLINE_BACKOFF_S = 10.0
_REPEATED_ASKS_PER_S = 50
# One long task should not stop follow-on work for a shape whose other tasks are short.
_LONGEST_SAMPLE_S = 0.05


class Attempts:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        cluster.health = Health(cluster)
        self._awaited: set[NodeState] = set()
        self._turned_away: dict[NodeState, set[QueuedJob]] = {}

    def award(self, queued: QueuedJob, node: NodeState, grants: list[Grant]) -> None:
        cluster, job = self._cluster, queued.job
        first_seq = cluster.stored(node).last_seq + 1
        first_runs = sum(grant.number == 1 for grant in grants)
        cluster.output.waits += [max(cluster.now.wall - job.ready_at, 0)] * first_runs
        cluster.record(records.Awarded(job.id, node.name, first_seq, grants))
        for seq, grant in enumerate(grants, first_seq):
            node.add_attempt(seq, job.spec.resources, grant.shares, grant.follow_on)
        queued.count_placed(node, len(grants))
        cluster.market.moved(node)
        self._send_award(node, job, first_seq, grants)
        cluster.output.changed_jobs.add(job.id)
        self._await(node)
        node.awards += job.spec.type != "daemon"
        queued.shape.awarded_at = cluster.now.mono
        for kept in [kept for kept, holder in cluster.reserved.items() if holder.shape is queued.shape]:
            cluster.release_reservation(kept)
        if job.spec.verify:
            queued.due.update((grant.index, None) for grant in grants if grant.index in job.again)

    def _send_award(self, node: NodeState, job: Job, first_seq: int, grants: list[Grant]) -> None:
        spec = job.spec
        if not spec.matrix:
            spec = spec if spec.type == "batch" else replace(spec, count=job.count)
            self._cluster.send(node, Award(first_seq, job.id, spec, grants))
            return
        for at in range(0, len(grants), _SWEEP_GRANTS):
            some = [
                replace(grant, values=spec.values_of(grant.index))
                for grant in grants[at : at + _SWEEP_GRANTS]
            ]
            self._cluster.send(node, Award(first_seq + at, job.id, spec.without_values(), some))

    def take_up(self, node: NodeState, attempt: Attempt) -> None:
        """Count an attempt that was awarded earlier: after a replay, or on adopting it."""
        queued = self._cluster.queue.queued_jobs[attempt.job]
        if attempt.index not in queued.job.again:
            queued.due.pop(attempt.index, None)
        queued.count_placed(node, 1)
        self.claim_room(node, attempt)

    def claim_room(self, node: NodeState, attempt: Attempt) -> None:
        # By id, since a device's index changes when another one breaks.
        ids = node.info.gpu_ids
        held = zip(attempt.gpu_ids, attempt.shares, strict=True)
        shares = tuple((ids.index(gpu), milli) for gpu, (_, milli) in held if gpu in ids)
        need = self._cluster.state.jobs[attempt.job].spec.resources
        node.add_attempt(attempt.seq, need, shares, attempt.follow_on and attempt.started_at is None)
        self._cluster.market.moved(node)

    def deliver(self, node: NodeState) -> None:
        """Send the awards and stops that the node has not acted on, now and until it has."""
        cluster = self._cluster
        live = cluster.state.live[node.name]
        if not node.connected:
            return
        awards: list[tuple[Job, int, list[Grant]]] = []
        for seq in range(self.settled(node) + 1, cluster.stored(node).last_seq + 1):
            attempt = live[seq]
            if not awards or awards[-1][0].id != attempt.job:
                awards.append((cluster.state.jobs[attempt.job], seq, []))
            awards[-1][2].append(Grant(attempt.index, attempt.number, attempt.shares, attempt.follow_on))
        for award in awards:
            self._send_award(node, *award)
        if stops := [seq for seq, attempt in live.items() if attempt.stop]:
            cluster.send(node, Stop(stops))
        if awards or stops:
            self._await(node)

    def settled(self, node: NodeState) -> int:
        """The seq after which every attempt is a running one that the node has yet to apply."""
        live, seq = self._cluster.state.live[node.name], self._cluster.stored(node).last_seq
        while seq > node.applied and seq in live:
            seq -= 1
        return seq

    def _await(self, node: NodeState) -> None:
        if node not in self._awaited:
            self._awaited.add(node)
            self._cluster.after(RESEND_S, partial(self._resend, node))

    def _resend(self, node: NodeState) -> None:
        self._awaited.discard(node)
        if self._cluster.nodes.get(node.name) is node:
            self.deliver(node)

    def started(self, node: NodeState, attempt: Attempt, report: Started) -> None:
        cluster = self._cluster
        if attempt.started_at is None:
            cluster.record(records.AttemptStarted(node.name, attempt.seq, report.at, report.fresh_folder))
            node.note_running(attempt.seq, cluster.state.jobs[attempt.job].spec.resources)
            cluster.market.moved(node)
            cluster.output.changed_jobs.add(attempt.job)

    def ended(self, node: NodeState, attempt: Attempt, report: Ended) -> None:
        cluster = self._cluster
        queued = cluster.queue.queued_jobs[attempt.job]
        error = report.error
        state: AttemptState
        if report.how == "exited":
            state = "succeeded" if report.exit_code == 0 and not error else "failed"
            runtime_s = min(max(report.at - (report.started_at or 0), 0), _LONGEST_SAMPLE_S)
            shape = queued.shape
            shape.runtime_s = 0.8 * (shape.runtime_s or runtime_s) + 0.2 * runtime_s
            if shape.listed_at is not None and state == "succeeded":
                shape.wants_prefetch[node] = cluster.now.mono
                cluster.queue.prefetching[shape] = None
        elif report.how == "stopped" and attempt.stop:
            state, error = "cancelled", "evicted by a drain" if attempt.stop == "evict" else None
        else:
            state, error = "lost", error or "its node stopped it"
        free = False
        if state == "failed" and attempt.stop != "cancel":
            unstarted = attempt.started_at is None and report.started_at is None
            free = (unstarted or report.rerun) and is_rerun_free(cluster, queued, node, attempt, report.rerun)
        digest = None if free else report.digest
        then, vote, rejected = outcome_of(queued.job, attempt, state, digest, free)
        cluster.record(
            records.AttemptEnded(
                node.name,
                attempt.seq,
                cluster.now.wall,
                state,
                then,
                report.exit_code,
                error,
                report.started_at,
                report.at,
                report.fresh_folder,
                report.result,
                digest,
                vote,
                rejected,
                report.stdout_bytes,
                report.stderr_bytes,
                free=free,
            )
        )
        # Being busy is no refusal: the node is worth asking again as soon as it has finished something.
        for waiting in sorted(self._turned_away.pop(node, ()), key=attrgetter("turn")):
            waiting.declines.pop(node, None)
            cluster.queue.wake(waiting)
        self._settle(node, attempt, queued)
        if state == "succeeded":
            cluster.health.succeeded(node, queued, attempt)
        elif state == "failed":
            cluster.health.failed(node, queued, attempt)

    def lose(self, node: NodeState, attempt: Attempt, error: str) -> None:
        cluster = self._cluster
        queued = cluster.queue.queued_jobs[attempt.job]
        then, vote, rejected = outcome_of(queued.job, attempt, "lost", None)
        ended = records.AttemptEnded(node.name, attempt.seq, cluster.now.wall, "lost", then, error=error)
        cluster.record(replace(ended, vote=vote, rejected=rejected))
        self._settle(node, attempt, queued)

    def returned(self, node: NodeState, attempt: Attempt, report: Returned | None) -> None:
        """Without a report, the agent restarted before it got to the attempt."""
        cluster = self._cluster
        queued = cluster.queue.queued_jobs[attempt.job]
        cluster.record(records.AttemptReturned(node.name, attempt.seq, cluster.now.wall))
        queued.shape.wants_prefetch.pop(node, None)
        if report and not attempt.follow_on and not attempt.stop:
            self.back_off(queued, node, Decline(0, report.reason, busy=True))
        self._settle(node, attempt, queued)

    def back_off(self, queued: QueuedJob, node: NodeState, decline: Decline) -> None:
        """Leave the node out of this job's auctions for a while."""
        cluster = self._cluster
        times = queued.declines[node].times + 1 if node in queued.declines else 1
        most_s = max(_MAX_DECLINE_BACKOFF_S, node.declined_jobs / _REPEATED_ASKS_PER_S)
        wait_s = math.inf if decline.for_good else backoff_s(times, most_s)
        queued.declines[node] = Declined(decline.reason, cluster.now.mono + wait_s, times, decline.busy)
        if decline.busy:
            self._turned_away.setdefault(node, set()).add(queued)
        if not decline.for_good:
            cluster.after(wait_s, partial(cluster.queue.wake, queued))

    def forget(self, node: NodeState) -> None:
        self._turned_away.pop(node, None)
        self._cluster.health.resume(node)

    def _settle(self, node: NodeState, attempt: Attempt, queued: QueuedJob) -> None:
        cluster, job = self._cluster, queued.job
        node.remove_attempt(attempt.seq, job.spec.resources)
        cluster.market.moved(node, gained=True)
        queued.count_placed(node, -1)
        if attempt.index in job.again:
            task = job.tasks[attempt.index]
            if wait_s := pause_before_next(job, task, attempt):
                cluster.after(wait_s, partial(self._make_due, queued, attempt.index, task.last_number))
            else:
                queued.make_due(attempt.index)
        else:
            queued.due.pop(attempt.index, None)
        cluster.job_changed(job)

    def _make_due(self, queued: QueuedJob, index: int, last_number: int) -> None:
        job = queued.job
        if index in job.again and job.tasks[index].last_number == last_number and not queued.closed:
            queued.make_due(index)
            self._cluster.queue.wake(queued)
