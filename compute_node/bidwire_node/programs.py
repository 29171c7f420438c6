"""Runs the programs that help an attempt along, such as a container runtime's client."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from anyio.abc import ByteReceiveStream, Process

from bidwire_node.keeper.disk.folders import REMOVE_SCRIPT
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.processes.tree import send_signal
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.text import printable

_KEPT_BYTES = 2**20
# Docker and Podman put such lines after the cause.
_HELP = re.compile(r"^(Usage: |(See|Run) '.* --help').*", re.MULTILINE)


class Answer(NamedTuple):
    """`complaint` is empty if the program succeeded, and else its last line of errors."""

    stdout: str
    complaint: str
    exit_code: int | None = None


@contextlib.asynccontextmanager
async def running(argv: Sequence[str], kill_strays: bool = False, **options: Any) -> AsyncIterator[Process]:
    """Leaving kills a program that still runs, and with `kill_strays` also what one that ended has left.

    It has its own session, so a Ctrl-C for the agent is not its failure.
    """
    # Cancelled halfway, this would kill the program but not its children.
    with anyio.CancelScope(shield=True):
        process = await anyio.open_process(argv, start_new_session=True, **options)
    try:
        yield process
    finally:
        if kill_strays or process.returncode is None:
            send_signal([-process.pid], signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await process.aclose()


async def ask(argv: Sequence[str], timeout_s: float | None = None) -> Answer:
    """Cancelling kills the program."""
    name = os.path.basename(argv[0])
    stdout, stderr = bytearray(), bytearray()
    try:
        async with running(argv, stdin=subprocess.DEVNULL, cwd="/") as process:
            with anyio.move_on_after(timeout_s) as deadline:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(_collect, process.stdout, stdout)
                    tasks.start_soon(_collect, process.stderr, stderr)
                    await process.wait()
    except (OSError, ValueError) as error:
        return Answer("", f"cannot run {name}: {cause(error)}")
    if deadline.cancelled_caught:
        return Answer("", f"{name} did not answer within {timeout_s:g}s")
    if process.returncode:
        last_line = _HELP.sub("", stderr.decode(errors="replace")).strip().rpartition("\n")[2]
        complaint = printable(last_line) or f"{name} exited with {process.returncode}"
        return Answer("", complaint, process.returncode)
    return Answer(stdout.decode(errors="replace"), "", 0)


async def _collect(pipe: ByteReceiveStream | None, into: bytearray) -> None:
    assert pipe
    async for data in pipe:
        into += data
        del into[:-_KEPT_BYTES]


async def remove_path(*paths: Path) -> None:
    """A link goes only after the folder that it leads to."""
    links = list(filter(os.path.islink, paths))
    await _remove([path.resolve() if path in links else path for path in paths])
    await _remove([link for link in links if not os.path.exists(link)])


async def _remove(paths: list[Path]) -> None:
    if not (there := list(filter(os.path.lexists, paths))):
        return
    complaint = (await ask(["/bin/sh", "-c", REMOVE_SCRIPT, "sh", *map(str, there)])).complaint
    for path in filter(os.path.lexists, there) if complaint else ():
        log.warning("cannot remove a task's folder", folder=str(path), error=complaint)
