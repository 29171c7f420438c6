"""What the requester costs with many nodes, jobs and shapes, with a huge job, and whether follow-on harms."""

import json
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from statistics import median
from typing import NamedTuple

import click
from measuring import (
    MIB,
    PATIENCE_S,
    cpu_seconds,
    describe_machine,
    figure,
    note,
    prepare,
    print_table,
)
from rig import Rig, equal_nodes, open_rig, processes_flag

from bidwire_shared.model.job import MAX_TASKS, JobSpec
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol.views import AttemptView

PARTS = ("fleet", "shapes", "owners", "array", "follow_on")
_SLOTS = 2
_LISTINGS = 3
_LISTING_PAUSE_S = 1.0
# One fewer than the two agents' slots: one node is blocked outright, and a slot always remains.
_LONG_TASKS = 2 * _SLOTS - 1
_LONG_S = 60
_LONG_AMONG_LAST = 40
_PER_PLACEMENT = "requester's CPU per placement, µs"
_PEAK = "requester's peak memory, MiB"
_FILL = "submitting all and filling the nodes, s"
_BUSY_LISTING = "`bidwire jobs` during that, longest, s"

Figures = dict[str, float]


class Case(NamedTuple):
    nodes: int
    jobs: int
    shapes: int
    owners: int = 1


def backlog(case: Case, rate: float, window_s: float, limit_s: float, processes: int) -> Figures:
    """Fill the nodes and the queue, then let tasks end at `rate`, so that every size does the same work."""
    slots = case.nodes * _SLOTS
    shapes = [JobSpec(("true",), resources=Resources(1000, 2**30 + n * MIB)) for n in range(case.shapes)]
    specs = [shapes[number % case.shapes] for number in range(case.jobs + slots)]
    with ThreadPoolExecutor(1) as thread, open_rig() as rig:
        fleet = rig.add_fleet(equal_nodes(case.nodes, _SLOTS), slots / rate, processes)
        pid = rig.requester.pid

        def fill() -> tuple[float, float]:
            began, cpu_before = time.perf_counter(), cpu_seconds(pid)
            for number in range(case.owners):
                with rig.client_named(f"owner{number}") as client:
                    client.submit_many(specs[number :: case.owners])
            rig.until(lambda: fleet.started >= slots, "the nodes to fill")
            return time.perf_counter() - began, cpu_seconds(pid) - cpu_before

        filling, deadline = thread.submit(fill), time.monotonic() + limit_s
        listings = [rig.cli("jobs")[0]]
        while wait([filling], _LISTING_PAUSE_S).not_done:
            if time.monotonic() > deadline:
                note(f"{case}: gave up after {limit_s:g} s, with {fleet.started:,} of {slots:,} slots filled")
                return {_FILL: math.inf, _PEAK: rig.peak_memory_bytes() / MIB, _BUSY_LISTING: max(listings)}
            listings.append(rig.cli("jobs")[0])
        fill_s, fill_cpu_s = filling.result()

        fleet.release()
        began, cpu_before, started_before = time.perf_counter(), cpu_seconds(pid), fleet.started
        rig.until(
            lambda: (
                fleet.started - started_before >= case.jobs / 2 or time.perf_counter() - began >= window_s
            ),
            "the window's end",
        )
        cpu_s, placed = cpu_seconds(pid) - cpu_before, fleet.started - started_before
        elapsed_s = time.perf_counter() - began
        steady = [rig.cli("jobs")[0] for _ in range(_LISTINGS)]
        return {
            _PER_PLACEMENT: 1e6 * cpu_s / placed if placed else math.inf,
            f"placements a second, of {rate:g} on offer": placed / elapsed_s,
            _PEAK: rig.peak_memory_bytes() / MIB,
            "`bidwire jobs` meanwhile, longest, s": max(steady),
            _FILL: fill_s,
            "requester's CPU for that, µs a job": 1e6 * fill_cpu_s / len(specs),
            _BUSY_LISTING: max(listings),
        }


