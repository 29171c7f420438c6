"""Measures how close `simulate --history` comes to the waits that a live cluster had.

    python benchmarks/history.py [--seconds N] [--seed N]

A real server, requester and four agents with 14 made-up GPUs. Three owners, one of double weight, submit
sleeping tasks at random: single ones, arrays, tasks across nodes and chains, with priorities, timeouts and
limits, and cancel some that wait. They ask for a tenth more than the GPUs can do, so a queue builds up.
"""

import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from measuring import describe_machine, figure, percentile, prepare, print_table

sys.path.insert(0, str(Path(__file__).parent.parent))

import bidwire
from bidwire.client.buying import read_history
from bidwire.simulator.history import from_history
from bidwire.simulator.replay import replay
from bidwire_shared.protocol.history_views import ClusterHistory
from bidwire_shared.transport.address import Address
from tests.cluster import Cluster

NODES = {"a": "4xA100", "b": "4xA100", "c": "4xT4", "d": "2xT4"}
OWNERS = ("ada", "bob", "cy")
GPUS, LOAD = 14, 1.1
CANCEL_AFTER_S = 8.0


def random_job(rng: random.Random) -> tuple[dict[str, Any], float]:
    """Its fields, and the seconds of GPU that it takes."""
    seconds = round(rng.uniform(4, 20), 1)
    fields: dict[str, Any] = rng.choice(
        [
            *({"gpu": gpu} for gpu in (0.5, 1, 1, 1, 2, 4)),
            {"gpu": 1, "gpu_model": "A100"},
            {"gpu": 1, "select": "name!=a"},
            {"gpu": 1, "count": 4},
            {"gpu": 0.5, "count": 6, "max_running": 2},
            {"gpu": 2, "nodes": 2},
        ]
    )
    work_s = seconds * fields["gpu"] * fields.get("count", 1) * fields.get("nodes", 1)
    fields |= {"command": ["sleep", str(seconds)], "priority": rng.choice([0, 0, 0, 5])}
    return fields | ({"timeout": f"{seconds * 2}s"} if rng.random() < 0.5 else {}), work_s


def submit_for(
    clients: Mapping[str, bidwire.Client], seconds: float, rng: random.Random
) -> list[bidwire.Job]:
    jobs: list[bidwire.Job] = []
    doomed: list[tuple[float, bidwire.Job]] = []
    last: dict[str, bidwire.Job] = {}
    due = began = time.monotonic()
    while due < began + seconds:
        time.sleep(max(due - time.monotonic(), 0))
        owner, (fields, work_s), luck = rng.choice(OWNERS), random_job(rng), rng.random()
        if luck < 0.15 and owner in last:
            fields["after_any"] = [last[owner].id]
        jobs.append(job := clients[owner].submit(**fields))
        last[owner] = job
        doomed += [(due + CANCEL_AFTER_S, job)] if luck > 0.9 else []
        while doomed and doomed[0][0] <= due:
            doomed.pop(0)[1].cancel()
        due += rng.expovariate(GPUS * LOAD / work_s)
    return jobs


@contextlib.contextmanager
def lab() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start_requester("[users.ada]\nweight = 2\n")
            for name, gpus in NODES.items():
                cluster.add_node(name, "--cpu", "32", "--gpus", gpus)
            yield cluster
        finally:
            with contextlib.redirect_stdout(None):
                cluster.close()


async def history_at(address: Address) -> ClusterHistory:
    async with bidwire.AsyncClient(address, patience_s=60) as client:
        return await read_history(client, 86400)


def figures(waits: list[float]) -> list[str]:
    parts = (percentile(waits, part) for part in (0.5, 0.95, 1))
    return [figure(value) for value in (statistics.mean(waits), *parts)]


@click.command(help=__doc__)
@click.option("--seconds", default=300.0, show_default=True, help="For how long jobs arrive.")
@click.option("--seed", default=1, show_default=True)
def main(seconds: float, seed: int) -> None:
    prepare()
    with lab() as cluster, contextlib.ExitStack() as stack:
        clients = {
            name: stack.enter_context(bidwire.Client(cluster.login("client", name), patience_s=60))
            for name in OWNERS
        }
        root = cluster.login("client", "root", admin=True)
        admin = stack.enter_context(bidwire.Client(root, patience_s=60))
        jobs = submit_for(clients, seconds, random.Random(seed))
        admin.wait_many(job.id for job in jobs)
        workload = from_history(asyncio.run(history_at(root)))
    tasks, real = workload.jobs_on(workload.nodes), workload.real_waits
    print(f"{describe_machine()}. {len(jobs)} jobs, of which {len(real)} tasks started. Seconds:")
    rows = [["real", *figures(list(real.values())), "", ""]]
    # The seed breaks ties between nodes, as chance did in the cluster.
    for ties in range(3):
        replayed = replay(workload.nodes, tasks, "auto", ties, workload.timing).waits
        errors = [abs(replayed[number] - real[number]) for number in real.keys() & replayed.keys()]
        off = (figure(percentile(errors, part)) for part in (0.5, 0.9))
        rows.append([f"replay, --seed {ties}", *figures(list(replayed.values())), *off])
    print_table(["waits", "mean", "median", "p95", "longest", "a task's error: median", "p90"], rows)


if __name__ == "__main__":
    main()
