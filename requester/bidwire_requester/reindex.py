"""Keeps the queue and the nodes' room in step with the durable state: each record says what to look at again.

So a command only has to write its record. Nothing here decides anything, or writes a record.
"""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, get_args

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.reservations import must_yield
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_requester.state.entities import Attempt, Job
from bidwire_requester.state.owner_use import spans_by_owner
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.pricing.mix import WINDOW


class Reindexer:
    """Builds the indexes from the replayed state, and from then on follows `cluster.record`."""

    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._state, self._queue, self._node_index = cluster.state, cluster.queue, cluster.node_index
        cluster.on_record = self._follow
        self._queue.shares.recall(spans_by_owner(self._state, cluster.clock.wall))
        for job in self._state.jobs.values():
            if job.ended_at is None:
                self._job_changed(job)
        for job in reversed(list(islice(reversed(self._state.jobs.values()), WINDOW))):
            self._node_index.observe(job.spec)
        for name, stored in self._state.nodes.items():
            node = self._add_node(stored.info)
            if stored.lost_at is None:
                self._node_index.enter(node)
            for attempt in self._state.live[name].values():
                self._count_attempt(node, attempt)

    def _follow(self, record: records.Record, ended: Attempt | None) -> None:
        if ended:
            self._attempt_over(ended)
        elif follow := _FOLLOW.get(type(record)):
            follow(self, record)

    # Jobs.

    def _open(self, job: Job) -> QueuedJob:
        if not (queued := self._queue.jobs.get(job.id)):
            queued = self._queue.open(job, self._cluster.request(job.spec))
            self._note_start_time(job)
        if job.spec.queue_timeout_s and not queued.timed:
            self._queue.untimed.append(queued)
        return queued

    def _note_start_time(self, job: Job) -> None:
        if job.not_before is not None:
            cluster = self._cluster
            heapq.heappush(cluster.start_times, (job.not_before, job.id))
            cluster.start_times_as_of = max(cluster.start_times_as_of, cluster.clock.wall)

    def _job_changed(self, job: Job) -> None:
        self._cluster.output.changed_jobs.add(job.id)
        if job.ended_at is None:
            self._queue.wake(self._open(job))
        elif queued := self._queue.jobs.get(job.id):
            self._queue.close(queued)
            for dependant in self._state.dependants.get(job.id, {}).values():
                self._job_changed(dependant)

    def _submitted(self, record: records.Submitted | records.Fired) -> None:
        job = self._state.jobs[record.job]
        self._queue.arrive(self._open(job))
        self._cluster.lookup.add(job)
        self._node_index.observe(job.spec)

    def _fired(self, record: records.Fired) -> None:
        self._submitted(record)
        self._note_start_time(self._state.jobs[record.schedule])
        self._cluster.output.changed_jobs.add(record.schedule)

    def _updated(self, record: records.Updated) -> None:
        """The job enters the queue anew, with its new shape and order. Its open auctions award nothing."""
        cluster, job = self._cluster, self._state.jobs[record.job]
        if old := self._queue.jobs.get(job.id):
            self._queue.close(old)
            for node in cluster.reserved_for(old):
                cluster.unreserve(node)
            queued = self._open(job)
            for task in job.tasks.values():
                for attempt in task.running():
                    self._count(old, attempt, -1)
                    self._count(queued, attempt, 1)
        self._job_changed(job)

    def _tasks_added(self, record: records.Extended | records.Pinned | records.BecameDue) -> None:
        self._job_changed(self._state.jobs[record.job])

    def _tasks_dropped(self, record: records.Cancelled | records.GivenUp) -> None:
        queued = self._queue.jobs[record.job]
        queued.due = {index: None for index in queued.due if index in queued.job.again}
        self._job_changed(queued.job)

    def _retried(self, record: records.Retried) -> None:
        job = self._state.jobs[record.job]
        queued = self._open(job)
        for index, task in sorted(job.started_among(record.tasks), key=lambda item: item[0]):
            if task.state == "queued" and (task.queued_at, task.forgiven) == (record.at, task.last_number):
                queued.make_due(index)
        queued.declines.clear()
        self._queue.rebind(queued)
        self._job_changed(job)

    def _jobs_forgotten(self, record: records.JobsForgotten) -> None:
        self._cluster.output.forgotten_jobs += record.jobs
        for job in record.jobs:
            self._cluster.lookup.remove(job)

    def _store_changed(self, record: records.StoreRecord | records.Shared) -> None:
        self._cluster.output.changed_jobs.add(record.job)

    # Attempts.

    def _placed(self, record: records.Placed) -> None:
        cluster = self._cluster
        for award in record.awards:
            queued, node = self._queue.jobs[award.job], cluster.nodes[award.node]
            job = queued.job
            for seq, grant in enumerate(award.grants, award.first_seq):
                node.add_attempt(seq, job.spec.resources, grant.shares, grant.follow_on, grant.volume_ids)
                if grant.index in job.again:  # It wants more than one attempt at once.
                    queued.make_due(grant.index)
            self._queue.count_placed(queued, node, len(award.grants))
            if queued.shape.key.is_preemptible:
                seqs = range(award.first_seq, award.first_seq + len(award.grants))
                for seq in seqs:
                    self._list_preemptible(self._state.live[award.node][seq], True)
                if node in cluster.reserved and must_yield(cluster, queued, cluster.reserved[node]):
                    cluster.fillers.setdefault(node, set()).update(seqs)
            queued.shape.awarded_at = cluster.clock.mono
            node.awards += queued.kind.keeps_node_busy
            self._node_index.moved(node)
            cluster.output.changed_jobs.add(job.id)
            for kept in [kept for kept, holder in cluster.reserved.items() if holder.shape is queued.shape]:
                cluster.release_reservation(kept)

    def _started(self, record: records.AttemptStarted) -> None:
        node, job = self._cluster.nodes[record.node], self._state.live[record.node][record.seq].job
        node.note_running(record.seq, self._state.jobs[job].spec.resources)
        self._node_index.moved(node)
        self._cluster.output.changed_jobs.add(job)

    def _adopted(self, record: records.AttemptAdopted) -> None:
        attempt = self._state.live[record.node][record.seq]
        self._count_attempt(self._cluster.nodes[record.node], attempt)
        self._cluster.output.changed_jobs.add(attempt.job)

    def _count_attempt(self, node: NodeState, attempt: Attempt) -> None:
        queued = self._queue.jobs[attempt.job]
        if attempt.index not in queued.job.again:
            queued.due.pop(attempt.index, None)
        self._count(queued, attempt, 1)
        self._claim_room(node, attempt)

    def _count(self, queued: QueuedJob, attempt: Attempt, change: int) -> None:
        node = self._cluster.nodes[attempt.node]
        self._queue.count_placed(queued, node, change)
        if attempt.yields_to is not None:
            self._queue.charge(queued.shape, -change)
            if change > 0:
                self._cluster.leaving.setdefault(node, {})[attempt.seq] = None
            else:
                self._cluster.has_left(node, attempt.seq)
        elif queued.shape.key.is_preemptible:
            self._list_preemptible(attempt, change > 0)

    def _list_preemptible(self, attempt: Attempt, is_listed: bool) -> None:
        by_owner, lowest = self._cluster.preemptible, self._cluster.lowest_priority
        job, node = self._state.jobs[attempt.job], self._cluster.nodes[attempt.node]
        owner = job.owner
        if is_listed:
            lowest[owner] = min(lowest.get(owner, job.spec.priority), job.spec.priority)
            by_owner.setdefault(owner, {}).setdefault(node, {})[attempt.seq] = attempt
            return
        del by_owner[owner][node][attempt.seq]
        if not by_owner[owner][node]:
            del by_owner[owner][node]
        if not by_owner[owner]:
            del by_owner[owner], lowest[owner]

    def _preempted(self, record: records.Preempted) -> None:
        """They no longer count against their owners, or more would be stopped than is fair."""
        for named in map(self._state.live[record.node].__getitem__, record.seqs):
            queued = self._queue.jobs[named.job]
            for attempt in queued.job.running_with(named):
                self._list_preemptible(attempt, False)
                self._cluster.leaving.setdefault(self._cluster.nodes[attempt.node], {})[attempt.seq] = None
                self._queue.charge(queued.shape, -1)
            self._note_members_to_stop(named)
            self._cluster.output.changed_jobs.add(named.job)

    def _note_members_to_stop(self, attempt: Attempt) -> None:
        job, nodes = self._state.jobs[attempt.job], self._cluster.nodes
        for member in job.running_with(attempt) if job.spec.nodes > 1 else ():
            if member.stop and member.node != attempt.node:
                self._cluster.to_stop[nodes[member.node]] = None

    def _claim_room(self, node: NodeState, attempt: Attempt) -> None:
        # By id, since a device's index changes when another one breaks.
        ids = node.info.gpu_ids
        held = zip(attempt.gpu_ids, attempt.shares, strict=True)
        shares = tuple((ids.index(gpu), milli) for gpu, (_, milli) in held if gpu in ids)
        need = self._state.jobs[attempt.job].spec.resources
        is_behind = attempt.follow_on and attempt.started_at is None
        node.add_attempt(attempt.seq, need, shares, is_behind, attempt.volume_ids)
        self._node_index.moved(node)

    def _attempt_over(self, attempt: Attempt) -> None:
        """It has ended, or was handed back."""
        node, queued = self._cluster.nodes[attempt.node], self._queue.jobs[attempt.job]
        job, index = queued.job, attempt.index
        node.remove_attempt(attempt.seq, job.spec.resources)
        self._node_index.moved(node, gained=True)
        self._count(queued, attempt, -1)
        if fillers := self._cluster.fillers.get(node):
            fillers.discard(attempt.seq)
        if job.spec.nodes > 1 and not attempt.stop:
            self._note_members_to_stop(attempt)
        if index not in job.again:
            queued.due.pop(index, None)
        elif wait_s := queued.kind.pause_s(job, job.tasks[index], job.whole(attempt)):
            due = partial(self._make_due, queued, index, job.tasks[index].last_number)
            self._cluster.clock.after(wait_s, due)
        else:
            queued.make_due(index)
        if attempt.ended_at is not None:
            self._queue.ask_again(node, only_if_busy=True)
        self._job_changed(job)

    def _make_due(self, queued: QueuedJob, index: int, last_number: int) -> None:
        job = queued.job
        if index in job.again and job.tasks[index].last_number == last_number and not queued.closed:
            queued.make_due(index)
            self._queue.wake(queued)

    # Nodes.

    def _add_node(self, info: NodeInfo) -> NodeState:
        node = NodeState(info)
        self._cluster.nodes[node.name] = self._cluster.nodes_by_subject[node.subject] = node
        return node

    def _node_joined(self, record: records.NodeJoined) -> None:
        node = self._cluster.nodes.get(record.info.name) or self._add_node(record.info)
        self._describe(node)
        node.connected = False

    def _node_labelled(self, record: records.NodeLabelled) -> None:
        node = self._cluster.nodes[record.node]
        self._describe(node)
        self._cluster.refresh_offer(node)
        self._queue.rebind()

    def _describe(self, node: NodeState) -> None:
        stored = self._cluster.stored(node)
        info = stored.info
        self._node_index.leave(node)
        for queued in self._queue.jobs.values() if info.pool != node.info.pool else ():
            if node in queued.placed:
                queued.change_pool(node, info.pool)
                self._queue.wake(queued)
        node.describe(info)
        for attempt in self._state.live[node.name].values():
            self._claim_room(node, attempt)
        if stored.lost_at is None:
            self._node_index.enter(node)

    def _node_stopped(self, record: records.NodeStopped) -> None:
        self._cluster.set_connected(self._cluster.nodes[record.node], False)

    def _node_drained(self, record: records.NodeDrained) -> None:
        self._cluster.refresh_offer(self._cluster.nodes[record.node])
        for attempt in self._state.live[record.node].values() if record.evict else ():
            self._note_members_to_stop(attempt)
        self._queue.rebind()

    def _node_lost(self, record: records.NodeLost) -> None:
        node = self._cluster.nodes[record.node]
        node.connected = False
        self._node_index.leave(node)
        self._cluster.release_reservation(node)

    def _node_forgotten(self, record: records.NodeForgotten) -> None:
        node = self._cluster.nodes.pop(record.node)
        del self._cluster.nodes_by_subject[node.subject]
        self._cluster.mail.pop(node, None)
        self._cluster.to_stop.pop(node, None)
        self._queue.ask_again(node, only_if_busy=True)
        self._queue.rebind()


