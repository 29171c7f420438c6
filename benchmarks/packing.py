"""The simulator on Alibaba's GPU trace: packing against the published figures, waits, and reservations.

    python benchmarks/packing.py DATA

DATA holds openb_node_list_gpu_node.csv, the five openb_pod_list_*.csv and, if you have it, published.csv.
"""

import csv
import math
import random
import resource
import sys
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, product
from pathlib import Path
from statistics import fmean, median, stdev

import click
from msgspec.structs import replace

from bidwire.cli.display.output import print_lines, print_table
from bidwire.simulator.cluster import Timing
from bidwire.simulator.inputs import SAMPLE_JOBS, SAMPLE_NODES, read_jobs, read_nodes
from bidwire.simulator.replay import Summary, replay
from bidwire.simulator.trace import TraceJob, TraceNode, gpu_capacity, inflate
from bidwire.simulator.waits import Waits
from bidwire_shared.errors import InputError

TRACES = ("default", "cpu250", "gpushare100", "gpuspec33", "multigpu50")
FIGURES = ("allocation_at_100", "allocation_final")
PUBLISHED = ("random", "fgd")
RIVALS = ("auto", "fgd", "best-fit")
# Every n-th node of the list. The trace never has more than some tens of GPUs in use at once.
CUTS = (100, 120, 150, 200, 250, 300)
OWN_TIMES_NODES, OWN_TIMES_CLUSTERS = 12, 50
STEADY_JOBS = 4000
STEADY_LONGEST_S = 6 * 3600.0
SMALL_TRACES = ("default", "gpuspec33", "multigpu50")
BUSY_LOAD = 0.9
BUSY_ARRIVALS = {4: 60, 12: 120, 48: 200}
BUSY_RUN_S = 3600.0
RULES = {"never": Timing(math.inf), "30 s": Timing(), "30 s, timeouts": Timing(timeouts=True)}
MOVES = {"reservations": Timing(), "and moves": Timing(checkpoint_every_s=900)}


def published(data: Path) -> dict[tuple[str, str], dict[str, str]]:
    path = data / "published.csv"
    rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()) if path.exists() else ()
    return {(row["policy"], row["trace"]): row for row in rows}


def trace(data: Path, name: str, timed: bool = False) -> list[TraceJob]:
    return read_jobs(data / f"openb_pod_list_{name}.csv", [], timed)


def steady(jobs: Sequence[TraceJob], nodes: Sequence[TraceNode], load: float, seed: int) -> list[TraceJob]:
    """A draw of the jobs, arriving at random at the rate that would keep `load` of the GPUs busy.

    Their run times are capped, since else a few that last for months decide every figure.
    """
    rng = random.Random(seed)
    drawn = [(job, min(job.runs_s or 0, STEADY_LONGEST_S)) for job in rng.sample(jobs, STEADY_JOBS)]
    span_s = sum(job.need.gpu_milli * runs_s for job, runs_s in drawn) / gpu_capacity(nodes) / load
    return [replace(job, arrives_s=rng.uniform(0, span_s), runs_s=runs_s) for job, runs_s in drawn]


def show(header: list[str], rows: Iterable[list[str]]) -> None:
    print_table(header, rows)
    print_lines("")


def both(waits: Iterable[Waits | None], second: str) -> str:
    """The mean wait and one other figure, each a mean over the runs."""
    known = list(filter(None, waits))
    return f"{fmean(w.mean_s for w in known):,.0f} / {fmean(getattr(w, second) for w in known):,.0f}"


def print_packing(data: Path, nodes: list[TraceNode], seeds: range) -> None:
    results: dict[tuple[str, str], list[Summary]] = {}
    seconds = []
    for name in TRACES:
        jobs = trace(data, name)
        for seed in seeds:
            inflated = inflate(jobs, gpu_capacity(nodes), 1.3, seed)
            for policy in (*PUBLISHED, "auto"):
                start = time.process_time()
                results.setdefault((policy, name), []).append(replay(nodes, inflated, policy, seed).summary)
                seconds += [time.process_time() - start] if policy != "random" else []
    paper = published(data)
    for figure in FIGURES:
        rows = {}
        for policy in (*PUBLISHED, "auto"):
            if paper and policy in PUBLISHED:
                rows[f"{policy}, published"] = [float(paper[policy, t][figure]) for t in TRACES]
            rows[policy] = [fmean(getattr(run, figure) for run in results[policy, t]) for t in TRACES]
        cells = ([name, *(f"{value:.2f}" for value in (*row, fmean(row)))] for name, row in rows.items())
        show([figure, *TRACES, "mean"], cells)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_lines(
        f"CPU a run: mean {fmean(seconds):.1f} s, most {max(seconds):.1f} s. Peak {peak / 1e6:.0f} MB.", ""
    )


