"""How tightly a live cluster packs a trace that is submitted in one burst, beside the simulator."""

import math
import time
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from statistics import mean

import click
from measuring import cpu_seconds, describe_machine, note, prepare, print_table
from rig import Rig, open_rig, processes_flag

from bidwire.simulator.inputs import trace_csv
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import TraceJob, TraceNode, gpu_capacity, inflate
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec

# Longer than an auction's deadline, so that none can still be open.
_QUIET_S = 3.0
_CSV = click.Path(exists=True, dir_okay=False, path_type=Path)


def live(rig: Rig, nodes: Sequence[TraceNode], jobs: Sequence[TraceJob], processes: int) -> list[bool]:
    """Whether each job runs, once no more start."""
    fleet = rig.add_fleet(nodes, math.inf, processes)
    cpu_before, began = cpu_seconds(rig.requester.pid), time.perf_counter()
    handles = rig.client.submit_many(JobSpec(("true",), resources=job.need) for job in jobs)
    placed, placed_at = 0, time.perf_counter()

    def settled() -> bool:
        nonlocal placed, placed_at
        if fleet.started != placed:
            placed, placed_at = fleet.started, time.perf_counter()
        return time.perf_counter() - placed_at > _QUIET_S

    while True:
        rig.until(settled, "the last placement")
        # A requester that was only busy answers late, and more has started by then.
        running = {job.id for job in rig.client.jobs(states=["running"])}
        if settled():
            break
    if len(running) != placed:
        raise click.ClickException(f"the nodes started {placed:,} tasks, but {len(running):,} jobs run")
    cpu_s = cpu_seconds(rig.requester.pid) - cpu_before
    note(f"placed {placed:,} of {len(jobs):,} jobs in {placed_at - began:.1f} s; requester CPU {cpu_s:.1f} s")
    return [handle.id in running for handle in handles]


def allocations(jobs: Sequence[TraceJob], placed: Sequence[bool], capacity: int) -> tuple[float, float]:
    """Percent of all GPUs, held by the jobs up to 100% demand, and by all jobs."""
    demands = accumulate(job.need.gpu_milli for job in jobs)
    held = [job.need.gpu_milli * runs for job, runs in zip(jobs, placed, strict=True)]
    early = sum(milli for milli, demand in zip(held, demands, strict=True) if demand <= capacity)
    return 100 * early / capacity, 100 * sum(held) / capacity


def compare(nodes: Sequence[TraceNode], jobs: Sequence[TraceJob], seed: int, processes: int) -> list[float]:
    capacity = gpu_capacity(nodes)
    with open_rig() as rig:
        ours = allocations(jobs, live(rig, nodes, jobs, processes), capacity)
    placements = replay(nodes, jobs, "auto", seed).placements
    simulated = allocations(jobs, [place is not None for _, place in placements], capacity)
    return [value for a, b in zip(ours, simulated, strict=True) for value in (a, b, a - b)]


@click.command()
@click.argument("nodes_path", metavar="NODES.csv", type=_CSV)
@click.argument("jobs_path", metavar="JOBS.csv", type=_CSV)
@click.option(
    "--inflate",
    "ratio",
    type=click.FloatRange(0, 100),
    default=1.3,
    show_default=True,
    help="As in `bidwire simulate`. 0 submits the file as it is.",
)
@click.option("--nodes", "most", type=click.IntRange(1), help="Use only so many of the nodes, evenly spaced.")
@click.option("--seed", "seeds", type=click.IntRange(0), multiple=True, default=[0], help="Repeatable.")
@processes_flag
def main(
    nodes_path: Path, jobs_path: Path, ratio: float, most: int | None, seeds: tuple[int, ...], processes: int
) -> None:
    """Submit the jobs through NATS to a requester whose emulated nodes never end a task."""
    try:
        nodes, trace = trace_csv.read_nodes(nodes_path), trace_csv.read_jobs(jobs_path, False)
        if most and most < len(nodes):
            nodes = [nodes[number * len(nodes) // most] for number in range(most)]
        if not (capacity := gpu_capacity(nodes)) or not trace:
            raise InputError("this needs a node with a GPU, and a job")
        orders = {seed: inflate(trace, capacity, ratio, seed) if ratio else trace for seed in seeds}
    except InputError as error:
        raise click.ClickException(error.message) from None
    print(f"{describe_machine()}; {len(nodes):,} nodes; percent of all GPUs allocated", flush=True)
    prepare()
    rows = {str(seed): compare(nodes, jobs, seed, processes) for seed, jobs in orders.items()}
    if len(rows) > 1:
        rows["mean"] = [mean(column) for column in zip(*rows.values(), strict=True)]
    print_table(
        ["seed", "live, at 100% demand", "simulator", "difference", "live, final", "simulator", "difference"],
        ([seed, *(f"{value:.2f}" for value in row)] for seed, row in rows.items()),
    )


if __name__ == "__main__":
    main()