def array(rig: Rig, tasks: int) -> Figures:
    submit_s, printed = rig.cli("submit", f"--count={tasks}", "--", "true")
    job = printed.strip()
    status_s, _ = rig.cli("status", job)
    cancel_s, _ = rig.cli("cancel", job)
    rig.client.wait(job, PATIENCE_S)
    idle_s, printed = rig.cli("status", "--json", job)
    counts = json.loads(printed)["counts"]
    if counts["cancelled"] + counts["succeeded"] != tasks:
        raise click.ClickException(f"the job of {tasks:,} tasks ended as {counts}")
    return {
        "`bidwire submit`, s": submit_s,
        "`bidwire status`, s": status_s,
        "`bidwire cancel`, s": cancel_s,
        "`bidwire status --json` once it has ended, s": idle_s,
    }


def follow_on(rig: Rig, tasks: int, rng: random.Random) -> Figures:
    """The long tasks come near the end, where what waits behind them is all that the other node could do."""
    long = rng.sample(range(tasks - _LONG_AMONG_LAST, tasks), _LONG_TASKS)
    script = f"case $BIDWIRE_TASK_INDEX in {'|'.join(map(str, long))}) exec sleep {_LONG_S};; esac"
    job = rig.client.submit(script, count=tasks)
    short = job.wait(PATIENCE_S, tasks=set(range(tasks)) - set(long))
    if any(task.state != "succeeded" for task in short.tasks):
        raise click.ClickException(f"a short task failed: {short.reason}")
    rig.until(
        lambda: all(t.attempts and t.attempts[-1].started_at for t in job.status(tasks=long).tasks),
        "the long tasks to start",
    )
    job.cancel()
    ended = job.wait(PATIENCE_S, tasks=range(tasks))
    attempts = [task.attempts[-1] for task in ended.tasks]
    since = min(_span(attempts[index])[0] for index in long)
    until = max(_span(attempt)[0] for attempt in attempts)
    waits = (longest_unused(attempts, node.name, since, until) for node in rig.client.nodes())

    def awards() -> int:
        return sum(
            event.tasks for event in rig.client.bids(job=job, last=100_000) if event.event == "awarded"
        )

    rig.until(lambda: awards() >= tasks, "the bid stream")
    return {
        "longest wait of a task while a slot stood free, ms": 1000 * max(waits),
        "tasks handed back": awards() - tasks,
    }