def print_waits(data: Path, nodes: list[TraceNode], seeds: range) -> None:
    jobs = trace(data, "default", timed=True)
    rows = []
    for step in CUTS:
        few = nodes[::step]
        runs = ([replay(few, jobs, policy, seed, Timing()).summary for seed in seeds] for policy in RIVALS)
        cells = (both((run.waits for run in its), "p95_s") for its in runs)
        rows.append([f"every {step}th node ({gpu_capacity(few) // 1000} GPUs)", *cells])
    show(["mean / p95 wait (s), the trace's own times", *RIVALS], rows)


def small_cluster(
    jobs: Sequence[TraceJob], nodes: list[TraceNode], size: int, seed: int
) -> tuple[list[TraceNode], list[TraceJob]]:
    """A random choice of nodes, and jobs for 130% of their GPUs."""
    few = random.Random(f"{size} nodes, {seed}").sample(nodes, size)
    capacity = gpu_capacity(few)
    return few, inflate([job for job in jobs if job.gpu_demand <= capacity], capacity, 1.3, seed)


def busy(jobs: Sequence[TraceJob], nodes: Sequence[TraceNode], seed: int) -> list[TraceJob]:
    """A stream that starts at its full load, so that a short run has waits.

    Run times are exponential, so that those of the first jobs are like what is left of running ones.
    """
    rng, capacity = random.Random(f"busy, {seed}"), gpu_capacity(nodes)
    rate = BUSY_LOAD * capacity / fmean(job.gpu_demand for job in jobs) / BUSY_RUN_S
    first, later = (rng.sample(jobs, n) for n in (round(rate * BUSY_RUN_S), BUSY_ARRIVALS[len(nodes)]))
    times = [0.0] * len(first) + list(accumulate(rng.expovariate(rate) for _ in later))
    return [
        replace(job, arrives_s=at, runs_s=rng.expovariate(1 / BUSY_RUN_S))
        for job, at in zip(first + later, times, strict=True)
    ]


def allocation(jobs: Sequence[TraceJob], nodes: list[TraceNode], size: int, seed: int, policy: str) -> float:
    few, burst = small_cluster(jobs, nodes, size, seed)
    if policy != "fgd":
        # Only `fgd` looks ahead, so the others can be spared the jobs past 100%.
        del burst[bisect_right(list(accumulate(job.gpu_demand for job in burst)), gpu_capacity(few)) :]
    return replay(few, burst, policy, seed).summary.allocation_at_100


def mean_wait(jobs: Sequence[TraceJob], nodes: list[TraceNode], size: int, seed: int, policy: str) -> float:
    few, _ = small_cluster(jobs, nodes, size, seed)
    waits = replay(few, busy(jobs, few, seed), policy, seed, Timing()).summary.waits
    assert waits
    return waits.mean_s


def difference(ours: Sequence[float], theirs: Sequence[float], digits: int) -> str:
    """The mean of the paired differences, and its 95% interval. Student's t is 2.01 for 50, and then less."""
    each = [one - other for one, other in zip(ours, theirs, strict=True)]
    return f"{fmean(each):+.{digits}f} ± {2.01 * stdev(each) / math.sqrt(len(each)):.{digits}f}"


def sample_mix() -> tuple[list[TraceJob], list[TraceNode]]:
    """The GPU jobs and GPU nodes of `simulate --sample`, whose largest jobs want the commonest model."""
    nodes = [node for node in read_nodes(SAMPLE_NODES) if node.hardware.gpus]
    copies = [replace(node, name=f"{node.name}-{copy}") for node in nodes for copy in range(20)]
    return [job for job in read_jobs(SAMPLE_JOBS, []) if job.gpu_demand], copies


