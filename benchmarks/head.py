"""A `bidwire up` on two slots with its defaults, a client of it, and what its processes cost."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import psutil
from measuring import BIDWIRE, child_environment, cpu_seconds, run_timed

import bidwire

# A shell starts about as quickly as /bin/true does.
READS_AND_WRITES = ["/bin/sh", "-c", "read line < code/settings; echo $line $BIDWIRE_TASK_INDEX > out"]
_DAEMONS = {"requester", "node", "bidwire_node.keeper"}


class Cost(NamedTuple):
    """`cpu_s` is that of the cluster, this process, and the children of both."""

    seconds: float
    cpu_s: float


class Head:
    def __init__(self, folder: Path, client: bidwire.Client) -> None:
        self.folder, self.client = folder, client
        (folder / "code").mkdir()
        (folder / "code" / "settings").write_text("rate=0.1\n")
        self.with_files(10)
        self.daemons = [each for each in psutil.process_iter() if _is_daemon_of(each, folder)]

    def cli(self, *arguments: str) -> str:
        return run_timed([BIDWIRE, *arguments], self.folder, os.environ)[1]

    def run(self, command: list[str], count: int = 1, **fields: Any) -> bidwire.Job:
        job = self.client.submit(command, count=count, **fields)
        if self.client.wait_many([job])[0].state != "succeeded":
            raise click.ClickException(f"a job did not succeed:\n{self.cli('status', job.id)}")
        return job

    def with_files(self, count: int) -> bidwire.Job:
        """Tasks that each read a small upload and leave a small output."""
        return self.run(READS_AND_WRITES, count, inputs=["upload:code"], outputs=["out"])

    def cost(self, work: Callable[[], object]) -> Cost:
        started, before = time.perf_counter(), self._cpu_s()
        work()
        return Cost(time.perf_counter() - started, self._cpu_s() - before)

    def _cpu_s(self) -> float:
        processes = [psutil.Process(), *self.daemons]
        return sum(cpu_seconds(each.pid) + sum(each.cpu_times()[2:4]) for each in processes)


@contextlib.contextmanager
def head_in(folder: Path) -> Iterator[Head]:
    """Meanwhile this process works in the folder, and has its BIDWIRE_HOME there."""
    with mock.patch.dict(os.environ, child_environment(folder), clear=True), contextlib.chdir(folder):
        try:
            run_timed([BIDWIRE, "up", "--detach", "--cpu", "2"], folder, os.environ)
            with bidwire.Client() as client:
                yield Head(folder, client)
        finally:
            run_timed([BIDWIRE, "down"], folder, os.environ)


def write_random(folder: Path, total_bytes: int, files: int = 1) -> None:
    """A thousand files to a subfolder. They are synced, so that no later step pays for that."""
    size = total_bytes // files
    for number in range(files):
        path = folder / str(number // 1000) / f"{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, size, 10**6):
                file.write(os.urandom(min(size - start, 10**6)))
    os.sync()


def _is_daemon_of(process: psutil.Process, folder: Path) -> bool:
    try:
        words = process.cmdline()
        if process.name() != "nats-server" and _DAEMONS.isdisjoint(words):
            return False
        return str(folder) in " ".join([*words, process.environ().get("BIDWIRE_HOME", "")])
    except psutil.Error:
        return False
