"""speed.py's part `files`: tasks with files, their output, cancelling many jobs, and a large upload."""

import asyncio
import hashlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import uvloop
from head import READS_AND_WRITES, Head, head_in, write_random
from measuring import run_timed

from bidwire.local.nats.nats_server import NatsServer
from bidwire_requester.store.jetstream import Stream
from bidwire_requester.store.provision import provide
from bidwire_shared.protocol.transfer import CHUNK_BYTES, chunk_count
from bidwire_shared.runtime.buffers import reuse_buffers
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection

ROWS = {
    "with_files": "tasks with an upload and an output, tasks/s",
    "with_files_ratio": "that over the rate of plain tasks",
    "with_files_bare": "the same by a bare loop that syncs each output, tasks/s",
    "small_writes": "synced writes to nats-server alone, one at a time, writes/s",
    "submit_alone": "`submit` of jobs that wait, a call each, jobs/s",
    "stdout": "`stdout()` of each of 500 tasks, s",
    "stdout_ratio": "that over the time to run them",
    "stdout_growth": "the time for each of 2,000 over that for each of 500",
    "cancel": "`bidwire cancel` of 5,000 ids, s",
    "cancel_ratio": "that over a program that submits them with `submit_many`",
    "upload": "a first `bidwire run` with a large upload, s",
    "upload_ratio": "that over the time to hash and copy it",
    "upload_floor": "that over the time for nats-server alone to store and return it",
}
_PRINTING_TASKS = 500
_JOBS = 5000
_SMALL_WRITES = 500
_IN_FLIGHT = 8
# No node has a GPU, so the jobs wait.
_SUBMIT = f"""
import bidwire
with bidwire.Client() as client:
    print(*(job.id for job in client.submit_many([{{"command": ["true"], "gpu": 1}}] * {_JOBS})))
"""


def measure(folder: Path, tasks: int, megabytes: int) -> dict[str, float]:
    with head_in(folder) as head:
        figures = _with_files(head, tasks) | _stdout(head) | _cancel(head) | _upload(head, megabytes)
        figures |= _submit_alone(head)
    server = NatsServer(folder / "alone", None)
    server.launch(sync=True)
    try:
        server.wait_ready()
        small_s, large_s = uvloop.run(_server_alone(server.url, megabytes))
    finally:
        server.kill()
    return figures | {"small_writes": _SMALL_WRITES / small_s, "upload_floor": figures["upload"] / large_s}


def _with_files(head: Head, tasks: int) -> dict[str, float]:
    plain_s = head.cost(lambda: head.run(["/bin/true"], tasks)).seconds
    seconds = head.cost(lambda: head.with_files(tasks)).seconds
    with ThreadPoolExecutor(2) as slots:
        bare_s = head.cost(lambda: list(slots.map(_bare_task, range(tasks)))).seconds
    return {
        "with_files": tasks / seconds,
        "with_files_ratio": plain_s / seconds,
        "with_files_bare": tasks / bare_s,
    }


def _bare_task(index: int) -> None:
    """Only what any scheduler must do for it: a fresh folder, the input, the run, and the result on disk."""
    folder = Path(f"bare-{index}")
    shutil.copytree("code", folder / "code")
    subprocess.run(READS_AND_WRITES, cwd=folder, check=True)
    with open("bare-results", "ab", buffering=0) as results:
        results.write((folder / "out").read_bytes())
        os.fsync(results)
    shutil.rmtree(folder)


def _stdout(head: Head) -> dict[str, float]:
    def run_and_read(tasks: int) -> tuple[float, float]:
        started = time.perf_counter()
        job = head.run(["/bin/sh", "-c", "echo $BIDWIRE_TASK_INDEX"], tasks)
        ran = time.perf_counter()
        if any(int(job.stdout(task)) != task for task in range(tasks)):
            raise click.ClickException("a task's stdout is not its own")
        return ran - started, time.perf_counter() - ran

    (run_s, read_s), (_, more_s) = run_and_read(_PRINTING_TASKS), run_and_read(4 * _PRINTING_TASKS)
    return {"stdout": read_s, "stdout_ratio": read_s / run_s, "stdout_growth": more_s / 4 / read_s}


def _cancel(head: Head) -> dict[str, float]:
    submit_s, ids = run_timed([sys.executable, "-c", _SUBMIT], head.folder, os.environ)
    seconds = head.cost(lambda: head.cli("cancel", *ids.split())).seconds
    if len(head.client.jobs(states=["cancelled"])) != _JOBS:
        raise click.ClickException("not every job was cancelled")
    return {"cancel": seconds, "cancel_ratio": seconds / submit_s}


def _submit_alone(head: Head) -> dict[str, float]:
    """No task runs meanwhile, so this is the most that separate jobs could reach."""
    cost = head.cost(lambda: [head.client.submit(["true"], gpu=1) for _ in range(_SMALL_WRITES)])
    return {"submit_alone": _SMALL_WRITES / cost.seconds}


def _upload(head: Head, megabytes: int) -> dict[str, float]:
    size, file = megabytes * 10**6, "data/0/0.bin"

    def hash_and_copy() -> None:
        with open(file, "rb") as content:
            hashlib.file_digest(content, "sha256")
        subprocess.run(["cp", "-r", "data", "copy"], check=True)

    write_random(Path("data"), size)
    local_s = head.cost(hash_and_copy).seconds
    # The copy stays, or the upload would find its memory ready for use, as the copying did not.
    os.sync()
    check = f"test $(stat -c %s {file}) = {size}"
    seconds = head.cost(lambda: head.cli("run", "--upload", "data", "--shell", check)).seconds
    shutil.rmtree("copy")
    return {"upload": seconds, "upload_ratio": seconds / local_s}


async def _server_alone(url: str, megabytes: int) -> tuple[float, float]:
    """The seconds for the small writes, and those to store so much in chunks and to read it back."""
    reuse_buffers()
    connection = Connection(Address(url))
    await connection.open()
    stream, chunk = Stream(connection, "alone", "alone.>"), os.urandom(CHUNK_BYTES)
    await provide(stream, 1)
    await provide(stream, 1, allow_direct=True)
    started = time.perf_counter()
    for number in range(_SMALL_WRITES):
        await stream.publish(f"alone.small.{number}", bytes(200))
    small_s, started = time.perf_counter() - started, time.perf_counter()
    stored: list[tuple[str, int]] = []
    unsent = (f"alone.{number}" for number in range(chunk_count(megabytes * 10**6)))

    async def store() -> None:
        for subject in unsent:
            seq = await stream.publish(subject, chunk)
            stored.append((subject, seq))

    async def read() -> None:
        for subject, seq in unread:
            if not await stream.glance(subject, seq - 1):
                raise click.ClickException("the server did not return a chunk")

    await asyncio.gather(*(store() for _ in range(_IN_FLIGHT)))
    unread = iter(stored)
    await asyncio.gather(*(read() for _ in range(_IN_FLIGHT)))
    large_s = time.perf_counter() - started
    await connection.close()
    return small_s, large_s