_FOLLOW: dict[type, Callable[[Reindexer, Any], None]] = {
    records.Submitted: Reindexer._submitted,
    records.BecameDue: Reindexer._tasks_added,
    records.Fired: Reindexer._fired,
    records.Updated: Reindexer._updated,
    records.Extended: Reindexer._tasks_added,
    records.Pinned: Reindexer._tasks_added,
    records.Cancelled: Reindexer._tasks_dropped,
    records.GivenUp: Reindexer._tasks_dropped,
    records.Retried: Reindexer._retried,
    records.JobsForgotten: Reindexer._jobs_forgotten,
    **dict.fromkeys(get_args(records.StoreRecord), Reindexer._store_changed),
    records.Shared: Reindexer._store_changed,
    records.Placed: Reindexer._placed,
    records.Preempted: Reindexer._preempted,
    records.AttemptStarted: Reindexer._started,
    records.AttemptAdopted: Reindexer._adopted,
    records.NodeJoined: Reindexer._node_joined,
    records.NodeStopped: Reindexer._node_stopped,
    records.NodeDrained: Reindexer._node_drained,
    records.NodeLabelled: Reindexer._node_labelled,
    records.NodeLost: Reindexer._node_lost,
    records.NodeForgotten: Reindexer._node_forgotten,
}