def print_small(data: Path, nodes: list[TraceNode], seeds: range) -> None:
    """Each seed is a cluster and its jobs, which all policies get alike."""
    mixes = {name: (trace(data, name), nodes, TRACES.index(name)) for name in SMALL_TRACES}
    mixes["sample"] = *sample_mix(), len(TRACES)
    for title, measure, digits, clusters in (
        ("allocated (%)", allocation, 2, {4: 200, 12: 100, 48: 50}),
        ("mean wait (s)", mean_wait, 0, {4: 50, 12: 50, 48: 50}),
    ):
        rows = []
        for (size, count), name in product(clusters.items(), mixes):
            jobs, pool, number = mixes[name]
            first = seeds.start + 1000 * number
            ours, *others = (
                [measure(jobs, pool, size, seed, policy) for seed in range(first, first + count)]
                for policy in RIVALS
            )
            leads = (difference(ours, theirs, digits) for theirs in others)
            rows.append([name, str(size), str(count), f"{fmean(ours):.{digits}f}", *leads])
        show([title, "nodes", "clusters", "auto", *(f"minus {policy}" for policy in RIVALS[1:])], rows)


def print_own_times(data: Path, nodes: list[TraceNode], seeds: range) -> None:
    """As `waits`, on random clusters, since on any one it is luck where the month-long jobs land."""
    jobs = trace(data, "default", timed=True)
    waits: dict[str, list[float]] = {policy: [] for policy in RIVALS}
    for seed in range(seeds.start, seeds.start + OWN_TIMES_CLUSTERS):
        few, _ = small_cluster(jobs, nodes, OWN_TIMES_NODES, seed)
        for policy in RIVALS:
            found = replay(few, jobs, policy, seed, Timing()).summary.waits
            assert found
            waits[policy].append(found.mean_s)
    rows = []
    for policy, theirs in waits.items():
        pairs = list(zip(waits["auto"], theirs, strict=True))
        counts = f"{sum(one < other for one, other in pairs)} / {sum(one > other for one, other in pairs)}"
        figures = (f"{figure(theirs):,.0f}" for figure in (median, fmean, max))
        rows.append([policy, *figures, difference(waits["auto"], theirs, 0), counts])
    show(["mean wait (s)", "median", "mean", "most", "auto minus it", "auto shorter / longer"], rows)


def print_reservations(data: Path, nodes: list[TraceNode], seeds: range) -> None:
    jobs, some = trace(data, "default", timed=True), nodes[::50]
    cases = {f"steady, {load:.0%}": (some, [steady(jobs, some, load, s) for s in seeds]) for load in (0.8, 1)}
    cases |= {f"own times, every {step}th": (nodes[::step], [jobs] * len(seeds)) for step in (120, 200)}
    rows = []
    for case, (few, streams) in cases.items():
        for rule, timing in RULES.items():
            runs = [
                replay(few, its, "auto", s, timing).summary for s, its in zip(seeds, streams, strict=True)
            ]
            rows.append(
                [
                    f"{case} ({gpu_capacity(few) // 1000} GPUs)",
                    rule,
                    f"{fmean(run.allocation_mean or 0 for run in runs):.2f}",
                    f"{fmean(run.reserved_idle or 0 for run in runs):.2f}",
                    both((run.waits_of_largest for run in runs), "max_s"),
                    both((run.waits for run in runs), "p95_s"),
                ]
            )
    show(["jobs", "reserve", "allocated", "held idle", "largest: mean / most", "all: mean / p95"], rows)


def print_moves(data: Path, nodes: list[TraceNode], seeds: range) -> None:
    jobs, some, rows = trace(data, "default", timed=True), nodes[::50], []
    for load in 0.8, 1:
        for rule, timing in MOVES.items():
            runs = [replay(some, steady(jobs, some, load, s), "auto", s, timing).summary for s in seeds]
            waits = (
                both((run.waits_of_largest for run in runs), "max_s"),
                both((run.waits for run in runs), "p95_s"),
            )
            rows.append([f"{load:.0%}", rule, *waits, f"{fmean(run.lost_percent or 0 for run in runs):.2f}"])
    show(["load", "with", "largest: mean / most", "all: mean / p95", "work lost (%)"], rows)


PARTS: dict[str, Callable[[Path, list[TraceNode], range], None]] = {
    "packing": print_packing,
    "waits": print_waits,
    "small": print_small,
    "own-times": print_own_times,
    "reservations": print_reservations,
    "moves": print_moves,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--first-seed", type=int, default=1, show_default=True, help="Tune on others than you report.")
@click.option("--only", type=click.Choice(list(PARTS)))
def main(data: Path, seeds: int, first_seed: int, only: str | None) -> None:
    try:
        nodes = read_nodes(data / "openb_node_list_gpu_node.csv")
        for part in [only] if only else PARTS:
            PARTS[part](data, nodes, range(first_seed, first_seed + seeds))
    except InputError as error:
        raise click.UsageError(error.message) from None


if __name__ == "__main__":
    main()
