"""The time from starting a requester to its first answer, after kill -9 with many finished jobs stored."""

import time
from statistics import median

import click
from measuring import MIB, describe_machine, figure, note, prepare, print_table
from rig import Rig, equal_nodes, open_rig

from bidwire_requester.config.settings import Config
from bidwire_shared.model.job import JobSpec

_NODES, _SLOTS = 4, 64
_BATCH = 5000


def run_jobs(rig: Rig, jobs: int) -> None:
    """Each is bid for and run, so that the store holds what a cluster's would."""
    rig.add_fleet(equal_nodes(_NODES, _SLOTS), 0.0, 1).release()
    for first in range(0, jobs, _BATCH):
        numbers = range(first, min(first + _BATCH, jobs))
        specs = [JobSpec(("python", "train.py", f"--seed={n}"), name=f"run-{n}") for n in numbers]
        rig.client.wait_many(rig.client.submit_many(specs))


def stored_mib(rig: Rig, stream: str) -> float:
    return sum(path.stat().st_size for path in rig.server.folder.glob(f"**/*_{stream}/msgs/*.blk")) / MIB


@click.command()
@click.option("--jobs", type=click.IntRange(1, Config().keep_jobs), default=100_000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Kills and restarts.")
def main(jobs: int, rounds: int) -> None:
    """Run the jobs on emulated nodes, then kill the requester and time each new one."""
    print(describe_machine(), flush=True)
    prepare()
    with open_rig() as rig:
        started = time.perf_counter()
        run_jobs(rig, jobs)
        note(f"ran {jobs:,} jobs in {time.perf_counter() - started:.1f} s")
        seconds = []
        for number in range(1, rounds + 1):
            rig.requester.kill()
            rig.requester.wait()
            journal, snapshots = stored_mib(rig, "journal"), stored_mib(rig, "snapshots")
            seconds.append(rig.start_requester())
            note(f"round {number}: {seconds[-1]:.2f} s")
        peak = rig.peak_memory_bytes()
        if (found := len(rig.client.jobs(states=["succeeded"]))) != jobs:
            raise click.ClickException(f"only {found:,} of {jobs:,} succeeded jobs came back")
    rows = {
        "start to first answer, median, s": median(seconds),
        "start to first answer, longest, s": max(seconds),
        "requester's peak memory, MiB": peak / MIB,
        "journal on disk, MiB": journal,
        "snapshots on disk, MiB": snapshots,
    }
    print_table(["", f"{jobs:,} finished jobs"], ([title, figure(value)] for title, value in rows.items()))


if __name__ == "__main__":
    main()
