"""Jobs with one task on each matching node: `ops`, which runs once, and `daemon`, which is kept running."""

from collections.abc import Iterator, Mapping

from bidwire_requester.kinds.batch import Batch
from bidwire_requester.kinds.service import brief_runs
from bidwire_requester.state import ranges, records
from bidwire_requester.state.entities import Attempt, Job, Node, Task
from bidwire_requester.state.records import Record


class Ops(Batch):
    """Its nodes are those that match, and are not draining, when it starts."""

    is_bound = True
    avoids_failed_nodes = False
    may_prefetch = False

    def unstarted(self, job: Job) -> int:
        """A task goes to auction only once it is bound."""
        return 0

    def may_run(self, task: Task, node: str) -> bool:
        return task.node == node

    def bind(self, job: Job, suitable: list[str], nodes: Mapping[str, Node], now: float) -> Iterator[Record]:
        if job.unstarted:
            yield from _pin(job, [name for name in suitable if not nodes[name].draining], [], now)
        present = {name for name, node in nodes.items() if node.lost_at is None} if job.again else set()
        if lost := [index for index in job.again if job.tasks[index].node not in present]:
            yield records.GivenUp(job.id, ranges.of(lost), "its node was lost", now)


class Daemon(Ops):
    """Its nodes are those that match, now or later."""

    restarts = True
    keeps_node_busy = False

    def setbacks(self, task: Task, ended: Attempt) -> int:
        return brief_runs(task, ended)

    def bind(self, job: Job, suitable: list[str], nodes: Mapping[str, Node], now: float) -> Iterator[Record]:
        """A new node takes over the task of one that has gone, so the job grows only with the cluster."""
        attempts = (attempt for task in job.tasks.values() for attempt in task.running())
        if not job.counts["queued"] and all(attempt.stop == "cancel" for attempt in attempts):
            return
        here, served = set(suitable), {task.node for task in job.tasks.values()}
        orphans = [i for i, task in job.tasks.items() if task.node not in here and task.state != "running"]
        yield from _pin(job, [name for name in suitable if name not in served], orphans, now)
        forgotten = sorted(index for index in job.again if job.tasks[index].node not in nodes)
        if len(forgotten) == job.counts["queued"] + job.counts["running"]:
            forgotten = forgotten[1:]  # The job would end with its last task, and miss the nodes to come.
        if forgotten:
            # Unbound, so that a node which comes back after all counts as a new one.
            yield records.Pinned(job.id, dict.fromkeys(forgotten, ""), now)
            yield records.Cancelled(job.id, ranges.of(forgotten), now)


def _pin(job: Job, names: list[str], spare: list[int], now: float) -> Iterator[Record]:
    if not names:
        return
    spare = spare[: len(names)]
    if ended := [index for index in spare if index not in job.again]:
        yield records.Retried(job.id, ranges.of(ended), job.retry_token, now)
    if (missing := len(names) - len(spare) - ranges.size(job.unstarted)) > 0:
        yield records.Extended(job.id, missing, now)
    indices = spare + ranges.first(job.unstarted, len(names) - len(spare))
    yield records.Pinned(job.id, dict(zip(indices, sorted(names), strict=True)), now)
