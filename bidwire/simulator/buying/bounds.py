"""The counts between which the answer must lie, by arithmetic alone."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence

from bidwire.simulator.cluster import Timing
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Resources

MAX_ADDED = 10_000
# Each resource, as a task needs it and as a node has it.
_RESOURCES: tuple[tuple[Callable[[Resources], int], Callable[[Hardware], int]], ...] = (
    (lambda need: need.cpu_milli, lambda has: has.cpu_milli),
    (lambda need: need.memory_bytes, lambda has: has.memory_bytes),
    (lambda need: need.gpu_milli, lambda has: len(has.gpus) * WHOLE_GPU),
)


def most_of_use(jobs: Sequence[TraceJob]) -> int:
    """With so many, each task could have new nodes to itself."""
    return min(sum(job.node_count for job in jobs), MAX_ADDED)


def least_possible(
    nodes: Sequence[TraceNode],
    jobs: Sequence[TraceJob],
    new: Hardware,
    timing: Timing | None,
    max_wait_s: float,
    may_be_late: int,
) -> int:
    """Fewer could not hold what must run at one time, however well packed, and whichever were late."""
    spans = [(job, span) for job in jobs if (span := _must_run(job, timing, max_wait_s))]
    least = 0
    for needed, held in _RESOURCES:
        changes: defaultdict[float, int] = defaultdict(int)
        for job, (start, end) in spans:
            changes[start] += (amount := needed(job.need) * job.node_count)
            changes[end] -= amount
        largest = heapq.nlargest(may_be_late, (needed(job.need) * job.node_count for job, _ in spans))
        lacking = peak = -sum(held(node.hardware) for node in nodes) - sum(largest)
        for _, change in sorted(changes.items()):
            peak = max(peak, lacking := lacking + change)
        if peak > 0:
            least = max(least, -(-peak // held(new)) if held(new) else MAX_ADDED)
    return least


def _must_run(job: TraceJob, timing: Timing | None, max_wait_s: float) -> tuple[float, float] | None:
    """From its latest start to its earliest end. None if it may be stopped, or be held back by a rule."""
    if not timing:
        return 0, 1
    terms, arrives_s = job.terms, job.arrives_s or 0
    if timing.checkpoint_every_s or job.leaves_s is not None:
        return None
    if terms and (terms.after or terms.spec.max_running or terms.spec.preemptible):
        return None
    runs_s = float("inf") if job.runs_s is None else job.runs_s
    return (arrives_s + max_wait_s, arrives_s + runs_s) if runs_s > max_wait_s else None