def longest_unused(attempts: Sequence[AttemptView], node: str, since: float, until: float) -> float:
    """The longest time between `since` and `until` in which the node had a free slot and started nothing."""
    spans = [_span(attempt) for attempt in attempts if attempt.node == node]
    changes = [(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans if end < until]
    longest, running, free_since = 0.0, 0, since
    for at, change in sorted([*changes, (until, 1)]):
        if change > 0 and running < _SLOTS:
            longest = max(longest, at - max(free_since, since))
        if change > 0 or running >= _SLOTS:
            free_since = at
        running += change
    return longest


def _span(attempt: AttemptView) -> tuple[float, float]:
    assert attempt.started_at and attempt.ended_at
    return attempt.started_at.timestamp(), attempt.ended_at.timestamp()


def repeat(title: str, rounds: int, measure: Callable[[], Figures]) -> list[Figures]:
    found = []
    for number in range(1, rounds + 1):
        found.append(measure())
        note(f"{title}, round {number}: {', '.join(map(figure, found[-1].values()))}")
    return found


def over(found: list[Figures], choose: Callable[[list[float]], float]) -> Figures:
    """A round that gave up counts as infinite in the rows that it lacks."""
    return {row: choose([figures.get(row, math.inf) for figures in found]) for row in max(found, key=len)}


def show(title: str, columns: dict[str, Figures]) -> None:
    found = columns.values()
    rows = ([row, *(figure(f[row]) if row in f else "" for f in found)] for row in max(found, key=len))
    print_table([title, *columns], rows)


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option(
    "--size",
    "sizes",
    type=(click.IntRange(1), click.IntRange(1, 900_000)),
    multiple=True,
    default=[(500, 10_000), (5000, 100_000)],
    metavar="NODES JOBS",
    help="Emulated nodes of two slots, and the jobs queued beyond those. Repeatable.",
)
@click.option("--shapes", type=click.IntRange(1, 60_000), default=10_000, help="For the part `shapes`.")
@click.option("--owners", type=click.IntRange(2, 10_000), default=1000, help="For the part `owners`.")
@click.option("--rate", type=click.FloatRange(1, 1e6), default=500.0, help="Tasks that end a second.")
@click.option("--window", "window_s", type=click.FloatRange(0.1, 200), default=5.0, help="Seconds measured.")
@click.option(
    "--limit", "limit_s", type=click.FloatRange(1, 200), default=30.0, help="Seconds to fill the nodes."
)
@click.option("--rounds", type=click.IntRange(1), default=1, help="Of each size.")
@click.option("--array-tasks", type=click.IntRange(1, MAX_TASKS), default=MAX_TASKS)
@click.option("--mixed-tasks", type=click.IntRange(_LONG_AMONG_LAST, 100_000), default=400)
@click.option("--repeats", type=click.IntRange(1), default=3, help="Of `array` and `follow_on`.")
@processes_flag
def main(
    parts: tuple[str, ...],
    sizes: tuple[tuple[int, int], ...],
    shapes: int,
    owners: int,
    rate: float,
    window_s: float,
    limit_s: float,
    rounds: int,
    array_tasks: int,
    mixed_tasks: int,
    repeats: int,
    processes: int,
) -> None:
    """`array` and `follow_on` use real agents of two slots. The other parts use emulated nodes.

    The tasks of `array` run meanwhile, so its commands compete with them for this machine's cores.

    CPU per placement is all that the requester uses while the queue is full and tasks end at a steady
    rate, with heartbeats, the journal, the bid stream and its log.
    """
    print(describe_machine(), flush=True)
    prepare()

    def measure(case: Case) -> Figures:
        return over(
            repeat(str(case), rounds, lambda: backlog(case, rate, window_s, limit_s, processes)), median
        )

    for part, count, title in (("fleet", 1, "one shape"), ("shapes", shapes, f"{shapes:,} shapes")):
        if part in parts:
            columns = {f"{n:,} nodes, {jobs:,} queued": measure(Case(n, jobs, count)) for n, jobs in sizes}
            first = next(iter(columns.values())).get(_PER_PLACEMENT, math.inf)
            for figures in columns.values():
                if _PER_PLACEMENT in figures and math.isfinite(first):
                    figures["CPU per placement, over the first size's"] = figures[_PER_PLACEMENT] / first
            show(title, columns)
    if "owners" in parts:
        nodes, jobs = sizes[-1]
        alone, shared = (measure(Case(nodes, jobs, 1, count)) for count in (1, owners))
        if _PER_PLACEMENT in alone and _PER_PLACEMENT in shared:
            shared["CPU per placement, over one owner's"] = shared[_PER_PLACEMENT] / alone[_PER_PLACEMENT]
        show(f"{nodes:,} nodes, {jobs:,} queued", {"one owner": alone, f"{owners:,} owners": shared})
    if {"array", "follow_on"} & set(parts):
        with open_rig() as rig:
            rng, large = random.Random(0), f"a job of {array_tasks:,} tasks"
            for part, agents, title, once in (
                ("array", 1, f"{large}, one agent", lambda: array(rig, array_tasks)),
                ("array", 2, f"{large}, two agents", lambda: array(rig, array_tasks)),
                ("follow_on", 2, f"{_LONG_TASKS} long tasks", lambda: follow_on(rig, mixed_tasks, rng)),
            ):
                if part in parts:
                    rig.add_agents(agents, _SLOTS)
                    found = repeat(part, repeats, once)
                    show(title, {"median": over(found, median), "most": over(found, max)})


if __name__ == "__main__":
    main()
