"""Checks that time and memory grow in step with the work, from a usual size to ten times that.

    python benchmarks/growth.py [--kind KIND]

Each kind has a `bidwire up` of its own. It exits with 1 if the CPU time for a unit of work grows by half, or
if a process's memory grows by more than in step. CPU time is that of all processes, tasks and clients too.
"""

import asyncio
import contextlib
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
from head import Head, head_in, write_random
from measuring import MIB, describe_machine, figure, note, prepare, print_table

import bidwire

_TIMES = 10
_MOST_GROWTH = 1.5
# Less than this is the allocator's own doing.
_NOISE_MIB = 4.0
_LINES = 20
_PRINTS = f"for line in $(seq {_LINES}); do seq 1000; sleep 0.1; done"
_SAVES = "cd ckpt; seq {} | xargs sh -c 'for n; do echo $n $BIDWIRE_JOB_ID $BIDWIRE_TASK_INDEX > $n; done' sh"

Work = Callable[[], None]


def _expect_files(folder: Path, pattern: str, count: int) -> None:
    if (found := sum(1 for _ in folder.glob(pattern))) != count:
        raise click.ClickException(f"{found:,} files came back, and not {count:,}")


def outputs(head: Head, count: int) -> Work:
    def work() -> None:
        job = head.with_files(count)
        job.get(job.id)
        _expect_files(Path(job.id), "*/out", count)
        job.rm()

    return work


def upload(head: Head, count: int) -> Work:
    write_random(Path(name := f"data{count}"), count * 1000, count)
    check = f"test $(find {name} -type f | wc -l) = {count}"
    return lambda: head.run(["/bin/sh", "-c", check], inputs=[f"upload:{name}"]).rm()


def followers(head: Head, count: int) -> Work:
    async def follow(client: bidwire.AsyncClient, job: str) -> None:
        if sum([piece.data.count(b"\n") async for piece in client.logs(job, follow=True)]) != _LINES * 1000:
            raise click.ClickException("a follower missed some output")

    async def follow_all() -> None:
        async with contextlib.AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(bidwire.AsyncClient()) for _ in range(count)]
            for client in clients:
                await client.nodes()
            job = await clients[0].submit(["/bin/sh", "-c", _PRINTS])
            await asyncio.gather(*(follow(client, job.id) for client in clients))

    return lambda: asyncio.run(follow_all())


def _save(head: Head, tasks: int, files: int) -> None:
    job = head.run(["/bin/sh", "-c", _SAVES.format(files)], tasks, inputs=["upload:code"], checkpoint="ckpt")
    job.get(job.id)
    _expect_files(Path(job.id), "*/ckpt/[0-9]*", tasks * files)
    job.rm()


class Kind(NamedTuple):
    """`prepare` gives the work for a size, which alone is measured."""

    title: str
    usual: int
    prepare: Callable[[Head, int], Work]


KINDS = {
    "outputs": Kind("tasks with an output, with `get` and `rm`", 300, outputs),
    "upload": Kind("files in an upload", 2000, upload),
    "followers": Kind("clients that follow a log", 20, followers),
    "checkpoints": Kind("tasks with a checkpoint", 30, lambda head, count: lambda: _save(head, count, 3)),
    "checkpoint": Kind("files in a checkpoint", 2000, lambda head, count: lambda: _save(head, 1, count)),
}


def _memory_mib(head: Head, field: str) -> list[float]:
    texts = (Path(f"/proc/{daemon.pid}/status").read_text() for daemon in head.daemons)
    return [int(re.findall(rf"{field}:\s*(\d+)", text)[0]) * 1024 / MIB for text in texts]


def measure(kind: Kind) -> tuple[list[str], bool]:
    """Its row, and whether it grew in step."""
    with tempfile.TemporaryDirectory(prefix="growth") as folder, head_in(Path(folder)) as head:
        kind.prepare(head, 2)()
        idle, costs, gains = _memory_mib(head, "VmHWM"), [], []
        for count in kind.usual, kind.usual * _TIMES:
            costs.append(head.cost(kind.prepare(head, count)))
            note(f"{count:,} {kind.title}: {costs[-1].seconds:.1f} s, {costs[-1].cpu_s:.1f} s of CPU")
            gains.append([peak - was for peak, was in zip(_memory_mib(head, "VmHWM"), idle, strict=True)])
    usual, large = costs
    growth = large.cpu_s / usual.cpu_s / _TIMES
    in_step = all(
        after <= max(before, _NOISE_MIB) * _TIMES * _MOST_GROWTH for before, after in zip(*gains, strict=True)
    )
    pairs = (usual.seconds, large.seconds), (usual.cpu_s, large.cpu_s), map(sum, gains)
    cells = [" / ".join(map(figure, pair)) for pair in pairs]
    row = [kind.title, f"{kind.usual:,} / {kind.usual * _TIMES:,}", *cells, f"{growth:.2f}"]
    return row, in_step and growth <= _MOST_GROWTH


@click.command()
@click.option("--kind", "kinds", type=click.Choice(KINDS), multiple=True, default=list(KINDS))
def main(kinds: tuple[str, ...]) -> None:
    """Do each kind of work at a usual size, and at ten times that."""
    prepare()
    print(describe_machine(), flush=True)
    rows, verdicts = zip(*(measure(KINDS[kind]) for kind in kinds), strict=True)
    print_table(["", "sizes", "s", "CPU, s", "cluster's peaks rise by, MiB", "CPU for each, ratio"], rows)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
