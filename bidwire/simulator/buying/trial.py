"""One replay, judged against the goal. It ends as soon as it is hopeless."""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from bidwire.simulator.cluster import Cluster, Timing
from bidwire.simulator.replay import in_order, submissions
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire.simulator.waits import Waits, summarize
from bidwire_shared.errors import InputError

# How often in a replay its waits are looked at. Each look reads all of them.
_LOOKS = 100


class Goal(NamedTuple):
    """So many percent of the tasks are to start within `max_wait_s`. In a packing run, none waits."""

    max_wait_s: float = 0.0
    percentile: float = 100.0

    @staticmethod
    def checked(max_wait_s: float, percentile: float) -> "Goal":
        if not 0 < percentile <= 100:
            raise InputError(f"the percentile is {percentile:g}: give one above 0 and up to 100, such as 95")
        return Goal(max_wait_s, percentile)

    def may_be_late(self, tasks: int) -> int:
        return min(math.floor(round(tasks * (100 - self.percentile) / 100, 6)), tasks - 1)


class Trial(NamedTuple):
    """`late` has the tasks that waited too long, or `never` started. Unless it `is_whole`, it ended early.

    `waits`, and `wait_s` at the goal's percentile, leave out those that would wait for ever.
    """

    late: list[TraceJob]
    may_be_late: int
    is_whole: bool
    never: int = 0
    wait_s: float = 0.0
    waits: Waits | None = None

    def meets(self, excused: Container[Hashable] = ()) -> bool:
        return self.is_whole and not self.has_too_many_late(excused)

    def has_too_many_late(self, excused: Container[Hashable]) -> bool:
        return sum(identity(job) not in excused for job in self.late) > self.may_be_late


def identity(job: TraceJob) -> Hashable:
    """What stays the same of a job when nodes are added."""
    return job.terms.id if job.terms else (job.name, job.need, job.arrives_s, job.node_count)


def run_trial(
    nodes: Sequence[TraceNode],
    jobs: Sequence[TraceJob],
    timing: Timing | None,
    goal: Goal,
    seed: int,
    excused: Container[Hashable] | None,
    progress: Callable[[float], None],
) -> Trial:
    """It stops once too many are late besides the `excused`. With None for those, it runs to its end."""
    jobs = in_order(jobs, timing)
    cluster, allowed = Cluster(nodes, jobs, "auto", seed, timing, None), goal.may_be_late(len(jobs))

    def late(now: float) -> list[TraceJob]:
        return [jobs[n] for n, wait_s in sorted(cluster.wait_log.so_far(now)) if wait_s > goal.max_wait_s]

    def hopeless(now: float) -> Trial | None:
        if excused is None:
            return None
        return found if (found := Trial(late(now), allowed, False)).has_too_many_late(excused) else None

    look_at, now = 0, 0.0
    for numbers in submissions(jobs, together=True):
        if timing:
            cluster.run_until(now := jobs[numbers[0]].arrives_s or 0.0)
        cluster.submit(numbers[0], len(numbers))
        if numbers[-1] >= look_at:
            look_at = numbers[-1] + len(jobs) // _LOOKS
            progress(numbers[-1] / len(jobs))
            if found := hopeless(now):
                return found
    # A backlog can take far longer to replay than the arrivals did.
    cluster.run_until(now := now + goal.max_wait_s + 1)
    if found := hopeless(now):
        return found
    cluster.run_until(math.inf)
    waits = sorted(wait_s for _, wait_s in cluster.wait_log.so_far(math.inf) if wait_s < math.inf)
    wait_s = waits[-1 - goal.may_be_late(len(waits))] if waits else 0.0
    summary = summarize(waits) if timing else None
    return Trial(late(math.inf), allowed, True, len(jobs) - len(waits), wait_s, summary)
